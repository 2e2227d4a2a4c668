"""Test images stay out of training, and any overlap that remains is reported."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from scenes import read_lines, write_boxes, write_lines, write_table
from study_helpers import read_csv_rows

from detinfuse.benchmarks.box_datasets import load_detector_training_data
from detinfuse.inference.config_loader import load_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.tools.studies.tables import build_arms_table
from detinfuse.utils import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def fit_detector(cli, model):
    """Train a tiny detector for one step, and return the names of the images that it read."""
    from detinfuse.detection.dvdet.heads import VisionEncoderHost

    config = {
        "base": "own_detector.yaml",
        "dvdet": {"host": {"model": model("smooth_owl_vit")}, "heads": {"precision": "fp32", "tiles": False}},
        "training": {"epochs": 1, "batch_size": 100},
        "trainer": {"accelerator": "cpu", "min_steps": None},
    }
    Path("detector_recipe.yaml").write_text(yaml.safe_dump(config))
    get_view_key = VisionEncoderHost._get_view_key

    def run_fit(labels, *flags):
        image_names = set()

        def record_image(host, image, *arguments):
            image_names.add(Path(image.path).name)
            return get_view_key(host, image, *arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(VisionEncoderHost, "_get_view_key", record_image)
            cli("fit", "--config", "detector_recipe.yaml", "--train", labels, "--out", "detector", *flags)
        return image_names

    return run_fit


def read_image_names(table):
    return {Path(row["image"]).name for row in read_csv_rows(table)}


def write_subset(label_path, image_ids):
    labels = json.loads(label_path.read_text())
    labels["images"] = [image for image in labels["images"] if image["id"] in image_ids]
    labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] in image_ids]
    return write_lines(label_path.with_name(f"from_{image_ids.start}_to_{image_ids.stop}.json"), [labels])


def get_detector_image_names(*label_paths):
    config = load_config(["own_detector.yaml"], None, {"training.data": [str(path) for path in label_paths]})
    data = load_detector_training_data(config)
    return {Path(annotated.image.path).name for annotated in data.train_dataset.images + data.validation_dataset.images}


def get_overlap(cli, run, table, *flags):
    """Test `run` on `table`, and return the result's count of training images and whether some are unknown."""
    shutil.rmtree("tested", ignore_errors=True)
    cli("test", "--run", run, "--benchmark", f"custom={table}", "--out", "tested", *flags)
    result = RunDirectory("tested").results()["custom"]
    return result.get("training_images", 0), result.get("training_images_unknown", False)


@pytest.mark.parametrize(("image_count", "flags"), [(15, []), (30, ["--seed", 1]), (30, ["--test_share", 0.5])])
def test_a_detector_excludes_the_test_images_of_an_earlier_prepare(cli, image_count, flags):
    labels = write_boxes(Path("labels"), image_count)
    cli("prepare", "--boxes", labels, "--out", "questions", *flags)
    test_images = read_image_names("questions/test.csv")
    assert test_images and not test_images & get_detector_image_names(labels)
    shutil.rmtree("questions")
    assert len(get_detector_image_names(labels)) == round(0.8 * image_count)


def test_prepare_excludes_the_training_images_of_an_earlier_detector(cli, fit_detector):
    labels = write_boxes(Path("labels"), 30)
    detector_images = fit_detector(labels)
    assert len(detector_images) == 24
    cases = [(30, ["--seed", 1]), (30, ["--test_share", 0.5]), (25, []), (40, [])]
    for index, (image_count, flags) in enumerate(cases):
        cli("prepare", "--boxes", write_boxes(Path("labels"), image_count), "--out", f"questions{index}", *flags)
        test_images = read_image_names(f"questions{index}/test.csv")
        assert test_images and not test_images & detector_images
        assert not test_images & read_image_names(f"questions{index}/train.csv")


def test_a_detector_run_keeps_its_split_after_the_test_table_is_deleted(cli, fit_detector):
    labels = write_boxes(Path("labels"), 16)
    cli("prepare", "--boxes", labels, "--out", "questions", "--test_share", 0.5)
    assert len(fit_detector(labels)) == 8
    shutil.rmtree("questions")
    assert fit_detector(labels) == set()


def test_a_detector_excludes_the_images_of_a_separate_test_file(cli):
    all_labels = write_boxes(Path("labels"), 36)
    train_labels = write_subset(all_labels, range(30))
    cli("prepare", "--boxes", train_labels, write_subset(all_labels, range(10, 36)), "--out", "questions")
    assert get_detector_image_names(train_labels) <= {f"{index}.png" for index in range(10)}
    with pytest.raises(InputError, match="training images are test images of .*questions/test.csv"):
        get_detector_image_names(write_subset(all_labels, range(10, 30)))


def test_calibrate_excludes_the_test_images_of_a_small_label_set(cli, untrained, detected):
    labels = write_boxes(Path("labels"), 16)
    cli("calibrate", "--config", untrained, "--train", labels)
    calibration_images = set(detected())
    cli("prepare", "--boxes", labels, "--out", "questions")
    test_images = read_image_names("questions/test.csv")
    assert len(calibration_images) == 13 and test_images and not test_images & calibration_images


def test_a_run_records_the_images_of_its_detector_and_initial_adapter(cli, recipe, fit_detector, tmp_path):
    test_table = write_table(tmp_path / "test_data", 12)
    rows = read_lines(test_table)
    second_rows = [row for row in rows if row["image"] == "images/9.png"]
    second_table = write_lines(test_table.with_name("second.jsonl"), second_rows)
    fit_detector(write_boxes(Path("labels"), 8), "--dvdet.heads.test_share", 0)
    cli("fit", "--config", recipe, "--config", "detector/detector.yaml", "--out", "first")
    cli("fit", "--config", recipe, "--train", second_table, "--model.adapter", "first/adapter", "--out", "second")
    # Images 0 to 7 trained the detector, 0 to 4 the first adapter, and 9 the second.
    assert get_overlap(cli, "first", test_table, "--testing.answer_with", "detector") == (8, False)
    for run in ("first", "second"):
        shutil.move(f"{run}/adapter/training_images.json", f"{run}.json")
    assert get_overlap(cli, "second", test_table) == (9, False)
    shutil.move("second.json", "second/adapter/training_images.json")
    for directory in ("detector", "first", "data", "labels"):
        shutil.rmtree(directory)
    assert get_overlap(cli, "second", test_table) == (9, False)
    assert get_overlap(cli, "second", test_table, "--model.adapter", "null") == (0, False)
    cli("test", "--run", "second", "--benchmark", f"custom={test_table}")
    for name, flags in (("adapter_export", []), ("merged_export", ["--merged"])):
        cli("export", "--run", "second", "--out", name, *flags)
        assert get_overlap(cli, name, test_table) == (9, False)
        assert "9 images were used in training" in Path(name, "README.md").read_text()
        assert ".png" not in Path(name, "training_images.json").read_text()


def test_a_run_of_format_1_derives_its_training_images_while_their_files_exist(cli, tmp_path):
    shutil.copytree(FIXTURES / "format_1", tmp_path, dirs_exist_ok=True)
    table = shutil.move("questions.jsonl", "moved.jsonl")
    assert get_overlap(cli, "finished", table) == (0, True)
    shutil.copy(table, "questions.jsonl")
    assert get_overlap(cli, "finished", table) == (2, False)
    comparison = Comparison({"run": [RunDirectory("tested")], "earlier": [RunDirectory("tested")]}, "earlier")
    assert not any(score.interval for score in comparison.arm_scores)
    assert build_arms_table(comparison).rows[0][-1] == "custom: all 2 images were used in training"


def test_a_box_test_reports_the_overlap_with_a_detector_of_format_1(cli, tmp_path):
    shutil.copytree(FIXTURES / "format_1_dvdet", tmp_path, dirs_exist_ok=True)
    output = cli("test", "--run", "finished", "--benchmark", "ov_coco=boxes.json", "--out", "tested")
    assert "overlap: 4 images were used in training" in output
    assert Comparison({"run": [RunDirectory("tested")]}, "run").overlaps["ov_coco"].is_total


def test_a_comparison_of_box_tests_excludes_training_images(cli, untrained):
    label_path = write_boxes(Path("labels"), 12)
    labels = json.loads(label_path.read_text())
    for box in labels["annotations"]:
        if box["image_id"] in (1, 2, 7):
            box["bbox"] = [0, 0, 2, 2]
    write_lines(label_path, [labels])
    for name, path in (("all", label_path), ("unseen", write_subset(label_path, range(4, 12)))):
        cli("test", "--config", untrained, "--benchmark", f"boxes={path}", "--out", name)
    image_names = [record["image"] for record in read_lines(Path("all/predictions/boxes.jsonl"))]
    RunDirectory("all").update_part(
        "test/boxes", training_images=[image_names.index(f"{index}.png") for index in range(4)]
    )
    score = Comparison({"all": [RunDirectory("all")]}, "all").get_overall_scores("all")["boxes"]
    assert score == pytest.approx(RunDirectory("unseen").results()["boxes"]["score"])
    assert RunDirectory("all").results()["boxes"]["score"] < score < 100
