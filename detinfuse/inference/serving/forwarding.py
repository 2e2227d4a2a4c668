"""Forwarding a request to an upstream endpoint: the client's messages, plus the detection text."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import openai

from detinfuse.backends.chat_content import encode_image_url, prepend_detection_text
from detinfuse.backends.endpoint import TOKEN_LIMIT_FIELDS, find_unsupported_fields, format_api_error, get_api_key
from detinfuse.config.components import EndpointConfig
from detinfuse.inference.serving.protocol import ApiError, ChatRequest
from detinfuse.inference.serving.request_fields import SAMPLING_FIELDS
from detinfuse.models.evidence.citations import may_become_cited_answer, remove_citation
from detinfuse.models.prompts.prompt import Prompt

logger = logging.getLogger(__name__)

# The upstream errors that the client can act on. Any other is logged and reported as 502.
FORWARDED_ERROR_STATUSES = (400, 413, 429)
UPSTREAM_FAILURE_MESSAGE = "The upstream endpoint failed. See this server's log for the cause"


def build_messages(request: ChatRequest, prompt: Prompt) -> list[dict[str, Any]]:
    """Return the client's messages, with the images re-encoded, the detection text beside them, and the evidence."""
    messages = [message.model_dump(exclude_unset=True) for message in request.messages]
    if not prompt.example.image:
        return messages
    encoded_urls = dict(zip(request.get_image_urls(), map(encode_image_url, prompt.example.images), strict=True))
    # By URL, the message in which each image first appears.
    image_messages: dict[str, dict[str, Any]] = {}
    for index, message in enumerate(messages):
        if isinstance(message["content"], str):
            continue
        for part in message["content"]:
            if part["type"] == "image_url":
                # OCR text must not gain the authority of a system message.
                if message["role"] != "user":
                    raise ApiError(400, "Only a user message can have an image", param=f"messages.{index}.role")
                url = part["image_url"]["url"]
                part["image_url"]["url"] = encoded_urls[url]
                image_messages.setdefault(url, message)
    if prompt.last_evidence:
        user_messages = [message for message in messages if message["role"] == "user"]
        _insert_detection_text(prompt.last_evidence, user_messages[-1])
    if prompt.detection_text:
        _insert_detection_text(prompt.detection_text, list(image_messages.values())[-1])
    return messages


def _insert_detection_text(detection_text: str, message: dict[str, Any]) -> None:
    if isinstance(message["content"], str):
        message["content"] = prepend_detection_text(detection_text, message["content"])
        return
    text_part = next((part for part in message["content"] if part["type"] == "text"), None)
    if text_part is None:
        text_part = {"type": "text"}
        message["content"].append(text_part)
    text_part["text"] = prepend_detection_text(detection_text, text_part.get("text", ""))


def merge_fields(request: ChatRequest, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the client's fields with `model.endpoint.parameters`. The lowest token limit applies.

    Raises:
        ApiError: If `parameters` would override or remove a client's field that is not a sampling field.
    """
    client_fields = request.model_dump(exclude={"messages", "model", "stream"}, exclude_none=True)
    for name in sorted(client_fields.keys() & parameters.keys() - {*SAMPLING_FIELDS, *TOKEN_LIMIT_FIELDS}):
        if client_fields[name] != parameters[name]:
            raise ApiError(400, f"`{name}` is set by this server's model.endpoint.parameters. Remove it", param=name)
    fields = {name: value for name, value in (client_fields | dict(parameters)).items() if value is not None}
    client_limits = [client_fields[name] for name in TOKEN_LIMIT_FIELDS if name in client_fields]
    if client_limits and parameters.keys() & TOKEN_LIMIT_FIELDS:
        limit = min(client_limits + [fields.pop(name) for name in TOKEN_LIMIT_FIELDS if name in fields])
        # Use the field that `parameters` sets, or else the one that it does not remove.
        if parameters.get("max_tokens") or parameters.get("max_completion_tokens", 1) is None:
            fields["max_tokens"] = limit
        else:
            fields["max_completion_tokens"] = limit
    return fields


class CitationFilter:
    """Removes the citation from each choice of one response. In a stream, it withholds text that can become one."""

    def __init__(self) -> None:
        # By the index of the choice. None once the choice's text is forwarded unchanged.
        self._withheld_texts: dict[int, str | None] = {}

    def filter_chunk(self, chunk: dict[str, Any]) -> None:
        """Modify a chunk or a completion in place."""
        for choice in chunk.get("choices") or []:
            index = choice.get("index", 0)
            withheld_text = self._withheld_texts.get(index, "")
            if withheld_text is None:
                continue
            part_name = "message" if "message" in choice else "delta"
            part = choice.get(part_name) or {}
            text = withheld_text + (part.get("content") or "")
            is_final = part_name == "message" or choice.get("finish_reason")
            is_withheld = not is_final and may_become_cited_answer(text)
            self._withheld_texts[index] = text if is_withheld else None
            if text:
                choice[part_name] = part | {"content": "" if is_withheld else remove_citation(text)}


class Forwarder:
    """An asynchronous client of the upstream endpoint, with at most `config.concurrency` open requests."""

    def __init__(self, config: EndpointConfig, model_name: str) -> None:
        self._config = config
        self._model_name = model_name
        self._api_key = get_api_key(config)
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._api_key or "none", max_retries=config.retries, timeout=config.timeout
        )
        self._semaphore = asyncio.Semaphore(config.concurrency)

    async def forward_request(self, request: ChatRequest, prompt: Prompt) -> AsyncGenerator[dict[str, Any], None]:
        """Yield the endpoint's chunks if `request.stream`, and otherwise its one completion."""
        citation_filter = CitationFilter()
        async with aclosing(self._iter_upstream_chunks(request, prompt)) as chunks:
            async for chunk in chunks:
                if prompt.last_evidence:
                    citation_filter.filter_chunk(chunk)
                yield chunk

    async def _iter_upstream_chunks(self, request: ChatRequest, prompt: Prompt) -> AsyncGenerator[dict[str, Any], None]:
        fields = merge_fields(request, self._config.parameters)
        messages = await asyncio.to_thread(build_messages, request, prompt)
        try:
            async with self._semaphore:
                reply = await self._create_completion(messages, bool(request.stream), fields)
                if not request.stream:
                    yield reply.to_dict(warnings=False)
                    return
                async with reply:
                    async for chunk in reply:
                        yield chunk.to_dict(warnings=False)
        except (openai.OpenAIError, AttributeError) as error:
            cause = format_api_error(error, self._api_key)
            status = getattr(error, "status_code", None)
            if status in FORWARDED_ERROR_STATUSES:
                raise ApiError(status, cause, getattr(error, "code", None)) from None
            logger.warning(f"{self._config.url}: {cause}")
            raise ApiError(502, UPSTREAM_FAILURE_MESSAGE) from None

    async def _create_completion(self, messages: Any, stream: bool, fields: dict[str, Any]) -> Any:
        """Send the request, and send it again with `max_completion_tokens` if the endpoint rejects `max_tokens`."""
        try:
            return await self._client.chat.completions.create(
                model=self._model_name, messages=messages, stream=stream, extra_body=fields
            )
        except openai.BadRequestError as error:
            if "max_tokens" not in fields.keys() & find_unsupported_fields(error):
                raise
        fields.setdefault("max_completion_tokens", fields.pop("max_tokens"))
        return await self._create_completion(messages, stream, fields)
