"""The paper's GQA*: the GQA questions whose answer is yes or no, or that list alternatives with "or"."""

from detinfuse.benchmarks.gqa import Gqa
from detinfuse.benchmarks.question import Question


class GqaStar(Gqa):
    name = "gqa_star"
    releases = {5677: "testdev_balanced"}

    def should_include(self, question: Question) -> bool:
        return question.reference in ("yes", "no") or " or " in question.text
