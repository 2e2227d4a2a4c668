"""The unit of data for both training and testing."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from detinfuse.data.images import ImageInfo
from detinfuse.utils import InputError

MAX_IMAGES = 8


class Example(NamedTuple):
    """A conversation about up to `MAX_IMAGES` images, which all precede its first question.

    Attributes:
        image: The first image, or None for a text-only conversation.
        turns: Alternating questions and answers. If the last turn is a question, the model generates its answer.
        question_text: The questions without options or instructions. Open-set detectors take their phrases from it.
        location: The source file and row, for error messages.
        system: The system text, which precedes the first question in the prompt.
        extra_images: The images after the first.
    """

    image: ImageInfo | None
    turns: tuple[str, ...]
    question_text: str = ""
    location: str = ""
    system: str = ""
    extra_images: tuple[ImageInfo, ...] = ()

    @property
    def images(self) -> tuple[ImageInfo, ...]:
        return (self.image, *self.extra_images) if self.image else ()

    @property
    def images_key(self) -> str:
        """The images' digests in order, or "" for a text-only conversation."""
        return " ".join(image.digest for image in self.images)

    def replace_images(self, images: Sequence[ImageInfo]) -> Self:
        return self._replace(image=images[0] if images else None, extra_images=tuple(images[1:]))

    def split_by_image(self) -> list[Self]:
        """Return a copy for each image, with only that image."""
        return [self.replace_images([image]) for image in self.images]


def check_image_count(image_count: int) -> None:
    """Raise `InputError` unless one conversation can have `image_count` images, and at least one."""
    if not 1 <= image_count <= MAX_IMAGES:
        raise InputError(f"A question can be about 1 to {MAX_IMAGES} images together, but there are {image_count:,}")


def format_image_label(index: int) -> str:
    """Return the text that stands where a message had the image at the zero-based `index`, if there are several."""
    return f"[Image {index + 1}]"


def remove_redundant_labels(first_question: str, image_count: int) -> str:
    """Remove the labels of all images if they stand in order at the start or the end of `first_question`."""
    labels = r"\s*".join(re.escape(format_image_label(index)) for index in range(image_count))
    return re.sub(rf"\A{labels}|{labels}\Z", "", first_question, count=1).strip()
