"""The `ov_coco` and `boxes` benchmarks: parity of AP50 with pycocotools, and the split into base and novel classes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import write_boxes

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.benchmarks.box_bootstrap import compute_group_mean_ap
from detinfuse.benchmarks.box_datasets import load_box_benchmark
from detinfuse.benchmarks.box_predictions import read_box_predictions
from detinfuse.benchmarks.box_scores import compute_box_grades
from detinfuse.config.ov_coco import BASE_CLASSES, NOVEL_CLASSES, OvCocoConfig
from detinfuse.config.schema import Config
from detinfuse.utils import InputError

CLASS_NAMES = ["ant", "bee", "cow", "doe"]
IMAGE_COUNT = 12


def write_random_dataset():
    """Write and return labels.json, with crowds, and results.json, with shifted, duplicate and misclassified boxes."""
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    results = []
    for image_id in range(IMAGE_COUNT):
        Image.new("RGB", (200, 120), (image_id, 0, 0)).save(f"{image_id:02}.png")
        images.append({"id": image_id, "file_name": f"{image_id:02}.png", "width": 200, "height": 120})
        for box_index in range(5):
            box = np.array([*rng.uniform(10, 50, 2), *rng.uniform(20, 50, 2)])
            ids = {"image_id": image_id, "category_id": int(rng.integers(3))}
            annotations.append(ids | {"bbox": box.tolist(), "iscrowd": int(box_index == 4), "area": 1})
            for _ in range(rng.integers(4)):
                result = dict(ids)
                if rng.random() < 0.2:
                    result["category_id"] = int(rng.integers(4))
                results.append(result | {"bbox": (box + rng.uniform(-7, 7, 4)).tolist(), "score": rng.random()})
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(CLASS_NAMES)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    Path("labels.json").write_text(json.dumps(coco))
    Path("results.json").write_text(json.dumps(results))
    return coco, results


def compute_reference_ap(coco, results, image_counts=(1,) * IMAGE_COUNT):
    """Compute each class's AP50 with pycocotools, with each image repeated `image_counts[image_id]` times."""

    def repeat_rows(rows, id_key):
        return [row | {id_key: 100 * row[id_key] + copy} for row in rows for copy in range(image_counts[row[id_key]])]

    ground_truth = COCO()
    annotations = [row | {"id": index} for index, row in enumerate(repeat_rows(coco["annotations"], "image_id"), 1)]
    ground_truth.dataset = coco | {"images": repeat_rows(coco["images"], "id"), "annotations": annotations, "info": {}}
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(repeat_rows(results, "image_id")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    return 100 * evaluation.eval["precision"][0, :, :, 0, -1].mean(0)


def test_ap_and_its_bootstrap_resamples_match_pycocotools(cli):
    coco, results = write_random_dataset()
    flags = ["--predictions", "results.json", "--ov_coco.novel_classes", "[Cow, doe]", "--json"]
    actual = json.loads(cli("score", "ov_coco=labels.json", *flags))
    expected = compute_reference_ap(coco, results)
    assert 10 < actual["score"] == pytest.approx(expected[2])
    assert actual["base"] == pytest.approx(expected[:2].mean())
    assert list(actual["classes"]) == CLASS_NAMES[:3]
    assert actual["n"] == IMAGE_COUNT

    config = Config(ov_coco=OvCocoConfig(novel_classes=CLASS_NAMES[2:]))
    dataset = load_box_benchmark(BenchmarkSpec.from_string("ov_coco=labels.json"), config)
    images = [annotated_image.image for annotated_image in dataset.images]
    predictions = read_box_predictions(Path("results.json"), Path("labels.json"), images)
    random_resamples = np.random.default_rng(1).multinomial(IMAGE_COUNT, [1 / IMAGE_COUNT] * IMAGE_COUNT, 4)
    resamples = np.vstack([np.ones(IMAGE_COUNT, int), random_resamples])
    mean_ap = compute_group_mean_ap(compute_box_grades(dataset, predictions), resamples)
    for index, image_counts in enumerate(resamples):
        expected = compute_reference_ap(coco, results, image_counts)
        assert mean_ap["novel"][index] == pytest.approx(expected[2])
        assert mean_ap["base"][index] == pytest.approx(expected[:2].mean())


def test_score_command_reproduces_the_test_result_of_a_custom_detector(cli, untrained, tmp_path):
    benchmark = f"ov_coco={write_boxes(tmp_path / 'boxes')}"
    split_flags = ["--ov_coco.novel_classes", "[blue square]"]
    for noun, expected_score in (("square", 100), ("circle", 0)):
        detector_flags = ["--detection.objects.init_args.noun", noun]
        cli("test", "--config", untrained, "--benchmark", benchmark, *split_flags, *detector_flags, "--out", noun)
        result = json.loads(Path(noun, "scores.json").read_text())["benchmarks"]["ov_coco"]
        assert [result["score"], result["base"]] == pytest.approx([expected_score] * 2)
        prediction_flags = ["--predictions", f"{noun}/predictions/ov_coco.jsonl", "--json"]
        assert json.loads(cli("score", benchmark, *split_flags, *prediction_flags)) == result


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--ov_coco.novel_classes", "[Red Square]", "--ov_coco.base_classes", "[red square]"],
            "Red Square is in both",
        ),
        (["--ov_coco.novel_classes", "[pink square]"], "boxes.json: its categories lack pink square"),
        ([], "its categories lack person, bicycle"),
        (["--benchmark", "pope=x"], "Run a separate `test`"),
        (["--ov_coco.novel_classes", "[red square]", "--ov_coco.image_root", "nowhere"], "nowhere/0.png"),
    ],
)
def test_invalid_ov_coco_settings_are_rejected(cli, untrained, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        cli("test", "--config", untrained, "--benchmark", f"ov_coco={write_boxes(tmp_path / 'boxes')}", *flags)


def test_default_split_has_48_base_and_17_novel_classes():
    assert (len(BASE_CLASSES), len(NOVEL_CLASSES), len({*BASE_CLASSES, *NOVEL_CLASSES})) == (48, 17, 65)


def test_boxes_score_is_the_mean_pycocotools_ap_of_all_classes(cli):
    expected = compute_reference_ap(*write_random_dataset())[:3]
    actual = json.loads(cli("score", "boxes=labels.json", "--predictions", "results.json", "--json"))
    assert [class_result["score"] for class_result in actual["classes"].values()] == pytest.approx(expected)
    assert actual["score"] == pytest.approx(expected.mean())


def write_box_benchmark(ground_truth, predictions):
    """Write a `boxes` benchmark and a COCO results file, and return the `test` flags that use them.

    Each box is (image id, category id, column, score). Boxes in different columns do not overlap.
    """

    def to_coco_rows(boxes):
        return [
            {"image_id": image_id, "category_id": category_id, "bbox": [10 * column, 0, 8, 8], "score": score}
            for image_id, category_id, column, score in boxes
        ]

    for image_id in range(3):
        Image.new("RGB", (2000, 20), (image_id, 0, 0)).save(f"{image_id}.png")
    coco = {
        "images": [{"id": image_id, "file_name": f"{image_id}.png"} for image_id in range(3)],
        "annotations": to_coco_rows(ground_truth),
        "categories": [{"id": 0, "name": "ant"}, {"id": 1, "name": "<b>bee"}],
    }
    Path("labels.json").write_text(json.dumps(coco))
    Path("results.json").write_text(json.dumps(to_coco_rows(predictions)))
    init_args = "{results: results.json, images: labels.json, categories: labels.json}"
    return ["--config", "dino_results", "--detection.objects.init_args", init_args, "--benchmark", "boxes=labels.json"]


def test_boxes_reports_per_class_metrics_and_the_worst_images(cli, page):
    ground_truth = [(0, 0, 0, 1), (0, 0, 1, 1), (0, 0, 2, 1), (1, 0, 0, 1), (1, 1, 5, 1)]
    predictions = [(0, 0, 0, 0.9), (0, 0, 1, 0.2), (1, 0, 0, 0.8), (1, 1, 5, 0.9), (2, 0, 7, 0.7)]
    flags = write_box_benchmark(ground_truth, predictions)
    output = cli("test", *flags, "--out", "out")
    # Above 0.5, two of the four ants are detected, with one false positive. The count errors are 2, 0 and 1.
    ant_row = next(line.split() for line in output.splitlines() if " ant " in line)
    assert ant_row == ["ant", "4", "69.06", "66.67", "50.00", "1.00"]
    with pytest.raises(InputError, match="threshold: was 0.5, is now 0.1"):
        cli("test", *flags, "--out", "out", "--detection.objects.threshold", 0.1)
    page.goto(Path(cli("report", "out").strip()).absolute().as_uri())
    cards = page.locator("#worst article")
    assert [card.locator("dd").all_inner_texts() for card in cards.all()] == [
        ["0.png", "2 ant", "none", "1 ant"],
        ["2.png", "none", "1 ant", "none"],
    ]
    assert cards.locator(".missed").count() == 2
    assert page.errors == []
    assert "<b>bee" in page.inner_text("body")


def test_image_with_over_100_objects_can_reach_full_ap(cli):
    boxes = [(0, 0, column, 0.9) for column in range(150)]
    cli("test", *write_box_benchmark(boxes, boxes), "--out", "out")
    assert json.loads(Path("out/scores.json").read_text())["benchmarks"]["boxes"]["score"] == 100
