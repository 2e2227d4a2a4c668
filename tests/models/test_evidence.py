"""The classes that a question mentions, the facts about them, and the generated questions that teach their use."""

import random
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.data.detections import Detections
from detinfuse.data.instructions import strip_instructions
from detinfuse.datamodules.question_sampler import QuestionSampler
from detinfuse.models.evidence.citations import remove_citation
from detinfuse.models.evidence.formatting import describe_objects, describe_quotes
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.evidence.vocabulary import get_vocabulary

CHESS = ["black-pawn", "black-rook", "black-queen", "white-pawn", "white-rook"]
OTHER_CLASSES = ["dog", "hot dog", "cat", "car", "bus", "person", "red blood cell", "white blood cell", "AS", "$5 note"]
TOP_LEFT, BOTTOM_LEFT, BOTTOM_RIGHT = [0.0, 0.0, 0.2, 0.2], [0.1, 0.7, 0.3, 0.9], [0.6, 0.6, 0.9, 0.9]
BOARD = Scene(
    Detections(
        ["black-pawn", "black-pawn", "black-rook", "white-pawn", "white-pawn", "white-rook"],
        [0.9, 0.8, 0.9, 0.9, 0.3, 0.07],
        [TOP_LEFT, BOTTOM_LEFT, BOTTOM_RIGHT, [0.7, 0.0, 0.9, 0.2], TOP_LEFT, TOP_LEFT],
    ),
    0.5,
)


def describe_board(question, previous_question=""):
    vocabulary = get_vocabulary(CHESS)
    previous = vocabulary.find_mentions(previous_question)
    mentions = vocabulary.find_mentions(strip_instructions(question), previous)
    return describe_objects(question, mentions, BOARD, vocabulary, previous) if mentions else ""


def find_labels(question, classes, previous_question=""):
    vocabulary = get_vocabulary(classes, {"Pets": ["dog", "cat"]})
    mentions = vocabulary.find_mentions(question, vocabulary.find_mentions(previous_question))
    return [sorted(mention.labels) for mention in mentions]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("How many hot dogs did the dog's owner buy?", [["hot dog"], ["dog"]]),
        ("Is it hot?", []),
        ("any VEHICLES?", [["bus", "car"]]),
        ("Are the women holding pets?", [["person"], ["cat", "dog"]]),
        ("More red cells than white ones?", [["red blood cell"]]),
        ("Count the blood cells.", [["red blood cell", "white blood cell"]]),
        ("As many ASs as $5 notes?", [["AS"], ["$5 note"]]),
        ("As many cats as people?", [["cat"], ["person"]]),
        ("Why is the sky blue?", []),
    ],
)
def test_classes_synonyms_and_groups_are_found(question, expected):
    assert find_labels(question, OTHER_CLASSES) == expected


@pytest.mark.parametrize(
    ("question", "previous_question", "expected"),
    [
        ("How many black pieces?", "", [["black-pawn", "black-queen", "black-rook"]]),
        ("How many pawns?", "", [["black-pawn", "white-pawn"]]),
        ("How many in total?", "", [sorted(CHESS)]),
        ("and the white ones?", "How many black pawns are there?", [["white-pawn"]]),
        ("How many of them are on the left?", "Any black rooks?", [["black-rook"]]),
        ("Thanks, and the count?", "Any black rooks?", [["black-rook"]]),
        ("And candles?", "How many black rooks?", []),
        ("How many squares are there?", "How many black rooks?", []),
        ("Is there a clock?", "How many black rooks?", []),
    ],
)
def test_shared_words_and_earlier_turns_select_classes(question, previous_question, expected):
    assert find_labels(question, CHESS, previous_question) == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (
            "How many black pawns are on the board?",
            "Found: 2 black pawns. Present: Yes, absent: No. Side: Left. Any left: 2, right: No, top: 1, bottom: 1.",
        ),
        (
            "Are there ≥3 black pawns?",
            "Found: 2 black pawns. Present: Yes, absent: No. Side: Left. Any left: 2, right: No, top: 1, bottom: 1. "
            "Compared with 3, more: No, fewer: Yes, exactly: No, at least: No, at most: Yes.",
        ),
        (
            "Is there just one black rook?",
            "Found: 1 black rook. Present: Yes, absent: No. Side: Right. Height: Bottom. "
            "Any left: No, right: Yes, top: No, bottom: Yes. Nearest: black pawn. "
            "Compared with 1, more: No, fewer: No, exactly: Yes, at least: Yes, at most: Yes.",
        ),
        (
            "I don't see a white rook. Is there one?",
            "Found: no white rooks. Present: No, absent: Yes. Side: None was found. Height: None was found.",
        ),
        (
            "Which half has the white rook, the left one or the right one?",
            "Found: no white rooks. Present: No, absent: Yes. Side: None was found. Height: None was found.",
        ),
        (
            "Any white pawns?",
            "Found: 1 white pawn (maybe 1 more). Present: Yes, absent: No. Side: Right. Height: Top. "
            "Any left: No, right: Yes, top: Yes, bottom: No. Nearest: black rook.",
        ),
        (
            "How many black pieces?",
            "Found: 3 black objects (2 black pawns, 1 black rook). Present: Yes, absent: No. "
            "Any left: 2, right: 1, top: 1, bottom: 2.",
        ),
        (
            "Is a black pawn under the black rook?",
            "Found: 2 black pawns, 1 black rook, 3 in total. "
            "Count (black pawn): 2. Present (black pawn): Yes. Side (black pawn): Left. "
            "Count (black rook): 1. Present (black rook): Yes. Side (black rook): Right. "
            "The black pawn against the black rook, more: Yes, "
            "fewer: No, equal: No, left: Yes, right: No, above: Yes, below: No, larger: No, smaller: Yes, "
            "most: black pawn, fewest: black rook.",
        ),
    ],
)
def test_the_evidence_states_the_facts_on_the_mentioned_classes(question, expected):
    assert describe_board(question) == expected


@pytest.mark.parametrize(
    ("question", "expected_end"),
    [
        (
            "More white rooks than black queens beside the black rook?",
            "The white rook against the black queen, more: No, fewer: No, equal: Yes.",
        ),
        (
            "Forget the black rook. More white rooks than black queens?",
            "The white rook against the black queen, more: No, fewer: No, equal: Yes.",
        ),
        (
            "Beside the black rook are there 2 black pawns? I have 5 minutes.",
            "The black pawn count compared with 2, more: No, fewer: No, exactly: Yes, at least: Yes, at most: Yes.",
        ),
        (
            "Is the number of black pawns beside the black rook over 1?",
            "The black pawn count compared with 1, more: Yes, fewer: No, exactly: No, at least: Yes, at most: No.",
        ),
        ("Item 4: more black pawns than black rooks?", "most: black pawn, fewest: black rook."),
    ],
)
def test_an_incidental_class_or_number_is_not_compared(question, expected_end):
    evidence = describe_board(question)
    assert evidence.endswith(expected_end) and evidence.count("more: ") == 1


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ('Is the word "approved" there?', 'Not read: "approved". Ends with it: "UNAPPROVED".'),
        ("Does it say 'fire exit'?", 'Read: "Fire EXIT".'),
        ("Does it say “unaproved”?", 'Not read: "unaproved". One letter off: "UNAPPROVED".'),
        ("What's the dog's name?", ""),
    ],
)
def test_the_evidence_quotes_what_was_really_read(question, expected):
    scene = Scene(Detections(["UNAPPROVED", "Fire", "EXIT"], [0.9] * 3, [TOP_LEFT] * 3), 0.0)
    assert describe_quotes(question, scene) == expected


@given(st.text() | st.lists(st.sampled_from([*CHESS, "black", "two", "1,000", '"', "'", "total", "."])).map(" ".join))
def test_any_question_gets_one_line_of_evidence(question):
    line = describe_board(question) + describe_quotes(question, BOARD)
    assert "\n" not in line and len(line) < 3000


def test_generated_answers_follow_from_the_evidence_and_are_balanced():
    vocabulary = get_vocabulary(CHESS)
    sampler = QuestionSampler({"objects": BOARD}, vocabulary, random.Random(0))
    conversations = [turns for _ in range(150) for turns in sampler.sample_conversations(4)]
    answers = Counter(remove_citation(turns[1]) for turns in conversations)
    assert answers["Yes"] == pytest.approx(answers["No"], rel=0.25) and answers["None was found"]
    assert len({turns[0] for turns in conversations}) > 580 and any(len(turns) == 4 for turns in conversations)
    assert sum(turns[1].startswith("Count (") for turns in conversations) > 10
    for question, answer, *_ in conversations:
        evidence = describe_board(question)
        value = remove_citation(answer)
        assert not value.isdigit() or value in ("0", "1") or value in re.findall(r"\d+", evidence)
        assert not answer.isdigit() or answer == "0" or answer in re.findall(r"\d+", evidence)
        assert answer not in ("Yes", "No")
        if (
            re.match("more|fewer|equal|exactly|at |Present|absent|Count|Side|Height", answer)
            and "Neither" not in answer
        ):
            assert answer in evidence


def test_a_follow_up_on_another_class_gets_the_sum_of_both():
    evidence = describe_board("And with the black rooks?", "How many black pawns?")
    assert evidence.startswith("Found: 1 black rook. Together with the black pawns: 3. ")
    assert "Together" not in describe_board("Where are they?", "How many black pawns?")
