"""A tokenizer that encodes a special token only where a template has marked it, never from user or OCR text."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from detinfuse.data.markup import GROUNDING_MARKER, THINK_TAG

# A Unicode noncharacter, which is reserved for internal use. `sanitize_text` removes it from all input.
MARK = "\ufdd0"
IMAGE_MARK = f"{MARK}image"
VECTOR_MARK = f"{MARK}vectors"
# The token IDs of those two marks, which stand for image embeddings and detection embeddings.
IMAGE_SLOT = -1
VECTOR_SLOT = -2
# Added tokens that are part of an answer and have no effect on a prompt's structure: box delimiters and coordinates.
_GROUNDING_TOKEN = re.compile(rf"{GROUNDING_MARKER.pattern}|<(?:loc|seg)_?\d+>")


def sanitize_text(text: str) -> str:
    """Replace `MARK` and lone surrogates in untrusted text."""
    return text.replace(MARK, "\ufffd").encode(errors="replace").decode()


def escape_detection_text(text: str) -> str:
    """Sanitize `text`, and insert a zero-width space in each grounding token that OCR or a class name spells."""
    return _GROUNDING_TOKEN.sub(lambda token: f"<\u200b{token[0][1:]}", sanitize_text(text))


class GuardedTokenizer:
    """A copy of a transformers tokenizer whose special tokens are prefixed with `MARK`.

    A prompt can therefore be tokenized in one piece, as the model's processor does it, while `</s>` in OCR output stays
    text. Grounding tokens such as `<|box_start|>` are ordinary vocabulary: encoded from text, and decoded to text.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self.eos_token: str = hf_tokenizer.eos_token
        self._original: Tokenizer = hf_tokenizer.backend_tokenizer
        serialized = json.loads(self._original.to_str())
        control_tokens = [token for token in serialized["added_tokens"] if _is_control_token(token)]
        ordinary_tokens = [token for token in serialized["added_tokens"] if not _is_control_token(token)]
        # Scorers need the think tags to separate a reply's reasoning from its answer.
        self._skipped_ids = {
            token["id"] for token in control_tokens if token["special"] and not THINK_TAG.fullmatch(token["content"])
        }
        self._guarded = Tokenizer.from_str(json.dumps(serialized | {"added_tokens": [], "padding": None}))
        self._guarded.no_truncation()

        model_ids = {IMAGE_MARK: IMAGE_SLOT, VECTOR_MARK: VECTOR_SLOT}
        self._guarded.add_tokens([AddedToken(mark, normalized=False) for mark in model_ids])
        for prefix, tokens in ((MARK, control_tokens), ("", ordinary_tokens)):
            model_ids |= {prefix + token["content"]: token["id"] for token in tokens}
            self._guarded.add_tokens([_build_added_token(prefix, token) for token in tokens])
        # Maps the guarded tokenizer's IDs to the model's.
        self._id_map = np.arange(max(self._guarded.get_vocab_size(), self._original.get_vocab_size()))
        for content, model_id in model_ids.items():
            self._id_map[self._guarded.token_to_id(content)] = model_id
        longest_first = sorted((token["content"] for token in control_tokens), key=len, reverse=True)
        # "(?!)" never matches.
        self._control_token_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mark_special_tokens(self, template_text: str) -> str:
        """Mark the special tokens, `{eos}` and `{image}` in trusted text, so that `encode_text` encodes them."""
        text = template_text.replace("{eos}", self.eos_token)
        text = self._control_token_pattern.sub(lambda match: MARK + match[0], text)
        return text.replace("{image}", IMAGE_MARK)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the token IDs, and their (start, end) character offsets in shape (tokens, 2).

        Args:
            add_special_tokens: Prepend the BOS token, if the model's tokenizer does.
        """
        encoding = self._guarded.encode(text, add_special_tokens=add_special_tokens)
        return self._id_map[encoding.ids], np.array(encoding.offsets).reshape(-1, 2)

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, without special tokens other than grounding tokens and think tags."""
        text_ids = [token_id for token_id in token_ids if token_id not in self._skipped_ids]
        return self._original.decode(text_ids, skip_special_tokens=False).strip()


def _is_control_token(token: dict[str, Any]) -> bool:
    if _GROUNDING_TOKEN.fullmatch(token["content"]):
        return False
    return token["special"] or token["content"].startswith("<")


def _build_added_token(prefix: str, token: dict[str, Any]) -> AddedToken:
    flags = {flag: token[flag] for flag in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(prefix + token["content"], **flags)
