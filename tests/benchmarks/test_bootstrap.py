"""The coverage of the paired bootstrap interval."""

import numpy as np

from detinfuse.benchmarks.bootstrap import compute_paired_interval

TRUE_DIFFERENCE = 5


def is_true_difference_covered(scores, seed):
    """Resample the units of `scores`, whose shape is (2 arms, units, questions per unit)."""
    arms = [[{str(index): {"": (row.sum(), len(row))} for index, row in enumerate(arm)}] for arm in scores]
    interval = compute_paired_interval(*arms, seed=seed)
    return interval.low <= TRUE_DIFFERENCE <= interval.high


def test_resampling_images_has_nominal_coverage_on_clustered_data_and_resampling_questions_does_not():
    rng = np.random.default_rng(0)
    image_count = 100
    questions_per_image = 12
    covered_by_images = []
    covered_by_questions = []
    for trial in range(300):
        # The gain varies by image, with a mean of `TRUE_DIFFERENCE` percentage points.
        probabilities = 0.5 + np.stack([rng.uniform(-0.35, 0.45, image_count), np.zeros(image_count)])
        scores = rng.random((2, image_count, questions_per_image)) < probabilities[..., None]
        covered_by_images.append(is_true_difference_covered(scores, trial))
        if trial < 40:
            covered_by_questions.append(is_true_difference_covered(scores.reshape(2, -1, 1), trial))
    assert 0.92 <= np.mean(covered_by_images) <= 0.98
    assert np.mean(covered_by_questions) < 0.9


def test_interval_of_an_arm_against_itself_has_zero_width():
    arm = [{str(index): {"": (index % 3, 2)} for index in range(20)}]
    assert compute_paired_interval(arm * 2, arm) == (0, 0, 0)
