"""The client for a model behind an OpenAI-compatible API. Nothing is sent unless the user configures its URL."""

import itertools
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from detinfuse.config.components import EndpointConfig
from detinfuse.data.markup import restore_think_tag
from detinfuse.utils import InputError

T = TypeVar("T")
R = TypeVar("R")

# The circuit breaker opens at this many consecutive failures: see `Endpoint.map_requests`.
MAX_CONSECUTIVE_FAILURES = 16
MAX_ERROR_CHARACTERS = 300
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
REASONING_END_TAG = re.compile(r"</think(?:ing)?>")
# A model answers this in a few tokens, unless it reasons first.
PROBE_QUESTION = "Reply with the single word OK."
PROBE_MAX_TOKENS = 1024
# OpenAI's reasoning models count their hidden reasoning tokens against the token limit, so this is added to it.
REASONING_TOKEN_BUDGET = 4096
# The answer that is recorded for a refusal without text, and the error codes with which servers report a refusal.
REFUSAL_TEXT = "[refused]"
REFUSAL_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")


class RequestError(InputError):
    """A request to an endpoint produced no usable reply, even after its retries."""


def strip_reasoning(reply: str) -> str:
    """Return the text after the last `</think>` tag. Return "" if `reply` ends inside its reasoning."""
    answer = REASONING_END_TAG.split(reply)[-1]
    if re.match(r"\s*<think(ing)?>", answer):
        return ""
    # A reply without reasoning keeps its whitespace, on which the official scorers' results can depend.
    return reply if answer == reply else answer.strip()


def get_api_key(config: EndpointConfig) -> str:
    """Return the value of the environment variable `config.key_variable`, or "" if it is not set."""
    return os.environ.get(config.key_variable, "").strip()


def format_api_error(error: Exception, api_key: str) -> str:
    """Return the start of the error's message with `api_key` redacted, since authentication errors can quote it."""
    message = str(error)
    if api_key:
        message = message.replace(api_key, "[key]")
    return message[:MAX_ERROR_CHARACTERS]


def find_unsupported_fields(error: Exception) -> set[str]:
    """Return the fields that a 400 response rejects in the way of OpenAI's reasoning models."""
    if not re.search("(?i)unsupported|not support", str(error)):
        return set()
    return {name for name in ("max_tokens", "temperature") if name in str(error)}


def _get_reasoning(message: Any) -> str:
    """Return the reasoning that vLLM, llama.cpp or Ollama moved out of `content`."""
    return getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""


class Endpoint:
    """A thread-safe client for the chat completions of `model`, with retries and a circuit breaker."""

    def __init__(self, config: EndpointConfig, model: str) -> None:
        import openai

        self.config = config
        self.model = model
        self._consecutive_failures: list[RequestError] = []
        self._next_attempt_time = 0.0
        self._unsupported_fields: set[str] = set()
        self._starts_with_reasoning: bool | None = None
        self._probe_lock = threading.Lock()
        self._api_key = get_api_key(config)
        self._client = openai.OpenAI(
            base_url=config.url, api_key=self._api_key or "none", max_retries=config.retries, timeout=config.timeout
        )

    @property
    def _is_circuit_open(self) -> bool:
        return len(self._consecutive_failures) >= MAX_CONSECUTIVE_FAILURES

    def request_reply(
        self, content: Any, max_tokens: int, temperature: float = 0.0, history: Sequence[Any] = (), schema: str = ""
    ) -> str:
        """Return the reply to a user message, without any reasoning. A refusal is a reply.

        Args:
            content: The message's text, or its list of content parts.
            history: The contents of the earlier messages, alternating from the user to the assistant.
            schema: The JSON text of a schema for the server to enforce.

        Raises:
            RequestError: If the request fails, or if the token limit is reached before the answer begins. With
                `schema`, also if the reply is truncated or is not JSON.
        """
        import openai

        try:
            build_fields = partial(self._build_fields, max_tokens, temperature, schema=schema)
            completion = self._create_completion([*history, content], build_fields)
            answer = self._extract_answer(completion, content)
            if schema:
                self._check_json_answer(completion, answer)
            return answer
        except (openai.OpenAIError, ValueError) as error:
            if isinstance(error, openai.BadRequestError) and error.code in REFUSAL_CODES and not schema:
                return REFUSAL_TEXT
            raise RequestError(f"{self.config.url}: {format_api_error(error, self._api_key)}") from None
        except (AttributeError, IndexError, TypeError):
            raise RequestError(f"{self.config.url}: the response contains no message") from None

    def _check_json_answer(self, completion: Any, answer: str) -> None:
        if completion.choices[0].finish_reason == "length":
            raise RequestError(
                f"{self.config.url}: the JSON reply ended at the token limit. Raise testing.max_new_tokens"
            )
        try:
            json.loads(answer)
        except (ValueError, RecursionError):
            raise RequestError(f"{self.config.url}: the reply is not JSON, although the request has a schema") from None

    def _create_completion(self, contents: Sequence[Any], build_fields: Callable[[], dict[str, Any]]) -> Any:
        """Send a conversation, and send it again with other fields if the server rejects one as unsupported."""
        import openai

        client = self._client.with_options(max_retries=0) if self._is_circuit_open else self._client
        roles = itertools.cycle(["user", "assistant"])
        messages: Any = [{"role": next(roles), "content": content} for content in contents]
        while True:
            fields = build_fields()
            try:
                return client.chat.completions.create(model=self.model, messages=messages, extra_body=fields)
            except openai.BadRequestError as error:
                self._unsupported_fields |= find_unsupported_fields(error)
                if build_fields() == fields:
                    raise

    def _build_fields(
        self, max_tokens: int, temperature: float, override_limit: bool = False, schema: str = ""
    ) -> dict[str, Any]:
        """Merge the defaults with `config.parameters`, whose token limit applies unless `override_limit`."""
        fields: dict[str, Any] = {} if "temperature" in self._unsupported_fields else {"temperature": temperature}
        rejects_max_tokens = "max_tokens" in self._unsupported_fields
        if "max_completion_tokens" not in self.config.parameters:
            fields["max_tokens"] = max_tokens + REASONING_TOKEN_BUDGET if rejects_max_tokens else max_tokens
        fields = {name: value for name, value in (fields | self.config.parameters).items() if value is not None}
        if schema:
            json_schema = {"name": "answer", "schema": json.loads(schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if override_limit:
            fields |= {name: max(fields[name], max_tokens) for name in TOKEN_LIMIT_FIELDS if name in fields}
        if rejects_max_tokens and "max_tokens" in fields:
            fields.setdefault("max_completion_tokens", fields.pop("max_tokens"))
        return fields

    def _extract_answer(self, completion: Any, content: Any) -> str:
        choice = completion.choices[0]
        text = choice.message.content or choice.message.refusal or ""
        answer = strip_reasoning(text)
        if answer.strip() and not self._is_truncated_reasoning(completion, content):
            return answer
        if choice.finish_reason == "content_filter":
            return REFUSAL_TEXT
        if choice.finish_reason == "length" or answer != text:
            limit_field = "max_completion_tokens" if "max_completion_tokens" in self.config.parameters else "max_tokens"
            raise RequestError(
                f"{self.config.url}: the token limit ran out before the answer began, which is typical of a "
                f"reasoning model. Increase the endpoint's setting parameters.{limit_field}"
            )
        if choice.message.content is None:
            raise RequestError(f"{self.config.url}: the response contains no message")
        return answer

    def _is_truncated_reasoning(self, completion: Any, content: Any) -> bool:
        """Return whether a reply without tags is reasoning whose `<think>` tag was in the prompt or its template."""
        choice = completion.choices[0]
        text = choice.message.content or ""
        # `answered_by` identifies `detinfuse serve`, which restores the opening tag itself.
        if choice.finish_reason != "length" or REASONING_END_TAG.search(text) or hasattr(completion, "answered_by"):
            return False
        if reasoning := _get_reasoning(choice.message).strip():
            # Some servers copy truncated reasoning into `content`.
            return reasoning == text.strip()
        question = content if isinstance(content, str) else content[-1].get("text", "")
        if restore_think_tag(text, question) != text:
            return True
        with self._probe_lock:
            if self._starts_with_reasoning is None:
                self._starts_with_reasoning = self._detect_reasoning(content)
            return self._starts_with_reasoning

    def _detect_reasoning(self, content: Any) -> bool:
        """Replace the question in `content` with `PROBE_QUESTION`, and return whether the reply has reasoning."""
        probe: Any = PROBE_QUESTION
        if not isinstance(content, str):
            probe = [part | {"text": PROBE_QUESTION} if "text" in part else part for part in content]
        build_fields = partial(self._build_fields, PROBE_MAX_TOKENS, 0.0, override_limit=True)
        choice = self._create_completion([probe], build_fields).choices[0]
        has_reasoning = REASONING_END_TAG.search(choice.message.content or "") or _get_reasoning(choice.message).strip()
        return bool(has_reasoning) or choice.finish_reason == "length"

    def map_requests(self, send_request: Callable[[T], R], items: Iterable[T]) -> Iterator[R | RequestError]:
        """Yield `send_request(item)` or its `RequestError` for each item, in order.

        Requests run on `config.concurrency` threads. After `MAX_CONSECUTIVE_FAILURES`, the circuit breaker opens, and
        the remaining items fail without a request. Each later call then sends its first item without retries, and
        sends the others if that one succeeds.
        """

        def send_item(item: T) -> R | RequestError:
            try:
                result = send_request(item)
            except RequestError as error:
                self._consecutive_failures.append(error)
                return error
            self._consecutive_failures = []
            return result

        def send_unless_open(item: T) -> R | RequestError:
            failures = self._consecutive_failures
            return failures[-1] if len(failures) >= MAX_CONSECUTIVE_FAILURES else send_item(item)

        pending = list(items)
        start_time = time.monotonic()
        if pending and self._is_circuit_open and start_time >= self._next_attempt_time:
            result = send_item(pending.pop(0))
            # Without this delay, a server that hangs would cost one timeout for every batch of a job.
            if time.monotonic() - start_time >= self.config.timeout:
                self._next_attempt_time = time.monotonic() + self.config.timeout
            yield result
        pool = ThreadPoolExecutor(self.config.concurrency)
        try:
            yield from pool.map(send_unless_open, pending)
        finally:
            pool.shutdown(cancel_futures=True)
