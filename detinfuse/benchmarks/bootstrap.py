"""Paired bootstrap confidence intervals. The resampling unit is the image, since its questions are correlated."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

RESAMPLE_COUNT = 2000
RESAMPLE_BATCH_SIZE = 100
CONFIDENCE_LEVEL = 0.95
# Every resample of one image is the same, which would give an interval of width zero.
MIN_IMAGES = 2

# Maps an image name to the output of `Benchmark.compute_fractions`: (numerator, denominator) by score component.
FractionsByImage = Mapping[str, Mapping[str, Sequence[float]]]


class Interval(NamedTuple):
    """An observed score difference, with the bounds of its confidence interval."""

    difference: float
    low: float
    high: float


def compute_score(fractions: FractionsByImage, sums_components: bool) -> float:
    """Pool each score component over all images, and return the mean or the sum of the components, in percent."""
    fractions_by_component = defaultdict(list)
    for components in fractions.values():
        for component, fraction in components.items():
            fractions_by_component[component].append(fraction)
    totals = [map(math.fsum, zip(*pairs, strict=True)) for pairs in fractions_by_component.values()]
    scores = [100 * (numerator / denominator) for numerator, denominator in totals if denominator]
    mean_score = fmean(scores or [0])
    return mean_score * len(totals) if sums_components else mean_score


def iter_resample_weights(image_count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Yield how often each image is drawn, as arrays of shape (resamples, image_count).

    The first array is one row of ones, which is the observed sample. `RESAMPLE_COUNT` resamples follow in batches.
    """
    yield np.ones((1, image_count))
    rng = np.random.default_rng(seed)
    for _ in range(RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        yield rng.multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLE_BATCH_SIZE)


def compute_percentile_interval(differences: np.ndarray) -> Interval:
    """Return the percentile interval, from one difference per row of `iter_resample_weights`. NaNs are ignored."""
    low, high = np.nanquantile(differences[1:], [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return Interval(float(differences[0]), float(low), float(high))


def compute_paired_interval(
    arm: Sequence[FractionsByImage], baseline: Sequence[FractionsByImage], sums_components: bool = False, seed: int = 0
) -> Interval:
    """Return the arm's score minus the baseline's, in percentage points, with its confidence interval.

    Args:
        arm, baseline: One entry per training seed, all on the same images. Each side's score is the mean over its
            seeds, which are not resampled.
        sums_components: Whether a score is the sum of its components instead of their mean.
        seed: The seed of the resampling.
    """
    images = sorted(arm[0])
    components = sorted({component for fractions in arm[0].values() for component in fractions})
    runs = [*arm, *baseline]
    # Shape: (images, runs, components, 2), where the last axis is the numerator and the denominator.
    fractions = np.array(
        [[[run[image].get(component, (0, 0)) for component in components] for run in runs] for image in images], float
    )

    def compute_differences(weights: np.ndarray) -> np.ndarray:
        totals = np.tensordot(weights, fractions, 1)
        # A resample can have no image of a component, whose fraction is then 0 / 0.
        with np.errstate(invalid="ignore"), warnings.catch_warnings(action="ignore"):
            scores = np.nanmean(100 * totals[..., 0] / totals[..., 1], axis=-1)
        if sums_components:
            scores *= len(components)
        return np.nan_to_num(scores[:, : len(arm)].mean(1) - scores[:, len(arm) :].mean(1))

    differences = [compute_differences(weights) for weights in iter_resample_weights(len(images), seed)]
    return compute_percentile_interval(np.concatenate(differences))
