"""The `export` command: an export gives the tested answers, in transformers and in detinfuse."""

import re
from pathlib import Path

import pytest
import stock
from PIL import Image
from safetensors.torch import load_file
from scenes import read_lines

from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.utils import InputError

# The modules of the llava-hf checkpoints. The encoder's and the decoder's layers are reduced to their parent.
HUB_LLAVA_PREFIXES = {
    "language_model.lm_head",
    "language_model.model",
    "language_model.model.embed_tokens",
    "language_model.model.norm",
    "multi_modal_projector.linear_1",
    "multi_modal_projector.linear_2",
    "vision_tower.vision_model.embeddings",
    "vision_tower.vision_model.embeddings.patch_embedding",
    "vision_tower.vision_model.embeddings.position_embedding",
    "vision_tower.vision_model.encoder",
    "vision_tower.vision_model.post_layernorm",
    "vision_tower.vision_model.pre_layrnorm",
}


def read_answers(test_directory):
    return [record["text"] for record in read_lines(Path(test_directory, "predictions/custom.jsonl"))]


@pytest.mark.parametrize(
    ("variant", "is_merged"),
    [
        ("llava", False),
        ("llava", True),
        ("qwen", False),
        ("rbi", True),
        ("projector", False),
        ("small_smolvlm", True),
        ("nf4_dora", False),
        ("nf4_dora", True),
        ("int8_rbi", True),
    ],
)
def test_an_export_gives_the_answers_of_test_in_transformers(cli, recipe, rbi, model, table, variant, is_merged):
    if variant == "rbi":
        fit_flags = ["--config", rbi]
    elif variant == "int8_rbi":
        fit_flags = ["--config", rbi, "--model.quantization", "int8"]
    elif variant == "nf4_dora":
        fit_flags = ["--config", recipe, "--model.quantization", "nf4", "--model.lora.use_dora", "true"]
    elif variant == "projector":
        fit_flags = ["--config", recipe, "--training.projector_lr", 0.01]
    else:
        fit_flags = ["--config", recipe, "--model.name", model(variant)]
    export_flags = ["--merged"] if is_merged else []
    cli("fit", *fit_flags, "--out", "run")
    cli("test", "--run", "run", "--out", "run")
    cli("export", "--run", "run", "--out", "exported", *export_flags)
    Path("run").rename("moved")

    model_card = Path("exported/README.md").read_text()
    loading_code = model_card.partition("```python\n")[2].partition("\ncontent =")[0]
    namespace = {"EXPORT_DIRECTORY": "exported"}
    exec(loading_code, namespace)
    processor = namespace["processor"]
    # In eval mode, bitsandbytes computes in bf16 on some CPUs.
    namespace["model"].train(variant == "nf4_dora")
    if variant.endswith("rbi"):
        prefixes = {re.sub(r"\.layers\..*|\.\w+$", "", name) for name in load_file("exported/model.safetensors")}
        assert prefixes == HUB_LLAVA_PREFIXES
    instruction = re.search(r"short answer *\| (.*?) *\|", model_card)[1]
    assert instruction == ("Give a very brief answer." if variant == "small_smolvlm" else SHORT_ANSWER_INSTRUCTION)
    for record in read_lines(Path("moved/predictions/custom.jsonl")):
        prompt = record["prompt"].replace(SHORT_ANSWER_INSTRUCTION, instruction)
        content = [{"type": "image"}, {"type": "text", "text": f"{record['detections']}\n{prompt}".lstrip()}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(table.parent / record["image"])], return_tensors="pt")
        assert stock.generate_answer(namespace["model"], processor, inputs, 6) == record["text"]

    cli("test", "--run", "exported", "--benchmark", f"custom={table}", "--out", "retested")
    assert read_answers("retested") == read_answers("moved")
    assert "| custom |" in model_card
    assert str(table) not in Path("exported/config.yaml").read_text()
    with pytest.raises(InputError, match="frame: was image"):
        cli("ask", table.parent / "images/1.png", "Why?", "--run", "exported", "--detection.frame", "padded")
