"""Readers for JSON, JSON Lines and text files, plain or gzipped. JSON lists are streamed to bound memory use."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import ijson

from detinfuse.data.tables.row import Row
from detinfuse.utils import InputError

MAX_ROW_BYTES = 64 << 20
MAX_OBJECT_BYTES = 256 << 20
# The bytes that may precede a streamed field of an object. COCO's categories follow 450 MB of annotations.
MAX_SKIPPED_BYTES = 16 << 30
MAX_NESTING_DEPTH = 1000


@contextmanager
def open_data_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file in binary mode, positioned after any UTF-8 byte order mark.

    Raises:
        InputError: If the file is UTF-16, or cannot be read or decompressed.
    """
    try:
        file: Any
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.peek(3).startswith(codecs.BOM_UTF8):
                file.read(3)
            if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise InputError(f"{path}: the file is UTF-16. Save it as UTF-8")
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def iter_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file with their line endings. Only a line feed ends a line."""
    with open_data_file(path) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise InputError(f"{path}, line {line_number}: over the limit of {MAX_ROW_BYTES >> 20} MB for a row")
            try:
                yield line.decode()
            except UnicodeDecodeError:
                raise InputError(f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8") from None


def iter_text_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a UTF-8 file without their line endings. A carriage return alone also ends a line."""
    return (line for chunk in iter_lines(path) for line in chunk.splitlines())


def _parse_json(content: str | bytes, path: Path, line_number: int = 0) -> Any:
    """Parse `content`, which is the line `line_number` of `path`, or the entire file if that is 0."""
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {line_number or error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(
            f"{path}, line {line_number or 1}: JSON nested deeper than the limit of {MAX_NESTING_DEPTH:,} levels"
        ) from None
    except ValueError as error:
        raise InputError(f"{path}, line {line_number or 1}: not valid UTF-8 JSON ({error})") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """Load a file that contains one JSON object of at most `MAX_OBJECT_BYTES`."""
    with open_data_file(path) as file:
        content = file.read(MAX_OBJECT_BYTES + 1)
    if len(content) > MAX_OBJECT_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_OBJECT_BYTES >> 20} MB for a single JSON object")
    document = _parse_json(content, path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected one JSON object, not a {type(document).__name__}")
    return document


def iter_keyed_rows(path: Path, document: dict[str, Any] | None = None) -> Iterator[tuple[str, Row]]:
    """Yield (ID, row) for a JSON object that maps IDs to records. `document` is that object, if already loaded."""
    if document is None:
        document = read_json_object(path)
    for key, record in document.items():
        yield key, Row(path, f"record {key}", record)


class _BoundedReader:
    """A file wrapper that limits the size and nesting depth of each record, since ijson has no such limits."""

    def __init__(self, file: IO[bytes], max_record_bytes: int) -> None:
        self.file = file
        self.max_record_bytes = max_record_bytes
        self.start_record()

    def start_record(self) -> None:
        self.record_bytes = 0
        self.bytes_since_quote = 0
        self.depth = 0

    def read(self, size: int) -> bytes:
        # ijson rescans an unfinished string for each chunk, so chunks grow with the string to keep the time linear.
        # It calls `read(0)` once, to test for binary mode.
        chunk = self.file.read(max(size, self.bytes_since_quote // 2) if size else 0)
        self.record_bytes += len(chunk)
        has_unescaped_quote = chunk.count(b'"') > chunk.count(b'\\"')
        self.bytes_since_quote = 0 if has_unescaped_quote else self.bytes_since_quote + len(chunk)
        self.depth += chunk.count(b"[") + chunk.count(b"{") - chunk.count(b"]") - chunk.count(b"}")
        is_too_long = self.record_bytes > self.max_record_bytes or self.bytes_since_quote > MAX_ROW_BYTES
        if is_too_long or self.depth > MAX_NESTING_DEPTH:
            raise ValueError(f"over the limit of {MAX_ROW_BYTES >> 20} MB or {MAX_NESTING_DEPTH:,} levels for a record")
        return chunk


def iter_list_rows(path: Path, field: str = "") -> Iterator[Row]:
    """Stream the rows of a JSON list: the top-level value, or the top-level object's `field` if that is given."""
    record_number = 0
    with open_data_file(path) as file:
        reader = _BoundedReader(file, MAX_SKIPPED_BYTES if field else MAX_ROW_BYTES)
        try:
            records = ijson.items(reader, f"{field}.item".lstrip("."), use_float=True, buf_size=4096)
            for record_number, record in enumerate(records, 1):
                reader.start_record()
                yield Row(path, f"{field} record {record_number}".lstrip(), record, record_number)
        except (ijson.JSONError, ValueError) as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise InputError(f"{path}, record {record_number + 1}: not valid JSON ({cause.splitlines()[0]})") from None


def detect_json_layout(path: Path) -> Literal["list", "lines", "object"]:
    """Detect whether the file is a JSON list, JSON Lines or one object.

    The suffix alone is insufficient: POPE's .json files are JSON Lines.
    """
    with open_data_file(path) as file:
        prefix = file.read(1 << 20).lstrip()
    if prefix.startswith(b"["):
        return "list"
    first_line, _, remainder = prefix.partition(b"\n")
    has_several_objects = first_line.rstrip().endswith(b"}") and remainder.strip()
    has_lines_suffix = any(suffix.lower() in (".jsonl", ".ndjson") for suffix in path.suffixes)
    return "lines" if has_several_objects or has_lines_suffix else "object"


def iter_json_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a JSON file in any layout that `detect_json_layout` recognizes."""
    layout = detect_json_layout(path)
    if layout == "list":
        yield from iter_list_rows(path)
    elif layout == "lines":
        nonblank_lines = ((line_number, line) for line_number, line in enumerate(iter_lines(path), 1) if line.strip())
        for record_number, (line_number, line) in enumerate(nonblank_lines, 1):
            yield Row(path, f"line {line_number}", _parse_json(line, path, line_number), record_number)
    else:
        # The object is either one record, or has one list of records under a key such as "data".
        document = read_json_object(path)
        record_lists = [
            value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        records = record_lists[0] if len(record_lists) == 1 else [document]
        for record_number, record in enumerate(records, 1):
            yield Row(path, f"record {record_number}", record, record_number)
