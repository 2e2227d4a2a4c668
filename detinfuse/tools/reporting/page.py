"""A self-contained HTML report. Its data is embedded as JSON, which `page.js` inserts as text and never as HTML."""

from pathlib import Path
from typing import Any

import jinja2

from detinfuse.data.images import load_image, to_data_url
from detinfuse.inference.result_tables import build_box_tables
from detinfuse.runs.directory import RUNS_DIRECTORY, find_latest_run
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.tools.studies.results import BenchmarkResult, BoxResult
from detinfuse.tools.studies.tables import build_arms_table, build_intervals_table
from detinfuse.utils import InputError, track_progress
from detinfuse.utils.outputs import write_output

MAX_IMAGES = 1000
# For each arm and benchmark.
MAX_QUESTIONS = 50_000
THUMBNAIL_SIDE = 800
# A pattern for the start of a report, which identifies it as a file that `report` may overwrite.
SIGNATURE = rb"<!doctype html>.*img-src data:; style-src 'unsafe-inline'.*article\.broken"

# A scene is an image with the boxes and detection text of a prompt. Questions share scenes, which are stored once,
# by image path and detection text.
Scenes = dict[tuple[str, str], dict[str, Any]]


def write_report(directory: Path | None, output_path: Path | None) -> Path:
    """Write the report on a study, a run or a test, and return its path.

    Args:
        directory: None is the latest run under `runs/`.
        output_path: None is `report.html` in `directory`.
    """
    if not directory:
        latest_run = find_latest_run()
        if not latest_run:
            raise InputError(f"There is no run under {RUNS_DIRECTORY}/. Pass the directory of a run or a study")
        directory = latest_run.path
    output_path = output_path or directory / "report.html"
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {output_path}: the file name must end in .html")
    write_output(output_path, render_report(Comparison.from_directory(directory), directory.resolve().name), SIGNATURE)
    return output_path


def render_report(comparison: Comparison, title: str) -> str:
    """Return the report's HTML. Questions and images are those of each arm's first seed."""
    class_tables = [
        build_box_tables(f"{arm}: {label}", seed_results[0].summary)[0]
        for arm, results in comparison.arms.items()
        for label, seed_results in results.items()
        if seed_results[0].summary.get("threshold") is not None
    ]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return environment.get_template("page.html").render(
        title=title,
        data=_build_page_data(comparison),
        arms_table=build_arms_table(comparison, for_display=True),
        intervals_table=build_intervals_table(comparison),
        class_tables=class_tables,
        max_questions=MAX_QUESTIONS,
        max_images=MAX_IMAGES,
    )


def _build_page_data(comparison: Comparison) -> dict[str, Any]:
    """Build the JSON object that `page.js` reads, and whose keys its header comment describes."""
    scenes: Scenes = {}
    question_lists: list[dict[str, Any]] = []
    worst_image_lists: list[dict[str, Any]] = []
    for arm, results in comparison.arms.items():
        for label, (result, *_) in results.items():
            baseline_arm = comparison.get_baseline_arm(label)
            if isinstance(result, BoxResult):
                if result.grades and result.grades.get("worst"):
                    worst_image_lists.append({"arm": arm, "label": label, "photos": result.grades["worst"]})
            elif arm != baseline_arm:
                baseline_results = comparison.arms[baseline_arm].get(label)
                baseline = baseline_results[0] if baseline_results else None
                question_lists.append(
                    {
                        "arm": arm,
                        "label": label,
                        "questions": _list_questions(result, baseline, scenes),
                        "without_detections": _find_arm_without_detections(result, baseline),
                    }
                )
            elif sum(label in other_results for other_results in comparison.arms.values()) == 1:
                # The baseline's answers are listed only if no other arm is compared with them.
                question_lists.append({"arm": arm, "label": label, "questions": _list_questions(result, None, scenes)})

    worst_images = [image for image_list in worst_image_lists for image in image_list["photos"]]
    all_paths = [image["path"] for image in worst_images] + [path for path, _ in scenes]
    image_paths = list(dict.fromkeys(all_paths))[:MAX_IMAGES]
    image_indices = {path: index for index, path in enumerate(image_paths)}
    for image in worst_images:
        image["photo"] = image_indices.get(image["path"])
        image["path"] = Path(image["path"]).name
    return {
        "baseline": " and ".join(dict.fromkeys(map(comparison.get_baseline_arm, comparison.labels))),
        "arms": list(comparison.arms),
        "findings": [
            {
                "arm": arm_score.arm,
                "label": arm_score.label,
                "category": arm_score.category,
                "score": arm_score.score,
                "tokens": comparison.arms[arm_score.arm][arm_score.label][0].mean_detection_tokens,
            }
            for arm_score in comparison.arm_scores
        ],
        "browsers": question_lists,
        "worst": worst_image_lists,
        "scenes": [
            {"photo": image_indices.get(scene["path"]), "boxes": scene["boxes"], "text": scene["text"]}
            for scene in scenes.values()
        ],
        "photos": [
            _encode_thumbnail(path) for path in track_progress(image_paths, "Creating thumbnails", len(image_paths))
        ],
    }


def _has_detections(result: BenchmarkResult) -> bool:
    """Return whether any prompt had detections, as text or as vectors."""
    return result.mean_detection_tokens > 0 or any(record["detections"] for record in result.predictions)


def _find_arm_without_detections(result: BenchmarkResult, baseline: BenchmarkResult | None) -> str | None:
    """Return "baseline" or "arm" if only that one had no detections, and otherwise None."""
    if not baseline:
        return None
    has_detections = _has_detections(result)
    if has_detections == _has_detections(baseline):
        return None
    return "baseline" if has_detections else "arm"


def _list_questions(result: BenchmarkResult, baseline: BenchmarkResult | None, scenes: Scenes) -> list[dict[str, Any]]:
    """Return the questions whose score differs from the baseline's, or all questions if there is no baseline.

    The scenes of the returned questions are added to `scenes`.
    """
    grades = result.grades
    if not grades:
        return []
    # Only one prediction of each scene stores the image path and the boxes.
    scene_records = {
        (record["image"], record["detections"]): record for record in result.predictions if "boxes" in record
    }
    questions = []
    for index, record in enumerate(result.predictions):
        score = grades["credits"][index]
        baseline_score = baseline.grades["credits"][index] if baseline and baseline.grades else None
        if score == baseline_score:
            continue
        scene_record = scene_records.get((record["image"], record["detections"]), {})
        image_path = scene_record.get("path", "")
        scene = scenes.setdefault(
            (image_path, record["detections"]),
            {
                "index": len(scenes),
                "path": image_path,
                "text": record["detections"],
                "boxes": scene_record.get("boxes", []),
            },
        )
        expected = grades["expected"][index]
        questions.append(
            {
                "kind": _classify_outcome(score, baseline_score),
                "category": grades["categories"][index],
                "scene": scene["index"],
                "image": record["image"],
                "id": record["question_id"],
                "prompt": record["prompt"],
                "expected": ", ".join(dict.fromkeys(map(str, expected))) if isinstance(expected, list) else expected,
                "answer": record["text"],
                "before": baseline.predictions[index]["text"] if baseline else None,
                "told_before": baseline.predictions[index]["detections"] if baseline else None,
            }
        )
        if len(questions) == MAX_QUESTIONS:
            break
    return questions


def _classify_outcome(score: float, baseline_score: float | None) -> str:
    if baseline_score is None:
        return "right" if score >= 0.5 else "wrong"
    return "fixed" if score > baseline_score else "broken"


def _encode_thumbnail(path: str) -> str | None:
    """Return a downscaled image as a data URL, or None if the file has become unreadable since the test."""
    try:
        image = load_image(path)
    except (InputError, OSError):
        return None
    return to_data_url(image, THUMBNAIL_SIDE, quality=70)
