"""`Generation`: the state of one answer while it is decoded, and the options with which its tokens are selected."""

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from detinfuse.data.markup import restore_think_tag
from detinfuse.models.evidence.citations import may_become_cited_answer, remove_citation
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.json_grammar import JsonMatcher, SchemaError
from detinfuse.models.probabilities import TOP_K, GenerationOutput, TokenLogprobs, iter_candidates

# A citation does not count against an answer's token limit, if it has at most this many tokens.
MAX_CITATION_TOKENS = 16

# As in OpenAI's API: the answer is complete, or it reached its token limit.
FinishReason = Literal["stop", "length"]


class Sampling(NamedTuple):
    """The parameters of random sampling, as in transformers' `generate`. The defaults filter no token."""

    temperature: float
    seed: int
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0


class DecodingOptions(NamedTuple):
    """How one answer is decoded.

    Attributes:
        sampling: None selects the most likely token.
        schema: A JSON schema, as JSON text, to which the answer is constrained.
        top_token_count: The number of most likely tokens to record at each step. With 0, no probability is computed.
    """

    max_new_tokens: int
    sampling: Sampling | None = None
    schema: str = ""
    top_token_count: int = TOP_K


class Generation:
    """One answer, to which a decoder appends tokens.

    Args:
        has_evidence: Whether the prompt's last question has evidence. The answer may then start with the name of one
            of its facts, which is removed.
        on_token: Receives this generation after each step, and returns whether to continue.

    Attributes:
        token_ids: The tokens so far, with any citation and without a stop token.
        steps: One for each of `token_ids`, and one for a stop token.
        is_finished: Whether decoding has ended. Setting it cancels the generation.
        finish_reason: None unless the model or the token limit ended the answer.
        error: Why the schema could not be enforced, if that ended the generation.
    """

    def __init__(
        self,
        family: ModelFamily,
        options: DecodingOptions,
        has_evidence: bool = False,
        on_token: Callable[["Generation"], bool] | None = None,
    ) -> None:
        self.family = family
        self.options = options
        self.may_cite = has_evidence and not options.schema
        self.on_token = on_token
        self.is_finished = False
        self.finish_reason: FinishReason | None = None
        self.error: SchemaError | None = None
        self.clear_tokens()

    def clear_tokens(self) -> None:
        """Discard all tokens. Decoding then repeats them, also if they are sampled."""
        options = self.options
        self.token_ids: list[int] = []
        self.steps: list[TokenLogprobs] = []
        # Whether the text so far is, or can become, a cited answer; and the number of tokens before its value.
        self._is_citing = self.may_cite
        self._citation_length = 0
        self.matcher = JsonMatcher(self.family, options.schema) if options.schema else None
        # Seeded with a string, because an integer seed loses its sign.
        self.random = random.Random(str(options.sampling.seed)) if options.sampling else None

    @property
    def max_token_count(self) -> int:
        """The token limit for an external decoder, including the allowance for a citation."""
        return self.options.max_new_tokens + (MAX_CITATION_TOKENS + 1 if self.may_cite else 0)

    def append_token(self, step: TokenLogprobs) -> None:
        """Append the token of `step`, unless the generation is finished."""
        if self.is_finished:
            return
        self.steps.append(step)
        stop_token_ids = self.family.stop_token_ids
        # Under a schema, the other stop tokens are either masked or part of the text.
        is_complete = step.token_id in (stop_token_ids[:1] if self.matcher else stop_token_ids)
        if not is_complete:
            self.token_ids.append(step.token_id)
        if self.matcher:
            try:
                is_complete = self.matcher.consume_token(step.token_id)
            except SchemaError as error:
                self.error = error
                self.is_finished = True
                return
        if self._is_citing:
            self._update_citation(is_complete)
        max_length = self._citation_length + self.options.max_new_tokens
        if len(self.token_ids) > max_length:
            # These tokens were generated only because they could have been a citation.
            del self.token_ids[max_length:]
            del self.steps[max_length:]
            self.finish_reason = "length"
        elif is_complete:
            self.finish_reason = "stop"
        elif len(self.token_ids) == max_length:
            self.finish_reason = "length"
        should_continue = self.on_token is None or self.on_token(self)
        self.is_finished = bool(self.finish_reason) or not should_continue

    def _update_citation(self, is_complete: bool) -> None:
        text = self.family.tokenizer.decode_tokens(self.token_ids)
        if not text.partition(":")[2]:
            self._citation_length = len(self.token_ids)
        is_citing = remove_citation(text) != text if is_complete else may_become_cited_answer(text)
        if not is_citing or self._citation_length > MAX_CITATION_TOKENS:
            self._is_citing = False
            self._citation_length = 0

    def get_answer_steps(self) -> list[TokenLogprobs]:
        """Return the steps of the tokens of `get_text`."""
        if self._is_citing and not self.finish_reason:
            return []
        return self.steps[self._citation_length : len(self.token_ids)]

    def get_text(self) -> str:
        """Return the answer so far, without a citation. It is empty while the text can become a cited answer."""
        text = self.family.tokenizer.decode_tokens(self.token_ids)
        if self._is_citing:
            return text.partition(":")[2].strip() if self.finish_reason else ""
        # The start of a JSON number would parse as another number.
        is_incomplete_json = self.matcher and self.finish_reason != "stop"
        return "" if is_incomplete_json and text.lstrip("-")[:1].isdecimal() else text

    def get_output(self) -> GenerationOutput:
        """Return the answer so far with its probabilities. Truncated reasoning gets the prompt's opening think tag."""
        family = self.family
        text = self.get_text()
        is_truncated = self.finish_reason == "length"
        if is_truncated and not self.matcher:
            text = restore_think_tag(text, family.template.generation_prompt)
        candidates = defaultdict[str, float](float)
        for candidate, probability in iter_candidates(
            self.token_ids, self.steps, family.tokenizer.decode_tokens, family.stop_token_ids
        ):
            candidates[remove_citation(candidate) if self.may_cite else candidate] += probability
        return GenerationOutput(text, dict(candidates), is_truncated, self._is_citing)
