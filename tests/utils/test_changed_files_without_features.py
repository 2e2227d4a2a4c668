"""The model reads an image itself if its features are not cached, and must verify it too."""

from pathlib import Path

import pytest
from scenes import draw_scene

from detinfuse import Assistant
from detinfuse.data.images import require_images
from detinfuse.datamodules.rehearsal import Rehearsal
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext


@pytest.mark.parametrize("family", ["llava", "lfm2_vl"])
def test_ask_many_answers_the_current_content_and_lists_a_removed_image(untrained, model, family):
    paths = [draw_scene(Path(f"{index}.png"), index) for index in range(3)]
    settings = {"model.name": model(family), "feature_store_gb": 0, "testing.batch_tokens": 1}
    assistant = Assistant.from_recipe(untrained, settings)
    # This caches the boxes, so that only the model reads the files afterwards.
    list(assistant.ask_many(paths, "What?"))
    results = assistant.ask_many(paths, "Why?")
    next(results)
    draw_scene(paths[1], 7)
    paths[2].unlink()
    overwritten, removed = results
    assert "blue square" in overwritten.replies[0].detections
    assert "2.png: No such file" in removed.problem


def test_rehearsal_rejects_an_overwritten_image(untrained):
    image_infos = require_images([draw_scene(Path("1.png"), 1)])
    draw_scene(Path("1.png"), 7)
    predictor = Assistant.from_recipe(untrained).predictor
    with pytest.raises(InputError, match="1.png: the image was modified"):
        Rehearsal(image_infos, 1).generate_examples(predictor.vlm, predictor.builder, DistributedContext("cpu"))
