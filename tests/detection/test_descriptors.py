"""DVDet's descriptor selection, merging and update on 2-D examples, and reading and generating descriptors."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detinfuse.config.dvdet import DescriptorGeneratorConfig, DvdetConfig
from detinfuse.config.ov_coco import BASE_CLASSES, NOVEL_CLASSES
from detinfuse.data.images import ImageInfo
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank, format_descriptor_prompt
from detinfuse.detection.dvdet.descriptor_files import read_descriptors, write_descriptors
from detinfuse.detection.dvdet.descriptor_gain import BoxFeatures, DescriptorFilter
from detinfuse.detection.dvdet.descriptor_generator import DescriptorGenerator, build_initial_request, parse_descriptors
from detinfuse.detection.dvdet.descriptor_update import update_descriptor_bank
from detinfuse.detection.dvdet.model import ContextPrompt, enlarge_boxes
from detinfuse.utils import InputError

# The angle in degrees of each word's 2-D embedding.
ANGLES = {"cat": 0, "dog": 90, "cup": 180, "fur": 0, "tail": 60, "paws": 120, "snout": 90, "bark": 200}
ANGLES |= {"hair": 10, "claws": 300, "whiskers": 250, "muzzle": 94}


def make_unit_vectors(*angles):
    return torch.tensor([[math.cos(math.radians(angle)), math.sin(math.radians(angle))] for angle in angles])


def embed_texts(texts):
    """Embed each text by its last word."""
    return make_unit_vectors(*(ANGLES[text.split()[-1]] for text in texts))


@pytest.fixture
def bank():
    empty_bank = DescriptorBank.from_class_names(["cat", "dog", "cup"], embed_texts)
    return empty_bank.add_descriptors({"cat": ["fur", "tail", "paws"], "dog": ["snout"]}, embed_texts, DvdetConfig())


def test_class_similarity_is_the_mean_of_the_top_descriptors_or_the_name_similarity(bank):
    def compute_similarities(angle, **options):
        return bank.select_descriptors(make_unit_vectors(angle), **options).similarities

    selection = bank.select_descriptors(make_unit_vectors(0, 180), top_n=2)
    torch.testing.assert_close(selection.similarities, torch.tensor([[(1 + 0.5) / 2, 0, -1], [(0.5 - 0.5) / 2, 0, 1]]))
    assert selection.descriptor_indices.tolist() == [[[0, 1], [3, -1], [-1, -1]], [[2, 1], [3, -1], [-1, -1]]]
    assert compute_similarities(0, top_n=15)[0, 0] == pytest.approx((1 + 0.5 - 0.5) / 3)
    assert compute_similarities(180, top_n=1, name_weight=0.25)[0, 0] == pytest.approx(0.75 * 0.5 - 0.25)
    name_similarities = make_unit_vectors(60) @ make_unit_vectors(0, 90, 180).T
    torch.testing.assert_close(compute_similarities(60, top_n=0), name_similarities)


def test_near_duplicate_merges_into_an_existing_descriptor_of_any_class(bank):
    merged = bank.add_descriptors({"dog": ["hair", "bark"]}, embed_texts, DvdetConfig())
    assert merged.get_descriptors_by_class() == {"cat": ["fur", "tail", "paws"], "dog": ["snout", "bark"], "cup": []}
    torch.testing.assert_close(merged.embeddings, make_unit_vectors(5, 60, 120, 90, 200))
    torch.testing.assert_close(bank.embeddings, make_unit_vectors(0, 60, 120, 90))
    # cos 10° is 0.985.
    for config in (DvdetConfig(merge_above=0.99), DvdetConfig(merge_above=None)):
        unmerged = bank.add_descriptors({"dog": ["hair"]}, embed_texts, config)
        assert unmerged.get_descriptors_by_class()["dog"] == ["snout", "hair"]
    replaced = bank.add_descriptors({"dog": ["hair"]}, embed_texts, DvdetConfig(merge_weight=1))
    torch.testing.assert_close(replaced.embeddings[:1], make_unit_vectors(10))


def test_descriptor_prompt_includes_the_class_name_unless_it_starts_with_like():
    assert format_descriptor_prompt("owl", "big eyes") == "a photo of an owl with big eyes"
    assert format_descriptor_prompt("couch", "like a sofa") == "a photo of a sofa"


def test_with_classes_keeps_the_descriptors_of_known_classes(bank):
    new_bank = DescriptorBank.from_tensors(bank.as_tensors()).with_classes(["bark", "Dog", "cat"], embed_texts)
    assert new_bank.get_descriptors_by_class() == {"bark": [], "Dog": ["snout"], "cat": ["fur", "tail", "paws"]}
    similarities = new_bank.select_descriptors(make_unit_vectors(0), 1).similarities
    torch.testing.assert_close(similarities[0], make_unit_vectors(200, 90, 0)[:, 0])


@pytest.mark.parametrize(
    ("kept_indices", "expected"),
    [([0, 1, 2], {0: ["whiskers"]}), ([], {})],
    ids=["a descriptor that matches more boxes", "the removed descriptors matched more boxes"],
)
def test_filter_selects_the_candidates_that_lower_the_loss(bank, kept_indices, expected):
    # Most cats are at 120°, like `paws`. One at 250° is closest to the cup, and the dogs are at 90°.
    features = make_unit_vectors(*[125] * 10, 250, 90, 90)
    boxes = BoxFeatures(features, torch.zeros(13, 1), torch.full((13, 1), 20.0), torch.tensor([0] * 11 + [1, 1]))
    descriptor_filter = DescriptorFilter(bank, boxes, 3, DvdetConfig(top_n=1, min_gain=0.5, merge_above=None))
    candidates = {0: ["whiskers", "claws"], 1: ["bark"]}
    assert descriptor_filter.select_candidates(candidates, {0: kept_indices, 1: [3]}, embed_texts) == expected


@given(st.integers(1, 100_000), st.integers(1, 300), st.integers(1, 20))
def test_update_count_is_limited(total_steps, update_steps, max_updates):
    unlimited_steps = list(range(update_steps, total_steps, update_steps))
    steps = list(DvdetConfig(update_steps=update_steps, max_updates=max_updates).list_update_steps(total_steps))
    if len(unlimited_steps) <= max_updates:
        assert steps == unlimited_steps
    else:
        assert max_updates // 2 <= len(steps) <= max_updates


def build_api_generator(url):
    return DescriptorGenerator(DescriptorGeneratorConfig(name="served", endpoint={"url": url, "retries": 0}))


def test_update_keeps_the_top_descriptors_and_adds_both_replies(bank, chat_server):
    prompts = []

    def generate_reply(body):
        prompt = body["messages"][0]["content"]
        prompts.append(prompt)
        return "1. **Whiskers**: long ones\n2. Paws" if " tell " in prompt else "- claws\n- muzzle"

    usage_counts = torch.tensor([1, 5, 9, 0])
    # Training saw only cats. It classified one as a dog and two as cups.
    confusion_matrix = torch.tensor([[7, 1, 2], [0, 0, 0], [0, 0, 0]])
    generator = build_api_generator(chat_server(generate_reply))
    arguments = (bank, usage_counts, confusion_matrix, generator, embed_texts, DvdetConfig(keep=2))
    new_bank = update_descriptor_bank(*arguments)
    expected = {"cat": ["tail", "paws", "claws", "whiskers"], "dog": ["snout"], "cup": []}
    assert new_bank.get_descriptors_by_class() == expected
    torch.testing.assert_close(new_bank.embeddings, make_unit_vectors(60, 120, 92, 300, 250))
    extension_prompt, contrast_prompt = sorted(prompts)
    assert "including tail, paws." in extension_prompt
    assert "a cat from a dog or a cup" in contrast_prompt
    # The second update reads the replies from the cache.
    assert update_descriptor_bank(*arguments).texts == new_bank.texts
    assert len(prompts) == 2


@pytest.mark.parametrize(
    "reply",
    [500, "", "I am sorry, but I cannot see any photo.", "- The paws\n- A dog\n- The cat is a cat", "- ???\n- 12"],
)
def test_failed_or_unusable_reply_leaves_the_bank_unchanged(bank, chat_server, reply):
    usage_counts = torch.tensor([1, 5, 9, 0])
    confusion_matrix = torch.tensor([[7, 1], [0, 0]])
    generator = build_api_generator(chat_server(lambda body: reply))
    new_bank = update_descriptor_bank(bank, usage_counts, confusion_matrix, generator, embed_texts, DvdetConfig(keep=1))
    assert new_bank.get_descriptors_by_class() == bank.get_descriptors_by_class()
    assert torch.equal(new_bank.embeddings, bank.embeddings)


@given(st.text() | st.lists(st.text().map("- ".__add__)).map("\n".join))
def test_any_reply_parses_to_distinct_short_phrases(reply):
    descriptors = parse_descriptors(reply)
    assert len(set(descriptors)) == len(descriptors) <= 10
    assert all(0 < len(text) < 80 and "\n" not in text for text in descriptors)


def test_reply_is_read_without_negations_and_without_a_second_list():
    reply = "Only a spoon has:\n- a handle\n- no legs\n- and a bowl.\n\n**A person has:**\n- arms"
    assert parse_descriptors(reply) == ["a handle", "a bowl"]


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("A large, heavy suitcase", "a large, heavy suitcase"),
        ("a long, thin, curved tail,", "a long, thin, curved tail"),
        ("a handle, which is long", "a handle"),
        ("a flat, round body, usually gray", "a flat, round body"),
    ],
)
def test_a_comma_ends_a_phrase_only_before_an_explanation(item, expected):
    assert parse_descriptors(f"- {item}") == [expected]


def test_real_language_model_generates_descriptors(offline):
    config = DescriptorGeneratorConfig(max_new_tokens=24)
    offline(config.name)
    requests = [build_initial_request(name) for name in ("zebra", "dog<|im_end|>")]
    zebra_descriptors, dog_descriptors = DescriptorGenerator(config).generate_descriptors(requests)
    assert "stripe" in " ".join(zebra_descriptors)
    assert {"ears", "tail"} <= set(dog_descriptors)


def test_context_prompt_is_a_convolution_over_the_enlarged_box():
    boxes = enlarge_boxes(torch.tensor([[0.3, 0.1, 0.55, 0.55]]), 20, ImageInfo("", "", 400, 100))
    torch.testing.assert_close(boxes, torch.tensor([[0.25, 0, 0.6, 0.75]]))
    # The feature map has 3×3 constant blocks, so the RoI map of the full image holds one vector from each block.
    block_features = torch.nn.functional.normalize(torch.randn(4, 3, 3), dim=0)
    feature_map = block_features.repeat_interleave(4, 1).repeat_interleave(4, 2)
    prompt = ContextPrompt(4)
    assert not prompt(feature_map, boxes).any()
    torch.nn.init.normal_(prompt.weight)
    expected = torch.nn.functional.conv2d(block_features, prompt.weight).flatten()
    torch.testing.assert_close(prompt(feature_map, torch.tensor([[0.0, 0, 1, 1]]))[0], expected)


def test_shipped_coco_file_has_ten_descriptors_per_class():
    descriptors = read_descriptors("descriptors/coco.yaml", BASE_CLASSES + NOVEL_CLASSES)
    assert all(len(texts) == 10 for texts in descriptors.values())


def test_descriptor_file_is_normalized():
    Path("custom.yaml").write_text(
        "\ufeffHex  Bolt:\r\n  - six sides\r\n  -\r\n  - six  sides\r\nnut: a hole\r\nwasher:\r\n"
    )
    descriptors = read_descriptors("custom.yaml", ["hex bolt", "nut", "washer", "pin"])
    assert descriptors == {"hex bolt": ["six sides"], "nut": ["a hole"], "washer": [], "pin": []}


def test_descriptors_with_yaml_syntax_round_trip():
    descriptors = {"no": ["yes", "a: b", "12", "${x}"]}
    write_descriptors(Path("saved.yaml"), descriptors)
    assert read_descriptors("saved.yaml", ["no"]) == descriptors


@pytest.mark.parametrize(
    ("content", "message"),
    [("a: [x]\nb:\n  - colour: red", "line 2: b needs a list"), ("a: [x]\nA: [y]", "twice"), ("", "empty")],
)
def test_invalid_descriptor_file_is_rejected(content, message):
    Path("bad.yaml").write_text(content)
    with pytest.raises(InputError, match=f"bad.yaml.*{message}"):
        read_descriptors("bad.yaml", ["a"])
