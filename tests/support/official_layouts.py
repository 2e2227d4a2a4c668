"""Writers of a few questions in each benchmark's official layout, and in the layout of its Hugging Face Hub copy."""

import base64
import csv

import pyarrow
import pyarrow.parquet
from scenes import draw_scene, write_lines


def _write_json(path, content):
    write_lines(path, [content])


def vqav2(directory, split="val2014"):
    questions = [
        {"question_id": 1000 * image + index, "image_id": image, "question": f"What is {index}?"}
        for image in (1, 2)
        for index in (0, 1)
    ]
    _write_json(directory / f"v2_OpenEnded_mscoco_{split}_questions.json", {"questions": questions})
    images = split.replace("-dev", "")
    for image in (1, 2):
        draw_scene(directory / images / f"COCO_{images}_{image:012d}.jpg", image)
    if split == "val2014":
        answers = [{"answer": "2" if index < 3 else "red", "answer_id": index + 1} for index in range(10)]
        annotations = [
            {"question_id": question["question_id"], "answer_type": "number", "answers": answers}
            for question in questions
        ]
        _write_json(directory / "v2_mscoco_val2014_annotations.json", {"annotations": annotations})
    else:
        _write_json(
            directory / "v2_OpenEnded_mscoco_test2015_questions.json", {"questions": [*questions, {"question_id": 7}]}
        )


def gqa(directory):
    questions = {
        "01": ("Is it red?", "yes"),
        "02": ("Is it a cat or a dog?", "cat"),
        "03": ("What color is the door?", "red"),
    }
    types = {"structural": "verify", "semantic": "attr"}
    records = {
        question_id: {"question": text, "answer": answer, "imageId": "n1", "isBalanced": True, "types": types}
        for question_id, (text, answer) in questions.items()
    }
    _write_json(directory / "data/testdev_balanced_questions.json", records)
    draw_scene(directory / "data/images/n1.jpg", 1)


gqa_star = gqa


def textvqa(directory):
    data = [
        {"question_id": index, "image_id": "0a", "question": f"what is WORD {index}?", "answers": ["stop"] * 10}
        for index in (1, 2)
    ]
    _write_json(directory / "TextVQA_0.5.1_val.json", {"data": data})
    _write_json(
        directory / "TextVQA_Rosetta_OCR_v0.2_val.json", {"data": [{"image_id": "0a", "ocr_tokens": ["STOP", "go"]}]}
    )
    draw_scene(directory / "train_images/0a.jpg", 1)


def pope(directory):
    for image_index, split in enumerate(("adversarial", "popular", "random")):
        rows = [
            {
                "question_id": index + 1,
                "image": f"{image_index}.jpg",
                "text": f"Is there a {object_name} in the image?",
                "label": label,
            }
            for index, (object_name, label) in enumerate([("red square", "yes"), ("cat", "no")])
        ]
        write_lines(directory / f"coco/coco_pope_{split}.json", rows)
        draw_scene(directory / f"val2014/{image_index}.jpg", image_index)


def mme(directory):
    root = directory / "MME_Benchmark_release_version"
    for image, question_file in (
        ("count/1.png", "count/1.txt"),
        ("artwork/images/2.jpg", "artwork/questions_answers_YN/2.txt"),
        ("code_reasoning/3.png", "code_reasoning/3.txt"),
    ):
        draw_scene(root / image, len(image))
        (root / question_file).parent.mkdir(exist_ok=True)
        (root / question_file).write_text(
            "Is it red?  Please answer yes or no.\tYes\nIs it blue? Please answer yes or no.\tNo\n"
        )


def mmbench(directory, name="mmbench_dev_20230712.tsv"):
    image = base64.b64encode(draw_scene(directory / "picture.png", 1).read_bytes()).decode()
    with (directory / name).open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(
            [
                [
                    "index",
                    "question",
                    "hint",
                    "A",
                    "B",
                    "C",
                    "D",
                    "answer",
                    "category",
                    "image",
                    "l2-category",
                    "split",
                ],
                [7, "Which?", "Two\nlines", "cat", "None", "NA", "", "B", "identity", image, "coarse", "dev"],
                [1_000_007, "Which?", "Two\nlines", "None", "NA", "cat", "", "A", "identity", "7", "coarse", "dev"],
            ]
        )


def mmbench_cn(directory):
    mmbench(directory, "mmbench_dev_cn_20231003.tsv")


def mm_vet(directory):
    records = {
        f"v1_{index}": {
            "imagename": f"v1_{index}.png",
            "question": f"What is {index}?",
            "answer": "a<AND>b<OR>c",
            "capability": ["ocr", "math"][: index + 1],
        }
        for index in (0, 1)
    }
    _write_json(directory / "mm-vet.json", records)
    (directory / "judge_prompt.txt").write_text("Grade this.\n")
    for index in (0, 1):
        draw_scene(directory / f"images/v1_{index}.png", index)


def seed(directory):
    common_fields = {"question": "What?", "answer": "B"} | {f"choice_{letter}": letter * 3 for letter in "abcd"}
    questions = [
        common_fields | {"question_id": "5", "data_id": "1_2", "data_type": "image", "question_type_id": 1},
        common_fields
        | {"question_id": "v9", "data_id": "clip.mp4", "data_type": "video", "question_type_id": 12, "segment": [2, 9]},
    ]
    _write_json(
        directory / "SEED-Bench.json",
        {"question_type": {"Scene Understanding": 1, "Procedure Understanding": 12}, "questions": questions},
    )
    draw_scene(directory / "SEED-Bench-image/1_2", 1)
    draw_scene(directory / "SEED-Bench-video-image/12_v9.png", 2)


def valse(directory):
    records = {
        f"r{index}": {
            "caption": f"There are {index} cats.",
            "foil": f"There are {index} dogs.",
            "image_file": "a.jpg",
            "mturk": {"caption": index},
        }
        for index in (1, 2, 3)
    }
    _write_json(directory / "existence.json", records)
    draw_scene(directory / "visual7w/a.jpg", 1)


_MMBENCH_ROW = {
    "index": 7,
    "question": "Which?",
    "hint": "nan",
    "A": "cat",
    "B": "dog",
    "C": "nan",
    "D": "nan",
    "answer": "B",
    "L2-category": "coarse",
}
# By benchmark: the rows of its Hub copy, and a correct answer to each row.
HUB_ROWS = {
    "vqav2": (
        [{"question_id": 1000, "image_id": 1, "question": "What?", "answers": [{"answer": "red"}] * 10}],
        ["Red."],
    ),
    "gqa": ([{"id": "01", "imageId": "n1", "question": "Is it?", "answer": "yes"}], ["Yes."]),
    "textvqa": (
        [{"question_id": 1, "image_id": "0a", "question": "what?", "answers": ["stop"] * 10, "ocr_tokens": []}],
        ["STOP"],
    ),
    "pope": (
        [
            {
                "id": "0",
                "question_id": "1",
                "question": "Is there?",
                "answer": "yes",
                "image_source": "COCO_1",
                "category": "random",
            }
        ],
        ["Yes"],
    ),
    "mme": (
        [
            {
                "question_id": "count/1.jpg",
                "question": f"Is it {answer}? Please answer yes or no.",
                "answer": answer,
                "category": "count",
            }
            for answer in ("Yes", "No")
        ],
        ["yes", "No"],
    ),
    "mmbench": ([_MMBENCH_ROW], ["B"]),
    "mmbench_cn": ([_MMBENCH_ROW], ["dog"]),
    "seed": (
        [
            {"question_id": "v1", "question": "What?", "answer": "A", "data_type": "video"}
            | {f"choice_{letter}": letter for letter in "abcd"}
        ],
        ["A"],
    ),
    "mm_vet": ([{"question_id": "v1_0", "question": "What?", "answer": "x", "capability": "ocr,math"}], ["x"]),
}


def write_hub_layout(name, directory):
    """Write Parquet files, and return their directory and the path of the image that each question should load."""
    image_path = draw_scene(directory / "picture.png", 1)
    image = {"bytes": image_path.read_bytes(), "path": None}
    other_image = {"bytes": draw_scene(directory / "other.png", 2).read_bytes(), "path": None}
    rows, _ = HUB_ROWS[name]
    if name == "gqa":
        tables = {"testdev_balanced_images": [{"id": "n1", "image": image}], "testdev_balanced_instructions": rows}
    else:
        frames = [other_image, image, other_image]
        tables = {name: [row | {"image": frames if name == "seed" else image} for row in rows]}
    for config, records in tables.items():
        (directory / config).mkdir()
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(records), directory / config / "test-00000-of-00001.parquet"
        )
    return directory / config, image_path
