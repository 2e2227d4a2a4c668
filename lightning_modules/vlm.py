"""The LightningModule of a vision-language model. FTBI and both stages of RBI use it."""

import gc
from collections import Counter
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn

from detinfuse.backends.pretrained import load_weights_strictly
from detinfuse.config.schema import Config
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.lightning_modules.base import TrainingModule
from detinfuse.lightning_modules.execution import MicroBatchRunner
from detinfuse.lightning_modules.sharding import (
    create_device_mesh,
    find_sharded_parameters,
    make_dummy_sequence,
    shard_frozen_blocks,
)
from detinfuse.lightning_modules.workarounds import configure_dynamo, exclude_from_ddp
from detinfuse.models import decoding
from detinfuse.models.builder import ModelBuilder, get_parameter_groups, get_tuned_parameters
from detinfuse.models.lora import find_lora_layers
from detinfuse.models.micro_batches import MicroBatch, StepBatch, build_micro_batch
from detinfuse.models.packing import GenerationBatch
from detinfuse.models.pinning import pin_config
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.prompts.token_statistics import TOKEN_COUNT_KEYS, sum_token_counts
from detinfuse.models.vlm import Vlm
from detinfuse.runs.migration import migrate_state_dict_keys
from detinfuse.utils import InputError
from detinfuse.utils.console import stderr_console
from detinfuse.utils.device import release_freed_memory
from detinfuse.utils.distributed import DistributedContext


class VlmModule(TrainingModule):
    """Holds the vision encoder, the projector and the LoRA language model. It needs a `VlmDataModule`.

    A step's loss is the mean over the answer tokens of all ranks. A checkpoint holds only the tuned weights, and the
    base model is loaded from `model.name`.

    Args:
        config: The recipe. `load_from_checkpoint` passes the dict that the checkpoint holds.
        stage_name: The section of `config` to train with, `training` or `pretraining`.
        builder: The model's builder, if the caller has created it already.
        vlm: The model of the previous stage, to continue training. By default `configure_model` builds a new one.

    Attributes:
        known_classes: The classes that the object detector found in the training images. Evidence lines need them.
    """

    datamodule_class = VlmDataModule
    vlm: Vlm

    def __init__(
        self,
        config: Config | dict[str, Any],
        stage_name: str = "training",
        *,
        builder: ModelBuilder | None = None,
        vlm: Vlm | None = None,
    ) -> None:
        super().__init__(config, stage_name)
        if builder:
            self.builder = builder
        if vlm:
            self.vlm = vlm
        self.known_classes: frozenset[str] = frozenset()
        self._test_prompt_builder: DetectionPromptBuilder | None = None
        self._distributed = DistributedContext()
        self._is_sharded = False
        self._runner: MicroBatchRunner | None = None
        self._execution_summary: dict[str, Any] = {}
        self.register_load_state_dict_post_hook(_clear_missing_keys)

    @staticmethod
    def pin_config(config: Config) -> Config:
        return pin_config(config, with_detectors=config.detection.in_training)

    @cached_property
    def builder(self) -> ModelBuilder:
        return ModelBuilder(self.config, self.target_device, training=True)

    def configure_model(self) -> None:
        """Load the base model and add new LoRA layers, unless the module has its model already."""
        if hasattr(self, "vlm"):
            return
        if self._is_sharded:
            self._build_sharded_model()
        else:
            self.vlm = self.builder.build_model()
            release_freed_memory()

    def _build_sharded_model(self) -> None:
        """Load the model on one rank of each node at a time, so that the node's RAM holds it only once."""
        mesh = create_device_mesh(self.target_device, self._distributed.world_size)
        has_rehearsal = any(stage.rehearsal for stage in self.config.get_stages().values())
        needs_base_answers = has_rehearsal or self.config.count_evidence_examples() > 0

        def build_model() -> None:
            self.vlm = self.builder.build_model()
            if needs_base_answers:
                # The ranks generate answers independently, so each needs all weights until `setup_model` shards them.
                self.vlm.to(self.target_device)
            else:
                shard_frozen_blocks(self.vlm, mesh)
            release_freed_memory()

        self._distributed.run_serially(build_model)

    def setup_model(self, stage: str, datamodule: VlmDataModule) -> None:
        if self._is_sharded and stage != "fit":
            raise InputError(
                f"A model that FSDP has sharded cannot run `{stage}`. Save a checkpoint, and use load_from_checkpoint"
            )
        self._distributed = datamodule.distributed
        self._is_sharded = stage == "fit" and self.config.uses_fsdp and self._distributed.world_size > 1
        eager_reason = datamodule.find_eager_reason() if stage == "fit" else ""
        self.configure_model()
        datamodule.packs_sequences = True
        datamodule.populate_model_caches(stage, self.vlm, self.builder)
        if stage != "fit":
            self._test_prompt_builder = datamodule.test_prompt_builder
            self._test_prompt_builder.known_classes = self.known_classes
            return
        self.known_classes = datamodule.train_prompt_builder.known_classes
        self.enable_gradients()
        self._runner = MicroBatchRunner(
            self.vlm, self.config, self.stage_config, datamodule.micro_batch_limit, eager_reason, self._is_sharded
        )
        if self._is_sharded:
            shard_frozen_blocks(self.vlm, create_device_mesh(self.target_device, self._distributed.world_size))
            exclude_from_ddp(self, find_sharded_parameters(self))

    def teardown(self, stage: str) -> None:
        # The runner would keep the model alive.
        self._runner = None

    def get_execution_summary(self) -> dict[str, Any]:
        """Return how this rank ran its last step: compiled or why not, and the resolved memory settings."""
        return self._execution_summary

    def enable_gradients(self) -> None:
        """Make exactly the parameters of `get_parameter_groups` trainable, and set up LoRA for this stage."""
        for layer in find_lora_layers(self.vlm).values():
            layer.enable_adapters(bool(self.stage_config.lora_lr or self.config.model.adapter))
        self.vlm.requires_grad_(False)
        for group in self.get_parameter_groups():
            for parameter in group["params"]:
                parameter.requires_grad_(True)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        stage = self.stage_config
        learning_rates = {
            "lora": stage.lora_lr,
            "projector": stage.projector_lr,
            "detection_projectors": stage.projector_lr or stage.lora_lr,
        }
        return [
            {"name": name, "params": list(parameters.values()), "lr": learning_rates[name]}
            for name, parameters in get_parameter_groups(self.vlm).items()
            if parameters and learning_rates[name]
        ]

    def accumulate_gradients(self, batch: StepBatch) -> dict[str, Any]:
        assert self._runner
        label_count, input_token_count, token_counts = self._count_tokens(batch)
        if self._is_sharded:
            batch = batch._replace(micro_batches=self._pad_micro_batches(batch.micro_batches))
        strategy = self.trainer.strategy
        # Without communication, the ranks can differ in their number of passes, and one can repeat its own.
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            rank_loss = self._run_passes_with_retries(self._runner, batch, label_count)
        self._synchronize_gradients()
        self._execution_summary = self._runner.get_summary()
        item_counts = {"conversations": token_counts["conversations"], "tokens": input_token_count}
        return {"loss": rank_loss, "item_counts": item_counts, "token_counts": token_counts}

    def _run_passes_with_retries(self, runner: MicroBatchRunner, batch: StepBatch, label_count: int) -> Tensor:
        """Accumulate this rank's gradients, and return its term of the mean loss. A recoverable error restarts this."""
        optimizer = self.trainer.optimizers[0]
        while True:
            try:
                runner.plan_memory(batch, optimizer)
                if batch.max_tokens != runner.limit.max_tokens:
                    # The loader packed this batch before the limit changed.
                    batch = self.trainer.datamodule.create_train_collator()(batch.step)  # type: ignore[attr-defined]
                with configure_dynamo():
                    runner.prepare_compilation(batch, self.total_steps - self.global_step)
                    return self._run_passes(runner, batch.micro_batches, label_count)
            except Exception as error:
                remedy = runner.recover_from_error(error, batch)
                if not remedy:
                    raise
            if self.global_rank > 0:
                # The log shows only the first rank's records.
                stderr_console.print(f"Rank {self.global_rank} repeats its step after an error, with {remedy}.")
            # Only now is the traceback released, which refers to the failed pass's activations.
            optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()

    def _run_passes(self, runner: MicroBatchRunner, micro_batches: list[MicroBatch], label_count: int) -> Tensor:
        rank_loss = torch.zeros((), device=self.device)
        # Seeded again, so that the dropout masks do not depend on earlier attempts.
        with self._seed_dropout():
            for micro_batch in micro_batches:
                rank_loss += self.run_backward_pass(runner.compute_loss(micro_batch) / label_count)
        return rank_loss

    def _synchronize_gradients(self) -> None:
        """Backpropagate a zero term, which starts DDP's all-reduce and gives each unused parameter a zero gradient."""
        parameters = [
            parameter
            for group in self.trainer.optimizers[0].param_groups
            for parameter in group["params"]
            if parameter.grad is None or isinstance(self.trainer.strategy, ParallelStrategy)
        ]
        if parameters:
            self.run_backward_pass(0 * torch.stack([parameter.sum() for parameter in parameters]).sum())

    def _count_tokens(self, batch: StepBatch) -> tuple[int, int, Counter[str]]:
        """Return the step's label count, its input token count and its prompts' counts, summed over the ranks."""
        prompt_counts = sum_token_counts(prompt.token_counts for prompt in batch.prompts)
        totals = [
            sum(micro_batch.label_count for micro_batch in batch.micro_batches),
            sum(micro_batch.token_count for micro_batch in batch.micro_batches),
            *(prompt_counts[key] for key in TOKEN_COUNT_KEYS),
        ]
        if self.trainer.world_size > 1:
            totals = self.sum_over_ranks(torch.tensor(totals, device=self.device)).tolist()
        return totals[0], totals[1], Counter(dict(zip(TOKEN_COUNT_KEYS, totals[2:], strict=True)))

    def _pad_micro_batches(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Append dummy micro-batches until all ranks have equally many, since FSDP communicates in every pass."""
        max_count = self.trainer.strategy.reduce(torch.tensor(len(micro_batches), device=self.device), reduce_op="max")
        dummy_micro_batch = build_micro_batch([make_dummy_sequence(self.vlm)])
        return micro_batches + [dummy_micro_batch] * (int(max_count) - len(micro_batches))

    def validation_step(self, batch: GenerationBatch, batch_idx: int) -> dict[str, Any]:
        return {"answers": decoding.generate_answers(self.vlm, batch)}

    def test_step(self, batch: GenerationBatch, batch_idx: int) -> dict[str, Any]:
        return {"answers": decoding.generate_answers(self.vlm, batch)}

    def predict_step(self, batch: GenerationBatch, batch_idx: int) -> dict[str, Any]:
        """Return the batch's `answers`, with the `dataset_index` and the `question_indices` that they belong to."""
        indices = {"dataset_index": batch.dataset_index, "question_indices": batch.question_indices}
        return self.test_step(batch, batch_idx) | indices

    def _get_checkpoint_parameters(self) -> dict[str, nn.Parameter]:
        return {f"vlm.{name}": parameter for name, parameter in get_tuned_parameters(self.vlm).items()}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        parameters = self._get_checkpoint_parameters()
        checkpoint["state_dict"] = {name: parameter.detach() for name, parameter in parameters.items()}
        checkpoint["known_classes"] = sorted(self.known_classes)
        checkpoint["execution"] = self._execution_summary

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._execution_summary = checkpoint.get("execution", {})
        if self.total_steps:
            # `fit` has collected the known classes from its own training data.
            return
        self.known_classes = frozenset(checkpoint.get("known_classes", ()))
        # `Trainer.test(ckpt_path=...)` loads the checkpoint after `setup`.
        if self._test_prompt_builder:
            self._test_prompt_builder.known_classes = self.known_classes

    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        # Lightning loads this entry once more afterwards, and rejects keys that the module does not have.
        checkpoint["state_dict"] = migrate_state_dict_keys(checkpoint["state_dict"])
        load_weights_strictly(self._get_checkpoint_parameters(), checkpoint["state_dict"], "The checkpoint")


def _clear_missing_keys(module: nn.Module, incompatible_keys: Any) -> None:
    """Accept a state dict without the frozen weights. `VlmModule.load_weights` requires all the tuned ones."""
    incompatible_keys.missing_keys.clear()
