"""The vote between two sources: the answer with the highest weighted sum of log probabilities wins."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from detinfuse.benchmarks.normalization import Tokens, tokenize_answer
from detinfuse.inference.prediction import BASE_MODEL, BOXES, TUNED, VOTE, Prediction
from detinfuse.models.probabilities import GenerationOutput

# An answer's features: each source's log probability for it, whether it is the boxes' answer, and whether it is "no"
# or 0, which is rarely correct for a question that takes its object for granted.
FEATURES = (BOXES, TUNED, BASE_MODEL, "is the boxes' answer", "is a denial")
# Added to each probability, so that no source can rule an answer out.
PROBABILITY_EPSILON = 0.02


class Candidates(NamedTuple):
    """The distinct answers, each with the first source that gave it, and their `FEATURES` as a matrix."""

    answers: list[Prediction]
    features: np.ndarray


def get_default_weights(has_boxes: bool) -> tuple[float, ...]:
    """Return the weights of `FEATURES` for a group without validation questions."""
    return (1.0, 0.5, 0.0, 0.0, 0.0) if has_boxes else (0.0, 0.5, 0.5, 0.0, 0.0)


def sum_probabilities(output: GenerationOutput) -> defaultdict[Tokens, float]:
    """Return the probability of each normalized answer, so that "Two." and "2" count as one."""
    probabilities = defaultdict[Tokens, float](float)
    for text, probability in output.candidate_probabilities.items():
        probabilities[tokenize_answer(text)] += probability
    return probabilities


def build_candidates(outputs: Mapping[str, GenerationOutput], extra_texts: Iterable[str] = ()) -> Candidates:
    """Return the answers of `outputs`, those of the boxes at other thresholds, and `extra_texts` without a source."""
    offered = [Prediction(outputs[source].text, source) for source in (BOXES, TUNED, BASE_MODEL) if source in outputs]
    if BOXES in outputs:
        offered += [Prediction(text, VOTE) for text in outputs[BOXES].candidate_probabilities]
    answers: dict[Tokens, Prediction] = {}
    for answer in (*offered, *(Prediction(text, "") for text in extra_texts)):
        answers.setdefault(tokenize_answer(answer.text), answer)
    probabilities = {source: sum_probabilities(output) for source, output in outputs.items()}
    features = [
        [
            math.log(probabilities[source][key] + PROBABILITY_EPSILON) if source in outputs else 0
            for source in FEATURES[:3]
        ]
        + [answer.source == BOXES, key in (("no",), ("0",))]
        for key, answer in answers.items()
    ]
    return Candidates(list(answers.values()), np.array(features, float))


def select_answer(outputs: Mapping[str, GenerationOutput], weights: Sequence[float]) -> Prediction:
    """Return the candidate with the highest dot product of its `FEATURES` with `weights`."""
    answers, features = build_candidates(outputs)
    return answers[int((features @ weights).argmax())]
