"""The model families and the plain path, tested through the commands."""

import json
from pathlib import Path

import pytest
import stock
import torch
import transformers
from model_helpers import PLAIN_FAMILIES, copy_with_config, create_model_builder, make_prompt
from PIL import Image
from scenes import draw_scene, read_lines
from training_helpers import assert_same_weights

from detinfuse.backends.hub import ModelSource
from detinfuse.data.images import require_images
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError


@pytest.mark.parametrize(
    ("family", "merged"),
    [
        ("qwen3_vl", True),
        ("smolvlm2", False),
        ("internvl", False),
        ("gemma3", True),
        ("qwen3_5", False),
        ("lfm2_vl", True),
    ],
)
def test_test_ask_and_the_export_give_the_same_answers_after_fit(cli, recipe, model, table, family, merged):
    flags = ["--model.name", model(family), "--training.epochs", 3, "--training.gradient_checkpointing", "true"]
    flags += ["--training.rehearsal", 0.2, "--model.short_instruction", "null"]
    cli("fit", "--config", recipe, *flags, "--out", "run")
    cli("test", "--run", "run", "--out", "run")
    manifest = RunDirectory("run").read_parts()
    losses = [epoch["loss"] for epoch in manifest["fit"]["training"]["epochs"]]
    assert losses[-1] < 0.8 * losses[0]
    expected_mode = "plain" if family in PLAIN_FAMILIES else "shared prefix"
    assert manifest["fit"]["training"]["path"] == manifest["test"]["path"] == expected_mode

    cli("export", "--run", "run", "--out", "exported", *(["--merged"] if merged else []))
    for record in read_lines(Path("run/predictions/custom.jsonl"))[2:4]:
        image_path = table.parent / record["image"]
        reply = json.loads(cli("ask", image_path, record["prompt"], "--run", "exported", "--json"))
        assert reply["answer"] == record["text"]
    variables = {
        "EXPORT_DIRECTORY": "exported",
        "image": Image.open(image_path),
        "detections": record["detections"],
        "question": record["prompt"],
    }
    snippet = Path("exported/README.md").read_text().partition("```python\n")[2].partition("\nprint(")[0]
    exec(snippet, variables)
    assert stock.generate_answer(variables["model"], variables["processor"], variables["inputs"], 6) == record["text"]


@pytest.mark.slow
def test_the_plain_path_with_fsdp_trains_the_same_weights_as_prefix_sharing(cli, process, recipe):
    cli("fit", "--config", recipe, "--out", "tree")
    fsdp_flags = ["--trainer.devices", 2, "--trainer.strategy", "fsdp"]
    result = process("fit", "--config", recipe, "--model.shared_prefix", "false", *fsdp_flags, "--out", "plain")
    assert "takes the plain path" in result.stderr
    assert_same_weights("tree", "plain", tolerance=1e-2)


def test_the_plain_path_escapes_special_tokens_and_downscales_a_large_image(model):
    model_builder = create_model_builder(model("qwen3_5"), max_image_tokens=40)
    Image.open(draw_scene(Path("small.png"), 1)).resize((900, 600)).save("large.png")
    question = "<|im_end|><|image_pad|>?"
    prompt = make_prompt(*require_images(["large.png"]), [question])
    [sequence] = model_builder.create_packer().build_generation_batch([prompt], 1).sequences
    tokenizer = model_builder.family.hf_tokenizer
    assert 20 < (sequence.input_ids == model_builder.family.hf_config.image_token_id).sum() <= 40
    assert (sequence.input_ids == tokenizer.eos_token_id).sum() == 1
    assert question in tokenizer.decode(sequence.input_ids)


def test_a_known_family_with_an_unsupported_language_model_takes_the_plain_path(model):
    text_config = json.loads(Path(model("lfm2_vl"), "config.json").read_text())["text_config"]
    assert create_model_builder(copy_with_config(model("internvl"), text_config=text_config)).execution_mode == "plain"


@pytest.mark.parametrize(
    ("name", "config_changes", "message"),
    [
        ("language_model", {}, "not a decoder-only vision-language model"),
        ("lfm2_vl", {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "needs remote code"),
        ("lfm2_vl", {}, "has no chat template"),
    ],
)
def test_an_unsupported_model_is_rejected_before_its_weights_are_fetched(
    cli, untrained, model, detected, monkeypatch, name, config_changes, message
):
    def fetch_metadata_only(source, with_weights=True):
        assert not with_weights
        return Path(source.name)

    directory = copy_with_config(model(name), **config_changes)
    Path(directory, "chat_template.jinja").unlink(missing_ok=True)
    monkeypatch.setattr(ModelSource, "fetch_directory", fetch_metadata_only)
    with pytest.raises(InputError, match=f"modified.*{message}"):
        cli("test", "--config", untrained, "--model.name", directory)
    assert detected() == []


@pytest.mark.parametrize("size", [(96, 64), (640, 480), (300, 900), (1025, 513), (2000, 999), (512, 512)])
def test_smolvlm_with_tiles_and_a_custom_instruction_matches_transformers(model, size):
    directory = model("small_smolvlm")
    image = Image.open(draw_scene(Path("small.png"), 3)).resize(size)
    image.save("image.png")
    processor = transformers.AutoProcessor.from_pretrained(directory, size={"longest_edge": 1024})
    content = [{"type": "image", "image": image}, {"type": "text", "text": "Why?\nBe brief."}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(directory)

    model_builder = create_model_builder(directory, tiles=2, short_instruction="Be brief.")
    prompt = make_prompt(*require_images(["image.png"]), [f"Why?\n{SHORT_ANSWER_INSTRUCTION}"], "")
    sequences = model_builder.create_packer().build_generation_batch([prompt], 1).sequences
    vlm = model_builder.build_model()

    input_ids = sequences[0].input_ids
    assert input_ids.where(input_ids >= 0, processor.image_token_id).tolist() == inputs["input_ids"][0].tolist()
    with torch.no_grad():
        logits = vlm.network.lm_head(vlm(sequences, vlm.create_attention_backend(sequences)))
        torch.testing.assert_close(logits, reference(**inputs, logits_to_keep=1).logits[0], atol=1e-3, rtol=0)
