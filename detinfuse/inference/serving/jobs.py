"""`Job`: one choice of one request in the worker thread, and the events that it sends to the request's handler."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from detinfuse.data.examples import Example
from detinfuse.inference.prediction import Prediction
from detinfuse.inference.serving.protocol import ApiError
from detinfuse.inference.structured.schemas import Schema
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.generation import DecodingOptions, FinishReason, Generation
from detinfuse.models.json_grammar import get_byte_tokenizer
from detinfuse.models.probabilities import TokenLogprobs
from detinfuse.models.prompts.guarded_tokenizer import sanitize_text
from detinfuse.models.prompts.prompt import Prompt

# OpenAI's value for a token of probability 0, since JSON has no infinity.
MIN_LOGPROB = -9999.0


class Delta(NamedTuple):
    """New text of an answer, and the entries of OpenAI's `logprobs.content` for the new tokens."""

    text: str
    logprobs: list[dict[str, Any]]


class JobResult(NamedTuple):
    """A job's complete answer, with the `finish_reason` and `usage` values of OpenAI's response."""

    answer: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    prediction: Prediction


# A job sends its `Prompt`, then deltas, and last a `JobResult`. An `ApiError` can end it at any point.
Event = Prompt | Delta | JobResult | ApiError


@dataclass
class Job:
    """The state of one answer.

    Args:
        send: Delivers an event to the request's handler. It is called from the worker thread.
        top_logprob_count: The number of alternatives to report for each token. None reports no log probabilities.
        is_finished: Whether the final event was sent, or the client disconnected.
    """

    example: Example
    options: DecodingOptions
    send: Callable[[Event], object]
    stop_strings: Sequence[str] = ()
    schema: Schema | None = None
    top_logprob_count: int | None = None
    report_disagreement: bool = False
    is_finished: bool = False
    is_prompt_sent: bool = False
    prompt_tokens: int = 0
    _text: str = field(default="", init=False)
    _token_count: int = field(default=0, init=False)
    _finish_reason: FinishReason | None = field(default=None, init=False)

    def send_final_event(self, event: JobResult | ApiError) -> None:
        """Send `event` and finish the job, unless it is already finished."""
        if not self.is_finished:
            self.is_finished = True
            self.send(event)

    def restart_answer(self) -> None:
        """Prepare to receive the answer again from its start. What was already sent is not sent again."""
        self._finish_reason = None

    def stream_generation(self, generation: Generation) -> bool:
        """Send what is new in `generation`, and return whether the job needs more tokens."""
        if not (self.is_finished or self._finish_reason):
            steps = generation.get_answer_steps()
            self.update_answer(generation.get_text(), steps, generation.finish_reason, generation.family)
        return not (self.is_finished or self._finish_reason)

    def send_prediction(self, prediction: Prediction, family: ModelFamily) -> None:
        """Finish the job. An answer that was selected, and not streamed, is sent now."""
        if not self._finish_reason:
            self._send_selected_answer(prediction, family)
        elif self._finish_reason == "length":
            # This has the think tag of truncated reasoning.
            self._text = prediction.text
        finish_reason = self._finish_reason or "stop"
        self.send_final_event(JobResult(self._text, finish_reason, self.prompt_tokens, self._token_count, prediction))

    def _send_selected_answer(self, prediction: Prediction, family: ModelFamily) -> None:
        """Send the answer within the token limit. Its first token has the log of its confidence, and the others 0."""
        text = prediction.text
        token_ids = family.tokenizer.encode_text(sanitize_text(text), add_special_tokens=False)[0].tolist()
        is_truncated = prediction.is_truncated
        if len(token_ids) > self.options.max_new_tokens:
            is_truncated = True
            token_ids = token_ids[: self.options.max_new_tokens]
            # The start of a number would be valid JSON.
            text = family.tokenizer.decode_tokens(token_ids) if self.schema is None else ""
        logprob = math.log(prediction.confidence or 1.0)
        steps = [TokenLogprobs(token_id, 0.0 if index else logprob) for index, token_id in enumerate(token_ids)]
        self.update_answer(text, steps, "length" if is_truncated else "stop", family)

    def update_answer(
        self, text: str, steps: Sequence[TokenLogprobs], finish_reason: FinishReason | None, family: ModelFamily
    ) -> None:
        """Send the part of the answer that was not sent yet, up to the first stop string.

        Args:
            text, steps: The entire answer so far. A generation that is restarted repeats them from the start.
        """
        stop_index = min((text.index(stop) for stop in self.stop_strings if stop in text), default=None)
        self._finish_reason = finish_reason if stop_index is None else "stop"
        stable_text = text[:stop_index] if self._finish_reason else self._strip_unstable_suffix(text)
        logprobs = []
        if self.top_logprob_count is not None:
            logprobs = [_format_step(step, self.top_logprob_count, family) for step in steps[self._token_count :]]
        delta = Delta(stable_text[len(self._text) :], logprobs)
        self._token_count = max(self._token_count, len(steps))
        if delta.text or self._finish_reason:
            self._text = stable_text
        if delta.text or delta.logprobs:
            self.send(delta)

    def _strip_unstable_suffix(self, text: str) -> str:
        """Strip what the next token can change: an incomplete UTF-8 character, or the start of a stop string."""
        text = text.rstrip("\ufffd")
        max_stop_length = max(map(len, self.stop_strings), default=1)
        if max_stop_length > 1:
            text = text[: -(max_stop_length - 1)]
        return text.rstrip()


def _format_step(step: TokenLogprobs, top_count: int, family: ModelFamily) -> dict[str, Any]:
    def format_token(token_id: int, logprob: float) -> dict[str, Any]:
        content = get_byte_tokenizer(family).decode_bytes([token_id])
        return {"token": content.decode(errors="replace"), "logprob": max(MIN_LOGPROB, logprob), "bytes": list(content)}

    top_logprobs = [format_token(token_id, logprob) for token_id, logprob in step.top_logprobs[:top_count]]
    return format_token(step.token_id, step.logprob) | {"top_logprobs": top_logprobs}
