"""The conversations of one training stage, validated and stored compactly."""

import hashlib
import itertools
import logging
import marshal
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo, check_images
from detinfuse.data.tables.question_files import find_question_file
from detinfuse.datamodules.training_records import read_training_records
from detinfuse.utils import InputError, format_list
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.digests import hash_files

logger = logging.getLogger(__name__)

# OCR-VQA's paths all end in .jpg, although some of its downloaded files have these suffixes.
FALLBACK_SUFFIXES = (".gif", ".png", ".jpeg")
MAX_REPORTED_RECORDS = 100


class _InvalidRecords(NamedTuple):
    """The records that failed one check.

    Attributes:
        messages: The error message of each record, by its index.
        description: Completes the sentence "These records ...".
        skip_setting: The `training` setting that allows skipping these records.
        can_skip: The value of that setting.
    """

    messages: dict[int, str]
    description: str
    skip_setting: str
    can_skip: bool


class ConversationDataset:
    """A sequence of `Example`s, read from the files in `stage_config.data`.

    The text is kept in one byte buffer. Forked data loader workers would gradually copy Python objects, because
    reference counting writes to their pages.

    Args:
        table_config: How question tables become prompts. Testing uses the same settings.

    Attributes:
        images: The distinct images of all records.
        image_indices: For each conversation, the index of its first image in `images`, or -1 if it has none.
        lengths: For each conversation, its number of characters.
        skipped_records: The error message of each skipped record.
        unreadable_images: (image path, error message) for each record with a missing or corrupt image.
    """

    image_indices: np.ndarray

    def __init__(self, stage_config: TrainingConfig, table_config: BenchmarkConfig) -> None:
        if not stage_config.data:
            raise InputError("There is no training data. Pass a table or a file of conversations with --train PATH")
        self.files = [
            find_question_file(Path(path).expanduser().absolute(), training=True) for path in stage_config.data
        ]
        self.skipped_records: list[str] = []
        self._buffer = bytearray()
        image_root = Path(stage_config.image_root).expanduser().absolute() if stage_config.image_root else None
        offsets = array("q", [0])
        lengths = array("q")
        path_indices = array("q")
        indices_by_path: dict[str, int] = {}
        unanswered_messages = {}
        for file in self.files:
            for image_paths, example in read_training_records(file, image_root, table_config):
                if not any(example.turns[1::2]):
                    message = f"{example.location}: the conversation has no answer to learn from"
                    unanswered_messages[len(lengths)] = message
                    image_paths = []
                indices = [indices_by_path.setdefault(path, len(indices_by_path)) for path in image_paths]
                offsets.append(self._append_to_buffer(example, indices[1:]))
                path_indices.append(indices[0] if indices else -1)
                lengths.append(len(example.system) + sum(map(len, example.turns)))
                if len(lengths) % 100_000 == 0:
                    logger.info(f"Read {len(lengths):,} conversations")
        self._spans = np.column_stack([offsets[:-1], offsets[1:]])
        self.lengths = np.array(lengths)
        unreadable_messages = self._index_images(list(indices_by_path), np.array(path_indices, dtype=int))
        self._skip_records(
            _InvalidRecords(
                unreadable_messages,
                self._describe_unreadable_images(),
                "skip_broken_images",
                stage_config.skip_broken_images,
            ),
            _InvalidRecords(unanswered_messages, "have no answer", "skip_unanswered", stage_config.skip_unanswered),
        )

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, index: int) -> Example:
        example, extra_path_indices = self._read_buffer(index)
        if self.image_indices[index] < 0:
            return example
        indices = [self.image_indices[index], *(self._path_image_indices[path] for path in extra_path_indices)]
        return example.replace_images([self.images[image_index] for image_index in indices])

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def extend(self, examples: Sequence[Example], image_indices: Sequence[int]) -> None:
        """Append generated `examples`. `image_indices` gives the index of each one's image in `images`."""
        offsets = [len(self._buffer), *map(self._append_to_buffer, examples)]
        self._spans = np.vstack([self._spans, list(itertools.pairwise(offsets))])
        self.image_indices = np.append(self.image_indices, image_indices)
        self.lengths = np.append(self.lengths, [sum(map(len, example.turns)) for example in examples])

    def split_off_validation(self, fraction: float, max_images: int, seed: int) -> list[Example]:
        """Remove and return all conversations on `fraction` of the images, but on at most `max_images`.

        The images are selected by a hash of `seed` and their content, so the order of the records has no effect. A
        conversation with several images belongs to its first.
        """
        shuffled_indices = sorted(
            self.get_train_image_indices(), key=lambda index: compute_fingerprint([seed, self.images[index].digest])
        )
        image_count = min(int(fraction * len(shuffled_indices)), max_images)
        validation_indices = np.flatnonzero(np.isin(self.image_indices, shuffled_indices[:image_count])).tolist()
        examples = [self[index] for index in validation_indices]
        self._delete_records(validation_indices)
        return examples

    def get_train_image_indices(self) -> list[int]:
        """Return the indices in `images` that are still first in a conversation after skipping and splitting."""
        return np.unique(self.image_indices[self.image_indices >= 0]).tolist()

    def get_cache_key(self) -> dict[str, Any]:
        """Return the hashes of the files and images, and the conversation count, for the run's identity."""
        images_digest = hashlib.sha256("".join(image.digest for image in self.images).encode()).hexdigest()[:16]
        return {"files": hash_files(self.files)[:16], "images": images_digest, "conversations": len(self)}

    def check_lengths(self, find_length_error: Callable[[Example], InputError | None], skip: bool) -> None:
        """Raise `InputError` for the conversations that are too long, or remove them if `skip` is true."""
        messages = {index: str(error) for index, example in enumerate(self) if (error := find_length_error(example))}
        self._skip_records(_InvalidRecords(messages, "are too long", "skip_long_questions", skip))

    def _append_to_buffer(self, example: Example, extra_path_indices: Sequence[int] = ()) -> int:
        """Serialize the text of `example` and the path indices of its further images. Return the buffer's new size."""
        fields = (tuple(example.turns), example.question_text, example.location, example.system)
        self._buffer += marshal.dumps((*fields, tuple(extra_path_indices)))
        return len(self._buffer)

    def _read_buffer(self, index: int) -> tuple[Example, tuple[int, ...]]:
        """Return the arguments of `_append_to_buffer` for a conversation. The example has no images."""
        start, stop = self._spans[index]
        *fields, extra_path_indices = marshal.loads(self._buffer[start:stop])
        return Example(None, *fields), extra_path_indices

    def _index_images(self, paths: list[str], path_indices: np.ndarray) -> dict[int, str]:
        """Set `images`, `image_indices` and `unreadable_images`.

        Args:
            path_indices: For each record, the index of its first image in `paths`, or -1.

        Returns:
            The error message of each record with an unreadable image, by its index.
        """
        results = _check_images_with_fallbacks(paths)
        # Files with equal content, as in the GQA and Visual Genome directories of LLaVA's mix, are one image.
        images_by_digest = {image.digest: image for path in paths if isinstance(image := results[path], ImageInfo)}
        indices_by_digest = {digest: index for index, digest in enumerate(images_by_digest)}
        path_image_indices = [
            indices_by_digest[image.digest] if isinstance(image := results[path], ImageInfo) else -1 for path in paths
        ]
        self.images = list(images_by_digest.values())
        # The path index -1 selects the appended -1.
        self._path_image_indices = np.array([*path_image_indices, -1])
        self.image_indices = self._path_image_indices[path_indices]
        self.unreadable_images: list[tuple[str, str]] = []
        messages: dict[int, str] = {}
        if -1 not in path_image_indices:
            return messages
        for index in np.flatnonzero(path_indices >= 0).tolist():
            example, extra_path_indices = self._read_buffer(index)
            record_paths = (paths[path_index] for path_index in (path_indices[index], *extra_path_indices))
            if path := next((path for path in record_paths if isinstance(results[path], InputError)), None):
                messages[index] = f"{example.location}: {results[path]}"
                self.unreadable_images.append((path, messages[index]))
        return messages

    def _describe_unreadable_images(self) -> str:
        """Return the description for `_InvalidRecords`, with counts by directory if the list would be truncated."""
        description = "have a missing or unreadable image"
        if len(self.unreadable_images) <= MAX_REPORTED_RECORDS:
            return description
        directory_counts = Counter(str(Path(path).parent) for path, _ in self.unreadable_images)
        summary = ", ".join(f"{count:,} in {directory}" for directory, count in directory_counts.most_common(10))
        return f"{description} ({summary})"

    def _skip_records(self, *checks: _InvalidRecords) -> None:
        """Remove the records that failed `checks`. Raise `InputError` if that is not allowed or none would remain."""
        failed_checks = [check for check in checks if check.messages]
        messages = {index: message for check in failed_checks for index, message in check.messages.items()}
        if len(messages) == len(self):
            reason = "There are no records"
            if messages:
                description = " or ".join(check.description for check in failed_checks)
                reason = f"All {len(self):,} records {description}:{format_list(list(messages.values()))}"
            raise InputError(f"{', '.join(map(str, self.files))}: nothing to train on. {reason}")
        errors = [
            f"{len(check.messages):,} training records {check.description}:"
            f"{format_list(list(check.messages.values()), MAX_REPORTED_RECORDS)}\n"
            f"Fix them, or skip them with --training.{check.skip_setting} true"
            for check in failed_checks
            if not check.can_skip
        ]
        if errors:
            raise InputError("\n".join(errors))
        self.skipped_records += messages.values()
        self._delete_records(list(messages))

    def _delete_records(self, indices: list[int]) -> None:
        self._spans = np.delete(self._spans, indices, axis=0)
        self.image_indices = np.delete(self.image_indices, indices)
        self.lengths = np.delete(self.lengths, indices)


def _check_images_with_fallbacks(paths: list[str]) -> dict[str, ImageInfo | InputError]:
    """Run `check_images`, and retry each missing .jpg path with `FALLBACK_SUFFIXES`."""
    results = check_images(paths)
    original_paths: dict[str, str] = {}
    for path in paths:
        if isinstance(results[path], InputError) and path.endswith(".jpg") and not Path(path).exists():
            original_paths |= {path.removesuffix(".jpg") + suffix: path for suffix in FALLBACK_SUFFIXES}
    for fallback_path, result in check_images(original_paths).items():
        if isinstance(result, ImageInfo):
            results[original_paths[fallback_path]] = result
    return results
