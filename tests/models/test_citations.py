"""Cited answers: which fact is named, and that only the value remains for the user."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.models.evidence.citations import add_template_citation, may_become_cited_answer, remove_citation
from detinfuse.models.evidence.vocabulary import get_vocabulary

VOCABULARY = get_vocabulary(["dog", "cat"])


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Is there a dog in the image?", "yes", "Present: yes"),
        ("Are there at least 2 dogs?", "No", "at least: No"),
        ("Are there fewer dogs than cats?", "Yes", "fewer: Yes"),
        # The evidence compares the cats with the dogs here, because the question names them first.
        ("Count the cats. Are there fewer dogs than cats?", "Yes", "more: Yes"),
        ("Find the cat. Is the dog above it?", "No, none was found", "below: No, none was found"),
        ("How many of the dogs are to the left?", "2", "left: 2"),
        ("What do you see more of, dogs or cats?", "cat", "most: cat"),
        ("Which side of the image is the dog on?", "left", "Side: left"),
        ("Which side of the image is the dog on?", "None was found", "Side: None was found"),
        ("How many dogs are there?", "2", "2"),
        ("Is there a dog in the image?", "Yes, a poodle.", "Yes, a poodle."),
        ("Is there a zebra in the image?", "No", "No"),
        ("Is the dog asleep?", "Yes", "Yes"),
    ],
)
def test_an_answer_to_a_template_cites_its_fact(question, answer, expected):
    assert add_template_citation(question, answer, VOCABULARY) == expected
    assert add_template_citation(question, expected, VOCABULARY) == expected
    assert remove_citation(expected) == answer
    if expected != answer:
        assert all(may_become_cited_answer(expected[:end]) for end in range(len(expected) + 1))


@pytest.mark.parametrize(
    "text", ["Left", "left: a dog, right: a cat", "Present: two dogs", "Answer: Yes", "Count: 2", "2", "Yes"]
)
def test_other_answers_are_unchanged(text):
    assert remove_citation(text) == text
    assert not may_become_cited_answer(text)


@given(
    st.lists(
        st.sampled_from(["more", "most", "Present", "Count (", ")", "Left", ":", " ", "Yes", "No", "1", ".", "\n", "x"])
    ).map("".join)
)
def test_every_prefix_of_a_cited_answer_is_held_back(text):
    answer = remove_citation(text)
    assert answer == text or all(may_become_cited_answer(text[:end]) for end in range(len(text) + 1))
