"""The `quickstart` command: train the quickstart recipe, and test it with and without detections."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.recipes import SAMPLE_DIRECTORY
from detinfuse.inference.prediction_file import PredictionFile
from detinfuse.training.fit import fit
from detinfuse.training.test import test


class SampleAnswer(NamedTuple):
    """One sample question, with the trained model's answer without and with `detection_text` in the prompt."""

    image: str
    question: str
    reference: str
    detection_text: str
    without_detections: str
    with_detections: str


def run_quickstart(overrides: Mapping[str, Any]) -> list[SampleAnswer]:
    """Train on the shipped samples, and return the answers to their test questions.

    Args:
        overrides: Settings by dotted key, for both training and testing.
    """
    run = fit("quickstart.yaml", settings=overrides)
    benchmark = BenchmarkSpec.from_string(f"custom:samples={SAMPLE_DIRECTORY / 'test.csv'}").create_benchmark()

    def predict_samples(with_detections: bool) -> list[dict[str, Any]]:
        test_run = test(run=run.path, settings={**overrides, "detection.in_testing": with_detections})
        return list(PredictionFile(test_run.path, benchmark.label, benchmark.questions).read_records().values())

    plain_records = predict_samples(with_detections=False)
    detection_records = predict_samples(with_detections=True)
    return [
        SampleAnswer(
            image=question.image,
            question=question.text,
            reference=question.reference[0],
            detection_text=detection_record["detections"],
            without_detections=plain_record["text"],
            with_detections=detection_record["text"],
        )
        for question, plain_record, detection_record in zip(
            benchmark.questions, plain_records, detection_records, strict=True
        )
    ]
