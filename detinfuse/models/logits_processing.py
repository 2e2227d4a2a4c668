"""The logits processors of a model's generation config, applied to the branches of prefix trees."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import RepetitionPenaltyLogitsProcessor

from detinfuse.models.attention import build_attention_mask
from detinfuse.models.generation_config import get_generate_options, get_logits_settings
from detinfuse.models.packing import PackedSequence
from detinfuse.models.vlm import Vlm


class BranchLogitsProcessor:
    """Holds each active branch's token IDs, so that its logits are processed as `generate` would on a separate row."""

    def __init__(self, vlm: Vlm) -> None:
        self._vlm = vlm
        # Shape (branches, tokens). A row is left-padded with its first token, which does not change the repetition
        # penalty.
        self._input_ids = torch.zeros(0, 1, dtype=torch.long, device=vlm.device)
        self._offsets: list[int] = []
        self._branch_processors: list[Any] = []
        settings = get_logits_settings(vlm.family.generation_config)
        self._batch_processor = None
        # The other processors depend on the prompt's length or content.
        if settings.keys() == {"repetition_penalty"}:
            self._batch_processor = RepetitionPenaltyLogitsProcessor(settings["repetition_penalty"])

    def add_branches(self, sequence: PackedSequence, token_limits: Sequence[int]) -> None:
        """Append the branches of `sequence`. `token_limits` has the `max_new_tokens` of each."""
        vlm = self._vlm
        input_ids = sequence.input_ids.where(sequence.input_ids >= 0, vlm.family.image_token_id)
        prompts = [input_ids[is_ancestor] for is_ancestor in build_attention_mask(sequence, sequence.logit_indices)]
        length = max(self._input_ids.shape[1], *map(len, prompts))
        shift = length - self._input_ids.shape[1]
        self._offsets = [offset + shift for offset in self._offsets] + [length - len(prompt) for prompt in prompts]
        old_rows = torch.cat([self._input_ids[:, :1].expand(-1, shift), self._input_ids], 1)
        new_rows = torch.stack([pad(prompt, (length - len(prompt), 0), value=int(prompt[0])) for prompt in prompts])
        self._input_ids = torch.cat([old_rows, new_rows.to(vlm.device)])
        if not self._batch_processor:
            limited_prompts = zip(prompts, token_limits, strict=True)
            self._branch_processors += [_build_processors(vlm, prompt, limit) for prompt, limit in limited_prompts]

    def process_logits(self, logits: Tensor) -> Tensor:
        """Map logits of shape (branches, vocabulary size) to scores of the same shape, in fp32."""
        logits = logits.float()
        if self._batch_processor:
            return self._batch_processor(self._input_ids, logits)
        scores = [
            processors(self._input_ids[index, None, self._offsets[index] :], logits[index, None])
            for index, processors in enumerate(self._branch_processors)
        ]
        return torch.cat(scores)

    def append_tokens(self, token_ids: Tensor) -> None:
        self._input_ids = torch.cat([self._input_ids, token_ids[:, None]], 1)

    def keep_branches(self, indices: list[int]) -> None:
        """Keep the branches at `indices`, in that order, and drop the padding that all of them have."""
        shift = min((self._offsets[index] for index in indices), default=self._input_ids.shape[1] - 1)
        self._input_ids = self._input_ids[indices, shift:]
        self._offsets = [self._offsets[index] - shift for index in indices]
        if self._branch_processors:
            self._branch_processors = [self._branch_processors[index] for index in indices]


def _build_processors(vlm: Vlm, prompt: Tensor, max_new_tokens: int) -> Any:
    """Let `generate` build its `LogitsProcessorList` for `prompt`, and return that without running the model."""

    def get_processors(model: Any, input_ids: Tensor, logits_processor: Any, **options: Any) -> Any:
        return logits_processor

    input_ids = prompt[None].to(vlm.device)
    return vlm.network.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        use_cache=False,
        custom_generate=get_processors,
        **get_generate_options(vlm.family.stop_token_ids, max_new_tokens),
    )
