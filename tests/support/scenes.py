"""Synthetic images of colored squares, with question tables and box annotations for them."""

import json

import numpy as np
from colour_detector import COLOURS
from PIL import Image, ImageDraw

IMAGE_SIZES = [(96, 64), (64, 120), (150, 90)]
SQUARE_SIZE = 16


def get_square_colors(scene_index):
    """Return the RGB colors of a scene's squares by name. Every fourth scene has none."""
    return dict(list(COLOURS.items())[: scene_index % 4])


def draw_scene(path, scene_index):
    """Save a PNG of the scene's squares on a noise background, and return `path`."""
    rng = np.random.default_rng(scene_index)
    width, height = IMAGE_SIZES[scene_index % 3]
    image = Image.fromarray(rng.integers(70, 180, (height, width, 3), dtype=np.uint8))
    for color_index, color in enumerate(get_square_colors(scene_index).values()):
        left = 20 * color_index + 2
        top = int(rng.integers(0, height - SQUARE_SIZE))
        ImageDraw.Draw(image).rectangle((left, top, left + SQUARE_SIZE - 1, top + SQUARE_SIZE - 1), color)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "PNG")
    return path


def write_lines(path, records):
    """Write `records` as JSON Lines, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    """Return the records of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_table(directory, image_count=5, name="questions.jsonl"):
    """Write scenes and a table with one count question and one to three existence questions per scene."""
    rows = []
    for scene_index in range(image_count):
        image_path = draw_scene(directory / "images" / f"{scene_index}.png", scene_index)
        square_colors = get_square_colors(scene_index)
        questions = [("How many red squares are in the image?", "1" if "red" in square_colors else "0", "count")]
        for color_name in list(COLOURS)[: 1 + scene_index % 3]:
            answer = "Yes" if color_name in square_colors else "No"
            questions.append((f"Is there a {color_name} square in the image?", answer, "existence"))
        image_name = image_path.relative_to(directory).as_posix()
        for question, answer, category in questions:
            rows.append({"image": image_name, "question": question, "answer": answer, "category": category})
    return write_lines(directory / name, rows)


def make_conversation(image, *turns):
    """Return a record in LLaVA's format whose `turns` alternate between user and assistant. `image` may be None."""
    speakers = ("human", "gpt")
    record = {
        "id": 1,
        "conversations": [{"from": speakers[index % 2], "value": turn} for index, turn in enumerate(turns)],
    }
    if image:
        record["image"] = image
    return record


def write_boxes(directory, image_count=8):
    """Write scenes and COCO annotations of their squares, with the class names that `ColourDetector` outputs."""
    images = []
    annotations = []
    for scene_index in range(image_count):
        pixels = np.asarray(Image.open(draw_scene(directory / "images" / f"{scene_index}.png", scene_index)))
        images.append({"id": scene_index, "file_name": f"{scene_index}.png"})
        for category_id, color in enumerate(get_square_colors(scene_index).values()):
            top, left = np.argwhere((pixels == color).all(-1))[0].tolist()
            box = [left, top, SQUARE_SIZE, SQUARE_SIZE]
            annotations.append({"image_id": scene_index, "category_id": category_id, "bbox": box})
    categories = [{"id": category_id, "name": f"{name} square"} for category_id, name in enumerate(COLOURS)]
    return write_lines(
        directory / "boxes.json", [{"images": images, "annotations": annotations, "categories": categories}]
    )
