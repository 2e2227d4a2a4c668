"""Learning the arbiter's parameters from the questions on the validation images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detinfuse.benchmarks.answer_matching import matches_reference, parse_count
from detinfuse.data.examples import Example
from detinfuse.inference.arbitration.arbiter import ARBITER_FILE, Arbiter
from detinfuse.inference.arbitration.confidence import compute_confidence_features, fit_calibration, get_calibration_key
from detinfuse.inference.arbitration.ensemble import EnsemblePredictor
from detinfuse.inference.arbitration.question_analysis import LONG, ParsedQuestion, parse_last_question
from detinfuse.inference.arbitration.voting import build_candidates, get_default_weights
from detinfuse.inference.prediction import BASE_MODEL, BOXES, TUNED
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.probabilities import GenerationOutput
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.utils import track_progress
from detinfuse.utils.distributed import DistributedContext

MAX_NEW_TOKENS = 32
BATCH_SIZE = 64
# The pull of the vote's weights towards their defaults.
L2_PENALTY = 4.0
# This fraction of a group's validation questions may count as unfamiliar.
UNFAMILIAR_FRACTION = 0.05
# Sources that answer fewer validation questions are also calibrated on those that other sources answer.
MIN_CALIBRATION_EXAMPLES = 50
# The row of the scores for questions that the tuned model answers from evidence.
EVIDENCE_ROW = "with evidence"

# By group: its number of questions as `n`, each source's accuracy, and as `selected` that of the arbiter's answers.
Scores = dict[str, dict[str, float]]


class ValidationExample(NamedTuple):
    """A validation question with each source's output, the boxes' included, and the reference answer."""

    parsed: ParsedQuestion
    outputs: dict[str, GenerationOutput]
    reference: str

    def is_correct(self, text: str) -> bool:
        return matches_reference(text, self.reference, self.parsed.question)

    def get_outputs(self, sources: Sequence[str]) -> dict[str, GenerationOutput]:
        return {source: self.outputs[source] for source in sources if source in self.outputs}


def iter_questions(examples: Iterable[Example]) -> Iterator[tuple[Example, str]]:
    """Yield each question with the turns before it, and its answer."""
    for example in examples:
        for index in range(1, len(example.turns), 2):
            yield example._replace(turns=example.turns[:index]), example.turns[index]


def fit_arbiter(
    builder: ModelBuilder,
    train_examples: Sequence[Example],
    validation_examples: Sequence[Example],
    initial_adapter: Path | None,
) -> tuple[Arbiter, Scores]:
    """Learn the arbiter for the builder's adapter, which was fine-tuned from `initial_adapter` on `train_examples`."""
    config = builder.config
    prompt_builder = DetectionPromptBuilder(config.detection, enabled=config.detection.in_testing)
    prompt_builder.populate_cache([*train_examples, *validation_examples], DistributedContext(builder.device))
    arbiter = Arbiter(reads_evidence=config.count_evidence_examples() > 0)
    predictor = EnsemblePredictor(builder, prompt_builder, arbiter)
    if initial_adapter and (initial_adapter / ARBITER_FILE).exists():
        initial_arbiter = Arbiter.load(initial_adapter)
        arbiter.words = initial_arbiter.words
        arbiter.min_known_fractions = initial_arbiter.min_known_fractions
    prompts = prompt_builder.build_prompts(question for question, _ in iter_questions(train_examples))
    parsed_questions = list(
        filter(arbiter.needs_familiarity, (parse_last_question(prompt, prompt_builder) for prompt in prompts))
    )
    arbiter.words = arbiter.words.union(*(parsed.word_keys for parsed in parsed_questions))
    arbiter.min_known_fractions = {parsed.group: 1.0 for parsed in parsed_questions} | arbiter.min_known_fractions
    return arbiter, fit_parameters(arbiter, collect_outputs(predictor, arbiter, validation_examples))


def collect_outputs(
    predictor: EnsemblePredictor, arbiter: Arbiter, examples: Iterable[Example]
) -> list[ValidationExample]:
    """Ask every source that could answer each question. Questions that cannot be graded get no outputs."""
    questions = sorted(iter_questions(examples), key=lambda pair: pair[0].image.digest if pair[0].image else "")
    batches = [questions[start : start + BATCH_SIZE] for start in range(0, len(questions), BATCH_SIZE)]
    validation_examples: list[ValidationExample] = []
    for batch in track_progress(batches, "Answering on the validation images", len(batches)):
        prompts = predictor.prompt_builder.build_prompts(example for example, _ in batch)
        parsed_questions = [parse_last_question(prompt, predictor.prompt_builder) for prompt in prompts]
        models = [
            [TUNED, BASE_MODEL] if arbiter.needs_familiarity(parsed) or arbiter.is_vote_possible(parsed) else [TUNED]
            for parsed in parsed_questions
        ]
        models = [[] if parsed.group == LONG else names for parsed, names in zip(parsed_questions, models, strict=True)]
        outputs = predictor.generate_outputs(prompts, parsed_questions, models, MAX_NEW_TOKENS)
        validation_examples += map(ValidationExample, parsed_questions, outputs, (answer for _, answer in batch))
    return validation_examples


def fit_parameters(arbiter: Arbiter, examples: Sequence[ValidationExample]) -> Scores:
    """Set the arbiter's thresholds, weights and calibration in place, and return its scores on `examples`."""
    known_fractions = defaultdict(list)
    voted_examples = defaultdict(list)
    for example in examples:
        if arbiter.needs_familiarity(example.parsed):
            known_fractions[example.parsed.group].append(arbiter.compute_known_fraction(example.parsed))
        is_voted = example.parsed.boxes or arbiter.is_vote_possible(example.parsed) or not example.parsed.has_evidence
        if is_voted and len(example.outputs) == 2:
            voted_examples[example.parsed.group].append(example)
    for group, fractions in known_fractions.items():
        arbiter.min_known_fractions[group] = float(np.quantile(fractions, UNFAMILIAR_FRACTION, method="lower"))
    arbiter.kinds = frozenset(example.parsed.kind for example in examples if example.parsed.boxes)
    for group, group_examples in sorted(voted_examples.items()):
        arbiter.weights[group] = _fit_vote_weights(group_examples)
        if group_examples[0].parsed.boxes and not _is_vote_better(arbiter, group_examples):
            arbiter.alone[group] = BOXES
    graded_examples = [example for example in examples if example.outputs]
    arbiter.calibration = _fit_calibrations(arbiter, graded_examples)
    return _compute_scores(arbiter, graded_examples)


def _is_vote_better(arbiter: Arbiter, examples: Sequence[ValidationExample]) -> bool:
    """Return whether the vote gets at least two more answers correct, with no larger total count error."""
    extra_correct = 0
    extra_count_error = 0
    for example in examples:
        vote_text = arbiter.select_answer(example.parsed, example.outputs).text
        boxes_text = example.outputs[BOXES].text
        extra_correct += example.is_correct(vote_text) - example.is_correct(boxes_text)
        expected, vote_count, boxes_count = (
            parse_count(text, "how many") or 0 for text in (example.reference, vote_text, boxes_text)
        )
        extra_count_error += abs(vote_count - expected) - abs(boxes_count - expected)
    return extra_correct > 1 and extra_count_error <= 0


def _fit_vote_weights(examples: Sequence[ValidationExample]) -> Any:
    """Return the weights under which the correct answers are most likely."""
    from scipy.optimize import minimize
    from scipy.special import logsumexp

    defaults = np.array(get_default_weights(BOXES in examples[0].outputs))
    choices = []
    for example in examples:
        candidates = build_candidates(example.outputs)
        is_correct = np.array([example.is_correct(answer.text) for answer in candidates.answers])
        if is_correct.any() and not is_correct.all():
            choices.append((candidates.features, is_correct))
    if not choices:
        return tuple(defaults.tolist())
    shape = (len(choices), max(len(is_correct) for _, is_correct in choices))
    features = np.zeros((*shape, len(defaults)))
    correct_mask = np.zeros(shape)
    candidate_mask = np.zeros(shape)
    for row, (candidate_features, is_correct) in enumerate(choices):
        features[row, : len(is_correct)] = candidate_features
        correct_mask[row, : len(is_correct)] = is_correct
        candidate_mask[row, : len(is_correct)] = 1

    def compute_loss(weights: np.ndarray) -> float:
        logits = features @ weights
        negative_log_likelihood = logsumexp(logits, 1, candidate_mask) - logsumexp(logits, 1, correct_mask)
        return float(negative_log_likelihood.sum() + L2_PENALTY * ((weights - defaults) ** 2).sum())

    bounds = [(0, None)] * 3 + [(None, None)] * (len(defaults) - 3)
    return tuple(minimize(compute_loss, defaults, bounds=bounds).x.round(3).tolist())


def _fit_calibrations(arbiter: Arbiter, examples: Sequence[ValidationExample]) -> dict[str, tuple[float, float, float]]:
    # By calibration key, the features and correctness of the answers that were selected, and of those that were not.
    selected: defaultdict[str, list[tuple[list[float], bool]]] = defaultdict(list)
    unselected: defaultdict[str, list[tuple[list[float], bool]]] = defaultdict(list)
    for example in examples:
        selected_sources = tuple(example.get_outputs(arbiter.select_sources(example.parsed)))
        for sources in {selected_sources, *((source,) for source in example.outputs)}:
            outputs = example.get_outputs(sources)
            text = arbiter.select_answer(example.parsed, outputs).text
            outcomes = selected if sources == selected_sources else unselected
            outcomes[get_calibration_key(example.parsed, sources)].append(
                (compute_confidence_features(example.parsed, text, outputs), example.is_correct(text))
            )
    calibrations = {}
    for key in sorted(selected.keys() | unselected.keys()):
        rows = selected[key] if len(selected[key]) >= MIN_CALIBRATION_EXAMPLES else selected[key] + unselected[key]
        calibrations[key] = fit_calibration(*zip(*rows, strict=True))
    return calibrations


def _compute_scores(arbiter: Arbiter, examples: Sequence[ValidationExample]) -> Scores:
    outcomes = defaultdict[str, dict[str, list[bool]]](lambda: defaultdict(list))
    for example in examples:
        parsed = example.parsed
        row = outcomes[EVIDENCE_ROW if parsed.has_evidence and not parsed.boxes else parsed.group]
        answer = arbiter.select_answer(parsed, example.get_outputs(arbiter.select_sources(parsed)))
        row["selected"].append(example.is_correct(answer.text))
        for source, output in example.outputs.items():
            row[source].append(example.is_correct(output.text))
    return {
        group: {"n": len(row["selected"])} | {name: 100 * float(np.mean(values)) for name, values in row.items()}
        for group, row in sorted(outcomes.items())
    }
