"""Reads the rows of a CSV, TSV, Excel, JSON, JSON Lines or Parquet file."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detinfuse.data.tables.excel import read_sheets
from detinfuse.data.tables.json_files import MAX_ROW_BYTES, iter_json_rows, iter_lines
from detinfuse.data.tables.row import Row, normalize_column_name
from detinfuse.utils import InputError

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
DELIMITED_FORMATS = (".csv", ".tsv", ".txt", ".tab")
EXCEL_FORMATS = (".xlsx", ".xlsm")
# The header may follow title rows, but must be among this many first rows.
MAX_HEADER_ROW = 30
DELIMITERS = ",\t;|"


def is_table(path: Path) -> bool:
    return get_table_format(path) in (*JSON_FORMATS, *DELIMITED_FORMATS, *EXCEL_FORMATS, ".parquet")


def get_table_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, required_columns: Sequence[str]) -> Iterator[Row]:
    """Return an iterator over the non-empty rows of a table.

    Args:
        required_columns: The header of a delimited or Excel file is the first row that has all of these columns.
            An item `a|b` accepts either name.
    """
    if not path.is_file():
        raise InputError(f"{path}: {'expected a file, not a directory' if path.is_dir() else 'no such file'}")
    table_format = get_table_format(path)
    if table_format in JSON_FORMATS:
        return iter_json_rows(path)
    if table_format in DELIMITED_FORMATS:
        return _read_delimited_rows(path, required_columns)
    if table_format in EXCEL_FORMATS:
        return _read_excel_rows(path, required_columns)
    if table_format == ".parquet":
        return _iter_parquet_rows(path)
    raise InputError(
        f"{path}: not a format that detinfuse reads. A table must be .csv, .tsv, .xlsx, .json, .jsonl or .parquet"
    )


def _is_header(cells: Sequence[Any], required_columns: Sequence[str]) -> bool:
    names = {normalize_column_name(cell) for cell in cells}
    return all(names.intersection(alternatives.split("|")) for alternatives in required_columns)


def _make_missing_header_error(path: Path, required_columns: Sequence[str]) -> InputError:
    names = ", ".join(alternatives.partition("|")[0] for alternatives in required_columns)
    return InputError(f"{path}: no header found. None of the first {MAX_HEADER_ROW} rows names the columns {names}")


def _iter_body_rows(path: Path, header: Sequence[Any], body: Iterable[tuple[int, Sequence[Any]]]) -> Iterator[Row]:
    """Combine `header` with each (1-based row number, cells) of `body`."""
    names = ["" if cell is None else normalize_column_name(cell) for cell in header]
    duplicate_names = [name for name in names if name and names.count(name) > 1]
    if duplicate_names:
        raise InputError(f"{path}: the header has the column '{min(duplicate_names)}' more than once")
    column_count = max(index for index, name in enumerate(names) if name) + 1
    record_number = 0
    for row_number, cells in body:
        nonblank_indices = [index for index, cell in enumerate(cells) if cell is not None and str(cell).strip()]
        # Concatenated files repeat their header.
        if not nonblank_indices or list(cells) == list(header):
            continue
        record_number += 1
        record = dict(itertools.zip_longest(names[:column_count], cells[:column_count]))
        row = Row(path, f"row {row_number}", record, record_number)
        cell_count = nonblank_indices[-1] + 1
        if cell_count > column_count:
            raise row.make_error(
                f"{cell_count} cells under {column_count} columns. Quote any text that contains the delimiter"
            )
        yield row


def _read_delimited_rows(path: Path, required_columns: Sequence[str]) -> Iterator[Row]:
    # `StringIO` also splits lines that end in a carriage return alone.
    lines = (line for chunk in iter_lines(path) for line in io.StringIO(chunk, newline=""))
    for line_number, line in enumerate(itertools.islice(lines, MAX_HEADER_ROW), 1):
        for delimiter in DELIMITERS:
            with suppress(csv.Error):
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if _is_header(header, required_columns):
                    return _iter_body_rows(path, header, _iter_csv_records(path, lines, delimiter, line_number))
    raise _make_missing_header_error(path, required_columns)


def _iter_csv_records(
    path: Path, lines: Iterator[str], delimiter: str, header_line_number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number at which the record starts, cells) for the `lines` that follow the header."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_line_number + 1
    # The limit is process-wide, so it is restored afterwards.
    previous_limit = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        for cells in reader:
            yield line_number, cells
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {line_number}: a quote is not closed, or not doubled ({error})") from None
    finally:
        csv.field_size_limit(previous_limit)


def _read_excel_rows(path: Path, required_columns: Sequence[str]) -> Iterator[Row]:
    sheets = read_sheets(path)
    header_indices = {}
    for title, rows in sheets.items():
        for index, cells in enumerate(rows[:MAX_HEADER_ROW]):
            if _is_header(cells, required_columns):
                header_indices[title] = index
                break
    if len(header_indices) > 1:
        raise InputError(
            f"{path}: the sheets {', '.join(header_indices)} each contain a table. Save one of them as a separate file"
        )
    if not header_indices:
        raise _make_missing_header_error(path, required_columns)
    [(title, header_index)] = header_indices.items()
    header, *body = sheets[title][header_index:]
    return _iter_body_rows(path, header, enumerate(body, header_index + 2))


def _iter_parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        records = (record for batch in batches for record in batch.to_pylist())
        for record_number, record in enumerate(records, 1):
            yield Row(path, f"row {record_number}", record, record_number)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from None
