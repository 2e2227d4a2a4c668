"""Annotation exports that are merged, renamed, rotated or saved on another file system."""

import json
import unicodedata
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from annotation_helpers import YOLO_BOX_ROW, write_coco, write_file, write_yolo_images
from PIL import Image, ImageDraw
from scenes import draw_scene, write_lines

from detinfuse.data.annotations import AnnotatedImage, BoxDataset, read_box_dataset
from detinfuse.data.class_names import filter_by_classes
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.tools.prepare import box_questions
from detinfuse.utils import InputError

COMPOSED = "crêpe"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)
BNDBOX = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
YAML = "train: images/train\nval: images/val\nnames: [cat]"


def read_classes(path):
    """Map each image's relative path to the classes of its boxes."""
    images = read_box_dataset(Path(path)).images
    return {str(Path(annotated.image.path).relative_to(Path.cwd())): annotated.boxes.labels for annotated in images}


def write_voc(path, name="cat", geometry=None):
    geometry = geometry or BNDBOX.format(5, 5, 30, 30)
    return write_file(path, f"<annotation><object><name>{name}</name>{geometry}</object></annotation>")


def format_class_list(file_name, names):
    return f"train: images\nnames: {json.dumps(names)}" if file_name.endswith(".yaml") else "\n".join(names)


@pytest.mark.parametrize(
    ("first_list", "second_list"),
    [
        ("a/classes.txt", "b/classes.txt"),
        ("classes.txt", "b/classes.txt"),
        ("a/labels/classes.txt", "b/images/classes.txt"),
        ("a/classes.txt", "b/obj.names"),
        ("a/_darknet.labels", "b/_darknet.labels"),
        ("a/classes.txt", "b/data.yaml"),
        ("a/data.yaml", "b/data.yaml"),
    ],
)
def test_each_export_is_read_with_its_own_class_list(first_list, second_list):
    write_yolo_images("set/a/images/{}.png", [0])
    write_yolo_images("set/b/images/{}.png", [1])
    write_file(f"set/{first_list}", format_class_list(first_list, ["cat", "dog"]))
    write_file(f"set/{second_list}", format_class_list(second_list, ["dog", "cat"]))
    assert read_classes("set") == {"set/a/images/0.png": ("cat",), "set/b/images/1.png": ("dog",)}


def test_an_ambiguous_class_list_is_rejected():
    for index, export in enumerate("abc"):
        write_yolo_images(f"set/{export}/images/{{}}.png", [index])
    write_file("set/a/classes.txt", "cat\ndog")
    write_file("set/b/classes.txt", "dog\ncat")
    with pytest.raises(InputError, match="c/labels has no class list.*a/classes.txt and .*b/classes.txt differ"):
        read_box_dataset(Path("set"))
    write_file("set/data.yaml", "train: [a/images, b/images]\nnames: [cat, dog]")
    with pytest.raises(InputError, match="b/classes.txt gives the class dog the ID 0, and .*data.yaml"):
        read_box_dataset(Path("set"))


def test_an_export_with_labels_beside_its_images_is_not_dropped():
    write_yolo_images("set/a/images/{}.png", [0])
    write_yolo_images("set/b/{}.png", [1])
    write_file("set/classes.txt", "cat")
    assert read_classes("set") == {"set/a/images/0.png": ("cat",), "set/b/1.png": ("cat",)}


def test_coco_exports_of_different_tools_are_all_read():
    draw_scene(Path("set/a/images/0.png"), 0)
    draw_scene(Path("set/b/images/0.png"), 1)
    write_coco("set/a/annotations/instances_default.json", ["0.png"], [(0, [1, 2, 30, 40])], ["cat"])
    write_coco("set/b/result.json", ["images/0.png"], [(0, [1, 2, 30, 40])], ["dog"])
    assert read_classes("set") == {"set/a/images/0.png": ("cat",), "set/b/images/0.png": ("dog",)}


@pytest.mark.parametrize(("list_name", "list_text"), [("data.yaml", YAML), ("classes.txt", "cat")])
@pytest.mark.parametrize(
    ("image_name", "label_path"),
    [
        ("DSC1.png", "labels/train/dsc1.txt"),
        ("DSC1.png", "labels/train/DSC1.TXT"),
        ("DSC1.png", "labels/train/DSC1.png.txt"),
        ("DSC1.png", "Labels/Train/DSC1.txt"),
        (f"{DECOMPOSED}.png", f"labels/train/{COMPOSED}.txt"),
    ],
)
def test_a_label_file_matches_its_image_in_any_spelling(image_name, label_path, list_name, list_text):
    draw_scene(Path("set/images/train", image_name), 0)
    draw_scene(Path("set/images/val/1.png"), 1)
    write_file(f"set/{label_path}", YOLO_BOX_ROW)
    write_file(f"set/{Path(label_path).parts[0]}/val/1.txt", YOLO_BOX_ROW)
    write_file(f"set/{list_name}", list_text)
    assert read_classes("set") == {f"set/images/train/{image_name}": ("cat",), "set/images/val/1.png": ("cat",)}


@pytest.mark.parametrize(
    ("list_name", "list_text"), [("data.yaml", "train: images\nnames: [cat]"), ("obj.names", "cat")]
)
def test_images_that_differ_in_case_do_not_share_labels(list_name, list_text):
    write_yolo_images("set/images/a{}.png", [0])
    draw_scene(Path("set/images/A0.png"), 1)
    write_file(f"set/{list_name}", list_text)
    assert read_classes("set") == {"set/images/a0.png": ("cat",), "set/images/A0.png": ()}


def test_unmatched_label_files_are_reported_and_their_images_do_not_count_as_empty(capsys):
    write_yolo_images("set/images/train/{}.png", [0, 1])
    write_yolo_images("set/images/val/{}.png", [2])
    write_file("set/data.yaml", YAML)
    Path("set/labels/train/1.txt").rename("set/labels/train/1_png.txt")
    assert list(read_classes("set")) == ["set/images/train/0.png", "set/images/val/2.png"]
    message = capsys.readouterr().err
    assert "1_png.txt" in message and "train/1.png" in message
    Path("set/labels/val").rename("set/labels/valid")
    with pytest.raises(InputError, match="(?s)valid/2.txt.*No val image has a label file"):
        read_box_dataset(Path("set"))


def test_background_images_stay_when_another_split_is_not_listed():
    write_yolo_images("set/images/train/{}.png", [0])
    write_yolo_images("set/images/extra/{}.png", [1])
    draw_scene(Path("set/images/train/2.png"), 2)
    write_file("set/data.yaml", "train: images/train\nnames: [cat]")
    assert read_classes("set") == {"set/images/train/0.png": ("cat",), "set/images/train/2.png": ()}


@pytest.mark.parametrize("file_name", [f"{COMPOSED}/a.jpg", f"{DECOMPOSED}/A.JPG"])
def test_coco_file_names_match_in_any_spelling(file_name):
    draw_scene(Path(f"set/images/{DECOMPOSED}/a.jpg"), 0)
    write_coco("set/labels.json", [file_name], [(0, [1, 2, 30, 40])])
    assert read_classes("set") == {f"set/images/{DECOMPOSED}/a.jpg": ("cat",)}


@pytest.mark.parametrize("other_directory", ["AnnotationsVisualization", "previews"])
def test_voc_prefers_jpegimages(other_directory):
    draw_scene(Path("set/JPEGImages/0.jpg"), 0)
    draw_scene(Path("set", other_directory, "0.jpg"), 1)
    write_voc("set/Annotations/0.xml")
    write_file("set/classes.txt", "cat")
    assert read_classes("set") == {"set/JPEGImages/0.jpg": ("cat",)}


def test_each_voc_export_has_its_own_images_and_splits(capsys):
    for index, (export, split) in enumerate([("a", "train"), ("b", "val"), ("c", "default")]):
        draw_scene(Path(f"set/{export}/JPEGImages/DSC1.jpg"), index)
        write_voc(f"set/{export}/Annotations/dsc1.xml", f"class {export}")
        write_file(f"set/{export}/ImageSets/Main/{split}.txt", "DSC1.jpg\n")
    train, test = read_box_dataset(Path("set")).split_train_test()
    assert (train.classes, test.classes) == (["class a"], ["class b"])
    assert test.images[0].image.path.endswith("b/JPEGImages/DSC1.jpg")
    assert "1 images are in no split" in capsys.readouterr().err


@pytest.mark.parametrize("degrees", [0, 30, 90, 300])
@pytest.mark.parametrize("label_format", ["cvat_coco", "cvat_voc", "rolabelimg"])
def test_a_rotated_box_becomes_the_box_that_encloses_it(label_format, degrees):
    # At 90 degrees the box extends past the top edge.
    mask = Image.new("L", (200, 100))
    ImageDraw.Draw(mask).rectangle((60, 20, 139, 39), 255)
    mask = mask.rotate(-degrees, center=(100, 30))
    mask.save("a.png")
    if label_format == "cvat_coco":
        document = json.loads(write_coco("a.json", ["a.png"], [(0, [60, 20, 80, 20])]).read_text())
        document["annotations"][0] |= {"segmentation": [], "attributes": {"occluded": False, "rotation": degrees}}
        file = write_lines(Path("a.json"), [document])
    elif label_format == "cvat_voc":
        attributes = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
        file = write_voc("a.xml", geometry=BNDBOX.format(60, 20, 140, 40) + attributes)
    else:
        values = f"<cx>100</cx><cy>30</cy><w>80</w><h>20</h><angle>{np.radians(degrees)}</angle>"
        file = write_voc("a.xml", geometry=f"<robndbox>{values}</robndbox>")
    [image] = read_box_dataset(file).images
    assert image.boxes.boxes[0] * (mask.size * 2) == pytest.approx(mask.getbbox(), abs=1.5)


def test_table_angle_of_unknown_unit_is_rejected():
    draw_scene(Path("a.png"), 0)
    file = write_file(
        "boxes.csv", "image,class,cx,cy,w,h,angle\na.png,cat,30,30,20,10,0.0\na.png,cat,40,30,20,10,1.5\n"
    )
    with pytest.raises(InputError, match="(?s)1 annotations are invalid.*3: 'angle' is 1.5"):
        read_box_dataset(file)


@pytest.mark.parametrize("name", ["val2014", "fold 5"])
def test_table_split_with_an_unrecognized_name_is_held_out(name):
    rows = [
        f"{draw_scene(Path(f'{index}.png'), index)},cat,1,2,30,40,{'train' if index else name}" for index in range(9)
    ]
    dataset = read_box_dataset(write_file("boxes.csv", "\n".join(["image,class,xmin,ymin,xmax,ymax,split", *rows])))
    assert [Path(annotated.image.path).name for annotated in dataset.get_test_split().images] == ["0.png"]


def test_unicode_normalization_forms_are_one_class():
    draw_scene(Path("a.png"), 0)
    draw_scene(Path("b.png"), 1)
    boxes = [(index % 2, [index, 2, 30, 40]) for index in range(3)]
    file = write_coco("labels.json", ["a.png", "b.png"], boxes, [DECOMPOSED, COMPOSED])
    assert read_box_dataset(file).count_boxes() == {COMPOSED: 3}
    assert read_box_dataset(file, None, {DECOMPOSED: "pancake"}).count_boxes() == {"pancake": 3}
    detections = Detections([DECOMPOSED], [1], [[0, 0, 1, 1]])
    assert filter_by_classes(detections, [COMPOSED]).labels == (COMPOSED,)


def test_class_pairs_are_built_only_when_sampled(monkeypatch):
    rng = np.random.default_rng(0)
    images = []
    for index in range(3):
        origins = rng.uniform(0, 0.9, (100, 2))
        boxes = Detections([f"part {number}" for number in range(100)], [1] * 100, np.hstack([origins, origins + 0.1]))
        images.append(AnnotatedImage(ImageInfo(str(index), str(index), 9, 9), boxes))
    compute_fingerprint = Mock(wraps=box_questions.compute_fingerprint)
    monkeypatch.setattr(box_questions, "compute_fingerprint", compute_fingerprint)
    dataset = BoxDataset(images, [])
    questions, _ = box_questions.select_questions(dataset, box_questions.compute_count_thresholds(dataset), 0)
    # Each image has 4,950 class pairs.
    assert compute_fingerprint.call_count < 300
    assert "above" in {question.spec.category for question in questions}
