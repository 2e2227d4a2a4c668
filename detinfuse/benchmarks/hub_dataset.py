"""Reading a benchmark from its copy on the Hugging Face Hub, or from local Parquet files in the same layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.question import Question
from detinfuse.data.tables import Row
from detinfuse.utils import InputError


def _find_parquet_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".parquet" else []
    return sorted(path.glob("*.parquet")) or sorted(path.glob("data/*.parquet"))


def is_hub_layout(path: Path) -> bool:
    """Return whether `path` is a Parquet file, or a directory with Parquet files at its top or under `data/`."""
    return bool(_find_parquet_files(path))


@dataclass(frozen=True)
class HubDataset:
    """One split of a dataset on the Hugging Face Hub.

    Args:
        config: The name of the dataset's configuration that has the questions.
        image_config: The name of a separate configuration that has the images by `id`, as GQA's does.
    """

    repository: str
    split: str
    config: str | None = None
    image_config: str | None = None

    def load_questions(self, path: Path | None, parse_row: Callable[[Row], Question | None]) -> list[Question]:
        """Load the questions, each with an `image_loader` that reads its image on demand.

        Args:
            path: Local Parquet files, with those of `image_config` in a sibling directory. None downloads the dataset.
            parse_row: Converts a row without its `image` column to a question, or to None to skip it.
        """
        question_table = self._load_table(path, self.config)
        image_table = question_table
        image_indices_by_id = {}
        if self.image_config:
            image_table = self._load_table(path.parent / self.image_config if path else None, self.image_config)
            image_indices_by_id = {image_id: index for index, image_id in enumerate(image_table["id"].to_pylist())}
        if "image" in question_table.column_names:
            question_table = question_table.drop_columns(["image"])
        questions = []
        for index, record in enumerate(question_table.to_pylist()):
            row = Row(path or self.repository, f"row {index + 1}", record)
            if question := parse_row(row):
                image_index = image_indices_by_id.get(Path(question.image).stem) if self.image_config else index
                question.image_loader = partial(_read_image_bytes, image_table, image_index, row.location)
                questions.append(question)
        return questions

    def _load_table(self, path: Path | None, config: str | None) -> Any:
        """Return a memory-mapped Arrow table, so that the images are not loaded into memory."""
        import datasets

        datasets.disable_progress_bars()
        try:
            if path is None:
                return datasets.load_dataset(self.repository, config, split=self.split).data.table
            return datasets.Dataset.from_parquet([str(file) for file in _find_parquet_files(path)]).data.table
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            hint = "" if path else " Pass local files as NAME=PATH instead; `detinfuse prepare` downloads them."
            raise InputError(f"{path or self.repository}: cannot be loaded ({cause}).{hint}") from None


def _read_image_bytes(table: Any, index: int | None, location: str) -> bytes:
    image = None
    if index is not None and "image" in table.column_names:
        image = table["image"][index].as_py()
    # SEED-Bench stores a video as a list of frames, of which the middle one is used.
    if isinstance(image, list) and image:
        image = image[len(image) // 2]
    if not isinstance(image, dict) or not image.get("bytes"):
        raise InputError(f"{location}: the row has no image")
    return image["bytes"]
