"""The `serve` command, through the stock openai client, and its batching and prefix cache."""

import http.client
import io
import json
import os
import queue
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import requests
import stock
import transformers
from environment import build_command
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import draw_scene, read_lines
from serving_helpers import build_messages, join_deltas, to_png_data_url

from detinfuse import Assistant
from detinfuse.data.examples import Example
from detinfuse.data.images import require_images
from detinfuse.inference.serving.app import MAX_OPEN_REQUESTS
from detinfuse.inference.serving.batcher import Batcher
from detinfuse.inference.serving.jobs import Job, JobResult
from detinfuse.inference.serving.protocol import ApiError
from detinfuse.models.generation import DecodingOptions
from detinfuse.models.vlm import Vlm
from detinfuse.utils import InputError
from detinfuse.utils.cache import iter_file_stats


@contextmanager
def start_server(directory, *flags, **environment):
    """Run `serve` in a subprocess whose cache and temporary files are under `directory`, and yield its base URL."""
    (directory / "temporary").mkdir(exist_ok=True)
    environment["DETINFUSE_CACHE"] = str(directory / "store")
    environment["TMPDIR"] = str(directory / "temporary")
    environment["DETECTOR_LOG"] = str(directory / "detector.log")
    command = build_command("serve", "--port", 0, *flags)
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, cwd=directory)
    try:
        yield server.stdout.readline().strip()
    finally:
        server.kill()


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def base_url(server_directory, model):
    detector_flags = ["--detection.objects.class_path", "colour_detector.ColourDetector"]
    model_flags = ["--model.name", model("llava"), "--model.precision", "fp32"]
    with start_server(server_directory, *model_flags, *detector_flags, "--testing.max_new_tokens", 6) as url:
        yield url


@pytest.fixture
def client(base_url):
    return openai.OpenAI(base_url=base_url, api_key="none", max_retries=0)


@pytest.fixture
def forward_calls(monkeypatch):
    """The list of packed sequences in each `Vlm.forward` call."""
    calls = []
    forward = Vlm.forward

    def record_forward(vlm, sequences, *arguments, **options):
        calls.append(sequences)
        return forward(vlm, sequences, *arguments, **options)

    monkeypatch.setattr(Vlm, "forward", record_forward)
    return calls


def request_answer(client, messages, **options):
    return client.chat.completions.create(model="any", messages=messages, **options).choices[0].message.content


def get_answers(replies):
    return [reply.answer for reply in replies]


def test_server_answers_equal_local_answers(cli, client, base_url, server_directory, untrained, table):
    image_path = table.parent / "images/2.png"
    messages = build_messages(image_path, "Why?")
    [expected] = Assistant.from_recipe(untrained).ask(image_path, "Why?")
    completion = client.chat.completions.create(model=client.models.list().data[0].id, messages=messages)
    assert completion.choices[0].message.content == expected.answer
    assert completion.usage.completion_tokens == 6
    expected_objects = expected.objects.as_records()
    assert completion.detinfuse == {"detections": expected.detections, "objects": expected_objects, "texts": []}

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage_chunk = client.chat.completions.create(model="any", messages=messages, **options)
    assert join_deltas(chunks) == expected.answer
    assert len(chunks) > 4
    assert chunks[0].detinfuse == completion.detinfuse
    assert chunks[-1].choices[0].finish_reason == "length"
    assert usage_chunk.usage == completion.usage

    def run_test(output_directory, *flags):
        cli("test", "--config", untrained, *flags, "--out", output_directory)
        return [record["text"] for record in read_lines(Path(output_directory, "predictions/custom.jsonl"))]

    assert run_test("local") == run_test("remote", "--model.endpoint.url", base_url, "--detection.objects", "null")
    written_directories = {
        Path(path).relative_to(server_directory).parts[:3]
        for name in ("store", "temporary")
        for path, _, _ in iter_file_stats(server_directory / name)
    }
    assert written_directories <= {("store", "store-v1", "files")}


def test_follow_up_answer_equals_transformers_generate(client, model, table):
    image_path = table.parent / "images/1.png"
    turns = ["What is it?", "A square", "Which colour?"]
    messages = [{"role": "system", "content": "Be brief."}, *build_messages(image_path, turns[0])]
    detection_text = client.chat.completions.create(model="any", messages=messages).detinfuse["detections"]
    messages += [{"role": "assistant", "content": turns[1]}, {"role": "user", "content": turns[2]}]
    stock_model = transformers.AutoModelForImageTextToText.from_pretrained(model("llava"))
    processor = stock.load_processor(model("llava"))
    first_turn = f"{detection_text}\nBe brief.\n{turns[0]}"
    inputs = stock.prepare_inputs(processor, [Image.open(image_path)], [first_turn, *turns[1:]])
    assert request_answer(client, messages) == stock.generate_answer(stock_model, processor, inputs, 6)
    inputs = stock.prepare_inputs(processor, [], ["Hello"])
    expected = stock.generate_answer(stock_model, processor, inputs, 6)
    assert request_answer(client, [{"role": "user", "content": "Hello"}]) == expected


def test_concurrent_clients_get_correct_answers_while_others_disconnect(client, base_url, untrained, tmp_path):
    cases = [(draw_scene(tmp_path / f"{index % 9}.png", index % 9), f"Is there a {index % 7}?") for index in range(63)]

    def request_after_disconnect(index):
        connection = http.client.HTTPConnection(base_url.split("/")[2])
        body = {"messages": build_messages(*cases[-index]), "max_tokens": 4000, "stream": bool(index % 2)}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        if index % 4 == 1:
            connection.getresponse().read(10)
        connection.close()
        return request_answer(client, build_messages(*cases[index]))

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(request_after_disconnect, range(len(cases))))
    assistant = Assistant.from_recipe(untrained)
    assert answers == [assistant.ask(image_path, question)[0].answer for image_path, question in cases]
    assert len(set(answers)) > 9


def test_invalid_requests_get_openai_errors_and_no_url_is_fetched(client, base_url, table, serve):
    image_path = table.parent / "images/1.png"
    large_image = io.BytesIO()
    Image.new("1", (9000, 9000)).save(large_image, "PNG")
    fetched_paths = []
    image_url = serve(lambda request: fetched_paths.append(request.path) or (200, {}, image_path.read_bytes()))
    valid_messages = build_messages(image_path, "Why?")
    long_turns = [{"role": "assistant", "content": "So " * 9000}, {"role": "user", "content": "And?"}]
    cases = [
        (build_messages(image_url, "Why?"), {}, 400, "No URL or path is read"),
        (build_messages(str(image_path), "Why?"), {}, 400, "No URL or path is read"),
        (build_messages(image_path.as_uri(), "Why?"), {}, 400, "No URL or path is read"),
        (build_messages("data:image/png;base64,AAAA", "Why?"), {}, 400, "damaged"),
        (build_messages(to_png_data_url(large_image.getvalue()), "Why?"), {}, 413, "pixels"),
        ([build_messages(f"data:;base64,{index}", "Why?")[0] for index in range(9)], {}, 400, "at most 8 images"),
        ([{"role": "user", "content": " "}], {}, 400, "end on a question"),
        (build_messages(image_path, "Why? " * 9000), {}, 400, "over the limit of 2048 tokens"),
        (valid_messages + long_turns, {}, 400, "over the limit of 2048 tokens"),
        ([{"role": "tool", "content": "1"}], {}, 400, "messages.0.role"),
        (valid_messages, {"n": 17}, 400, "n: Input should be less than or equal to 16"),
        (valid_messages, {"max_tokens": 0}, 400, "max_tokens"),
    ]
    for messages, options, status, message_pattern in cases:
        with pytest.raises(openai.APIStatusError, match=message_pattern) as error_info:
            request_answer(client, messages, **options)
        assert error_info.value.status_code == status
        assert error_info.value.type == "invalid_request_error"
    assert not fetched_paths
    assert "message" in requests.get(f"{base_url}/nothing").json()["error"]
    assert requests.post(f"{base_url}/chat/completions", data="{}").status_code == 415
    assert requests.get(f"{base_url}/models", headers={"Host": "other.example"}).status_code == 403


def test_oversized_and_excess_requests_are_rejected_immediately(client, base_url, table):
    def open_incomplete_request(content_length):
        connection = http.client.HTTPConnection(base_url.split("/")[2], timeout=20)
        headers = {"Content-Type": "application/json", "Content-Length": content_length}
        connection.request("POST", "/v1/chat/completions", b"{", headers)
        return connection

    messages = build_messages(table.parent / "images/1.png", "Why?")
    assert open_incomplete_request(1 << 30).getresponse().status == 413
    connections = [open_incomplete_request(100) for _ in range(MAX_OPEN_REQUESTS)]
    assert requests.get(base_url.replace("v1", "health")).json() == {"status": "ok"}
    with pytest.raises(openai.RateLimitError):
        request_answer(client, messages)
    for connection in connections:
        connection.close()
    assert request_answer(client.with_options(max_retries=3), messages)


def test_proxy_checks_its_api_key_and_forwards_the_detection_text(cli, client, base_url, untrained, table, tmp_path):
    with pytest.raises(InputError, match="so it needs a key"):
        cli("serve", "--config", untrained, "--host", "0.0.0.0")
    image_path = table.parent / "images/1.png"
    messages = build_messages(image_path, "Why?")
    flags = ["--config", untrained, "--model.endpoint.url", base_url, "--detection.objects.init_args.noun", "tile"]
    with start_server(tmp_path, *flags, DETINFUSE_API_KEY="secret") as proxy_url:
        with pytest.raises(openai.AuthenticationError):
            request_answer(openai.OpenAI(base_url=proxy_url, api_key="wrong"), messages)
        proxy_client = openai.OpenAI(base_url=proxy_url, api_key="secret")
        completion = proxy_client.chat.completions.create(model="any", messages=messages, max_tokens=9)
        chunks = list(proxy_client.chat.completions.create(model="any", messages=messages, max_tokens=9, stream=True))
    detection_text = completion.detinfuse["detections"]
    assert "1 red tile" in detection_text
    expected = request_answer(client, build_messages(image_path, f"{detection_text}\nWhy?"), max_tokens=9)
    assert completion.choices[0].message.content == expected
    assert join_deltas(chunks) == expected
    assert len(chunks) > 4


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3"])
def test_later_question_reuses_the_cached_prefix(untrained, model, table, forward_calls, family):
    image_path = table.parent / "images/3.png"
    questions = ["Is it red?", "Is it blue?", "Why?"]
    settings = {"model.name": model(family)}
    expected = get_answers(Assistant.from_recipe(untrained, settings).ask(image_path, *questions))
    assistant = Assistant.from_recipe(untrained, settings)
    assistant.ask(image_path, "Is there a cat?")
    assert get_answers(assistant.ask(image_path, *questions)) == expected
    prefill_lengths = [len(sequences[0].input_ids) for sequences in forward_calls]
    assert prefill_lengths[2] < prefill_lengths[0] / 2

    # The cached prefix has the detection text, so a prompt without it must not reuse that part.
    warm_answers = get_answers(assistant.ask(image_path, *questions, detections=False))
    cold_answers = get_answers(Assistant.from_recipe(untrained, settings).ask(image_path, *questions, detections=False))
    assert warm_answers == cold_answers != expected


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_later_questions_on_cached_images_share_a_forward_pass(untrained, model, table, forward_calls, family):
    image_infos = require_images([table.parent / f"images/{index}.png" for index in range(4)])
    questions = ["Why?", "How many squares are there in all?", "Is it red?", "Where?"]
    cases = list(zip(image_infos, questions, strict=True))
    assistant = Assistant.from_recipe(untrained, {"model.name": model(family)})
    cold_assistant = Assistant.from_recipe(untrained, {"model.name": model(family)})
    for image_info in image_infos[1:]:
        assistant.ask(image_info.path, "Is there a cat?")
    expected = [cold_assistant.ask(image_info.path, question)[0].answer for image_info, question in cases]
    forward_calls.clear()
    prompts = assistant.build_prompts([Example(image_info, (question,)) for image_info, question in cases])
    assert [prediction.text for prediction in assistant.predictor.predict(prompts, 6)] == expected
    assert sorted(len(sequences) for sequences in forward_calls) == [1, 3]


def test_plain_path_streams_its_answer(untrained, model, table):
    assistant = Assistant.from_recipe(untrained, {"model.name": model("lfm2_vl")})
    [image_info] = require_images([table.parent / "images/1.png"])
    event_queue = queue.SimpleQueue()
    Batcher(assistant).submit_jobs([Job(Example(image_info, ("Why?",)), DecodingOptions(6), event_queue.put)])
    events = [event_queue.get(timeout=60)]
    while not isinstance(events[-1], JobResult | ApiError):
        events.append(event_queue.get(timeout=60))
    _, *deltas, result = events
    assert (
        "".join(delta.text for delta in deltas)
        == result.answer
        == assistant.ask(image_info.path, "Why?")[0].answer
        != ""
    )


def test_queued_jobs_share_a_forward_pass_and_a_failure_is_isolated(untrained, table, forward_calls):
    batcher = Batcher(Assistant.from_recipe(untrained, {"testing.batch_tokens": 4096}))
    image_paths = [table.parent / f"images/{index}.png" for index in (1, 2, 3)]
    first_image, second_image, deleted_image = require_images(image_paths)
    Path(deleted_image.path).unlink()
    worker_blocked = threading.Event()
    jobs_queued = threading.Event()
    finished_jobs = threading.Semaphore(0)
    final_event_types = {}

    def submit_job(image_info, question):
        def handle_event(event):
            worker_blocked.set()
            jobs_queued.wait()
            if isinstance(event, JobResult | ApiError):
                final_event_types[question] = type(event)
                finished_jobs.release()

        batcher.submit_jobs([Job(Example(image_info, (question,)), DecodingOptions(3), handle_event)])

    valid_batch = [(second_image, "a"), (second_image, "b"), (second_image, "c")]
    failing_batch = [(second_image, "d"), (deleted_image, "e")]
    for batch in (valid_batch, failing_batch):
        worker_blocked.clear()
        jobs_queued.clear()
        submit_job(first_image, "first")
        assert worker_blocked.wait(60)
        for image_info, question in batch:
            submit_job(image_info, question)
        jobs_queued.set()
        assert all(finished_jobs.acquire(timeout=60) for _ in range(1 + len(batch)))
    assert [len(sequences) for sequences in forward_calls] == [1] * 4
    assert final_event_types == dict.fromkeys(["first", *"abcd"], JobResult) | {"e": ApiError}


@given(
    st.lists(st.sampled_from(["a", " b", "ab", "é", "\n"]), max_size=12),
    st.lists(st.sampled_from(["b a", "aa", "é"]), max_size=2),
)
def test_stream_deltas_equal_the_answer_up_to_its_first_stop_string(tokens, stop_strings):
    events = []
    job = Job(Example(None, ()), DecodingOptions(99), events.append, stop_strings)
    for token_count in range(len(tokens) + 1):
        text = "".join(tokens[:token_count]).strip()
        stop_index = min((text.index(stop) for stop in stop_strings if stop in text), default=None)
        job.update_answer(text, tokens[:token_count], "stop" if token_count == len(tokens) else None, None)
        if stop_index is not None:
            break
    job.send_prediction(None, None)
    *deltas, result = events
    streamed_text = "".join(delta.text for delta in deltas)
    assert streamed_text == result.answer == text[:stop_index]
    assert result.finish_reason == "stop"
    assert not any(stop in streamed_text for stop in stop_strings)
