"""Reading and checking the data that a config names. This module imports no PyTorch, so errors appear at once."""

from typing import NamedTuple

from detinfuse.benchmarks import BOX_BENCHMARKS, BenchmarkSpec, check_benchmark_names, parse_benchmark_specs
from detinfuse.benchmarks.box_datasets import ClassSplitDataset, load_box_benchmark
from detinfuse.config.schema import Config
from detinfuse.config.training import TrainingConfig
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.inference.datasets import EvalDataset, open_datasets
from detinfuse.runs.saved_config import find_training_config
from detinfuse.utils import InputError


class StageData(NamedTuple):
    """The data of one training stage of a vision-language model."""

    conversations: ConversationDataset
    validation_datasets: list[EvalDataset]


def get_stage_config(config: Config, stage_name: str) -> TrainingConfig:
    """Return the section `pretraining` or `training` of `config`, or raise `InputError` if it is null."""
    stages = config.get_stages()
    if stage_name not in stages:
        raise InputError(f"The config has no section {stage_name!r} to train with. Its stages are {list(stages)}")
    return stages[stage_name]


def read_stage_data(config: Config, stage_name: str) -> StageData:
    """Read the data of the stage `pretraining` or `training`."""
    stage = get_stage_config(config, stage_name)
    check_benchmark_names(config.testing.benchmarks, config.testing)
    return StageData(ConversationDataset(stage, config.testing), open_datasets(stage.validation, config.testing, stage))


def has_box_benchmarks(config: Config) -> bool:
    """Return whether `testing.benchmarks` names a benchmark of boxes, which tests the detector."""
    return any(spec.name in BOX_BENCHMARKS for spec in parse_benchmark_specs(config.testing.benchmarks))


def read_question_benchmarks(config: Config) -> list[EvalDataset]:
    """Read `testing.benchmarks` as benchmarks of questions."""
    _parse_test_specs(config)
    if has_box_benchmarks(config):
        raise InputError("testing.benchmarks names a benchmark of boxes. Use a DetectionDataModule for it")
    return open_datasets(config.testing.benchmarks, config.testing, find_training_config(config))


def read_box_benchmarks(config: Config) -> dict[str, ClassSplitDataset]:
    """Read `testing.benchmarks` as benchmarks of boxes, and return them by label."""
    specs = _parse_test_specs(config)
    if not has_box_benchmarks(config):
        raise InputError("testing.benchmarks names only benchmarks of questions. Use a VlmDataModule for them")
    box_names = [spec.name for spec in specs if spec.name in BOX_BENCHMARKS]
    question_labels = [spec.label for spec in specs if spec.name not in BOX_BENCHMARKS]
    if question_labels:
        raise InputError(
            f"The benchmark {box_names[0]} tests the detector, and {question_labels[0]} the model. "
            "Run a separate `test` command for each"
        )
    if not config.detection.objects:
        raise InputError(
            f"The benchmark {box_names[0]} tests an object detector, and this recipe has none. Set detection.objects"
        )
    return {spec.label: load_box_benchmark(spec, config) for spec in specs}


def _parse_test_specs(config: Config) -> list[BenchmarkSpec]:
    check_benchmark_names(config.testing.benchmarks, config.testing)
    specs = parse_benchmark_specs(config.testing.benchmarks)
    if not specs:
        example = "box labels as --benchmark boxes=PATH" if config.dvdet else "table as --benchmark custom=PATH"
        raise InputError(f"There is nothing to test: testing.benchmarks is empty. Name a benchmark, or your {example}")
    return specs
