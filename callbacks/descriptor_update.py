"""The callback that updates DVDet's descriptors during training."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from detinfuse.benchmarks.benchmark import sample_evenly
from detinfuse.callbacks.predictions import get_datamodule
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank
from detinfuse.detection.dvdet.descriptor_generator import DescriptorGenerator
from detinfuse.detection.dvdet.descriptor_update import update_descriptor_bank

# `dvdet.min_gain` is measured on at most this many training images.
MAX_GAIN_IMAGES = 2000


class DescriptorUpdate(Callback):
    """Count descriptor selections and class confusions, and update the descriptors every `dvdet.update_steps` steps.

    The counts are summed over the ranks at each step, so that every checkpoint holds the totals.

    Attributes:
        selection_counts: Shape (descriptors,). How often each descriptor was selected since the last update.
        confusion_matrix: Shape (base classes, base classes), indexed by true class and then by predicted class.
        history: For each update, its step, and the numbers of descriptors after it, of `added` and `removed`
            descriptors, and of failed requests.
    """

    def __init__(self, generator: DescriptorGenerator) -> None:
        self.generator = generator
        self.selection_counts = torch.zeros(0)
        self.confusion_matrix = torch.zeros(0)
        self.history: list[dict[str, int]] = []

    @property
    def state_key(self) -> str:
        return "DescriptorUpdate"

    def _reset_counts(self, module: Any) -> None:
        self.selection_counts = torch.zeros(len(module.model.descriptor_bank.texts), dtype=torch.long)
        self.confusion_matrix = torch.zeros(module.base_class_count, module.base_class_count, dtype=torch.long)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        was_restored = self.confusion_matrix.numel() > 0
        if not was_restored:
            self._reset_counts(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        descriptor_count = len(self.selection_counts)
        class_count = len(self.confusion_matrix)
        # Both tables are in one flat tensor, so that one all-reduce sums them.
        counts = torch.zeros(descriptor_count + class_count**2, dtype=torch.long, device=pl_module.device)
        for output in outputs["loss_outputs"]:
            descriptor_indices = output.descriptor_indices[output.descriptor_indices >= 0]
            confusion_indices = descriptor_count + output.class_ids * class_count + output.predicted_class_ids
            counts += torch.cat([descriptor_indices, confusion_indices]).bincount(minlength=len(counts))
        counts = trainer.strategy.reduce(counts, reduce_op="sum").cpu()
        self.selection_counts = self.selection_counts + counts[:descriptor_count]
        self.confusion_matrix = self.confusion_matrix + counts[descriptor_count:].view(class_count, -1)

        if trainer.global_step in pl_module.model.config.list_update_steps(pl_module.total_steps):
            self._update_descriptors(trainer, pl_module)

    def _update_descriptors(self, trainer: Trainer, module: Any) -> None:
        """Generate the new descriptors on rank 0, and broadcast them."""
        model = module.model
        tensors = {}
        if trainer.is_global_zero:
            self.generator.device = model.host.device
            previous_failure_count = self.generator.failure_count
            boxes = None
            if model.config.min_gain is not None:
                images = sample_evenly(get_datamodule(trainer).training_data.train_dataset.images, MAX_GAIN_IMAGES)
                boxes = model.compute_box_features(images, module.base_class_count)
            descriptor_bank = update_descriptor_bank(
                model.descriptor_bank,
                self.selection_counts,
                self.confusion_matrix,
                self.generator,
                model.host.embed_texts,
                model.config,
                boxes,
            )
            old_descriptors, new_descriptors = (
                set(zip(bank.class_ids, bank.texts, strict=True)) for bank in (model.descriptor_bank, descriptor_bank)
            )
            statistics = {
                "descriptors": len(descriptor_bank.texts),
                "added": len(new_descriptors - old_descriptors),
                "removed": len(old_descriptors - new_descriptors),
                "failed_requests": self.generator.failure_count - previous_failure_count,
            }
            self.history.append({"step": trainer.global_step} | statistics)
            metrics = {f"descriptors/{name}": float(value) for name, value in statistics.items()}
            module.log_dict(metrics, rank_zero_only=True)
            tensors = descriptor_bank.as_tensors()
        model.descriptor_bank = DescriptorBank.from_tensors(trainer.strategy.broadcast(tensors)).to(module.device)
        self._reset_counts(module)

    def state_dict(self) -> dict[str, Any]:
        return {"uses": self.selection_counts, "predictions": self.confusion_matrix, "history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.selection_counts = state_dict["uses"]
        self.confusion_matrix = state_dict["predictions"]
        self.history = state_dict["history"]
