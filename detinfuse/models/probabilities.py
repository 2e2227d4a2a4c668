"""The probabilities of an answer and of the answers that differ from it at one token."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

TOP_K = 6
# Texts that continue a prefix of lower probability are omitted, which bounds the cost of a long answer.
MIN_PREFIX_PROBABILITY = 1e-6


class TokenLogprobs(NamedTuple):
    """One step's selected token, and the most likely tokens as (token ID, log probability) in descending order."""

    token_id: int
    logprob: float = 0.0
    top_logprobs: Sequence[tuple[int, float]] = ()


class GenerationOutput(NamedTuple):
    """An answer.

    Attributes:
        candidate_probabilities: Maps text to probability, for the output and for each of its prefixes followed by
            another top-k token.
        is_truncated: Whether the answer ended at the token limit.
        is_cited: Whether the model named a fact of the evidence before `text`.
    """

    text: str
    candidate_probabilities: Mapping[str, float] = {}
    is_truncated: bool = False
    is_cited: bool = False


def iter_candidates(
    token_ids: Sequence[int],
    steps: Sequence[TokenLogprobs],
    decode: Callable[[Sequence[int]], str],
    stop_token_ids: Sequence[int],
) -> Iterator[tuple[str, float]]:
    """Yield the texts of `GenerationOutput.candidate_probabilities` with their probabilities. A text can repeat.

    Args:
        steps: One for each of `token_ids`, and one more if a stop token followed them.
    """
    prefix_probability = 1.0
    for length, selected_id in enumerate([*token_ids, None]):
        if length == len(steps):
            yield decode(token_ids), prefix_probability
            break
        for token_id, logprob in steps[length].top_logprobs[:TOP_K]:
            if token_id != selected_id:
                ending = [] if token_id in stop_token_ids else [token_id]
                yield decode([*token_ids[:length], *ending]), prefix_probability * math.exp(logprob)
        prefix_probability *= math.exp(steps[length].logprob)
        if prefix_probability < MIN_PREFIX_PROBABILITY:
            break
