"""Random images, and the same synthetic boxes on them as annotation files and as a detector's output."""

import random
from collections.abc import Sequence
from pathlib import Path

from measurement import write_jsonl
from PIL import Image

from detinfuse.detection import Detections, Detector, Picture

IMAGE_SIZE = 480
BOXES_PER_IMAGE = 7
BOX_SIZE = 50
CLASS_COUNT = 80
DETECTOR_FLAGS = ["--detection.objects.class_path", "synthetic_annotations.AnnotationDetector"]


def write_random_image(path: Path, seed: int, size: int = IMAGE_SIZE) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48)).resize((size, size)).save(path, "JPEG")
    return path


def write_images(directory: Path, image_count: int) -> Path:
    """Write `INDEX.jpg` for each index below `image_count`, and return `directory`."""
    for index in range(image_count):
        write_random_image(directory / f"{index}.jpg", seed=image_count + index)
    return directory


def list_boxes(image_index: int) -> list[tuple[int, int, int]]:
    """Return the class id, the left edge and the top edge of each box of the image `INDEX.jpg`, in pixels."""
    box_indices = range(BOXES_PER_IMAGE * image_index, BOXES_PER_IMAGE * (image_index + 1))
    return [(index * index % CLASS_COUNT, index % 400, 9) for index in box_indices]


class AnnotationDetector(Detector):
    """Returns the boxes of `list_boxes`, so that `detect --out` writes them in its formats."""

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        return [self._build_detections(list_boxes(int(Path(image.path).stem))) for image in inputs]

    @staticmethod
    def _build_detections(boxes: Sequence[tuple[int, int, int]]) -> Detections:
        corners = [[left, top, left + BOX_SIZE, top + BOX_SIZE] for _, left, top in boxes]
        labels = [f"part{class_id}" for class_id, _, _ in boxes]
        return Detections.from_pixels(labels, [0.9] * len(boxes), corners, (IMAGE_SIZE, IMAGE_SIZE))


def write_cvat_annotations(path: Path, image_count: int) -> Path:
    lines = ["<annotations><version>1.1</version>"]
    for index in range(image_count):
        lines.append(f'<image id="{index}" name="{index}.jpg" width="{IMAGE_SIZE}" height="{IMAGE_SIZE}">')
        lines += [
            f'<box label="part{class_id}" xtl="{left}" ytl="{top}" xbr="{left + BOX_SIZE}" ybr="{top + BOX_SIZE}"/>'
            for class_id, left, top in list_boxes(index)
        ]
        lines.append("</image>")
    path.write_text("\n".join([*lines, "</annotations>"]))
    return path


def write_label_studio_annotations(path: Path, image_count: int) -> Path:
    percent_per_pixel = 100 / IMAGE_SIZE
    size = {"width": BOX_SIZE * percent_per_pixel, "height": BOX_SIZE * percent_per_pixel}
    tasks = []
    for index in range(image_count):
        values = [
            {
                "x": left * percent_per_pixel,
                "y": top * percent_per_pixel,
                "rectanglelabels": [f"part{class_id}"],
                **size,
            }
            for class_id, left, top in list_boxes(index)
        ]
        results = [{"from_name": "label", "type": "rectanglelabels", "value": value} for value in values]
        image_url = f"/data/upload/1/{index:08x}-{index}.jpg"
        tasks.append({"id": index, "annotations": [{"result": results}], "data": {"image": image_url}})
    return write_jsonl(path, [tasks])
