"""Fitting the activations of a training pass into a GPU's free memory."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from detinfuse.models.blocks import BlockFunction, run_block
from detinfuse.models.vlm import LOSS_CHUNK_SIZE, Vlm

# The values of `micro_batch_tokens: auto`. A GPU gets the smaller one if the larger one would need checkpointing.
CPU_MICRO_BATCH_TOKENS = 1024
MAX_GPU_MICRO_BATCH_TOKENS = 4096
MIN_GPU_MICRO_BATCH_TOKENS = 2048
# The remainder covers fragmentation, library workspaces and the vision encoder.
USABLE_MEMORY_FRACTION = 0.85
# The logits in bf16 and in fp32, their log-softmax and its gradient.
BYTES_PER_LOGIT = 14
# The block in the backward pass holds its recomputed activations and their gradients.
TRANSIENT_BLOCK_COUNT = 2


@dataclass
class ActivationBudget:
    """The memory that a forward pass may keep for its backward pass.

    Attributes:
        block_bytes: What one block keeps for each token.
        checkpoint_bytes: The same for a checkpointed block, which keeps only its input.
    """

    total_bytes: float
    block_count: int
    block_bytes: float
    checkpoint_bytes: int

    def count_checkpointed_blocks(self, token_count: int) -> int:
        """Return the fewest blocks to checkpoint for a pass of `token_count` tokens to fit, or all if none suffice."""
        for count in range(self.block_count):
            kept_count = self.block_count - count + TRANSIENT_BLOCK_COUNT
            if token_count * (kept_count * self.block_bytes + count * self.checkpoint_bytes) <= self.total_bytes:
                return count
        return self.block_count


def has_memory_budget(device: str) -> bool:
    """Return whether the memory of `device` decides the `auto` settings."""
    return device != "cpu"


def get_free_memory_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, including the blocks that PyTorch's allocator has cached."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def measure_saved_bytes(run_forward: Callable[[BlockFunction], object]) -> int:
    """Return the size of the tensors, other than weights, that the blocks save for the backward pass.

    The tensors are discarded instead of saved, so the measurement needs no more memory than inference.

    Args:
        run_forward: Runs one forward pass with this function for each block, and without checkpointing.
    """
    counted_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    byte_count = 0

    def count_tensor(tensor: Tensor) -> None:
        nonlocal byte_count
        storage = tensor.untyped_storage()
        if storage not in counted_storages:
            counted_storages.add(storage)
            byte_count += storage.nbytes()

    def run_counted_block(block: nn.Module, *arguments: Any, **options: Any) -> Any:
        counted_storages.update(parameter.untyped_storage() for parameter in block.parameters())
        with torch.autograd.graph.saved_tensors_hooks(count_tensor, torch.as_tensor):
            return run_block(block, *arguments, **options)

    run_forward(run_counted_block)
    return byte_count


def get_activation_memory_bytes(vlm: Vlm, optimizer: torch.optim.Optimizer) -> float:
    """Return the free memory that remains after the gradients, AdamW's state and the loss, before a step."""
    parameters: Iterable[Tensor] = (parameter for group in optimizer.param_groups for parameter in group["params"])
    # The gradient, and AdamW's two moments unless a checkpoint has restored them.
    training_bytes = sum(parameter.nbytes * (1 if optimizer.state.get(parameter) else 3) for parameter in parameters)
    loss_bytes = LOSS_CHUNK_SIZE * len(vlm.language_model.get_input_embeddings().weight) * BYTES_PER_LOGIT
    return USABLE_MEMORY_FRACTION * (get_free_memory_bytes(vlm.device) - training_bytes) - loss_bytes
