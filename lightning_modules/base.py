"""The base classes of the LightningModules: hyperparameters, the optimizer step, and resuming from a checkpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from detinfuse.config.schema import Config
from detinfuse.datamodules.base import BaseDataModule
from detinfuse.datamodules.reading import get_stage_config
from detinfuse.lightning_modules.hyperparameters import deserialize_config, log_hyperparameters, serialize_config
from detinfuse.lightning_modules.optimization import (
    build_lr_scheduler,
    build_optimizer,
    compute_learning_rate_factor,
    find_step_count_parameters,
)
from detinfuse.lightning_modules.workarounds import align_loop_state
from detinfuse.runs.trust import trust_classes
from detinfuse.utils import InputError
from detinfuse.utils.device import select_device
from detinfuse.utils.timing import measure_stage

# A random stream that differs from each rank's, whose index is the rank.
_OPTIMIZER_STREAM = 2**31


class BaseModule(LightningModule, ABC):
    """A module that is built from a `Config`, which it saves as a hyperparameter.

    Attributes:
        target_device: The device that `configure_model` builds the model for. `setup` sets it to the Trainer's.
    """

    datamodule_class: type[BaseDataModule]

    def __init__(self, config: Config, **hyperparameters: Any) -> None:
        super().__init__()
        self.config = config
        self.target_device = select_device(config.trainer.get("accelerator"))
        self.save_hyperparameters({"config": serialize_config(config), **hyperparameters}, logger=False)

    @abstractmethod
    def setup_model(self, stage: str, datamodule: Any) -> None:
        """Call `configure_model`, and populate the caches of `datamodule` that depend on the model."""

    def setup(self, stage: str) -> None:
        """Build the model now, which makes Lightning's own call of `configure_model` a no-op.

        That call comes too late for the DataModule's caches. It also runs with the GPU as the default device, which
        would draw other initial LoRA weights than the CPU does.
        """
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, self.datamodule_class):
            raise InputError(
                f"{type(self).__name__} needs a {self.datamodule_class.__name__} as the Trainer's datamodule, "
                f"not {type(datamodule).__name__}"
            )
        if self.trainer.precision != "32-true":
            raise InputError(f"The Trainer's precision is {self.trainer.precision}. Set model.precision instead")
        log_hyperparameters(self.trainer, self.config)
        self.target_device = datamodule.device
        with measure_stage("setup"):
            self.setup_model(stage, datamodule)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Leave the batch on the CPU. The model moves the tensors that it needs, one micro-batch at a time."""
        return batch


class TrainingModule(BaseModule):
    """A module in which each `training_step` is one step of the stage's optimizer and scheduler.

    Args:
        config: A dict is the hyperparameter of a checkpoint, and is checked like another user's run.
        stage_name: The section of `config` to train with, `training` or `pretraining`.

    Attributes:
        total_steps: The length of the learning rate schedule. It is 0 outside `fit`.
    """

    def __init__(self, config: Config | dict[str, Any], stage_name: str) -> None:
        config = self.pin_config(config) if isinstance(config, Config) else deserialize_config(config)
        super().__init__(config, stage_name=stage_name)
        self.stage_name = stage_name
        self.stage_config = get_stage_config(config, stage_name)
        # A step runs one backward pass per micro-batch.
        self.automatic_optimization = False
        self.steps_per_epoch = 0
        self.total_steps = 0

    @staticmethod
    @abstractmethod
    def pin_config(config: Config) -> Config:
        """Return `config` with absolute paths and fixed revisions, so that a checkpoint loads from any directory."""

    @abstractmethod
    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, each with `name`, `params` and the peak `lr`."""

    @abstractmethod
    def accumulate_gradients(self, batch: Any) -> dict[str, Any]:
        """Run the forward and backward passes of one step.

        Returns:
            The step's outputs for the callbacks. `loss` is this rank's term of the mean loss, and `item_counts` maps
            a unit, such as `tokens`, to its count in the step over all ranks.
        """

    @abstractmethod
    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        """Load the trained weights of a Lightning checkpoint."""

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load a module as Lightning does, except that `weights_only` defaults to true for a URL too."""
        kwargs.setdefault("weights_only", True)
        return super().load_from_checkpoint(*args, **kwargs)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.total_steps = 0
        if stage != "fit":
            return
        trainer: Any = self.trainer
        batch_limit = trainer.limit_train_batches
        if (isinstance(batch_limit, int) or batch_limit < 1) and not trainer.fast_dev_run:
            raise InputError(f"The Trainer's limit_train_batches is {batch_limit}. Set max_steps instead")
        self.steps_per_epoch = trainer.datamodule.schedule.steps_per_epoch
        self.total_steps = trainer.datamodule.get_total_steps()
        # `from_pretrained` leaves a model in eval mode, and Lightning does not change the mode.
        self.train()

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.stage_config, self.stage_name, self.get_parameter_groups())
        scheduler = build_lr_scheduler(self.stage_config, self.stage_name, optimizer, self.total_steps)
        # `LearningRateMonitor` reads the interval.
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        optimizer: Any = self.optimizers()
        scheduler: Any = self.lr_schedulers()
        optimizer.zero_grad()
        with self._seed_dropout():
            outputs = self.accumulate_gradients(batch)
        mean_loss = self.sum_over_ranks(outputs["loss"])
        gradient_norm = self._clip_gradient_norm(optimizer.param_groups)
        self.log("train/loss", mean_loss, prog_bar=True)
        learning_rates = {f"train/rate/{group.get('name', 'prompt')}": group["lr"] for group in optimizer.param_groups}
        self.log_dict({"train/gradient_norm": gradient_norm} | learning_rates)
        # A user's optimizer may draw random numbers, which must be the same on every rank and after resuming.
        with self._seed_generators(_OPTIMIZER_STREAM):
            optimizer.step()
            scheduler.step()
        return outputs | {"loss": mean_loss}

    def _seed_dropout(self) -> AbstractContextManager[None]:
        return self._seed_generators(self.global_rank)

    @contextmanager
    def _seed_generators(self, stream: int) -> Iterator[None]:
        """Seed PyTorch's generators from the step and `stream`, so that a resumed run equals an uninterrupted one."""
        seed = int(np.random.SeedSequence([self.config.seed, self.global_step, stream]).generate_state(1)[0])
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(accelerators, device_type=self.device.type):
            torch.default_generator.manual_seed(seed)
            if accelerators:
                torch.get_device_module(self.device).manual_seed(seed)
            yield

    def run_backward_pass(self, loss: Tensor) -> Tensor:
        """Backpropagate a term of the mean loss over all ranks, and return it detached."""
        # DDP averages the ranks' gradients, but the terms must be summed.
        self.manual_backward(loss * self.trainer.world_size)
        return loss.detach()

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(values.detach().clone(), reduce_op="sum")

    def _clip_gradient_norm(self, parameter_groups: list[dict[str, Any]]) -> float:
        """Clip the gradient to `max_grad_norm`, and return its norm before clipping."""
        parameters = [parameter for group in parameter_groups for parameter in group["params"]]
        max_norm = self.stage_config.max_grad_norm or math.inf
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True))
        if not math.isfinite(norm):
            peak_rates = ", ".join(f"{group['name']} {group['lr']}" for group in self.get_parameter_groups())
            raise InputError(
                f"The gradient norm is not finite at step {self.global_step + 1} ({norm}). The last checkpoint is "
                f"unchanged. Reduce the peak learning rates (now {peak_rates})"
            )
        return norm

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # This user chose the config's classes, so `load_from_checkpoint` may import them for this user.
        trust_classes(self.hparams["config"])
        checkpoint["total_steps"] = self.total_steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load the weights. In `fit`, also set the loops and the learning rate to the checkpoint's next step."""
        self.load_weights(checkpoint)
        if not (self.total_steps and "optimizer_states" in checkpoint):
            return
        align_loop_state(checkpoint, self.steps_per_epoch)
        if self.stage_config.lr_scheduler:
            self._check_schedule_length(checkpoint.get("total_steps"))
            return
        # The stored learning rate is stale if `total_steps` has changed, and in a DVDet checkpoint of format 1.
        step = checkpoint["global_step"]
        checkpoint["lr_schedulers"][0]["last_epoch"] = step
        factor = compute_learning_rate_factor(step, self.stage_config.warmup, self.total_steps)
        for group in checkpoint["optimizer_states"][0]["param_groups"]:
            group["lr"] = group["initial_lr"] * factor

    def _check_schedule_length(self, saved_total_steps: int | None) -> None:
        """Raise `InputError` if the restored state of a user's scheduler would have another step count."""
        parameter_names = find_step_count_parameters(self.stage_config, self.stage_name)
        if parameter_names and saved_total_steps not in (None, 0, self.total_steps):
            raise InputError(
                f"The checkpoint restores {self.stage_name}.lr_scheduler with {parameter_names[0]} "
                f"{saved_total_steps}, but the training now has {self.total_steps} steps. Keep its step count"
            )
