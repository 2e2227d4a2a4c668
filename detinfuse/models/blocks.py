"""How the language model's blocks run in a training pass: eagerly or compiled, and with or without checkpointing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

# Takes a block and the arguments of its `forward`.
BlockFunction = Callable[..., Any]


def find_blocks(language_model: nn.Module) -> list[nn.Module]:
    return [module for module in language_model.modules() if isinstance(module, GradientCheckpointingLayer)]


def run_block(block: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Call the `forward` of the block's class, which `override_block_calls` does not replace."""
    return type(block).forward(block, *arguments, **options)


@contextmanager
def override_block_calls(
    blocks: Sequence[nn.Module], block_function: BlockFunction, checkpointed_count: int
) -> Iterator[None]:
    """Within the context, run each block through `block_function`, and checkpoint the first `checkpointed_count`."""

    def call_block(index: int, *arguments: Any, **options: Any) -> Any:
        if arguments and not arguments[0].requires_grad:
            # The first block then has the same graph as the others, and every rank of FSDP has a backward pass.
            arguments = (arguments[0] + arguments[0].new_zeros(()).requires_grad_(), *arguments[1:])
        function = partial(block_function, blocks[index], **options)
        if index < checkpointed_count:
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)

    for index, block in enumerate(blocks):
        block.forward = partial(call_block, index)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


class _AdjustableDropout(nn.Dropout):
    """Dropout whose probability is an input of a compiled graph, so that the same graph can run without dropout."""

    def __init__(self, probability: float, device: torch.device) -> None:
        super().__init__(probability)
        # Not a buffer: DDP would broadcast that, although another rank may run eagerly and lack it.
        self.probability = torch.tensor(probability, device=device)

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and torch.compiler.is_compiling()):
            return super().forward(inputs)
        is_kept = torch.rand_like(inputs, dtype=torch.float32) >= self.probability
        return (inputs * is_kept / (1 - self.probability)).to(inputs.dtype)


def compile_block_function(blocks: Sequence[nn.Module], device: torch.device) -> BlockFunction:
    """Return a compiled `run_block`. The weights are inputs of its graph, so all `blocks` of one kind share a graph.

    Compilation happens at the first call, and raises an error if a block does not trace as one graph.
    """
    for block in blocks:
        for name, module in list(block.named_modules()):
            if type(module) is nn.Dropout:
                block.set_submodule(name, _AdjustableDropout(module.p, device).train(module.training))
    # The graphs of an earlier stage or length would count against Dynamo's limit of eight for one function.
    torch.compiler.reset()
    return torch.compile(run_block, fullgraph=True, dynamic=False)


@contextmanager
def disable_dropout(model: nn.Module) -> Iterator[None]:
    """Switch dropout off within the context. Unlike eval mode, this does not recompile a block."""
    probabilities = {module: module.p for module in model.modules() if isinstance(module, nn.Dropout)}

    def set_probability(module: nn.Dropout, probability: float) -> None:
        module.p = probability
        if isinstance(module, _AdjustableDropout):
            module.probability.fill_(probability)

    for module in probabilities:
        set_probability(module, 0.0)
    try:
        yield
    finally:
        for module, probability in probabilities.items():
            set_probability(module, probability)
