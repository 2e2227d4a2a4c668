"""`fit` for a vision-language model: its DataModules, the run's identity, the stages and the saved files."""

import logging
from typing import Any

from detinfuse.benchmarks.score_files import save_scores
from detinfuse.callbacks.predictions import PredictionWriter
from detinfuse.callbacks.samples import SampleLogger
from detinfuse.callbacks.scores import AggregateScore
from detinfuse.config.fields import to_identity
from detinfuse.config.schema import Config
from detinfuse.datamodules.provenance import hash_training_images
from detinfuse.datamodules.reading import StageData
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.detection.weight_digests import get_weight_digests
from detinfuse.inference.arbitration.learning import fit_arbiter
from detinfuse.inference.result_tables import build_arbiter_table, build_score_table
from detinfuse.lightning_modules.vlm import VlmModule
from detinfuse.models.adapters import save_adapter
from detinfuse.models.builder import ModelBuilder, get_tuned_parameters
from detinfuse.models.prompts.known_classes import save_known_classes
from detinfuse.models.prompts.token_statistics import compute_token_statistics, log_truncations
from detinfuse.models.vlm import Vlm
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.training_images import TrainingImages
from detinfuse.training.initial_checkpoint import read_initial_checkpoint
from detinfuse.training.stages import run_stage
from detinfuse.utils import is_first_rank
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.files import write_text
from detinfuse.utils.nested import replace_nested
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)

# The settings of a stage that affect only memory, speed or records. A run can resume with other values.
UNHASHED_FIELDS = (
    "image_root",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "checkpoint_steps",
    "validation",
    "skip_unanswered",
)
# The arbiter's classes and words are collected from at most this many training conversations.
MAX_ARBITER_CONVERSATIONS = 20_000


def create_datamodules(config: Config, data: dict[str, StageData], device: str) -> dict[str, VlmDataModule]:
    """Return each stage's DataModule, with the pinned config. No weights are loaded."""
    config = VlmModule.pin_config(config)
    builder = ModelBuilder(config, device, training=True)
    # `auto` is resolved, so that the run keeps its instruction if a later release changes the family's.
    config = replace_nested(config, {"model.short_instruction": builder.family.short_instruction})
    datamodules = {}
    for stage_name, stage_data in data.items():
        datamodules[stage_name] = VlmDataModule(config, stage_name, stage_data=stage_data)
        datamodules[stage_name].builder = builder
    datamodules["training"].releases_vision_encoder = True
    return datamodules


def build_identity(
    config: Config, datamodules: dict[str, VlmDataModule], step_counts: dict[str, int]
) -> dict[str, Any]:
    """Return the settings, weights and data that determine the trained weights, with one section for each stage."""
    last_datamodule = datamodules["training"]
    detectors_key = last_datamodule.train_prompt_builder.get_cache_key()
    detection = {"frame": config.detection.frame} | detectors_key
    if detectors_key:
        detection["noise"] = to_identity(config.detection.noise)
    identity: dict[str, Any] = {
        "model": last_datamodule.builder.get_cache_key(),
        "short_answers": config.testing.short_answers,
        "detection": detection,
    }
    if config.arbiter:
        identity["arbiter"] = to_identity(config.arbiter)
    validation_datasets = last_datamodule.stage_data.validation_datasets
    identity["validation"] = compute_fingerprint([dataset.get_identity() for dataset in validation_datasets])
    for stage_name, stage in last_datamodule.config.get_stages().items():
        training_set = datamodules[stage_name].training_set
        settings = {name: value for name, value in to_identity(stage).items() if name not in UNHASHED_FIELDS}
        if not training_set.evidence_examples.image_indices:
            del settings["evidence_examples"]
        settings.update(data=training_set.conversations.get_cache_key(), steps=step_counts[stage_name])
        identity[stage_name] = settings
    return identity


def train_and_save(
    config: Config, datamodules: dict[str, VlmDataModule], step_counts: dict[str, int], run: RunDirectory, device: str
) -> None:
    """Run each stage, and save the adapter and any arbiter in `run`."""
    training_images = TrainingImages().merge_with(*(datamodule.training_images for datamodule in datamodules.values()))
    vlm = None
    # A checkpoint of the last stage holds the weights that the first one trained.
    skips_pretraining = config.ckpt_path and read_initial_checkpoint(config.ckpt_path).stage_name == "training"
    for stage_name, datamodule in datamodules.items():
        if skips_pretraining and stage_name == "pretraining":
            continue
        datamodule.training_images = training_images
        vlm = _train_stage(datamodule, vlm, step_counts[stage_name], run, device)
    if not is_first_rank():
        return
    assert vlm
    _save_weights(datamodules["training"], vlm, run)
    if config.arbiter:
        # The trained model may be sharded, so it is freed and the arbiter loads the saved adapter.
        del vlm
        with measure_stage("arbiter"):
            _fit_and_save_arbiter(datamodules["training"], step_counts["training"], run)


def create_validation_callbacks() -> list[Any]:
    """Return the callbacks that write, log and score a validation's answers. The last one has the `results`."""
    return [SampleLogger(), PredictionWriter(), AggregateScore()]


def _train_stage(datamodule: VlmDataModule, vlm: Vlm | None, step_count: int, run: RunDirectory, device: str) -> Vlm:
    """Train the previous stage's `vlm`, or a new model. Record the stage in `run.json`, and return the model."""
    stage_name = datamodule.stage_name
    conversations, validation_datasets = datamodule.stage_data
    skipped_records = conversations.skipped_records
    if skipped_records and is_first_rank():
        skipped_path = run.path / f"skipped_{stage_name}.txt"
        write_text(skipped_path, "".join(f"{line}\n" for line in skipped_records))
        logger.warning(f"{len(skipped_records):,} training records are skipped. They are listed in {skipped_path}")

    module = VlmModule(datamodule.config, stage_name, builder=datamodule.builder, vlm=vlm)
    callbacks = create_validation_callbacks()
    aggregate_score = callbacks[-1]
    monitor = f"val/{validation_datasets[0].label}" if validation_datasets else None
    summary, throughput = run_stage(module, datamodule, callbacks, step_count, run, device, monitor)

    if is_first_rank():
        log_truncations(stage_name, throughput.token_counts)
        if results := aggregate_score.results.get(summary["step"]):
            build_score_table(save_scores(run, results)).print_table()
        summary["tokens"] = compute_token_statistics(throughput.token_counts)
        summary["skipped"] = len(skipped_records)
        summary["path"] = module.builder.execution_mode
        summary["execution"] = module.get_execution_summary()
        run.update_part("fit", **{stage_name: summary})
    trained_vlm = module.vlm
    # The DataModule's Trainer keeps the module alive, and must not keep the weights alive with it.
    del module.vlm
    return trained_vlm


def _save_weights(datamodule: VlmDataModule, vlm: Vlm, run: RunDirectory) -> None:
    """Save the adapter, with the hashes of its training images and the detector's known classes."""
    config = datamodule.config
    training_images = datamodule.training_images
    if config.get_stages()["training"].keep_best:
        # The first validation set selected the weights.
        examples = datamodule.stage_data.validation_datasets[0].examples
        validation_images = hash_training_images(image for example in examples for image in example.images)
        training_images = training_images.merge_with(validation_images)
    training_images.save_to(run.adapter_directory)
    # The run's identity has no detector if `detection.in_training` is false.
    detector_configs = config.detection.get_detector_configs()
    weight_digests = {kind: get_weight_digests(detector, kind) for kind, detector in detector_configs.items()}
    run.update_part("fit", detectors=weight_digests)
    builder = datamodule.builder
    save_adapter(
        run.adapter_directory, builder.get_lora_config(), get_tuned_parameters(vlm), builder.get_training_requirements()
    )
    if datamodule.train_prompt_builder.known_classes:
        save_known_classes(run.adapter_directory, datamodule.train_prompt_builder)


def _fit_and_save_arbiter(datamodule: VlmDataModule, step_count: int, run: RunDirectory) -> None:
    training_set = datamodule.training_set
    train_examples = list(training_set.iter_user_examples(step_count, MAX_ARBITER_CONVERSATIONS))
    initial_adapter = datamodule.builder.adapter
    trained_config = replace_nested(datamodule.config, {"model.adapter": str(run.path)})
    arbiter, scores = fit_arbiter(
        ModelBuilder(trained_config, datamodule.builder.device),
        train_examples,
        training_set.arbiter_examples,
        initial_adapter.directory if initial_adapter else None,
    )
    arbiter.save_to(run.adapter_directory)
    run.update_part("fit", arbiter=scores)
    if scores:
        build_arbiter_table(scores).print_table()
