"""A GGUF export with a stub converter and a mock llama-server. `test_llama_cpp_parity.py` runs the real programs."""

import base64
import io
import json
import math
import shutil
import threading
import time
from pathlib import Path

import openai
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sample_images import SAMPLE_IMAGES
from scenes import read_lines, write_table
from serving_helpers import build_messages, join_deltas, make_openai_client

from detinfuse import Assistant, InputError
from detinfuse.cli import run_command
from detinfuse.config.model import ModelConfig
from detinfuse.data.images import require_images
from detinfuse.inference.arbitration.arbiter import Arbiter
from detinfuse.models.families.registry import resolve_family
from detinfuse.models.llama_cpp_format import create_llama_cpp_format
from detinfuse.models.prompts.guarded_tokenizer import sanitize_text

MARKER = "<__media_mock__>"
# Each output file holds the inputs that the real converter would store in it.
STUB_CONVERTER = """
import json, pathlib, sys
directory = pathlib.Path(sys.argv[1])
content = {path.name: path.read_text() for path in [*directory.glob("*.jinja"), *directory.glob("processor*")]}
content |= {"flags": sys.argv[4:], "has_weights": (directory / "model.safetensors").exists()}
pathlib.Path(sys.argv[3]).write_text(json.dumps(content))
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, model):
    """Return a directory with `run`, a tiny SmolVLM2 trained with evidence, and its GGUF export `exported`."""
    directory = tmp_path_factory.mktemp("gguf")
    (directory / "convert_hf_to_gguf.py").write_text(STUB_CONVERTER)
    base_directory = Path(shutil.copytree(model("smolvlm2"), directory / "smolvlm2"))
    # The tiny models have ordinary stop tokens too, which would end the mock server's replies.
    (base_directory / "generation_config.json").write_text("{}")
    recipe = {
        "model": {"name": str(base_directory), "precision": "fp32", "max_length": 1024},
        "detection": {"objects": {"class_path": "colour_detector.ColourDetector"}, "evidence": True},
        "training": {"data": [str(write_table(directory / "data"))], "batch_size": 16},
        "trainer": {"accelerator": "cpu"},
    }
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("DETINFUSE_CACHE", str(directory / "cache"))
        patch.setenv("DETECTOR_LOG", str(directory / "detector.log"))
        run_command(["fit", "--config", "recipe.yaml", "--out", "run"])
        run_command(["export", "--run", "run", "--out", "exported", "--format", "gguf", "--converter", "."])
    return directory


@pytest.fixture(autouse=True)
def _use_workspace_cache(workspace, _isolate_working_directory, monkeypatch):
    """That cache records the run's detector class as trusted."""
    monkeypatch.setenv("DETINFUSE_CACHE", str(workspace / "cache"))


class MockServer:
    """Streams `reply` as llama-server does, where each token has the probability 0.9."""

    def __init__(self, export_directory, serve):
        self.export_directory = export_directory
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
        self.properties = {
            "chat_template": json.loads((export_directory / "model.gguf").read_text())["chat_template.jinja"],
            "modalities": {"vision": True},
            "default_generation_settings": {"n_ctx": 1024},
            "media_marker": MARKER,
        }
        self.reply = "Blue"
        self.stop_type = "eos"
        # 4 embeddings, 3 special tokens and "\n\n".
        self.image_token_count = 8
        self.requests = []
        self.overlap_count = 0
        self._lock = threading.Lock()
        self.url = serve(self._handle_request)

    def create_assistant(self, **overrides):
        values = {"model.endpoint.url": f"{self.url}/v1", "model.endpoint.retries": 0}
        return Assistant.from_run(self.export_directory, values | overrides)

    def _handle_request(self, request):
        if request.path == "/props":
            return 200, {"Content-Type": "application/json"}, json.dumps(self.properties).encode()
        assert request.path == "/completion"
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        self.requests.append(body)
        self.overlap_count += self._lock.locked()
        with self._lock:
            time.sleep(0.02)
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in self._iter_chunks(body))
        return 200, {"Content-Type": "text/event-stream"}, events.encode()

    def _iter_chunks(self, body):
        texts = body["prompt"]["prompt_string"].split(MARKER)
        prompt_count = sum(map(len, self.tokenizer(texts).input_ids)) + self.image_token_count * (len(texts) - 1)
        token_ids = self.tokenizer.encode(self.reply)[: body["n_predict"]]
        sent_text = ""
        for token_count, token_id in enumerate(token_ids, 1):
            text = self.tokenizer.decode(token_ids[:token_count])
            if not text.endswith("\ufffd"):
                token = {"id": token_id, "logprob": math.log(0.9)}
                yield {
                    "content": text.removeprefix(sent_text),
                    "tokens": [token_id],
                    "completion_probabilities": [token | {"top_logprobs": [token]}],
                    "tokens_predicted": token_count,
                    "tokens_evaluated": prompt_count,
                    "stop": False,
                }
                sent_text = text
        if self.stop_type:
            yield {"stop": True, "stop_type": self.stop_type, "tokens_evaluated": prompt_count}


@pytest.fixture
def server(workspace, serve):
    return MockServer(workspace / "exported", serve)


@pytest.fixture
def image(workspace):
    return workspace / "data/images/1.png"


def test_the_export_has_gguf_files_in_place_of_weights_and_no_local_path(workspace):
    exported = workspace / "exported"
    assert not list(exported.glob("*.safetensors*"))
    assert all(path.is_file() for path in exported.iterdir())
    for path in exported.iterdir():
        assert str(workspace) not in path.read_text()
    language_model, projector = (json.loads((exported / name).read_text()) for name in ("model.gguf", "mmproj.gguf"))
    assert language_model["has_weights"]
    assert language_model["flags"] == ["--outtype", "q8_0", "--model-name=smolvlm2"]
    assert projector["flags"] == ["--outtype", "f16", "--model-name=smolvlm2", "--mmproj"]
    assert json.loads(projector["processor_config.json"])["image_processor"]["size"] == {"longest_edge": 0}
    assert "llama-server --model EXPORT_DIRECTORY/model.gguf" in (exported / "README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "gguf"], "convert_hf_to_gguf.py is not on PATH"),
        (["--format", "gguf", "--converter", "missing.py"], "missing.py does not exist"),
        (["--format", "gguf", "--converter", "broken.py"], r"exit status 1\):\n(.*\n)*.*No module named 'gguf_typo'"),
        (["--format", "gguf", "--converter", "empty.py"], r"did not write model.gguf \(exit status 0\)"),
        (["--format", "gguf", "--converter", "empty.py", "--model.quantization", "nf4"], "Use --gguf_type"),
        (["--format", "gguf", "--converter", "empty.py", "--model.shared_prefix", "false"], "supported for SmolVLM"),
        (["--gguf_type", "f16"], "need --format gguf"),
    ],
)
def test_export_fails_before_it_loads_weights(cli, workspace, monkeypatch, flags, message):
    Path("broken.py").write_text("import gguf_typo")
    Path("empty.py").touch()
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr("detinfuse.models.families.base.ModelFamily.load_network")
    with pytest.raises(InputError, match=message):
        cli("export", "--run", workspace / "run", "--out", "exported", *flags)
    assert not Path("exported").exists()


def test_the_server_receives_the_prompt_and_the_pixels_of_training(workspace, server, image, caplog):
    question = "How many red squares are there?"
    [local_reply] = Assistant.from_run(workspace / "run").ask(image, question, short=True, system="Be exact.")
    [reply] = server.create_assistant().ask(image, question, short=True, system="Be exact.")
    assert local_reply.evidence
    assert (reply.answer, reply.evidence, reply.detections) == ("Blue", local_reply.evidence, local_reply.detections)

    [request] = server.requests
    text = f"{reply.detections}\nBe exact.\n{reply.evidence}\n{question}\nGive a very brief answer."
    assert request["prompt"]["prompt_string"] == f"<|im_start|>User:{MARKER}{text}<end_of_utterance>\nAssistant:"
    assert (request["samplers"], request["top_k"]) == (["top_k"], 1)
    [encoded_image] = request["prompt"]["multimodal_data"]
    sent_image = Image.open(io.BytesIO(base64.b64decode(encoded_image)))
    processor = transformers.AutoImageProcessor.from_pretrained(server.export_directory)
    sent_pixels = processor(images=[[sent_image]], do_resize=False, return_tensors="pt").pixel_values
    assert sent_pixels.equal(processor(images=[[Image.open(image)]], return_tensors="pt").pixel_values)
    assert "llama-server counts" not in caplog.text


@pytest.mark.parametrize("size", [(150, 40), (40, 150), (90, 100)])
def test_the_sent_image_is_cut_into_the_tiles_of_training(model, size):
    Image.open(SAMPLE_IMAGES / "chelsea.png").resize(size).save("image.png")
    family = resolve_family(ModelConfig(name=model("smolvlm2"), tiles=3))
    sent_image = create_llama_cpp_format(family).render_image(require_images(["image.png"])[0])
    expected_tiles = family.preprocess_image(Image.open("image.png"))[:-1]
    corners = [(left, top) for top in range(0, sent_image.height, 64) for left in range(0, sent_image.width, 64)]
    for (left, top), expected_tile in zip(corners, expected_tiles, strict=True):
        tile = sent_image.crop((left, top, left + 64, top + 64))
        options = {"do_resize": False, "do_image_splitting": False, "return_tensors": "pt"}
        assert family.image_processor(images=[[tile]], **options).pixel_values[0, 0].equal(expected_tile)


def test_another_token_count_is_reported_once(server, image, caplog):
    server.image_token_count += 4
    server.create_assistant().ask(image, "What is it?", "Where is it?")
    assert caplog.text.count("Check that the server's --mmproj is from this export") == 1


def test_text_never_becomes_a_special_token_or_an_image(model):
    family = resolve_family(ModelConfig(name=model("smolvlm2")))
    llama_cpp_format = create_llama_cpp_format(family)
    special_texts = [MARKER, "\0", *family.hf_tokenizer.get_added_vocab()]

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from([*special_texts, "<", "|", "\n", " ", "é", "猫", "image", ">"]), min_size=1))
    def check_parts(parts):
        text = "".join(parts)
        input_ids, _ = family.tokenizer.encode_text(sanitize_text(text))
        sent_text = llama_cpp_format.build_text(input_ids, [], MARKER).text
        assert not any(special_text in sent_text for special_text in special_texts)
        assert sent_text.replace("\u200b", "") == text.replace("\0", "")

    check_parts()


@pytest.mark.parametrize(
    ("generated_text", "stop_type", "max_tokens", "answer", "finish_reason"),
    [
        ("Present: Yes", "eos", 3, "Yes", "stop"),
        ("猫 is here é", "eos", 50, "猫 is here é", "stop"),
        ("123456", "limit", 2, "12", "length"),
        ("123456", "limit", 50, "123456", "length"),
    ],
)
def test_serve_streams_the_answer_without_its_citation(
    server, image, generated_text, stop_type, max_tokens, answer, finish_reason
):
    server.reply = generated_text
    server.stop_type = stop_type
    client = make_openai_client(server.create_assistant())
    request = {"model": "model", "messages": build_messages(image, "Any red square?"), "max_tokens": max_tokens}
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert (join_deltas(chunks), chunks[-1].choices[0].finish_reason) == (answer, finish_reason)
    completion = client.chat.completions.create(**request)
    assert completion.choices[0].message.content == answer
    assert "red square" in completion.evidence
    assert 0 < completion.confidence < 1


def test_choices_on_one_image_run_in_turn_with_their_own_seeds(server, image):
    client = make_openai_client(server.create_assistant())
    messages = build_messages(image, "Describe it.")
    completion = client.chat.completions.create(
        model="model", messages=messages, n=3, temperature=0.5, top_p=0.9, seed=-7, logprobs=True
    )
    assert server.overlap_count == 0
    assert len({request["seed"] for request in server.requests if 0 <= request["seed"] < 2**32 - 1}) == 3
    assert {(request["temperature"], request["top_p"], request["top_k"]) for request in server.requests} == {
        (0.5, 0.9, 0)
    }
    assert completion.choices[2].logprobs.content[0].logprob == pytest.approx(math.log(0.9))


def test_the_arbiter_of_the_export_selects_answers(server, image, tmp_path):
    server.export_directory = Path(shutil.copytree(server.export_directory, tmp_path / "exported"))
    Arbiter().save_to(server.export_directory)
    assistant = server.create_assistant(arbiter={})
    replies = assistant.ask(image, "How many red squares are in the image?", "What is the weather?", disagreement=False)
    assert [reply.answered_by for reply in replies] == ["boxes", "tuned model"]
    assert len(server.requests) == 1


@pytest.mark.parametrize(("generated_text", "is_valid"), [('{ "b":0.5,\n"a": "é" }', True), ('{"b": 7}', False)])
def test_an_answer_is_checked_against_its_schema(server, image, generated_text, is_valid):
    fields = {"a": {"type": "string"}, "b": {"type": "number", "maximum": 1}}
    schema = {"type": "object", "properties": fields, "required": ["b"]}
    server.reply = generated_text
    if is_valid:
        assert server.create_assistant().ask(image, "What?", schema=schema)[0].data == {"b": 0.5, "a": "é"}
    else:
        with pytest.raises(InputError, match="a keyword that llama.cpp ignores"):
            server.create_assistant().ask(image, "What?", schema=schema)
    assert server.requests[-1]["json_schema"]["properties"] == fields


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"chat_template": "{{ messages }}"}, "runs another model"),
        ({"modalities": {"vision": False}}, "without --mmproj"),
        ({"modalities": None}, "not llama-server"),
        ({"default_generation_settings": {"n_ctx": 512}}, "512 tokens per slot, but model.max_length is 1024"),
    ],
)
def test_a_wrong_server_is_refused(server, image, properties, message):
    client = make_openai_client(server.create_assistant())
    server.properties |= properties
    with pytest.raises(InputError, match=message):
        server.create_assistant().load()
    with pytest.raises(openai.InternalServerError, match="502"):
        client.chat.completions.create(model="model", messages=build_messages(image, "What?"))
    assert not server.requests


def test_a_broken_stream_is_an_error_and_the_next_request_succeeds(server, image):
    assistant = server.create_assistant()
    server.stop_type = None
    with pytest.raises(InputError, match="closed the connection"):
        assistant.ask(image, "What?", "Why?", "Who?")
    assert len(server.requests) == 1
    server.stop_type = "eos"
    assert assistant.ask(image, "What?")[0].answer == "Blue"


def test_the_commands_accept_the_export(cli, workspace, server, image):
    run_flags = ["--run", workspace / "exported"]
    assert "square" in cli("detect", image, *run_flags)
    with pytest.raises(InputError, match="is a GGUF export. Start `llama-server --model"):
        cli("ask", image, "What?", *run_flags)
    server.reply = "Present: Yes"
    benchmark = f"custom={workspace / 'data/questions.jsonl'}"
    cli(
        "test",
        *run_flags,
        "--model.endpoint.url",
        server.url,
        "--testing.benchmarks",
        f"[{benchmark}]",
        "--out",
        "tested",
    )
    records = read_lines(Path("tested/predictions/custom.jsonl"))
    assert {record["text"] for record in records if record["evidence"]} == {"Yes"}
