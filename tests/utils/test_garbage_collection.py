"""The garbage collector's thresholds, which belong to the program that imports detinfuse."""

import gc

import pytest

import detinfuse
from detinfuse.utils.garbage_collection import GC_THRESHOLDS, reduce_garbage_collection


@pytest.fixture(autouse=True)
def restore_thresholds():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize(("threshold", "expected"), [(700, GC_THRESHOLDS[0]), (0, 0), (100_000, 100_000)])
def test_thresholds_are_only_raised_and_are_restored_after_overlapping_blocks(threshold, expected):
    gc.set_threshold(threshold, 11)
    blocks = [reduce_garbage_collection(), reduce_garbage_collection()]
    for block in blocks:
        block.__enter__()
        assert gc.get_threshold()[0] == expected
    # As in two threads, the first block also ends first.
    for block in blocks:
        block.__exit__(None, None, None)
    assert gc.get_threshold()[:2] == (threshold, 11)


def test_a_failed_fit_restores_the_thresholds():
    gc.set_threshold(700, 11)
    with pytest.raises(detinfuse.InputError):
        detinfuse.fit("missing.yaml")
    assert gc.get_threshold()[:2] == (700, 11)
