"""The DataModule for training and testing a vision-language model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch.utils.data import DataLoader

from detinfuse.config.schema import Config
from detinfuse.datamodules.base import BaseDataModule
from detinfuse.datamodules.collators import ConversationCollator, MicroBatchLimit, QuestionCollator
from detinfuse.datamodules.provenance import find_training_images, hash_training_images
from detinfuse.datamodules.reading import StageData, get_stage_config, read_question_benchmarks, read_stage_data
from detinfuse.datamodules.schedule import StepSchedule
from detinfuse.datamodules.training_set import TrainingSet
from detinfuse.inference.datasets import EvalDataset
from detinfuse.inference.evaluator import Evaluator
from detinfuse.models import compilation, memory_budget
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.packing import Packer
from detinfuse.models.prompts.known_classes import collect_known_classes
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.prompts.templates import CAPTION_TEMPLATE
from detinfuse.models.vlm import Vlm
from detinfuse.runs.training_images import TrainingImages
from detinfuse.utils import InputError
from detinfuse.utils.timing import measure_stage


class VlmDataModule(BaseDataModule):
    """Loads `training.data`, `training.validation` and `testing.benchmarks`, with the detection text attached.

    `setup` runs the detectors on every image that the cache lacks, and unloads them before the model is loaded. The
    module then calls `populate_model_caches`.

    Args:
        stage_name: The section of `config` to train with, `training` or `pretraining`.
        output_directory: Receives the predictions and scores. By default it is the Trainer's log directory.
        stage_data: The stage's data, if the caller has read it already.
        test_datasets: The test benchmarks, if the caller has read them already.

    Attributes:
        evaluator: The prediction files of the running validation or test. None if `fit` has no validation data.
        packs_sequences: Whether question batches hold packed sequences. If false, they hold only the prompts.
        releases_vision_encoder: Whether the model gets no other images afterwards, so that its vision encoder is freed
            once these are cached. It applies to one process on a CPU.
    """

    def __init__(
        self,
        config: Config,
        stage_name: str = "training",
        *,
        output_directory: str | Path | None = None,
        stage_data: StageData | None = None,
        test_datasets: list[EvalDataset] | None = None,
    ) -> None:
        super().__init__(config, stage_name, output_directory)
        if stage_data:
            self.stage_data = stage_data
        if test_datasets:
            self.test_datasets = test_datasets
        self.evaluator: Evaluator | None = None
        self.packs_sequences = True
        self.releases_vision_encoder = False

    @cached_property
    def stage_data(self) -> StageData:
        with measure_stage("reading"):
            return read_stage_data(self.config, self.stage_name)

    @cached_property
    def test_datasets(self) -> list[EvalDataset]:
        with measure_stage("reading"):
            return read_question_benchmarks(self.config)

    @cached_property
    def builder(self) -> ModelBuilder:
        """Provides the tokenizer and the feature cache. A caller that has the model's builder can assign it."""
        return ModelBuilder(self.config, self.device, training=bool(self.config.training))

    @cached_property
    def train_prompt_builder(self) -> DetectionPromptBuilder:
        return DetectionPromptBuilder(self.config.detection, enabled=self.config.detection.in_training)

    @cached_property
    def test_prompt_builder(self) -> DetectionPromptBuilder:
        """The prompt builder of validation, test and prediction."""
        return DetectionPromptBuilder(self.config.detection, enabled=self.config.detection.in_testing)

    @property
    def short_instruction(self) -> str | None:
        """The model's replacement for LLaVA's short-answer instruction, if it has one."""
        return self.builder.family.short_instruction if self.config.tokenizes_prompts else None

    @cached_property
    def training_set(self) -> TrainingSet:
        """The training examples. The first access checks that these and the validation questions fit the model."""
        conversations = self.stage_data.conversations
        skips_long_questions = get_stage_config(self.config, self.stage_name).skip_long_questions
        conversations.check_lengths(self._create_training_packer().find_length_error, skips_long_questions)
        self._check_question_lengths(self.stage_data.validation_datasets)
        return TrainingSet(self.config, self.stage_name, conversations)

    @property
    def schedule(self) -> StepSchedule:
        return self.training_set.schedule

    @cached_property
    def training_images(self) -> TrainingImages:
        """The images of the stage, including the arbiter's validation images, and those of the initial weights."""
        # The arbiter is fitted on the detector's boxes even if the model is not tuned on them.
        with_detectors = self.config.detection.in_training or bool(self.config.arbiter)
        inherited_images = find_training_images(self.config, with_model=True, with_detectors=with_detectors)
        return hash_training_images(self.stage_data.conversations.images).merge_with(inherited_images)

    def _create_training_packer(self) -> Packer:
        return self.builder.create_packer(CAPTION_TEMPLATE if self.stage_name == "pretraining" else None)

    def _check_question_lengths(self, datasets: Sequence[EvalDataset]) -> None:
        """Raise `InputError` for the first question that exceeds `model.max_length` even without detections."""
        packer = self.builder.create_packer()
        for dataset in datasets:
            for example in dataset.examples:
                if error := packer.find_length_error(example):
                    raise error

    def populate_training_caches(self) -> None:
        step_count = self.get_total_steps()
        prompt_builder = self.train_prompt_builder
        prompt_builder.populate_cache(self.training_set.iter_detection_examples(step_count), self.distributed)
        if self.config.detection.evidence or self.config.arbiter:
            examples = self.training_set.iter_detection_examples(step_count)
            prompt_builder.known_classes = collect_known_classes(prompt_builder, examples)
            if self.stage_data.validation_datasets:
                self.test_prompt_builder.known_classes = prompt_builder.known_classes

    def prepare_evaluation(self, stage: str) -> None:
        if stage in ("fit", "validate"):
            self.evaluator = self._create_validation_evaluator()
        else:
            if not (self.evaluator and self.evaluator.is_resumed):
                self.evaluator = self._create_test_evaluator()
            if self.config.tokenizes_prompts:
                self._check_question_lengths(self.test_datasets)
        if self.evaluator:
            self.test_prompt_builder.populate_cache(self.evaluator.get_pending_examples(), self.distributed)

    def _create_validation_evaluator(self) -> Evaluator | None:
        if not self.stage_data.validation_datasets:
            return None
        return Evaluator(
            self.get_run_directory(),
            self.stage_data.validation_datasets,
            self.test_prompt_builder,
            self.training_images,
            is_test=False,
            short_instruction=self.short_instruction,
        )

    def _create_test_evaluator(self) -> Evaluator:
        config = self.config
        training_images = find_training_images(
            config, with_model=config.tokenizes_prompts, with_detectors=config.detection.in_testing
        )
        if config.training and config.loads_weights:
            # The weights are in memory or in a checkpoint, so no run directory records their training images.
            training_images = training_images.merge_with(self.training_images)
        return Evaluator(
            self.get_run_directory(),
            self.test_datasets,
            self.test_prompt_builder,
            training_images,
            is_test=True,
            short_instruction=self.short_instruction,
        )

    def resume_test(self) -> Evaluator:
        """Make the next test skip the questions that `output_directory` has answers for, and return its evaluator."""
        self.evaluator = self._create_test_evaluator()
        # An endpoint's empty reply may be a transient failure, so that question is repeated.
        self.evaluator.load_saved_answers(keep_empty=not self.config.model.endpoint.url)
        return self.evaluator

    def populate_model_caches(self, stage: str, vlm: Vlm, builder: ModelBuilder) -> None:
        """Cache the image features. For `fit`, also generate the examples that need the base model's answers.

        Args:
            stage: Lightning's stage, as in `setup`.
            vlm: For `fit`, the model before any checkpoint is restored.
            builder: The builder of `vlm`. The key of its feature cache includes that model's precision.
        """
        self.builder = builder
        images = self.training_set.list_images(self.get_total_steps()) if stage == "fit" else []
        if self.evaluator:
            images += [image for example in self.evaluator.get_pending_examples() for image in example.images]
        vlm.cache_image_features(images, builder.feature_cache, self.distributed)
        if stage == "fit":
            self.training_set.add_generated_examples(vlm, builder, self.train_prompt_builder, self.distributed)
        # DDP needs the same modules on all ranks, and each rank has its own cache budget.
        if self.releases_vision_encoder and self.distributed.world_size == 1 and not builder.feature_cache.is_full:
            vlm.release_vision_encoder()

    def find_eager_reason(self) -> str:
        """Return why training cannot use compiled blocks, or "" if it may.

        Raises:
            InputError: `model.compile` is true, but the model or the strategy does not support it.
        """
        mode = self.config.model.compile
        if mode is False:
            return "model.compile is false"
        reason = ""
        if not self.builder.family.shares_prefix:
            reason = "the plain path is not compiled"
        elif self.config.uses_fsdp and self.distributed.world_size > 1:
            reason = "blocks that FSDP shards are not compiled"
        elif mode == "auto" and not self.device.startswith(compilation.AUTO_COMPILED_DEVICES):
            reason = "model.compile is auto, which compiles only on a GPU"
        if reason and mode is True:
            raise InputError(f"model.compile is true, but {reason}. Set it to auto or false")
        return reason

    def create_train_collator(self) -> ConversationCollator:
        """Return a function from a step to this rank's batch. All such functions share `micro_batch_limit`."""
        return ConversationCollator(
            self.training_set.conversations,
            self.schedule,
            self.train_prompt_builder,
            self._create_training_packer(),
            self.micro_batch_limit,
            not self.find_eager_reason(),
            self.distributed.rank,
            self.distributed.world_size,
        )

    @cached_property
    def micro_batch_limit(self) -> MicroBatchLimit:
        """The stage's `micro_batch_tokens`, which the module lowers if the memory requires it."""
        max_tokens = get_stage_config(self.config, self.stage_name).micro_batch_tokens
        if max_tokens == "auto":
            is_gpu = memory_budget.has_memory_budget(self.device)
            max_tokens = memory_budget.MAX_GPU_MICRO_BATCH_TOKENS if is_gpu else memory_budget.CPU_MICRO_BATCH_TOKENS
        return MicroBatchLimit(max_tokens, is_shared=self.resolve_worker_count(self.config.workers) > 0)

    def train_dataloader(self) -> DataLoader:
        return self.create_step_loader(self.create_train_collator(), self.config.workers, self.device != "cpu")

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._create_question_loader() if self.evaluator else []

    def test_dataloader(self) -> DataLoader:
        return self._create_question_loader()

    def predict_dataloader(self) -> DataLoader:
        return self._create_question_loader()

    def _create_question_loader(self) -> DataLoader:
        """Return one loader for the pending questions of all the evaluator's datasets."""
        assert self.evaluator, "setup() must be called first"
        datasets = self.evaluator.datasets
        packer = self.builder.create_packer() if self.config.tokenizes_prompts else None
        batches = []
        for dataset_index, dataset in enumerate(datasets):
            image_tokens = packer.count_image_tokens(dataset.examples[0].image) if packer else 0
            answered_indices = self.evaluator.answered_indices[dataset_index]
            for indices in dataset.iter_batches(image_tokens, self.config.testing.batch_tokens, answered_indices):
                if indices:
                    batches.append((dataset_index, indices))
        collator = QuestionCollator(
            [dataset.examples for dataset in datasets],
            [dataset.max_new_tokens for dataset in datasets],
            self.test_prompt_builder,
            packer,
            self.packs_sequences,
        )
        return self.create_batch_loader(batches, (0, []), collator, self.config.workers)
