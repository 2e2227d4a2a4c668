"""Finds the training images of every set of weights that a config names."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.schema import DVDET_CLASS_PATH, Config
from detinfuse.config.sources import iter_detector_sections, read_yaml
from detinfuse.config.training import TrainingConfig
from detinfuse.data.annotations import read_box_dataset
from detinfuse.data.annotations.image_hashes import TEST_SPLIT, collect_hashes, read_image_hashes
from detinfuse.data.images import ImageInfo
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.migration import RecordedTrainingData, read_recorded_training_data
from detinfuse.runs.training_images import TRAINING_IMAGES_FILE, TrainingImages
from detinfuse.utils import InputError
from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.nested import get_nested_value

UNKNOWN_IMAGES = TrainingImages(is_complete=False)


def hash_training_images(images: Iterable[ImageInfo]) -> TrainingImages:
    return TrainingImages(frozenset(collect_hashes(images)))


def find_training_images(config: Config, with_model: bool, with_detectors: bool) -> TrainingImages:
    """Return the images that the config's `model.name`, `model.adapter` and detectors were trained on.

    Only weights from `fit` have a record. Published models contribute nothing.
    """
    records = []
    if with_model:
        records += [_read_model_images(path) for path in (config.model.name, config.model.adapter) if path]
    if with_detectors:
        records.append(_find_detector_images(dataclasses.asdict(config)))
    return TrainingImages().merge_with(*records)


def _find_detector_images(config_values: dict[str, Any]) -> TrainingImages:
    """Return the training images of every trained detector in a config, given as a nested dict."""
    records = []
    for _, section in iter_detector_sections(config_values):
        run_path = get_nested_value(section, "init_args.run")
        if section.get("class_path") == DVDET_CLASS_PATH and run_path:
            records.append(_read_detector_images(RunDirectory(run_path)))
    return TrainingImages().merge_with(*records)


def _read_detector_images(run: RunDirectory) -> TrainingImages:
    if hashes_by_split := read_image_hashes(run.path):
        hashes_by_split.pop(TEST_SPLIT, None)
        return TrainingImages(frozenset().union(*hashes_by_split.values()))
    if "fit" not in run.read_parts():
        return UNKNOWN_IMAGES
    # DVDet runs of formats 1 and 2 have no record. They were trained on the entire training split of their data.
    data = read_recorded_training_data(run.config_path, run.get_identity("fit"))[-1]
    image_root = Path(data.image_root) if data.image_root else None
    try:
        datasets = [read_box_dataset(Path(path), image_root).get_train_split() for path in data.paths]
    except InputError:
        return UNKNOWN_IMAGES
    images = [annotated.image for dataset in datasets for annotated in dataset.images]
    is_unchanged = compute_fingerprint([image.digest for image in images])[:16] == data.images_digest
    return hash_training_images(images)._replace(is_complete=is_unchanged)


def _read_model_images(path: str) -> TrainingImages:
    """Return the training images of a run, its adapter directory or an export. Any other model or adapter has none."""
    run = RunDirectory(path)
    if run.path.name == "adapter" and not run.is_export():
        run = RunDirectory(run.path.parent)
    for directory in (run.adapter_directory, run.path):
        if (directory / TRAINING_IMAGES_FILE).is_file():
            return TrainingImages.load(directory)
    if run.is_export():
        return UNKNOWN_IMAGES
    if run.adapter_directory.is_dir() and "fit" in run.read_parts():
        return _derive_model_images(run)
    return TrainingImages()


def _derive_model_images(run: RunDirectory) -> TrainingImages:
    """Rebuild the record of a run of format 1 or 2 from the files that its config names."""
    identity = run.get_identity("fit")
    records = [_derive_stage_images(data) for data in read_recorded_training_data(run.config_path, identity)]
    records.append(_find_detector_images(read_yaml(run.config_path).values))
    if get_nested_value(identity, "model.adapter"):
        initial_adapter = find_initial_adapter(run)
        records.append(_read_model_images(str(initial_adapter)) if initial_adapter else UNKNOWN_IMAGES)
    return TrainingImages().merge_with(*records)


def _derive_stage_images(data: RecordedTrainingData) -> TrainingImages:
    """Read a stage's data again and hash its images. The result is complete, and cached, only if they are unchanged."""
    cache = DiskCache("training_images")
    if content := cache.get(data.images_digest):
        return TrainingImages(frozenset(json.loads(content)))
    stage_config = TrainingConfig(
        data=data.paths, image_root=data.image_root, skip_broken_images=True, skip_unanswered=True
    )
    try:
        conversations = ConversationDataset(stage_config, BenchmarkConfig())
    except InputError:
        return UNKNOWN_IMAGES
    record = hash_training_images(conversations.images)
    if conversations.get_cache_key()["images"] != data.images_digest:
        return record._replace(is_complete=False)
    cache.put(data.images_digest, json.dumps(sorted(record.hashes)).encode())
    return record


def find_initial_adapter(run: RunDirectory) -> Path | None:
    """Return the directory of the `model.adapter` that `run` was trained from, if it still holds the same weights."""
    digest = get_nested_value(run.read_parts(), "fit.identity.model.adapter")
    if not digest:
        return None
    initial_run = RunDirectory(read_yaml(run.config_path).values["model"]["adapter"])
    if initial_run.get_adapter_digest() != digest:
        return None
    return initial_run.adapter_directory if initial_run.adapter_directory.is_dir() else initial_run.path
