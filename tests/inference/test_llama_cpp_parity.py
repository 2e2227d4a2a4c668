"""Tiny models give the same probabilities through llama.cpp's real converter and server as in detinfuse."""

import json
import runpy
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import transformers
from environment import find_free_port
from PIL import Image, ImageFilter
from sample_images import SAMPLE_IMAGES
from serving_helpers import build_messages, make_openai_client

from detinfuse import Assistant, InputError
from detinfuse.models.families.smolvlm import SmolVlm
from detinfuse.tools.export import gguf

PROGRAMS = ("llama-server", "convert_hf_to_gguf.py")
START_TIMEOUT_SECONDS = 120

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"{' or '.join(PROGRAMS)} is not on the PATH"),
]


@pytest.fixture(autouse=True)
def _convert_in_process(monkeypatch):
    """Spare each of the converter's three runs the import of PyTorch."""

    def run_script(command, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", list(map(str, command[1:])))
            patch.syspath_prepend(Path(command[1]).resolve().parent)
            runpy.run_path(str(Path(command[1]).resolve()), run_name="__main__")
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr(gguf, "subprocess", SimpleNamespace(run=run_script))


def write_convertible_model(model, name):
    """Write a variant of the tiny model `name` that the converter accepts, and return its directory."""
    processor = transformers.AutoProcessor.from_pretrained(model(name))
    config = transformers.AutoConfig.from_pretrained(model(name))
    if name == "small_smolvlm":
        config.text_config.architectures = ["VLlama3ForCausalLM"]
    else:
        # The converter refuses a vocabulary that it does not know, and numbers the projector's layers up to `depth`.
        config.vision_config.depth = 4
        tokenizer = transformers.AutoTokenizer.from_pretrained(model("small_smolvlm"), eos_token="<|im_end|>")
        tokenizer.add_tokens(list(processor.tokenizer.get_added_vocab()), special_tokens=True)
        for role in ("vision_start", "vision_end", "image", "video"):
            token = processor.tokenizer.convert_ids_to_tokens(getattr(config, f"{role}_token_id"))
            setattr(config, f"{role}_token_id", tokenizer.convert_tokens_to_ids(token))
        config.text_config.update({"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
        processor.tokenizer = tokenizer
    if name == "qwen":
        config.vision_config.fullatt_block_indexes = [1, 3]
    transformers.set_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config)
    network.save_pretrained(name)
    processor.save_pretrained(name)
    return Path(name).absolute()


@contextmanager
def start_llama_server(export_directory):
    """Yield an assistant for `export_directory`, once a llama-server that computes in fp32 has loaded it."""
    port = find_free_port()
    command = [
        "llama-server",
        "--model",
        f"{export_directory}/model.gguf",
        "--mmproj",
        f"{export_directory}/mmproj.gguf",
    ]
    command += ["--port", port, "--threads", "1", "--ctx-size", "2048", "--parallel", "1", "--no-warmup"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    assistant = Assistant.from_run(
        export_directory, {"model.endpoint.url": f"http://127.0.0.1:{port}", "testing.max_new_tokens": 64}
    )
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(InputError):
                    assistant.load()
                    break
            yield assistant
        finally:
            server.kill()


def request_first_token(assistant, messages):
    """Return the log probabilities of the most likely first tokens, by their bytes."""
    completion = make_openai_client(assistant).chat.completions.create(
        model="model", messages=messages, max_tokens=1, logprobs=True, top_logprobs=20
    )
    return {bytes(token.bytes): token.logprob for token in completion.choices[0].logprobs.content[0].top_logprobs}


@pytest.mark.parametrize(("name", "tiles"), [("small_smolvlm", 1), ("small_smolvlm", 2), ("qwen", 1), ("qwen3_vl", 1)])
def test_llama_server_gives_the_probabilities_of_the_run(cli, recipe, model, monkeypatch, caplog, name, tiles):
    model_directory = write_convertible_model(model, name)
    fit_flags = ["--model.name", model_directory, "--model.tiles", tiles, "--model.max_image_tokens", 48]
    cli("fit", "--config", recipe, *fit_flags, "--trainer.max_steps", 1, "--training.batch_size", 1, "--out", "run")
    cli("export", "--run", "run", "--out", "exported", "--format", "gguf", "--gguf_type", "f32")
    for path in Path("exported").iterdir():
        assert str(Path.cwd().parent).encode() not in path.read_bytes()

    image = Image.open(SAMPLE_IMAGES / "chelsea.png")
    if tiles > 1:
        # llama.cpp scales the thumbnail with another filter, whose effect is smaller on a blurred image.
        image = image.filter(ImageFilter.GaussianBlur(8))
    image.save("wide.png")
    image.crop((100, 0, 230, 300)).save("tall.png")
    [wide_message] = build_messages(Path("wide.png"), "What is this?")
    [tall_message] = build_messages(Path("tall.png"), "Which is larger?")
    conversations = [
        [wide_message, {"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Où est-il?"}],
        [{"role": "user", "content": wide_message["content"][:1] + tall_message["content"]}],
        [{"role": "user", "content": "What is a cat?"}],
    ]
    schema = {"type": "object", "properties": {"size": {"enum": ["big", "small"]}}, "required": ["size"]}
    with start_llama_server("exported") as assistant:
        actual = [request_first_token(assistant, messages) for messages in conversations]
        [reply] = assistant.ask("wide.png", "What is this?", schema=schema)
    jsonschema.validate(json.loads(reply.answer), schema)
    assert "llama-server counts" not in caplog.text

    if name == "small_smolvlm" and tiles == 1:
        # The one token that llama.cpp adds.
        monkeypatch.setattr(SmolVlm, "image_markup", f"\n\n{SmolVlm.image_markup}")
    local_assistant = Assistant.from_run("run")
    for messages, logprobs in zip(conversations, actual, strict=True):
        expected = dict(list(request_first_token(local_assistant, messages).items())[:5])
        assert {token: logprobs.get(token) for token in expected} == pytest.approx(expected, abs=0.05)
