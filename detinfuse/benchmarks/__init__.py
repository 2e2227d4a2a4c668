"""Benchmarks: their questions, prompts and official scorers. This package imports neither a model nor torch."""

import difflib
import importlib
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from detinfuse.benchmarks.benchmark import Benchmark
from detinfuse.benchmarks.question import Question
from detinfuse.benchmarks.user_classes import create_user_benchmark, import_user_class
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.utils import InputError

__all__ = ["Benchmark", "BenchmarkSpec", "Question", "get_benchmark_class", "parse_benchmark_specs"]

# Each name is also that of the module in this package that defines the benchmark.
NAMES = (
    "vqav2",
    "gqa",
    "gqa_star",
    "textvqa",
    "pope",
    "mme",
    "mmbench",
    "mmbench_cn",
    "mm_vet",
    "seed",
    "valse",
    "custom",
)
BOXES = "boxes"
OV_COCO = "ov_coco"
# Detection benchmarks have ground-truth boxes instead of questions, and are scored in `box_scores`.
BOX_BENCHMARKS = (BOXES, OV_COCO)


def get_benchmark_class(name: str, config: BenchmarkConfig | None = None) -> type[Benchmark]:
    """Import and return the class of the question benchmark `name`. Raise `InputError` for any other name.

    Args:
        config: Its `benchmark_classes` are valid names too.
    """
    user_names = tuple(config.benchmark_classes or ()) if config else ()
    if name in user_names:
        assert config
        if name in NAMES + BOX_BENCHMARKS:
            raise InputError(f"testing.benchmark_classes.{name}: {name} is a built-in benchmark. Choose another name")
        return import_user_class(name, config)
    if name in BOX_BENCHMARKS:
        raise InputError(
            f"{name} has no questions: it is a detection benchmark, which only `test`, `score` and `study` accept"
        )
    if name not in NAMES:
        valid_names = NAMES + BOX_BENCHMARKS + user_names
        if close_matches := difflib.get_close_matches(name, valid_names, n=1):
            hint = f"Did you mean {close_matches[0]}?"
        else:
            hint = (
                "For a table of questions, pass custom=PATH. For a class of your own, set "
                "testing.benchmark_classes.NAME.class_path, and pass NAME=PATH."
            )
        raise InputError(f"Unknown benchmark {name!r}. {hint} The benchmarks are: {', '.join(valid_names)}")
    module = importlib.import_module(f"{__name__}.{name}")
    [benchmark_class] = (
        cls for _, cls in inspect.getmembers(module, inspect.isclass) if issubclass(cls, Benchmark) and cls.name == name
    )
    return benchmark_class


class BenchmarkSpec(NamedTuple):
    """A parsed `--benchmark NAME[:LABEL][=PATH]` argument.

    Args:
        label: The key of the result in scores.json, and the stem of its files. It defaults to `name`.
        path: The absolute path of the benchmark's files, or None for its copy on the Hugging Face Hub.
    """

    name: str
    label: str
    path: Path | None

    @classmethod
    def from_string(cls, spec: str) -> "BenchmarkSpec":
        """Parse NAME[:LABEL][=PATH]. NAME is case-insensitive, and may have "-" for "_". Nothing is imported."""
        name_and_label, path_separator, path = spec.partition("=")
        name, _, label = name_and_label.partition(":")
        name = name.strip().lower().replace("-", "_")
        if not re.fullmatch(r"(\w[\w.-]{0,99})?", label):
            raise InputError(
                f"{spec}: the label {label!r} is used in file names, so it must be at most 100 letters, digits, "
                "'_', '.' and '-', and must not start with '.' or '-'"
            )
        if path_separator and not path:
            raise InputError(f"{spec}: there is no path after the '='")
        return cls(name, label or name, Path(path).expanduser().absolute() if path else None)

    def __str__(self) -> str:
        label_suffix = f":{self.label}" if self.label != self.name else ""
        path_suffix = f"={self.path}" if self.path else ""
        return self.name + label_suffix + path_suffix

    def create_benchmark(self, config: BenchmarkConfig | None = None) -> Benchmark:
        """Instantiate the benchmark. The questions of a built-in one are read at their first use."""
        config = config or BenchmarkConfig()
        benchmark_class = get_benchmark_class(self.name, config)
        if self.name in NAMES:
            return benchmark_class(self.path, config, self.label)
        return create_user_benchmark(benchmark_class, self.name, self.label, self.path, config)


def check_benchmark_names(specs: Sequence[str], config: BenchmarkConfig) -> None:
    """Raise `InputError` if a spec names an unknown benchmark or an unusable class. No data file is read."""
    for spec in map(BenchmarkSpec.from_string, specs):
        if spec.name not in BOX_BENCHMARKS or spec.name in (config.benchmark_classes or ()):
            get_benchmark_class(spec.name, config)


def parse_benchmark_specs(specs: Sequence[str]) -> list[BenchmarkSpec]:
    """Parse each spec. Labels are used in file names, so they must be unique regardless of letter case."""
    parsed_specs = [BenchmarkSpec.from_string(spec) for spec in specs]
    labels = [spec.label.casefold() for spec in parsed_specs]
    for spec in parsed_specs:
        if labels.count(spec.label.casefold()) > 1:
            raise InputError(
                f"Two benchmarks are named {spec.label}. Give each a unique label, as {spec.name}:LABEL=PATH"
            )
    return parsed_specs
