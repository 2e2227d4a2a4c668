"""Formatting detections as text, and tokenizing prompts."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import DETECTION_SENTENCE, FAMILIES, create_model_builder, make_prompt

from detinfuse.cli import run_command
from detinfuse.config.detection import DetectionConfig, NoiseConfig
from detinfuse.config.recipes import RECIPE_DIRECTORY
from detinfuse.config.sources import read_config_sources
from detinfuse.data.detections import Detections
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo
from detinfuse.data.inflection import pluralize_name
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.inference.config_loader import resolve_config
from detinfuse.models.prompts.formats import TEXT_FORMATS
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder, add_detection_noise, to_padded_frame
from detinfuse.utils import InputError

IMAGE = ImageInfo("image.png", "0" * 32, 400, 200)

coordinates = st.floats(0.02, 0.98)
labeled_centers = st.lists(
    st.tuples(st.sampled_from(["person", "cake", "wine glass", "bus"]), coordinates, coordinates),
    min_size=1,
    max_size=60,
)


def make_detections(*items):
    """Return a small box around each (label, x, y)."""
    return Detections(
        [label for label, *_ in items],
        [0.9] * len(items),
        [[x - 0.01, y - 0.01, x + 0.01, y + 0.01] for _, x, y in items],
    )


def create_packer(model_directory, **model_settings):
    return create_model_builder(model_directory, **model_settings).create_packer()


def test_paper_format():
    objects = make_detections(("person", 0.25, 0.12), ("cake", 0.42, 0.32), ("person", 0.11, 0.43))
    texts = make_detections(("Birthday", 0.41, 0.85), ("YEARS", 0.11, 0.34), ("50", 0.05, 0.345))
    assert TEXT_FORMATS["paper"].format_objects(objects) == DETECTION_SENTENCE[:-1] + ", 1 cake:{[0.42, 0.32]}."
    assert TEXT_FORMATS["paper"].format_texts(texts) == (
        "Here are the central coordinates of certain texts in this image: "
        "'50'[0.05, 0.34], 'YEARS'[0.11, 0.34], 'Birthday'[0.41, 0.85]."
    )


def test_compact_format():
    people = [("person", x, 0.5) for x in (0.1, 0.2, 0.5, 0.9)]
    text = TEXT_FORMATS["compact"].format_objects(make_detections(("dog", 0.8, 0.5), ("dog", 0.2, 0.1), *people))
    assert text == "Objects: 2 dogs (top left, right), 4 people (2 left, 1 middle, 1 right)."


@pytest.mark.parametrize("format_name", ["paper", "compact"])
@given(labeled_centers)
def test_text_states_the_count_of_each_class(format_name, items):
    text = TEXT_FORMATS[format_name].format_objects(make_detections(*items))
    for label, count in Counter(label for label, *_ in items).items():
        assert re.findall(rf"(\d+) {pluralize_name(label) if count > 1 else label}\b", text) == [str(count)]


@pytest.mark.parametrize(
    ("singular", "plural"),
    [
        ("person", "people"),
        ("knife", "knives"),
        ("skis", "skis"),
        ("sheep", "sheep"),
        ("bus", "buses"),
        ("wine glass", "wine glasses"),
        ("mouse", "mice"),
        ("tv", "tvs"),
        ("M8", "M8"),
        ("bottle of wine", "bottles of wine"),
    ],
)
def test_pluralize_name(singular, plural):
    assert pluralize_name(singular) == plural


def test_uncertain_classes_are_listed_once_without_a_count(monkeypatch):
    boxes = make_detections(
        ("dog", 0.2, 0.5), ("dog", 0.8, 0.5), ("cup", 0.2, 0.5), ("cup", 0.8, 0.5), ("tie", 0.5, 0.5)
    )
    unfiltered = Detections(boxes.labels, [0.95, 0.4, 0.2, 0.3, 0.06], boxes.boxes)
    monkeypatch.setattr(CachedDetector, "get_unfiltered_detections", lambda *_: unfiltered)

    def build_detection_text(threshold):
        detector = {"class_path": "colour_detector.ColourDetector", "threshold": threshold}
        prompt_builder = DetectionPromptBuilder(DetectionConfig(objects=detector, format="compact", maybe_above=0.1))
        return prompt_builder.build_prompts([Example(IMAGE, (), "")])[0].detection_text

    assert build_detection_text(0.9) == "Objects: 1 dog (left). Maybe: cup (right)."
    assert build_detection_text(0.99) == "Maybe: dog (left), cup (right)."
    assert build_detection_text(0.25) == "Objects: 2 dogs (left, right), 1 cup (right)."


def test_padded_frame_shifts_coordinates():
    detections = Detections.from_pixels(["cup"], [1], [[90, 10, 110, 30]], (400, 200))
    assert "[0.25, 0.10]" in TEXT_FORMATS["paper"].format_objects(detections)
    assert "[0.25, 0.30]" in TEXT_FORMATS["paper"].format_objects(to_padded_frame(detections, IMAGE))


def test_noise_drops_and_adds_boxes_with_the_configured_probabilities():
    labels = ["real"] * 2000 + ["false"] * 2000
    unfiltered = Detections(labels, [0.9] * 2000 + [0.1] * 2000, [[0.4, 0.4, 0.6, 0.6]] * 4000)
    noise = NoiseConfig(misses=0.2, false_boxes=0.1, jitter=0.05)
    noisy = add_detection_noise(unfiltered, 0.5, noise, np.random.default_rng(0))
    assert noisy.labels.count("real") == pytest.approx(1600, abs=60)
    assert noisy.labels.count("false") == pytest.approx(200, abs=50)
    assert noisy.centers.std() == pytest.approx(0.05, rel=0.1)
    noiseless = add_detection_noise(unfiltered, 0.5, NoiseConfig(), np.random.default_rng(0))
    assert noiseless.as_records() == unfiltered.filter_by_score(0.5).as_records()


@pytest.mark.parametrize(
    "arguments",
    [
        (["a"], [1, 1], [[0, 0, 1, 1]]),
        (["a"], [1], [[0.5, 0, 0.2, 1]]),
        (["a"], [1], [[10, 10, 90, 90]]),
        (["a"], [np.nan], [[0, 0, 1, 1]]),
    ],
)
def test_invalid_detections_are_rejected(arguments):
    with pytest.raises(ValueError):
        Detections(*arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_input_text_is_never_encoded_as_a_special_token_or_slot(model, family):
    packer = create_packer(model(family))
    added_tokens = packer.family.hf_tokenizer.backend_tokenizer.get_added_tokens_decoder()
    special_texts = [token.content for token in added_tokens.values()]
    fragments = st.sampled_from(
        [*special_texts[-12:], *special_texts[:4], "\ufdd0", "image", "vectors", "{image}", "{eos}", "\ud800"]
    )

    def get_special_ids(text):
        input_ids = packer.encode_prompt(make_prompt(IMAGE, [text, text], text)).input_ids.tolist()
        return [token_id for token_id in input_ids if token_id < 0 or token_id in added_tokens]

    @given(st.lists(fragments | st.text(max_size=3), min_size=1, max_size=6).map("".join))
    def check_special_ids(text):
        assert get_special_ids(f"a{text}") == get_special_ids("a")

    check_special_ids()


def test_detection_text_is_dropped_before_the_conversation_is_truncated(model):
    text_only_prompt = make_prompt(IMAGE, ["Is there a cat?", "Yes " * 20], "")
    prompt = text_only_prompt._replace(sentences={"objects": DETECTION_SENTENCE, "texts": "OCR " * 10})

    def encode_within(max_length):
        return create_packer(model("llava"), max_length=max_length).encode_prompt(prompt)

    full_length = len(create_packer(model("llava")).encode_prompt(prompt).input_ids)
    ids_without_sentences = create_packer(model("llava")).encode_prompt(text_only_prompt).input_ids.tolist()
    assert encode_within(full_length).prompt.detection_text == prompt.detection_text
    fitted_prompt = encode_within(full_length - 1).prompt
    assert fitted_prompt.detection_text == DETECTION_SENTENCE
    assert fitted_prompt.token_counts["gave_way"] == 1
    assert encode_within(len(ids_without_sentences)).input_ids.tolist() == ids_without_sentences
    assert encode_within(len(ids_without_sentences) - 5).prompt.token_counts == {"gave_way": 2, "cut": 1}
    with pytest.raises(InputError, match="no room for an answer within model.max_length"):
        encode_within(10)


@pytest.mark.parametrize("text_format", TEXT_FORMATS)
@pytest.mark.parametrize("limit", [["--detection.max_tokens", 200], ["--model.max_length", 300]])
def test_a_shortened_sentence_keeps_its_counts(cli, untrained, table, text_format, limit):
    flags = ["--config", untrained, "--detection.format", text_format, "--detection.objects.init_args.copies", 90]
    reply = json.loads(cli("ask", table.parent / "images/2.png", "How many?", *flags, *limit, "--json"))
    assert "90 red squares" in reply["detections"]
    assert "90 green squares" in reply["detections"]


def test_only_the_paper_recipes_drop_long_sentences_and_the_count_is_logged(untrained, capsys):
    configs = {path.stem: resolve_config(read_config_sources(path)) for path in RECIPE_DIRECTORY.glob("*.yaml")}
    paper_recipes = {"qwen_ftbi", *(f"{method}_{size}b" for method in ("tfi", "rbi", "ftbi") for size in (7, 13))}
    assert {name for name, config in configs.items() if config.detection.too_long == "drop"} == paper_recipes
    flags = ["--detection.too_long", "drop", "--detection.objects.init_args.copies", "200"]
    run_command(["test", "--config", str(untrained), *flags])
    assert "in 14 prompts, 9 detection sentences were too long" in " ".join(capsys.readouterr().err.split())


def test_a_sentence_over_max_tokens_is_dropped(model):
    prompt = make_prompt(IMAGE, ["Why?"])._replace(sentences={"objects": "[0.1] " * 400, "texts": "short"})
    fitted_prompt = create_packer(model("llava"), max_length=4096).encode_prompt(prompt).prompt
    assert fitted_prompt.detection_text == "short"
    assert fitted_prompt.token_counts["over_limit"] == 1
