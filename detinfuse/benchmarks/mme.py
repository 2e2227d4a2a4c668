"""MME: two yes/no questions per image, in 14 subtasks. The score is the sum of perception and cognition."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.benchmark import (
    Benchmark,
    Fractions,
    ScoredPrediction,
    build_short_answer_question,
    compute_accuracy,
    group_predictions,
)
from detinfuse.benchmarks.hub_dataset import HubDataset
from detinfuse.benchmarks.question import Question
from detinfuse.data.instructions import strip_instructions
from detinfuse.data.tables import Row
from detinfuse.data.tables.json_files import iter_lines
from detinfuse.utils import InputError

PERCEPTION = ("existence", "count", "position", "color", "posters", "celebrity", "scene", "landmark", "artwork", "OCR")
COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
SUBTASKS = PERCEPTION + COGNITION
# In LLaVA's files, the question IDs of these subtasks include the subdirectory "images/".
SUBTASKS_WITH_IMAGE_DIRECTORY = ("posters", "celebrity", "scene", "landmark", "artwork")
YES_NO_INSTRUCTION = "Please answer yes or no."
# The possible parents of the subtasks, relative to the benchmark's directory, in order of precedence.
RELEASE_DIRECTORIES = ("MME_Benchmark_release_version/MME_Benchmark", "MME_Benchmark_release_version", "MME_Benchmark")
ROOT_DIRECTORIES = (*RELEASE_DIRECTORIES, "ground_truth", "eval_tool/Your_Results", "Your_Results", ".")


def _parse_yes_no(text: str) -> str | None:
    """Search the first four characters of `text` for "yes" or "no", as the official scorer does."""
    prefix = text.lower()[:4]
    if "yes" in prefix:
        return "yes"
    if "no" in prefix:
        return "no"
    return None


def _read_tab_separated(file: Path, columns: Sequence[str]) -> Iterator[Row]:
    for line_number, line in enumerate(iter_lines(file), 1):
        if line.strip():
            cells = line.rstrip("\r\n").split("\t")
            yield Row(file, f"line {line_number}", dict(zip(columns, cells, strict=False)))


def _iter_result_rows(files: Sequence[Path]) -> Iterator[Row]:
    """Yield the rows of the official scorer's per-subtask files, each with a `question_id`."""
    for file in files:
        for row in _read_tab_separated(file, ("image", "prompt", "label", "text")):
            question_id = f"{file.stem}/{row.get_text('image')}"
            yield Row(file, f"{file.name}, {row.position}", row.cells | {"question_id": question_id})


class Mme(Benchmark):
    """`Question.category` is the subtask. An image's two questions have the same `Question.id`."""

    name = "mme"
    hub_dataset = HubDataset("lmms-lab-encoder/MME", "test")
    releases = {2374: "the release version"}
    image_directory_names = (*RELEASE_DIRECTORIES, ".")
    sums_components = True

    def read_questions(self, path: Path) -> Iterator[Question]:
        root = path.parent
        if path.is_dir():
            root = next(path / name for name in ROOT_DIRECTORIES if (path / name).is_dir())
        for subtask in SUBTASKS:
            template_file = root / f"{subtask}.txt"
            if path.is_dir() and (root / subtask).is_dir():
                yield from self._read_release_subtask(root, subtask)
            elif template_file.exists() and (path.is_dir() or template_file == path):
                # The official scorer's template has the reference answers, but no images.
                for row in _read_tab_separated(template_file, ("image", "question", "answer")):
                    yield self._build_question(row, subtask, f"{subtask}/{row.get_text('image')}")

    def _read_release_subtask(self, root: Path, subtask: str) -> Iterator[Question]:
        """Read a subtask's directory, in which each image has a text file of the same stem with its questions."""
        files = sorted(file for file in (root / subtask).rglob("[!.]*") if file.is_file())
        images_by_stem = {file.stem: file for file in files if file.suffix != ".txt"}
        question_files = [file for file in files if file.suffix == ".txt"]
        for file in question_files:
            image = images_by_stem.get(file.stem, file.with_suffix(".jpg")).relative_to(root).as_posix()
            for row in _read_tab_separated(file, ("question", "answer")):
                yield self._build_question(row, subtask, image)

    def read_answer_rows(self, path: Path) -> Iterator[Row] | None:
        """Read the official scorer's input: its template files, with the answer as a fourth column."""
        if path.stem in SUBTASKS and path.suffix == ".txt":
            return _iter_result_rows([path])
        candidates = [path / f"{subtask}.txt" for subtask in SUBTASKS]
        files = [file for file in candidates if file.is_file()]
        return _iter_result_rows(files) if files else None

    def parse_hub_row(self, row: Row) -> Question:
        return self._build_question(row, row.get_text("category"), row.get_text("question_id"))

    def _build_question(self, row: Row, subtask: str, image: str) -> Question:
        text = row.get_text("question").removesuffix(YES_NO_INSTRUCTION).strip()
        reference = row.get_choice("answer", "yes", "no")
        id_prefix = f"{subtask}/images" if subtask in SUBTASKS_WITH_IMAGE_DIRECTORY else subtask
        return build_short_answer_question(row, f"{id_prefix}/{Path(image).name}", text, image, reference, subtask)

    def get_join_key(self, question_id: str, prompt: str) -> Hashable:
        subtask = question_id.partition("/")[0]
        words = strip_instructions(prompt).removesuffix(YES_NO_INSTRUCTION).split()
        return subtask, Path(question_id).stem, " ".join(words)

    def score_answer(self, question: Question, text: str) -> float:
        return float(_parse_yes_no(text) == question.reference)

    def is_parsable(self, question: Question, text: str) -> bool:
        return _parse_yes_no(text) is not None

    def compute_fractions(self, image_predictions: Sequence[ScoredPrediction]) -> Fractions:
        correct_count = sum(prediction.score for prediction in image_predictions)
        pair_bonus = 1 if correct_count == 2 else 0
        return {image_predictions[0].question.category: (correct_count / 2 + pair_bonus, 1)}

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        subtasks = {}
        for subtask, group in group_predictions(predictions, lambda question: question.category).items():
            pairs = group_predictions(group, lambda question: question.id).values()
            for pair in pairs:
                if len(pair) != 2:
                    raise InputError(f"{pair[0].question.location}: MME has two questions on an image, not {len(pair)}")
            accuracy = compute_accuracy(group)
            pair_accuracy = 100 * sum(first.score * second.score for first, second in pairs) / len(pairs)
            subtasks[subtask] = {
                "score": accuracy + pair_accuracy,
                "accuracy": accuracy,
                "both_right": pair_accuracy,
                "n": len(group),
            }
        perception = sum(subtasks[name]["score"] for name in PERCEPTION if name in subtasks)
        cognition = sum(subtasks[name]["score"] for name in COGNITION if name in subtasks)
        return {"score": perception + cognition, "perception": perception, "cognition": cognition, "subtasks": subtasks}
