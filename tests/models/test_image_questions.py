"""Questions on several images: which images they refer to, their evidence, and the boxes' answers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.data.detections import Detections
from detinfuse.models.evidence.image_comparison import describe_images
from detinfuse.models.evidence.image_queries import parse_image_query
from detinfuse.models.evidence.image_references import find_image_references
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.evidence.vocabulary import get_vocabulary

VOCABULARY = get_vocabulary(["dog", "cat", "bus"])


def make_scene(*labels):
    return Scene(Detections(labels, [0.9] * len(labels), [[0.1, 0.1, 0.3, 0.3]] * len(labels)), 0.5)


SCENES = [make_scene("dog", "cat"), make_scene("dog", "dog", "dog", "cat"), make_scene("dog", "dog", "dog")]


def compute_answer(questions, scenes):
    query = parse_image_query(find_image_references(questions, len(scenes)), len(scenes), VOCABULARY)
    return query and query.compute_answer(scenes)


def build_evidence(question, scenes):
    references = find_image_references([question], len(scenes))
    image_scenes = [{"objects": scene} for scene in scenes]
    [line] = describe_images(references, [VOCABULARY.find_mentions(question)], image_scenes, VOCABULARY)
    return line


@pytest.mark.parametrize(
    ("questions", "expected_scope"),
    [
        (["How many dogs are in image 2?"], 1),
        (["Is there a cat in the 1st photo?"], 0),
        (["How many dogs are in the last one?"], 2),
        (["Are there more dogs than cats in picture three?"], 2),
        (["[Image 2]\nHow many dogs are there?"], 1),
        (["How many dogs are in image 2?", "And cats?"], 1),
        (["How many dogs are in image 2?", "And in both?"], None),
        (["How many dogs are there?"], None),
        (["How many dogs are in image 4?"], None),
        (["Is the first dog larger than the second?"], None),
        (["Does the first image have more dogs than the second?"], None),
        (["Are there more dogs in image 2?"], None),
        (["[Image 2]\nDoes this have more dogs than the previous one?"], None),
        (["[Image 3]\nHow many dogs are in image 1?"], None),
    ],
)
def test_the_image_that_a_question_concerns(questions, expected_scope):
    assert find_image_references(questions, 3)[-1].scope == expected_scope


@pytest.mark.parametrize(
    ("question", "image_count", "expected"),
    [
        ("Which has more dogs?", 2, "Image 2"),
        ("Which has more objects?", 2, "Image 2"),
        # Dogs, cats and buses are not what "pieces" refers to.
        ("Which has more pieces?", 2, None),
        ("Which of the two photos shows fewer dogs?", 2, "Image 1"),
        ("In which image are there more cats?", 2, "Neither"),
        ("Which image has the most dogs?", 3, "Image 2 and image 3"),
        ("Which has more cats, the third image or the first?", 3, "Image 1"),
        ("Which picture has a cat?", 3, "Image 1 and image 2"),
        ("Which picture has a bus?", 3, "None"),
        ("Are there more dogs in image 2 than in image 1?", 3, "Yes"),
        ("Does the second image have fewer dogs than the first?", 2, "No"),
        ("Does image 2 show the same number of dogs as image 3?", 3, "Yes"),
        ("How many dogs are in each image?", 2, "Image 1: 1, image 2: 3"),
        ("How many dogs are in both images?", 2, "4"),
        ("How many dogs are there in total?", 3, "7"),
        ("How many dogs are in both images?", 3, None),
        ("How many dogs are there?", 2, None),
        ("Which has more brown dogs?", 2, None),
        ("Which has more dogs than cats?", 2, None),
        ("Which has more dogs on the left?", 2, None),
        ("Which has more zebras?", 2, None),
        ("Which dog has more spots?", 2, None),
        ("Is there a dog in both images?", 2, None),
        ("Are there more dogs in image 1 than in image 1?", 2, None),
        ("Are there more dogs in image 1 than in image 3?", 2, None),
        ("[Image 2]\nHow many dogs are there in total?", 2, None),
        ("[Image 3]\nWhich has more dogs?", 3, None),
    ],
)
def test_the_boxes_answer_only_unambiguous_templates(question, image_count, expected):
    assert compute_answer([question], SCENES[:image_count]) == expected


@given(st.lists(st.integers(0, 4), min_size=2, max_size=8))
def test_answers_and_evidence_agree_with_the_counts(counts):
    scenes = [make_scene("cat", *["dog"] * count) for count in counts]
    assert compute_answer(["How many dogs are in all images?"], scenes) == str(sum(counts))
    answer = compute_answer(["Which image has the most dogs?"], scenes).lower()
    evidence = build_evidence("Which is the most crowded with dogs?", scenes)
    assert evidence.startswith(f"Found: {sum(counts) or 'no'} dog")
    for number, count in enumerate(counts, 1):
        assert (f"image {number}" in answer) == (count == max(counts) > min(counts))
        assert f"{count or 'no'} {'dog' if count == 1 else 'dogs'} in image {number}" in evidence
    assert (f"most: {answer}," in evidence) == (max(counts) > min(counts))


def test_an_images_number_is_not_compared_with_a_count():
    assert build_evidence("How many dogs are in image 2?", SCENES) == build_evidence(
        "[Image 2]\nHow many dogs?", SCENES
    )
    assert "3 dogs" in build_evidence("How many dogs are in image 2?", SCENES)


def test_the_named_image_is_the_subject_of_a_comparison():
    assert "more: Yes, fewer: No" in build_evidence("Are there more dogs in the second image?", SCENES[:2])
    assert "more: No, fewer: Yes" in build_evidence("Are there more dogs in the first image?", SCENES[:2])
