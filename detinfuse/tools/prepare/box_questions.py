"""Question generation from box annotations.

The answers to each question text are balanced separately, so that the text alone does not predict the answer.
"""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detinfuse.data.annotations import AnnotatedImage, BoxDataset
from detinfuse.data.inflection import to_countable_name, to_readable_name
from detinfuse.models.evidence.geometry import find_side_by_side
from detinfuse.models.evidence.templates import fill_template, get_train_templates
from detinfuse.utils.cache import compute_fingerprint

# The maximum number of questions sampled per image and category. Balancing then adds and drops some.
# The order is that of an image's rows in the table.
QUESTIONS_PER_IMAGE = {
    "existence": 2,
    "count": 2,
    "side": 1,
    "position": 2,
    "relative_position": 2,
    "exactly": 1,
    "more_than": 1,
    "fewer_than": 1,
    "more": 1,
    "left_of": 1,
    "above": 1,
    "below": 1,
}
# Every other kind of question is also the name of its category.
CATEGORY_BY_KIND = {"on_left": "side", "on_right": "side"}
CATEGORY_IDS = {category: index for index, category in enumerate(QUESTIONS_PER_IMAGE)}
# The kinds of question on two classes, each with the axis (0 is x, 1 is y) along which it compares box centers.
PAIR_AXES = {"more": None, "relative_position": 0, "left_of": 0, "above": 1, "below": 1}
# The minimum distance of a box center from the image center or from another box center, as a fraction of the image
# size, at which a spatial relation counts as unambiguous.
MIN_OFFSET = 0.1
# Comparison questions use these quantiles of a class's per-image counts as their numbers.
COUNT_QUANTILES = (0.25, 0.5, 0.75)


class BoxQuestion(NamedTuple):
    """One row of a question table. The field names are the CSV header."""

    image: str
    question: str
    answer: str
    category: str


class QuestionSpec(NamedTuple):
    """A question, independent of the template that phrases it.

    Args:
        kind: A key of `QUESTION_TEMPLATES`.
        x: The class name for the template's slot X.
        y: The class name for slot Y.
        n: The number for slot N.
        label: The annotations' name for class `x`. Set only if an image without that class has an answer too.
    """

    kind: str
    x: str
    y: str = ""
    n: int | None = None
    label: str = ""

    @property
    def category(self) -> str:
        return CATEGORY_BY_KIND.get(self.kind, self.kind)

    def format_text(self, template_index: int | None) -> str:
        """Fill one of the training templates, or the canonical template if `template_index` is None."""
        templates = get_train_templates(self.kind)
        if template_index is None:
            return fill_template(templates[0], self.x, self.y, self.n)
        # The hash makes different questions start their cycle at different templates.
        offset = int(compute_fingerprint((self.kind, self.x, self.y, self.n)), 16)
        return fill_template(templates[(offset + template_index) % len(templates)], self.x, self.y, self.n)


class SelectedQuestion(NamedTuple):
    """A question on one image. `template_index` counts the earlier images with the same question and answer."""

    image_index: int
    spec: QuestionSpec
    answer: str
    template_index: int


# Indices into `BoxDataset.images`, by question and answer.
ImageIndices = dict[QuestionSpec, dict[str, list[int]]]


def _format_yes_no(is_true: bool) -> str:
    return "Yes" if is_true else "No"


def _round_coordinates(coordinates: np.ndarray) -> np.ndarray:
    """Round to two decimals, so that pixel and normalized annotations of the same boxes give the same questions."""
    # The offset moves common values such as 0.125 off the rounding boundary, where floating-point error would decide.
    return (coordinates.astype(float) + 1.37e-4).round(2)


def _is_unambiguous_offset(offsets: np.ndarray) -> np.ndarray:
    return np.abs(offsets.round(2)) >= MIN_OFFSET


class _ImageQuestions:
    """The questions on one image's classes that have an unambiguous answer.

    Questions on class pairs are quadratic in number, so they are enumerated as arrays and built only if sampled.
    """

    def __init__(self, annotated: AnnotatedImage, count_thresholds: dict[str, list[int]]) -> None:
        self.class_questions: list[tuple[QuestionSpec, str]] = []
        self.counts: dict[str, int] = {}
        # NaN for a class with several boxes, which has no single position.
        self._centers: dict[str, np.ndarray] = {}
        self._first_boxes: dict[str, np.ndarray] = {}
        rows_by_label = defaultdict(list)
        for row, label in enumerate(annotated.boxes.labels):
            rows_by_label[label].append(row)
        centers = _round_coordinates(annotated.boxes.centers)
        boxes = _round_coordinates(annotated.boxes.boxes)
        for label in sorted(rows_by_label, key=to_readable_name):
            name = to_countable_name(to_readable_name(label))
            self.class_questions.append((QuestionSpec("existence", name, label=label), "Yes"))
            if label in annotated.crowds.labels:
                continue
            rows = rows_by_label[label]
            self.class_questions += _iter_count_questions(name, label, len(rows), count_thresholds.get(label, []))
            self.class_questions += _iter_side_questions(name, centers[rows, 0].tolist(), boxes[rows].tolist())
            self.counts[name] = len(rows)
            self._first_boxes[name] = boxes[rows[0]]
            self._centers[name] = centers[rows[0]] if len(rows) == 1 else np.full(2, np.nan)

    def sample_questions(self, rng: random.Random) -> list[tuple[QuestionSpec, str]]:
        """Return up to `QUESTIONS_PER_IMAGE[category]` random questions of each category, with their answers."""
        names = list(self._centers)
        centers = np.array(list(self._centers.values())).reshape(-1, 2)
        first_indices, second_indices = np.triu_indices(len(names), 1)
        is_unambiguous = _is_unambiguous_offset(centers[first_indices] - centers[second_indices])
        boxes = np.array(list(self._first_boxes.values())).reshape(-1, 4)
        is_unambiguous[:, 1] &= ~find_side_by_side(boxes, boxes)[first_indices, second_indices]
        # One boolean array over the class pairs for each kind in `PAIR_AXES`.
        has_answer = [
            np.ones(len(first_indices), bool) if axis is None else is_unambiguous[:, axis]
            for axis in PAIR_AXES.values()
        ]
        pair_indices, kind_indices = np.nonzero(np.column_stack(has_answer))
        # The single-class questions, followed by the answerable pair questions.
        category_ids = np.concatenate(
            [
                np.array([CATEGORY_IDS[spec.category] for spec, _ in self.class_questions], int),
                np.array([CATEGORY_IDS[kind] for kind in PAIR_AXES])[kind_indices],
            ]
        )
        order = np.array(rng.sample(range(len(category_ids)), len(category_ids)), int)
        category_ids = category_ids[order]
        is_sampled = np.zeros(len(order), bool)
        for category, max_count in QUESTIONS_PER_IMAGE.items():
            is_sampled[np.flatnonzero(category_ids == CATEGORY_IDS[category])[:max_count]] = True
        questions = []
        for index in order[is_sampled].tolist():
            if index < len(self.class_questions):
                questions.append(self.class_questions[index])
                continue
            offset = index - len(self.class_questions)
            pair = (names[first_indices[pair_indices[offset]]], names[second_indices[pair_indices[offset]]])
            spec = QuestionSpec(list(PAIR_AXES)[kind_indices[offset]], *_sort_pair(pair))
            questions.append((spec, self.answer_pair(spec)))
        return questions

    def answer_pair(self, spec: QuestionSpec) -> str:
        """Answer a question on two of the classes in `counts`. Return "" if the answer is ambiguous."""
        axis = PAIR_AXES[spec.kind]
        if axis is None:
            return _format_yes_no(self.counts[spec.x] > self.counts[spec.y])
        offset = self._centers[spec.x][axis] - self._centers[spec.y][axis]
        if not _is_unambiguous_offset(offset):
            return ""
        if spec.kind == "relative_position":
            return "Left" if offset < 0 else "Right"
        if axis == 1 and find_side_by_side(self._first_boxes[spec.x][None], self._first_boxes[spec.y][None]).all():
            return ""
        return _format_yes_no(offset > 0 if spec.kind == "below" else offset < 0)


def _iter_count_questions(
    name: str, label: str, count: int, count_thresholds: list[int]
) -> Iterator[tuple[QuestionSpec, str]]:
    yield QuestionSpec("count", name, label=label), str(count)
    for threshold in count_thresholds:
        yield QuestionSpec("exactly", name, n=threshold), _format_yes_no(count == threshold)
        yield QuestionSpec("more_than", name, n=threshold), _format_yes_no(count > threshold)
        yield QuestionSpec("fewer_than", name, n=threshold + 1), _format_yes_no(count <= threshold)


def _iter_side_questions(
    name: str, center_xs: list[float], boxes: list[list[float]]
) -> Iterator[tuple[QuestionSpec, str]]:
    is_on_left = min(center_xs) <= 0.5 - MIN_OFFSET
    if is_on_left or all(box[0] >= 0.5 for box in boxes):
        yield QuestionSpec("on_left", name), _format_yes_no(is_on_left)
    is_on_right = max(center_xs) >= 0.5 + MIN_OFFSET
    if is_on_right or all(box[2] <= 0.5 for box in boxes):
        yield QuestionSpec("on_right", name), _format_yes_no(is_on_right)
    if len(center_xs) == 1 and (is_on_left or is_on_right):
        yield QuestionSpec("position", name), "Left" if is_on_left else "Right"


def _sort_pair(pair: tuple[str, str]) -> tuple[str, str]:
    """Return one pseudo-random order for each class pair, so that its questions can be balanced together."""
    first, second = sorted(pair, key=lambda name: compute_fingerprint([name, pair]))
    return first, second


def _sample_images(
    dataset: BoxDataset, count_thresholds: dict[str, list[int]], rng: random.Random
) -> tuple[ImageIndices, ImageIndices]:
    """Return the images for which each question was sampled, and the other images on which it has an answer."""
    sampled: ImageIndices = defaultdict(lambda: defaultdict(list))
    unsampled: ImageIndices = defaultdict(lambda: defaultdict(list))
    images = []
    indices_by_class = defaultdict(set)
    for index, annotated in enumerate(dataset.images):
        image = _ImageQuestions(annotated, count_thresholds)
        questions = dict(image.sample_questions(rng))
        for spec, answer in questions.items():
            sampled[spec][answer].append(index)
        for spec, answer in image.class_questions:
            if spec not in questions:
                unsampled[spec][answer].append(index)
        for name in image.counts:
            indices_by_class[name].add(index)
        # These questions are recorded above, and keeping them per image would take gigabytes on COCO.
        image.class_questions.clear()
        images.append(image)
    for spec, indices_by_answer in sampled.items():
        if spec.kind in PAIR_AXES:
            indices = indices_by_class[spec.x] & indices_by_class[spec.y]
            for index in sorted(indices.difference(*indices_by_answer.values())):
                answer = images[index].answer_pair(spec)
                if answer:
                    unsampled[spec][answer].append(index)
    return sampled, unsampled


class _NegativeSampler:
    """Ranks the images that lack a class, with hard negatives first: images whose classes often co-occur with it."""

    def __init__(self, images: Sequence[AnnotatedImage], rng: random.Random) -> None:
        from scipy import sparse

        self._column_by_label: dict[str, int] = {}
        coordinates = []
        for row, annotated in enumerate(images):
            for label in sorted({*annotated.boxes.labels, *annotated.crowds.labels}, key=to_readable_name):
                column = self._column_by_label.setdefault(label, len(self._column_by_label))
                coordinates.append((row, column))
        # Shape (images, classes), with 1 where the image contains the class.
        self._presence = sparse.csc_array(
            (np.ones(len(coordinates)), np.array(coordinates).reshape(-1, 2).T),
            (len(images), max(len(self._column_by_label), 1)),
        )
        self._random_weights = np.array([rng.random() for _ in images])

    def rank_negatives(self, label: str) -> list[int]:
        """Return the indices of all images without the class `label`, hardest first."""
        has_label = self._presence[:, [self._column_by_label[label]]].toarray()[:, 0]
        # P(label | class) for each class, and its sum over the classes of each image.
        conditional_probabilities = self._presence.T @ has_label / self._presence.sum(0).clip(1)
        cooccurrence = self._presence @ conditional_probabilities
        # Without the random weights, the few images with the most classes would get every question.
        order = np.argsort(-(cooccurrence.round(6) + 0.01) * self._random_weights, kind="stable")
        return order[has_label[order] == 0].tolist()


def compute_count_thresholds(dataset: BoxDataset) -> dict[str, list[int]]:
    """Return, by class label, the numbers that comparison questions such as "more than N" use."""
    counts_by_label = defaultdict(list)
    for annotated in dataset.images:
        for label, count in Counter(annotated.boxes.labels).items():
            counts_by_label[label].append(count)
    return {
        label: sorted({int(quantile) for quantile in np.quantile(counts, COUNT_QUANTILES)})
        for label, counts in counts_by_label.items()
    }


def select_questions(
    dataset: BoxDataset, count_thresholds: dict[str, list[int]], seed: int
) -> tuple[list[SelectedQuestion], int]:
    """Sample questions on each image, and balance each question's answers by adding and dropping images.

    Returns:
        The balanced questions, and the number of sampled questions that were dropped.
    """
    rng = random.Random(seed)
    sampled, unsampled = _sample_images(dataset, count_thresholds, rng)
    negative_sampler = _NegativeSampler(dataset.images, rng)
    selected_questions = []
    dropped_count = 0
    for spec, indices_by_answer in sampled.items():
        # The candidate images for each answer: the sampled ones in random order, and then the others.
        candidates = {}
        for answer in sorted({*indices_by_answer, *unsampled[spec]}):
            sampled_indices = indices_by_answer[answer]
            other_indices = unsampled[spec][answer]
            candidates[answer] = rng.sample(sampled_indices, len(sampled_indices))
            candidates[answer] += rng.sample(other_indices, len(other_indices))
        if spec.label:
            absent_answer = "No" if spec.kind == "existence" else "0"
            candidates[absent_answer] = negative_sampler.rank_negatives(spec.label)
        # Capping each answer at the second largest candidate count makes the two most common answers tie.
        second_largest_count = sorted([0, 0, *map(len, candidates.values())])[-2]
        max_per_answer = min(max(map(len, indices_by_answer.values())), second_largest_count)
        dropped_count += sum(max(len(indices) - max_per_answer, 0) for indices in indices_by_answer.values())
        # Every answer cycles through the templates in the same order, so each template is balanced too.
        for answer, image_indices in candidates.items():
            for template_index, image_index in enumerate(image_indices[:max_per_answer]):
                selected_questions.append(SelectedQuestion(image_index, spec, answer, template_index))
    return selected_questions, dropped_count


def format_questions(
    questions: Sequence[SelectedQuestion], dataset: BoxDataset, output_directory: Path, vary_templates: bool = False
) -> list[BoxQuestion]:
    """Build the table rows, sorted by image, category and question text.

    Args:
        output_directory: The directory that the rows' image paths are relative to.
        vary_templates: Whether to cycle through all training templates, instead of using the canonical one.
    """
    image_paths = [format_image_path(annotated.image.path, output_directory) for annotated in dataset.images]
    rows_by_image = defaultdict(list)
    for image_index, spec, answer, template_index in questions:
        text = spec.format_text(template_index if vary_templates else None)
        rows_by_image[image_index].append(BoxQuestion(image_paths[image_index], text, answer, spec.category))
    rows = []
    for image_index in sorted(rows_by_image):
        rows += sorted(rows_by_image[image_index], key=lambda row: (CATEGORY_IDS[row.category], row.question))
    return rows


def format_image_path(path: str, table_directory: Path) -> str:
    """Return `path` relative to `table_directory`, as the image cell of a CSV file there."""
    relative_path = os.path.relpath(Path(path).resolve(), table_directory.resolve())
    if relative_path[0].isalnum() or relative_path[0] == ".":
        return relative_path
    # A spreadsheet would evaluate a cell that starts with a character such as "=" or "-" as a formula.
    return f"./{relative_path}"


def compute_text_only_score(train_rows: Sequence[BoxQuestion], test_rows: Sequence[BoxQuestion]) -> float:
    """Return the accuracy on `test_rows`, in percent, of a majority-answer baseline that sees no image.

    It predicts the most common training answer to the same question, else in the same category, else overall.
    """
    answer_counts = defaultdict[str, Counter[str]](Counter)
    for row in train_rows:
        for key in (row.question, row.category, ""):
            answer_counts[key][row.answer] += 1
    correct_count = 0
    for row in test_rows:
        counts = answer_counts[row.question] or answer_counts[row.category] or answer_counts[""]
        if counts and counts.most_common(1)[0][0] == row.answer:
            correct_count += 1
    return 100 * correct_count / max(len(test_rows), 1)
