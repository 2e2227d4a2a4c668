"""The output table of `ask --out`: CSV, Excel or JSON Lines, selected by the file's suffix."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError, escape_control_characters
from detinfuse.utils.outputs import check_overwrite_allowed, write_output
from detinfuse.utils.table import Table

COLUMNS = ("image", "question", "answer", "detections", "answered_by", "disagreement", "confidence", "evidence")
MAX_EXCEL_ROWS = 1_048_575
# Excel keeps 15 digits of a number.
MAX_EXACT_NUMBER = 10**15


def check_table_writable(path: Path, row_count: int) -> None:
    """Raise `InputError` unless `row_count` rows can be written to `path`, and create its parent directory.

    Call it before inference, which can take hours.
    """
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".xlsx", ".jsonl"):
        raise InputError(f"{path}: the name of the --out file must end in .csv, .xlsx or .jsonl")
    if suffix == ".xlsx" and row_count > MAX_EXCEL_ROWS:
        raise InputError(
            f"{path}: {row_count:,} answers exceed Excel's limit of {MAX_EXCEL_ROWS:,} rows. Pass a .csv file to --out"
        )
    for parent in path.absolute().parents:
        if RunDirectory(parent).is_export():
            raise InputError(f"{path} is inside the export {parent}, which is read-only. Pass another --out")
    check_overwrite_allowed(path)
    path.parent.mkdir(parents=True, exist_ok=True)


def write_answer_table(path: Path, records: Iterable[dict[str, Any]], field_names: Sequence[str] = ()) -> None:
    """Write `records` to `path`. JSON Lines keeps all of their entries, and CSV and Excel keep `COLUMNS`.

    Args:
        field_names: The fields of each record's `data` that get a column after `answer`.
    """
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        write_output(path, "".join(json.dumps(record) + "\n" for record in records))
        return
    field_index = COLUMNS.index("answer") + 1
    header: list[Any] = list(COLUMNS)
    header[field_index:field_index] = [f"answer.{name}" if name in COLUMNS else name for name in field_names]
    rows = [header]
    for record in records:
        row = [record[name] for name in COLUMNS]
        data = record["data"] if isinstance(record.get("data"), dict) else {}
        row[field_index:field_index] = [data.get(name) for name in field_names]
        rows.append(row)
    cell_rows = [list(map(_format_cell, row)) for row in rows]
    if suffix == ".csv":
        header, *text_rows = [
            [cell if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in cell_rows
        ]
        write_output(path, Table(header, text_rows).to_csv())
    else:
        write_output(path, _build_workbook(cell_rows))


def _format_cell(value: Any) -> str | float:
    """Return a number or a boolean unchanged, and any other value as text.

    Control characters are escaped and lone surrogates replaced, since a workbook can store neither.
    """
    if isinstance(value, int | float) and abs(value) < MAX_EXACT_NUMBER:
        return value
    text = value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
    return escape_control_characters(text or "").encode(errors="replace").decode()


def _build_workbook(rows: list[list[str | float]]) -> bytes:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("answers")
    for row in rows:
        cells = [WriteOnlyCell(sheet, value) for value in row]
        for cell in cells:
            # Without the string type, a text that starts with "=" would be stored as a formula.
            if isinstance(cell.value, str):
                cell.data_type = "s"
        sheet.append(cells)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()
