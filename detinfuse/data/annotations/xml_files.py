"""Parses the XML files of Pascal VOC and CVAT."""

from pathlib import Path
from xml.etree import ElementTree

from detinfuse.utils import InputError

# An unknown encoding raises `LookupError`, and a multi-byte one `ValueError`.
PARSE_ERRORS = (ElementTree.ParseError, ValueError, LookupError)


def read_root_tag(file: Path) -> str:
    """Return the tag of the root element without parsing the entire file, or "" if it does not start as XML."""
    try:
        with file.open("rb") as stream:
            _, root = next(ElementTree.iterparse(stream, ["start"]))
    except (*PARSE_ERRORS, OSError):
        return ""
    return root.tag


def parse_xml(file: Path, max_bytes: int) -> ElementTree.Element:
    """Return the root element of a file of at most `max_bytes`."""
    if file.stat().st_size > max_bytes:
        raise InputError(f"{file}: over the limit of {max_bytes >> 20} MB for an XML file of this format")
    try:
        return ElementTree.parse(file).getroot()
    except PARSE_ERRORS as error:
        raise InputError(f"{file}: not valid XML ({error})") from None
