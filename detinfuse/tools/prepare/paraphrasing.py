"""Paraphrases of templated questions, for testing whether a model generalizes beyond the training templates."""

import json
import re
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from detinfuse.benchmarks import Question
from detinfuse.benchmarks.custom import Custom
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.data.inflection import pluralize_name, singularize_word, to_readable_name
from detinfuse.models.evidence.templates import QUESTION_TEMPLATES, fill_template, get_test_templates
from detinfuse.tools.prepare.box_questions import format_image_path
from detinfuse.utils import InputError
from detinfuse.utils.table import Table

# A template's slots: two class names, a count and a quoted word.
_SLOT_PATTERNS = {"X": "(?P<x>.+?)", "Y": "(?P<y>.+)", "N": r"(?P<n>one|\d{1,9})", "W": '"(?P<w>.+)"'}


def _compile_template(template: str) -> re.Pattern[str]:
    """Return a pattern that matches `template` with its slots filled and its verb and article inflected."""
    pattern = re.escape(template).replace(r"Are\ there", r"(?:Are|Is)\ there").replace(r"\ a\ ", r"\ an?\ ")
    return re.compile(re.sub(r"\b([XYNW])s?\b", lambda slot: _SLOT_PATTERNS[slot[1]], pattern))


# The canonical template of each kind of question. Longer ones come first, because a shorter pattern would match a
# longer template's words as part of a class name.
_CANONICAL_PATTERNS = {
    kind: _compile_template(templates[0])
    for kind, templates in sorted(QUESTION_TEMPLATES.items(), key=lambda item: -len(item[1][0]))
}


def paraphrase_question(question: str, template_index: int) -> str | None:
    """Rewrite a question with a template that training never uses. Return None if it matches no canonical template.

    Args:
        template_index: Selects one of the test templates, modulo their number.
    """
    for kind, pattern in _CANONICAL_PATTERNS.items():
        match = pattern.fullmatch(question)
        if not match:
            continue
        slots: dict[str, Any] = match.groupdict()
        for slot_name in ("x", "y"):
            is_plural = f"{slot_name.upper()}s" in QUESTION_TEMPLATES[kind][0] and slots.get("n") != "one"
            if is_plural:
                slots[slot_name] = _singularize_name(slots[slot_name])
        if "n" in slots:
            slots["n"] = 1 if slots["n"] == "one" else int(slots["n"])
        test_templates = get_test_templates(kind)
        return fill_template(test_templates[template_index % len(test_templates)], **slots)
    return None


def _singularize_name(plural_name: str) -> str:
    """Return the class name whose plural is `plural_name`, as in "pairs of skis", or `plural_name` if there is none."""
    head, separator, complement = plural_name.partition(" of ")
    for singular_head in (singularize_word(head), to_readable_name(head)):
        name = singular_head + separator + complement
        if pluralize_name(name) == plural_name:
            return name
    return plural_name


def _build_answer_cells(question: Question) -> dict[str, str]:
    """Return the cells `answer` or `answers`, and `choices`, that reproduce the references of `question`."""
    cells = {}
    references = question.reference
    choices = question.metadata
    if choices:
        cells["choices"] = json.dumps(choices, ensure_ascii=False)
        # A reference is a choice's letter, which is ambiguous if the text of some choice is a letter too.
        if any(len(choice) == 1 and choice.isalpha() for choice in choices):
            references = [f"{letter}. {choices[ascii_uppercase.index(letter)]}" for letter in references]
    if len(references) > 1:
        cells["answers"] = json.dumps(references, ensure_ascii=False)
    else:
        cells["answer"] = references[0]
    return cells


def build_paraphrased_table(table_path: Path, output_directory: Path) -> Table:
    """Build a table with a paraphrase of each answered, templated question in `table_path`. Other rows are dropped.

    Args:
        output_directory: The directory that the new table's image paths are relative to.
    """
    benchmark = Custom(table_path.absolute(), BenchmarkConfig())
    rows = []
    for index, question in enumerate(benchmark.questions):
        if question.reference is None:
            continue
        paraphrase = paraphrase_question(question.text, index)
        if paraphrase:
            image_path = format_image_path(benchmark.resolve_image_path(question), output_directory)
            answer_cells = _build_answer_cells(question)
            rows.append({"image": image_path, "question": paraphrase, **answer_cells, "category": question.category})
    if not rows:
        raise InputError(f"{table_path}: none of its questions has an answer and matches a `prepare --boxes` template")
    header = list(dict.fromkeys(column for row in rows for column in row))
    return Table(header, [[row.get(column, "") for column in header] for row in rows])
