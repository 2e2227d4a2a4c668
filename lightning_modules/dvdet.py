"""The LightningModule that trains a detector: DVDet's context prompt, the host's heads, or both."""

from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback

from detinfuse.callbacks.descriptor_update import DescriptorUpdate
from detinfuse.config.schema import Config
from detinfuse.data.annotations import AnnotatedImage
from detinfuse.datamodules.detection import BoxBatch, DetectionDataModule, get_dvdet_config
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank
from detinfuse.detection.dvdet.descriptor_generator import DescriptorGenerator
from detinfuse.detection.dvdet.hosts import Host
from detinfuse.detection.dvdet.model import DvdetModel
from detinfuse.detection.dvdet.serialization import build_dvdet_model, build_host, build_untrained_model
from detinfuse.lightning_modules.base import TrainingModule
from detinfuse.models.pinning import pin_config


class DvdetModule(TrainingModule):
    """Holds a DVDet model, whose vision encoder and text encoder stay frozen. It needs a `DetectionDataModule`.

    Args:
        config: The recipe. `load_from_checkpoint` passes the dict that the checkpoint holds.

    Attributes:
        base_class_count: The number of classes that have training boxes. They come first in the descriptor bank.
        descriptor_update: The callback that updates the descriptors. The module adds it to the Trainer.
    """

    datamodule_class = DetectionDataModule
    model: DvdetModel

    def __init__(self, config: Config | dict[str, Any]) -> None:
        super().__init__(config, "training")
        self.dvdet_config = get_dvdet_config(self.config)
        self.base_class_count = 0
        self.descriptor_update = DescriptorUpdate(DescriptorGenerator(self.dvdet_config.language_model))
        self._host: Host | None = None
        self._descriptor_bank: DescriptorBank | None = None

    @staticmethod
    def pin_config(config: Config) -> Config:
        return pin_config(config, with_model=False)

    def configure_callbacks(self) -> list[Callback]:
        return [self.descriptor_update]

    def configure_model(self) -> None:
        """Build the model, once the training data or a checkpoint has provided its descriptor bank."""
        if hasattr(self, "model") or not self._descriptor_bank:
            return
        classes = self._descriptor_bank.foreground_classes
        host = self._host or build_host(self.dvdet_config, classes, self.config.feature_store_gb, self.target_device)
        self.model = build_dvdet_model(self._descriptor_bank, self.dvdet_config, host)

    def setup_model(self, stage: str, datamodule: DetectionDataModule) -> None:
        if stage in ("fit", "validate") or not hasattr(self, "model"):
            self._host = datamodule.host
        if stage == "fit":
            self.base_class_count = len(datamodule.training_data.train_dataset.split.base)
        if not hasattr(self, "model"):
            self._descriptor_bank = self._create_descriptor_bank(datamodule)
            self.configure_model()
        elif self.model.host.device != self.target_device:
            # The host and the descriptor bank are not submodules, so Lightning does not move them.
            checkpoint = {"state_dict": self.state_dict(), "dictionary": self.model.descriptor_bank.as_tensors()}
            del self.model
            self.load_weights(checkpoint)

    def _create_descriptor_bank(self, datamodule: DetectionDataModule) -> DescriptorBank:
        """Generate the initial descriptors on rank 0, and broadcast them."""
        classes = datamodule.training_data.train_dataset.split.classes
        tensors = {}
        if datamodule.distributed.rank == 0:
            tensors = build_untrained_model(self.dvdet_config, classes, datamodule.host).descriptor_bank.as_tensors()
        return DescriptorBank.from_tensors(datamodule.distributed.broadcast(tensors))

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        parameters_by_group = defaultdict(list)
        for name, parameter in self.model.named_parameters():
            parameters_by_group[_get_group_name(name)].append(parameter)
        learning_rates = {"prompt": self.dvdet_config.lr}
        if self.dvdet_config.heads:
            learning_rates.update(heads=self.dvdet_config.heads.lr, vectors=self.dvdet_config.heads.vector_lr)
        return [
            {"name": name, "params": parameters, "lr": learning_rates[name]}
            for name, parameters in parameters_by_group.items()
        ]

    def accumulate_gradients(self, batch: BoxBatch) -> dict[str, Any]:
        loss_outputs = self.model.compute_losses(batch.views, self.base_class_count)
        if loss_outputs:
            terms = [output.loss for output in loss_outputs]
        else:
            # DDP waits for a gradient of every parameter, also from a rank without images.
            terms = [0 * parameter.sum() for parameter in self.parameters()]
        rank_loss = self.run_backward_pass(torch.stack(terms).sum() / batch.global_size)
        return {"loss": rank_loss, "item_counts": {"photos": batch.global_size}, "loss_outputs": loss_outputs}

    def validation_step(self, batch: list[AnnotatedImage], batch_idx: int) -> dict[str, Any]:
        return self.test_step(batch, batch_idx)

    def test_step(self, batch: list[AnnotatedImage], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"detections": [self.model.detect(annotated.image) for annotated in batch]}

    def predict_step(self, batch: list[AnnotatedImage], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Return the image `paths` of the batch, and the `detections` of each, at any score."""
        return self.test_step(batch, batch_idx) | {"paths": [annotated.image.path for annotated in batch]}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["dictionary"] = self.model.descriptor_bank.as_tensors()

    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        self._descriptor_bank = DescriptorBank.from_tensors(checkpoint["dictionary"])
        self.configure_model()
        self.load_state_dict(checkpoint["state_dict"])
        self.model.descriptor_bank = self._descriptor_bank.to(self.model.host.device)


def _get_group_name(parameter_name: str) -> str:
    """Return a parameter's optimizer group. `vectors` has the class vectors and the layer norms before the heads."""
    if "prompt" in parameter_name:
        return "prompt"
    return "heads" if "_head." in parameter_name else "vectors"
