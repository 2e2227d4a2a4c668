"""How a stage's micro-batches run: their size, the checkpointed blocks, compilation, and recovery from failures."""

import logging
import time
from typing import Any

import torch
from torch import Tensor

from detinfuse.backends.tensor_buffer import map_nested
from detinfuse.config.schema import Config
from detinfuse.config.training import TrainingConfig
from detinfuse.datamodules.collators import MicroBatchLimit
from detinfuse.models import memory_budget
from detinfuse.models.attention import AttentionBackend, FlexTreeAttention
from detinfuse.models.blocks import (
    BlockFunction,
    compile_block_function,
    disable_dropout,
    find_blocks,
    override_block_calls,
    run_block,
)
from detinfuse.models.compilation import check_agreement, report_compile_failure
from detinfuse.models.micro_batches import MIN_FILLED_FRACTION, MicroBatch, StepBatch
from detinfuse.models.vlm import Vlm
from detinfuse.utils import InputError
from detinfuse.utils.errors import is_out_of_memory
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)

# The eager time above which compilation is assumed to pay: two minutes of compiling, for a fifth of the time saved.
MIN_COMPILED_STAGE_SECONDS = 600
# The limits on the relative difference from the eager path. Fused kernels round less often, which matters in bf16.
LOSS_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.02}
GRADIENT_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.25}
# Without a memory budget, `gradient_checkpointing: auto` checkpoints a model with at least this `model.billions`.
MIN_CHECKPOINTED_BILLIONS = 2


class MicroBatchRunner:
    """Computes the loss of each micro-batch of one stage on one rank. It never communicates with other ranks.

    Args:
        limit: The loader's limit on a micro-batch, which this lowers to fit the memory.
        eager_reason: Why the blocks are not compiled, or "" if they may be.
        is_sharded: Whether FSDP makes each pass a collective operation, so that no rank can add or repeat one.
    """

    def __init__(
        self,
        vlm: Vlm,
        config: Config,
        stage_config: TrainingConfig,
        limit: MicroBatchLimit,
        eager_reason: str,
        is_sharded: bool,
    ) -> None:
        self.limit = limit
        self._vlm = vlm
        self._compile_mode = config.model.compile
        self._stage_config = stage_config
        self._eager_reason = eager_reason
        self._is_sharded = is_sharded
        self._blocks = find_blocks(vlm.language_model)
        self._budget: memory_budget.ActivationBudget | None = None
        self._is_planned = is_sharded
        self._checkpoints_all_blocks = stage_config.gradient_checkpointing is True or (
            stage_config.gradient_checkpointing == "auto" and is_sharded
        )
        self._is_large_model = (config.model.billions or 0) >= MIN_CHECKPOINTED_BILLIONS
        self._compiled_function: BlockFunction = run_block
        self._has_tried_compiling = False
        self._compiled_length = 0
        self._differences: dict[str, float] = {}
        self._retry_count = 0

    def plan_memory(self, batch: StepBatch, optimizer: torch.optim.Optimizer) -> None:
        """Resolve the stage's `auto` memory settings at the first call that has a micro-batch."""
        if self._is_planned or not batch.micro_batches:
            return
        has_auto_checkpointing = self._stage_config.gradient_checkpointing == "auto"
        has_auto_size = self._stage_config.micro_batch_tokens == "auto"
        if not memory_budget.has_memory_budget(self._vlm.device.type):
            self._checkpoints_all_blocks |= has_auto_checkpointing and self._is_large_model
        elif self._blocks and (has_auto_checkpointing or has_auto_size):
            budget = self._measure_budget(batch.micro_batches[0], optimizer)
            if has_auto_checkpointing:
                self._budget = budget
            if has_auto_size and budget.count_checkpointed_blocks(self.limit.max_tokens) > 0:
                self.limit.max_tokens = min(self.limit.max_tokens, memory_budget.MIN_GPU_MICRO_BATCH_TOKENS)
            logger.info(
                f"A micro-batch has up to {self.limit.max_tokens:,} tokens, with gradient checkpointing in "
                f"{self._count_checkpointed_blocks(self.limit.max_tokens)} of {len(self._blocks)} layers."
            )
        self._is_planned = True

    def _measure_budget(
        self, micro_batch: MicroBatch, optimizer: torch.optim.Optimizer
    ) -> memory_budget.ActivationBudget:
        """Measure the eager path, which a compiled run can fall back to."""
        saved_bytes = memory_budget.measure_saved_bytes(lambda function: self._run_forward(micro_batch, function, 0))
        return memory_budget.ActivationBudget(
            total_bytes=memory_budget.get_activation_memory_bytes(self._vlm, optimizer),
            block_count=len(self._blocks),
            block_bytes=saved_bytes / len(self._blocks) / micro_batch.token_count,
            checkpoint_bytes=self._vlm.language_model.get_input_embeddings().weight[0].nbytes,
        )

    def _count_checkpointed_blocks(self, token_count: int) -> int:
        if self._checkpoints_all_blocks:
            return len(self._blocks)
        return self._budget.count_checkpointed_blocks(token_count) if self._budget else 0

    def prepare_compilation(self, batch: StepBatch, remaining_steps: int) -> None:
        """Compile the blocks for the fixed length of `batch`, and compare them with the eager blocks, if not yet done.

        Raises:
            MismatchError: The loss or the gradient differs.
        """
        micro_batch = next((micro_batch for micro_batch in batch.micro_batches if micro_batch.padded_length), None)
        if self._eager_reason or not micro_batch or micro_batch.padded_length == self._compiled_length:
            return
        self._compiled_length = 0
        if self._compile_mode == "auto":
            step_tokens = sum(member.token_count for member in batch.micro_batches)
            if step_tokens < MIN_FILLED_FRACTION * micro_batch.padded_length:
                return
            seconds = self._measure_eager_pass(micro_batch) * step_tokens / micro_batch.token_count * remaining_steps
            if seconds < MIN_COMPILED_STAGE_SECONDS:
                self._eager_reason = f"the remaining steps take about {seconds:.0f} s, too little to repay compilation"
                logger.info(f"Training runs eagerly: {self._eager_reason}.")
                return
        logger.info(f"Compiling the language model's blocks for {micro_batch.padded_length:,} tokens.")
        self._has_tried_compiling = True
        with measure_stage("compiling"):
            self._compiled_function = compile_block_function(self._blocks, self._vlm.device)
            with disable_dropout(self._vlm):
                eager_loss, eager_gradients = self._compute_gradients(micro_batch, is_compiled=False)
                loss, gradients = self._compute_gradients(micro_batch, is_compiled=True)
        dtype = self._vlm.dtype
        self._differences = {
            "loss_difference": check_agreement("the loss", [loss], [eager_loss], LOSS_TOLERANCES[dtype]),
            "gradient_difference": check_agreement(
                "the gradient", gradients, eager_gradients, GRADIENT_TOLERANCES[dtype]
            ),
        }
        self._compiled_length = micro_batch.padded_length

    def _measure_eager_pass(self, micro_batch: MicroBatch) -> float:
        """Return the seconds of a forward and backward pass. The first pass is a warmup, which loads the kernels."""
        for _ in range(2):
            start_time = time.perf_counter()
            loss = self._compute_gradients(micro_batch, is_compiled=False)[0]
            # This copy waits for all queued work of a GPU.
            loss.cpu()
        return time.perf_counter() - start_time

    def _compute_gradients(self, micro_batch: MicroBatch, is_compiled: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the loss and its gradients, without accumulating them or running DDP's hooks."""
        loss = self._compute_loss(micro_batch, is_compiled)
        parameters = [parameter for parameter in self._vlm.parameters() if parameter.requires_grad]
        return loss.detach(), torch.autograd.grad(loss, parameters, materialize_grads=True)

    def compute_loss(self, micro_batch: MicroBatch) -> Tensor:
        """Return the cross-entropy, summed over the labels of `micro_batch`."""
        return self._compute_loss(micro_batch, 0 < micro_batch.padded_length == self._compiled_length)

    def _compute_loss(self, micro_batch: MicroBatch, is_compiled: bool) -> Tensor:
        if is_compiled:
            checkpointed_count = self._count_checkpointed_blocks(micro_batch.padded_length)
            return self._run_forward(micro_batch, self._compiled_function, checkpointed_count, is_padded=True)
        return self._run_forward(micro_batch, run_block, self._count_checkpointed_blocks(micro_batch.token_count))

    def _run_forward(
        self, micro_batch: MicroBatch, block_function: BlockFunction, checkpointed_count: int, is_padded: bool = False
    ) -> Tensor:
        vlm = self._vlm
        sequences, tokens, mask = micro_batch.inputs.copy_to_device(vlm.device)
        with override_block_calls(self._blocks, block_function, checkpointed_count):
            if not vlm.family.shares_prefix:
                return vlm.compute_loss(sequences)
            attention_backend: AttentionBackend
            if is_padded:
                tokens = tokens.pad_tokens(micro_batch.padded_length)
                # A compiled graph's inputs must not be views whose buffer and offset change with each micro-batch.
                attention_backend = FlexTreeAttention(map_nested(mask, Tensor, torch.clone), micro_batch.padded_length)
            else:
                attention_backend = vlm.create_attention_backend(sequences)
            return vlm.compute_tree_loss(sequences, tokens, attention_backend)

    def recover_from_error(self, error: Exception, batch: StepBatch) -> str:
        """Change the settings so that repeating the step may avoid `error`. Return what changed, or "" if nothing."""
        if self._is_sharded or not batch.micro_batches:
            return ""
        if is_out_of_memory(error):
            return self._reduce_memory(max(micro_batch.token_count for micro_batch in batch.micro_batches))
        if self._eager_reason or not self._has_tried_compiling or isinstance(error, InputError):
            return ""
        self._eager_reason = report_compile_failure(self._compile_mode, "training", error)
        self._compiled_length = 0
        return f"eager blocks ({self._eager_reason})"

    def _reduce_memory(self, token_count: int) -> str:
        """Halve the limit until it splits a micro-batch of `token_count`. If it is one conversation, checkpoint."""
        if self._vlm.family.shares_prefix and 1 < token_count <= self.limit.max_tokens:
            while self.limit.max_tokens >= token_count:
                self.limit.max_tokens //= 2
                if self._budget:
                    # Otherwise the shorter pass would fill the same memory, with fewer checkpointed blocks.
                    self._budget.total_bytes /= 2
            remedy = f"micro-batches of up to {self.limit.max_tokens:,} tokens"
        elif self._stage_config.gradient_checkpointing == "auto" and not self._checkpoints_all_blocks:
            self._checkpoints_all_blocks = True
            remedy = "gradient checkpointing in all layers"
        else:
            return ""
        self._retry_count += 1
        logger.warning(f"Out of memory. Repeating the step, and continuing, with {remedy}.")
        return remedy

    def get_summary(self) -> dict[str, Any]:
        """Return the current settings, for `run.json`."""
        summary: dict[str, Any] = {"compiled": self._compiled_length > 0}
        if self._compiled_length:
            summary |= self._differences
        else:
            summary["eager_reason"] = self._eager_reason or "no step filled a micro-batch of the fixed length"
        return summary | {
            "micro_batch_tokens": self.limit.max_tokens,
            "checkpointed_layers": self._count_checkpointed_blocks(self.limit.max_tokens),
            "out_of_memory_retries": self._retry_count,
        }
