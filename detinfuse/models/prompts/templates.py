"""The prompt templates of the model families."""

from typing import NamedTuple


class PromptTemplate(NamedTuple):
    """The fixed text of a conversation, which is the concatenation of:

        preamble, image_prefix, detection text,
        question, generation_prompt, answer_prefix, answer, answer_suffix,
        turn_separator, question, ...

    Attributes:
        image_prefix: Contains `{image}`, which stands for the image tokens.
        generation_prompt: Ends the prompt from which the model generates.
        answer_suffix: Ends an answer, and is part of the labels. `{eos}` stands for the tokenizer's EOS token.
        text_only_prefix: Replaces `image_prefix` in a conversation without an image.
        includes_question: False for captions, whose question is omitted.
        history_answer_prefix: If set, replaces `generation_prompt` and `answer_prefix` in all turns but the last.
            Reasoning models omit their think block there.
        next_image: Follows `image_prefix` once for each further image. Empty if the model takes only one image.
    """

    preamble: str
    image_prefix: str
    generation_prompt: str
    answer_suffix: str
    turn_separator: str
    answer_prefix: str = ""
    text_only_prefix: str = ""
    includes_question: bool = True
    history_answer_prefix: str | None = None
    next_image: str = ""

    def format_image_prefix(self, image_count: int) -> str:
        """Return the text between the preamble and the detection text."""
        return self.image_prefix + self.next_image * (image_count - 1) if image_count else self.text_only_prefix


VICUNA_SYSTEM_TEXT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

VICUNA_TEMPLATE = PromptTemplate(
    preamble=f"{VICUNA_SYSTEM_TEXT} USER: ",
    image_prefix="{image}\n",
    next_image="{image}\n",
    generation_prompt=" ASSISTANT:",
    answer_prefix=" ",
    answer_suffix="{eos}",
    turn_separator="USER: ",
)

# `VICUNA_TEMPLATE` in Jinja, for an exported LLaVA processor. System messages replace the default system text.
VICUNA_CHAT_TEMPLATE = r"""
{%- macro render_content(message) -%}
    {%- if message.content is string -%}
        {{- message.content -}}
    {%- else -%}
        {%- for part in message.content if part.type == "image" -%}{{- "<image>\n" -}}{%- endfor -%}
        {%- for part in message.content if part.type == "text" -%}{{- part.text -}}{%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
{%- set system_roles = ["system", "developer"] -%}
{%- for message in messages if message.role in system_roles -%}
    {{- render_content(message) + " " -}}
{%- else -%}
    {{- "SYSTEM_TEXT " -}}
{%- endfor -%}
{%- for message in messages if message.role not in system_roles -%}
    {%- if message.role == "user" -%}
        {{- "USER: " + render_content(message) + " " -}}
    {%- elif message.role == "assistant" -%}
        {{- "ASSISTANT: " + render_content(message) + eos_token -}}
    {%- else -%}
        {{- raise_exception("Unsupported role " + message.role + ". Use system, user or assistant.") -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "ASSISTANT:" -}}{%- endif -%}
""".replace("SYSTEM_TEXT", VICUNA_SYSTEM_TEXT)

# Fallbacks for a model that was saved without its chat template.
SMOLVLM_TEMPLATE = PromptTemplate(
    preamble="<|im_start|>User:",
    image_prefix="<fake_token_around_image>{image}<fake_token_around_image>",
    next_image="<fake_token_around_image>{image}<fake_token_around_image>",
    text_only_prefix=" ",
    generation_prompt="<end_of_utterance>\nAssistant:",
    answer_prefix=" ",
    answer_suffix="<end_of_utterance>",
    turn_separator="\nUser: ",
)

QWEN_TEMPLATE = PromptTemplate(
    preamble="<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n",
    image_prefix="<|vision_start|>{image}<|vision_end|>",
    next_image="<|vision_start|>{image}<|vision_end|>",
    generation_prompt="<|im_end|>\n<|im_start|>assistant\n",
    answer_suffix="<|im_end|>",
    turn_separator="\n<|im_start|>user\n",
)

# LLaVA's pretraining stage: an image and its caption.
CAPTION_TEMPLATE = PromptTemplate(
    preamble="",
    image_prefix="{image}",
    next_image="{image}",
    generation_prompt="",
    answer_suffix="\n",
    turn_separator="",
    includes_question=False,
)
