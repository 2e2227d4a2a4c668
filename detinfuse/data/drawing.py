"""Drawing of detection boxes and their captions on an image."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from detinfuse.data.detections import Detections

MAX_CAPTION_LINE_LENGTH = 80
MAX_DESCRIPTORS = 3
# A caption is omitted if it would cover at least this fraction of any box or earlier caption.
MAX_OCCLUSION = 0.1
# Hues that are this many degrees apart stay distinct for any number of classes.
GOLDEN_ANGLE = 137.5
# These separate classes of a similar hue. Captions are white, so both are dark.
LIGHTNESS_PERCENTAGES = (40, 28)


def draw_detections(
    image: Image.Image, detections: Iterable[Detections], max_side: int | None = None, classes: Collection[str] = ()
) -> Image.Image:
    """Return a copy of `image` with the boxes drawn in one color per class.

    Captions are placed in order of descending score. One that would occlude a box or another caption is omitted,
    unless it is the first of its class.

    Args:
        detections: The outputs of one or more detectors.
        max_side: If set, the copy is downscaled so that its longer side has at most this many pixels.
        classes: The detector's classes, if they are known. They get colors that are far apart.
    """
    canvas = image.copy()
    if max_side:
        canvas.thumbnail((max_side, max_side))
    draw = ImageDraw.Draw(canvas)
    scale = max(1, max(canvas.size) / 700)
    font = ImageFont.load_default(round(10 * scale))
    records = [record for output in detections for record in output.as_records_with_descriptors()]
    records.sort(key=lambda record: -record["score"])
    colors = _assign_colors({record["label"] for record in records}, classes)
    pixel_scales = (canvas.width, canvas.height, canvas.width, canvas.height)
    boxes = [[edge * size for edge, size in zip(record["box"], pixel_scales, strict=True)] for record in records]
    # In reverse order, so that boxes with higher scores are on top.
    for record, box in zip(reversed(records), reversed(boxes), strict=True):
        draw.rectangle(box, outline=colors[record["label"]], width=round(1.5 * scale))

    occupied_boxes = list[Sequence[float]](boxes)
    captioned_labels = set()
    for record, (left, top, _, bottom) in zip(records, boxes, strict=True):
        caption = _format_caption(record)
        _, _, width, height = draw.textbbox((0, 0), caption, font, spacing=0)
        x = max(0, min(left, canvas.width - width))
        # The caption goes above or below the box, whichever occludes less.
        candidates = []
        for unclamped_y in (top - height - 1, bottom + 1):
            y = max(0, min(unclamped_y, canvas.height - height))
            caption_box = (x, y, x + width, y + height)
            occlusion = max(_compute_occlusion(caption_box, box) for box in occupied_boxes)
            candidates.append((occlusion, caption_box))
        occlusion, caption_box = min(candidates)
        if occlusion < MAX_OCCLUSION or record["label"] not in captioned_labels:
            captioned_labels.add(record["label"])
            occupied_boxes.append(caption_box)
            draw.rectangle(caption_box, fill=colors[record["label"]])
            draw.text(caption_box[:2], caption, "white", font, spacing=0)
    return canvas


def _assign_colors(labels: Iterable[str], classes: Collection[str]) -> dict[str, str]:
    """Return each label's color, which is independent of the other `labels`, and thus of the image and threshold."""
    class_indices = {name: index for index, name in enumerate(sorted(classes))}
    colors = {}
    for label in labels:
        index = class_indices.get(label, zlib.crc32(label.encode(errors="replace")))
        hue = (330 + GOLDEN_ANGLE * index) % 360
        colors[label] = f"hsl({hue}, 90%, {LIGHTNESS_PERCENTAGES[index % len(LIGHTNESS_PERCENTAGES)]}%)"
    return colors


def _format_caption(record: Mapping[str, Any]) -> str:
    """Return a line with the label and score, followed by one line for each of the first descriptors."""
    label = " ".join(record["label"].split())[:MAX_CAPTION_LINE_LENGTH]
    lines = [f"{label} {record['score']:.2f}"]
    lines += [f"+ {text[:MAX_CAPTION_LINE_LENGTH]}" for text in record.get("descriptors", [])[:MAX_DESCRIPTORS]]
    return "\n".join(lines)


def _compute_occlusion(caption_box: Sequence[float], box: Sequence[float]) -> float:
    """Return the fraction of the area of `box` that `caption_box` covers. Both are (x1, y1, x2, y2) in pixels."""
    intersection_width = max(min(caption_box[2], box[2]) - max(caption_box[0], box[0]), 0)
    intersection_height = max(min(caption_box[3], box[3]) - max(caption_box[1], box[1]), 0)
    box_area = (box[2] - box[0]) * (box[3] - box[1])
    return intersection_width * intersection_height / max(box_area, 1)
