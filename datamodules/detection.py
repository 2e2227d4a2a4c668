"""The DataModule for training and testing an object detector."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from detinfuse.benchmarks.box_datasets import ClassSplitDataset, DetectorTrainingData, load_detector_training_data
from detinfuse.config.dvdet import DvdetConfig
from detinfuse.config.schema import Config
from detinfuse.data.annotations import AnnotatedImage
from detinfuse.data.annotations.image_hashes import collect_hashes, exclude_images
from detinfuse.datamodules.base import BaseDataModule
from detinfuse.datamodules.reading import get_stage_config, read_box_benchmarks
from detinfuse.datamodules.schedule import StepSchedule
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.detection.dvdet.hosts import Host
from detinfuse.detection.dvdet.serialization import build_host
from detinfuse.utils import InputError
from detinfuse.utils.timing import measure_stage


class BoxBatch(NamedTuple):
    """One rank's part of an optimizer step.

    Args:
        views: Each is an image and an index into the host's `views`.
        global_size: The number of views in the step, over all ranks.
    """

    views: list[tuple[AnnotatedImage, int]]
    global_size: int


def get_dvdet_config(config: Config) -> DvdetConfig:
    """Return `config.dvdet`, or raise `InputError` if it is null."""
    if not config.dvdet:
        raise InputError("The config has no section 'dvdet', so it cannot train a detector. Use a recipe that has one")
    return config.dvdet


class DetectionDataModule(BaseDataModule):
    """Loads the box labels of `training.data`, split into train and validation images, and of `testing.benchmarks`.

    For training and validation, `setup` caches the frozen host's output for each view of each image.

    Args:
        output_directory: Receives a test's predictions and scores. By default it is the Trainer's log directory.
        training_data: The split training labels, if the caller has read them already.
        test_datasets: The test benchmarks by label, if the caller has read them already.
    """

    def __init__(
        self,
        config: Config,
        *,
        output_directory: str | Path | None = None,
        training_data: DetectorTrainingData | None = None,
        test_datasets: dict[str, ClassSplitDataset] | None = None,
    ) -> None:
        super().__init__(config, "training", output_directory)
        if training_data:
            self.training_data = training_data
        if test_datasets:
            self.test_datasets = test_datasets
        self._hosts_by_device: dict[str, Host] = {}
        self._test_images: list[list[AnnotatedImage]] = []

    @cached_property
    def training_data(self) -> DetectorTrainingData:
        get_dvdet_config(self.config)
        get_stage_config(self.config, self.stage_name)
        with measure_stage("reading"):
            return load_detector_training_data(self.config, None)

    @cached_property
    def test_datasets(self) -> dict[str, ClassSplitDataset]:
        with measure_stage("reading"):
            datasets = read_box_benchmarks(self.config)
        if self.config.training and self.config.dvdet and self.config.dvdet.heads:
            return {label: self._exclude_training_images(label, dataset) for label, dataset in datasets.items()}
        return datasets

    def _exclude_training_images(self, label: str, dataset: ClassSplitDataset) -> ClassSplitDataset:
        """Remove this config's train and validation images, as `load_box_benchmark` does for a saved run's."""
        seen_images = self.training_data.train_dataset.images + self.training_data.validation_dataset.images
        images = exclude_images(dataset.images, collect_hashes(annotated.image for annotated in seen_images))
        if not images:
            raise InputError(f"All {len(dataset.images):,} images of the benchmark {label} are in training.data")
        excluded_count = dataset.excluded_count + len(dataset.images) - len(images)
        return dataset._replace(images=images, excluded_count=excluded_count)

    @property
    def host(self) -> Host:
        """The frozen detector on this rank's device. Its weights load at the first cache miss."""
        if self.device not in self._hosts_by_device:
            dvdet_config = get_dvdet_config(self.config)
            classes = self.training_data.train_dataset.split.classes
            host = build_host(dvdet_config, classes, self.config.feature_store_gb, self.device)
            self._hosts_by_device[self.device] = host
        return self._hosts_by_device[self.device]

    @cached_property
    def _train_views(self) -> list[tuple[AnnotatedImage, int]]:
        return self._list_views(self.training_data.train_dataset.images)

    def _list_views(self, images: Sequence[AnnotatedImage]) -> list[tuple[AnnotatedImage, int]]:
        return list(itertools.product(images, range(len(self.host.views))))

    @cached_property
    def schedule(self) -> StepSchedule:
        batch_size = get_stage_config(self.config, self.stage_name).batch_size
        return StepSchedule(np.arange(len(self._train_views)), batch_size, 1, self.config.seed)

    def get_validation_images(self) -> list[AnnotatedImage]:
        """Return the validation images, or with `fast_dev_run`, one for each of its batches."""
        images = self.training_data.validation_dataset.images
        debug_batch_count = int(self.trainer.fast_dev_run) if self.trainer else 0  # type: ignore[attr-defined]
        return images[:debug_batch_count] if debug_batch_count else images

    def _cache_views(self, views: Sequence[tuple[AnnotatedImage, int]]) -> None:
        self.host.cache_views(((annotated.image, view_index) for annotated, view_index in views), self.distributed)

    def populate_training_caches(self) -> None:
        used_indices = sorted(self.schedule.get_used_indices(self.get_total_steps()))
        train_views = [self._train_views[index] for index in used_indices]
        self._cache_views(train_views + self._list_views(self.get_validation_images()))

    def prepare_evaluation(self, stage: str) -> None:
        if stage == "validate":
            self._cache_views(self._list_views(self.get_validation_images()))
        elif stage in ("test", "predict"):
            self._test_images = [dataset.images for dataset in self.test_datasets.values()]

    def populate_detection_cache(self, detector: CachedDetector) -> None:
        """Run `detector` on the test images that its cache lacks."""
        requests = ((annotated.image, "") for images in self._test_images for annotated in images)
        with measure_stage("detecting objects"):
            detector.populate_cache(requests, self.distributed)

    def train_dataloader(self) -> DataLoader:
        return self.create_step_loader(self._collate_step, worker_count=0)

    def _collate_step(self, step: int) -> BoxBatch:
        indices = np.concatenate(self.schedule.get_groups(step))
        rank_indices = indices[self.distributed.rank :: self.distributed.world_size]
        return BoxBatch([self._train_views[index] for index in rank_indices], len(indices))

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        images = self.get_validation_images()
        return self._create_image_loader(images) if images else []

    def test_dataloader(self) -> list[DataLoader]:
        """Return one loader for each benchmark, in the order of `test_datasets`."""
        return [self._create_image_loader(images) for images in self._test_images]

    def predict_dataloader(self) -> list[DataLoader]:
        return self.test_dataloader()

    def _create_image_loader(self, images: Sequence[AnnotatedImage]) -> DataLoader:
        return self.create_batch_loader([[image] for image in images], [], list, worker_count=0)
