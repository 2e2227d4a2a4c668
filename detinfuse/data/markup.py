"""Markup inside answers: grounding markers and reasoning tags."""

import re

# The delimiters of a box and of the phrase that it locates, in Qwen-VL and InternVL.
GROUNDING_MARKER = re.compile(r"<\|(?:object_ref|box|quad)_(?:start|end)\|>|</?(?:ref|box|quad)>")
THINK_TAG = re.compile(r"</?think(?:ing)?>")


def restore_think_tag(reply: str, prompt: str) -> str:
    """Prefix `reply` with the opening think tag that ends `prompt`, unless the reply has a think tag itself.

    Without the tag, reasoning that was truncated at the token limit is indistinguishable from an answer.
    """
    opening_tag = re.search(r"(<think(?:ing)?>)\s*\Z", prompt)
    if opening_tag and not THINK_TAG.search(reply):
        return opening_tag[1] + reply
    return reply
