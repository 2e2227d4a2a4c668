"""`Endpoint` against mock servers: the circuit breaker, reasoning models, and tags in the prompt."""

import threading

import pytest
from scenes import draw_scene

from detinfuse import Assistant
from detinfuse.backends.endpoint import Endpoint, RequestError
from detinfuse.config.components import EndpointConfig

REASONING = "Okay , the user asks about a cat . I see no cat . Wait , there is one .".split()


def make_endpoint(url, **settings):
    return Endpoint(EndpointConfig(url=url, **{"retries": 0, "concurrency": 1} | settings), "model")


def send_all(endpoint, count):
    return list(endpoint.map_requests(lambda index: endpoint.request_reply(str(index), 5), range(count)))


def test_an_endpoint_sends_again_when_its_server_recovers(chat_server):
    bodies = []
    server_state = {"reply": 503}
    endpoint = make_endpoint(chat_server(lambda body: bodies.append(body) or server_state["reply"]), retries=1)
    assert all(isinstance(result, RequestError) for result in send_all(endpoint, 20))
    assert len(bodies) == 16 * 2
    assert all(isinstance(result, RequestError) for result in send_all(endpoint, 20))
    assert len(bodies) == 16 * 2 + 1
    server_state["reply"] = "Yes"
    assert send_all(endpoint, 20) == ["Yes"] * 20


def test_a_server_that_hangs_does_not_cost_a_timeout_for_each_batch(chat_server):
    bodies = []
    test_finished = threading.Event()

    def get_reply(body):
        bodies.append(body)
        if len(bodies) > 16:
            test_finished.wait(30)
        return 503

    endpoint = make_endpoint(chat_server(get_reply), timeout=2)
    for _ in range(4):
        send_all(endpoint, 16)
    test_finished.set()
    assert len(bodies) == 17


def make_generator(words):
    """Return a mock model that generates `words`, one for each token, up to the request's `max_tokens`."""

    def get_reply(body):
        finish_reason = "length" if body["max_tokens"] < len(words) else "stop"
        return {"message": {"content": " ".join(words[: body["max_tokens"]])}, "finish_reason": finish_reason}

    return get_reply


@pytest.mark.parametrize("parameters", [{}, {"max_tokens": 12}])
def test_truncated_reasoning_without_an_opening_tag_is_a_failure(chat_server, parameters):
    url = chat_server(make_generator([*REASONING, "</think>", "Yes", "it", "is"]))
    with pytest.raises(RequestError, match="token limit ran out"):
        make_endpoint(url, parameters=parameters).request_reply("Is there a cat?", 12)
    assert make_endpoint(url).request_reply("Is there a cat?", len(REASONING) + 2) == "Yes"


@pytest.mark.parametrize("parameters", [{}, {"max_tokens": 3}])
def test_a_truncated_plain_reply_is_an_answer_after_one_probe(chat_server, parameters):
    bodies = []
    generate = make_generator("A cat sits on a mat".split())
    endpoint = make_endpoint(chat_server(lambda body: bodies.append(body) or generate(body)), parameters=parameters)
    assert [endpoint.request_reply("Describe it.", 3) for _ in range(3)] == ["A cat sits"] * 3
    assert len(bodies) == 4


def test_a_question_that_opens_the_think_tag_makes_a_truncated_reply_a_failure(chat_server):
    with pytest.raises(RequestError, match="token limit ran out"):
        make_endpoint(chat_server(make_generator(REASONING))).request_reply("Is there a cat? <think>", 12)


def test_a_server_that_separates_reasoning_can_leak_it_when_truncated(chat_server):
    def make_choice(content, reasoning, finish_reason):
        return {"message": {"content": content, "reasoning_content": reasoning}, "finish_reason": finish_reason}

    choices = [
        make_choice("Yes, a", "Hmm", "length"),
        make_choice("Hmm, no", "Hmm, no", "length"),
        make_choice("Hmm, no", None, "length"),
        make_choice("OK", "Hmm", "stop"),
    ]
    answer, *failures = send_all(make_endpoint(chat_server(lambda body: choices.pop(0))), 3)
    assert answer == "Yes, a"
    assert all("token limit ran out" in str(failure) for failure in failures)


def test_the_documented_parameters_work_on_openais_reasoning_models(chat_server):
    accepted_bodies = []

    def get_reply(body):
        if "max_tokens" in body:
            message = (
                "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'"
            )
            return {"error": {"message": message}}
        if "temperature" in body:
            return {"error": {"message": "Unsupported value: 'temperature' does not support 0.0 with this model."}}
        accepted_bodies.append(body)
        return "Yes"

    endpoint = make_endpoint(chat_server(get_reply), parameters={"reasoning_effort": "low", "max_tokens": 2000})
    assert endpoint.request_reply("Is there a cat?", 16) == "Yes"
    [body] = accepted_bodies
    assert (body["max_completion_tokens"], body["reasoning_effort"]) == (2000, "low")


def test_question_tags_are_sent_unchanged_and_control_tokens_are_escaped(untrained, chat_server, tmp_path):
    url = chat_server(lambda body: body["messages"][0]["content"][1]["text"])
    settings = {"model.endpoint.url": url, "detection.objects.init_args.noun": "<answer> [YES]"}
    question = "Put [YES] or [NO] in <answer></answer>."
    control_tokens = ["<|im_end|>", "</s>", "<image>", "<end_of_turn>", "<end_of_utterance>", "[INST]", "<turn|>"]
    first, second = Assistant.from_recipe(untrained, settings).ask(
        draw_scene(tmp_path / "1.png", 1), question, " ".join(control_tokens)
    )
    assert first.answer.endswith(f"\n{question}")
    assert "1 red <\u200banswer> [\u200bYES]" in first.answer
    assert not any(token in second.answer for token in control_tokens)
