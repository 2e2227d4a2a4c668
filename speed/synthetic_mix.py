"""Synthetic training records with the sizes of LLaVA's instruction mix, and a detector with constant output."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from detinfuse.detection import Detections, Detector, Picture


class SourceStatistics(NamedTuple):
    """The size of one dataset in the mix.

    The record and image counts are exact. The lengths are means over a small sample, and estimates for text-only data.
    """

    record_count: int
    image_count: int
    turn_count: int
    mean_question_words: int
    mean_answer_words: int


SOURCES = {
    "coco": SourceStatistics(364_100, 118_287, 2, 15, 40),
    "vg": SourceStatistics(86_417, 86_417, 10, 25, 14),
    "ocr_vqa": SourceStatistics(80_000, 80_000, 5, 10, 4),
    "gqa": SourceStatistics(72_140, 72_140, 9, 12, 1),
    "textvqa": SourceStatistics(21_953, 21_953, 1, 65, 14),
    "text": SourceStatistics(40_688, 0, 3, 60, 300),
}
RECORD_COUNT = sum(source.record_count for source in SOURCES.values())
WORDS = "the a man dog cat car sits on near red blue two small large table street is in of and with what".split()

# Nine boxes give about 148 tokens, the mean length of the paper's object and OCR sentences together.
DETECTIONS = Detections(
    labels=["man", "dog", "car"] * 3,
    scores=[0.9] * 9,
    boxes=[[0.1 * index, 0.05 * index, 0.1 * index + 0.1, 0.9] for index in range(9)],
)
DETECTOR_FLAGS = ["--detection.objects.class_path", "synthetic_mix.ConstantDetector"]


def generate_records(fraction: float = 1.0) -> Iterator[dict[str, Any]]:
    """Yield `fraction` of the mix's records, in LLaVA's format. Image paths have the form SOURCE/INDEX.jpg."""
    rng = random.Random(0)
    corpus = rng.choices(WORDS, k=100_000)

    def sample_text(mean_words: int) -> str:
        start = rng.randrange(len(corpus) - 2 * mean_words)
        return " ".join(corpus[start : start + rng.randint(1, 2 * mean_words - 1)])

    for name, source in SOURCES.items():
        for index in range(round(source.record_count * fraction)):
            turns = []
            for _ in range(source.turn_count):
                turns.append({"from": "human", "value": sample_text(source.mean_question_words)})
                turns.append({"from": "gpt", "value": sample_text(source.mean_answer_words)})
            record: dict[str, Any] = {"id": index}
            if source.image_count:
                turns[0]["value"] = f"<image>\n{turns[0]['value']}"
                record["image"] = f"{name}/{index % max(round(source.image_count * fraction), 1)}.jpg"
            yield record | {"conversations": turns}


class ConstantDetector(Detector):
    """Returns `DETECTIONS` for every image, so that a benchmark includes detection text but no detector time."""

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        return [DETECTIONS] * len(inputs)
