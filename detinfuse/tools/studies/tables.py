"""The two tables of a comparison: one row per arm, and one row per arm, benchmark and category."""

from detinfuse.benchmarks.aggregate import compute_table_4_score
from detinfuse.benchmarks.published_scores import PUBLISHED_SCORES
from detinfuse.tools.studies.comparison import Aggregate, ArmScore, Comparison
from detinfuse.tools.studies.results import OVERALL
from detinfuse.utils.table import Table, format_number


def build_arms_table(comparison: Comparison, for_display: bool = False) -> Table:
    """Build the table of each arm's overall scores, aggregate and detection tokens, followed by the published rows.

    Args:
        for_display: Omit the aggregate column if there is only one benchmark. Saved tables always have that column.
    """
    labels = comparison.labels
    score_cells = {
        (arm_score.arm, arm_score.label): _format_score(arm_score)
        for arm_score in comparison.arm_scores
        if arm_score.category == OVERALL
    }
    header = ["Arm", *labels, "Aggregate", "Detection tokens"]
    rows = []
    for arm in comparison.arms:
        scores = [score_cells.get((arm, label), "") for label in labels]
        aggregate = _format_aggregate(comparison.compute_aggregate(arm))
        rows.append([arm, *scores, aggregate, format_number(comparison.compute_mean_detection_tokens(arm), 0)])
    for name in comparison.published_rows:
        published_scores = PUBLISHED_SCORES[name]
        scores = [format_number(published_scores.get(label), 1) for label in labels]
        rows.append([f"{name} (the paper's)", *scores, "", ""])

    table_4_scores = list(map(comparison.compute_table_4_score, comparison.arms))
    if any(score is not None for score in table_4_scores):
        for name in comparison.published_rows:
            published_score = compute_table_4_score(PUBLISHED_SCORES[name])
            table_4_scores.append(published_score["score"] if published_score else None)
        header.append("Table 4 score")
        for row, score in zip(rows, table_4_scores, strict=True):
            row.append(format_number(score, 3))
    if for_display and len(labels) <= 1:
        aggregate_index = 1 + len(labels)
        for row in (header, *rows):
            del row[aggregate_index]
    overlap_notes = {label: overlap.format_note() for label, overlap in comparison.overlaps.items()}
    if any(overlap_notes.values()):
        header.append("Overlap")
        for row in rows:
            # A published row is not an arm, and gets no note.
            arm_labels = comparison.arms.get(row[0], ())
            row.append("; ".join(f"{label}: {overlap_notes[label]}" for label in arm_labels if overlap_notes[label]))
    return Table(header, rows)


def build_intervals_table(comparison: Comparison) -> Table:
    """Build the table of each arm's scores by category, with their differences from the baseline and 95% intervals."""
    header = ["Benchmark", "Category", "Arm", "Score", "Seeds", "SD", "Less the baseline", "95% low", "95% high"]
    arm_scores = sorted(comparison.arm_scores, key=lambda score: (comparison.labels.index(score.label), score.category))
    rows = [
        [
            arm_score.label,
            arm_score.category or "all",
            arm_score.arm,
            format_number(arm_score.score),
            str(len(arm_score.seed_scores)),
            format_number(arm_score.standard_deviation),
            *map(format_number, arm_score.interval or (None, None, None)),
        ]
        for arm_score in arm_scores
    ]
    return Table(header, rows)


def _format_score(arm_score: ArmScore) -> str:
    if arm_score.standard_deviation is None:
        return format_number(arm_score.score)
    return f"{format_number(arm_score.score)} ± {format_number(arm_score.standard_deviation)}"


def _format_aggregate(aggregate: Aggregate | None) -> str:
    if not aggregate:
        return ""
    return format_number(aggregate.score, 3) + (" (partial)" if aggregate.partial else "")
