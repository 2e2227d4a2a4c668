"""A benchmark as a dataset for a model: examples with verified images, and their batching."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks import Benchmark, Question, parse_benchmark_specs
from detinfuse.benchmarks.custom import Custom
from detinfuse.config.schema import TestingConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo, check_images
from detinfuse.utils import InputError, format_list, track_progress

# Estimates for sizing a batch before its prompts are tokenized. They do not affect any answer.
CHARACTERS_PER_TOKEN = 4
ESTIMATED_DETECTION_TOKENS = 128
ESTIMATED_ANSWER_TOKENS = 8

MAX_REPORTED_IMAGES = 20


class EvalDataset:
    """A benchmark's questions as examples. The constructor raises `InputError` if any image is unreadable.

    Args:
        max_new_tokens: The maximum length of an answer. None is the benchmark's default.
    """

    def __init__(self, benchmark: Benchmark, max_new_tokens: int | None = None) -> None:
        self.benchmark = benchmark
        self.label = benchmark.label
        self.questions = benchmark.questions
        self.max_new_tokens = max_new_tokens or benchmark.max_new_tokens
        benchmark.check_required_files()
        images = self._check_images()
        self.examples = [
            Example(None, question.get_turns(), question.text, question.location, question.system).replace_images(
                [images[name] for name in question.image_names]
            )
            for question in self.questions
        ]

    def _check_images(self) -> dict[str, ImageInfo]:
        """Return the verified image for each image name in the questions. Embedded images are unpacked first."""
        # The iteration is reversed so that each name keeps its first question, which an error message cites.
        first_questions = {
            part.image: part for question in reversed(self.questions) for part in question.split_by_image()
        }
        questions: Iterable[Question] = first_questions.values()
        if self.questions[0].image_loader:
            questions = track_progress(questions, "Unpacking images", len(first_questions))
        paths = {question.image: self.benchmark.resolve_image_path(question) for question in questions}
        check_results = check_images(paths.values())
        images = {}
        errors = []
        for name, path in reversed(paths.items()):
            result = check_results[path]
            if isinstance(result, ImageInfo):
                images[name] = result
            else:
                errors.append(f"{first_questions[name].location}: {result}")
        if errors:
            raise InputError(
                f"{len(errors):,} images of {self.label} are missing or unreadable:"
                f"{format_list(errors, MAX_REPORTED_IMAGES)}"
            )
        return images

    def get_identity(self) -> dict[str, Any]:
        """Return the values by which `run.json` detects a change of the questions, references, images or class."""
        questions_hash = hashlib.sha256()
        images_hash = hashlib.sha256()
        for question, example in zip(self.questions, self.examples, strict=True):
            fields = [question.id, question.prompt, question.image, question.reference, *question.history]
            questions_hash.update(json.dumps(fields).encode())
            images_hash.update(example.images_key.encode())
        identity: dict[str, Any] = {
            "benchmark": self.benchmark.name,
            "n": len(self.questions),
            "max_new_tokens": self.max_new_tokens,
            "questions": questions_hash.hexdigest()[:16],
            "images": images_hash.hexdigest()[:16],
        }
        if self.benchmark.class_identity:
            identity["class"] = self.benchmark.class_identity
        return identity

    def iter_batches(
        self, image_tokens: int, max_tokens: int, answered_indices: Collection[int]
    ) -> Iterator[list[int]]:
        """Yield batches of question indices, in which the questions on one image are adjacent.

        Args:
            image_tokens: The number of tokens of one image.
            max_tokens: The approximate number of tokens in a batch.
            answered_indices: Removed after batching, so that a resumed test has the same batch boundaries as an
                uninterrupted one. A batch can therefore be empty.
        """
        indices_by_image = defaultdict(list)
        for index, example in enumerate(self.examples):
            indices_by_image[example.images_key].append(index)
        batch: list[int] = []
        batch_tokens = 0
        for indices in indices_by_image.values():
            prefix_tokens = len(self.examples[indices[0]].images) * (image_tokens + ESTIMATED_DETECTION_TOKENS)
            for chunk, chunk_tokens in self._split_into_chunks(indices, prefix_tokens, max_tokens):
                if batch and batch_tokens + chunk_tokens > max_tokens:
                    yield [index for index in batch if index not in answered_indices]
                    batch = []
                    batch_tokens = 0
                batch += chunk
                batch_tokens += chunk_tokens
        yield [index for index in batch if index not in answered_indices]

    def _split_into_chunks(
        self, indices: list[int], prefix_tokens: int, max_tokens: int
    ) -> Iterator[tuple[list[int], int]]:
        """Yield one image's question indices with their estimated token count, split only if they exceed a batch.

        Identical prompts stay in one chunk and count once, because the model answers them once.
        """
        indices_by_prompt = defaultdict(list)
        for index in indices:
            question = self.questions[index]
            indices_by_prompt["".join([*question.history, question.prompt])].append(index)
        # Each chunk recomputes the prefix, so the questions get at least as many tokens as the prefix has.
        max_chunk_tokens = max(max_tokens, 2 * prefix_tokens)
        chunk: list[int] = []
        chunk_tokens = prefix_tokens
        for prompt, prompt_indices in indices_by_prompt.items():
            prompt_tokens = len(prompt) // CHARACTERS_PER_TOKEN + ESTIMATED_ANSWER_TOKENS
            if chunk and chunk_tokens + prompt_tokens > max_chunk_tokens:
                yield chunk, chunk_tokens
                chunk = []
                chunk_tokens = prefix_tokens
            chunk += prompt_indices
            chunk_tokens += prompt_tokens
        yield chunk, chunk_tokens


def _add_training_image_root(benchmark: Custom, training: TrainingConfig) -> None:
    """Use `training.image_root` for a training file. For any other file, search it after the file's own directory."""
    if benchmark.config.image_root or not training.image_root:
        return
    assert benchmark.path
    image_root = Path(training.image_root).expanduser().absolute()
    if benchmark.path.resolve() in (Path(path).expanduser().resolve() for path in training.data):
        benchmark.image_resolver.directories = [image_root]
    else:
        benchmark.image_resolver.directories.insert(1, image_root)


def open_datasets(
    specs: Sequence[str], config: TestingConfig, training: TrainingConfig | None = None
) -> list[EvalDataset]:
    """Open each benchmark and verify its images.

    Args:
        specs: Each is NAME[:LABEL][=PATH].
        training: The stage that trains or trained the tested model. Its `image_root` also applies to `custom` tables.
    """
    parsed_specs = parse_benchmark_specs(specs)
    missing_paths = [f"{spec.label}: {spec.path}" for spec in parsed_specs if spec.path and not spec.path.exists()]
    # A single missing path is reported by its benchmark, with more specific advice.
    if len(missing_paths) > 1:
        raise InputError(
            f"The files of {len(missing_paths)} benchmarks are missing:{format_list(missing_paths, None)}\n"
            "`detinfuse prepare` lists the files to download. For another location, pass --data_root or "
            "--benchmark NAME=PATH."
        )
    benchmarks = [spec.create_benchmark(config) for spec in parsed_specs]
    for benchmark in benchmarks:
        if training and isinstance(benchmark, Custom):
            _add_training_image_root(benchmark, training)
    return [EvalDataset(benchmark, config.max_new_tokens) for benchmark in benchmarks]
