"""`detect --out`, which saves the detector's boxes as annotations."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from scenes import draw_scene

from detinfuse.data.annotations import read_box_dataset
from detinfuse.utils import InputError

OUTPUTS = {
    "coco": ["out/labels.json"],
    "yolo": ["out/data.yaml"],
    "yolo directory": ["out"],
    "labelme": ["out", "--format", "labelme"],
}


@pytest.fixture
def detect(cli, untrained):
    """Write five images, and return a function that runs `detect` on them with `--out`."""
    for index, name in enumerate(["empty.png", "a.png", "day 2/a.png", "day 2/images/é.png"]):
        draw_scene(Path("scenes", name), index)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open("scenes/day 2/a.png").save("scenes/rotated.png", exif=exif)
    return lambda *arguments: cli("detect", "scenes", "--config", untrained, "--json", "--out", *arguments)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("arguments", OUTPUTS.values(), ids=OUTPUTS)
def test_the_output_is_read_back_with_the_printed_boxes(detect, arguments):
    records = map(json.loads, detect(*arguments).splitlines())
    expected = {Path(record["image"]).read_bytes(): record["objects"] for record in records}
    images = read_box_dataset(Path(arguments[0])).images
    assert len(images) == 5 and sum(len(annotated.boxes) for annotated in images) == 8
    for image, boxes, *_ in images:
        expected_boxes = expected[Path(image.path).read_bytes()]
        assert list(boxes.labels) == [box["label"] for box in expected_boxes]
        assert np.allclose(boxes.boxes.ravel(), np.ravel([box["box"] for box in expected_boxes]), atol=1e-4)


def test_pycocotools_reads_the_pixels_of_the_upright_image(detect):
    detect("labels.json")
    coco = COCO("labels.json")
    [image] = (image for image in coco.imgs.values() if image["file_name"] == "rotated.png")
    [box] = coco.loadAnns(coco.getAnnIds([image["id"]], coco.getCatIds(["red square"])))
    upright_pixels = np.rot90(np.asarray(Image.open("scenes/day 2/a.png")), -1)
    rows, columns = np.nonzero((upright_pixels == (255, 0, 0)).all(-1))
    assert box["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
    assert (image["height"], image["width"]) == upright_pixels.shape[:2] and 0 not in coco.cats


@pytest.mark.parametrize(
    ("output", "edited_file"),
    [("coco", "out/labels.json"), ("yolo", "out/train/labels/a.txt"), ("labelme", "out/rotated.json")],
)
def test_corrected_annotations_are_not_overwritten(detect, detected, output, edited_file):
    detect(*OUTPUTS[output])
    detected()
    Path(edited_file).write_text(Path(edited_file).read_text() + "\n")
    files = read_files("out")
    draw_scene(Path("scenes/new.png"), 5)
    with pytest.raises(InputError, match="Refusing to overwrite out/"):
        detect(*OUTPUTS[output])
    assert read_files("out") == files and detected() == []


def test_an_unedited_coco_file_is_rewritten_at_another_threshold(detect):
    detect("labels.json")
    detect("labels.json", "--detection.objects.threshold=0.9")
    assert json.loads(Path("labels.json").read_text())["annotations"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["labels.txt"], "expected FILE.json for COCO"),
        (["labels.json", "--format", "labelme"], "a directory with --format labelme"),
        (["labels", "--format", "coco"], "must end in .json"),
        (["labels"], r"a\.jpg and a\.png would have the same annotation file"),
        (["labels", "--format", "labelme"], r"a\.jpg and a\.png would have the same annotation file"),
    ],
)
def test_an_unusable_output_is_rejected_before_detecting(detect, detected, arguments, message):
    draw_scene(Path("scenes/a.jpg"), 6)
    with pytest.raises(InputError, match=message):
        detect(*arguments)
    assert detected() == [] and not Path(arguments[0]).exists()
