"""Reading box annotations in every supported format, and generating questions from them."""

import csv
import functools
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from annotation_helpers import YOLO_BOX_ROW, write_coco, write_file, write_yolo_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import draw_scene, write_boxes, write_lines
from study_helpers import read_csv_rows

from detinfuse.data.annotations import AnnotatedImage, BoxDataset, read_box_dataset
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.data.inflection import add_article, pluralize_name, to_countable_name, to_readable_name
from detinfuse.detection import Picture, Yolo
from detinfuse.models.evidence.detector_answers import answer_from_detections
from detinfuse.models.evidence.templates import get_train_templates
from detinfuse.tools.prepare.box_questions import compute_count_thresholds, format_questions, select_questions
from detinfuse.utils import InputError


def get_stems(dataset):
    return sorted(Path(annotated.image.path).stem for annotated in dataset.images)


def read_split_stems(path):
    """Return the image stems of the training split and of the test split."""
    return [get_stems(split) for split in read_box_dataset(Path(path)).split_train_test()]


@pytest.mark.parametrize(
    "yaml_text",
    [
        "path: {root}\ntrain: train/images\nval: valid/images\ntest: test/images",
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "train: [train/images/a, train/images/b]\nval: valid/images\ntest: [test/images]",
        "train: train.txt\nval: valid/images\ntest: test.txt",
    ],
)
def test_data_yaml_selects_the_same_images_as_ultralytics(yaml_text, tmp_path, monkeypatch):
    from ultralytics.data import utils
    from ultralytics.data.base import BaseDataset

    for seed, directory in enumerate(["train/images/a", "train/images/b", "valid/images", "test/images"]):
        write_yolo_images(f"set/{directory}/{{}}.png", [seed])
    draw_scene(Path("set/runs/detect/results.png"), 9)
    write_file("set/train.txt", f"./train/images/a/0.png\n{tmp_path}/set/train/images/b/1.png\n")
    write_file("set/test.txt", "./test/images/3.png\r\n")
    file = write_file(
        f"{'elsewhere' if 'root' in yaml_text else 'set'}/data.yaml",
        yaml_text.format(root=tmp_path / "set") + "\nnames: [cat]",
    )
    # Some releases would download a font here.
    monkeypatch.setattr(utils, "check_font", lambda *_: None, raising=False)
    reference = utils.check_det_dataset(file.absolute(), autodownload=False)
    loader = SimpleNamespace(prefix="", fraction=1.0)
    expected = [
        [Path(name).stem for name in BaseDataset.get_img_files(loader, reference[split])] for split in ("train", "test")
    ]
    assert read_split_stems(file) == expected == [["0", "1"], ["3"]]


@pytest.mark.parametrize(
    "yaml_text",
    [
        "path: /content/set\ntrain: images/train\nval: images/val",
        "train: /content/set/images/train\nval: C:\\data\\set\\images\\val\ntest: ../test/images",
        "path: ../datasets/set\ntrain: images/train\nvalidation: images/val\ntest:",
    ],
)
def test_paths_from_another_machine_resolve_relative_to_data_yaml(yaml_text):
    write_yolo_images("set/images/train/{}.png", [0, 1])
    write_yolo_images("set/images/val/{}.png", [2])
    assert (
        read_split_stems(write_file("set/data.yaml", f"{yaml_text}\nnames: {{0: cat}}"))
        == read_split_stems("set")
        == [["0", "1"], ["2"]]
    )


def test_training_and_calibration_never_see_the_test_split(cli, untrained, detected):
    document = json.loads(write_boxes(Path("all"), 12).read_text())
    for split, image_ids in {"train": range(6), "valid": range(6, 9), "test": range(9, 12)}.items():
        images = [
            image | {"file_name": draw_scene(Path(f"set/{split}/{image['id']}.png"), image["id"]).name}
            for image in document["images"]
            if image["id"] in image_ids
        ]
        boxes = [box for box in document["annotations"] if box["image_id"] in image_ids]
        write_lines(Path(f"set/{split}/_annotations.coco.json"), [document | {"images": images, "annotations": boxes}])
    cli("calibrate", "--config", untrained, "--train", "set")
    assert detected() == [f"{index}.png" for index in range(6)]
    cli("test", "--config", untrained, "--benchmark", "ov_coco=set", "--ov_coco.novel_classes", "[red square]")
    assert detected() == ["10.png", "11.png", "9.png"]
    cli("prepare", "--boxes", "set/train/_annotations.coco.json", "set/test/_annotations.coco.json", "--out", "two")
    cli("prepare", "--boxes", "set", "--out", "one")
    for split in ("train", "test"):
        rows = read_csv_rows(f"one/{split}.csv")
        assert rows == read_csv_rows(f"two/{split}.csv") and {Path(row["image"]).parent.name for row in rows} == {split}


@pytest.mark.parametrize("test_split", ["", "val: train/images", "val: ../valid/images"])
def test_augmented_copies_stay_in_one_split(test_split):
    for original in range(10):
        write_yolo_images(f"set/train/images/p{original}_jpg.rf.{{}}.png", range(3 * original, 3 * original + 3))
    train, test = read_split_stems(write_file("set/data.yaml", f"train: ../train/images\n{test_split}\nnames: [cat]"))
    assert (len(train), len(test)) == (24, 6) and not {name[:2] for name in train} & {name[:2] for name in test}
    write_yolo_images("set/test/images/p0_jpg.rf.{}.png", [40])
    train, test = read_split_stems(write_file("set/data.yaml", "train: train/images\ntest: test/images\nnames: [cat]"))
    assert (len(train), test) == (27, ["p0_jpg.rf.40"])


def test_class_without_boxes_gets_no_questions(cli):
    document = json.loads(write_boxes(Path("set"), 20).read_text())
    document["categories"].insert(0, {"id": 9, "name": "pieces", "supercategory": "none"})
    cli("prepare", "--boxes", write_lines(Path("set/boxes.json"), [document]), "--out", "out")
    assert (
        "piece" not in Path("out/train.csv").read_text()
        and "There is a red square in" in Path("out/train.csv").read_text()
    )


def test_cvat_yolo_export():
    write_yolo_images("set/obj_train_data/{}.png", [1, 2])
    write_file("set/obj.names", "cat\n")
    write_file("set/train.txt", "data/obj_train_data/1.png\ndata/obj_train_data/2.png\n")
    write_file("set/obj.data", "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n")
    draw_scene(Path("set/drawings/1.boxes.jpg"), 5)
    for path in ("set", "set/obj.data"):
        dataset = read_box_dataset(Path(path))
        assert dataset.count_boxes() == {"cat": 2}
        assert get_stems(dataset) == ["1", "2"]


@pytest.mark.parametrize(
    ("annotation_file", "name", "image"),
    [
        ("annotations/instances_default.json", "a.png", "images/default/a.png"),
        ("annotations/instances_default.json", "a.png", "images/a.png"),
        ("annotations/instances_train2017.json", "a.png", "train2017/a.png"),
        ("result.json", "images\\a.png", "images/a.png"),
        ("result.json", "../../label-studio/media/upload/1/a.png", "images/a.png"),
    ],
)
def test_coco_images_are_found_in_the_layout_of_each_tool(annotation_file, name, image):
    draw_scene(Path("set", image), 0)
    file = write_coco(f"set/{annotation_file}", [name], [(0, [1, 2, 30, 40])])
    for path in (file, Path("set")):
        assert [annotated.image.path for annotated in read_box_dataset(path).images] == [
            str(Path("set", image).absolute())
        ]


@pytest.mark.parametrize(
    ("corrupt_document", "message"),
    [
        (lambda document: document["annotations"][0].update(iscrowd=1), "all 1 annotations have iscrowd 1.*CVAT"),
        (
            lambda document: document["images"][1].update(id=0),
            "images record 2: the image id 0 is already used by a.png",
        ),
        (
            lambda document: document["images"][1].update(file_name="a.png"),
            "a.png is listed twice, with different boxes",
        ),
        (
            lambda document: document["annotations"][0].update(bbox=[0.1, 0.2, 0.3, 0.4]),
            "record 1: the box coordinates are between 0 and 1",
        ),
        (
            lambda document: document["categories"].append({"id": 0, "name": "dog"}),
            "the class id 0 is already used by cat",
        ),
        (lambda document: document.pop("images"), "not a format of box labels"),
    ],
)
def test_invalid_coco_annotations_are_rejected_with_their_cause(corrupt_document, message):
    file = write_coco(
        "set/labels.json", [draw_scene(Path(f"set/{name}.png"), ord(name)).name for name in "ab"], [(0, [1, 2, 30, 40])]
    )
    document = json.loads(file.read_text())
    corrupt_document(document)
    with pytest.raises(InputError, match=message):
        read_box_dataset(write_lines(file, [document]))


def test_case_variants_are_merged_and_equal_plurals_are_rejected():
    draw_scene(Path("a.png"), 0)
    boxes = [(index, [index, 2, 30, 40]) for index in range(2)]
    assert read_box_dataset(write_coco("labels.json", ["a.png"], boxes, ["Dog", "dog"])).count_boxes() == {"Dog": 2}
    file = write_coco("labels.json", ["a.png"], boxes, ["glass", "glasses"])
    with pytest.raises(InputError, match="glass and glasses both have the plural.*--detection.class_names"):
        read_box_dataset(file)
    assert read_box_dataset(file, None, {"Glass": "tumbler"}).classes == ["glasses", "tumbler"]


@pytest.mark.parametrize(
    ("yaml_text", "rows", "expected"),
    [
        ("names: [cat]\nkpt_shape: [2, 2]", "0 .8 .5 .2 .2 0 0 .8 .5\n", [("cat", 0.8)]),
        ("names: [cat]", "0 .8 .5 .2 .2 0 0 0 .8 .5 2\n", [("cat", 0.8)]),
        ("names: [cat]", "0 .7 .4 .9 .4 .9 .6 .7 .6\n", [("cat", 0.8)]),
        ("names: [cat]", YOLO_BOX_ROW * 2, [("cat", 0.25)]),
        ("names: [cat]", "0 .2 .5 .2 .2\r0 .5 .5 .2 .2\r0 .8 .5 .2 .2\r", [("cat", 0.2), ("cat", 0.5), ("cat", 0.8)]),
        ("names: [no, yes, 007]", YOLO_BOX_ROW + "2 .5 .5 .2 .2", [("no", 0.25), ("007", 0.5)]),
        ("names: [cat]", YOLO_BOX_ROW + "0 .5 .5 0 .2", [("cat", 0.25)]),
    ],
)
def test_yolo_row_formats(yaml_text, rows, expected):
    write_yolo_images("set/images/{}.png", [1], rows)
    [(_, boxes, *_)] = read_box_dataset(write_file("set/data.yaml", yaml_text)).images
    assert list(zip(boxes.labels, boxes.centers[:, 0].round(2).tolist(), strict=True)) == expected


def test_oriented_box_weights_give_axis_aligned_boxes(offline):
    offline()
    from ultralytics import YOLO

    yolo = YOLO("yolov8n-obb.yaml")
    image = Image.open(draw_scene(Path("a.png"), 2))
    for head in yolo.model.model[-1].cv3:
        head[-1].bias.data.fill_(0)
    yolo.save("obb.pt")
    detector = Yolo("obb.pt", size=160)
    detector.load("cpu")
    expected = YOLO("obb.pt").predict(image, conf=0.05, imgsz=160)[0].obb.xyxy.numpy() / (image.size * 2)
    assert len(expected)
    np.testing.assert_allclose(detector.detect([Picture(image)])[0].boxes, expected.clip(0, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("class_name", "expected_singular", "expected_plural"),
    [
        ("RBC", "an RBC", "RBCs"),
        ("WBCs", "a WBC", "WBCs"),
        ("Platelets", "a platelet", "platelets"),
        ("hard_hat", "a hard hat", "hard hats"),
        ("HardHat", "a hard hat", "hard hats"),
        ("black-bishop", "a black bishop", "black bishops"),
        ("PERSON", "a person", "people"),
        ("T-Shirt", "a t-shirt", "t-shirts"),
        ("bus", "a bus", "buses"),
        ("cactus", "a cactus", "cacti"),
        ("uniform", "a uniform", "uniforms"),
        ("scissors", "a pair of scissors", "pairs of scissors"),
        ("vitamin C", "a vitamin C", "vitamin C"),
        ("M8_bolt", "an M8 bolt", "M8 bolts"),
    ],
)
def test_class_name_inflection(class_name, expected_singular, expected_plural):
    name = to_countable_name(to_readable_name(class_name))
    assert add_article(name) == expected_singular
    assert pluralize_name(name) == expected_plural
    detections = {"objects": (Detections([class_name], [1], [[0, 0, 1, 1]]), 0.5)}
    assert answer_from_detections(f"How many {expected_plural} are in the image?", detections) == "1"


def test_class_names_setting_applies_to_questions_and_detection_text(cli, untrained):
    write_file("names.yaml", "detection.class_names: {red square: Warning_Signs}")
    cli("prepare", "--boxes", write_boxes(Path("set"), 20), "--config", "names.yaml", "--out", "out")
    assert (
        "There is a warning sign in" in Path("out/train.csv").read_text()
        and "red" not in Path("out/train.csv").read_text()
    )
    assert "1 warning sign:" in cli("detect", "set/images/1.png", "--config", untrained, "--config", "names.yaml")


def test_the_same_boxes_in_all_four_formats_give_the_same_tables(cli):
    rng = np.random.default_rng(0)
    names = ["ant", "bee", "cow"]
    table = [["filename", "class", "xmin", "ymin", "xmax", "ymax"]]
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(names)]
    document = {"images": [], "annotations": [], "categories": categories}
    for index in range(40):
        file_name = f"{index}.png"
        size = Image.open(draw_scene(Path("images", file_name), index)).size
        origins = rng.integers(0, np.array(size) - 10, (index % 5, 2))
        document["images"].append({"id": index, "file_name": file_name})
        table_rows = []
        yolo_text = ""
        voc_objects = ""
        for x, y in origins.tolist():
            class_id = int(rng.integers(3))
            document["annotations"].append({"image_id": index, "category_id": class_id, "bbox": [x, y, 10, 8]})
            table_rows.append([file_name, names[class_id], x, y, x + 10, y + 8])
            normalized_box = np.divide([x + 5, y + 4, 10, 8], size * 2).round(6)
            yolo_text += f"{class_id} {' '.join(map(str, normalized_box))}\n"
            bndbox = f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + 10}</xmax><ymax>{y + 8}</ymax></bndbox>"
            voc_objects += f"<object><name>{names[class_id]}</name>{bndbox}</object>"
        # Reversed, because the order of the boxes must not matter.
        table += table_rows[::-1] or [[file_name]]
        write_file(f"yolo/labels/{index}.txt", yolo_text)
        write_file(f"voc/{index}.xml", f"<annotation>{voc_objects}</annotation>")
    write_file("yolo/classes.txt", "\n".join(names))
    write_file("table.csv", "".join(";".join(map(str, row)) + "\n" for row in table))
    outputs = []
    for path in (write_lines(Path("coco.json"), [document]), "yolo", "voc", "table.csv"):
        cli("prepare", "--boxes", path, "--images", "images", "--out", f"out-{path}")
        outputs.append([read_csv_rows(f"out-{path}/{split}.csv") for split in ("train", "test")])
    assert outputs == outputs[:1] * 4
    assert len({row["category"] for row in outputs[0][0]}) == 12


TEMPLATE_SLOT = re.compile(r"\b([XYN]|[Aa]re|a)(?:(?<=[XY])s)?\b")
SLOT_PATTERNS = {
    "X": r"(?P<first>\w+)",
    "Y": r"(?P<second>\w+)",
    "N": r"(?P<count>\w+)",
    "Are": "(?:Are|Is)",
    "are": "(?:are|is)",
    "a": "an?",
}
CLASS_NAMES = "ant bee rbc wbc platelet fish jellyfish penguin puffin shark starfish stingray".split()
# For each kind of question, its answer from the (x, y) box centers of its first and second class, and its count.
ANSWER_FUNCTIONS = {
    "existence": lambda first, second, count: bool(first),
    "count": lambda first, second, count: str(len(first)),
    "exactly": lambda first, second, count: len(first) == count,
    "more_than": lambda first, second, count: len(first) > count,
    "fewer_than": lambda first, second, count: len(first) < count,
    "more": lambda first, second, count: len(first) > len(second),
    "on_left": lambda first, second, count: any(x < 0.5 for x, _ in first),
    "on_right": lambda first, second, count: any(x > 0.5 for x, _ in first),
    "position": lambda first, second, count: "Left" if first[0][0] < 0.5 else "Right",
    "relative_position": lambda first, second, count: "Left" if first[0][0] < second[0][0] else "Right",
    "left_of": lambda first, second, count: first[0][0] < second[0][0],
    "above": lambda first, second, count: first[0][1] < second[0][1],
    "below": lambda first, second, count: first[0][1] > second[0][1],
}


@functools.cache
def compile_templates(kind):
    return [
        re.compile(TEMPLATE_SLOT.sub(lambda slot: SLOT_PATTERNS[slot[1]], re.escape(template)))
        for template in get_train_templates(kind)
    ]


def has_valid_slots(slots):
    names = [name for slot, name in slots.items() if slot != "count"]
    has_known_classes = all(name.lower().removesuffix("s") in CLASS_NAMES for name in names)
    return has_known_classes and re.fullmatch(r"one|\d+", slots.get("count", "1"))


def compute_expected_answer(question, boxes):
    """Answer `question` from each box's (class, center x, center y), independently of detinfuse's question parser."""

    def get_centers(name):
        return [(x, y) for class_name, x, y in boxes if name.lower() in (class_name, f"{class_name}s")]

    slots_by_kind = {}
    for kind in ANSWER_FUNCTIONS:
        for pattern in compile_templates(kind):
            match = pattern.fullmatch(question)
            if match and has_valid_slots(match.groupdict()):
                slots_by_kind[kind] = match.groupdict()
    [(kind, slots)] = slots_by_kind.items()
    count = int(slots.get("count", "0").replace("one", "1"))
    answer = ANSWER_FUNCTIONS[kind](get_centers(slots["first"]), get_centers(slots.get("second", "")), count)
    if isinstance(answer, str):
        return answer
    return "Yes" if answer else "No"


def assert_balanced(question_answer_pairs):
    """Assert that the two most frequent answers to each question are equally frequent."""
    answer_counts = defaultdict(Counter)
    for question, answer in question_answer_pairs:
        answer_counts[question][answer] += 1
    for counts in answer_counts.values():
        assert len(counts) > 1
        (_, first_count), (_, second_count) = counts.most_common(2)
        assert first_count == second_count


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(["ant", "bee"]), st.floats(0.05, 0.95), st.floats(0.05, 0.95)), max_size=4),
        min_size=1,
        max_size=12,
    ),
    st.booleans(),
)
def test_generated_answers_are_correct_and_balanced(boxes_by_image, vary_templates):
    images = []
    for index, boxes in enumerate(boxes_by_image):
        corners = [[x - 0.05, y - 0.05, x + 0.05, y + 0.05] for _, x, y in boxes]
        detections = Detections([name for name, _, _ in boxes], [1] * len(boxes), corners)
        images.append(AnnotatedImage(ImageInfo(str(index), str(index), 9, 9), detections))
    dataset = BoxDataset(images, [])
    selected, _ = select_questions(dataset, compute_count_thresholds(dataset), 0)
    rows = format_questions(selected, dataset, Path(), vary_templates)
    assert all(compute_expected_answer(row.question, boxes_by_image[int(row.image)]) == row.answer for row in rows)
    assert len(set(rows)) == len(rows)
    assert_balanced((row.question, row.answer) for row in rows)


def read_bccd_boxes(root, image_path):
    """Return (class, center x, center y) for each non-empty box of a 640 x 480 image."""
    boxes = []
    for element in ElementTree.parse(root / f"Annotations/{image_path.stem}.xml").findall("object"):
        x1, y1, x2, y2 = (int(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
        if x1 < x2:
            boxes.append((element.findtext("name").lower().removesuffix("s"), (x1 + x2) / 1280, (y1 + y2) / 960))
    return boxes


def read_aquarium_boxes(root, image_path):
    """Return (class, center x, center y) for each non-empty box."""
    names = yaml.safe_load((root / "data.yaml").read_text())["names"]
    lines = (image_path.parents[1] / f"labels/{image_path.stem}.txt").read_text().splitlines()
    return [
        (names[int(class_id)], float(x), float(y))
        for class_id, x, y, width, height in csv.reader(lines, delimiter=" ")
        if float(width) and float(height)
    ]


@pytest.mark.parametrize(("name", "read_boxes"), [("bccd", read_bccd_boxes), ("aquarium", read_aquarium_boxes)])
def test_public_datasets_give_correct_and_balanced_questions(cli, shared, name, read_boxes):
    root = shared / "photos" / name
    read_cached_boxes = functools.cache(read_boxes)
    assert "50.0 on its yes/no questions" in cli("prepare", "--boxes", root, "--out", ".")
    for table, voc_split, yolo_split in (("train", "train", "train"), ("test", "val", "valid")):
        if name == "bccd":
            stems = (root / f"ImageSets/Main/{voc_split}.txt").read_text().split()
        else:
            stems = [path.stem for path in root.glob(f"{yolo_split}/images/*")]
        rows = read_csv_rows(f"{table}.csv")
        assert {Path(row["image"]).stem for row in rows} <= set(stems)
        assert len(rows) > 3 * len(stems)
        for row in rows:
            boxes = read_cached_boxes(root, Path(row["image"]))
            assert compute_expected_answer(row["question"], boxes) == row["answer"]
        assert_balanced((row["question"], row["answer"]) for row in rows)
        prefixes = {row["question"][:8] for row in rows if row["category"] == "count"}
        if table == "test":
            assert prefixes == {"How many"}
        else:
            assert len(prefixes) > 5


@pytest.mark.parametrize("label_format", ["voc", "yolo"])
def test_dataset_root_may_be_named_labels(label_format):
    draw_scene(Path("other/0.png"), 1)
    if label_format == "voc":
        draw_scene(Path("labels/JPEGImages/0.png"), 0)
        box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
        write_file("labels/Annotations/0.xml", f"<annotation><object><name>cat</name>{box}</object></annotation>")
        write_file("labels/ImageSets/Main/train.txt", "0")
    else:
        write_yolo_images("labels/train/images/{}.png", [0])
        write_file("labels/data.yaml", "train: ../train/images\nnames: [cat]")
    [image] = read_box_dataset(Path("labels")).images
    assert (image.boxes.labels, image.split) == (("cat",), "train")
