"""The rule that selects the sources of an answer, with the parameters that `fit` learns for it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError
from pydantic.dataclasses import dataclass

from detinfuse.data.tables.json_files import read_json_object
from detinfuse.inference.arbitration.question_analysis import ABSENT_GROUP, LONG, ParsedQuestion
from detinfuse.inference.arbitration.voting import get_default_weights, select_answer
from detinfuse.inference.prediction import BASE_MODEL, BOXES, TUNED, Prediction
from detinfuse.models.probabilities import GenerationOutput
from detinfuse.utils import InputError
from detinfuse.utils.files import write_json

ARBITER_FILE = "arbiter.json"
# Part of a test's identity. Increase it when the same `arbiter.json` gives other answers.
RULES_VERSION = 5
# The key of `Arbiter.min_known_fractions` in `arbiter.json`.
MIN_KNOWN_FRACTIONS_KEY = "least_known"


@dataclass
class Arbiter:
    """What `fit` learned on the validation images. `as_dict` returns the content of `arbiter.json`.

    Args:
        words: The `ParsedQuestion.word_keys` of the questions that the model was fine-tuned on.
        min_known_fractions: By group, the fraction of a familiar question's words that must be in `words`.
        kinds: The kinds of query among the validation questions.
        weights: By group, the vote's weight for each of `voting.FEATURES`.
        alone: By group, the source that answers alone, because the vote did no better on the validation questions.
        reads_evidence: Whether the model was fine-tuned on `training.evidence_examples`.
        calibration: By `confidence.get_calibration_key`, the coefficients of the confidence.
    """

    words: frozenset[str] = frozenset()
    min_known_fractions: dict[str, float] = Field(default_factory=dict, validation_alias=MIN_KNOWN_FRACTIONS_KEY)
    kinds: frozenset[str] = frozenset()
    weights: dict[str, tuple[float, float, float, float, float]] = dataclasses.field(default_factory=dict)
    alone: dict[str, str] = dataclasses.field(default_factory=dict)
    reads_evidence: bool = False
    calibration: dict[str, tuple[float, float, float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read `arbiter.json` from `directory`."""
        path = directory / ARBITER_FILE
        try:
            return cls(**read_json_object(path))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    def save_to(self, directory: Path) -> None:
        """Write `arbiter.json` into `directory`."""
        write_json(directory / ARBITER_FILE, self.as_dict())

    def as_dict(self) -> dict[str, Any]:
        stored_keys = {"min_known_fractions": MIN_KNOWN_FRACTIONS_KEY}
        return {
            stored_keys.get(name, name): sorted(value) if isinstance(value, frozenset) else value
            for name, value in vars(self).items()
        }

    def compute_known_fraction(self, parsed: ParsedQuestion) -> float:
        """Return the fraction of the content words of `parsed` that occurred in a training question."""
        return len(parsed.word_keys & self.words) / len(parsed.word_keys) if parsed.word_keys else 1.0

    def is_familiar(self, parsed: ParsedQuestion) -> bool:
        """Return whether training had questions with `parsed`'s words, or with its form if it has only common words."""
        if not parsed.word_keys:
            return parsed.group in self.min_known_fractions
        return self.compute_known_fraction(parsed) >= self.min_known_fractions.get(parsed.group, 1.0)

    def needs_familiarity(self, parsed: ParsedQuestion) -> bool:
        """Return whether `is_familiar` decides if the tuned model may answer `parsed`."""
        return not (parsed.boxes or (parsed.has_evidence and self.reads_evidence))

    def select_sources(self, parsed: ParsedQuestion) -> list[str]:
        """Return the source that answers `parsed`, or the two that vote on it."""
        if parsed.group == ABSENT_GROUP:
            return [BOXES]
        if parsed.boxes:
            # A model that is good at "more than" may have "fewer than" reversed.
            return [BOXES, TUNED] if parsed.kind in self.kinds and parsed.group not in self.alone else [BOXES]
        if self.needs_familiarity(parsed) and not self.is_familiar(parsed):
            return [BASE_MODEL]
        if parsed.group == LONG or (parsed.has_evidence and not self.is_vote_possible(parsed)):
            return [TUNED]
        return [self.alone[parsed.group]] if parsed.group in self.alone else [TUNED, BASE_MODEL]

    def is_vote_possible(self, parsed: ParsedQuestion) -> bool:
        """Return whether the base model may vote on `parsed` although the question has evidence.

        It then votes unless the tuned model's answer comes from the evidence line.
        """
        return self.reads_evidence and parsed.group != LONG

    def select_answer(self, parsed: ParsedQuestion, outputs: Mapping[str, GenerationOutput]) -> Prediction:
        """Return the answer of the only source in `outputs`, or the winner of their vote."""
        if len(outputs) == 1:
            [(source, output)] = outputs.items()
            return Prediction(output.text, source)
        return select_answer(outputs, self.weights.get(parsed.group) or get_default_weights(BOXES in outputs))
