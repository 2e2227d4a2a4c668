"""The `prepare` and `calibrate` commands."""

import io
import json
import zipfile
from collections import Counter
from pathlib import Path

import av
import numpy as np
import official_layouts
import pytest
import yaml
from PIL import Image
from scenes import draw_scene, write_lines
from study_helpers import read_csv_rows

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.sources import read_config_sources
from detinfuse.inference.config_loader import resolve_config
from detinfuse.tools.prepare.catalog import CATALOG
from detinfuse.utils import InputError


def test_shipped_recipes_use_the_paths_of_the_catalog():
    config = resolve_config(read_config_sources("rbi_7b.yaml"))
    for spec in map(BenchmarkSpec.from_string, config.testing.benchmarks):
        assert spec.path == Path("data", CATALOG[spec.name].annotation_path).absolute()
    expected_paths = [f"data/{CATALOG[name].annotation_path}" for name in ("mix665k", "lcs558k")]
    assert config.training.data + config.pretraining.data == expected_paths


def test_an_interrupted_download_resumes_and_a_missing_image_is_reported(cli, capsys, serve, tmp_path):
    official_layouts.mm_vet(tmp_path / "source")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        zip_file.writestr("mm-vet/padding", np.random.default_rng(0).bytes(400_000))
        zip_file.writestr("../../images/escaped", "")
        for name in ("mm-vet.json", "images/v1_0.png", "images/v1_1.png"):
            zip_file.write(tmp_path / "source" / name, f"mm-vet/{name}")
    content = archive.getvalue()
    offsets = []

    def handle_request(request):
        if request.path.endswith(".py"):
            return 200, {}, b'import os\nprompt = """Question | Correctness\n"""\nos.abort()\n'
        offsets.append(int(request.headers.get("Range", "bytes=0-")[6:-1]))
        if len(offsets) == 1:
            return 200, {"Content-Length": len(content), "ETag": '"one"'}, content[:300_000]
        assert request.headers["If-Range"] == '"one"'
        return 206, {}, content[offsets[-1] :]

    with pytest.raises(InputError, match="Not ready"):
        cli("prepare", "mm_vet")
    assert "eval/mm-vet/judge_prompt.txt" in capsys.readouterr().out
    flags = ["prepare", "mm_vet", "--download", "--mirror", serve(handle_request)]
    with pytest.raises(InputError, match="the download failed"):
        cli(*flags)
    assert "ready, with 2 questions" in cli(*flags)
    assert len(offsets) == 2 and offsets[1] > 200_000
    assert not list(Path("data/downloads").iterdir())
    assert Path("data/eval/mm-vet/judge_prompt.txt").read_text() == "Question | Correctness\n"
    assert not list(tmp_path.rglob("escaped"))
    Path("data/eval/mm-vet/images/v1_1.png").unlink()
    with pytest.raises(InputError):
        cli("prepare", "mm_vet")
    assert "record v1_1: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("question_type", "segment", "frame_index"), [(10, None, 9), (11, [0.4, 1.5], 9), (12, [2, 9], 5)]
)
def test_prepare_extracts_the_middle_frame_of_a_seed_video(cli, tmp_path, question_type, segment, frame_index):
    seed_directory = tmp_path / "data/eval/seed_bench"
    official_layouts.seed(seed_directory)
    labels = json.loads((seed_directory / "SEED-Bench.json").read_text())
    labels["questions"][1] |= {"question_type_id": question_type, "segment": segment, "question_id": "v1"}
    write_lines(seed_directory / "SEED-Bench.json", [labels])
    write_video(seed_directory / "videos/clip.mp4", range(0, 240, 12))
    cli("prepare", "seed")
    frame = Image.open(seed_directory / f"SEED-Bench-video-image/{question_type}_v1.png")
    assert frame.getpixel((9, 9))[0] == pytest.approx(12 * frame_index, abs=4)


def write_video(path, gray_levels):
    """Write a video at 10 frames per second, with one uniformly gray frame per level."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 10, width=64, height=48)
        for level in gray_levels:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), (level,) * 3))))
        # Flush the encoder.
        container.mux(stream.encode(None))


def test_a_breakfast_video_is_matched_by_its_camera_directory(cli, tmp_path):
    seed_directory = tmp_path / "data/eval/seed_bench"
    official_layouts.seed(seed_directory)
    labels = json.loads((seed_directory / "SEED-Bench.json").read_text())
    video_question = labels["questions"].pop()
    labels["questions"] += [
        video_question | {"question_id": f"v{camera}", "data_id": f"P03/cam{camera}/tea.avi"} for camera in (1, 2, 3)
    ]
    write_lines(seed_directory / "SEED-Bench.json", [labels])
    for camera in (1, 2):
        write_video(seed_directory / f"videos/Breakfast/P03/cam{camera}/tea.avi", [100 * camera] * 12)
    with pytest.raises(InputError, match="Not ready"):
        cli("prepare", "seed")
    frames = {
        path.stem: Image.open(path).getpixel((9, 9))[0] for path in seed_directory.glob("*-video-image/12_v[123].png")
    }
    assert frames == pytest.approx({"12_v1": 100, "12_v2": 200}, abs=4)


def test_coco_and_yolo_annotations_give_the_same_correct_and_balanced_tables(cli, shared, tmp_path):
    source = shared / "photos/coco_train"
    coco = json.loads((source / "instances.json").read_text())
    class_names = {category["id"]: category["name"] for category in coco["categories"]}
    images = {image["id"]: image for image in coco["images"]}
    (tmp_path / "yolo/labels").mkdir(parents=True)
    (tmp_path / "yolo/data.yaml").write_text(yaml.safe_dump({"names": list(class_names.values())}))
    box_counts = Counter()
    for annotation in coco["annotations"]:
        image = images[annotation["image_id"]]
        x, y, width, height = annotation["bbox"]
        yolo_box = np.divide([x + width / 2, y + height / 2, width, height], [image["width"], image["height"]] * 2)
        class_index = list(class_names).index(annotation["category_id"])
        with (tmp_path / "yolo/labels" / image["file_name"]).with_suffix(".txt").open("a") as file:
            print(class_index, *(f"{value:.6f}" for value in yolo_box), file=file)
        box_counts[image["file_name"], class_names[annotation["category_id"]]] += 1
    cli("prepare", "--boxes", source / "instances.json", "--out", "from_coco")
    cli("prepare", "--boxes", "yolo/data.yaml", "--images", source / "images", "--out", "from_yolo")

    train_rows = read_csv_rows("from_coco/train.csv")
    test_rows = read_csv_rows("from_coco/test.csv")
    assert train_rows == read_csv_rows("from_yolo/train.csv")
    assert test_rows == read_csv_rows("from_yolo/test.csv")
    assert len(train_rows) > 3 * len(test_rows) > 600
    assert not {row["image"] for row in train_rows} & {row["image"] for row in test_rows}
    assert Path("from_coco", train_rows[0]["image"]).exists()
    answer_counts = Counter(row["answer"] for row in train_rows)
    assert answer_counts["Yes"] == answer_counts["No"]
    assert answer_counts["Left"] == answer_counts["Right"]
    for row in test_rows:
        if row["category"] == "existence":
            class_name = row["question"].removesuffix(" in the image?").split(" ", 3)[3].removeprefix("pair of ")
            assert (box_counts[Path(row["image"]).name, class_name] > 0) == (row["answer"] == "Yes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--boxes", "a"], "--boxes needs --out DIR"),
        (["--boxes", "a", "b", "c", "--out", "out"], "an optional test path, but got 3"),
        (["--boxes", "a", "--out", "out", "--test_share", 1], "--test_share must be above 0 and below 1, but is 1.0"),
        (["--reword", "a"], "--reword needs --out DIR"),
        (["--list_images", "out"], "--list_images needs at least one NAME"),
        (["pope", "coco"], "Unknown dataset 'coco'"),
    ],
)
def test_prepare_rejects_invalid_arguments(cli, arguments, message):
    with pytest.raises(InputError, match=message):
        cli("prepare", *arguments)


def test_invalid_box_annotations_are_all_reported_with_file_and_row(cli, tmp_path):
    draw_scene(tmp_path / "yolo/images/train/a.png", 0)
    (tmp_path / "yolo/labels/train").mkdir(parents=True)
    Path("yolo/classes.txt").write_text("bolt\nnut\n")
    Path("yolo/labels/train/a.txt").write_text("0 .5 .5 .2 .2\n\n7 .5 .5 .2 .2\n1 .9 .5 .5 .2\n1 .5 .5\n")
    Path("yolo/labels/train/b.txt").write_text("0 .5 .5 .2 .2\n")
    with pytest.raises(
        InputError,
        match="(?s)a.txt, line 3: unknown class id 7.*line 4: the box lies outside.*line 5"
        ".*b.txt, line 1: these labels have no image",
    ):
        cli("prepare", "--boxes", "yolo", "--out", "out")
    boxes = [
        {"image_id": image, "category_id": category, "bbox": [0, 0, width, 9]}
        for image, category, width in ((1, 1, 500), (1, 2, 9), (3, 1, 9))
    ]
    coco = {
        "images": [{"id": 1, "file_name": "train/a.png"}, {"id": 2, "file_name": "gone.png"}],
        "categories": [{"id": 1, "name": "bolt"}],
        "annotations": boxes,
    }
    with pytest.raises(
        InputError,
        match="(?s)record 1: the box lies outside.*unknown class id 2.*unknown image id 3.*record 2: .*gone.png",
    ):
        cli("prepare", "--boxes", write_lines(tmp_path / "yolo/coco.json", [coco]), "--out", "out")


def test_calibrate_finds_the_threshold_between_true_and_false_boxes(cli, tmp_path):
    draw_scene(tmp_path / "a.png", 0)
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 20, 20]}
    second_box = box | {"bbox": [40, 40, 20, 20]}
    write_lines(
        tmp_path / "labels.json",
        [
            {
                "images": [{"id": 1, "file_name": "a.png"}],
                "categories": [{"id": 1, "name": "bolt"}],
                "annotations": [box, second_box],
            }
        ],
    )
    write_lines(tmp_path / "results.json", [[box | {"score": 0.9}, second_box | {"score": 0.62}, box | {"score": 0.5}]])
    write_lines(
        tmp_path / "counts.jsonl", [{"image": "a.png", "question": "How many bolts are in the image?", "answer": 1}]
    )
    detector = {
        "class_path": "detinfuse.detection.CocoResults",
        "init_args": {"results": "results.json", "images": "labels.json"},
    }
    for labels, expected in (("labels.json", 0.6), ("counts.jsonl", 0.85)):
        cli("calibrate", "--detection.objects", json.dumps(detector), "--train", labels)
        config = resolve_config([*read_config_sources("smolvlm_tfi"), *read_config_sources("threshold.yaml")])
        assert config.detection.objects.threshold == expected
    cli("calibrate", "--detection.texts", json.dumps(detector), "--kind", "texts", "--train", "labels.json")
    detection = resolve_config(read_config_sources("threshold.yaml")).detection
    assert (detection.objects.threshold, detection.texts.threshold) == (0.85, 0.6)
    with pytest.raises(InputError, match="Refusing to overwrite .*results.json"):
        cli("calibrate", "--train", "labels.json", "--out", "results.json")


def test_paraphrased_questions_keep_their_images_and_answers(cli, table):
    cli("prepare", "--reword", table, "--out", "other")
    source_table = BenchmarkSpec.from_string(f"custom={table}").create_benchmark()
    output_table = BenchmarkSpec.from_string("custom=other/reworded.csv").create_benchmark()
    for original, paraphrase in zip(source_table.questions, output_table.questions, strict=True):
        assert Path(source_table.resolve_image_path(original)).samefile(output_table.resolve_image_path(paraphrase))
        assert paraphrase.reference == original.reference
        assert paraphrase.category == original.category
        assert "in the image" not in paraphrase.text
    assert [question.text for question in output_table.questions[:2]] == [
        "Count the red squares in this photo.",
        "Does this photo show a red square?",
    ]
    free_form_table = write_lines(
        table.with_name("free.jsonl"), [{"image": "images/0.png", "question": "Why?", "answer": "So"}]
    )
    with pytest.raises(InputError, match="free.jsonl: none of its questions"):
        cli("prepare", "--reword", free_form_table, "--out", "none")
