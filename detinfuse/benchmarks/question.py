"""One question of a benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(slots=True)
class Question:
    """One question.

    Args:
        text: The question without options or instructions.
        prompt: The benchmark's complete text for the question, with options and instructions.
        image: The image's name in the benchmark's files. With several images, it is the first.
        reference: The ground truth in the form that the scorer needs, or None if the split has no public answers.
        location: The file and row, for error messages.
        category: The group in which the result's breakdown reports the question.
        image_loader: Returns the image's bytes, if the image is embedded in the benchmark's file.
        metadata: Other data that the scorer needs. Each `Benchmark` subclass documents its content.
        system: The system text, with which `prompt` starts.
        history: The earlier questions and their reference answers, alternating.
        extra_images: The `image` and the `image_loader` of each image after the first.
    """

    id: str | int
    text: str
    prompt: str
    image: str
    reference: Any
    location: str
    category: str = ""
    image_loader: Callable[[], bytes] | None = None
    metadata: Any = None
    system: str = ""
    history: tuple[str, ...] = ()
    extra_images: tuple[tuple[str, Callable[[], bytes] | None], ...] = ()

    @property
    def image_names(self) -> list[str]:
        return [self.image, *(name for name, _ in self.extra_images)]

    def split_by_image(self) -> list[Self]:
        """Return a question for each image, in which `image` and `image_loader` are that image's."""
        return [self, *(replace(self, image=name, image_loader=loader) for name, loader in self.extra_images)]

    def get_turns(self) -> tuple[str, ...]:
        """Return the earlier turns and the prompt, without the system text."""
        last_turn = self.prompt
        if self.system:
            last_turn = last_turn.removeprefix(self.system).removeprefix("\n")
        return *self.history, last_turn
