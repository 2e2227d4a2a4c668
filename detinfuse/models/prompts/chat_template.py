"""Deriving a `PromptTemplate` from a model's Jinja chat template, by rendering conversations of sentinel strings."""

from typing import Any

import jinja2

from detinfuse.models.prompts.templates import PromptTemplate
from detinfuse.utils import InputError

QUESTION_SENTINEL = "Qq1stQq"
ANSWER_SENTINEL = "Aa1stAa"
FOLLOW_UP_SENTINEL = "Qq2ndQq"


def parse_chat_template(
    hf_tokenizer: Any, chat_template: str, placeholder: str, image_markup: str, model_name: str
) -> PromptTemplate:
    """Return the template that renders the same text as `chat_template`.

    Args:
        placeholder: The text that `chat_template` writes for an image.
        image_markup: The text that the processor substitutes for `placeholder`.

    Raises:
        InputError: `chat_template` cannot render a conversation that starts with one image.
    """

    def render_turns(*turns: str, image_count: int = 1) -> str:
        messages: Any = [
            {"role": role, "content": [{"type": "text", "text": turn}]}
            for role, turn in zip(("user", "assistant", "user"), turns, strict=False)
        ]
        messages[0]["content"][:0] = [{"type": "image"}] * image_count
        # A reasoning model would otherwise spend a short answer's tokens on its think block.
        options = {"add_generation_prompt": len(turns) % 2 == 1, "enable_thinking": False, "tokenize": False}
        text = hf_tokenizer.apply_chat_template(messages, chat_template=chat_template, **options)
        adds_bos_token = hf_tokenizer.bos_token and hf_tokenizer("a")["input_ids"][0] == hf_tokenizer.bos_token_id
        return text.removeprefix(hf_tokenizer.bos_token) if adds_bos_token else text

    try:
        image_prefix, generation_prompt = render_turns(QUESTION_SENTINEL).split(QUESTION_SENTINEL)
        text_only_prefix, _ = render_turns(QUESTION_SENTINEL, image_count=0).split(QUESTION_SENTINEL)
        last_turn = render_turns(QUESTION_SENTINEL, ANSWER_SENTINEL).split(QUESTION_SENTINEL)[1]
        before_answer, after_answer = last_turn.split(ANSWER_SENTINEL)
        conversation = render_turns(QUESTION_SENTINEL, ANSWER_SENTINEL, FOLLOW_UP_SENTINEL)
        history_turn = conversation.split(QUESTION_SENTINEL)[1].split(FOLLOW_UP_SENTINEL)[0]
        before_history_answer, after_history_answer = history_turn.split(ANSWER_SENTINEL)
    except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{model_name}: the chat template cannot render a conversation with an image ({error})"
        ) from None
    if image_prefix.count(placeholder) != 1:
        raise InputError(
            f"{model_name}: the chat template does not write exactly one {placeholder} before the question"
        )

    def find_next_image() -> str:
        """Return the text that each further image appends to `image_prefix`, or "" if there is no such text."""
        try:
            prefixes = [
                render_turns(QUESTION_SENTINEL, image_count=count).split(QUESTION_SENTINEL)[0] for count in (2, 3)
            ]
        except (jinja2.TemplateError, TypeError, ValueError, IndexError):
            return ""
        text = prefixes[0].removeprefix(image_prefix)
        return text if text.count(placeholder) == 1 and prefixes[1] == image_prefix + 2 * text else ""

    answer_suffix = _find_answer_suffix(hf_tokenizer, after_answer)
    answer_prefix = before_answer.removeprefix(generation_prompt) if before_answer.startswith(generation_prompt) else ""
    is_history_different = before_history_answer != generation_prompt + answer_prefix
    return PromptTemplate(
        preamble="",
        image_prefix=image_prefix.replace(placeholder, image_markup),
        generation_prompt=generation_prompt,
        answer_suffix=answer_suffix,
        turn_separator=after_history_answer.removeprefix(answer_suffix),
        answer_prefix=answer_prefix,
        text_only_prefix=text_only_prefix,
        history_answer_prefix=before_history_answer if is_history_different else None,
        next_image=find_next_image().replace(placeholder, image_markup),
    )


def _find_answer_suffix(hf_tokenizer: Any, after_answer: str) -> str:
    """Return `after_answer` up to the end of its first added token, or the EOS token if it has none."""
    added_tokens = [token for token in hf_tokenizer.get_added_vocab() if token.strip() and token in after_answer]
    if not added_tokens:
        return "{eos}"
    return after_answer[: min(after_answer.index(token) + len(token) for token in added_tokens)]
