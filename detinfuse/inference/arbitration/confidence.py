"""An answer's confidence: a logistic regression on its sources' probability for it and on the boxes' stability."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from detinfuse.benchmarks.normalization import tokenize_answer
from detinfuse.inference.arbitration.question_analysis import ParsedQuestion
from detinfuse.inference.arbitration.voting import sum_probabilities
from detinfuse.models.probabilities import GenerationOutput

# With these coefficients, the confidence is the sources' own probability.
UNCALIBRATED = (0.0, 1.0, 0.0)
MIN_PROBABILITY = 0.005
# The pull towards `UNCALIBRATED`, for each coefficient.
L2_PENALTY = 0.5


def get_calibration_key(parsed: ParsedQuestion, sources: Sequence[str]) -> str:
    """Return the name under which the coefficients for answers of `sources` are stored."""
    return " and ".join(sources) + (", with evidence" if parsed.has_evidence else "")


def compute_confidence_features(
    parsed: ParsedQuestion, text: str, outputs: Mapping[str, GenerationOutput]
) -> list[float]:
    """Return a constant, the logit of the mean probability of `text` in `outputs`, and the boxes' instability."""
    probability = fmean(sum_probabilities(output)[tokenize_answer(text)] for output in outputs.values())
    probability = min(max(probability, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
    return [1.0, math.log(probability / (1 - probability)), 1 - parsed.stability]


def compute_confidence(features: Sequence[float], coefficients: Sequence[float]) -> float:
    """Return a probability with three decimals, which is never 0 or 1."""
    probability = (1 + math.tanh(float(np.dot(features, coefficients)) / 2)) / 2
    return min(max(round(probability, 3), 0.001), 0.999)


def fit_calibration(features: Sequence[Sequence[float]], is_correct: Sequence[bool]) -> tuple[float, float, float]:
    """Return the coefficients under which `is_correct` is most likely."""
    from scipy.optimize import minimize

    signed_features = np.array(features) * np.where(is_correct, 1, -1)[:, None]

    def compute_loss(coefficients: np.ndarray) -> float:
        negative_log_likelihood = np.logaddexp(0, -signed_features @ coefficients).sum()
        return float(negative_log_likelihood + L2_PENALTY * ((coefficients - UNCALIBRATED) ** 2).sum())

    # A higher probability or more stable boxes never lower the confidence.
    bounds = [(None, None), (0, None), (None, 0)]
    return tuple(minimize(compute_loss, UNCALIBRATED, bounds=bounds).x.round(3).tolist())
