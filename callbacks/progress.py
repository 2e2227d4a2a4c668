"""Progress reporting on standard error. Standard output is reserved for results."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from detinfuse.utils.console import hide_progress_bars, log_progress


class HideNestedProgress(Callback):
    """Hide the bars that a step opens, such as one for encoding a batch's images. Each step would repeat them."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()

    def _hide_bars(self, *_: Any, **__: Any) -> None:
        self._exit_stack.enter_context(hide_progress_bars())

    def _show_bars(self, *_: Any, **__: Any) -> None:
        self._exit_stack.close()

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _hide_bars
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_exception = _show_bars


class StderrProgressBar(TQDMProgressBar):
    """Lightning's tqdm progress bars, written to standard error and closed before an exception is printed."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, Any] = {}

    def _create_bar(self, loop_name: str, create_default_bar: Callable[[], Any]) -> Any:
        # Lightning passes the current `sys.stdout` to tqdm.
        with redirect_stdout(sys.stderr):
            self._bars[loop_name] = create_default_bar()
        return self._bars[loop_name]

    def init_sanity_tqdm(self) -> Any:
        return self._create_bar("validation", super().init_sanity_tqdm)

    def init_train_tqdm(self) -> Any:
        return self._create_bar("train", super().init_train_tqdm)

    def init_validation_tqdm(self) -> Any:
        return self._create_bar("validation", super().init_validation_tqdm)

    def init_test_tqdm(self) -> Any:
        return self._create_bar("test", super().init_test_tqdm)

    def on_exception(self, *_: Any) -> None:
        for loop_name in ("validation", "train", "test"):
            if loop_name in self._bars:
                self._bars[loop_name].close()


class LogProgress(ProgressBar):
    """Log one line for each tenth of the steps. This replaces the bar when standard error is not a terminal."""

    def disable(self) -> None:
        """Do nothing. Lightning calls this on the other ranks, but only rank 0 prints log messages."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        log_progress("Training", trainer.global_step, pl_module.total_steps, suffix=f", loss {outputs['loss']:.3f}")

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        log_progress("Testing batch", batch_idx + 1, int(trainer.num_test_batches[dataloader_idx]))
