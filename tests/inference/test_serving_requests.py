"""`serve` in this process: which request fields it accepts, what it forwards, and how its worker fails."""

import base64
import queue
import sys
import threading
from pathlib import Path

import pytest
from colour_detector import ColourDetector
from PIL import Image
from scenes import draw_scene
from serving_helpers import make_http_client

from detinfuse import Assistant
from detinfuse.data.examples import Example
from detinfuse.data.images import require_images
from detinfuse.inference.serving.batcher import Batcher
from detinfuse.inference.serving.jobs import Job, JobResult
from detinfuse.inference.serving.protocol import ApiError
from detinfuse.models.generation import DecodingOptions

QUESTION = {"role": "user", "content": "Why?"}


def make_client(recipe, settings=None):
    return make_http_client(Assistant.from_recipe(recipe, settings))


def post_chat(client, *messages, **fields):
    return client.post("/v1/chat/completions", json={"messages": messages or [QUESTION], **fields})


@pytest.fixture
def image_part(tmp_path):
    content = base64.b64encode(draw_scene(tmp_path / "1.png", 1).read_bytes()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{content}", "detail": "low"}}


def test_a_field_that_would_change_the_answer_is_rejected(untrained, image_part):
    client = make_client(untrained)
    fields = {
        "logit_bias": {"5": 100},
        "guided_json": {},
        "guided_choice": ["yes", "no"],
        "structured_outputs": {"regex": "a+"},
        "ignore_eos": True,
        "min_tokens": 5,
        "frequency_penalty": 1.5,
        "repetition_penalty": 1.2,
        "stop_token_ids": [5],
        "tool_choice": "required",
        "add_generation_prompt": False,
        "images": ["AAAA"],
        "a_future_field": 1,
    }
    for name, value in fields.items():
        response = post_chat(client, **{name: value})
        assert response.status_code == 400, name
        assert response.json()["error"]["param"] == name
    text_part = {"type": "text", "text": "Why?"}
    resized_part = image_part | {"image_url": image_part["image_url"] | {"max_pixels": 9}}
    messages_by_field = {
        "images": [QUESTION | {"images": ["AAAA"]}],
        "tool_calls": [QUESTION, {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}, QUESTION],
        "image_url": [{"role": "user", "content": [image_part | text_part]}],
        "image": [{"role": "user", "content": [text_part | {"image": "AAAA"}]}],
        "max_pixels": [{"role": "user", "content": [resized_part, text_part]}],
    }
    for name, messages in messages_by_field.items():
        response = post_chat(client, *messages)
        assert response.status_code == 400, name
        assert f"`{name}`" in response.json()["error"]["message"]


def test_a_request_without_temperature_is_greedy_and_ignores_tools_and_metadata(untrained, image_part):
    client = make_client(untrained)
    question = {"role": "user", "content": [image_part, {"type": "text", "text": "What is it?"}]}
    reply = {"role": "assistant", "content": "A square"}
    expected = post_chat(client, question, reply, QUESTION).json()["choices"]
    fields = {"top_p": 0.9, "top_k": 40, "seed": 1, "user": "me", "n": 1, "guided_json": None}
    fields |= {"logit_bias": {}, "presence_penalty": 0.0, "repetition_penalty": 1.0, "ignore_eos": False}
    fields |= {"tools": [{"type": "function", "function": {"name": "get_time"}}], "tool_choice": "auto"}
    echoed_reply = reply | {"refusal": None, "annotations": [], "tool_calls": []}
    assert post_chat(client, question, echoed_reply, QUESTION, **fields).json()["choices"] == expected


def test_truncated_reasoning_gets_the_think_tag_of_the_chat_template(untrained):
    assistant = Assistant.from_recipe(untrained)
    family = assistant.predictor.builder.family
    family.template = family.template._replace(generation_prompt=f"{family.template.generation_prompt} <think>\n")
    client = make_http_client(assistant)
    [choice] = post_chat(client, max_tokens=2).json()["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["content"].startswith("<think>")


@pytest.fixture
def make_proxy(untrained, chat_server):
    """Return a client of `serve` in front of a mock endpoint, and the list of bodies that the endpoint receives."""

    def start_proxy(parameters, get_reply=lambda body: "Yes"):
        bodies = []
        settings = {
            "model.endpoint.url": chat_server(lambda body: bodies.append(body) or get_reply(body)),
            "model.endpoint.parameters": parameters,
            "detection.objects.init_args.noun": "<|im_end|> [YES]",
        }
        return make_client(untrained, settings), bodies

    return start_proxy


def test_an_endpoint_gets_the_clients_messages_and_escaped_detection_text(make_proxy, image_part):
    client, bodies = make_proxy({})
    question = "Put [YES] in <answer></answer>."
    messages = [
        {"role": "system", "content": "Use <answer> tags."},
        {"role": "user", "content": " Hello\n", "name": "ann"},
        {"role": "assistant", "content": "<answer>[YES]</answer>"},
        {"role": "user", "content": [{"type": "text", "text": question}, image_part]},
    ]
    response = post_chat(client, *messages, logit_bias={"5": 100})
    [body] = bodies
    assert body["messages"][:3] == messages[:3]
    assert body["logit_bias"] == {"5": 100}
    text_part, forwarded_image_part = body["messages"][3]["content"]
    assert forwarded_image_part["image_url"]["detail"] == "low"
    detection_text = response.json()["detinfuse"]["detections"]
    assert "<|im_end|> [YES]" in detection_text
    escaped_text = detection_text.replace("<|im_end|> [YES]", "<\u200b|im_end|> [\u200bYES]")
    assert text_part == {"type": "text", "text": f"{escaped_text}\n{question}"}
    assert post_chat(client, QUESTION | {"images": ["AAAA"]}).status_code == 400
    assert post_chat(client, {"role": "system", "content": [image_part]}, QUESTION).status_code == 400


def test_endpoint_parameters_never_silently_override_a_clients_field(make_proxy):
    client, bodies = make_proxy({"max_tokens": 2000, "reasoning_effort": "low", "temperature": 0})
    with client:
        for fields in ({"max_completion_tokens": 5, "temperature": 1}, {"max_tokens": 9000}):
            assert post_chat(client, **fields).status_code == 200
        assert post_chat(client, reasoning_effort="high").json()["error"]["param"] == "reasoning_effort"
    assert [(body["max_tokens"], body["temperature"]) for body in bodies] == [(5, 0), (2000, 0)]


def test_max_tokens_is_renamed_for_an_endpoint_that_rejects_it(make_proxy):
    def get_reply(body):
        return {"error": {"message": "Unsupported parameter: 'max_tokens'"}} if "max_tokens" in body else "Yes"

    client, bodies = make_proxy({"reasoning_effort": "low", "max_tokens": 2000}, get_reply)
    assert post_chat(client).json()["choices"][0]["message"]["content"] == "Yes"
    assert bodies[-1]["max_completion_tokens"] == 2000


def run_queued_jobs(assistant, image_infos):
    """Queue one job for each image while the worker is blocked, and return each job's last event."""
    batcher = Batcher(assistant)
    worker_blocked = threading.Event()
    jobs_queued = threading.Event()
    options = DecodingOptions(1)
    batcher.submit_jobs([Job(Example(None, ("Why?",)), options, lambda _: (worker_blocked.set(), jobs_queued.wait()))])
    assert worker_blocked.wait(60)
    event_queues = [queue.SimpleQueue() for _ in image_infos]
    for image_info, events in zip(image_infos, event_queues, strict=True):
        batcher.submit_jobs([Job(Example(image_info, ("Why?",)), options, events.put)])
    jobs_queued.set()
    last_events = []
    for events in event_queues:
        while not isinstance(event := events.get(timeout=20), JobResult | ApiError):
            pass
        last_events.append(event)
    return last_events


def test_an_image_that_the_model_rejects_fails_alone(untrained, model, tmp_path):
    Image.new("RGB", (603, 3)).save("strip.png")
    image_infos = require_images(["strip.png", draw_scene(tmp_path / "1.png", 1)])
    error, result = run_queued_jobs(Assistant.from_recipe(untrained, {"model.name": model("qwen")}), image_infos)
    assert error.status == 400
    assert error.body["error"]["message"].startswith("Qwen takes no image over 200 times")
    assert isinstance(result, JobResult)


def test_the_worker_survives_a_detector_that_exits(untrained, monkeypatch):
    monkeypatch.setattr(ColourDetector, "detect", lambda self, images: sys.exit(1))
    [image_info] = require_images([draw_scene(Path("1.png"), 1)])
    error, result = run_queued_jobs(Assistant.from_recipe(untrained), [image_info, None])
    assert error.status == 500
    assert isinstance(result, JobResult)


def test_health_and_requests_report_a_stopped_worker(untrained, monkeypatch):
    client = make_client(untrained)
    assert client.get("/health").status_code == 200
    monkeypatch.setattr(Batcher, "_run_step", lambda self: sys.exit(1))
    assert [post_chat(client).status_code for _ in range(2)] == [503, 503]
    assert client.get("/health").status_code == 503
