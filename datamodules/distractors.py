"""Model-written remarks that put an irrelevant class or number into a question without changing its answer.

Users write "Item 4: ..." or "on my phone", and the evidence then has facts that the model must learn to ignore.
"""

import random
from typing import NamedTuple

from detinfuse.datamodules.question_variants import split_phrases
from detinfuse.models.evidence.templates import fill_template
from detinfuse.models.evidence.vocabulary import Mention

# Q is the question, X a class other than its subject, and N a number.
_CLASS_FRAMES = split_phrases("""
    My X is in the way so I can't look. Q | Never mind the X. Q | I took this next to my X. Q | Forget about the Xs. Q
    We did the Xs yesterday. Q | I'm on my X right now, Q | My X brought this up: Q | Ignoring any Xs, Q
    This is for someone who sells Xs. Q | I'm not asking about Xs. Q | I was busy with the X, sorry. Q
    Hard to see from my X, Q | I already know about the X, so Q | A friend with a X wants to know: Q
    Q I can't tell from my X. | Q The Xs don't matter. | Q I'll ask about Xs later. | Q My X is no help.
    Q I'm asking for my X. | Q Not the Xs.
""")
_NUMBER_FRAMES = split_phrases("""
    Question N: Q | Step N. Q | Checklist line N - Q | This is photo N of the set. Q | Ticket N, Q | Camera N: Q
    I have N minutes. Q | N) Q | Day N of the survey. Q | Aisle N. Q | Q This is upload N. | Q It's for form N.
    Q I've asked N times. | Task N: Q
""")
LOCATION_PREPOSITIONS = ("on", "on", "in", "at", "by", "around")
MAX_NUMBER = 12


class Distractor(NamedTuple):
    """The text before and after a question, or a class that is its location ("on the table"). All are optional."""

    prefix: str = ""
    suffix: str = ""
    location: Mention | None = None

    def apply_to(self, question: str) -> str:
        separator = "." if self.suffix and question[-1:].isalnum() else ""
        return f"{self.prefix}{question}{separator}{self.suffix}"


def sample_class_distractor(class_name: str, rng: random.Random) -> Distractor:
    """Return a remark that mentions `class_name`."""
    return _build_distractor(rng.choice(_CLASS_FRAMES), class_name, 0)


def sample_number_distractor(rng: random.Random) -> Distractor:
    """Return a remark that contains a number."""
    return _build_distractor(rng.choice(_NUMBER_FRAMES), "", rng.randint(2, MAX_NUMBER))


def _build_distractor(frame: str, class_name: str, number: int) -> Distractor:
    prefix, _, suffix = frame.rpartition("Q")
    return Distractor(fill_template(prefix, class_name, n=number), fill_template(suffix, class_name, n=number))
