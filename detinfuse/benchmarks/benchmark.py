"""The `Benchmark` base class, and the metric functions that its subclasses share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, TypeVar

from detinfuse.backends.endpoint import strip_reasoning
from detinfuse.benchmarks.bootstrap import compute_score
from detinfuse.benchmarks.hub_dataset import HubDataset, is_hub_layout
from detinfuse.benchmarks.question import Question
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.data.tables import Row
from detinfuse.utils import InputError

T = TypeVar("T")
# Maps each component of a score to its (numerator, denominator). A score with one component uses the key "".
Fractions = dict[str, tuple[float, float]]


class ScoredPrediction(NamedTuple):
    """A question, the predicted answer, and the answer's score from 0 to 1."""

    question: Question
    text: str
    score: float


def build_short_answer_question(
    row: Row, question_id: str | int, text: str, image: str, reference: Any, category: str = ""
) -> Question:
    """Return a `Question` whose prompt is `text` followed by the short-answer instruction."""
    prompt = f"{text}\n{SHORT_ANSWER_INSTRUCTION}"
    return Question(question_id, text, prompt, image, reference, row.location, category)


def sample_evenly(items: Sequence[T], limit: float | None) -> list[T]:
    """Return up to `limit` evenly spaced items. A prefix would be biased, since most files are sorted by category.

    A `limit` below 1 is a fraction of the items. It is rounded down, to at least one item.
    """
    if limit and limit < 1:
        limit = max(int(limit * len(items)), 1)
    count = int(min(limit or len(items), len(items)))
    return [items[index * len(items) // count] for index in range(count)]


def group_predictions(
    predictions: Iterable[ScoredPrediction], key: Callable[[Question], Any]
) -> dict[Any, list[ScoredPrediction]]:
    """Group `predictions` by the `key` of their questions, in order of first occurrence."""
    groups = defaultdict(list)
    for prediction in predictions:
        groups[key(prediction.question)].append(prediction)
    return dict(groups)


def compute_accuracy(predictions: Iterable[ScoredPrediction]) -> float:
    """Return the mean score, in percent."""
    return 100 * fmean(prediction.score for prediction in predictions)


def compute_breakdown(
    predictions: Iterable[ScoredPrediction], key: Callable[[Question], str]
) -> dict[str, dict[str, float]]:
    """Return the accuracy (`score`) and question count (`n`) for each non-empty value of `key`, in sorted order."""
    groups = group_predictions(predictions, key)
    return {name: {"score": compute_accuracy(group), "n": len(group)} for name, group in sorted(groups.items()) if name}


class Benchmark(ABC):
    """A question benchmark: its file reader and its scorer.

    A built-in one is defined in `benchmarks/NAME.py` and listed in `benchmarks.NAMES`. Users' subclasses, which
    `testing.benchmark_classes` names, override the methods by name, so the names are part of the public API.

    Args:
        path: The official files, or Parquet files in the layout of `hub_dataset`. None downloads `hub_dataset`.
        label: The key of the result in scores.json. It defaults to `name`.
    """

    # For a user's class, these two are set from its entry in `testing.benchmark_classes`.
    name: str = ""
    class_identity: dict[str, Any] | None = None
    # Increment it when the same answers would get a different score, so that old and new scores are not compared.
    scorer_version: ClassVar[int] = 1
    hub_dataset: ClassVar[HubDataset | None] = None
    max_new_tokens: ClassVar[int] = 128
    # Maps the question count of each complete release to its description. The first entry is the paper's release.
    releases: ClassVar[dict[int, str]] = {}
    # The directories that are searched for images, relative to `directory`.
    image_directory_names: ClassVar[Sequence[str]] = ("images", ".")
    # Whether the score is the sum, instead of the mean, of the components that `compute_fractions` returns.
    sums_components: ClassVar[bool] = False

    def __init__(self, path: Path | None, config: BenchmarkConfig, label: str = "") -> None:
        self.path = path
        self.config = config
        self.label = label or self.name
        if path is None and self.hub_dataset is None:
            raise InputError(f"{self.name} has no copy on the Hugging Face Hub. Pass its files as {self.name}=PATH")
        if path is not None and not path.exists():
            hint = f" `detinfuse prepare {self.name}` lists the files to download." if self.releases else ""
            raise InputError(f"{path}: no such file or directory.{hint}")

    @abstractmethod
    def read_questions(self, path: Path) -> Iterable[Question]:
        """Read the questions from the official files at `path`."""

    def parse_hub_row(self, row: Row) -> Question | None:
        """Convert a row of `hub_dataset` to a question without its `image_loader`. None skips the row."""
        raise NotImplementedError

    @abstractmethod
    def score_answer(self, question: Question, text: str) -> float:
        """Return the official scorer's score for the answer `text`, from 0 to 1."""

    def prepare_scoring(self, texts: Sequence[str]) -> bool:
        """Receive all the answers before any `score_answer` call, for a benchmark that needs a judge model.

        Returns:
            Whether the answers can be scored.
        """
        return True

    def is_parsable(self, question: Question, text: str) -> bool:
        """Return whether `text` has the requested format. The result counts the other answers as `unparsed`."""
        return bool(text.strip())

    def compute_metrics(self, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
        """Return the `score`, on the scale of the published results, and its breakdowns.

        The `score` must be that of `compute_fractions`, from which the confidence intervals are computed.
        """
        groups = group_predictions(predictions, lambda question: question.category)
        return {
            "score": self.compute_pooled_score(predictions),
            "categories": {
                category: {"score": self.compute_pooled_score(group), "n": len(group)}
                for category, group in sorted(groups.items())
                if category
            },
        }

    def compute_pooled_score(self, predictions: Iterable[ScoredPrediction]) -> float:
        """Return the score of the summed `compute_fractions` of all images, in percent."""
        return compute_score(self.compute_fractions_by_image(predictions), self.sums_components)

    def compute_fractions(self, image_predictions: Sequence[ScoredPrediction]) -> Fractions:
        """Return one image's contribution to each component of the score, for the bootstrap over images."""
        return {"": (sum(prediction.score for prediction in image_predictions), len(image_predictions))}

    def compute_fractions_by_image(self, predictions: Iterable[ScoredPrediction]) -> dict[str, Fractions]:
        """Return the output of `compute_fractions` by image name."""
        groups = group_predictions(predictions, lambda question: question.image)
        return {image: self.compute_fractions(group) for image, group in groups.items()}

    def read_answer_rows(self, path: Path) -> Iterable[Row] | None:
        """Read the answers at `path` if they are in a format specific to this benchmark. Otherwise return None."""
        return None

    def get_join_key(self, question_id: str, prompt: str) -> Hashable:
        """Return the key on which a row of an answer file is joined to its question."""
        return question_id

    def should_include(self, question: Question) -> bool:
        """Return whether `question`, one of `all_questions`, belongs in `questions`."""
        return True

    def is_withdrawn(self, question_id: str) -> bool:
        """Return whether an unknown ID may belong to an older release. Its answer is then counted as `left_out`."""
        return False

    def check_required_files(self) -> None:  # noqa: B027
        """Raise `InputError` if a file that the prompts or the judge need is missing. It is called before inference."""

    def describe_protocol(self) -> tuple[dict[str, Any], list[str]]:
        """Return the settings to record with the score, and a description of each departure from the paper's."""
        return {}, []

    def write_submission(self, texts: Sequence[str], stem: Path) -> Path | None:
        """Write the answers, without their reasoning, in the format of the benchmark's evaluation server.

        Args:
            texts: One answer per question, in the order of `questions`.
            stem: The output path without its suffix.

        Returns:
            The path of the file, or None if the benchmark has no evaluation server.
        """
        return self.write_submission_file(list(map(strip_reasoning, texts)), stem)

    def write_submission_file(self, texts: Sequence[str], stem: Path) -> Path | None:
        """Write `texts` in the evaluation server's format, and return the file's path."""
        return None

    @cached_property
    def all_questions(self) -> list[Question]:
        """The questions in the files, before `should_include` and `config.limit` apply."""
        if self.hub_dataset and (self.path is None or is_hub_layout(self.path)):
            return self.hub_dataset.load_questions(self.path, self.parse_hub_row)
        assert self.path
        return list(self.read_questions(self.path))

    @cached_property
    def questions(self) -> list[Question]:
        """The questions to answer and score: those that `should_include` accepts, on up to `config.limit` images."""
        questions = [question for question in self.all_questions if self.should_include(question)]
        if not questions:
            raise InputError(f"{self.path}: there are no {self.name} questions in it")
        if self.config.limit:
            images = list(dict.fromkeys(question.image for question in questions))
            sampled_images = set(sample_evenly(images, self.config.limit))
            questions = [question for question in questions if question.image in sampled_images]
        return questions

    @property
    def directory(self) -> Path:
        """`path` if it is a directory, and otherwise its parent."""
        assert self.path
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def _image_directories(self) -> list[Path]:
        candidates = [self.directory / name for name in self.image_directory_names]
        return [directory for directory in candidates if directory.is_dir()] or [self.directory]

    def resolve_image_path(self, question: Question) -> str:
        """Return the path of the question's image, or its expected path if it is missing.

        An embedded image is first saved to the cache.
        """
        if question.image_loader:
            from detinfuse.data.images import save_embedded_image

            return str(save_embedded_image(question.image_loader()))
        candidates = [directory / question.image for directory in self._image_directories]
        if len(candidates) == 1:
            return str(candidates[0])
        return str(next((path for path in candidates if path.is_file()), candidates[0]))

    def find_main_file(self, *patterns: str) -> Path:
        """Return `path` if it is a file, and otherwise the file that `require_file` finds in it."""
        assert self.path
        return self.path if self.path.is_file() else self.require_file(*patterns)

    def require_file(self, *patterns: str) -> Path:
        """Return the file that `find_optional_file` finds, or raise `InputError`."""
        file = self.find_optional_file(*patterns)
        if not file:
            hint = "" if self.class_identity else f" `detinfuse prepare {self.name}` lists the files to download."
            raise InputError(f"{self.directory}: {patterns[0]} is missing.{hint}")
        return file

    def find_optional_file(self, *patterns: str) -> Path | None:
        """Return the file in `directory` for the first glob pattern that has a match, with or without ".gz".

        Raises:
            InputError: If that pattern matches several files.
        """
        for pattern in patterns:
            matches = sorted(self.directory.glob(pattern)) or sorted(self.directory.glob(f"{pattern}.gz"))
            if len(matches) > 1:
                names = ", ".join(path.name for path in matches)
                raise InputError(f"{self.directory}: several files match {pattern}. Pass one of these files: {names}")
            if matches:
                return matches[0]
        return None
