"""Constraining an answer to a JSON schema, with llguidance."""

import functools
import json
from contextlib import suppress
from typing import Any

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prompts.guarded_tokenizer import sanitize_text
from detinfuse.utils import InputError

# With free whitespace, a small model can emit it until the token limit.
# These replace a schema's `x-guidance`, which could otherwise allow invalid values.
COMPILE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
# A verbose error quotes the entire grammar and the parser's state.
PARSER_LIMITS = LLParserLimits(verbose_errors=False)
MAX_ERROR_CHARACTERS = 300


class SchemaError(InputError):
    """A schema that passed validation could not be enforced during decoding."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The schema cannot be enforced: {cause}")


@functools.lru_cache(maxsize=2)
def _get_special_token_texts(family: ModelFamily) -> list[str]:
    """Return the added tokens that are not mere whitespace, as they would occur in JSON text."""
    return [json.dumps(token)[1:-1] for token in family.hf_tokenizer.get_added_vocab() if token.strip()]


@functools.lru_cache(maxsize=2)
def get_byte_tokenizer(family: ModelFamily) -> LLTokenizer:
    """Return llguidance's form of the model's tokenizer, which has the bytes of each token."""
    return from_tokenizer(family.hf_tokenizer, eos_token=family.stop_token_ids[0])


def _override_options(schema: str) -> dict[str, Any]:
    return json.loads(schema) | {"x-guidance": COMPILE_OPTIONS}


def _build_grammar(schema: str) -> str:
    """Return a grammar that allows only the tokenizer's own split of dictated text, such as a field's name."""
    return json.dumps({"grammars": [{"json_schema": _override_options(schema)}]})


def _build_unforced_grammar(schema: str) -> str:
    """Return a grammar that allows any split of the text into tokens."""
    return f'%llguidance {{"no_forcing": true}}\nstart: %json {json.dumps(_override_options(schema))}'


def _shorten_error(message: str) -> str:
    return " ".join(message.removesuffix("<non-verbose/>").split())[:MAX_ERROR_CHARACTERS]


def find_schema_error(schema: str) -> str:
    """Return why llguidance cannot enforce `schema`, which is JSON text, or "" if it can."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(_build_grammar(schema), limits=PARSER_LIMITS)
    return _shorten_error(messages[0]) if is_error else ""


class JsonMatcher:
    """Tracks which tokens can continue one answer under `schema`, which is JSON text."""

    def __init__(self, family: ModelFamily, schema: str) -> None:
        # The tokenizer would encode such text as its special token, which the grammar then rejects.
        spells_special_token = any(text in schema for text in _get_special_token_texts(family))
        grammar = _build_unforced_grammar(schema) if spells_special_token else _build_grammar(schema)
        self._matcher = LLMatcher(get_byte_tokenizer(family), grammar, log_level=0, limits=PARSER_LIMITS)

    def compute_allowed_mask(self, vocabulary_size: int) -> Tensor:
        """Return whether each token is allowed next, in shape (vocabulary size,) on the CPU."""
        # A model's output layer can have more rows than its tokenizer has tokens, or fewer.
        flags = self._matcher.compute_logit_bias()[:vocabulary_size].ljust(vocabulary_size, b"\0")
        return torch.frombuffer(bytearray(flags), dtype=torch.uint8) != 0

    def consume_token(self, token_id: int) -> bool:
        """Advance by one token, and return whether the JSON value is complete.

        Raises:
            SchemaError: The parser exceeded one of its limits, or no token of the model can continue the answer.
        """
        if not self._matcher.consume_token(token_id) or self._matcher.is_error():
            raise SchemaError(_shorten_error(self._matcher.get_error()))
        return self._matcher.is_stopped()


class JsonValidator(JsonMatcher):
    """Checks an answer that llama-server has constrained, since that server ignores some keywords of a schema.

    Its grammar allows other whitespace than `JsonMatcher` does, and puts an object's required fields first.
    """

    def __init__(self, family: ModelFamily, schema: str) -> None:
        self._family = family
        self._token_ids: list[int] = []
        grammar = _build_unforced_grammar(json.dumps(json.loads(schema, object_hook=_move_required_first)))
        self._matcher = LLMatcher(get_byte_tokenizer(family), grammar, log_level=0, limits=PARSER_LIMITS)

    def consume_token(self, token_id: int) -> bool:
        """Return whether `token_id` is the stop token. If so, raise `SchemaError` unless the answer is valid."""
        if token_id != self._family.stop_token_ids[0]:
            self._token_ids.append(token_id)
            return False
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(self._family.tokenizer.decode_tokens(self._token_ids)), ensure_ascii=False)
            token_ids, _ = self._family.tokenizer.encode_text(sanitize_text(text), add_special_tokens=False)
            if self._matcher.consume_tokens(token_ids.tolist()) and self._matcher.is_accepting():
                return True
        raise SchemaError("llama-server's answer does not match it, so it has a keyword that llama.cpp ignores")


def _move_required_first(schema: dict[str, Any]) -> dict[str, Any]:
    fields = schema.get("properties")
    required_names = schema.get("required")
    if isinstance(fields, dict) and isinstance(required_names, list):
        schema["properties"] = dict(sorted(fields.items(), key=lambda field: field[0] not in required_names))
    return schema
