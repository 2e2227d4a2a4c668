"""Selecting each generation's next token from its logits: greedily or by sampling, and within its schema."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from detinfuse.models.generation import Generation, Sampling
from detinfuse.models.probabilities import TokenLogprobs

# Under a schema, no allowed token scores lower, so that a logits processor cannot exclude all of them.
MIN_ALLOWED_LOGIT = -1e4


def select_tokens(logits: Tensor, generations: Sequence[Generation]) -> tuple[Tensor, Tensor]:
    """Select a token from each row of `logits`, of shape (generations, vocabulary size). Nothing is copied to the host.

    Returns:
        The token IDs, and one row for each generation that `parse_step` reads. The probabilities in those rows are
        the model's, before any temperature or schema.
    """
    # On a CPU in bf16, `argmax` takes six times as long.
    token_ids = logits.max(-1).indices
    for index, generation in enumerate(generations):
        if generation.matcher or generation.options.sampling:
            token_ids[index] = _select_token(logits[index].float(), generation)
    top_token_count = max(generation.options.top_token_count for generation in generations)
    selected_ids = token_ids[:, None]
    if not top_token_count:
        return token_ids, selected_ids
    logprobs = logits.float().log_softmax(-1)
    top_logprobs, top_ids = logprobs.topk(top_token_count)
    # One tensor takes one copy to the host. fp32 is exact for IDs up to 2**24.
    columns = [selected_ids.float(), top_ids.float(), logprobs.gather(1, selected_ids), top_logprobs]
    return token_ids, torch.cat(columns, 1)


def parse_step(row: Sequence[float]) -> TokenLogprobs:
    """Parse a row that `select_tokens` returned."""
    if len(row) == 1:
        return TokenLogprobs(int(row[0]))
    token_id, *top_ids = map(int, row[: len(row) // 2])
    logprob, *top_logprobs = row[len(row) // 2 :]
    return TokenLogprobs(token_id, logprob, list(zip(top_ids, top_logprobs, strict=True)))


def _select_token(logits: Tensor, generation: Generation) -> Tensor:
    if generation.matcher:
        is_allowed = generation.matcher.compute_allowed_mask(len(logits)).to(logits.device)
        logits = logits.clamp(min=MIN_ALLOWED_LOGIT).where(is_allowed, -math.inf)
    if generation.options.sampling and generation.random:
        return _sample_token(logits, generation.options.sampling, generation.random.random())
    return logits.max(-1).indices


def _sample_token(logits: Tensor, sampling: Sampling, quantile: float) -> Tensor:
    """Return the token at `quantile` of the cumulative distribution, so that a seed is independent of the batch."""
    scores = logits[None] / sampling.temperature
    if sampling.top_k > 0:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    if sampling.min_p > 0:
        scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    cumulative = scores[0].double().softmax(-1).cumsum(-1)
    return (cumulative[:-1] <= quantile * cumulative[-1]).sum()
