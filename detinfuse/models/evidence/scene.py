"""One image's detections at a threshold, selected by mention."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from detinfuse.data.detections import Detections
from detinfuse.data.inflection import pluralize_name, to_countable_name, to_readable_name
from detinfuse.models.evidence.geometry import find_nearest
from detinfuse.models.evidence.vocabulary import Mention

# A box below the threshold, but above this fraction of it, is doubtful: it is reported and not counted.
DOUBTFUL_FRACTION = 0.5
# The number of thresholds at which an answer is repeated to estimate its probability.
THRESHOLD_COUNT = 40


def format_count(name: str, count: int) -> str:
    """Return a phrase such as "no dogs", "1 dog" or "3 dogs"."""
    return f"{count or 'no'} {name if count == 1 else pluralize_name(name)}"


class Scene:
    """A detector's output for one image, of which the boxes that score above `threshold` count as detected."""

    def __init__(self, detections: Detections, threshold: float) -> None:
        self.detections = detections
        self.threshold = threshold
        self._order = np.argsort(-detections.scores, kind="stable")

    def _get_indices(self, labels: frozenset[str], min_score: float) -> list[int]:
        indices = self._order[self.detections.scores[self._order] > np.float32(min_score)]
        return [index for index in indices.tolist() if self.detections.labels[index] in labels]

    def get_boxes(self, mention: Mention) -> np.ndarray:
        """Return the detected boxes of `mention`, the most confident first, with shape (n, 4)."""
        return self.detections.boxes[self._get_indices(mention.labels, self.threshold)]

    def get_doubtful_boxes(self, mention: Mention) -> np.ndarray:
        """Return the boxes of `mention` that score between `DOUBTFUL_FRACTION * threshold` and `threshold`."""
        indices = self._get_indices(mention.labels, DOUBTFUL_FRACTION * self.threshold)
        return self.detections.boxes[indices[len(self.get_boxes(mention)) :]]

    def count_union(self, mentions: Iterable[Mention]) -> int:
        """Count the detected boxes of any of `mentions`, each box once."""
        labels = frozenset(label for mention in mentions for label in mention.labels)
        return len(self._get_indices(labels, self.threshold))

    def count_by_class(self, mention: Mention) -> Counter[str]:
        """Return the number of detected boxes of each class in `mention`, by singular class name."""
        indices = self._get_indices(mention.labels, self.threshold)
        return Counter(to_countable_name(to_readable_name(self.detections.labels[index])) for index in indices)

    def find_nearest_class(self, mention: Mention) -> str | None:
        """Return the class of the object nearest to `mention`, if `mention` has exactly one box and is not alone."""
        indices = self._get_indices(mention.labels, self.threshold)
        others = self._get_indices(frozenset(self.detections.labels) - mention.labels, self.threshold)
        if len(indices) != 1 or not others:
            return None
        nearest = others[find_nearest(self.detections.boxes[indices[0]], self.detections.boxes[others])]
        return to_countable_name(to_readable_name(self.detections.labels[nearest]))

    def sweep_threshold(self, mentions: Iterable[Mention]) -> list[tuple["Scene", float]]:
        """Return the scenes in which other thresholds select different boxes of `mentions`, with their probabilities.

        The threshold's logit is shifted by a standard logistic variable.
        """
        labels = frozenset(label for mention in mentions for label in mention.labels)
        scores = self.detections.scores[self._get_indices(labels, -np.inf)]
        quantiles = (np.arange(THRESHOLD_COUNT) + 0.5) / THRESHOLD_COUNT
        threshold = np.clip(self.threshold, 1e-6, 1 - 1e-6)
        exp_logits = threshold / (1 - threshold) * quantiles / (1 - quantiles)
        thresholds = (exp_logits / (1 + exp_logits)).astype(np.float32)
        box_counts = (scores[None] > thresholds[:, None]).sum(1)
        _, first_indices, frequencies = np.unique(box_counts, return_index=True, return_counts=True)
        return [
            (Scene(self.detections, float(thresholds[index])), frequency / THRESHOLD_COUNT)
            for index, frequency in zip(first_indices, frequencies.tolist(), strict=True)
        ]

    def estimate_stability(self, mentions: Iterable[Mention]) -> float:
        """Return the probability that the number of boxes of `mentions` is unchanged under `sweep_threshold`."""
        mentions = list(mentions)
        count = self.count_union(mentions)
        return sum(weight for scene, weight in self.sweep_threshold(mentions) if scene.count_union(mentions) == count)
