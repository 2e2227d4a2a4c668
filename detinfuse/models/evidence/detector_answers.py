"""The detector's answer alone, with no language model."""

from collections.abc import Mapping, Sequence

from detinfuse.data.detections import Detections
from detinfuse.models.evidence.question_parser import parse_question
from detinfuse.models.evidence.scene import Scene
from detinfuse.models.evidence.vocabulary import get_vocabulary


def answer_from_detections(
    question: str, raw: Mapping[str, tuple[Detections, float]], class_groups: Mapping[str, Sequence[str]] | None = None
) -> str | None:
    """Answer from each detector's boxes and threshold. A class that the detector never names counts as absent.

    Returns:
        None if `question` is in no known template, or if the detector that it needs is not in `raw`.
    """
    vocabulary = get_vocabulary(raw["objects"][0].labels if "objects" in raw else (), class_groups)
    query = parse_question(question, vocabulary, is_lenient=True)
    if not query or query.detector not in raw:
        return None
    return query.compute_result(Scene(*raw[query.detector])).text
