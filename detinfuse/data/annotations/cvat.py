"""Reads CVAT's XML: "CVAT for images", which lists images, and "CVAT for video", which lists tracks."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element

from detinfuse.data.annotations.coco import read_declared_size
from detinfuse.data.annotations.image_search import ANNOTATION_DIRECTORY_NAMES, list_images
from detinfuse.data.annotations.raw import (
    RawAnnotations,
    RawBox,
    RawImage,
    find_images,
    get_dataset_root,
    read_cvat_rotation,
)
from detinfuse.data.annotations.shapes import (
    POINTS_OR_LINES,
    enclose_ellipse,
    enclose_points,
    merge_groups,
    parse_points,
)
from detinfuse.data.annotations.xml_files import parse_xml, read_root_tag
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import MAX_OBJECT_BYTES
from detinfuse.data.tables.splits import assign_splits
from detinfuse.utils import InputError

ROOT_TAG = "annotations"
AREA_TAGS = ("box", "polygon", "ellipse", "mask", "cuboid")
POINT_AND_LINE_TAGS = ("points", "polyline", "skeleton")
CUBOID_VERTICES = ("tl1", "bl1", "tr1", "br1", "tl2", "bl2", "tr2", "br2")
# CVAT names a video's frames by their 0-based index, and saves them as PNG files.
FRAME_STEM = re.compile(r"frame_(\d{6,9})")
FRAME_SUFFIX = ".PNG"

# A shape's tag, and its attributes together with those of its track.
_Shape = tuple[str, Row]


def is_cvat(path: Path) -> bool:
    return path.suffix.lower() == ".xml" and read_root_tag(path) == ROOT_TAG


def _read_numbers(row: Row, *names: str) -> list[float]:
    return [row.get_numbers(name, 1)[0] for name in names]


def _read_box(tag: str, shape: Row) -> RawBox:
    class_name = shape.get_text("label")
    rotation = read_cvat_rotation(shape)
    if tag == "box":
        return RawBox(class_name, _read_numbers(shape, "xtl", "ytl", "xbr", "ybr"), shape.location, rotation=rotation)
    if tag == "ellipse":
        center_x, center_y, radius_x, radius_y = _read_numbers(shape, "cx", "cy", "rx", "ry")
        corners = enclose_ellipse(center_x, center_y, radius_x, radius_y, rotation)
    elif tag == "mask":
        left, top, width, height = _read_numbers(shape, "left", "top", "width", "height")
        corners = [left, top, left + width, top + height]
    elif tag == "cuboid":
        vertices = [_read_numbers(shape, f"x{vertex}", f"y{vertex}") for vertex in CUBOID_VERTICES]
        corners = enclose_points(parse_points(shape, vertices))
    else:
        points = [point.split(",") for point in shape.get_text("points").split(";")]
        corners = enclose_points(parse_points(shape, points))
    return RawBox(class_name, corners, shape.location, is_outline=True)


def _read_boxes(shapes: Iterable[_Shape], annotations: RawAnnotations) -> list[RawBox]:
    grouped_boxes = []
    for tag, shape in shapes:
        with annotations.collect_errors():
            if tag in POINT_AND_LINE_TAGS:
                annotations.dropped_counts[POINTS_OR_LINES] += 1
            elif tag in AREA_TAGS:
                # CVAT's group 0 is no group.
                grouped_boxes.append((shape.get_text("group_id", "").lstrip("0"), _read_box(tag, shape)))
            elif tag != "tag":
                raise shape.make_error(f"<{tag}> is not one of CVAT's shapes: {', '.join(AREA_TAGS)}")
    return merge_groups(grouped_boxes)


def _read_images(
    file: Path, elements: list[Element], subset: str, root: Path, annotations: RawAnnotations
) -> list[RawImage]:
    """Read the <image> elements of one subset. A project saves a subset's images in a subdirectory of that name."""
    rows = [Row(file, f"image {element.get('name') or element.get('id')}", element.attrib) for element in elements]
    names = [Path(row.get_text("name").replace("\\", "/")) for row in rows]
    names = [name.with_suffix(FRAME_SUFFIX) if FRAME_STEM.fullmatch(name.name) else name for name in names]
    directories = [root / name for name in (f"images/{subset}", f"./{subset}", "images", "data", "")]
    images = []
    for element, row, image_path in zip(elements, rows, find_images(names, directories), strict=True):
        with annotations.collect_errors():
            shapes = [
                (child.tag, Row(file, f"{row.position}, shape {shape_number}", child.attrib))
                for shape_number, child in enumerate(element, 1)
            ]
            boxes = _read_boxes(shapes, annotations)
            images.append(RawImage(image_path, row.location, size=read_declared_size(row), boxes=boxes))
    return images


def _find_frames(file: Path, document: Element, directory: Path) -> dict[int, Path]:
    """Map frame indices to the images under `directory`, and check that they are the frames that CVAT exported."""
    advice = "Export with 'Save images', or in the format 'CVAT for images'"
    frames: dict[int, Path] = {}
    for image_path in list_images(directory):
        match = FRAME_STEM.fullmatch(image_path.stem)
        if match and frames.setdefault(int(match[1]), image_path) != image_path:
            raise InputError(f"{file}: {frames[int(match[1])]} and {image_path} have the same frame index. {advice}")
    if not frames:
        raise InputError(f"{file}: the tracks need images named like frame_000000.PNG under {directory}. {advice}")
    # Other programs number frames from 1, and a job covers only a part of its video.
    for element in document.iterfind("meta/*[start_frame][stop_frame]"):
        row = Row(file, "meta", {child.tag: child.text for child in element})
        first_index = row.get_integer("start_frame")
        last_index = row.get_integer("stop_frame")
        if min(frames) < first_index or max(frames) > last_index:
            raise row.make_error(
                f"the frames are {first_index} to {last_index}, but those under {directory} are "
                f"{min(frames)} to {max(frames)}. {advice}"
            )
    return frames


def _read_tracks(file: Path, document: Element, root: Path, annotations: RawAnnotations) -> dict[str, list[RawImage]]:
    """Return the frames of a video by subset. CVAT writes a track's shape for every frame, not only for keyframes."""
    directory = root / "images" if (root / "images").is_dir() else root
    frames = _find_frames(file, document, directory)
    shapes_by_frame: dict[int, list[_Shape]] = {index: [] for index in frames}
    for track in document.iterfind("track"):
        for element in track:
            position = f"track {track.get('id')}, frame {element.get('frame')}"
            shape = Row(file, position, track.attrib | element.attrib)
            with annotations.collect_errors():
                if element.tag == "attribute" or shape.get_text("outside", "0") == "1":
                    continue
                frame_index = shape.get_integer("frame")
                if frame_index not in frames:
                    raise shape.make_error(f"no image under {directory} is named frame_{frame_index:06d}")
                shapes_by_frame[frame_index].append((element.tag, shape))
    # A project's videos can differ in size, so only that of a task or a job is read.
    size_elements = document.findall("meta/original_size/*") or document.findall("meta/task/original_size/*")
    size = read_declared_size(Row(file, "original_size", {element.tag: element.text for element in size_elements}))
    images_by_subset = defaultdict(list)
    for frame_index, image_path in frames.items():
        boxes = _read_boxes(shapes_by_frame[frame_index], annotations)
        subset = "/".join(image_path.relative_to(directory).parts[:-1]) or _get_task_subset(document)
        images_by_subset[subset].append(RawImage(image_path, f"{file}, frame {frame_index}", size=size, boxes=boxes))
    return images_by_subset


def _get_task_subset(document: Element) -> str:
    """Return the subset of the exported task or job, or "" for a project, whose tasks each have one."""
    return (document.findtext("meta/*/subset") or "").strip()


def read_cvat(file: Path, image_root: Path | None, default_split: str, annotations: RawAnnotations) -> None:
    """Append the images and boxes of one XML file to `annotations`. CVAT's subsets override `default_split`."""
    document = parse_xml(file, MAX_OBJECT_BYTES)
    root = image_root or get_dataset_root(file.parent, ANNOTATION_DIRECTORY_NAMES)
    for label in document.iterfind("meta/*/labels/label"):
        class_name = (label.findtext("name") or "").strip()
        if class_name and label.findtext("type") not in ("tag", *POINT_AND_LINE_TAGS):
            annotations.categories.append(class_name)

    elements_by_subset = defaultdict(list)
    for element in document.iterfind("image"):
        elements_by_subset[element.get("subset") or _get_task_subset(document)].append(element)
    if document.find("track") is None:
        images_by_subset = {
            subset: _read_images(file, elements, subset, root, annotations)
            for subset, elements in elements_by_subset.items()
        }
    elif not elements_by_subset:
        images_by_subset = _read_tracks(file, document, root, annotations)
    else:
        raise InputError(f"{file}: the file has both <image> and <track> elements. Export it as 'CVAT for images'")
    if not images_by_subset:
        raise InputError(f"{file}: the root element is CVAT's <{ROOT_TAG}>, but it has no <image> or <track> element")

    splits = assign_splits(images_by_subset)
    for subset, images in images_by_subset.items():
        for image in images:
            image.split = splits[subset] or default_split
        annotations.images += images
