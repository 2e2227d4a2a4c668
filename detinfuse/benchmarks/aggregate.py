"""Scores over several benchmarks: a study's aggregate, a test's mean score, and the score on the paper's Table 4.

The aggregate is the mean of the min-max normalized scores, with the bounds of the methods that are compared. A single
test has no such bounds, and therefore no aggregate.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from detinfuse.benchmarks.published_scores import TABLE_4, TABLE_4_BENCHMARKS

# Maps a benchmark name to the minimum and maximum score that normalize it.
Bounds = dict[str, tuple[float, float]]

# The paper's Table 18 also reports the aggregate with a lower weight on these benchmarks.
DOWNWEIGHTED_BENCHMARKS = ("mmbench", "mmbench_cn", "seed")
# MME adds two percentages for each subtask. Every other benchmark's score is one percentage.
MAX_MME_SUBTASK_SCORE = 200


def compute_bounds(rows: Iterable[Mapping[str, float]]) -> Bounds:
    """Return each benchmark's minimum and maximum over `rows`, where a row is one model's scores by benchmark."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, score in row.items():
            columns.setdefault(name, []).append(score)
    return {name: (min(scores), max(scores)) for name, scores in columns.items()}


TABLE_4_BOUNDS = compute_bounds(TABLE_4.values())


def compute_normalized_mean(scores: Mapping[str, float], bounds: Bounds, reduced_weight: float = 1) -> float | None:
    """Return the weighted mean of the min-max normalized `scores`, or None if no benchmark has any weight.

    Args:
        bounds: A benchmark is skipped if it has no bounds, or if its minimum equals its maximum.
        reduced_weight: The weight of the `DOWNWEIGHTED_BENCHMARKS`. The others have weight 1.
    """
    normalized_scores = []
    weights = []
    for name, (low, high) in bounds.items():
        if name in scores and high > low:
            normalized_scores.append((scores[name] - low) / (high - low))
            weights.append(reduced_weight if name in DOWNWEIGHTED_BENCHMARKS else 1)
    return fmean(normalized_scores, weights) if any(weights) else None


def compute_table_4_score(scores: Mapping[str, float]) -> dict[str, Any] | None:
    """Return the `score` on Table 4's bounds, and the `weighted` scores of Table 18.

    Args:
        scores: The scores by benchmark name.

    Returns:
        None unless `scores` has all of `TABLE_4_BENCHMARKS`, since only then is it comparable with the paper's.
    """
    if not scores.keys() >= set(TABLE_4_BENCHMARKS):
        return None
    return {
        "score": compute_normalized_mean(scores, TABLE_4_BOUNDS),
        "weighted": {str(weight): compute_normalized_mean(scores, TABLE_4_BOUNDS, weight) for weight in (0.5, 0)},
    }


def summarize_results(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the `mean_score` and `table_4_score` of scores.json, from one test's `results` by label."""
    scored_results = [result for result in results.values() if result["score"] is not None]
    complete_scores = defaultdict(list)
    for result in scored_results:
        if not result.get("partial"):
            complete_scores[result["benchmark"]].append(result["score"])
    return {
        "mean_score": fmean(map(_to_percentage, scored_results)) if len(scored_results) > 1 else None,
        "table_4_score": compute_table_4_score({name: fmean(scores) for name, scores in complete_scores.items()}),
    }


def _to_percentage(result: Mapping[str, Any]) -> float:
    if result["benchmark"] == "mme":
        return 100 * result["score"] / (MAX_MME_SUBTASK_SCORE * len(result["subtasks"]))
    return result["score"]
