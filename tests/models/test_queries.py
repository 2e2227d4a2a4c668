"""Recognizing the known templates, and answering them from boxes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.data.detections import Detections
from detinfuse.data.inflection import to_countable_name, to_readable_name
from detinfuse.models.evidence.detector_answers import answer_from_detections
from detinfuse.models.evidence.question_parser import parse_question
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.evidence.templates import (
    QUESTION_TEMPLATES,
    fill_template,
    get_test_templates,
    get_train_templates,
)
from detinfuse.models.evidence.vocabulary import get_vocabulary
from detinfuse.tools.prepare.paraphrasing import paraphrase_question

CLASSES = ["dog", "person", "traffic light", "cell phone", "bench", "cup", "cow", "apple", "chair", "orange"]
VOCABULARY = get_vocabulary(CLASSES)
STREET = Detections(
    ["person", "person", "person", "dog", "traffic light", "bench"],
    [0.99, 0.95, 0.3, 0.97, 0.96, 0.6],
    [
        [0.0, 0.3, 0.2, 0.9],
        [0.2, 0.3, 0.4, 0.9],
        [0.8, 0.3, 0.9, 0.9],
        [0.6, 0.8, 0.7, 0.9],
        [0.8, 0.0, 0.9, 0.2],
        [0.1, 0.6, 0.4, 0.9],
    ],
)
SIGNS = Detections(["Fresh BAKERY", "UNAPPROVED"], [0.9, 0.8], [[0, 0, 0.5, 0.1], [0, 0.5, 0.2, 0.6]])
LEFT, MIDDLE, RIGHT = [0.0, 0.4, 0.2, 0.6], [0.4, 0.4, 0.6, 0.6], [0.8, 0.4, 1.0, 0.6]


def get_certain_answer(question, *boxes, vocabulary=VOCABULARY):
    """Return the answer at a threshold of 0.5, or None if a model must answer. A box is (label, score, edges)."""
    query = parse_question(question, vocabulary)
    result = query and query.compute_result(Scene(Detections(*zip(*boxes, strict=True)), 0.5))
    return result.text if result and result.is_certain else None


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is there a dog in the image?", "Yes"),
        ("is there a bench", "No"),
        ("Is there a fire hydrant in the image?", "No"),
        ("Is there a stop sign?", "No"),
        ("Any sign of an owl?", "No"),
        ("Is there a flash light in the image?", "No"),
        ("Are there no cups?", "Yes"),
        ("I don't see a dog. Is there one?", "Yes"),
        ("HOW MANY HUMANS", "2"),
        ("How many people and dogs are there?", "3"),
        ("How many people are on the right?", "0"),
        ("Are there only two people in this picture? Please answer yes or no.", "Yes"),
        ("Is there a total of three people in the image? Please answer yes or no.", "No"),
        ("Is there more than one dog?", "No"),
        ("Are there two or more people?", "Yes"),
        ("Are there ≥2 people?", "Yes"),
        ("Are there fewer dogs than people?", "Yes"),
        ("Are there more dogs or people?", "person"),
        ("Is there a dog on the left side of the image?", "No"),
        # The question takes the bench for granted, so its doubtful box is the best guess.
        ("Is the bench on the left or the right side of the image?", "Left"),
        ("The dog is at the left side of the bench. True?", "No"),
        ("Compared with the dog, is the bench more to the left?", "Yes"),
        ("Is the dog below the traffic light?", "Yes"),
        ("Which is larger, the dog or the bench?", "bench"),
        ("Is the cup on the left or the right side of the image?", "None was found"),
        ("List everything.", "2 people, 1 dog, 1 traffic light"),
        ('Does the word "bakery" appear in the image?', "Yes"),
        ("Is the word “fresh bakery” written anywhere?", "Yes"),
        ('Does the word "bake" appear in the image?', "No"),
        ('Does the word "bakerys" appear in the image?', "Yes"),
        ('Does the word "bakery2" appear in the image?', "No"),
        ('Does the word "approved" appear in the image?', "No"),
        ('Which word in the image starts with "ba"?', "BAKERY"),
        ("What colour is the dog?", None),
        ("Tell me about the dogs.", None),
    ],
)
def test_the_detector_only_baseline_answers(question, expected):
    assert answer_from_detections(question, {"objects": (STREET, 0.9), "texts": (SIGNS, 0.0)}) == expected


@pytest.mark.parametrize(
    "question",
    [
        "How many people are sitting?",
        "How many people are on the bench?",
        "How many men are there?",
        "How many animals are there?",
        "How many legs does the dog have?",
        "How many apples are left in the picture?",
        "I don't see a dog. Is there one?",
        "Are there ≥2 dogs?",
        "Tell me about the dogs.",
        "Is there a free chair?",
        "Is there a brown dog?",
        "Is there any orange in the picture?",
        "Is there a cell phone case?",
        "Is the dog looking left?",
        "Is the dog under the cow?",
        "Is the person holding a cup?",
        "Is the dog not left of the person?",
        "Are there many people?",
        "Are there 2.5 cups?",
        "How many giraffes are there?",
        "How many dogs are there, and what are they doing?",
    ],
)
def test_a_question_outside_the_templates_is_left_to_the_model(question):
    assert parse_question(question, VOCABULARY) is None


def test_every_training_template_has_one_reading_and_no_test_template_has_a_wrong_one():
    def get_reading(template):
        query = parse_question(fill_template(template, "dog", "traffic light", 3, "ab"), VOCABULARY)
        names = query and [mention.name for mention in query.mentions]
        return query and (query.kind if names in ([], ["object"], ["dog"], ["dog", "traffic light"]) else "swapped")

    assert [
        text for kind in QUESTION_TEMPLATES for text in get_train_templates(kind) if get_reading(text) != kind
    ] == []
    assert [
        text
        for kind in QUESTION_TEMPLATES
        for text in get_test_templates(kind)
        if get_reading(text) not in (kind, None)
    ] == []


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize(
    "labels", [["1", "2"], ["AS", "A"], ["grade A-", "grade A+"], ["$5 note", "$50 note"], ["glass", "glasses"]]
)
def test_templates_are_read_with_any_class_names(labels, number):
    vocabulary = get_vocabulary(labels)
    first, second = (to_countable_name(to_readable_name(label)) for label in labels)
    for kind in QUESTION_TEMPLATES.keys() - {"list", "text_existence", "text_reading", "text_ending"}:
        template = get_train_templates(kind)[0]
        for is_lenient in (False, True):
            query = parse_question(fill_template(template, first, second, number), vocabulary, is_lenient)
            expected_labels = [{label} for label in labels[: 1 + ("Y" in template)]]
            assert (query.kind, [mention.labels for mention in query.mentions]) == (kind, expected_labels)
            assert query.number == (number if " N " in template else 0)


@pytest.mark.parametrize("name", ["dog", "person", "pair of scissors", "RBC", "wine glass", "bus"])
@pytest.mark.parametrize("number", [1, 12])
def test_every_template_is_reworded_with_its_own_names(name, number):
    for kind in QUESTION_TEMPLATES:
        template, unseen = (
            fill_template(get(kind)[0], name, "owl", number, "it's")
            for get in (get_train_templates, get_test_templates)
        )
        assert paraphrase_question(template, 0) == unseen


def test_an_object_below_the_threshold_is_reported_as_not_found():
    boxes = ("person", 0.07, LEFT), ("dog", 0.9, MIDDLE)
    assert get_certain_answer("Is there a person to the left of the dog?", *boxes) == "No"
    assert get_certain_answer("Is the person to the left of the dog?", *boxes) == "No, none was found"
    assert get_certain_answer("Which side is the person on?", *boxes) == "None was found"
    assert get_certain_answer("Which side is the person on?", ("person", 0.4, LEFT)) is None


def test_a_relation_considers_every_instance():
    boxes = ("person", 0.99, RIGHT), ("person", 0.6, LEFT), ("dog", 0.9, MIDDLE)
    assert get_certain_answer("Is there a person to the left of the dog?", *boxes) == "Yes"
    assert get_certain_answer("Is there a person to the right of the dog?", *boxes) == "Yes"
    assert get_certain_answer("Is there a person above the dog?", *boxes) == "No"
    for ambiguous in ("Is the person to the left of the dog?", "Is there a dog to the left of the person?"):
        assert get_certain_answer(ambiguous, *boxes) is None


def test_objects_side_by_side_are_neither_above_nor_below_each_other():
    cow = ("cow", 0.9, [0.4, 0.1, 0.9, 0.9])
    assert get_certain_answer("Is the dog below the cow?", cow, ("dog", 0.9, [0.1, 0.7, 0.3, 0.9])) == "No"
    assert get_certain_answer("Is the cow above the dog?", cow, ("dog", 0.9, [0.1, 0.7, 0.3, 0.9])) == "No"
    assert get_certain_answer("Is the dog below the cow?", cow, ("dog", 0.9, [0.5, 0.7, 0.7, 0.9])) == "Yes"


def test_a_configured_group_is_counted_as_a_class():
    vocabulary = get_vocabulary(CLASSES, {"pets": ["dog", "Cow"]})
    boxes = ("dog", 0.9, LEFT), ("cow", 0.9, RIGHT), ("person", 0.9, MIDDLE)
    assert get_certain_answer("How many pets are there?", *boxes, vocabulary=vocabulary) == "2"
    assert get_certain_answer("Are there more pets than dogs?", *boxes, vocabulary=vocabulary) is None


def test_a_word_that_may_be_misread_is_left_to_the_model():
    for quote, expected in {"approved": "No", "unapproved": "Yes", "unapproves": None}.items():
        assert get_certain_answer(f'Do you see the word "{quote}"?', ("UNAPPROVED", 0.9, LEFT)) == expected


def test_the_probability_falls_as_a_box_nears_the_threshold():
    query = parse_question("Is there a dog?", VOCABULARY)
    scenes = [Scene(Detections(["dog"], [score], [[0, 0, 1, 1]]), 0.9) for score in (0.999, 0.91, 0.89, 0.1)]
    assert [query.compute_result(scene).text for scene in scenes] == ["Yes", "Yes", "No", "No"]
    # The logistic function of each score's lead on the threshold, in logits, to half a step of 1/40.
    probabilities = [query.estimate_probabilities(scene).get("Yes", 0) for scene in scenes]
    assert probabilities == pytest.approx([0.991, 0.529, 0.473, 0.012], abs=0.0125)


@given(
    st.text() | st.lists(st.sampled_from([*CLASSES, "3", '"', "'", "\0", "how many", "is", "or", "a"])).map(" ".join)
)
def test_any_text_is_answered_or_left(question):
    answer = answer_from_detections(question, {"objects": (STREET, 0.9), "texts": (SIGNS, 0.0)})
    assert answer is None or answer.strip()


@given(st.lists(st.floats(0, 1, width=32), max_size=12), st.floats(0, 1, width=32), st.integers(0, 12))
def test_counts_are_those_above_the_threshold(scores, threshold, number):
    detections = Detections(["cup"] * len(scores), scores, [[0, 0, 1, 1]] * len(scores))
    count = sum(score > threshold for score in scores)
    raw = {"objects": (detections, threshold)}
    assert answer_from_detections("How many cups are in the image?", raw) == str(count)
    assert answer_from_detections(f"Are there fewer than {number} cups in the image?", raw) == (
        "Yes" if count < number else "No"
    )
