"""The chat template of an exported LLaVA, against the prompts of the original's `conv_vicuna_v1`."""

import jinja2
import pytest
from model_helpers import create_model_builder
from stock import VICUNA_SYSTEM_TEXT

IMAGE_QUESTION = {"role": "user", "content": [{"type": "text", "text": "Why?"}, {"type": "image"}]}


@pytest.fixture(scope="module")
def processor(model):
    return create_model_builder(model("llava")).family.build_processor(None)


def make_message(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([IMAGE_QUESTION], f"{VICUNA_SYSTEM_TEXT} USER: <image>\nWhy? ASSISTANT:"),
        ([make_message("system", "Be brief."), IMAGE_QUESTION], "Be brief. USER: <image>\nWhy? ASSISTANT:"),
        ([{"role": "developer", "content": "Be brief."}, IMAGE_QUESTION], "Be brief. USER: <image>\nWhy? ASSISTANT:"),
        (
            [IMAGE_QUESTION, make_message("assistant", "So."), {"role": "user", "content": "Sure?"}],
            f"{VICUNA_SYSTEM_TEXT} USER: <image>\nWhy? ASSISTANT: So.</s>USER: Sure? ASSISTANT:",
        ),
        (
            [make_message("user", "Look."), IMAGE_QUESTION],
            f"{VICUNA_SYSTEM_TEXT} USER: Look. USER: <image>\nWhy? ASSISTANT:",
        ),
        (
            [make_message("assistant", "Hi."), IMAGE_QUESTION],
            f"{VICUNA_SYSTEM_TEXT} ASSISTANT: Hi.</s>USER: <image>\nWhy? ASSISTANT:",
        ),
    ],
)
def test_messages_are_rendered_by_role(processor, messages, expected):
    assert processor.apply_chat_template(messages, add_generation_prompt=True) == expected


def test_the_generation_prompt_is_added_only_on_request(processor):
    assert processor.apply_chat_template([IMAGE_QUESTION]) == f"{VICUNA_SYSTEM_TEXT} USER: <image>\nWhy? "


def test_an_unknown_role_is_rejected(processor):
    with pytest.raises(jinja2.TemplateError, match="Unsupported role tool"):
        processor.apply_chat_template([IMAGE_QUESTION, make_message("tool", "3")])
