"""Reads a workbook's cells as the text that Excel displays.

Excel stores 50% as 0.5, 10:30 as a fraction of a day and 007 as 7, so each cell's number format is applied here.
"""

import datetime
import re
import warnings
import zipfile
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from detinfuse.data.tables.row import FormattedNumber
from detinfuse.utils import InputError

MAX_WORKBOOK_BYTES = 1 << 30
# Excel displays these two built-in formats in the order of the user's locale, so they are replaced by ISO formats.
LOCALE_DATE_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
EXCEL_EPOCH = datetime.datetime(1899, 12, 30)
STRFTIME_DIRECTIVES = {"yy": "%y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}

# A number format consists of tokens: placeholders (the group `code`) and literal text.
_LITERAL = r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]'
_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|(?P<code>[0#?][0#?,]*(?:\.[0#?]*)?|\.[0#?]+)|(?P<other>.)")
_DATE_TOKEN = re.compile(rf"(?P<code>\[[hm]+\]|am/pm|y+|m+|d+|h+|s+)|{_LITERAL}|(?P<other>.)", re.IGNORECASE)


def _get_literal_text(token: re.Match[str]) -> str:
    return token["quoted"] or token["escaped"] or token["currency"] or token["other"] or ""


def _format_digits(magnitude: Decimal, code: str) -> str:
    """Round and pad a non-negative number according to a digit placeholder such as `#,##0.00`."""
    integer_code, _, fraction_code = code.partition(".")
    rounded = magnitude.quantize(Decimal(10) ** -len(fraction_code), ROUND_HALF_UP, Context(prec=400))
    integer_digits, _, fraction_digits = format(rounded, ",f" if "," in integer_code else "f").partition(".")
    integer_digits = integer_digits.zfill(integer_code.count("0"))
    fraction_digits = fraction_digits.rstrip("0").ljust(fraction_code.count("0"), "0")
    return f"{integer_digits}.{fraction_digits}" if fraction_digits else integer_digits


def _format_mixed_fraction(magnitude: Decimal, max_denominator: int) -> str:
    """Format a non-negative number as in "1 1/2"."""
    parts = divmod(Fraction(magnitude).limit_denominator(max_denominator), 1)
    return " ".join(str(part) for part in parts if part) or "0"


def _format_number(value: float, number_format: str) -> str:
    # The second section, if there is one, applies to negative numbers.
    sections = number_format.split(";")
    section = sections[1] if value < 0 and len(sections) > 1 else sections[0]
    sign = "-" if value < 0 else ""
    magnitude = Decimal(f"{abs(value):.15g}")
    if fraction := re.search(r"\?/(\?+|[1-9]\d*)", section):
        return sign + _format_mixed_fraction(magnitude, int(fraction[1].replace("?", "9")))
    if scientific := re.fullmatch(r"0(?:\.(0*))?E\+00", section):
        return f"{value:.{len(scientific[1] or '')}E}"
    tokens = list(_NUMBER_TOKEN.finditer(section))
    codes = [token["code"] for token in tokens if token["code"]]
    if not codes:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    magnitude *= 100 ** sum(token["other"] == "%" for token in tokens)
    digits = _format_digits(magnitude, "".join(codes))
    # The placeholders of a format such as 000-0000 are filled from the right. The first takes all remaining digits.
    text = ""
    for token in reversed(tokens):
        if token["code"]:
            width = len(codes.pop()) if len(codes) > 1 else len(digits)
            start = len(digits) - width
            text = digits[start:] + text
            digits = digits[:start]
        else:
            text = _get_literal_text(token) + text
    text = text.strip()
    if sign:
        # Accounting formats mark a negative number with parentheses or a color. A minus sign replaces those.
        text = text.strip("()-")
    return sign + text


def _convert_to_datetime(value: datetime.date | datetime.time | datetime.timedelta) -> datetime.datetime:
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(EXCEL_EPOCH, value)
    if isinstance(value, datetime.timedelta):
        return EXCEL_EPOCH + value
    return datetime.datetime.combine(value, datetime.time())


def _format_datetime(value: datetime.datetime, number_format: str) -> str:
    number_format = LOCALE_DATE_FORMATS.get(number_format, number_format).split(";")[0]
    if value.time() == datetime.time():
        # Libraries write a date as a datetime at midnight, so the time is dropped from the format.
        number_format = re.sub(r"(?i)(?<=[dy])[ T\\]+h.*", "", number_format)
    tokens = list(_DATE_TOKEN.finditer(number_format))
    codes = ["", *(token["code"].lower() for token in tokens if token["code"]), ""]
    elapsed_minutes = int((value - EXCEL_EPOCH).total_seconds() // 60)
    values_by_prefix = {
        "y": value.year,
        "m": value.month,
        "d": value.day,
        "h": (value.hour - 1) % 12 + 1 if "am/pm" in codes else value.hour,
        "s": value.second,
        "[h": elapsed_minutes // 60,
        "[m": elapsed_minutes,
    }
    fields = []
    for previous_code, code, next_code in zip(codes, codes[1:], codes[2:], strict=False):
        if code in STRFTIME_DIRECTIVES:
            fields.append(value.strftime(STRFTIME_DIRECTIVES[code]))
            continue
        # `m` is the minute after an hour or before a second, and otherwise the month.
        if code in ("m", "mm") and ("h" in previous_code or "s" in next_code):
            field_value = value.minute
        else:
            field_value = values_by_prefix.get(code[:2] if code.startswith("[") else code[0], value.year)
        fields.append(str(field_value).zfill(len(code.strip("[]"))))
    return "".join(fields.pop(0) if token["code"] else _get_literal_text(token) for token in tokens)


def _format_cell(cell: Any) -> Any:
    """Return the displayed text of a number or a date, None for an error such as #N/A, and otherwise the value."""
    value = None if cell.data_type == "e" else cell.value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _format_datetime(_convert_to_datetime(value), cell.number_format)
    if value is not None and type(value) in (int, float):
        return FormattedNumber(_format_number(value, cell.number_format), value)
    return value


def read_sheets(path: Path) -> dict[str, list[list[Any]]]:
    """Map each sheet's title to its rows of formatted cells."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(f"{path}: over the limit of {MAX_WORKBOOK_BYTES >> 30} GB for an unpacked workbook")
        # openpyxl warns about styles and extensions that it would drop on saving.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets: list[Any] = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                # Some programs write incorrect sheet dimensions, which would truncate the table.
                sheet.reset_dimensions()
            return {sheet.title: [list(map(_format_cell, row)) for row in sheet.iter_rows()] for sheet in sheets}
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError, OSError) as error:
        raise InputError(f"{path}: not an Excel workbook ({error})") from None
