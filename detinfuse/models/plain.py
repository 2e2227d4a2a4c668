"""The plain path: each conversation is a separate sequence, run by the model's own `forward` and `generate`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from detinfuse.backends.feature_cache import FeatureCache
from detinfuse.data.images import ImageInfo
from detinfuse.models.families.plain import PlainFamily
from detinfuse.models.generation_config import get_generate_options
from detinfuse.models.packing import PackedSequence, Packer, TrainingBatch, shift_labels
from detinfuse.models.prompts.encoding import TokenizedPrompt
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.vlm import Vlm
from detinfuse.utils.distributed import DistributedContext


class PlainPacker(Packer):
    """Packs each conversation into its own sequence, with the inputs from the model's processor."""

    family: PlainFamily

    def build_training_batch(self, groups: Iterable[Sequence[Prompt]], max_tokens: int) -> TrainingBatch:
        """Put one sequence in each micro-batch: each is a forward pass, and FSDP's ranks must run equally many."""
        return super().build_training_batch(groups, max_tokens=1)

    def _pack_trees(
        self, encoded_prompts: Sequence[TokenizedPrompt], max_tokens: int
    ) -> Iterator[tuple[PackedSequence, list[int]]]:
        images = encoded_prompts[0].prompt.example.images
        if images:
            prefix_ids, replaced_count, inputs = self.family.prepare_image_inputs(images)
        else:
            prefix_ids = np.zeros(0, int)
            replaced_count = 0
            inputs = self.family.text_inputs
        for index, encoded in enumerate(encoded_prompts):
            # The processor's tokens replace the image slots.
            encoded = encoded._replace(
                input_ids=np.append(prefix_ids, encoded.input_ids[replaced_count:]),
                loss_mask=np.append(np.zeros(len(prefix_ids), bool), encoded.loss_mask[replaced_count:]),
            )
            input_ids, logit_indices, labels = map(torch.from_numpy, shift_labels(encoded))
            length = len(input_ids)
            sequence = PackedSequence(
                input_ids=input_ids,
                subtree_ends=torch.full_like(input_ids, length),
                position_ids=torch.arange(length)[None],
                logit_indices=logit_indices,
                labels=labels,
                processor_inputs=_extend_token_inputs(inputs, length),
            )
            yield sequence, [index]


def _extend_token_inputs(inputs: dict[str, Any], length: int) -> dict[str, Any]:
    """Extend each input that has a value for each token, such as a token type, by repeating its last value."""
    shape = inputs["input_ids"].shape
    token_indices = torch.arange(length).clamp(max=shape[1] - 1)
    return {
        name: value[:, token_indices] if isinstance(value, Tensor) and value.shape[:2] == shape else value
        for name, value in inputs.items()
    }


class PlainVlm(Vlm):
    """Runs a transformers model as one unit, on one sequence at a time."""

    def train(self, mode: bool = True) -> Self:
        """Set the language model's training mode. All other modules stay in eval mode."""
        nn.Module.train(self, False)
        self.training = mode
        self.language_model.train(mode)
        return self

    def cache_image_features(
        self, images: Iterable[ImageInfo], feature_cache: FeatureCache, distributed: DistributedContext
    ) -> None:
        """Do nothing, since the model computes image features only inside its forward pass."""

    def _prepare_inputs(self, sequence: PackedSequence) -> dict[str, Any]:
        inputs = {**sequence.processor_inputs, "input_ids": sequence.input_ids[None]}
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                inputs[name] = value.to(self.device, self.dtype if value.is_floating_point() else None)
        return inputs

    def compute_logits(self, sequence: PackedSequence) -> Tensor:
        """Return the logits at `sequence.logit_indices`, in shape (indices, vocabulary size)."""
        inputs = self._prepare_inputs(sequence)
        logit_indices = sequence.logit_indices.to(self.device)
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            return self.network(**inputs, use_cache=False, logits_to_keep=logit_indices).logits[0]
        return self.network(**inputs, use_cache=False).logits[0, logit_indices]

    def compute_loss(self, sequences: Sequence[PackedSequence]) -> Tensor:
        with self.enable_autocast():
            logits = torch.cat([self.compute_logits(sequence) for sequence in sequences]).float()
        labels = torch.cat([sequence.labels for sequence in sequences]).to(self.device)
        return nn.functional.cross_entropy(logits, labels, reduction="sum")

    def generate_sequence(
        self,
        sequence: PackedSequence,
        max_new_tokens: int,
        append_token: Callable[[int], bool],
        on_logits: Callable[[int, Tensor], None] | None,
    ) -> None:
        """Decode greedily with transformers' `generate`.

        Args:
            append_token: Receives each generated token ID, and returns whether to continue.
            on_logits: Receives each zero-based step and its logits.
        """

        def should_stop(input_ids: Tensor, *arguments: Any, **options: Any) -> Tensor:
            should_continue = append_token(int(input_ids[0, -1]))
            return input_ids.new_full((1,), not should_continue, dtype=torch.bool)

        def report_logits(input_ids: Tensor, logits: Tensor) -> Tensor:
            if on_logits:
                on_logits(input_ids.shape[1] - len(sequence.input_ids), logits)
            return logits

        with self.enable_autocast():
            self.network.generate(
                **self._prepare_inputs(sequence),
                **get_generate_options(self.family.stop_token_ids, max_new_tokens),
                use_cache=True,
                logits_processor=[report_logits],
                stopping_criteria=[should_stop],
            )
