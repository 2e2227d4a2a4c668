"""A file that is overwritten or removed after it was hashed never fills the cache entry of its old content."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from colour_detector import ColourDetector
from PIL import Image
from scenes import draw_scene, read_lines

from detinfuse import Assistant
from detinfuse.backends.feature_cache import FeatureCache
from detinfuse.data.examples import Example
from detinfuse.data.images import load_image, require_images
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext

# `draw_scene` gives both the same size. The first has a red square, and the second has all three colours.
OLD_SCENE = 1
NEW_SCENE = 7


@pytest.fixture
def image_path():
    return draw_scene(Path("inbox/b.png"), OLD_SCENE)


@pytest.fixture
def on_load(monkeypatch):
    """Call a function when the detector loads: after the images are hashed, and before they are decoded."""
    return lambda callback: monkeypatch.setattr(ColourDetector, "load", lambda self, device: callback(), raising=False)


def test_ask_answers_an_overwritten_image_and_does_not_corrupt_its_old_cache_entries(
    untrained, image_path, on_load, monkeypatch
):
    def ask_about(path):
        assistant = Assistant.from_recipe(untrained)
        [result] = assistant.ask_many(path, "Why?")
        return [(reply.answer, reply.detections) for reply in result.replies]

    old_path = draw_scene(Path("old.png"), OLD_SCENE)
    expected_old = ask_about(old_path)
    expected_new = ask_about(draw_scene(Path("new.png"), NEW_SCENE))
    assert expected_old != expected_new
    monkeypatch.setenv("DETINFUSE_CACHE", "second-cache")
    on_load(lambda: draw_scene(image_path, NEW_SCENE))
    during_overwrite = ask_about(image_path)
    assert ask_about(old_path) == expected_old
    assert during_overwrite == expected_new


@pytest.mark.parametrize("command", ["detect inbox", "test", "fit"])
def test_a_command_names_an_overwritten_image_and_caches_no_boxes_for_it(cli, recipe, untrained, on_load, command):
    path = draw_scene(Path("inbox/1.png"), OLD_SCENE) if "inbox" in command else Path("data/images/1.png")
    shutil.copy(path, "old.png")
    on_load(lambda: draw_scene(path, NEW_SCENE))
    with pytest.raises(InputError, match="1.png: the image was modified after it was hashed"):
        cli(*command.split(), "--config", recipe if command == "fit" else untrained)
    output = cli("detect", "old.png", "--config", untrained)
    assert "red square" in output
    assert "green square" not in output


def test_a_detector_that_reads_the_file_itself_caches_no_other_content(image_path):
    class FileDetector(ColourDetector):
        def detect(self, batch):
            draw_scene(image_path, NEW_SCENE)
            image = load_image(image_path)
            draw_scene(image_path, OLD_SCENE)
            return super().detect([entry._replace(image=image) for entry in batch])

    [image_info] = require_images([image_path])
    with pytest.raises(InputError, match="b.png: the image was modified"):
        CachedDetector(FileDetector(), 0.5).populate_cache([(image_info, "")], DistributedContext("cpu"))


@pytest.mark.parametrize("view_suffix", ["", "-3"])
def test_features_are_cached_only_for_the_hashed_content(image_path, view_suffix):
    def load_pixel(entry):
        return load_image(entry.path).getpixel((0, 0))

    def encode_images(pixels):
        return [{"features": torch.tensor(pixel)} for pixel in pixels]

    [image_info] = require_images([image_path])
    entry = image_info._replace(digest=image_info.digest + view_suffix)
    [expected] = encode_images([load_pixel(entry)])
    cache = FeatureCache({}, 1)
    draw_scene(image_path, NEW_SCENE)
    with suppress(InputError):
        cache.populate_cache([entry], encode_images, DistributedContext("cpu"), load_pixel)
    draw_scene(image_path, OLD_SCENE)
    cache.populate_cache([entry], encode_images, DistributedContext("cpu"), load_pixel)
    assert torch.equal(cache.get_features(entry)["features"], expected["features"])


def test_an_unchanged_image_passes_although_it_is_touched_or_transparent(cli, untrained, image_path, on_load):
    logo = Image.new("RGBA", (40, 40))
    logo.paste("white", (10, 10, 30, 30))
    logo.save("inbox/logo.png")
    on_load(image_path.touch)
    assert "red square" in cli("detect", "inbox", "--config", untrained)


def test_an_endpoint_gets_no_other_image_than_the_detected_one(untrained, image_path, chat_server):
    def make_reply(body):
        draw_scene(image_path, NEW_SCENE)
        return body["messages"][0]["content"][1]["text"]

    first_path = draw_scene(Path("inbox/a.png"), 2)
    settings = {"model.endpoint.url": chat_server(make_reply), "testing.batch_tokens": 1}
    assistant = Assistant.from_recipe(untrained, settings)
    # With its boxes cached, only the request reads the file.
    assistant.build_prompts([Example(require_images([image_path])[0], ("Why?",))])
    _, result = assistant.ask_many([first_path, image_path], "Why?")
    assert "blue square" in result.replies[0].answer


@pytest.mark.parametrize(("batch_tokens", "copy_name"), [(1, "copy.png"), (10_000, "another.png")])
def test_ask_lists_a_removed_image_and_saves_the_other_answers(
    cli, untrained, image_path, on_load, batch_tokens, copy_name
):
    draw_scene(Path("inbox/a.png"), 2)
    shutil.copy(image_path, f"inbox/{copy_name}")
    on_load(image_path.unlink)
    flags = ["--config", untrained, "--testing.batch_tokens", batch_tokens, "--out", "answers.jsonl"]
    with pytest.raises(InputError, match=r"1 of 3 images have no answers:\n  .*inbox/b.png: No such file"):
        cli("ask", "inbox", "Why?", *flags)
    names = [Path(record["image"]).name for record in read_lines(Path("answers.jsonl"))]
    assert names == ["a.png", copy_name]


def test_detector_weights_that_change_before_they_load_are_rejected(image_path):
    Path("weights").write_text("first")
    detector = CachedDetector(ColourDetector("weights"), 0.5)
    Path("weights").write_text("trained again")
    with pytest.raises(InputError, match="The files of ColourDetector were modified"):
        detector.populate_cache([(require_images([image_path])[0], "")], DistributedContext("cpu"))


def test_a_loaded_model_caches_no_answers_for_its_replacement(cli, recipe, image_path):
    def get_answer(assistant):
        return next(assistant.ask_many(image_path, "Why?")).replies[0].answer

    cli("fit", "--config", recipe, "--out", "run", "--training.lora_lr", 1e-9)
    old_assistant = Assistant.from_run("run")
    old_assistant.load()
    shutil.rmtree("run")
    cli("fit", "--config", recipe, "--out", "run", "--training.lora_lr", 0.1)
    old_answer = get_answer(old_assistant)
    new_assistant = Assistant.from_run("run")
    assert get_answer(new_assistant) == new_assistant.ask(image_path, "Why?")[0].answer != old_answer
