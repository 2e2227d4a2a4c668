"""A user's benchmark class: its scores, its identity, the trust rule, and the errors for a wrong interface."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
from scenes import read_lines, write_lines

from detinfuse.benchmarks import get_benchmark_class
from detinfuse.benchmarks.pope import Pope
from detinfuse.models.builder import ModelBuilder
from detinfuse.runs.directory import RunDirectory
from detinfuse.tools.studies.comparison import Comparison
from detinfuse.utils import InputError

MODULE = """
from detinfuse.benchmarks import Benchmark, Question
from detinfuse.data.tables import read_rows

class Length(Benchmark):
    def __init__(self, scale: int = 100, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def read_questions(self, path):
        for index, row in enumerate(read_rows(path, ["image"])):
            text, image, category = map(row.get_text, ("question", "image", "category"))
            yield Question(index, text, text, image, [index], row.location, category)

    def score_answer(self, question, text):
        return min(len(text) / self.scale, 1)
"""
CLASS_KEY = "--testing.benchmark_classes.length.class_path"
SCALE_KEY = "--testing.benchmark_classes.length.init_args.scale"


@pytest.fixture
def write_module(monkeypatch):
    """Return a function that writes `my_benchmark.py`, with `MODULE` and further code, to the working directory."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_unload(code=""):
        Path("my_benchmark.py").write_text(MODULE + textwrap.dedent(code))
        sys.modules.pop("my_benchmark", None)

    write_and_unload()
    yield write_and_unload
    sys.modules.pop("my_benchmark", None)


def test_a_class_scores_answers_and_is_part_of_the_tests_identity(cli, untrained, table, write_module):
    flags = [CLASS_KEY, "my_benchmark.Length"]
    arguments = ["test", "--config", untrained, "--benchmark", f"length={table}", *flags]
    assert "existence" in cli(*arguments, "--out", "first")
    result = RunDirectory("first").results()["length"]
    lengths = [len(record["text"]) for record in read_lines(Path("first/predictions/length.jsonl"))]
    assert result["score"] == pytest.approx(sum(lengths) / len(lengths))
    assert result["score"] > 0
    assert {name: metrics["n"] for name, metrics in result["categories"].items()} == {"count": 5, "existence": 9}
    score_arguments = ["score", f"length={table}", "--predictions", "first/predictions/length.jsonl", "--json", *flags]
    assert json.loads(cli(*score_arguments, SCALE_KEY, 200))["score"] == pytest.approx(result["score"] / 2)

    with pytest.raises(InputError, match="class.init_args.scale: was None, is now 200"):
        cli(*arguments, SCALE_KEY, 200, "--out", "first")
    write_module("\nLength.max_length = 1")
    with pytest.raises(InputError, match="class.code: was"):
        cli(*arguments, "--out", "first")
    cli(*arguments, "--out", "second")
    with pytest.raises(InputError, match="the benchmark's class had other init_args or other code"):
        Comparison({name: [RunDirectory(name)] for name in ("first", "second")}, "first")


def test_another_users_run_imports_no_class_until_it_is_named(cli, recipe, table, write_module, monkeypatch, tmp_path):
    flags = [CLASS_KEY, "my_benchmark.Length"]
    specs = json.dumps([f"length={table}"])
    settings = ["--testing.benchmarks", specs, "--training.validation", specs, "--detection.objects", "null"]
    cli("fit", "--config", recipe, "--out", "run", *settings, *flags)
    assert RunDirectory("run").results()["length"]["step"] == 4
    cli("test", "--run", "run")

    write_module()
    monkeypatch.setenv("DETINFUSE_CACHE", str(tmp_path / "other_cache"))
    with pytest.raises(InputError, match=f"name it yourself: {CLASS_KEY} my_benchmark.Length"):
        cli("test", "--run", "run")
    cli("ask", "--run", "run", "--testing.benchmark_classes", "null", table.parent / "images/0.png", "What?")
    assert "my_benchmark" not in sys.modules
    assert "length" in cli("test", "--run", "run", *flags)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", r"my_benchmark.Broken cannot be imported \(AttributeError"),
        ("import absent_package", r"my_benchmark.Broken cannot be imported \(ModuleNotFoundError"),
        ("class Broken: pass", "my_benchmark.Broken is not a subclass of detinfuse.benchmarks.Benchmark"),
        ("class Broken(Benchmark): pass", "my_benchmark.Broken does not implement read_questions, score_answer"),
        (
            "class Broken(Length):\n def score_answer(self, text): pass",
            r"my_benchmark.Broken must define score_answer\(self, question, text\)",
        ),
        ("class Broken(Length):\n def __init__(self, **kwargs): pass", "Broken: its constructor must pass path"),
        ("class Broken(Length):\n def __init__(self): pass", "Broken: its constructor must accept path"),
        ("class Broken(Length):\n def read_questions(self, path): yield {}", "Broken: read_questions yielded a dict"),
        (
            "class Broken(Length):\n def read_questions(self, path): yield Question(0, '', '', path, 1, 'row 1')",
            "Broken: row 1: Question.image must be a str",
        ),
        (
            "class Broken(Length):\n def read_questions(self, path): yield Question(0, '', '', '', {1}, 'row 1')",
            "Broken: row 1: Question.id and reference must be JSON",
        ),
    ],
)
def test_a_wrong_class_is_named_before_a_model_loads(cli, untrained, table, write_module, monkeypatch, code, message):
    monkeypatch.setattr(ModelBuilder, "__init__", None)
    write_module(code)
    with pytest.raises(InputError, match=message):
        cli("test", "--config", untrained, "--benchmark", f"length={table}", CLASS_KEY, "my_benchmark.Broken")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("length", [CLASS_KEY, "my_benchmark.Broken"], "my_benchmark.Broken cannot be imported"),
        ("lenght", [CLASS_KEY, "my_benchmark.Length"], "Did you mean length"),
        ("my_benchmark.Length", [], "For a class of your own, set testing.benchmark_classes.NAME.class_path"),
        ("pope", ["--testing.benchmark_classes.pope.class_path", "my_benchmark.Length"], "pope is a built-in"),
    ],
)
def test_fit_rejects_a_wrong_test_benchmark(cli, recipe, table, write_module, name, flags, message):
    with pytest.raises(InputError, match=message):
        cli("fit", "--config", recipe, "--testing.benchmarks", json.dumps([f"{name}={table}"]), *flags)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def score_answer(self, question, text): return 100", "line 1: Broken.score_answer returned 100"),
        ("def score_answer(self, question, text): pass", "line 1: Broken.score_answer returned None"),
        ("def compute_metrics(self, predictions): return {'score': 7}", "score 7, but the intervals would use 2.0"),
    ],
)
def test_an_inconsistent_scorer_is_rejected(cli, table, write_module, method, message):
    write_module(f"class Broken(Length):\n {method}")
    answers = write_lines(Path("answers.jsonl"), [{"question_id": index, "text": "No"} for index in range(14)])
    with pytest.raises(InputError, match=message):
        cli("score", f"length={table}", "--predictions", answers, CLASS_KEY, "my_benchmark.Broken")


def test_a_subclass_does_not_replace_its_built_in_benchmark():
    type("MyPope", (Pope,), {})
    assert get_benchmark_class("pope") is Pope
