"""The checks that `fit` and `test` make before they import PyTorch or download a model."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from detinfuse.benchmarks.box_datasets import ClassSplitDataset, DetectorTrainingData, load_detector_training_data
from detinfuse.config.memory_check import check_memory
from detinfuse.config.schema import Config
from detinfuse.datamodules.reading import (
    StageData,
    has_box_benchmarks,
    read_box_benchmarks,
    read_question_benchmarks,
    read_stage_data,
)
from detinfuse.inference.datasets import EvalDataset
from detinfuse.runs.directory import Identities, RunDirectory
from detinfuse.utils import InputError
from detinfuse.utils.device import select_device
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)

T = TypeVar("T")


class RunNotFinishedError(Exception):
    """The caller passed `only_finished`, but the run still has work to do."""


def run_preflight_checks(config: Config, read_data: Callable[[Config], T], training: bool) -> tuple[T, str]:
    """Return `read_data(config)` and the device. One `InputError` reports both invalid data and too little memory."""
    errors = []
    try:
        with measure_stage("reading"):
            data = read_data(config)
    except InputError as error:
        errors.append(error)
    accelerator = config.trainer.get("accelerator")
    try:
        if config.model.billions:
            check_memory(config, select_device(accelerator), training)
    except InputError as error:
        errors.append(error)
    if errors:
        raise InputError("\nAlso: ".join(map(str, errors)))
    return data, select_device(accelerator)


def read_training_data(config: Config, run: RunDirectory | None = None) -> DetectorTrainingData | dict[str, StageData]:
    """Return a detector's split labels, or the data of each stage of a vision-language model.

    Args:
        run: The output directory. A detector that resumes there keeps its original split.
    """
    if config.dvdet:
        return load_detector_training_data(config, run.path if run else None)
    return {stage_name: read_stage_data(config, stage_name) for stage_name in config.get_stages()}


def read_benchmarks(config: Config) -> list[EvalDataset] | dict[str, ClassSplitDataset]:
    """Return `testing.benchmarks` as a list of question datasets, or as box datasets by label."""
    return read_box_benchmarks(config) if has_box_benchmarks(config) else read_question_benchmarks(config)


@contextmanager
def reserve_run_directory(config: Config, run: RunDirectory, identities: Identities) -> Iterator[RunDirectory]:
    """Lock `run` for the parts in `identities`, and yield it.

    With `trainer.fast_dev_run`, yield a temporary directory instead, so that nothing is mistaken for a result.
    """
    with ExitStack() as stack:
        if config.trainer.get("fast_dev_run"):
            run = RunDirectory(stack.enter_context(tempfile.TemporaryDirectory()))
            logger.info("trainer.fast_dev_run is set, so nothing is saved.")
        stack.enter_context(run.reserve_parts(identities))
        yield run
