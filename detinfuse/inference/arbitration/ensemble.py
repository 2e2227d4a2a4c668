"""Answering questions with the sources that the arbiter selects. `test`, `ask` and `serve` share this."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from detinfuse.benchmarks.answer_matching import matches_reference
from detinfuse.benchmarks.normalization import tokenize_answer
from detinfuse.inference.arbitration.arbiter import ARBITER_FILE, RULES_VERSION, Arbiter
from detinfuse.inference.arbitration.confidence import (
    UNCALIBRATED,
    compute_confidence,
    compute_confidence_features,
    get_calibration_key,
)
from detinfuse.inference.arbitration.image_analysis import build_single_image_prompt
from detinfuse.inference.arbitration.question_analysis import IMAGES_GROUP, LONG, ParsedQuestion, parse_last_question
from detinfuse.inference.prediction import BASE_MODEL, BOXES, MODEL, TUNED, VOTE, Prediction
from detinfuse.inference.predictor import Predictor
from detinfuse.inference.scheduler import GenerationScheduler, Scheduler, Task, gather_tasks, run_task
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.evidence.query import ABSENT_ANSWER, HALVES
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.packing import Packer
from detinfuse.models.probabilities import GenerationOutput
from detinfuse.models.prompts.known_classes import load_known_classes
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.vlm import Vlm
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.cache import compute_fingerprint

logger = logging.getLogger(__name__)

SIDE_ANSWERS = frozenset((half,) for half in HALVES)


def load_arbiter(builder: ModelBuilder) -> Arbiter | None:
    """Return the model's arbiter. None for a recipe without one, and for an untrained model."""
    if not builder.config.arbiter:
        return None
    directory = (
        builder.adapter.directory if builder.adapter else builder.family.source.fetch_directory(with_weights=False)
    )
    if (directory / ARBITER_FILE).is_file():
        return Arbiter.load(directory)
    if builder.adapter:
        logger.info(f"{directory} was trained without an arbiter, so the tuned model gives every answer.")
    return None


class EnsemblePredictor(Predictor):
    """A local model with its arbiter, if any. The weights load at the first question that needs them.

    Args:
        prompt_builder: Receives the `known_classes` that are stored with the model.
        keeps_prefixes: Whether a further question on a recent image should compute only its own tokens.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        prompt_builder: DetectionPromptBuilder,
        arbiter: Arbiter | None,
        keeps_prefixes: bool = False,
    ) -> None:
        self.builder = builder
        self.prompt_builder = prompt_builder
        self.arbiter = arbiter
        self.device = builder.device
        prompt_builder.known_classes = load_known_classes(builder.config, prompt_builder)
        self._keeps_prefixes = keeps_prefixes
        # The scheduler is not thread-safe.
        self._predict_lock = threading.Lock()

    def get_cache_key(self) -> dict[str, Any]:
        identity = self.builder.get_cache_key()
        if self.arbiter:
            identity["arbiter"] = compute_fingerprint([RULES_VERSION, self.arbiter.as_dict()])
        if self.arbiter or self.prompt_builder.config.evidence:
            identity["known_classes"] = compute_fingerprint(sorted(self.prompt_builder.known_classes))
        return identity

    @cached_property
    def packer(self) -> Packer:
        return self.builder.create_packer()

    @cached_property
    def vlm(self) -> Vlm:
        return self.builder.build_model().to(self.device)

    def load_weights(self) -> None:
        _ = self.vlm

    @cached_property
    def _scheduler(self) -> Scheduler:
        return GenerationScheduler(self.vlm, self.packer, self._keeps_prefixes)

    def predict(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        report_disagreement: bool = False,
        schemas: Sequence[str] | None = None,
    ) -> list[Prediction]:
        tasks = [
            self.create_task(prompt, DecodingOptions(max_new_tokens, schema=schema), report_disagreement)
            for prompt, schema in zip(prompts, schemas or [""] * len(prompts), strict=True)
        ]
        with self._predict_lock:
            return run_task(gather_tasks(tasks))

    def create_task(
        self,
        prompt: Prompt,
        options: DecodingOptions,
        report_disagreement: bool = False,
        on_token: Callable[[Generation], bool] | None = None,
    ) -> Task[Prediction]:
        parsed = parse_last_question(prompt, self.prompt_builder)
        if options.schema:
            # Neither the boxes nor a vote can write JSON.
            parsed = parsed._replace(group=LONG, boxes=None)
        sources = self._select_sources(parsed)
        if len(sources) > 1 or sources == [BOXES]:
            # A vote compares greedy answers, and none of them is final before it ends.
            options = DecodingOptions(options.max_new_tokens)
            on_token = None
        may_be_replaced = self.arbiter is not None and parsed.is_absent and not options.schema
        models = [TUNED if self.arbiter else MODEL] if report_disagreement and sources == [BOXES] else sources
        outputs = yield from self._run_models(prompt, parsed, models, options, None if may_be_replaced else on_token)
        prediction = self._build_prediction(prompt, parsed, sources, outputs)
        if may_be_replaced and tokenize_answer(prediction.text) in SIDE_ANSWERS:
            # The model's answer shows that the question asks for a side, and an object that was not found has none.
            parsed = parsed._replace(boxes=GenerationOutput(ABSENT_ANSWER, {ABSENT_ANSWER: parsed.stability}))
            return self._build_prediction(prompt, parsed, [BOXES], outputs)
        return prediction

    @cached_property
    def _is_fine_tuned(self) -> bool:
        return bool(self.builder.adapter) or RunDirectory(self.builder.config.model.name).is_export()

    def _select_sources(self, parsed: ParsedQuestion) -> list[str]:
        if not self.arbiter:
            # A small model that was not fine-tuned only guesses which image has more.
            return [BOXES] if parsed.kind == IMAGES_GROUP and not self._is_fine_tuned else [MODEL]
        sources = self.arbiter.select_sources(parsed)
        # Merged weights have no adapter to disable.
        return [TUNED] if BASE_MODEL in sources and not self.builder.adapter else sources

    def _build_prediction(
        self, prompt: Prompt, parsed: ParsedQuestion, sources: list[str], outputs: Mapping[str, GenerationOutput]
    ) -> Prediction:
        outputs = {**outputs, BOXES: parsed.boxes} if parsed.boxes else outputs
        deciding = {source: outputs[source] for source in sources if source in outputs}
        arbiter = self.arbiter or Arbiter()
        prediction = arbiter.select_answer(parsed, deciding)
        coefficients = arbiter.calibration.get(get_calibration_key(parsed, list(deciding)), UNCALIBRATED)
        received = self._get_source_prompt(prompt, parsed, prediction.source)
        return prediction._replace(
            disagreement=_describe_disagreement(parsed, prediction.text, outputs),
            confidence=compute_confidence(compute_confidence_features(parsed, prediction.text, deciding), coefficients),
            evidence=received.last_evidence,
            has_detections=bool(received.unfiltered_detections),
            is_truncated=prediction.source in outputs and outputs[prediction.source].is_truncated,
        )

    def _get_source_prompt(self, prompt: Prompt, parsed: ParsedQuestion, source: str) -> Prompt:
        """Return `prompt` as `source` receives it."""
        if self.arbiter and self.arbiter.reads_evidence and parsed.has_evidence:
            # The evidence examples have one image, and the model would take counts from the other images' text.
            prompt = build_single_image_prompt(prompt)
        if source == BASE_MODEL and not parsed.has_evidence:
            # Detections that the question does not concern only distract a model that was not fine-tuned on them.
            return Prompt(prompt.example, {}, {}, {})
        if source == BASE_MODEL:
            # The base model would repeat an evidence line in place of an answer.
            return prompt._replace(evidence=())
        if source in (BOXES, VOTE) and not prompt.evidence:
            return prompt._replace(evidence=self.prompt_builder.build_evidence(prompt))
        return prompt

    def generate_outputs(
        self,
        prompts: Sequence[Prompt],
        parsed_questions: Sequence[ParsedQuestion],
        models: Sequence[Sequence[str]],
        max_new_tokens: int,
    ) -> list[dict[str, GenerationOutput]]:
        """Return each prompt's outputs: the boxes' and those of its `models`."""
        tasks = [
            self._run_models(prompt, parsed, names, DecodingOptions(max_new_tokens))
            for prompt, parsed, names in zip(prompts, parsed_questions, models, strict=True)
        ]
        return run_task(gather_tasks(tasks))

    def _run_models(
        self,
        prompt: Prompt,
        parsed: ParsedQuestion,
        models: Sequence[str],
        options: DecodingOptions,
        on_token: Callable[[Generation], bool] | None = None,
    ) -> Task[dict[str, GenerationOutput]]:
        outputs = {BOXES: parsed.boxes} if parsed.boxes else {}
        reads_evidence = self.arbiter and self.arbiter.reads_evidence
        for model in (MODEL, TUNED, BASE_MODEL):
            # The base model cannot read the evidence, so it must not outvote an answer that was taken from there.
            if model not in models or (reads_evidence and _is_answered_from_evidence(prompt, outputs)):
                continue
            source_prompt = self._get_source_prompt(prompt, parsed, model)
            uses_adapter = model != BASE_MODEL
            outputs[model] = yield from self._scheduler.generate_output(source_prompt, options, uses_adapter, on_token)
        return outputs


def _is_answered_from_evidence(prompt: Prompt, outputs: Mapping[str, GenerationOutput]) -> bool:
    """Return whether the tuned model's answer is cited, or has only words and numbers of the evidence."""
    if not (prompt.last_evidence and TUNED in outputs):
        return False
    if outputs[TUNED].is_cited:
        return True
    # Every evidence line contains Yes or No, and it writes a count of 0 as "no dogs".
    evidence_tokens = set(tokenize_answer(prompt.last_evidence)) - {"yes", "no"} | {"0"}
    return evidence_tokens.issuperset(tokenize_answer(outputs[TUNED].text))


def _describe_disagreement(parsed: ParsedQuestion, text: str, outputs: Mapping[str, GenerationOutput]) -> str:
    if not parsed.boxes:
        return ""
    if not matches_reference(text, parsed.boxes.text, parsed.question):
        return f"{BOXES}: {parsed.boxes.text}"
    for source, output in outputs.items():
        if not matches_reference(output.text, parsed.boxes.text, parsed.question):
            return f"{source}: {output.text}"
    return ""
