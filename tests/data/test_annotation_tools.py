"""The default exports of LabelMe, Label Studio and CVAT."""

import base64
import json
import math
from pathlib import Path

import numpy as np
import pytest
from annotation_helpers import write_coco, write_file
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw

from detinfuse.data.annotations import contains_box_annotations, read_box_dataset
from detinfuse.utils import InputError

WIDTH = 200
HEIGHT = 100
CAT = ("cat", [20, 10, 60, 50])
CVAT_CAT = '<box label="cat" source="manual" occluded="0" xtl="20.00" ytl="10.00" xbr="60.00" ybr="50.00" z_order="0"/>'
UPLOAD_URL = "/data/upload/3/1a2b3c4d-a.jpg"


def write_image(path, size=(WIDTH, HEIGHT), orientation=1):
    """Write an image whose content depends on `path`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.ImageDescription] = ascii(str(path))
    Image.new("RGB", size).save(path, exif=exif)
    return Path(path)


def read_boxes(path, image_root=None):
    """Map each image's relative path to (class name, corners in pixels) for each of its boxes."""
    boxes = {}
    for image, detections, *_ in read_box_dataset(Path(path), image_root and Path(image_root)).images:
        corners = (detections.boxes.astype(float) * ((image.width, image.height) * 2)).round(2).tolist()
        boxes[str(Path(image.path).relative_to(Path.cwd()))] = list(zip(detections.labels, corners, strict=True))
    return boxes


def read_splits(path):
    images = read_box_dataset(Path(path)).images
    return {str(Path(annotated.image.path).relative_to(Path.cwd())): annotated.split for annotated in images}


def make_shape(points=((20, 10), (60, 50)), shape_type="rectangle", label="cat", group_id=None):
    return {"label": label, "points": points, "group_id": group_id, "shape_type": shape_type, "flags": {}}


def write_labelme(path, shapes=None, **fields):
    document = {
        "version": "5.4.1",
        "flags": {},
        "shapes": [make_shape()] if shapes is None else shapes,
        "imagePath": f"{Path(path).stem}.jpg",
        "imageData": None,
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }
    return write_file(path, json.dumps(document | fields, indent=2))


def make_result(result_type="rectanglelabels", size=(WIDTH, HEIGHT), **value):
    """Return a Label Studio result, by default that of `CAT`."""
    if result_type == "rectanglelabels":
        value = {"x": 10, "y": 10, "width": 20, "height": 40, "rotation": 0, "rectanglelabels": ["cat"]} | value
    return {
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 90,
        "value": value,
        "from_name": "label",
        "to_name": "image",
        "type": result_type,
    }


def make_annotation(*results, **fields):
    return {"result": results, "was_cancelled": False, "ground_truth": False, "lead_time": 1.5} | fields


def write_tasks(*tasks, path="export.json"):
    """Write a Label Studio export. Each task is (image URL, annotations)."""
    records = [
        {"id": task_id, "annotations": annotations, "drafts": [], "predictions": [], "data": {"image": url}}
        for task_id, (url, annotations) in enumerate(tasks, 11)
    ]
    return write_file(path, json.dumps(records))


def write_results(*results, url=UPLOAD_URL):
    return write_tasks((url, [make_annotation(*results)]))


def format_cvat_image(name, shapes=CVAT_CAT, attributes=""):
    return f'<image id="0" name="{name}" {attributes} width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'


def write_cvat(body, meta="", path="annotations.xml"):
    header = '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>'
    return write_file(path, f"{header}<meta>{meta}</meta>{body}</annotations>")


def write_cat(tool):
    """Annotate `set/a.jpg` with `CAT`, and return the annotation file."""
    if tool == "labelme":
        return write_labelme("set/a.json")
    if tool == "cvat":
        return write_cvat(format_cvat_image("a.jpg"), path="set/annotations.xml")
    return write_tasks((UPLOAD_URL, [make_annotation(make_result())]), path="set/project-3.json")


TOOLS = ["labelme", "cvat", "label_studio"]


@pytest.mark.parametrize("tool", TOOLS)
def test_coordinates_refer_to_the_upright_image(tool):
    write_image("set/a.jpg", (HEIGHT, WIDTH), orientation=6)
    file = write_cat(tool)
    assert contains_box_annotations(file)
    assert read_boxes(file) == read_boxes("set") == {"set/a.jpg": [CAT]}
    write_image("set/a.jpg", (HEIGHT, WIDTH))
    with pytest.raises(InputError, match="declared size is 200 x 100, not the 100 x 200"):
        read_boxes("set")


@pytest.mark.parametrize("tool", TOOLS)
def test_images_can_be_in_another_directory(tool):
    write_image("elsewhere/a.jpg")
    write_cat(tool)
    assert read_boxes("set", "elsewhere") == {"elsewhere/a.jpg": [CAT]}
    with pytest.raises(InputError, match=r"set/.*(no image under|a\.jpg)"):
        read_boxes("set")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_byte_order_mark_is_accepted_and_a_truncated_file_is_named(tool):
    write_image("set/a.jpg")
    file = write_cat(tool)
    content = file.read_bytes()
    file.write_bytes(b"\xef\xbb\xbf" + content)
    assert read_boxes("set") == {"set/a.jpg": [CAT]}
    file.write_bytes(content[:-10])
    with pytest.raises(InputError, match=f"{file}.*not valid (JSON|XML)"):
        read_boxes("set")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_second_format_in_a_directory_is_reported(tool, caplog):
    write_image("set/a.jpg")
    file = write_cat(tool)
    write_coco("set/detected.json", ["a.jpg"], [(0, [5, 5, 5, 5])])
    assert read_boxes("set") == {"set/a.jpg": [("cat", [5, 5, 10, 10])]}
    assert "reading the COCO annotations" in caplog.text and str(file) in caplog.text
    assert read_boxes(file) == {"set/a.jpg": [CAT]}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (make_shape([[60, 10], [20, 50]]), CAT[1]),
        (make_shape([[20, 10], [60, 10], [60, 50], [20, 50]]), CAT[1]),
        (make_shape([[40, 10], [60, 30], [40, 50], [20, 30]], "oriented_rectangle"), CAT[1]),
        (make_shape([[20, 50], [40, 10], [60, 45]], "polygon"), CAT[1]),
        ({"label": "cat", "points": [[20, 50], [40, 10], [60, 45]]}, CAT[1]),
        (make_shape([[40, 30], [52, 46]], "circle"), CAT[1]),
        (make_shape([[5, 5], [35, 5]], "circle"), [0, 0, 35, 35]),
        (make_shape([[20, 10], [59, 49]], "mask"), CAT[1]),
    ],
)
def test_labelme_shapes_become_their_enclosing_boxes(shape, expected):
    write_image("a.jpg")
    assert read_boxes(write_labelme("a.json", [shape])) == {"a.jpg": [("cat", expected)]}


def test_labelme_groups_join_polygons_and_other_shapes_are_counted(caplog):
    write_image("a.jpg")
    shapes = [
        make_shape([[20, 10], [30, 10], [25, 20]], "polygon", group_id=0),
        make_shape([[50, 50], [60, 50], [55, 40]], "polygon", group_id=0),
        make_shape([[70, 10], [80, 10], [75, 20]], "polygon", "dog", group_id=0),
        make_shape([[100, 10], [110, 20]], label="bee", group_id=1),
        make_shape([[120, 10], [130, 20]], label="bee", group_id=1),
        make_shape([[101, 11], [109, 11], [105, 19]], "polygon", "bee", group_id=1),
        make_shape([[25, 15]], "point", "eye", group_id=0),
        make_shape([[5, 5], [90, 90]], "line", "horizon"),
        make_shape(label="__ignore__"),
    ]
    expected = [CAT, ("dog", [70, 10, 80, 20]), ("bee", [100, 10, 110, 20]), ("bee", [120, 10, 130, 20])]
    assert read_boxes(write_labelme("a.json", shapes)) == {"a.jpg": expected}
    assert "2 shapes are points or lines" in caplog.text and "1 shapes have the label __ignore__" in caplog.text


@pytest.mark.parametrize(
    ("file", "declared_path", "image_path"),
    [
        ("set/labels/a.json", "..\\images\\a.jpg", "set/images/a.jpg"),
        ("set/a.json", "C:\\Users\\me\\Desktop\\A.JPG", "set/a.jpg"),
        ("set/labels/a.json", "..\\..\\moved\\a.jpg", "set/images/a.jpg"),
        ("set/renamed.json", "IMG_1.jpg", "set/renamed.jpg"),
        ("set/renamed.json", "a.jpg", "set/a.jpg"),
        ("set/a.json", "a.bmp", "set/a.jpg"),
    ],
)
def test_labelme_finds_moved_and_renamed_images(file, declared_path, image_path):
    write_image(image_path)
    write_labelme(file, imagePath=declared_path)
    assert read_boxes("set") == read_boxes(Path(file).parent) == {image_path: [CAT]}


def test_labelme_rejects_a_file_that_names_two_images():
    write_image("a.jpg")
    write_image("b.jpg")
    with pytest.raises(InputError, match=r"imagePath is a\.jpg, but .*b\.jpg"):
        read_boxes(write_labelme("b.json", imagePath="a.jpg"))


def test_labelme_uses_the_embedded_image_if_the_file_is_missing():
    content = write_image("original.jpg").read_bytes()
    write_image("set/other/a.jpg")
    write_labelme("set/a.json", imageData=base64.b64encode(content).decode())
    [annotated] = read_box_dataset(Path("set")).images
    assert Path(annotated.image.path).read_bytes() == content and annotated.boxes.labels == ("cat",)


def test_labelme_splits_come_from_directories_and_an_image_without_a_file_is_unused():
    for stem in ("set/train/test_1", "set/val/1"):
        write_image(f"{stem}.jpg")
        write_labelme(f"{stem}.json")
    write_image("set/train/unannotated.jpg")
    write_image("set/train/empty.jpg")
    write_labelme("set/train/empty.json", [])
    write_file("set/settings.json", '{"theme": "dark"}')
    assert read_splits("set") == {
        "set/train/test_1.jpg": "train",
        "set/train/empty.jpg": "train",
        "set/val/1.jpg": "val",
    }
    write_labelme("set/train/1.json")
    with pytest.raises(InputError, match=r"train/1\.json: no image"):
        read_boxes("set")


def test_labelme_lists_every_invalid_shape():
    write_image("a.jpg")
    shapes = [make_shape([1, 2]), make_shape(label=""), make_shape([[1, 2]], "circle"), make_shape([[0, 0], [900, 9]])]
    with pytest.raises(InputError, match=r"(?s)shape 1: 'points'.*shape 2: 'label'.*shape 3: a circle.*shape 4: the"):
        read_boxes(write_labelme("a.json", shapes))


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([make_result(x=30, y=10, width=20, height=40, rotation=90)], [CAT]),
        ([make_result(x=30, y=50, width=-20, height=-40)], [CAT]),
        ([make_result(size=(2 * WIDTH, 2 * HEIGHT + 1))], [CAT]),
        ([make_result(size=(1, 1))], [CAT]),
        ([make_result("polygonlabels", points=[[10, 50], [20, 10], [30, 45]], polygonlabels=["cat"])], [CAT]),
        (
            [make_result("ellipselabels", x=20, y=30, radiusX=10, radiusY=5, rotation=90, ellipselabels=["cat"])],
            [("cat", [35, 10, 45, 50])],
        ),
        (
            [
                make_result("rectangle", x=10, y=10, width=20, height=40),
                make_result("labels", x=10, y=10, width=20, height=40, labels=["cat"]),
                make_result("choices", x=10, y=10, width=20, height=40, choices=["blurred"]),
                make_result("choices", choices=["indoors"]),
                make_result("keypointlabels", x=15, y=15, width=0.5, keypointlabels=["eye"]),
                {"from_id": "a", "to_id": "b", "type": "relation", "direction": "right", "labels": ["near"]},
            ],
            [CAT],
        ),
        ([make_result(rectanglelabels=["cat", "pet"])], [CAT, ("pet", CAT[1])]),
    ],
)
def test_label_studio_regions_become_their_enclosing_boxes(results, expected):
    write_image("a.jpg")
    assert read_boxes(write_results(*results)) == {"a.jpg": expected}


@given(st.floats(0, 360), st.integers(5, 30), st.integers(5, 30))
def test_a_rotated_label_studio_rectangle_matches_its_rendering(angle, width, height):
    write_image("a.jpg")
    mask = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(mask).rectangle((100, 50, 100 + width - 1, 50 + height - 1), 255)
    # Pillow rotates counterclockwise.
    expected = mask.rotate(-angle, center=(100, 50)).getbbox()
    file = write_results(make_result(x=50, y=50, width=width / 2, height=height, rotation=angle))
    [(_, corners)] = read_boxes(file)["a.jpg"]
    assert np.allclose(corners, expected, atol=1.5)


@pytest.mark.parametrize(
    ("url", "image_path"),
    [
        ("/data/upload/3/1a2b3c4d-b.jpg", "images/1a2b3c4d-b.jpg"),
        ("/data/upload/3/1a2b3c4d-My_cat_1.JPG", "images/My cat (1).JPG"),
        ("/data/upload/3/1a2b3c4d-cr%C3%AApe.jpg", "crêpe.jpg"),
        ("/storage-data/uploaded/?filepath=upload/3/1a2b3c4d-b.jpg", "b.jpg"),
        ("/data/local-files/?d=data/camera%202/a.jpg", "camera 2/a.jpg"),
        ("http://localhost:8080/data/local-files/?d=Users%5Cme%5Ccamera2%5Ca.jpg", "camera2/a.jpg"),
        ("/data/local-files/?d=data/b+c.jpg", "images/0f0f0f0f__b+c.jpg"),
        ("s3://bucket/20240131-b #1.jpg", "20240131-b #1.jpg"),
        ("https://example.com/b.jpg?signature=x.y", "b.jpg"),
        (f"/tasks/1/resolve/?fileuri={base64.urlsafe_b64encode(b'gs://bucket/b.jpg').decode()}", "b.jpg"),
    ],
)
def test_label_studio_urls_are_matched_with_local_files(url, image_path):
    write_image("camera1/a.jpg")
    write_image(image_path)
    assert read_boxes(write_results(make_result(), url=url)) == {image_path: [CAT]}


def test_label_studio_reads_only_submitted_annotations(caplog):
    cat = make_result()
    dog = make_result(rectanglelabels=["dog"])
    annotations_by_stem = {
        "unannotated": [],
        "cancelled": [make_annotation(was_cancelled=True)],
        "empty": [make_annotation()],
        "redone": [make_annotation(cat), make_annotation(dog, was_cancelled=True)],
        "reviewed": [make_annotation(cat, ground_truth=True), make_annotation(dog, updated_at="2025-01-01T00:00:00Z")],
        "updated": [
            make_annotation(cat, updated_at="2025-02-01T00:00:00Z"),
            make_annotation(dog, updated_at="2025-01-01T00:00:00Z"),
        ],
    }
    write_file("export.label_config.xml", "<View></View>")
    write_tasks(*((str(write_image(f"{stem}.jpg")), value) for stem, value in annotations_by_stem.items()))
    assert read_boxes(".") == {"empty.jpg": [], "redone.jpg": [CAT], "reviewed.jpg": [CAT], "updated.jpg": [CAT]}
    skipped, ambiguous = caplog.messages
    assert "2 tasks have no submitted annotation" in skipped and skipped.endswith("task 11\n  task 12")
    assert "1 tasks have several annotations" in ambiguous and ambiguous.endswith("task 16")


def test_label_studio_json_min_equals_its_json():
    write_image("a.jpg")
    write_image("b.jpg")
    write_image("c.jpg")
    region = make_result()["value"] | {"original_width": WIDTH, "original_height": HEIGHT}
    fields = {"annotator": 1, "lead_time": 2.5}
    records = [
        {"img": UPLOAD_URL, "id": 1, "label": [region], "annotation_id": 2, "updated_at": "2025-02-01"} | fields,
        {"img": UPLOAD_URL, "id": 1, "annotation_id": 1, "updated_at": "2025-01-01"} | fields,
        {"img": "b.jpg", "id": 2, "annotation_id": 3} | fields,
        {"img": "c.jpg", "id": 3, "annotation_id": None} | fields,
    ]
    assert read_boxes(write_file("min.json", json.dumps(records))) == {"a.jpg": [CAT], "b.jpg": []}


@pytest.mark.parametrize(
    ("results", "url", "message"),
    [
        ([make_result(rectanglelabels=[])], UPLOAD_URL, "task 11, region 1: the region has no label"),
        ([make_result("brushlabels", format="rle", rle=[0, 1])], UPLOAD_URL, "task 11: a region is a brush mask"),
        ([make_result(x=150)], UPLOAD_URL, "task 11, region 1: the box lies outside"),
        ([make_result(x=None)], UPLOAD_URL, "task 11, region 1: 'x' must contain 1 number"),
        ([make_result(rotation=30, size=(0, 0))], UPLOAD_URL, "a rotated region needs original_width"),
        ([make_result(), make_result(x=20) | {"to_name": "other"}], UPLOAD_URL, "regions on several images"),
        ([make_result()], "/data/upload/3/1a2b3c4d-b.jpg", "task 11: 2 images under .* are named b.jpg"),
        ([make_result()], "/data/upload/3/1a2b3c4d-c.jpg", "task 11: no image under .* is named c.jpg.*--images"),
        ([make_result()], ["a.jpg", "b.jpg"], "task 11: the task's data must have one field with an image"),
    ],
)
def test_label_studio_errors_name_the_task_and_the_cause(results, url, message):
    for path in ("a.jpg", "first/b.jpg", "second/b.jpg"):
        write_image(path)
    with pytest.raises(InputError, match=message):
        read_boxes(write_results(*results, url=url))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ('<box label="cat" xtl="30" ytl="10" xbr="50" ybr="50" rotation="90.00"/>', [20, 20, 60, 40]),
        ('<polygon label="cat" points="20.00,50.00;40.00,10.00;60.00,45.00"/>', CAT[1]),
        ('<ellipse label="cat" cx="40" cy="30" rx="20" ry="10"/>', [20, 20, 60, 40]),
        (
            f'<ellipse label="cat" cx="40" cy="30" rx="{math.sqrt(700)}" ry="10" rotation="45"/>',
            CAT[1],
        ),
        ('<mask label="cat" rle="0, 1600" left="20" top="10" width="40" height="40"/>', CAT[1]),
        (
            '<cuboid label="cat" xtl1="20" ytl1="20" xbl1="20" ybl1="50" xtr1="50" ytr1="20" xbr1="50" ybr1="50" '
            'xtl2="30" ytl2="10" xbl2="30" ybl2="40" xtr2="60" ytr2="10" xbr2="60" ybr2="40"/>',
            CAT[1],
        ),
        (
            '<polygon label="cat" points="20,10;30,10;25,20" group_id="1"/>'
            '<polygon label="cat" points="50,50;60,50;55,40" group_id="1"/>',
            CAT[1],
        ),
        (
            f'{CVAT_CAT}<tag label="night"/><polyline label="lane" points="1,1;9,9"/>'
            '<skeleton label="pose"><points label="eye" points="5,5"/></skeleton>',
            CAT[1],
        ),
    ],
)
def test_cvat_shapes_become_their_enclosing_boxes(shapes, expected):
    write_image("images/a.jpg")
    assert read_boxes(write_cvat(format_cvat_image("a.jpg", shapes))) == {"images/a.jpg": [("cat", expected)]}


def test_a_cvat_project_has_its_subsets_as_splits_and_its_labels_as_categories():
    subsets = {"Train": "train", "Validation": "val", "Test": "test"}
    for subset in subsets:
        write_image(f"images/{subset}/day/a.jpg")
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in (("cat", "any"), ("dog", "rectangle"), ("night", "tag"))
    )
    images = "".join(format_cvat_image("day\\a.jpg", attributes=f'subset="{subset}"') for subset in subsets)
    file = write_cvat(images, f"<project><labels>{labels}</labels></project>")
    assert read_splits(file) == {f"images/{subset}/day/a.jpg": split for subset, split in subsets.items()}
    assert read_box_dataset(file).categories == ["cat", "dog"]


def write_cvat_video(frame_names):
    for name in frame_names:
        write_image(f"images/{name}")
    boxes = "".join(
        f'<box frame="{index}" keyframe="{index % 2}" outside="{index // 3}" xtl="{20 * index}" ytl="10" xbr="60" '
        'ybr="50"/>'
        for index in (1, 2, 3)
    )
    meta = "<task><subset>Train</subset><start_frame>0</start_frame><stop_frame>3</stop_frame></task>"
    return write_cvat(f'<track id="0" label="cat">{boxes}</track>', meta)


def test_cvat_tracks_give_a_box_on_each_frame_until_they_are_outside():
    file = write_cvat_video([f"frame_{index:06d}.PNG" for index in range(4)])
    assert list(read_boxes(file).values()) == [[], [CAT], [("cat", [40, 10, 60, 50])], []]
    assert set(read_splits(file).values()) == {"train"}
    # "CVAT for images" names a video's frames without a suffix.
    assert read_boxes(write_cvat(format_cvat_image("frame_000002"))) == {"images/frame_000002.PNG": [CAT]}


@pytest.mark.parametrize(
    ("frame_names", "message"),
    [
        (["a.jpg"], "the tracks need images named like frame_000000.PNG"),
        ([f"frame_{index:06d}.jpg" for index in range(1, 5)], "the frames are 0 to 3, but those under .* are 1 to 4"),
        (["frame_000001.PNG"], "track 0, frame 2: no image under .* is named frame_000002"),
    ],
)
def test_cvat_tracks_are_rejected_without_their_frames(frame_names, message):
    with pytest.raises(InputError, match=message):
        read_boxes(write_cvat_video(frame_names))
