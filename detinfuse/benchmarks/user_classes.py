"""Benchmarks from `testing.benchmark_classes`: their construction, and the checks of their interface."""

import inspect
import json
from pathlib import Path

from detinfuse.benchmarks.benchmark import Benchmark
from detinfuse.benchmarks.question import Question
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.extensions import call_constructor, convert_init_args, get_class_identity, import_class
from detinfuse.utils import InputError


def import_user_class(name: str, config: BenchmarkConfig) -> type[Benchmark]:
    """Import the class of the benchmark `name`, and check that each of its methods accepts the arguments it gets."""
    assert config.benchmark_classes
    key = f"testing.benchmark_classes.{name}"
    class_path = config.benchmark_classes[name].class_path
    benchmark_class = import_class(class_path, Benchmark, key)
    for method_name, base_method in inspect.getmembers(Benchmark, inspect.isfunction):
        method = inspect.getattr_static(benchmark_class, method_name)
        if method_name.startswith("_") or method is base_method or not inspect.isfunction(method):
            continue
        parameter_names = list(inspect.signature(base_method).parameters)
        try:
            inspect.signature(method).bind(*parameter_names)
        except TypeError:
            raise InputError(
                f"{key}.class_path {class_path} must define {method_name}({', '.join(parameter_names)})"
            ) from None
    try:
        inspect.signature(benchmark_class).bind_partial(path=None, config=config, label=name)
    except TypeError:
        raise InputError(
            f"{key}.class_path {class_path}: its constructor must accept path, config and label, such as by **kwargs"
        ) from None
    return benchmark_class


def create_user_benchmark(
    benchmark_class: type[Benchmark], name: str, label: str, path: Path | None, config: BenchmarkConfig
) -> Benchmark:
    """Construct the benchmark `name` with its `init_args`, and read its questions to check them."""
    assert config.benchmark_classes
    key = f"testing.benchmark_classes.{name}"
    class_config = config.benchmark_classes[name]
    subject = f"{key}.class_path {class_config.class_path}"
    if not (path or benchmark_class.hub_dataset):
        raise InputError(f"The benchmark {name} needs the path of its files. Pass it as {name}=PATH")
    arguments = convert_init_args(benchmark_class, class_config.init_args, key)
    benchmark = call_constructor(benchmark_class, arguments | {"path": path, "config": config, "label": label}, key)
    if not hasattr(benchmark, "label"):
        raise InputError(f"{subject}: its constructor must pass path, config and label to super().__init__")
    benchmark.name = name
    benchmark.class_identity = get_class_identity(class_config, key)
    for question in benchmark.all_questions:
        _check_question(question, subject)
    return benchmark


def _check_question(question: object, subject: str) -> None:
    if not isinstance(question, Question):
        raise InputError(f"{subject}: read_questions yielded a {type(question).__name__} instead of a Question")
    for field_name in ("text", "prompt", "image", "category"):
        value = getattr(question, field_name)
        if not isinstance(value, str):
            raise InputError(f"{subject}: {question.location}: Question.{field_name} must be a str, not {value!r:.80}")
    try:
        json.dumps([question.id, question.reference])
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject}: {question.location}: Question.id and reference must be JSON ({error})") from None
