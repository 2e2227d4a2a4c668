"""The settings that affect a benchmark's questions or its score."""

import dataclasses
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.components import ClassConfig, EndpointConfig
from detinfuse.config.fields import STRICT

# A benchmark's name is also its default label, which is used in file names.
BenchmarkName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,99}$")]


def _to_count_or_fraction(value: float) -> float:
    if value < 1:
        return value
    if value != int(value):
        raise ValueError("must be a whole number of images, or a fraction below 1")
    return int(value)


@dataclass(config=STRICT, frozen=True)
class JudgeConfig(EndpointConfig):
    """The language model that grades MM-Vet. Without `url`, no request is sent and there is no score.

    Args:
        model: The judge model's name at the endpoint. It is required if `url` is set.
        prompt: The file with MM-Vet's grading prompt. null is judge_prompt.txt in the benchmark's directory.
        runs: The number of times that each answer is graded. The official score is the mean of five runs.
        grades: A file of grades in the official format, which is used instead of an endpoint.
    """

    model: str | None = None
    prompt: str | None = None
    runs: PositiveInt = 1
    grades: str | None = None


@dataclass(config=STRICT, frozen=True)
class BenchmarkConfig:
    """How benchmarks are read and scored.

    Args:
        limit: Use only the questions of this many images of each benchmark, or of this fraction of its images. The
            score is then marked as partial.
        textvqa_ocr_line: Add the OCR tokens that ship with TextVQA to its prompts, as LLaVA does. They are
            independent of `detection.texts`.
        seed_video: Include SEED's video questions, on each segment's middle frame, as LLaVA does.
        short_answers: Append the short-answer instruction to the questions of a `custom` table.
        image_root: The directory that a `custom` file's image paths are relative to. null is the file's directory,
            or the run's `training.image_root`.
        benchmark_classes: Your own benchmarks by name, each as the `class_path` and `init_args` of a subclass of
            `detinfuse.benchmarks.Benchmark`. Each can then be tested as NAME=PATH.
    """

    limit: Annotated[PositiveFloat, AfterValidator(_to_count_or_fraction)] | None = None
    textvqa_ocr_line: bool = True
    seed_video: bool = True
    short_answers: bool = True
    image_root: str | None = None
    benchmark_classes: dict[BenchmarkName, ClassConfig] | None = None
    judge: JudgeConfig = dataclasses.field(default_factory=JudgeConfig)
