"""Statistics over many prompts: the length of the detection text, and how often it did not fit."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

logger = logging.getLogger(__name__)

DETECTION_KINDS = ("objects", "texts")
# These keys are stored in run files:
#   shortened: sentences that were shortened to fit.
#   over_limit: sentences that were dropped for exceeding `detection.max_tokens`.
#   gave_way: sentences or evidence that were dropped because the conversation exceeded `model.max_length`.
#   cut: conversations that were truncated at `model.max_length`.
TRUNCATION_KEYS = ("shortened", "over_limit", "gave_way", "cut")
# All keys of the result of `sum_token_counts`.
TOKEN_COUNT_KEYS = ("conversations", "objects", "with_objects", "texts", "with_texts", *TRUNCATION_KEYS)


def sum_token_counts(all_token_counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """Sum the prompts' `token_counts`, and count the prompts, both in all and with each kind of sentence."""
    totals = Counter[str]()
    for token_counts in all_token_counts:
        totals.update(token_counts)
        totals["conversations"] += 1
        totals.update(f"with_{kind}" for kind in DETECTION_KINDS if kind in token_counts)
    return totals


def compute_token_statistics(totals: Counter[str]) -> dict[str, Any]:
    """Return the mean sentence lengths of the paper's Table 6 and the truncation counts, from `sum_token_counts`."""
    mean_lengths = {
        kind: {
            "mean": totals[kind] / max(totals["conversations"], 1),
            "mean_when_present": totals[kind] / max(totals[f"with_{kind}"], 1),
        }
        for kind in DETECTION_KINDS
    }
    return mean_lengths | {key: totals[key] for key in ("conversations", *TRUNCATION_KEYS)}


def log_truncations(name: str, totals: Counter[str]) -> None:
    """Warn about each kind of truncation in `totals`. `name` is the benchmark or the training stage."""
    counts_by_description = {
        "detection sentences were too long and were dropped": totals["over_limit"] + totals["gave_way"],
        "detection sentences were shortened to fit": totals["shortened"],
        "were truncated at model.max_length": totals["cut"],
    }
    for description, count in counts_by_description.items():
        if count:
            logger.warning(f"{name}: in {totals['conversations']:,} prompts, {count:,} {description}.")
