"""Generate visual questions in varied phrasings, with answers computed from COCO bounding boxes.

The templates, system messages and scene phrases are model-written, without access to the training templates.
The `dev` and `test` sets are disjoint. Use `dev` for error analysis; keep `test` held out and do not read it.

Usage:
    python speed/free_form_questions.py instances.json --images DIR --templates dev|test --count N --seed 0 \\
        --out FILE.jsonl [--image_slice START:STOP] [--detections RESULTS.json --threshold T]

`--image_slice` indexes the images sorted by file name. Each output row has `image` (absolute path), `question`,
`answer` and `category`. Rows of category `system` also have `system`; rows of category `follow_up` are
conversations, with `history`, `query` and `response`. An answer is digits, Yes, No, Left, Right or "None was found".
Categories that the annotations cannot support are omitted. Classes with a crowd annotation in an image are not
queried in that image. With `--detections`, `detector_answer` is what a perfect parser would answer from those boxes.
"""

from __future__ import annotations

import argparse
import json
import operator
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from free_form_boxes import (
    Boxes,
    Image,
    count_boxes,
    evaluate_relation,
    get_first_side,
    get_side,
    has_relation,
    list_sides,
    load_instances,
)

Row = dict[str, Any]
Templates = dict[str, list[str]]
# Computes a question's answer from the labelled boxes or from a detector's.
AnswerFunction = Callable[[Boxes], object]

ATTEMPTS_PER_IMAGE = 8
GROUPS = {
    "animal": {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"},
    "vehicle": {"bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"},
}
IRREGULAR_PLURALS = {"person": "people", "mouse": "mice", "knife": "knives", "sheep": "sheep", "child": "children"}
OPERATORS = {">": operator.gt, "<": operator.lt, ">=": operator.ge, "<=": operator.le, "==": operator.eq}

# Template fields: {one} singular, {many} plural, {a_one} singular with an indefinite article, {others} plural of a
# second class, {scene} scene phrase, {number} threshold, {counted} noun that agrees with the threshold.
# A "TAG|" prefix is the comparison operator or the follow-up type.
TEMPLATE_DIRECTORY = Path(__file__).parent / "question_templates"


def pluralize_name(name: str) -> str:
    if " of " in name:
        return name.replace(" of ", "s of ", 1)
    prefix, separator, word = name.rpartition(" ")
    if word in IRREGULAR_PLURALS:
        return prefix + separator + IRREGULAR_PLURALS[word]
    if word.endswith(("fish", "es")):
        return name
    if word.endswith(("s", "x", "ch", "sh")):
        return name + "es"
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return name[:-1] + "ies"
    return name + "s"


def add_article(name: str) -> str:
    return f"an {name}" if name[0] in "aeiou" else f"a {name}"


def format_answer(value: object) -> str:
    return ("Yes" if value else "No") if isinstance(value, bool) else str(value)


def build_row(image: Image, question: str, compute_answer: AnswerFunction) -> Row:
    answer, detector_answer = (format_answer(compute_answer(boxes)) for boxes in (image.boxes, image.detections))
    return {"question": question, "answer": answer, "detector_answer": detector_answer}


def build_groups(class_names: list[str]) -> dict[str, set[str]]:
    """Map each group name to its member classes, including last words shared by several class names."""
    groups = {name: members.intersection(class_names) for name, members in GROUPS.items()}
    for class_name in class_names:
        groups.setdefault(class_name.split()[-1], set()).add(class_name)
    return {name: members for name, members in groups.items() if len(members) > 1 and name not in class_names}


class QuestionGenerator:
    """Each `generate_*` method returns a candidate row, or None if the sample has no unambiguous answer."""

    def __init__(self, class_names: list[str], templates: Templates, rng: random.Random) -> None:
        self.class_names = class_names
        self.groups = build_groups(class_names)
        self.templates = templates
        self.rng = rng

    def fill_template(self, template: str, name: str, **fields: object) -> str:
        scene = self.rng.choice(self.templates["scene"])
        return template.format(one=name, many=pluralize_name(name), a_one=add_article(name), scene=scene, **fields)

    def sample_question(self, key: str, name: str, **fields: object) -> str:
        return self.fill_template(self.rng.choice(self.templates[key]), name, **fields)

    def sample_tagged_template(self, key: str) -> tuple[str, str]:
        tag, _, template = self.rng.choice(self.templates[key]).partition("|")
        return tag, template

    def list_present_classes(self, image: Image) -> list[str]:
        """Exclude a class whose name is a suffix of another present class ("fish" with "jellyfish")."""
        names = [*image.boxes, *image.crowd_classes]
        return [name for name in image.boxes if not any(other != name and other.endswith(name) for other in names)]

    def sample_present_class(self, image: Image) -> str | None:
        """Sample a present class, with a higher weight for classes that have several instances."""
        names = self.list_present_classes(image)
        weights = [5 if len(image.boxes[name]) > 1 else 1 for name in names]
        return self.rng.choices(names, weights)[0] if names else None

    def sample_absent_class(self, image: Image) -> str | None:
        present_names = [*image.boxes, *image.crowd_classes]
        names = [name for name in self.class_names if not any(other.endswith(name) for other in present_names)]
        return self.rng.choice(names) if names else None

    def sample_class(self, image: Image, is_present: bool) -> str | None:
        return self.sample_present_class(image) if is_present else self.sample_absent_class(image)

    def sample_class_pair(self, image: Image) -> list[str] | None:
        names = self.list_present_classes(image)
        return self.rng.sample(names, 2) if len(names) > 1 else None

    def generate_count(self, image: Image) -> Row | None:
        name = self.sample_present_class(image)
        if name is None or (len(image.boxes[name]) == 1 and self.rng.random() < 0.9):
            return None
        return build_row(image, self.sample_question("count", name), lambda boxes: count_boxes(boxes, name))

    def generate_existence(self, image: Image) -> Row | None:
        is_present, is_negated = self.rng.random() < 0.5, self.rng.random() < 0.2
        name = self.sample_class(image, is_present)
        key = "negated_existence" if is_negated else "existence"
        if name is None:
            return None
        return build_row(image, self.sample_question(key, name), lambda boxes: (name in boxes) != is_negated)

    def generate_absent(self, image: Image) -> Row | None:
        name = self.sample_absent_class(image)
        key, compute_answer = self.rng.choice([("count", count_boxes), ("absent_side", get_first_side)])
        if name is None:
            return None
        return build_row(image, self.sample_question(key, name), lambda boxes: compute_answer(boxes, name))

    def generate_number(self, image: Image) -> Row | None:
        name = self.sample_present_class(image)
        if name is None:
            return None
        instance_count = len(image.boxes[name])
        symbol, template = self.sample_tagged_template("number")
        number = max(1, instance_count + self.rng.choice([-2, -1, -1, 0, 0, 1, 1, 2]))
        counted = name if number == 1 else pluralize_name(name)
        question = self.fill_template(template, name, number=number, counted=counted)
        return build_row(image, question, lambda boxes: OPERATORS[symbol](count_boxes(boxes, name), number))

    def generate_comparison(self, image: Image) -> Row | None:
        names = self.sample_class_pair(image)
        if names is None:
            return None
        first_count, second_count = (len(image.boxes[name]) for name in names)
        if first_count == second_count and self.rng.random() < 0.9:
            return None
        symbol, template = self.sample_tagged_template("comparison")
        question = self.fill_template(template, names[0], others=pluralize_name(names[1]))
        return build_row(
            image, question, lambda boxes: OPERATORS[symbol](*(count_boxes(boxes, name) for name in names))
        )

    def generate_side(self, image: Image) -> Row | None:
        name = self.sample_present_class(image)
        if name is None:
            return None
        sides = [get_side(box) for box in image.boxes[name]]
        if None in sides:
            return None
        if len(sides) == 1 and self.rng.random() < 0.6:
            return build_row(image, self.sample_question("side", name), lambda boxes: get_first_side(boxes, name))
        side = self.rng.choice(["Left", "Right"])
        question = self.sample_question("half", name, side=side.lower())
        return build_row(image, question, lambda boxes: side in list_sides(boxes, name))

    def generate_relation(self, image: Image) -> Row | None:
        names = self.sample_class_pair(image)
        if names is None:
            return None
        prefix = self.rng.choice(["", "to the "])
        relation = self.rng.choice([f"{prefix}left of", f"{prefix}right of", "above", "below", "under"])
        subjects, references = (image.boxes[name] for name in names)
        results = {evaluate_relation(first, relation, second) for first in subjects for second in references}
        # With several reference instances, "a" has two scope readings; they agree if all pairs have one result.
        if (None in results and True not in results) or (len(references) > 1 and len(results) > 1):
            return None
        subject, reference = (f"the {name}" if len(image.boxes[name]) == 1 else add_article(name) for name in names)
        question = self.sample_question("relation", names[0], subject=subject, relation=relation, reference=reference)
        return build_row(image, question, lambda boxes: has_relation(boxes, names[0], relation, names[1]))

    def generate_group(self, image: Image) -> Row | None:
        if not self.groups or self.rng.random() < 0.15:
            if image.crowd_classes:
                return None
            question = self.sample_question("all_objects", "object")
            return build_row(image, question, lambda boxes: count_boxes(boxes, *boxes))
        name = self.rng.choice(sorted(self.groups))
        if self.groups[name] & image.crowd_classes:
            return None
        members = self.groups[name]
        if count_boxes(image.boxes, *members) and self.rng.random() < 0.6:
            question = self.sample_question("group_count", name)
            return build_row(image, question, lambda boxes: count_boxes(boxes, *members))
        question = self.sample_question("group_existence", name)
        return build_row(image, question, lambda boxes: count_boxes(boxes, *members) > 0)

    def generate_system(self, image: Image) -> Row | None:
        row = self.rng.choice([self.generate_count, self.generate_existence])(image)
        return {**row, "system": self.rng.choice(self.templates["system"])} if row else None

    def generate_follow_up(self, image: Image) -> Row | None:
        tag, template = self.sample_tagged_template("follow_up")
        first_name = self.sample_present_class(image)
        if first_name is None:
            return None
        first_boxes = image.boxes[first_name]
        if tag.startswith("pronoun"):
            name = first_name
            if tag == "pronoun_side" and (len(first_boxes) > 1 or get_side(first_boxes[0]) is None):
                return None
        else:
            other_name = self.sample_class(image, self.rng.random() < (0.6 if tag == "existence" else 0.9))
            if other_name is None or other_name == first_name:
                return None
            name = other_name
        answer_functions: dict[str, AnswerFunction] = {
            "pronoun_count": lambda boxes: count_boxes(boxes, name),
            "pronoun_side": lambda boxes: get_first_side(boxes, name),
            "count": lambda boxes: count_boxes(boxes, name),
            "sum": lambda boxes: count_boxes(boxes, name, first_name),
            "existence": lambda boxes: name in boxes,
        }
        key, first_answer = ("count", len(first_boxes)) if tag in ("count", "sum") else ("existence", "Yes")
        history = [[self.sample_question(key, first_name), str(first_answer)]]
        return build_row(image, self.fill_template(template, name), answer_functions[tag]) | {"history": history}


def generate_rows(images: list[Image], generator: QuestionGenerator, row_count: int) -> list[Row]:
    """Generate up to `row_count` unique rows, round-robin over categories, on the least-used eligible image."""
    methods: dict[str, Callable[[Image], Row | None]] = {
        "relation": generator.generate_relation,
        "comparison": generator.generate_comparison,
        "side": generator.generate_side,
        "count": generator.generate_count,
        "follow_up": generator.generate_follow_up,
        "number": generator.generate_number,
        "group": generator.generate_group,
        "system": generator.generate_system,
        "existence": generator.generate_existence,
        "absent": generator.generate_absent,
    }
    opposite_answers = {"Yes": "No", "No": "Yes", "Left": "Right", "Right": "Left"}
    answer_counts: Counter[tuple[str, str]] = Counter()
    image_counts: Counter[Path] = Counter()
    seen_questions: set[tuple[Path, str]] = set()

    def generate_row(category: str) -> Row | None:
        for image in sorted(images, key=lambda item: (image_counts[item.path], generator.rng.random())):
            for _ in range(ATTEMPTS_PER_IMAGE):
                row = methods[category](image)
                if row is None or (image.path, row["question"]) in seen_questions:
                    continue
                answer = row["answer"]
                # A binary answer may exceed its opposite by at most 1 within a category.
                opposite = opposite_answers.get(answer)
                if opposite and answer_counts[category, answer] > answer_counts[category, opposite]:
                    continue
                answer_counts[category, answer] += 1
                image_counts[image.path] += 1
                seen_questions.add((image.path, row["question"]))
                return {"image": str(image.path), **row, "category": category}
        return None

    rows: list[Row] = []
    categories = list(methods)
    while categories and len(rows) < row_count:
        category = categories.pop(0)
        if row := generate_row(category):
            rows.append(row)
            categories.append(category)
    generator.rng.shuffle(rows)
    return rows


def parse_slice(text: str) -> slice:
    try:
        start, stop = (int(part) if part else None for part in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected START:STOP with integer bounds, got {text!r}") from None
    return slice(start, stop)


def print_counts(rows: list[Row]) -> None:
    for category, row_count in sorted(Counter(row["category"] for row in rows).items()):
        answers = Counter(row["answer"] for row in rows if row["category"] == category)
        print(f"{category:<12}{row_count:>6}  (Yes {answers['Yes']}, No {answers['No']})")
    print(f"{'total':<12}{len(rows):>6}  on {len({row['image'] for row in rows})} images")


def format_row(row: Row) -> Row:
    """Return a row with `history` as a conversation in ms-swift's form, and any other row unchanged."""
    field_names = {"question": "query", "answer": "response"} if "history" in row else {}
    return {field_names.get(name, name): value for name, value in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("instances", type=Path, help="COCO instances file")
    parser.add_argument("--images", type=Path, required=True, help="image directory")
    parser.add_argument("--templates", choices=["dev", "test"], required=True)
    parser.add_argument("--count", type=int, required=True, help="number of rows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True, help="output JSONL file")
    parser.add_argument("--image_slice", type=parse_slice, default=slice(None), metavar="START:STOP")
    parser.add_argument("--detections", type=Path, help="COCO results file of a detector")
    parser.add_argument("--threshold", type=float, default=0.5, help="score above which a detection counts")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error(f"--count must be positive, got {arguments.count}")
    all_images, class_names = load_instances(
        arguments.instances, arguments.images, arguments.detections, arguments.threshold
    )
    images = all_images[arguments.image_slice]
    if not images:
        parser.error(f"--image_slice selects 0 of {len(all_images)} images")
    if missing_paths := [image.path for image in images if not image.path.is_file()]:
        parser.error(f"--images lacks {len(missing_paths)} of {len(images)} files, for example {missing_paths[0]}")
    templates = json.loads((TEMPLATE_DIRECTORY / f"{arguments.templates}.json").read_text(encoding="utf-8"))
    generator = QuestionGenerator(class_names, templates, random.Random(arguments.seed))
    rows = generate_rows(images, generator, arguments.count)
    if arguments.detections:
        correct_count = sum(row["answer"] == row["detector_answer"] for row in rows)
        print(f"The detections with a perfect parser score {100 * correct_count / len(rows):.1f}")
    else:
        for row in rows:
            del row["detector_answer"]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text("".join(json.dumps(format_row(row)) + "\n" for row in rows), encoding="utf-8")
    print_counts(rows)
    if len(rows) < arguments.count:
        print(f"warning: generated {len(rows)} rows, fewer than --count={arguments.count}")


if __name__ == "__main__":
    main()
