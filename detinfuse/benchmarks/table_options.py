"""Reading the multiple-choice options and the correct option from a row of a user's table."""

import itertools
import re
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase

from detinfuse.data.tables import Row

OPTION_LIST_COLUMNS = ("choices", "options")
# The naming schemes of tables with one column per option: A, Option A, choice_a, option0, option1.
OPTION_COLUMN_SCHEMES = [list(ascii_lowercase)] + [
    [f"{prefix}{suffix}" for suffix in suffixes]
    for prefix in ("option_", "option", "choice_", "choice")
    for suffixes in (ascii_lowercase, range(26), range(1, 27))
]
_LETTER_AND_TEXT = re.compile(r"\(?([A-Za-z])[.):]\s*(.*)", re.DOTALL)


def _strip_option_letters(options: list[str]) -> list[str]:
    """Convert ["A. cat", "B. dog"] to ["cat", "dog"], since the prompt adds the letters. Other lists are unchanged."""
    matches = zip(map(_LETTER_AND_TEXT.fullmatch, options), ascii_lowercase, strict=False)
    texts = [match[2] for match, letter in matches if match and match[1].lower() == letter]
    return texts if len(texts) == len(options) and all(texts) else options


def _find_option_columns(row: Row) -> list[str]:
    """Return the row's consecutive columns in the first scheme of which it has at least two."""
    for scheme in OPTION_COLUMN_SCHEMES:
        if scheme[0] in row.cells and scheme[1] in row.cells:
            return list(itertools.takewhile(lambda column: column in row.cells, scheme))
    return []


def _read_option_columns(row: Row, columns: Sequence[str]) -> list[str]:
    texts = [row.get_text(column, "") for column in columns]
    # Tables from the Hugging Face Hub have "nan" for an empty cell.
    texts = ["" if text == "nan" else text for text in texts]
    options = list(itertools.takewhile(bool, texts))
    if any(texts[len(options) :]):
        raise row.make_error(f"the option '{columns[len(options)]}' is empty, though a later one is not")
    return options


def read_options(row: Row) -> list[str]:
    """Return the row's options without their letters, from a list, an object or one column per option.

    Returns:
        An empty list if the row is not multiple choice.
    """
    list_columns = [column for column in OPTION_LIST_COLUMNS if row.has_value(column)]
    option_columns = _find_option_columns(row)
    if len(list_columns) > 1 or (list_columns and any(map(row.has_value, option_columns))):
        raise row.make_error(f"there are options both in '{list_columns[0]}' and in other columns")
    if not list_columns:
        options = _read_option_columns(row, option_columns)
    elif isinstance(row.cells[list_columns[0]], dict):
        row = row.get_nested_row(list_columns[0])
        option_columns = _find_option_columns(row)
        if set(option_columns) != set(row.cells):
            raise row.make_error(f"the keys of the object in '{list_columns[0]}' must be A, B, C and so on")
        options = _read_option_columns(row, option_columns)
    else:
        options = row.get_text_list(list_columns[0])
    if options and not 2 <= len(options) <= len(ascii_uppercase):
        raise row.make_error(f"there must be from 2 to {len(ascii_uppercase)} options, not {len(options)}")
    return _strip_option_letters(options)


def extract_inline_options(question: str) -> list[str]:
    """Return the options that the text of `question` lists, one per line as "A. cat", or an empty list."""
    lines = [line.strip() for line in question.splitlines() if re.match(r"\s*\(?[A-Z][.):] ", line)]
    options = _strip_option_letters(lines)
    return options if len(lines) > 1 and options != lines else []


def resolve_reference_letter(row: Row, options: Sequence[str], answer: str) -> str:
    """Return the letter of the option that `answer` specifies by its text, its letter, or both as in "B. dog".

    Raises:
        InputError: If `answer` specifies no option, or is one option's letter and another option's text.
    """
    options_by_letter = dict(zip(ascii_uppercase, options, strict=False))
    text_matches = [letter for letter, option in options_by_letter.items() if option.casefold() == answer.casefold()]
    # A case-sensitive match takes precedence.
    letter_from_text = min(text_matches, key=lambda letter: options_by_letter[letter] != answer, default=None)
    match = _LETTER_AND_TEXT.fullmatch(answer)
    letter = match[1].upper() if match else answer.upper()
    text = match[2].casefold() if match else ""
    if letter not in options_by_letter or text not in ("", options_by_letter[letter].casefold()):
        if letter_from_text is None:
            letters = "".join(options_by_letter)
            raise row.make_error(
                f"the answer {answer!r} is neither one of the choices nor one of the letters {letters}"
            )
        return letter_from_text
    # If the option columns are named A, B and so on, a letter always refers to its column.
    if letter_from_text is None or letter in text_matches or _find_option_columns(row)[:1] == ["a"]:
        return letter
    raise row.make_error(
        f"the answer {answer!r} is ambiguous: it is the letter of one choice and the text of another. Write both, as "
        f"'{letter}. {options_by_letter[letter]}' or '{letter_from_text}. {options_by_letter[letter_from_text]}'"
    )
