"""The base class of open-set detectors, which search for a fixed class list or for a question's noun phrases."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT
from detinfuse.detection.hub_detector import HubDetector
from detinfuse.detection.noun_phrases import extract_noun_phrases
from detinfuse.utils import require_extra

ClassList = Annotated[list[Annotated[str, Field(pattern=r"\w", max_length=200)]], Field(min_length=1)]


@dataclass(config=STRICT)
class OpenSetDetector(HubDetector):
    """A detector that takes text queries. Every label that it returns equals one of the queries.

    Args:
        classes: The queries for every image. null means the noun phrases of each question.
    """

    classes: ClassList | None = None

    def phrases(self, question: str) -> tuple[str, ...]:
        if self.classes:
            return tuple(dict.fromkeys(self.classes))
        require_extra("textblob", "open-set")
        return extract_noun_phrases(question) if question else ()
