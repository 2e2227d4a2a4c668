"""`test`, `score` and `ask` with a model or a judge behind an OpenAI-compatible endpoint."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import official_layouts
import pytest
import requests
import transformers
from environment import find_free_port
from sample_images import SAMPLE_IMAGES
from scenes import read_lines, write_lines

from detinfuse.utils import InputError
from detinfuse.utils.cache import get_store_directory, iter_file_stats


def test_resuming_repeats_only_the_failed_request(cli, capsys, untrained, chat_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    prompts = []
    active_requests = []
    should_reject = True

    def build_reply(body):
        prompt = body["messages"][0]["content"][1]["text"]
        prompts.append(prompt)
        active_requests.append(None)
        time.sleep(0.02)
        assert len(active_requests) <= 2
        active_requests.pop()
        return 401 if should_reject and "Is there a blue" in prompt else "Yes"

    flags = ["--config", untrained, "--out", "out", "--detection.objects.init_args.noun", "<|im_end|>"]
    flags += ["--model.name", "served", "--model.endpoint.url", chat_server(build_reply)]
    flags += ["--model.endpoint.concurrency", 2]
    with pytest.raises(InputError, match="1 of 14 answers are missing"):
        cli("test", *flags)
    assert "refused Bearer [key]" in capsys.readouterr().err
    assert not Path("out/scores.json").exists()

    should_reject = False
    cli("test", *flags)
    assert len(prompts) == 15
    assert "Is there a blue" in prompts[-1]
    assert "1 red <\u200b|im_end|>" in prompts[-1]
    score = json.loads(Path("out/scores.json").read_text())["benchmarks"]["custom"]["score"]
    assert score == pytest.approx(100 * 4 / 14)
    for directory in ("out", get_store_directory()):
        for path, _, _ in iter_file_stats(directory):
            assert b"very-secret" not in Path(path).read_bytes()


def test_truncated_reasoning_is_a_failure_and_a_refusal_is_an_answer(cli, untrained, chat_server, tmp_path):
    truncated_replies = [
        {"message": {"content": content}, "finish_reason": "length"} for content in ("", "<think>It is not", None)
    ]
    refusals = [{"message": {"content": None, "refusal": "No."}}, {"error": {"code": "content_filter"}}]
    replies = [*truncated_replies, *refusals, "<think>It is not</think>\nYes", "Yes", "Yes", "Yes"]
    official_layouts.pope(tmp_path / "pope")
    flags = ["--config", untrained, "--benchmark", "pope=pope", "--out", "out", "--model.endpoint.concurrency", 1]
    flags += ["--model.endpoint.url", chat_server(lambda body: replies.pop(0))]
    with pytest.raises(InputError, match="3 of 6 answers are missing"):
        cli("test", *flags)
    cli("test", *flags)
    answers = [record["text"] for record in read_lines(Path("out/predictions/pope.jsonl"))]
    assert answers == ["Yes", "Yes", "Yes", "No.", "[refused]", "Yes"]
    assert Path("out/scores.json").exists()


def test_a_reasoning_model_can_judge_and_an_empty_reply_is_not_a_grade(cli, chat_server, tmp_path):
    accepted_requests = []
    should_truncate = True

    def build_reply(body):
        for name, hint in (("max_tokens", "Use 'max_completion_tokens' instead."), ("temperature", "")):
            if name in body:
                return {"error": {"message": f"Unsupported parameter: '{name}'. {hint}", "param": name}}
        accepted_requests.append(body)
        return {"message": {"content": ""}, "finish_reason": "length"} if should_truncate else "1.0"

    official_layouts.mm_vet(tmp_path / "vet")
    prediction_path = write_lines(Path("answers.json"), [{"v1_0": "zero", "v1_1": "one"}])
    command = ["score", "mm_vet=vet", "--predictions", prediction_path, "--json"]
    command += ["--testing.judge.url", chat_server(build_reply)]
    with pytest.raises(InputError, match="Name MM-Vet's judge"):
        cli(*command)
    command += ["--testing.judge.model", "reasoner", "--testing.judge.parameters.reasoning_effort", "low"]
    with pytest.raises(InputError, match="2 of 2 grades are missing.*token limit ran out"):
        cli(*command)

    should_truncate = False
    assert json.loads(cli(*command))["score"] == 100
    assert len(accepted_requests) == 4
    for body in accepted_requests:
        assert body["reasoning_effort"] == "low"
        assert body["max_completion_tokens"] > 1000


@contextmanager
def run_server_process(command, health_url):
    """Start `command`, wait until `health_url` responds, and kill the process on exit."""
    server = subprocess.Popen(command)
    try:
        while True:
            assert server.poll() is None
            with suppress(requests.ConnectionError):
                requests.get(health_url, timeout=60)
                break
            time.sleep(0.2)
        yield
    finally:
        server.kill()


@pytest.mark.slow
def test_ask_works_with_the_transformers_server(cli, untrained, model, tmp_path):
    model_directory = tmp_path / "served"
    processor = transformers.AutoProcessor.from_pretrained(
        model("smolvlm"), do_image_splitting=False, size={"longest_edge": 512}
    )
    processor.save_pretrained(model_directory)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (model_directory / name).symlink_to(Path(model("smolvlm"), name))
    port = find_free_port()
    server_command = [Path(sys.executable).with_name("transformers"), "serve", model_directory]
    server_command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    flags = ["--config", untrained, "--short", "--json"]
    flags += ["--model.name", model_directory, "--model.endpoint.url", f"http://127.0.0.1:{port}/v1"]
    with run_server_process(server_command, f"http://127.0.0.1:{port}/health"):
        reply = json.loads(cli("ask", SAMPLE_IMAGES / "chelsea.png", "What animal is this?", *flags))
    assert reply["answer"].lower().startswith("cat")
