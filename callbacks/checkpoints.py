"""Checkpoint I/O and callbacks. Each file is replaced atomically, so a killed job always leaves a complete one."""

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from detinfuse.backends.tensor_buffer import map_nested
from detinfuse.utils import InputError
from detinfuse.utils.files import write_atomically

BEST_CHECKPOINT_STEM = "best"
# The device types whose periodic checkpoints are written in a thread. On a CPU, the thread would compete with training.
BACKGROUND_WRITE_DEVICES = ("cuda",)


def _write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(checkpoint, file)


def _copy_to_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the checkpoint's containers and tensors, which later steps cannot change."""
    devices = set()

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        devices.add(tensor.device)
        # A non-blocking copy goes to pinned memory, which PyTorch reuses for the next checkpoint.
        return tensor.detach().to("cpu", non_blocking=True, copy=True)

    host_checkpoint = map_nested(checkpoint, torch.Tensor, copy_tensor)
    for device in devices:
        torch.get_device_module(device).synchronize(device)
    return host_checkpoint


class SafeCheckpointIO(TorchCheckpointIO):
    """Write checkpoints atomically, and always read them with `weights_only=True`.

    With `storage_options={"in_background": True}`, a thread writes a copy. Unlike Lightning's `AsyncCheckpointIO`, this
    keeps the copy off the GPU, and has at most one write pending.
    """

    _pending_write: Future[None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.wait_for_write()
        if not (storage_options or {}).get("in_background"):
            _write_checkpoint(checkpoint, Path(path))
            return
        executor = ThreadPoolExecutor(1)
        self._pending_write = executor.submit(_write_checkpoint, _copy_to_host(checkpoint), Path(path))
        executor.shutdown(wait=False)

    def wait_for_write(self) -> None:
        """Wait for the pending background write, and raise its error if it failed."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write:
            pending_write.result()

    def raise_write_error(self) -> None:
        """Raise the error of a background write that has failed, without waiting for one that is still running."""
        if self._pending_write and self._pending_write.done():
            self.wait_for_write()

    def teardown(self) -> None:
        """Lightning calls this when `fit` ends, also by an exception or a signal."""
        self.wait_for_write()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
            raise InputError(
                f"{path}: the checkpoint is damaged, or not plain tensors. Delete it to restart this stage from step 0"
            ) from None


class StepCheckpoints(Checkpoint):
    """Save the checkpoint from which a run resumes, before every `interval_steps`-th step and at the end.

    `ModelCheckpoint` saves after a step and before that step's validation, which a resumed run would then skip.
    """

    def __init__(self, path: Path, interval_steps: int) -> None:
        self.path = path
        self.interval_steps = interval_steps

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        checkpoint_io = trainer.strategy.checkpoint_io
        storage_options = None
        if isinstance(checkpoint_io, SafeCheckpointIO):
            checkpoint_io.raise_write_error()
            storage_options = {"in_background": trainer.strategy.root_device.type in BACKGROUND_WRITE_DEVICES}
        if trainer.global_step > 0 and trainer.global_step % self.interval_steps == 0:
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=storage_options)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)


class BestWeights(ModelCheckpoint):
    """Keep the weights with the highest value of the metric `monitor` in `directory/best.ckpt`."""

    def __init__(self, directory: Path, monitor: str) -> None:
        super().__init__(
            directory, BEST_CHECKPOINT_STEM, monitor, mode="max", save_weights_only=True, enable_version_counter=False
        )

    @property
    def state_key(self) -> str:
        # Stored checkpoints have this key, which is the format of `ModelCheckpoint.state_key` in Lightning 2.6.
        metric = {"monitor": self.monitor, "mode": self.mode}
        schedule = {"every_n_train_steps": 0, "every_n_epochs": 1, "train_time_interval": None}
        return f"BestWeights{metric | schedule}"

    def check_monitor_top_k(self, trainer: Trainer, current: Any = None) -> bool:
        """Also accept a tie, which is common on a small validation set, since the later weights had more training."""
        return super().check_monitor_top_k(trainer, current) or current in self.best_k_models.values()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the best score under the current directory. Lightning would discard it if the run was moved."""
        path = f"{self.dirpath}/{BEST_CHECKPOINT_STEM}.ckpt"
        best_scores = list(state_dict["best_k_models"].values())
        current_paths = {
            "dirpath": self.dirpath,
            "best_k_models": {path: best_scores[0]} if best_scores else {},
            "best_model_path": path,
            "kth_best_model_path": path,
        }
        super().load_state_dict(state_dict | current_paths)
