"""The scoring steps that all benchmarks share: read an answer file, join it to the questions, build the result."""

import math
import numbers
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detinfuse.backends.endpoint import strip_reasoning
from detinfuse.benchmarks.benchmark import Benchmark, ScoredPrediction
from detinfuse.benchmarks.question import Question
from detinfuse.data.instructions import restore_short_instruction
from detinfuse.data.markup import restore_think_tag
from detinfuse.data.tables import Row, read_rows
from detinfuse.data.tables.json_files import detect_json_layout, read_json_object
from detinfuse.data.tables.reading import get_table_format
from detinfuse.utils import InputError, format_list
from detinfuse.utils.cache import compute_fingerprint

# In order of precedence: the column of detinfuse's and LLaVA's answer files, then those of the submission files.
ID_COLUMNS = ("question_id", "questionid", "index")
ANSWER_COLUMNS = ("text", "prediction", "answer")

_MISMATCH_HEADINGS = {
    "missing": "questions have no answer",
    "conflicting": "answers conflict with an earlier one",
    "unknown": "answers are to unknown questions",
    "different_question": "answers have a known id but a different question, as if from another release",
}


class AnswerRecord(NamedTuple):
    """One row of an answer file. `prompt` is "" if the file has no prompts, and `location` is the row's position."""

    id: str
    prompt: str
    text: str
    location: str


def _parse_answer_row(row: Row) -> AnswerRecord:
    id_column = next((name for name in ID_COLUMNS if name in row.cells), ID_COLUMNS[0])
    answer_column = next((name for name in ANSWER_COLUMNS if name in row.cells), None)
    # A null in a JSON record is an error, while an empty cell of a spreadsheet is an empty answer.
    if answer_column is None or (row.cells[answer_column] is None and row.position.startswith(("line", "record"))):
        raise row.make_error(f"there is no answer in any of the columns {', '.join(ANSWER_COLUMNS)}")
    # A string is not stripped, since surrounding whitespace can change the official scorers' result.
    cell = row.cells[answer_column]
    text = cell if isinstance(cell, str) else row.get_text(answer_column, "")
    prompt = restore_short_instruction(row.get_text("prompt", ""), row.get_text("short_instruction", ""))
    return AnswerRecord(row.get_text(id_column), prompt, restore_think_tag(text, prompt), row.position)


def read_answers(path: Path, benchmark: Benchmark | None = None) -> Iterator[AnswerRecord]:
    """Read detinfuse's predictions, LLaVA's answers, a submission file, or a format specific to `benchmark`."""
    rows = benchmark.read_answer_rows(path) if benchmark else None
    if rows is not None:
        return map(_parse_answer_row, rows)
    if get_table_format(path) == ".json" and path.is_file() and detect_json_layout(path) == "object":
        document = read_json_object(path)
        if all(isinstance(text, str) for text in document.values()) and set(ID_COLUMNS).isdisjoint(document):
            return (AnswerRecord(key, "", text, f"record {key}") for key, text in document.items())
    try:
        return map(_parse_answer_row, read_rows(path, ["prediction"]))
    except InputError:
        return map(_parse_answer_row, read_rows(path, ["question_id"]))


def _normalize_for_search(text: str) -> str:
    return "".join(text.casefold().split())


def _filter_by_prompt(candidates: list[Question], prompt: str) -> list[Question]:
    """Return the candidates with exactly this `prompt`, or else those whose text it contains. "" matches all."""
    exact_matches = [question for question in candidates if question.prompt == prompt]
    if exact_matches:
        return exact_matches
    if not prompt:
        return candidates
    normalized_prompt = _normalize_for_search(prompt)
    return [question for question in candidates if _normalize_for_search(question.text) in normalized_prompt]


def _copy_answers_to_duplicates(questions: Sequence[Question], texts: dict[int, str]) -> None:
    """Give each unanswered question the answer of another with the same prompt. `texts` is keyed by `id(question)`."""
    texts_by_prompt = {question.prompt: texts[id(question)] for question in questions if id(question) in texts}
    for question in questions:
        if question.prompt in texts_by_prompt:
            texts.setdefault(id(question), texts_by_prompt[question.prompt])


def match_answers(benchmark: Benchmark, answers: Iterable[AnswerRecord], source: object) -> tuple[list[str], int]:
    """Join `answers`, in any order, to the benchmark's questions.

    Args:
        source: The name of the answer file, for the error message.

    Returns:
        One answer text per question of `benchmark.questions`, and the number of answers to withdrawn questions.

    Raises:
        InputError: If any answers are missing, conflicting, or to unknown questions.
    """
    questions_by_key: dict[Hashable, list[Question]] = defaultdict(list)
    for question in benchmark.all_questions:
        questions_by_key[benchmark.get_join_key(str(question.id), question.prompt)].append(question)

    # Keyed by object identity, since `Question.id` is not unique in every benchmark.
    texts: dict[int, str] = {}
    mismatches: dict[str, list[str]] = defaultdict(list)
    withdrawn_count = 0
    for answer in answers:
        candidates = questions_by_key.get(benchmark.get_join_key(answer.id, answer.prompt), [])
        matches = _filter_by_prompt(candidates, answer.prompt)
        unanswered_matches = [question for question in matches if id(question) not in texts]
        prefix = f"{answer.location}: id {answer.id}"
        if unanswered_matches:
            # A question that the benchmark repeats consumes one answer per occurrence.
            texts[id(unanswered_matches[0])] = answer.text
        elif matches:
            if all(texts[id(question)] != answer.text for question in matches):
                earlier_text = texts[id(matches[0])]
                mismatches["conflicting"].append(f"{prefix}: {answer.text[:40]!r} after {earlier_text[:40]!r}")
        elif candidates:
            expected_text = candidates[0].text
            mismatches["different_question"].append(f"{prefix} asks {answer.prompt[:60]!r}, not {expected_text[:60]!r}")
        elif benchmark.is_withdrawn(answer.id):
            withdrawn_count += 1
        else:
            mismatches["unknown"].append(f"{prefix} {answer.prompt[:60]!r}" if answer.prompt else prefix)

    for questions in questions_by_key.values():
        if len(questions) > 1:
            _copy_answers_to_duplicates(questions, texts)
    for question in benchmark.questions:
        if id(question) not in texts:
            mismatches["missing"].append(f"id {question.id} {question.text[:60]!r}")
    if mismatches:
        report = "".join(
            f"\n{len(descriptions):,} {_MISMATCH_HEADINGS[kind]}:{format_list(descriptions)}"
            for kind, descriptions in mismatches.items()
        )
        raise InputError(f"{source} does not match {benchmark.name} at {benchmark.path or 'the hub'}:{report}")
    return [texts[id(question)] for question in benchmark.questions], withdrawn_count


def _is_only_reasoning(reply: str) -> bool:
    """Return whether `reply` ends before its answer begins. POPE's scorer would count that as yes."""
    return bool(reply) and not strip_reasoning(reply)


def score_predictions(benchmark: Benchmark, texts: Sequence[str]) -> list[ScoredPrediction] | None:
    """Score one reply per question of `benchmark.questions`, without its reasoning.

    Returns:
        None if the split has no public reference answers, or if the benchmark needs a judge and has none.
    """
    answers = list(map(strip_reasoning, texts))
    if any(question.reference is None for question in benchmark.questions) or not benchmark.prepare_scoring(answers):
        return None
    predictions: list[ScoredPrediction] = []
    for question, text, answer in zip(benchmark.questions, texts, answers, strict=True):
        score = 0.0 if _is_only_reasoning(text) else benchmark.score_answer(question, answer)
        if not (isinstance(score, numbers.Real | np.bool_) and 0 <= float(score) <= 1):
            raise InputError(
                f"{question.location}: {type(benchmark).__name__}.score_answer returned {score!r:.80} for the answer "
                f"{answer!r:.80}, but must return a number from 0 to 1"
            )
        predictions.append(ScoredPrediction(question, answer, float(score)))
    return predictions


def build_benchmark_result(
    benchmark: Benchmark, texts: Sequence[str], predictions: Sequence[ScoredPrediction] | None
) -> dict[str, Any]:
    """Build the benchmark's entry of scores.json: its metrics, its release, and its departures from the paper.

    Args:
        texts: One reply per question of `benchmark.questions`.
        predictions: The output of `score_predictions` for `texts`. With None, the `score` is None.
    """
    question_count = len(benchmark.questions)
    result: dict[str, Any] = {"score": None, "n": question_count, "benchmark": benchmark.name}
    if predictions:
        result |= benchmark.compute_metrics(predictions)
        if benchmark.class_identity:
            _check_score_matches_fractions(benchmark, predictions, result["score"])
    result["unparsed"] = sum(
        not benchmark.is_parsable(question, strip_reasoning(text))
        for question, text in zip(benchmark.questions, texts, strict=True)
    )
    settings, departures = benchmark.describe_protocol()
    if benchmark.releases:
        is_partial = question_count not in benchmark.releases
        result["release"] = benchmark.releases.get(question_count, "a cut, or an unknown release")
        paper_count, paper_release = next(iter(benchmark.releases.items()))
        if question_count != paper_count:
            departures.insert(0, f"{question_count:,} questions; the paper has {paper_count:,} ({paper_release})")
    else:
        is_partial = question_count < len(benchmark.all_questions)
    # A user's class has no version that is known to change with its code and arguments.
    scorer = compute_fingerprint(benchmark.class_identity) if benchmark.class_identity else benchmark.scorer_version
    return result | settings | {"scorer": scorer, "partial": is_partial, "departures": departures}


def _check_score_matches_fractions(benchmark: Benchmark, predictions: Sequence[ScoredPrediction], score: Any) -> None:
    pooled_score = benchmark.compute_pooled_score(predictions)
    if not (isinstance(score, numbers.Real) and math.isclose(score, pooled_score, abs_tol=1e-6)):
        raise InputError(
            f"{type(benchmark).__name__}.compute_metrics returned the score {score}, but the intervals would use "
            f"{pooled_score}, from compute_fractions. Define the metric in compute_fractions"
        )
