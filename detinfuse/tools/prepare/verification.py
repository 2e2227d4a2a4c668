"""Verification that a dataset of the catalog is complete and readable under `data_root`."""

from pathlib import Path

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.inference.datasets import EvalDataset
from detinfuse.tools.prepare.catalog import CATALOG, OCR_VQA_IMAGE_DIRECTORY, DatasetPart
from detinfuse.tools.prepare.video_frames import extract_middle_frames
from detinfuse.utils import InputError, format_list


def find_missing_parts(name: str, data_root: Path) -> list[DatasetPart]:
    """Return the parts of the dataset `name` whose target does not exist."""
    return [part for part in CATALOG[name].parts if not (data_root / part.target).exists()]


def read_training_set(name: str, data_root: Path) -> ConversationDataset:
    """Read the training set `name`, skipping the records that have an unreadable image or no answer."""
    spec = CATALOG[name]
    config = TrainingConfig(
        data=[str(data_root / spec.annotation_path)],
        image_root=str(data_root / (spec.image_root or "")),
        skip_broken_images=True,
        skip_unanswered=True,
    )
    return ConversationDataset(config, BenchmarkConfig())


def verify_dataset(name: str, data_root: Path) -> str:
    """Read every record and image of the dataset `name`, and return a summary of its size.

    For SEED, this first extracts the frames of any videos that are present.

    Raises:
        InputError: A file is missing or unreadable. The message states where each missing part is published.
    """
    spec = CATALOG[name]
    annotation_path = data_root / spec.annotation_path
    if name == "seed" and (annotation_path / "videos").is_dir() and (annotation_path / "SEED-Bench.json").exists():
        extract_middle_frames(annotation_path)
    missing_parts = find_missing_parts(name, data_root)
    if missing_parts:
        lines = ["missing:"]
        for part in missing_parts:
            hint = f"--download fetches it from {part.source}" if part.is_public else part.source
            lines += [f"  {data_root / part.target}", f"    {hint}"]
        raise InputError("\n".join(lines))
    if spec.image_root:
        return _verify_training_set(name, data_root)
    dataset = EvalDataset(BenchmarkSpec(name, name, annotation_path).create_benchmark())
    release = dataset.benchmark.releases.get(len(dataset.questions), "a subset, or an unknown release")
    return f"{len(dataset.questions):,} questions ({release})"


def _verify_training_set(name: str, data_root: Path) -> str:
    dataset = read_training_set(name, data_root)
    unreadable_images = dataset.unreadable_images
    # Missing OCR-VQA images are expected, and are not an error.
    errors = [
        error for path, error in unreadable_images if not Path(path).is_relative_to(data_root / OCR_VQA_IMAGE_DIRECTORY)
    ]
    if errors:
        raise InputError(f"{len(errors):,} records have a missing or unreadable image:{format_list(errors, 20)}")
    lines = [f"{len(dataset):,} conversations on {len(dataset.images):,} images"]
    unanswered_count = len(dataset.skipped_records) - len(unreadable_images)
    if unanswered_count:
        lines.append(f"  {unanswered_count:,} records have no answer. The paper's recipes skip them.")
    if unreadable_images:
        lines.append(
            f"  {len(unreadable_images):,} records lack their image in {OCR_VQA_IMAGE_DIRECTORY}, as some of its "
            "URLs are invalid. To train without them, pass --training.skip_broken_images true to `fit`"
        )
    return "\n".join(lines)
