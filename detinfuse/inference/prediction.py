"""`Prediction`: an answer with its source and confidence, and the names of the sources."""

from typing import Any, NamedTuple

# These values are the output field `answered_by`.
BOXES = "boxes"
TUNED = "tuned model"
BASE_MODEL = "untouched model"
# An answer that the boxes would give at another threshold, and that won their vote with the tuned model.
VOTE = "vote"
# The only source where there is no arbiter.
MODEL = "model"


class Prediction(NamedTuple):
    """An answer.

    Args:
        disagreement: If the boxes and a model disagree, the source that did not answer and its text.
        confidence: The estimated probability that `text` is correct. None if the source gives no probabilities.
        evidence: The evidence line that `source` received.
        has_detections: Whether `source` received the detections.
        is_truncated: Whether a local model's answer ended at the token limit.
    """

    text: str
    source: str
    disagreement: str = ""
    confidence: float | None = None
    evidence: str = ""
    has_detections: bool = True
    is_truncated: bool = False

    def as_record(self) -> dict[str, Any]:
        """Return the fields that replies and predictions have beside the text."""
        return {
            "answered_by": self.source,
            "disagreement": self.disagreement,
            "confidence": self.confidence,
            "evidence": self.evidence,
        }
