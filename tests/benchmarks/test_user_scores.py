"""The `custom` benchmark's scorer: a correct answer scores 1, and an incorrect one scores 0."""

import datetime
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import draw_scene, write_lines

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.benchmarks.scoring import score_predictions
from detinfuse.utils import InputError

ANIMALS = ["dog", "cat", "hot dog", "vitamin C"]


def open_table(path):
    return BenchmarkSpec.from_string(f"custom={path}").create_benchmark()


def create_single_row_table(**cells):
    return open_table(write_lines(Path("t.jsonl"), [{"image": "a.png", "question": "What?", **cells}]))


def score_reply(reply, **cells):
    return score_predictions(create_single_row_table(**cells), [reply])[0].score


@pytest.mark.parametrize(
    "pair",
    """
    B+~B- <5~>5 3,5~35 1/2~1-2 C#~C C++~C 50%~50 $5~€5 007~7 3.5~35 1.5~15 10~100 5'~5" 10:30~1030 m²~m 2²~22 1½~11/2
    A+~+ A4~4 Vitamin_A~vitamin dog~hot_dog No~No_idea No~Nothing No~No,_I_mean_yes. Yes~Yes_or_no Yes~Yesterday
    No~<think>No. 3~13 ***~**** 是~不是 a/b~a-b 1+1~1=1
    """.split(),
)
def test_different_answer_scores_zero(pair):
    reference, reply = pair.replace("_", " ").split("~")
    assert score_reply(reply, answer=reference) == 0


@pytest.mark.parametrize(
    "pair",
    """
    3.5~3.50 11~eleven 是~是。 it's~it’s No~No,_there_is_no_handbag_in_the_image. Yes~Yes_it_is. 21~Twenty-one.
    105~one_hundred_and_five 1000~1,000 0.5~.5 3~３ -5~−5 B+~b+. t-shirt~T_shirt US~U.S. 50%~50_percent 1/2~½
    red~**Red** red~"red" red~The_answer_is_red. red~<think>blue?</think>_Red True~Yes 5_kg~5kg café~CAFÉ!
    """.split(),
)
def test_spelling_variant_scores_one(pair):
    reference, reply = pair.replace("_", " ").split("~")
    assert score_reply(reply, answer=reference) == 1


@pytest.mark.parametrize(
    ("question", "reference", "correct_reply", "incorrect_reply"),
    [
        ("How many dogs are there?", "3", "There are three dogs here.", "There are more than 3 dogs."),
        ("How many dogs are there?", "3", "3 dogs", "3 or 4"),
        ("How many dogs are there?", "3", "I count 3.", "-3"),
        ("How many dogs are in row 2?", "2", "There are 2 dogs in row 2.", "There are many dogs in row 2."),
        ("How many dogs are there?", "0", "There are no dogs in the image.", "No idea"),
        ("Is there a cat in the image?", "No", "There is no cat in the image.", "There is no dog in the image."),
        ("What color is the car?", "red", "The car is red.", "The car is not red."),
        ("What color is the car?", "red", "It is red", "The car is red and white."),
        ("Is the dog left or right of the cat?", "Left", "The dog is left of the cat.", "The cat is left of the dog."),
        ("Is it left or right?", "Left", "It is on the left.", "Is it left or right?"),
    ],
)
def test_answer_inside_a_sentence(question, reference, correct_reply, incorrect_reply):
    assert [score_reply(reply, question=question, answer=reference) for reply in (correct_reply, incorrect_reply)] == [
        1,
        0,
    ]


@given(st.text(min_size=1, max_size=20).filter(lambda text: text.strip() and "<" not in text and "\\" not in text))
def test_any_reference_matches_itself(text):
    [reference] = create_single_row_table(answer=text).questions[0].reference
    assert score_reply(reference, answer=text) == 1


@given(st.integers(0, 10**7), st.integers(0, 10**7))
def test_numbers_match_when_they_are_equal(first, second):
    assert score_reply(f"{second / 100:,.3f}", answer=str(first / 100)) == (first == second)
    assert score_reply(f"{first / 100:,.3f}", answer=str(first / 100)) == 1


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("A dog is there, so (D)", "D"),
        ("<think>It could be A here.</think>B", "B"),
        ("<think>It could be A", None),
        ("A cat", "B"),
        ("A hot dog is on the plate", "C"),
        ("It has vitamin C", "D"),
        ("b", "B"),
        ("**B**", "B"),
        ("A is right", "A"),
        ("A. No, wait. The answer is B.", "B"),
        ("The answer is a cat", "B"),
        ("It is not A", None),
        ("A is wrong, so B", "B"),
        ("The answer is A or B", None),
        ("A. dog B. cat", None),
        ("not a dog", None),
    ],
)
def test_selected_option_is_parsed_from_a_reply(reply, letter):
    accepted_letters = [answer for answer in "ABCD" if score_reply(reply, choices=ANIMALS, answer=answer)]
    assert accepted_letters == ([letter] if letter else [])


@pytest.mark.parametrize(
    "cells",
    [
        {"options": ["cat", "dog"], "answer": "B"},
        {"A": "cat", "B": "dog", "C": None, "D": "", "answer": "B"},
        {"Option A": "cat", "Option B": "dog", "answer": "dog"},
        {"choice1": "cat", "choice2": "dog", "answer": "(b)"},
        {"options": {"A": "cat", "B": "dog"}, "answer": "B. dog"},
        {"choices": "A. cat|B. dog", "answer": "B"},
        {"question": "What?\nA. cat\nB. dog", "answer": "B"},
    ],
)
def test_every_option_format_gives_the_same_prompt(cells):
    [question] = create_single_row_table(**cells).questions
    assert question.prompt.startswith("What?\nA. cat\nB. dog\nAnswer with the option's")
    assert question.reference == ["B"]


def test_ambiguous_answer_and_empty_option_are_rejected():
    with pytest.raises(InputError, match="line 1: the answer 'A' is ambiguous.*'A. C' or 'B. A'"):
        score_reply("A", choices="C|A|B", answer="A")
    assert score_reply("B", choices="C|A|B", answer="B. A") == score_reply("A", choices="A|B|C", answer="A") == 1
    with pytest.raises(InputError, match="the option 'b' is empty"):
        score_reply("A", A="cat", B="", C="dog", answer="A")


def test_rewording_keeps_choices_and_all_references(cli):
    question_cells = {"image": draw_scene(Path("a.png"), 1).name, "question": "How many cats are in the image?"}
    answer_variants = [
        {"choices": ["3", "2"], "answer": "B"},
        {"choices": "B|A", "answer": "B. A"},
        {"answers": ["2", "3"]},
    ]
    cli(
        "prepare",
        "--reword",
        write_lines(Path("t.jsonl"), [question_cells | answer_cells for answer_cells in answer_variants]),
        "--out",
        "out",
    )
    before, after = (
        [(question.reference, question.metadata) for question in open_table(path).questions]
        for path in ("t.jsonl", "out/reworded.csv")
    )
    assert before == after


@pytest.mark.parametrize(
    ("value", "number_format", "displayed_text"),
    [
        (0.5, "0%", "50%"),
        (0.125, "0.0%", "12.5%"),
        (datetime.time(10, 30), "h:mm", "10:30"),
        (datetime.time(22, 5), "h:mm AM/PM", "10:05 PM"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
        (7, "000", "007"),
        (5551234, "000\\-0000", "555-1234"),
        (2.5, "0", "3"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-3.5, "#,##0.00\\ [$€-407];[Red]\\-#,##0.00\\ [$€-407]", "-3.50 €"),
        (0.5, "# ?/?", "1/2"),
        (12, '0" kg"', "12 kg"),
        (0.1 + 0.2, "General", "0.3"),
        (datetime.date(2024, 3, 1), "d-mmm", "1-Mar"),
        (datetime.date(2024, 3, 1), "dd/mm/yyyy", "01/03/2024"),
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
    ],
)
def test_excel_cell_is_read_as_its_displayed_text(cli, value, number_format, displayed_text):
    workbook = openpyxl.Workbook()
    for row in (["image", "question", "answer"], ["a.png", "What?", value]):
        workbook.active.append(row)
    workbook.active["C2"].number_format = number_format
    workbook.save("t.xlsx")
    answers = write_lines(Path("answers.jsonl"), [{"question_id": 1, "text": displayed_text}])
    assert open_table("t.xlsx").questions[0].reference == [displayed_text]
    assert json.loads(cli("score", "custom=t.xlsx", "--predictions", answers, "--json"))["score"] == 100
