"""`test` on benchmarks of questions, with a local model, a model behind an endpoint, or the detector alone."""

from collections.abc import Callable

from lightning.pytorch import Callback, Trainer

from detinfuse.benchmarks.score_files import save_scores
from detinfuse.callbacks.predictions import PredictionWriter
from detinfuse.callbacks.samples import SampleLogger
from detinfuse.callbacks.scores import AggregateScore
from detinfuse.config.schema import Config
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.inference.arbitration.ensemble import EnsemblePredictor
from detinfuse.inference.datasets import EvalDataset
from detinfuse.inference.predictor_factory import create_predictor
from detinfuse.lightning_modules.predictor import PredictorModule
from detinfuse.models.pinning import pin_config
from detinfuse.runs.directory import Identities, RunDirectory
from detinfuse.utils import is_first_rank
from detinfuse.utils.timing import measure_stage


def create_modules(config: Config, datasets: list[EvalDataset], device: str) -> tuple[PredictorModule, VlmDataModule]:
    """Return the module and the DataModule, with the pinned config. No weights are loaded."""
    config = pin_config(config, with_detectors=config.detection.in_testing)
    datamodule = VlmDataModule(config, test_datasets=datasets)
    datamodule.releases_vision_encoder = True
    predictor = create_predictor(config, device, datamodule.test_prompt_builder)
    if isinstance(predictor, EnsemblePredictor):
        datamodule.builder = predictor.builder
    return PredictorModule(config, predictor=predictor), datamodule


def get_weights_path(config: Config) -> str | None:
    """Return the adapter or the model that the test loads, if any."""
    return (config.model.adapter or config.model.name) if config.loads_weights else None


def build_identities(module: PredictorModule, datamodule: VlmDataModule) -> Identities:
    """Return the identity of the part `test`, and of `test/LABEL` for each benchmark."""
    identities = {
        "test": {"model": module.predictor.get_cache_key(), "detection": datamodule.test_prompt_builder.get_cache_key()}
    }
    return identities | {f"test/{dataset.label}": dataset.get_identity() for dataset in datamodule.test_datasets}


def complete_test(
    module: PredictorModule,
    datamodule: VlmDataModule,
    run: RunDirectory,
    create_trainer: Callable[[list[Callback]], Trainer],
) -> None:
    """Answer the questions that `run` has no answer for, and save the scores. Only the answering needs a Trainer."""
    evaluator = datamodule.resume_test()
    if evaluator.get_pending_examples():
        trainer = create_trainer([SampleLogger(), PredictionWriter(), AggregateScore()])
        if module.config.loads_weights:
            run.update_part("test", path=datamodule.builder.execution_mode)
        with measure_stage("answering"):
            trainer.test(module, datamodule=datamodule, verbose=False)
    elif is_first_rank():
        save_scores(run, evaluator.compute_results())
        evaluator.raise_errors()
