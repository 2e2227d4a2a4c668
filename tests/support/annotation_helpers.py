"""Writers of box annotation files for tests."""

from pathlib import Path

from scenes import draw_scene, write_lines

YOLO_BOX_ROW = "0 .25 .5 .2 .2\n"


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, newline="")
    return Path(path)


def write_yolo_images(path_pattern, seeds, labels=YOLO_BOX_ROW):
    """Write an image for each seed, and its label file in the corresponding `labels` directory."""
    for seed in seeds:
        image = draw_scene(Path(path_pattern.format(seed)), seed)
        write_file(Path("labels".join(str(image).rsplit("images", 1))).with_suffix(".txt"), labels)


def write_coco(path, file_names, boxes, categories=("cat",)):
    """Write a COCO file whose first image has `boxes`, given as (category ID, bbox)."""
    document = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories)],
        "annotations": [{"image_id": 0, "category_id": category_id, "bbox": box} for category_id, box in boxes],
    }
    return write_lines(Path(path), [document])
