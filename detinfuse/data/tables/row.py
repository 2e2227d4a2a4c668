"""One record of a table, with typed accessors that are independent of the file format."""

import ast
import datetime
import functools
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from detinfuse.utils import InputError

_SURROGATES = re.compile("[\ud800-\udfff]")
# 12,5 has a decimal comma. 1,250 does not match, since it could be a thousands separator or two numbers.
_DECIMAL_COMMA_NUMBER = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")


@functools.lru_cache(maxsize=1024)
def normalize_column_name(header: object) -> str:
    """Convert a header to snake case, so that `Question ID` and `question-id` both become `question_id`."""
    return re.sub(r"[\s_-]+", "_", str(header).strip().casefold())


class FormattedNumber(str):
    """The text that a spreadsheet displays for a number. `value` is the number before formatting rounded it."""

    value: float

    def __new__(cls, text: str, value: float = 0) -> "FormattedNumber":
        instance = super().__new__(cls, text)
        instance.value = value
        return instance


class Row:
    """A record's cells by normalized column name.

    An empty cell is equivalent to a missing column. The strings "None" and "NA" are ordinary text. Accessors raise
    `InputError` with the row's location.

    Attributes:
        position: The position in the file as error messages show it, such as "row 3" or "line 7".
        record_number: The 1-based index among the file's non-empty records, or 0 if it is unknown.
    """

    __slots__ = ("cells", "path", "position", "record_number")

    def __init__(self, path: Path | str, position: str, record: Any, record_number: int = 0) -> None:
        self.path = path
        self.position = position
        self.record_number = record_number
        if not isinstance(record, dict):
            raise self.make_error(f"expected an object with named fields, not {type(record).__name__}")
        self.cells = {normalize_column_name(name): cell for name, cell in record.items()}

    @property
    def location(self) -> str:
        return f"{self.path}, {self.position}"

    def make_error(self, message: str) -> InputError:
        """Return an error whose message starts with the row's location."""
        return InputError(f"{self.location}: {message}")

    def find_column(self, alternatives: str) -> str | None:
        """Return the first non-empty column of `a|b|c`, or else the first that exists, or else None."""
        columns = [name for name in alternatives.split("|") if name in self.cells]
        if not columns:
            return None
        return next(filter(self.has_value, columns), columns[0])

    def has_value(self, column: str) -> bool:
        """Return whether the cell exists and is not blank, null, NaN or an empty container."""
        cell = self.cells.get(column)
        if isinstance(cell, str):
            return bool(cell.strip())
        is_nan = cell != cell
        return not is_nan and cell not in (None, [], {})

    def get_text(self, column: str, default: str | None = None) -> str:
        """Return the cell as stripped text. An empty cell gives `default`, or is an error if that is None."""
        if self.has_value(column):
            return self._convert_to_text(column, self.cells[column])
        if default is None:
            raise self.make_error(f"'{column}' is {'empty' if column in self.cells else 'missing'}")
        return default

    def get_integer(self, column: str) -> int:
        cell = self.cells.get(column)
        text = str(cell.value) if isinstance(cell, FormattedNumber) else self.get_text(column)
        if not re.fullmatch(r"-?\d{1,18}(\.0*)?", text):
            raise self.make_error(f"'{column}' must be an integer, not {text[:40]!r}")
        return int(text.partition(".")[0])

    def get_choice(self, column: str, *allowed_values: str) -> str:
        """Return the cell's case-folded text, which must be one of `allowed_values`."""
        text = self.get_text(column).casefold()
        if text not in allowed_values:
            raise self.make_error(f"'{column}' must be one of {', '.join(allowed_values)}, not {text[:40]!r}")
        return text

    def get_text_list(self, column: str, field: str = "") -> list[str]:
        """Return the items of a list cell, or of a text cell such as `["a", "b"]` or `a|b`.

        Args:
            field: The key to read from items that are objects.
        """
        if not self.has_value(column):
            return []
        cell = self.cells[column]
        # The exact type check keeps a `FormattedNumber` such as 1,250 from being split.
        items = self._parse_list(column, cell.strip()) if type(cell) is str else cell
        if not isinstance(items, list):
            items = [items]
        return [self._convert_to_text(column, item.get(field) if isinstance(item, dict) else item) for item in items]

    def get_numbers(self, column: str, count: int) -> list[float]:
        """Return the cell's numbers. There must be exactly `count`, and all must be finite."""
        cell = self.cells.get(column)
        try:
            if isinstance(cell, FormattedNumber):
                values = [cell.value]
            elif count == 1 and isinstance(cell, str) and _DECIMAL_COMMA_NUMBER.fullmatch(cell.strip()):
                values = [float(cell.replace(",", "."))]
            else:
                values = [float(text) for text in self.get_text_list(column)]
        except (ValueError, InputError):
            values = []
        if len(values) != count or not all(map(math.isfinite, values)):
            noun = "numbers" if count > 1 else "number"
            raise self.make_error(f"'{column}' must contain {count} {noun}, not {cell!r:.60}")
        return values

    def get_nested_row(self, column: str) -> "Row":
        """Return an object cell as a row with the same location. An empty cell gives a row without cells."""
        return Row(self.path, self.position, self.cells.get(column) or {})

    def _convert_to_text(self, column: str, cell: Any) -> str:
        if isinstance(cell, str):
            if not cell.isascii() and _SURROGATES.search(cell):
                raise self.make_error(f"'{column}' contains an unpaired Unicode surrogate")
            return cell.replace("\r\n", "\n").strip()
        if cell is None or isinstance(cell, list | dict | bytes):
            raise self.make_error(f"'{column}' must be a string or a number, not {cell!r:.60}")
        if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
            return cell.date().isoformat()
        # Spreadsheets store every number as a float.
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    def _parse_list(self, column: str, text: str) -> Any:
        """Parse a JSON or Python list literal, or items that are separated by `|`, a newline or `;`."""
        if text.startswith("["):
            # Python would concatenate the items of numpy's ['a' 'b'] into one string.
            if not re.search(r"""['"]\s+['"]""", text):
                with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                    return _parse_literal(text)
        else:
            for separator in "|\n;":
                if separator in text:
                    return [item for item in text.split(separator) if item.strip()]
            # A comma may be either a separator or part of the text.
            if "," not in text:
                return [text]
        raise self.make_error(f"""'{column}' is not clearly a list: {text[:60]!r}. Write it as ["a", "b"] or as a|b""")


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return ast.literal_eval(text)
