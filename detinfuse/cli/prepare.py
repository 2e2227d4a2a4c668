"""Prepare training and test data.

detinfuse prepare --boxes instances.json --out questions     generate question tables from box annotations
detinfuse prepare --reword test.csv --out questions          paraphrase a table's templated questions
detinfuse prepare pope mix665k --download                    download and verify the paper's datasets
detinfuse prepare pope=PATH mix665k --list_images DIR        list the images for an external detector
"""

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.config.schema import Config
from detinfuse.data.annotations.dataset import DEFAULT_TEST_FRACTION
from detinfuse.inference.config_loader import load_config
from detinfuse.tools.prepare.catalog import CATALOG
from detinfuse.tools.prepare.download import download_missing_parts
from detinfuse.tools.prepare.image_list import list_dataset_images, write_image_list
from detinfuse.tools.prepare.question_tables import write_box_question_tables, write_paraphrased_table
from detinfuse.tools.prepare.verification import verify_dataset
from detinfuse.utils import InputError, escape_control_characters
from detinfuse.utils.table import Table

logger = logging.getLogger(__name__)


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CATALOG)} (default: all)")
    parser.add_config_arguments("seed", "data_root", "detection.class_names")
    parser.add_argument("--download", action="store_true", help="download the missing files that have a public URL")
    parser.add_argument("--mirror", metavar="URL", help="download each file from URL/HOST/PATH instead")
    parser.add_argument(
        "--list_images",
        type=Path,
        metavar="DIR",
        help="write DIR/images.json; a NAME may also be NAME=PATH or a training data file",
    )
    parser.add_argument(
        "--boxes",
        type=Path,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="box annotations from which to generate train.csv and test.csv; a second PATH is the test split",
    )
    parser.add_argument(
        "--reword", type=Path, metavar="TABLE", help="write paraphrases of TABLE's templated questions to reworded.csv"
    )
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the image directory, if it is not beside the annotations"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the output directory for --boxes and --reword")
    parser.add_argument(
        "--test_share",
        type=float,
        default=DEFAULT_TEST_FRACTION,
        metavar="FRACTION",
        help="the fraction of images for test.csv, if the annotations have no splits (default: %(default)s)",
    )


def execute_command(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, None, arguments.overrides)
    data_root = Path(config.data_root).expanduser().absolute()
    if arguments.boxes:
        _prepare_box_questions(arguments, config)
    elif arguments.reword:
        if not arguments.out:
            raise InputError("--reword needs --out DIR")
        _print_table_sizes(write_paraphrased_table(arguments.reword, arguments.out))
    elif arguments.list_images:
        if not arguments.names:
            raise InputError("--list_images needs at least one NAME: a benchmark or a training data file")
        images = [image for name in arguments.names for image in list_dataset_images(name, data_root, arguments.images)]
        print(write_image_list(images, arguments.list_images))
    else:
        _prepare_datasets(arguments, data_root)


def _prepare_box_questions(arguments: argparse.Namespace, config: Config) -> None:
    if not arguments.out:
        raise InputError("--boxes needs --out DIR")
    if len(arguments.boxes) > 2:
        raise InputError(f"--boxes takes a training path and an optional test path, but got {len(arguments.boxes)}")
    if not 0 < arguments.test_share < 1:
        raise InputError(f"--test_share must be above 0 and below 1, but is {arguments.test_share}")
    summary = write_box_question_tables(config, arguments.boxes, arguments.images, arguments.test_share, arguments.out)
    _print_table_sizes(summary.tables)
    print(
        f"{summary.dropped_count:,} questions could not be balanced, and were dropped. A text-only baseline scores "
        f"{summary.text_only_score:.1f} on test.csv, and {summary.text_only_yes_no_score:.1f} on its yes/no questions."
    )


def _print_table_sizes(tables: Mapping[Path, Table]) -> None:
    for path, table in tables.items():
        image_count = len({row[table.header.index("image")] for row in table.rows})
        print(f"{path}: {len(table.rows):,} questions on {image_count:,} images")


def _prepare_datasets(arguments: argparse.Namespace, data_root: Path) -> None:
    names = arguments.names or list(CATALOG)
    unknown_names = [name for name in names if name not in CATALOG]
    if unknown_names:
        raise InputError(
            f"Unknown dataset {unknown_names[0]!r}. For box annotations, pass --boxes PATH. "
            f"The datasets are: {', '.join(CATALOG)}"
        )
    if arguments.download:
        download_missing_parts(names, data_root, arguments.mirror)
    incomplete_names = []
    for name in names:
        try:
            print(f"{name}: ready, with {verify_dataset(name, data_root)}")
        except InputError as error:
            print(escape_control_characters(f"{name}: {error}"))
            incomplete_names.append(name)
    if incomplete_names:
        raise InputError(f"Not ready under {data_root}: {', '.join(incomplete_names)}")
    logger.info(f"All requested datasets are ready under {data_root}.")
