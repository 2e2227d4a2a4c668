"""The multiple-choice prompt, and the official benchmarks' rules for extracting the selected option."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from detinfuse.data.instructions import OPTION_LETTER_INSTRUCTION

_SEPARATORS = str.maketrans(".()[],:;!*#{}", " " * 13)
_ANSWER_IS = re.compile(r"(?i:answer\s+is)\s+\**([A-Z])\b")


def build_choice_prompt(question: str, options: Sequence[str], instruction: str = OPTION_LETTER_INSTRUCTION) -> str:
    """Return `question`, one line per option ("A. text"), and `instruction`."""
    option_lines = (f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
    return "\n".join([question, *option_lines, instruction])


def extract_option_letter(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option that `text` selects, or None.

    These are VLMEvalKit's rules without its language model, in order: the only standalone letter if it is among the
    last four words, then "answer is X", then the only option whose text occurs in a short answer.
    """
    letters = list(ascii_uppercase[: len(options)])
    words = text.translate(_SEPARATORS).split()
    standalone_letters = [letter for letter in letters if letter in words]
    if len(standalone_letters) == 1 and words.index(standalone_letters[0]) >= len(words) - 4:
        return standalone_letters[0]
    match = _ANSWER_IS.search(text)
    if match and match[1] in letters:
        return match[1]
    if len(text) > 2 * sum(map(len, options)):
        return None
    quoted_letters = [letter for letter, option in zip(letters, options, strict=True) if option.lower() in text.lower()]
    return quoted_letters[0] if len(quoted_letters) == 1 else None
