"""A table of strings that renders to the terminal, Markdown or CSV. Cells are escaped for each format."""

import csv
import io
import re
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from detinfuse.utils.console import escape_control_characters

_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&])")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def print_table(self, on_stderr: bool = False) -> None:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
        for column_name in self.header:
            table.add_column(escape_control_characters(column_name), overflow="fold")
        for row in self.rows:
            table.add_row(*map(escape_control_characters, row))
        width = shutil.get_terminal_size(fallback=(200, 24)).columns
        Console(stderr=on_stderr, markup=False, emoji=False, highlight=False, width=width).print(table)

    def to_markdown(self) -> str:
        separator = "|" + "---|" * len(self.header) + "\n"
        return _format_markdown_row(self.header) + separator + "".join(map(_format_markdown_row, self.rows))

    def to_csv(self) -> str:
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        for row in (self.header, *self.rows):
            writer.writerow(map(_escape_formula, row))
        return buffer.getvalue()


def _format_markdown_row(cells: Sequence[str]) -> str:
    single_line_cells = (" ".join(cell.split()) for cell in cells)
    escaped_cells = (_MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", cell) for cell in single_line_cells)
    return f"| {' | '.join(escaped_cells)} |\n"


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula. A signed number is unchanged."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?", cell)
    if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number:
        return f"'{cell}"
    return cell


def format_number(value: float | None, digits: int = 2) -> str:
    """Return `value` with `digits` decimal places, or an empty string for None."""
    return "" if value is None else f"{value:.{digits}f}"
