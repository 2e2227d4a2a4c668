"""`serve` through OpenAI's client: sampling, several choices, log probabilities, and admission between steps."""

import math
import queue

import openai
import pytest
import stock
import transformers
from PIL import Image
from serving_helpers import build_messages, join_deltas, make_openai_client

from detinfuse import Assistant
from detinfuse.data.examples import Example
from detinfuse.data.images import require_images
from detinfuse.data.instructions import CAPTION_QUESTION
from detinfuse.inference.arbitration.arbiter import Arbiter
from detinfuse.inference.serving.batcher import Batcher
from detinfuse.inference.serving.jobs import Delta, Job, JobResult
from detinfuse.models.generation import DecodingOptions


@pytest.fixture
def assistant(untrained):
    return Assistant.from_recipe(untrained)


@pytest.fixture
def image_path(table):
    return table.parent / "images/1.png"


@pytest.fixture
def create_completion(assistant, image_path):
    client = make_openai_client(assistant)
    return lambda question="Why?", **options: client.chat.completions.create(
        model="any", messages=build_messages(image_path, question), **options
    )


def get_contents(completion):
    return [choice.message.content for choice in completion.choices]


def test_a_seed_repeats_its_samples_whatever_shares_their_batch(create_completion):
    [greedy_answer] = get_contents(create_completion())
    completion = create_completion(temperature=1.5, seed=7, n=4)
    samples = get_contents(completion)
    assert len({greedy_answer, *samples}) == 5
    assert completion.usage.completion_tokens > 6
    assert get_contents(create_completion(temperature=1.5, seed=7)) == samples[:1]
    assert get_contents(create_completion(temperature=1.5, seed=-7, n=4)) != samples
    assert get_contents(create_completion(temperature=2, n=4)) != get_contents(create_completion(temperature=2, n=4))
    chunks = list(create_completion(temperature=1.5, seed=7, n=4, stream=True))
    assert [join_deltas(chunk for chunk in chunks if chunk.choices[0].index == index) for index in range(4)] == samples
    for options in ({"temperature": 0}, {"temperature": 1e-30}, {"temperature": 2, "top_p": 0}):
        assert get_contents(create_completion(n=2, **options)) == [greedy_answer] * 2


def test_log_probabilities_match_generate(create_completion, model, image_path):
    completion = create_completion(logprobs=True, top_logprobs=8)
    network = transformers.AutoModelForImageTextToText.from_pretrained(model("llava"))
    processor = stock.load_processor(model("llava"))
    inputs = stock.prepare_inputs(processor, [Image.open(image_path)], [f"{completion.detinfuse['detections']}\nWhy?"])
    outputs = network.generate(
        **inputs, do_sample=False, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    entries = completion.choices[0].logprobs.content
    assert len(entries) == completion.usage.completion_tokens > 2
    for entry, logits in zip(entries, outputs.logits, strict=False):
        expected = logits[0].log_softmax(-1).topk(8).values.tolist()
        assert [alternative.logprob for alternative in entry.top_logprobs] == pytest.approx(expected, abs=1e-3)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
    chunks = create_completion(logprobs=True, top_logprobs=8, stream=True)
    streamed_entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.bytes for entry in streamed_entries] == [entry.bytes for entry in entries]
    assert create_completion().choices[0].logprobs is None


def test_an_image_without_text_is_described(create_completion):
    assert get_contents(create_completion("")) == get_contents(create_completion(CAPTION_QUESTION))


def test_an_invalid_value_is_named(create_completion):
    tool_choice = {"type": "function", "function": {"name": "get_time"}}
    cases = {"temperature": -1, "top_p": 2, "seed": "x", "n": 0, "top_logprobs": 3, "tool_choice": tool_choice}
    for name, value in cases.items():
        with pytest.raises(openai.BadRequestError, match=name) as error_info:
            create_completion(**{name: value})
        assert error_info.value.param == name


def test_the_boxes_answer_without_the_model_unless_a_disagreement_is_requested(
    assistant, create_completion, image_path
):
    assistant.predictor.arbiter = Arbiter()
    question = "How many red squares are in the image?"
    completion = create_completion(question, temperature=1, logprobs=True)
    assert (get_contents(completion), completion.answered_by, completion.disagreement) == (["1"], "boxes", "")
    logprob = sum(entry.logprob for entry in completion.choices[0].logprobs.content)
    assert math.exp(logprob) == pytest.approx(completion.confidence)
    assert assistant.ask(image_path, question, disagreement=False)[0].answer == "1"
    assert "vlm" not in vars(assistant.predictor)

    disagreement = create_completion(question, extra_body={"disagreement": True}).disagreement
    assert disagreement == assistant.ask(image_path, question)[0].disagreement != ""


@pytest.mark.parametrize("has_arbiter", [False, True])
def test_a_request_joins_a_running_answer_at_its_next_step(trained_run, table, has_arbiter):
    """With the arbiter, the tuned model writes the first answer while the base model writes the second."""
    assistant = Assistant.from_run(trained_run, {"arbiter.held_back": 0.1, "testing.batch_tokens": 4096})
    assistant.predictor.arbiter = Arbiter(reads_evidence=True) if has_arbiter else None
    assistant.max_new_tokens = 12
    image_infos = require_images([table.parent / f"images/{index}.png" for index in (1, 2)])
    questions = ["Describe the red square.", "Why?"]
    expected = [assistant.ask(image.path, question)[0] for image, question in zip(image_infos, questions, strict=True)]
    assert len({reply.answered_by for reply in expected}) == 1 + has_arbiter
    batcher = Batcher(assistant)
    events = queue.SimpleQueue()

    def create_job(index, on_event):
        example = Example(image_infos[index], (questions[index],))
        return Job(example, DecodingOptions(12), on_event, top_logprob_count=0)

    unsubmitted_jobs = [create_job(1, lambda event: events.put((1, event)))]

    def submit_second_job(event):
        events.put((0, event))
        if isinstance(event, Delta) and unsubmitted_jobs:
            batcher.submit_jobs([unsubmitted_jobs.pop()])

    batcher.submit_jobs([create_job(0, submit_second_job)])
    token_order = []
    answers = {}
    while len(answers) < 2:
        index, event = events.get(timeout=60)
        if isinstance(event, Delta):
            token_order.append(index)
        elif isinstance(event, JobResult):
            answers[index] = event.answer
    assert token_order[:5] == [0, 0, 1, 0, 1]
    assert [answers[0], answers[1]] == [reply.answer for reply in expected]
