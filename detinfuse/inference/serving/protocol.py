"""The request schema and the error format of OpenAI's chat completions API, with the server's size limits."""

import base64
import binascii
import itertools
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from detinfuse.data.examples import MAX_IMAGES, format_image_label, remove_redundant_labels
from detinfuse.data.instructions import CAPTION_QUESTION

MAX_BODY_BYTES = 32 << 20
MAX_TEXT_CHARACTERS = 200_000
MAX_NEW_TOKENS = 4096
MAX_PIXELS = 64_000_000


class ApiError(Exception):
    """An HTTP error response in OpenAI's format. `param` is the request field that caused it."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        if status == 429:
            error_type = "rate_limit_error"
        elif status >= 500:
            error_type = "server_error"
        else:
            error_type = "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}


class ExtensibleModel(BaseModel):
    """Keeps undeclared fields in `model_extra`, so that they are forwarded or rejected, and never dropped."""

    model_config = ConfigDict(extra="allow")


class ImageUrl(ExtensibleModel):
    url: str


class ContentPart(ExtensibleModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def check_type(self) -> Self:
        if self.image_url and self.type != "image_url":
            raise ValueError("a part that has `image_url` must have the type image_url")
        return self


class Message(ExtensibleModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]

    @model_validator(mode="after")
    def reject_images_field(self) -> Self:
        """Reject Ollama's `images` field: an endpoint might read it, but the detectors would not see the image."""
        if (self.model_extra or {}).get("images"):
            raise ValueError("`images` is not supported. Send the image in `content`, as a part of type image_url")
        return self

    @property
    def text(self) -> str:
        return self.format_text({})

    def format_text(self, labels_by_url: Mapping[str, str]) -> str:
        """Return the text parts on separate lines, with a line for each image that has a label."""
        if isinstance(self.content, str):
            return self.content
        lines = []
        for part in self.content:
            lines += [labels_by_url.get(part.image_url.url, "") if part.image_url else "", part.text]
        return "\n".join(filter(None, lines))

    @property
    def image_urls(self) -> list[str]:
        parts = [] if isinstance(self.content, str) else self.content
        return [part.image_url.url if part.image_url else "" for part in parts if part.type == "image_url"]


class StreamOptions(ExtensibleModel):
    include_usage: bool = False


TokenLimit = Annotated[int, Field(ge=1)] | None
StopString = Annotated[str, Field(min_length=1, max_length=200)]


class ChatRequest(ExtensibleModel):
    messages: Annotated[list[Message], Field(min_length=1, max_length=1000)]
    model: str = ""
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None

    def _get_system_messages(self) -> list[Message]:
        return list(itertools.takewhile(lambda message: message.role in ("system", "developer"), self.messages))

    def get_system_text(self) -> str:
        """Return the text of the leading system messages. A later one is merged into the adjacent question."""
        return "\n".join(message.text for message in self._get_system_messages()).strip()

    def get_turns(self) -> tuple[str, ...]:
        """Return the alternating questions and answers after the system text, merging consecutive messages.

        With several images, a question has each image's label where its message has that image.
        """
        turns = self._merge_messages({})
        # A system text can be the only instruction for an image.
        has_question = turns[-1] or (len(turns) == 1 and self.get_system_text())
        needs_caption = not has_question and self.messages[-1].role == "user" and self.messages[-1].image_urls
        if len(turns) % 2 == 0 or not (has_question or needs_caption):
            raise ApiError(400, "The messages must end on a question from the user", param="messages")
        urls = self.get_image_urls()
        if len(urls) > 1:
            turns = self._merge_messages({url: format_image_label(index) for index, url in enumerate(urls)})
            turns[0] = remove_redundant_labels(turns[0], len(urls))
        if needs_caption:
            turns[-1] = f"{turns[-1]}\n{CAPTION_QUESTION}".lstrip()
        return tuple(turns)

    def _merge_messages(self, labels_by_url: Mapping[str, str]) -> list[str]:
        turns = [""]
        for message in self.messages[len(self._get_system_messages()) :]:
            is_in_assistant_turn = len(turns) % 2 == 0
            if (message.role == "assistant") != is_in_assistant_turn:
                turns.append("")
            turns[-1] = f"{turns[-1]}\n{message.format_text(labels_by_url)}".strip()
        return turns

    def get_image_urls(self) -> list[str]:
        """Return the distinct image URLs, in the order in which the messages have them."""
        urls = list(dict.fromkeys(url for message in self.messages for url in message.image_urls))
        if len(urls) > MAX_IMAGES:
            message = f"A conversation can have at most {MAX_IMAGES} images, but it has {len(urls)}"
            raise ApiError(400, message, "too_many_images", "messages")
        return urls

    def decode_images(self) -> list[bytes]:
        """Return the bytes of each of `get_image_urls`. Only a data URL is accepted."""
        return list(map(_decode_data_url, self.get_image_urls()))


def _decode_data_url(url: str) -> bytes:
    prefix_match = re.match(r"data:[^,]{0,200};base64,", url)
    if not prefix_match:
        raise ApiError(
            400,
            "image_url.url must be a data URL, such as data:image/jpeg;base64,... No URL or path is read",
            "invalid_image_url",
        )
    try:
        return base64.b64decode(url[prefix_match.end() :])
    except (binascii.Error, ValueError):
        raise ApiError(400, "The image is not valid base64", "invalid_image") from None


def convert_validation_error(error: ValidationError) -> ApiError:
    """Return a 400 error that names the invalid field."""
    # A union type reports one error per member, of which the deepest is the most specific.
    deepest_error = max(error.errors(include_input=False), key=lambda detail: len(detail["loc"]))
    field_path = ".".join(str(part) for part in deepest_error["loc"] if "[" not in str(part))
    return ApiError(400, f"{field_path or 'The body'}: {deepest_error['msg']}", param=field_path or None)


def parse_chat_request(body: bytes) -> ChatRequest:
    """Parse and validate a JSON request body. Raise `ApiError` if it is invalid or its text is too long."""
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise convert_validation_error(error) from None
    if sum(len(message.text) for message in request.messages) > MAX_TEXT_CHARACTERS:
        raise ApiError(
            413, f"The messages' text is over the limit of {MAX_TEXT_CHARACTERS:,} characters", "request_too_large"
        )
    return request
