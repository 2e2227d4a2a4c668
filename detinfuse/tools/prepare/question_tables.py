"""The CSV files of `prepare --boxes` and `prepare --reword`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from detinfuse.config.schema import Config
from detinfuse.data.annotations import read_box_dataset
from detinfuse.data.annotations.shared_split import TEST_TABLE, register_images, split_for_questions
from detinfuse.tools.prepare.box_questions import (
    BoxQuestion,
    compute_count_thresholds,
    compute_text_only_score,
    format_questions,
    select_questions,
)
from detinfuse.tools.prepare.paraphrasing import build_paraphrased_table
from detinfuse.utils import InputError
from detinfuse.utils.outputs import check_output_writable, write_output
from detinfuse.utils.table import Table


class BoxQuestionSummary(NamedTuple):
    """The outcome of `write_box_question_tables`.

    Args:
        tables: The written tables, by path.
        dropped_count: The number of sampled questions that were dropped to balance the answers.
        text_only_score: The accuracy on the test table, in percent, of a baseline that sees no image.
        text_only_yes_no_score: The same on the yes/no questions, where 50 is chance.
    """

    tables: dict[Path, Table]
    dropped_count: int
    text_only_score: float
    text_only_yes_no_score: float


def write_box_question_tables(
    config: Config,
    annotation_paths: Sequence[Path],
    image_directory: Path | None,
    test_fraction: float,
    output_directory: Path,
) -> BoxQuestionSummary:
    """Generate balanced questions from box annotations, and write `train.csv` and `test.csv` on disjoint images.

    Args:
        config: Provides `seed` and `detection.class_names`.
        annotation_paths: The annotations, optionally followed by separate ones for the test split.
        image_directory: The directory of the annotated images. None searches beside the annotations.
        test_fraction: The fraction of images for the test table, if the annotations define no split.
    """
    dataset, *test_datasets = (
        read_box_dataset(path, image_directory, config.detection.class_names) for path in annotation_paths
    )
    if test_datasets:
        dataset = dataset.with_test_set(*test_datasets)
    train_split, test_split = split_for_questions(dataset, test_fraction)
    count_thresholds = compute_count_thresholds(train_split)
    train_questions, train_dropped_count = select_questions(train_split, count_thresholds, config.seed)
    test_questions, test_dropped_count = select_questions(test_split, count_thresholds, config.seed)
    train_rows = format_questions(train_questions, train_split, output_directory, vary_templates=True)
    test_rows = format_questions(test_questions, test_split, output_directory)
    if not train_rows:
        raise InputError(
            f"{annotation_paths[0]}: no question has different answers on different images. Annotate more images"
        )
    test_path = output_directory / "test.csv"
    tables = {
        output_directory / "train.csv": Table(BoxQuestion._fields, train_rows),
        test_path: Table(BoxQuestion._fields, test_rows),
    }
    _write_tables(tables)
    # A detector that is later trained on these annotations excludes the registered images.
    register_images(TEST_TABLE, test_path, test_split.images)

    # The baseline looks up question texts, so it needs the training questions in the test table's templates.
    canonical_train_rows = format_questions(train_questions, train_split, output_directory)
    yes_no_rows = [row for row in test_rows if row.answer in ("Yes", "No")]
    return BoxQuestionSummary(
        tables=tables,
        dropped_count=train_dropped_count + test_dropped_count,
        text_only_score=compute_text_only_score(canonical_train_rows, test_rows),
        text_only_yes_no_score=compute_text_only_score(canonical_train_rows, yes_no_rows),
    )


def write_paraphrased_table(table_path: Path, output_directory: Path) -> dict[Path, Table]:
    """Write paraphrases of the templated questions in `table_path` to `reworded.csv`. Return the table by its path."""
    tables = {output_directory / "reworded.csv": build_paraphrased_table(table_path, output_directory)}
    _write_tables(tables)
    return tables


def _write_tables(tables: Mapping[Path, Table]) -> None:
    """Write each table as CSV. If any of the paths must not be overwritten, write none."""
    contents = {path: table.to_csv() for path, table in tables.items()}
    for path, content in contents.items():
        check_output_writable(path, content)
    for path, content in contents.items():
        write_output(path, content)
