"""MM-Vet's grades: read from a file, or requested from a judge model at an endpoint and cached."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from detinfuse.backends.endpoint import Endpoint, RequestError
from detinfuse.config.benchmarks import JudgeConfig
from detinfuse.data.tables.json_files import detect_json_layout, iter_keyed_rows, read_json_object
from detinfuse.data.tables.reading import get_table_format
from detinfuse.utils import InputError, format_list, track_progress
from detinfuse.utils.cache import DiskCache, compute_fingerprint

MAX_GRADE_TOKENS = 3
# If a reply has no grade, the official scorer appends this suffix and retries at each of these temperatures.
RETRY_SUFFIX = "\nPredict the correctness of the answer (digit): "
RETRY_TEMPERATURES = (0.0, 0.5, 1.0, 1.5, 2.0)


class Grades(NamedTuple):
    """A judge's grades.

    Args:
        judge: The name of the judge model.
        scores: By question ID, one grade from 0 to 1 per grading run.
        unparsed_count: The number of replies without a grade. They count as 0, as in the official scorer.
    """

    judge: str
    scores: dict[str, list[float]]
    unparsed_count: int = 0


def _parse_grade(text: str) -> float | None:
    """Return the first word of `text` if it is a number from 0 to 1."""
    try:
        grade = float(text.split(" ")[0].strip())
    except ValueError:
        return None
    return grade if 0 <= grade <= 1 else None


def is_grade_file(path: Path) -> bool:
    """Return whether `path` is a grade file of the official scorer: a JSON object whose entries have a `score`."""
    if get_table_format(path) != ".json" or detect_json_layout(path) != "object":
        return False
    return any(isinstance(entry, dict) and "score" in entry for entry in read_json_object(path).values())


def read_grades(path: Path, question_ids: Sequence[str]) -> Grades:
    """Read a grade file of the official scorer. It must have equally many grades for each of `question_ids`."""
    rows = dict(iter_keyed_rows(path))
    missing_ids = [question_id for question_id in question_ids if question_id not in rows]
    if missing_ids:
        raise InputError(f"{path}: {len(missing_ids):,} questions have no grade:{format_list(missing_ids)}")
    run_count = len(rows[question_ids[0]].get_text_list("score"))
    scores = {}
    judges: set[str] = set()
    for question_id in question_ids:
        row = rows[question_id]
        texts = row.get_text_list("score")
        grades = [grade for grade in map(_parse_grade, texts) if grade is not None]
        if not run_count or len(texts) != run_count or len(grades) != run_count:
            raise row.make_error(f"'score' must list {run_count or 'one or more'} numbers from 0 to 1")
        scores[question_id] = grades
        judges.update(row.get_text_list("model"))
    return Grades(", ".join(sorted(judges)) or "unknown", scores)


def _request_grade(endpoint: Endpoint, message: str) -> float | None:
    """Request one grade with the official scorer's retries. Return None if no reply has a grade."""
    attempts = [(message, 0.0)] + [(message + RETRY_SUFFIX, temperature) for temperature in RETRY_TEMPERATURES]
    for text, temperature in attempts:
        grade = _parse_grade(endpoint.request_reply(text, MAX_GRADE_TOKENS, temperature))
        if grade is not None:
            return grade
    return None


def request_grades(config: JudgeConfig, messages: Mapping[str, str]) -> Grades:
    """Request `config.runs` grades per question from the judge. Grades are cached, so a repeated call resumes.

    Args:
        messages: The complete grading prompt, by question ID.

    Raises:
        InputError: If any request failed.
    """
    assert config.model
    endpoint = Endpoint(config, config.model)
    cache_key: list[object] = [config.url, config.model]
    if config.parameters:
        cache_key.append(config.parameters)
    cache = DiskCache("grades", cache_key)

    def get_grade(request: tuple[str, int]) -> float | None:
        question_id, run_index = request
        entry_key = compute_fingerprint([messages[question_id], run_index])
        grade = json.loads(cache.get(entry_key) or "null")
        # A cached null is requested again, so that a transient fault does not become a permanent 0.
        if grade is None:
            grade = _request_grade(endpoint, messages[question_id])
            cache.put(entry_key, json.dumps(grade).encode())
        return grade

    requests = [(question_id, run_index) for question_id in messages for run_index in range(config.runs)]
    results = list(track_progress(endpoint.map_requests(get_grade, requests), "Grading", len(requests)))
    failures = [result for result in results if isinstance(result, RequestError)]
    if failures:
        raise InputError(
            f"{len(failures):,} of {len(requests):,} grades are missing because their requests failed. "
            f"Rerun the command to request only those. First error: {failures[0]}"
        )
    scores: dict[str, list[float]] = {question_id: [] for question_id in messages}
    for (question_id, _), result in zip(requests, results, strict=True):
        scores[question_id].append(result if isinstance(result, float) else 0.0)
    return Grades(config.model, scores, results.count(None))
