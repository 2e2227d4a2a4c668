"""Extraction of the middle frame for each of SEED-Bench's video questions, with LLaVA's choice of frame."""

import itertools
from collections import defaultdict
from pathlib import Path

from detinfuse.benchmarks.seed import get_frame_name
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_list_rows
from detinfuse.utils import require_extra, track_progress
from detinfuse.utils.cache import iter_file_stats
from detinfuse.utils.files import write_atomically

# The `question_type_id` whose `segment` is in seconds. Other types give frame indices.
SECONDS_QUESTION_TYPE = 11
# The `question_type_id` of the Breakfast dataset, which repeats a file name in the directory of each camera.
MULTI_CAMERA_QUESTION_TYPE = 12


def extract_middle_frames(seed_directory: Path) -> None:
    """Save the missing frame of each video question whose video is under `seed_directory/videos`."""
    rows = [
        row
        for row in iter_list_rows(seed_directory / "SEED-Bench.json", "questions")
        if row.get_text("data_type") == "video" and not (seed_directory / get_frame_name(row)).exists()
    ]
    paths_by_name = defaultdict(list)
    for path, _, _ in iter_file_stats(seed_directory / "videos"):
        paths_by_name[Path(path).name].append(path)
    for row in track_progress(rows, "Extracting middle frames", len(rows)):
        video_id = row.get_text("data_id")
        same_name_paths = paths_by_name[Path(video_id).name]
        video_paths = [path for path in same_name_paths if path.endswith(f"/{video_id}")]
        # The other datasets have unique file names, and are distributed in several directory layouts.
        if not video_paths and row.get_integer("question_type_id") != MULTI_CAMERA_QUESTION_TYPE:
            video_paths = same_name_paths
        if len(video_paths) > 1:
            raise row.make_error(f"several videos match data_id {video_id}: {', '.join(sorted(video_paths))}")
        if video_paths:
            _save_middle_frame(row, video_paths[0], seed_directory / get_frame_name(row))


def _compute_middle_index(row: Row, frame_count: int, frame_rate: float, is_in_seconds: bool) -> int:
    """Return the index of the middle frame of the question's `segment`, or of the video if there is no segment."""
    bounds = row.get_numbers("segment", 2) if row.has_value("segment") else (0, frame_count - 1)
    if is_in_seconds:
        start, stop = (int(min(seconds * frame_rate, frame_count - 1)) for seconds in bounds)
    else:
        start, stop = (int(min(index, frame_count)) for index in bounds)
    return start + max(stop - start - 1, 0) // 2


def _save_middle_frame(row: Row, video_path: str, output_path: Path) -> None:
    require_extra("av", "video")
    import av

    is_in_seconds = row.get_integer("question_type_id") == SECONDS_QUESTION_TYPE
    try:
        with av.open(video_path) as container:
            stream = container.streams.video[0]
            frame_rate = float(stream.average_rate or 1)
            frame_count = stream.frames or sum(packet.size > 0 for packet in container.demux(stream))
            middle_index = _compute_middle_index(row, frame_count, frame_rate, is_in_seconds)
            if is_in_seconds:
                # These videos last up to an hour, so decoding starts at the preceding keyframe.
                container.seek(int(middle_index / frame_rate * av.time_base))
                frames = container.decode(stream)
                middle_frame = next(frame for frame in frames if (frame.time or 0) * frame_rate > middle_index - 0.5)
            else:
                # The other videos are short and have unreliable timestamps, so frames are counted from the start.
                container.seek(0)
                middle_frame = next(itertools.islice(container.decode(stream), middle_index, None))
            image = middle_frame.to_image()
    except (av.FFmpegError, StopIteration, IndexError) as error:
        raise row.make_error(f"{video_path} has no readable middle frame ({error})") from None
    with write_atomically(output_path, durable=False) as temporary_path:
        image.save(temporary_path, "PNG")
