"""Reading question tables in every supported format, and the errors for malformed ones."""

import csv
import gzip
import io
import json
import unicodedata
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.data.annotations.coco import read_category_names
from detinfuse.data.tables import json_files, read_rows
from detinfuse.utils import InputError
from detinfuse.utils.table import Table

ROWS = [
    {"image": "a.png", "question": "Which café, if any?", "answer": "None"},
    {"image": "b c.png", "question": 'Does it say "NA"?\nLook.', "answer": 3},
]
EXPECTED_QUESTIONS = [(1, "a.png", "Which café, if any?", ["None"]), (2, "b c.png", 'Does it say "NA"?\nLook.', ["3"])]


def read_questions(name, content=None):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    questions = BenchmarkSpec.from_string(f"custom={name}").create_benchmark().questions
    return [(question.id, question.image, question.text, question.reference) for question in questions]


def format_delimited(delimiter=",", line_ending="\n", header=("image", "question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\r\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue().replace("\r\n", line_ending)


FILE_CONTENTS = {
    "plain.csv": format_delimited(),
    "semicolons.CSV": format_delimited(";", "\r\n"),
    "tabs.tsv": format_delimited("\t"),
    "mac.csv": format_delimited(line_ending="\r"),
    "bom.csv": "\ufeff" + format_delimited(header=(" Image", "QUESTION ", "Answer")),
    "title.csv": "My questions,,\n\n" + format_delimited(line_ending="\n,,\n"),
    "decomposed.csv": unicodedata.normalize("NFD", format_delimited())
    .replace("if any", "if\xa0any")
    .replace(",3", ",3.0"),
    "packed.csv.gz": gzip.compress(format_delimited().encode()),
    "list.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "named.json": json.dumps({"data": ROWS}),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_text_files_give_the_expected_questions(name):
    assert read_questions(name, FILE_CONTENTS[name]) == EXPECTED_QUESTIONS


def test_excel_and_parquet_give_the_expected_questions():
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Questions")
    for row in (
        ["Store audit"],
        [],
        [None, "Image", "Question", "Answer"],
        *([None, *row.values()] for row in ROWS),
    ):
        sheet.append(row)
    workbook.save("t.xlsx")
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"answer": str(row["answer"])} for row in ROWS]), "t.parquet"
    )
    assert read_questions("t.xlsx") == read_questions("t.parquet") == EXPECTED_QUESTIONS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "image,question,answer\na.png,Is it red, or not?,yes\n", "t.csv, row 2: 4 cells under 3 columns"),
        ("t.csv", 'image,question\na.png,"Open\nb.png,Why?\n', "t.csv, row 2: a quote is not closed"),
        ("t.csv", "image,question\na.png,Why?\nb.png,\n", "t.csv, row 3: 'question' is empty"),
        ("t.csv", "photo,question\na.png,Why?\n", "names the columns image, question"),
        ("t.csv", "image,question,answer\na.png,Why?,so\nb.png,How?,\n", "row 3: 'answer' is empty"),
        ("t.csv", "image,question,question_id\na.png,Why?,1\nb.png,How?,1\n", "row 3: the id 1 is also that of row 2"),
        ("t.csv", 'image,question,answers\na.png,Why?,"red, blue"\n', "row 2: 'answers' is not clearly a list"),
        ("t.csv", "image,question,choices,answer\na.png,Why?,x|y,z\n", "neither one of the choices"),
        ("t.csv", "image,question\na.png,café\n".encode("cp1252"), "t.csv, line 2: not UTF-8"),
        ("t.csv", "image,question\n".encode("utf-16"), "UTF-16"),
        ("t.jsonl", '{"image": "a", "image_2": "b", "question": "Why?"}', "line 1: 'image_2' is not read"),
        ("t.jsonl", '{"image": "a", "question": "Why?"}\n{"image"', "t.jsonl, line 2: not valid JSON"),
        ("t.json", '[{"image": "a", "question": "Why?"}, 3]', "record 2: expected an object"),
        ("t.json", "[]", "no custom questions"),
        ("t.json", "[" * 1_000_000, "1,000 levels"),
        ("t.jsonl", '{"a":' * 1_000_000, "1,000 levels"),
        ("t.xlsx", "text", "not an Excel workbook"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_error_message_has_the_file_row_and_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        read_questions(name, content)


def test_python_list_with_an_apostrophe_is_several_references():
    Path("t.tsv").write_text("""image\tquestion\tanswer\na.png\tWhose?\t["Joe's", 'Joe']\n""")
    assert read_questions("t.tsv")[0][3] == ["Joe's", "Joe"]


@pytest.mark.parametrize(
    ("name", "prefix"), [("t.csv", "image,question\na,"), ("t.jsonl", '{"a": "'), ("t.json", '[{"a": "')]
)
def test_row_over_the_size_limit_is_rejected(name, prefix):
    with pytest.raises(InputError, match="limit of 64 MB"):
        read_questions(f"{name}.gz", gzip.compress(prefix.encode() + b"x" * (65 << 20), 1))


CELL_TEXT = (
    st.text(st.characters(codec="utf-8", exclude_characters="\r"), min_size=1, max_size=12).map(str.strip).filter(bool)
)


@given(st.lists(st.tuples(CELL_TEXT, CELL_TEXT), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_csv_round_trip(rows, delimiter):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("image", "question"), *rows])
    assert [
        (row.get_text("image"), row.get_text("question")) for row in read_rows(Path("t.csv"), ["image", "question"])
    ] == rows


@given(
    st.binary(max_size=60) | st.text('{}[]":,\n imagequestion1', max_size=60).map(str.encode),
    st.sampled_from(["csv", "json", "jsonl"]),
)
def test_arbitrary_content_is_read_or_raises_input_error(content, suffix):
    prefix = {
        "csv": b"image,question\n",
        "json": b'[{"image": "a", "question": ',
        "jsonl": b'{"image": "a", "question": ',
    }[suffix]
    try:
        assert all(text for _, _, text, _ in read_questions(f"t.{suffix}", prefix + content))
    except InputError as error:
        assert f"t.{suffix}" in str(error)


def test_table_output_escapes_formulas_markup_and_control_characters(capsys):
    table = Table(["name", "change"], [["=cmd|[bold]<b>\x1b[2J", "-1.50"]])
    table.print_table()
    assert "=cmd|[bold]<b>\ufffd[2J" in capsys.readouterr().out
    assert table.to_csv().splitlines()[1] == "'=cmd|[bold]<b>\x1b[2J,-1.50"
    assert r"=cmd\|\[bold\]\<b\>" in table.to_markdown()


def test_row_size_limit_does_not_apply_to_skipped_fields(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 20_000)
    Path("coco.json").write_text(
        json.dumps({"annotations": [{"bbox": [1, 2, 3, 4]}] * 10_000, "categories": [{"id": 1, "name": "cat"}]})
    )
    assert read_category_names(Path("coco.json")) == {"1": "cat"}
