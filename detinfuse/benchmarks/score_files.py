"""A run's `scores.json`, its per-question grade files, and the metrics that are logged from its results."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detinfuse.benchmarks.aggregate import summarize_results
from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction, group_predictions
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.files import write_json, write_text

# The fields in which a benchmark's result can break its score down by category.
BREAKDOWN_FIELDS = ("categories", "splits", "subtasks", "capabilities", "phenomena", "classes")


def save_scores(run: RunDirectory, results: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Add `results` to `scores.json` by label, recompute their summary, and return all results in the file.

    A validation result has a `step`. The next call removes it from `benchmarks`, but its score stays in `validation`.
    A study's `aggregate` is removed, since it depends on the results.
    """
    saved_scores = read_json_object(run.scores_path) if run.scores_path.exists() else {}
    saved_results = saved_scores.get("benchmarks", {})
    all_results = {label: result for label, result in saved_results.items() if "step" not in result}
    validation_history = saved_scores.get("validation", {})
    for label, result in results.items():
        if "step" in result:
            validation_history.setdefault(str(result["step"]), {})[label] = result["score"]
        # Rescoring without reference answers or a judge gives no score, and must not erase a saved one.
        if result["score"] is not None or label not in all_results:
            all_results[label] = result
    if results:
        content = {"benchmarks": all_results, **summarize_results(all_results)}
        if validation_history:
            content["validation"] = validation_history
        write_json(run.scores_path, content)
    return all_results


def save_aggregate(run: RunDirectory, aggregate: Mapping[str, Any] | None) -> None:
    """Record a study's aggregate of an arm in the `scores.json` of one of the arm's tests."""
    write_json(run.scores_path, read_json_object(run.scores_path) | {"aggregate": aggregate})


def get_grades_path(run: RunDirectory, label: str) -> Path:
    return run.path / "grades" / f"{label}.json"


def save_grades(run: RunDirectory, benchmark: Benchmark, predictions: Sequence[ScoredPrediction]) -> None:
    """Write each question's score to the benchmark's grades file, from which runs are compared."""
    write_text(get_grades_path(run, benchmark.label), json.dumps(build_grades(benchmark, predictions)))


def build_grades(benchmark: Benchmark, predictions: Sequence[ScoredPrediction]) -> dict[str, Any]:
    """Return the content of a grades file. Its lists are in the order of `predictions`."""
    predictions_by_category = group_predictions(predictions, lambda question: question.category)
    return {
        "credits": [prediction.score for prediction in predictions],
        "categories": [prediction.question.category for prediction in predictions],
        "expected": [prediction.question.reference for prediction in predictions],
        "fractions": benchmark.compute_fractions_by_image(predictions),
        "category_fractions": {
            category: benchmark.compute_fractions_by_image(group) for category, group in predictions_by_category.items()
        },
        "adds_parts": benchmark.sums_components,
    }


def build_score_metrics(prefix: str, results: Mapping[str, dict[str, Any]]) -> dict[str, float]:
    """Return the metrics to log: `PREFIX/LABEL`, `PREFIX/LABEL/CATEGORY` and the summary's. Null scores are omitted."""
    metrics = {label: result["score"] for label, result in results.items()}
    for label, result in results.items():
        for field in BREAKDOWN_FIELDS:
            for category, scores in result.get(field, {}).items():
                metrics[f"{label}/{category}"] = next(scores[key] for key in ("score", "f1", "acc") if key in scores)
    summary = summarize_results(results)
    metrics.setdefault("mean_score", summary["mean_score"])
    if table_4_score := summary["table_4_score"]:
        metrics["table_4_score"] = table_4_score["score"]
        for weight, score in table_4_score["weighted"].items():
            metrics[f"table_4_score/weight_{weight}"] = score
    return {f"{prefix}/{name}": value for name, value in metrics.items() if value is not None}
