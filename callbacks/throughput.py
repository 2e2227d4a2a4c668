"""The callback that measures training throughput."""

import time
from collections import Counter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class Throughput(Callback):
    """Log each step's throughput, and keep the per-step statistics that `run.json` summarizes.

    Attributes:
        token_counts: The token and truncation counts of all prompts so far, summed over the ranks.
        step_losses: Each step's mean loss.
        step_seconds: Each step's duration, including data loading and excluding validation.
        step_tokens: Each step's input token count over all ranks, or 0 for a detector.
    """

    def __init__(self) -> None:
        self.token_counts: Counter[str] = Counter()
        self.step_losses: list[float] = []
        self.step_seconds: list[float] = []
        self.step_tokens: list[int] = []
        self._start_time = 0.0

    @property
    def state_key(self) -> str:
        return "Throughput"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.perf_counter()

    on_validation_end = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        end_time = time.perf_counter()
        seconds = end_time - self._start_time
        self._start_time = end_time
        item_counts = outputs["item_counts"]
        self.token_counts += outputs.get("token_counts", Counter())
        self.step_losses.append(float(outputs["loss"]))
        self.step_seconds.append(seconds)
        self.step_tokens.append(item_counts.get("tokens", 0))
        pl_module.log_dict({f"train/{unit}_per_second": count / seconds for unit, count in item_counts.items()})

    def summarize_epochs(self, steps_per_epoch: int) -> list[dict[str, float]]:
        """Return the mean `loss` and the total `seconds` of each epoch. The last epoch may be incomplete."""
        summaries = []
        for start in range(0, len(self.step_losses), steps_per_epoch):
            losses = self.step_losses[start : start + steps_per_epoch]
            seconds = sum(self.step_seconds[start : start + steps_per_epoch])
            summaries.append({"loss": sum(losses) / len(losses), "seconds": round(seconds, 2)})
        return summaries

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": dict(self.token_counts),
            "losses": self.step_losses,
            "seconds": self.step_seconds,
            "tokens": self.step_tokens,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.token_counts = Counter(state_dict["counts"])
        self.step_losses = state_dict["losses"]
        self.step_seconds = state_dict["seconds"]
        self.step_tokens = state_dict["tokens"]
