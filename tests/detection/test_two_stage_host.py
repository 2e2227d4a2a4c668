"""DVDet's two-stage host: its region encoder against transformers, its proposals, and its background classes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sample_images import SAMPLE_IMAGES
from scenes import draw_scene

from detinfuse import load_config
from detinfuse.config.ov_coco import BASE_CLASSES, NOVEL_CLASSES
from detinfuse.data.images import load_image
from detinfuse.detection.dvdet.clip_encoder import ClipEncoder, compute_crop_boxes
from detinfuse.detection.dvdet.proposals import list_background_classes, resolve_proposals
from detinfuse.detection.dvdet.serialization import build_host
from detinfuse.utils import InputError


@pytest.fixture
def host_flags(model):
    """Flags for dvdet_host.yaml with a tiny CLIP, whose proposals are a scene's squares."""
    flags = ["--config", "dvdet_host.yaml", "--dvdet.host.model", model("clip_with_text"), "--dvdet.host.crop_size", 28]
    return [*flags, "--dvdet.host.proposals.class_path", "colour_detector.ColourDetector"]


@pytest.mark.parametrize("name", ["clip_with_text", "siglip"])
def test_crop_and_text_embeddings_match_transformers(model, name):
    image = load_image(SAMPLE_IMAGES / "coffee.png").resize((56, 56))
    texts = ["a photo of a cup", "spoon"]
    processor = transformers.AutoProcessor.from_pretrained(model(name))
    inputs = processor(text=texts, images=image, padding="max_length", max_length=77, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(model(name))(**inputs)

    embeddings = ClipEncoder(Path(model(name)), "cpu").embed_crops(image, torch.tensor([[0.0, 0, 1, 1]]), 56)
    torch.testing.assert_close(torch.nn.functional.normalize(embeddings), expected.image_embeds, atol=1e-4, rtol=0)
    settings = {"dvdet.host.model": model(name), "dvdet.host.crop_size": 28}
    settings["dvdet.host.proposals.class_path"] = "colour_detector.ColourDetector"
    config = load_config("dvdet_host.yaml", settings=settings).dvdet
    computing_host, reading_host = (build_host(config, [], 1, "cpu") for _ in range(2))
    reading_host.get_text_encoder = None
    for host in (computing_host, reading_host):
        torch.testing.assert_close(host.embed_texts(texts), expected.text_embeds, atol=1e-4, rtol=0)


def test_siglip_patch_embedding_is_its_head_applied_to_one_patch(model):
    image = load_image(SAMPLE_IMAGES / "coffee.png").resize((56, 56))
    vision_model = transformers.AutoModel.from_pretrained(model("siglip")).vision_model
    inputs = transformers.AutoImageProcessor.from_pretrained(model("siglip"))(image, return_tensors="pt")
    expected = vision_model.head(vision_model(**inputs).last_hidden_state.transpose(0, 1))
    feature_map = ClipEncoder(Path(model("siglip")), "cpu").compute_feature_map(image)
    torch.testing.assert_close(feature_map.flatten(1).T, expected, atol=1e-4, rtol=1e-4)


@given(st.lists(st.floats(-0.2, 1.2), min_size=4, max_size=4), st.integers(1, 5000), st.integers(1, 5000))
def test_crop_contains_its_box_and_is_inside_the_image(coordinates, width, height):
    box = torch.tensor(coordinates).view(2, 2).sort(0).values
    image_sides = torch.tensor([width, height])
    top_left, bottom_right = compute_crop_boxes(box.view(1, 4), (width, height)).view(2, 2)
    pixel_box = box.clamp(0, 1) * image_sides
    assert ((top_left >= 0) & (top_left < bottom_right) & (bottom_right <= image_sides)).all()
    assert (top_left <= pixel_box[0]).all() and (pixel_box[1] <= bottom_right).all()


def test_image_without_proposals_has_no_boxes(cli, host_flags):
    flags = [*host_flags, "--detection.objects.threshold", 0.05, "--detection.objects.init_args.classes", "[a, b]"]
    paths = [draw_scene(Path(f"{scene_index}.png"), scene_index) for scene_index in (0, 2)]
    # The second command reads the first one's features, and computes other scores from them.
    for classes_per_box in (1, 2):
        output = cli("detect", *paths, *flags, "--dvdet.classes_per_box", classes_per_box, "--json")
        assert [len(json.loads(line)["objects"]) for line in output.splitlines()] == [0, 2 * classes_per_box]


def test_unsuitable_model_is_refused_before_any_weights_are_loaded(cli, host_flags, model, monkeypatch):
    directory = shutil.copytree(model("language_model"), Path("language_model").absolute())
    (directory / "model.safetensors").write_bytes(b"not weights")
    monkeypatch.setattr("colour_detector.ColourDetector.load", None)
    path = draw_scene(Path("scene.png"), 1)
    with pytest.raises(InputError, match="language_model has the model type 'llama', but 'clip' or 'siglip' is"):
        cli("detect", path, *host_flags, "--dvdet.host.model", directory)
    with pytest.raises(InputError, match="crop_size is 30, which is not a multiple of the patch size of .*, 14"):
        cli("detect", path, *host_flags, "--dvdet.host.crop_size", 30)


def test_classes_that_detr_lacks_get_open_set_proposals():
    config = load_config("dvdet_host.yaml").dvdet.host
    coco_classes = BASE_CLASSES + NOVEL_CLASSES
    assert resolve_proposals(config, coco_classes) == resolve_proposals(config, ["Dogs", "sofa"]) == config
    background_classes = list_background_classes(config, coco_classes)
    assert len(background_classes) == 80 - 65 and "traffic light" in background_classes

    proposals = resolve_proposals(config, ["nut", "dog"]).proposals
    assert proposals.class_path.endswith("OwlVit") and proposals.init_args["classes"] == ["dog", "nut"]
    assert list_background_classes(config, ["nut", "dog"]) == []


@pytest.mark.slow
def test_background_classes_keep_the_real_host_from_labeling_a_cup_as_a_dog(cli, offline):
    config = load_config("dvdet_host.yaml").dvdet.host
    offline(config.model, config.proposals.init_args["model"])
    path = SAMPLE_IMAGES / "coffee.png"

    def detect_labels(class_name, *flags):
        flags += ("--detection.objects.init_args.classes", f"[{class_name}]")
        result = json.loads(cli("detect", path, "--config", "dvdet_host.yaml", *flags, "--json"))
        return {record["label"] for record in result["objects"]}

    assert detect_labels("cup") == {"cup"}
    assert detect_labels("dog") == set()
    assert detect_labels("dog", "--dvdet.host.has_background_classes", "false") == {"dog"}
