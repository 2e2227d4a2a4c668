"""Tables of benchmark results for the terminal and the report. A result is a benchmark's entry in `scores.json`."""

from collections.abc import Mapping
from typing import Any

from detinfuse.benchmarks import BOX_BENCHMARKS, NAMES
from detinfuse.inference.prediction import BASE_MODEL, BOXES, TUNED
from detinfuse.runs.training_images import format_overlap_notes
from detinfuse.utils.table import Table, format_number


def build_score_table(results: Mapping[str, Mapping[str, Any]], summary: Mapping[str, Any] | None = None) -> Table:
    """Build a table with the score, size and notes of each benchmark.

    Args:
        results: The results by benchmark label.
        summary: The output of `summarize_results`. Each of its scores gets a last row.
    """
    rows = [
        [label, format_number(result["score"]) or "no score", f"{result['n']:,}", "; ".join(_list_notes(result))]
        for label, result in results.items()
    ]
    if summary:
        rows += _list_summary_rows(summary)
    has_only_box_results = all("classes" in result for result in results.values())
    return Table(["Benchmark", "Score", "Images" if has_only_box_results else "Questions", "Notes"], rows)


def _list_notes(result: Mapping[str, Any]) -> list[str]:
    notes = ["partial"] if result["partial"] else []
    notes += format_overlap_notes(result)
    if result["unparsed"]:
        notes.append(f"{result['unparsed']:,} answers not in the requested format")
    if result.get("left_out"):
        notes.append(f"{result['left_out']:,} answers to other questions ignored")
    if "count_error" in result:
        coverage = f"{result['counts_with_a_number']:,} of {result['counts']:,} counts"
        notes.append(f"count error {result['count_error']:.2f} on {coverage}")
    notes += [f"{count:,} by the {source}" for source, count in result.get("answered_by", {}).items()]
    if result["score"] is None and "submission" in result:
        notes.append(f"submit {result['submission']}")
    return notes + result["departures"]


def _list_summary_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    rows = []
    if summary["mean_score"] is not None:
        rows.append(["mean score", format_number(summary["mean_score"]), "", "percent of each benchmark's maximum"])
    if table_4_score := summary["table_4_score"]:
        weighted_scores = ", ".join(
            f"{format_number(score, 3)} at {weight}" for weight, score in table_4_score["weighted"].items()
        )
        rows.append(["Table 4 score", format_number(table_4_score["score"], 3), "", f"weighted {weighted_scores}"])
    return rows


def build_category_table(results: Mapping[str, Mapping[str, Any]]) -> Table:
    """Build a table of the per-category scores of each `custom` table or user's class with several categories."""
    rows = []
    for label, result in results.items():
        categories = result.get("categories", {})
        is_user_benchmark = result["benchmark"] == "custom" or result["benchmark"] not in NAMES + BOX_BENCHMARKS
        if is_user_benchmark and len(categories) > 1:
            for category, metrics in categories.items():
                rows.append([label, category, format_number(metrics["score"]), f"{metrics['n']:,}"])
    return Table(["Table", "Category", "Score", "Questions"], rows)


def build_arbiter_table(scores: Mapping[str, Mapping[str, float]]) -> Table:
    """Build a table of each answer source's validation accuracy, by question group.

    The arbiter was fitted on the same questions, so the column "Selected" is slightly optimistic.
    """
    columns = (BOXES, TUNED, BASE_MODEL, "selected")
    rows = [
        [group, f"{metrics['n']:,}", *(format_number(metrics.get(column), 1) for column in columns)]
        for group, metrics in scores.items()
    ]
    return Table(["Validation", "Questions", *map(str.capitalize, columns)], rows)


def build_box_tables(label: str, result: Mapping[str, Any]) -> list[Table]:
    """Build the tables of a detection result: per-class metrics if it has a `threshold`, then AP50 by class group."""
    group_rows = [
        [group, str(metrics["n"]), format_number(metrics["score"])] for group, metrics in result["categories"].items()
    ]
    group_table = Table([label, "Classes", "AP50"], group_rows)
    if result.get("threshold") is None:
        return [group_table]
    metric_names = ("score", "precision", "recall", "count_error")
    class_rows = [
        [class_name, f"{metrics['n']:,}", *(format_number(metrics[name]) for name in metric_names)]
        for class_name, metrics in result["classes"].items()
    ]
    header = [label, "Boxes", "AP50", f"Precision at {result['threshold']}", "Recall", "Count error"]
    return [Table(header, class_rows), group_table]


def build_details_table(result: Mapping[str, Any]) -> Table:
    """Build a table of every nested breakdown in a result, such as POPE's splits or MME's subtasks."""
    rows = []
    for breakdown, subsets in result.items():
        if not isinstance(subsets, dict):
            continue
        for subset, metrics in subsets.items():
            if isinstance(metrics, dict):
                cells = [
                    f"{name} {format_number(value) if type(value) is float else value}"
                    for name, value in metrics.items()
                ]
                rows.append([breakdown, subset, ", ".join(cells)])
    return Table(["Breakdown", "Subset", "Metrics"], rows)
