"""`fit` and `test` free the vision encoder once every image is cached."""

import shutil

import pytest
from training_helpers import assert_same_weights

from detinfuse.models import decoding
from detinfuse.utils.cache import get_store_directory


def has_vision_weights(vlm):
    return bool(list(vlm.vision_encoder.parameters()))


@pytest.mark.parametrize(("feature_store_gb", "keeps_weights"), [(1, False), (0, True)])
def test_test_keeps_the_encoder_only_for_uncached_images(cli, untrained, monkeypatch, feature_store_gb, keeps_weights):
    states = set()
    generate_answers = decoding.generate_answers

    def record_state(vlm, batch):
        states.add(has_vision_weights(vlm))
        return generate_answers(vlm, batch)

    monkeypatch.setattr(decoding, "generate_answers", record_state)

    cli("test", "--config", untrained, "--feature_store_gb", feature_store_gb, "--out", "run")

    assert states == {keeps_weights}


def test_fit_loads_the_encoder_again_if_the_store_is_cleared(cli, recipe, trained_run, before_step):
    states = []

    def clear_features(module):
        states.append(has_vision_weights(module.vlm))
        shutil.rmtree(get_store_directory() / "features", ignore_errors=True)

    before_step(clear_features)

    cli("fit", "--config", recipe, "--out", "cleared")

    assert (states[0], states[-1]) == (False, True)
    assert_same_weights("cleared", trained_run)
