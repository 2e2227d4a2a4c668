"""Building the response to one chat request, streamed or complete, from a local model or an upstream endpoint."""

import asyncio
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from typing import IO, Any

from PIL import Image

from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo, count_frames, inspect_image, open_image_file
from detinfuse.data.instructions import strip_instructions
from detinfuse.inference.assistant import Assistant
from detinfuse.inference.serving.batcher import Batcher
from detinfuse.inference.serving.forwarding import Forwarder
from detinfuse.inference.serving.jobs import Delta, Event, Job, JobResult
from detinfuse.inference.serving.protocol import MAX_NEW_TOKENS, MAX_PIXELS, ApiError, ChatRequest
from detinfuse.inference.serving.request_fields import LocalFields, parse_local_fields
from detinfuse.inference.structured.schemas import Schema
from detinfuse.models.generation import DecodingOptions
from detinfuse.models.probabilities import TOP_K
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.utils import InputError

MAX_CONCURRENT_IMAGE_DECODES = 2

Chunks = AsyncGenerator[dict[str, Any], None]
# Each event has the index of its choice.
EventQueue = asyncio.Queue[tuple[int, Event]]


def _store_request_image(file: IO[bytes], content: bytes) -> ImageInfo:
    """Write `content` to `file` and validate it as one image. Raise `ApiError` if it is invalid or too large."""
    file.write(content)
    file.flush()
    too_large_error = ApiError(413, f"The image is over the limit of {MAX_PIXELS:,} pixels", "request_too_large")
    try:
        with open_image_file(file.name) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large_error
        frame_count = count_frames(file.name)
        if frame_count > 1:
            raise ApiError(400, f"The image has {frame_count} pages or frames. Send one per request", "invalid_image")
        return ImageInfo(file.name, *inspect_image(file.name))
    except Image.DecompressionBombError:
        raise too_large_error from None
    except (InputError, OSError, SyntaxError, ValueError, EOFError, RuntimeError):
        raise ApiError(400, "The image is damaged, or its format is not supported", "invalid_image") from None


def _format_boxes(prompt: Prompt) -> dict[str, Any]:
    """Return the first image's boxes by kind. With several images, `image_boxes` has those of each."""
    fields: dict[str, Any] = {kind: detections.as_records() for kind, detections in prompt.get_boxes().items()}
    if prompt.image_prompts:
        fields["image_boxes"] = list(map(_format_boxes, prompt.image_prompts))
    return fields


class CompletionService:
    """Answers chat requests with `assistant`. Responses of a local model report `model_name` as their model."""

    def __init__(self, assistant: Assistant, model_name: str) -> None:
        self.assistant = assistant
        self.model_name = model_name
        self._batcher = Batcher(assistant)
        self._decode_slots = asyncio.Semaphore(MAX_CONCURRENT_IMAGE_DECODES)
        model_config = assistant.config.model
        self._forwarder = None if assistant.packer else Forwarder(model_config.endpoint, model_config.name)

    @property
    def is_healthy(self) -> bool:
        return self._batcher.is_healthy

    async def iter_chunks(self, request: ChatRequest) -> Chunks:
        """Yield the response's chunks if `request.stream`, and otherwise its one completion.

        The first has the detections in the extra field `detinfuse`.
        """
        fields = LocalFields() if self._forwarder else parse_local_fields(request)
        schema = None if fields.response_format.type == "text" else await asyncio.to_thread(fields.load_schema)
        turns = request.get_turns()
        image_contents = request.decode_images()
        events = EventQueue()
        # An image is on disk only while its request is open.
        with ExitStack() as stack:
            image_infos = []
            for content in image_contents:
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="detinfuse-"))
                async with self._decode_slots:
                    image_infos.append(await asyncio.to_thread(_store_request_image, file, content))
            question_text = strip_instructions("\n".join(turns[::2]))
            example = Example(None, turns, question_text, system=request.get_system_text()).replace_images(image_infos)
            jobs = self._create_jobs(request, fields, schema, example, events)
            self._batcher.submit_jobs(jobs)
            try:
                _, prompt = await _get_next_event(events)
                extra_fields = {"detinfuse": {"detections": prompt.detection_text} | _format_boxes(prompt)}
                if self._forwarder:
                    chunks = self._forwarder.forward_request(request, prompt)
                else:
                    chunks = self._iter_local_chunks(request, fields, events)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk | extra_fields
                        extra_fields = {}
            finally:
                for job in jobs:
                    job.is_finished = True

    def _create_jobs(
        self, request: ChatRequest, fields: LocalFields, schema: Schema | None, example: Example, events: EventQueue
    ) -> list[Job]:
        """Create a job for each choice. The worker thread puts their events into `events` through the event loop."""
        max_new_tokens = request.max_completion_tokens or request.max_tokens or self.assistant.max_new_tokens
        options = DecodingOptions(min(max_new_tokens, MAX_NEW_TOKENS), top_token_count=max(TOP_K, fields.top_logprobs))
        loop = asyncio.get_running_loop()

        def send_event(choice_index: int, event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (choice_index, event))

        return [
            Job(
                example,
                options._replace(sampling=fields.get_sampling(choice_index)),
                partial(send_event, choice_index),
                stop_strings=[request.stop] if isinstance(request.stop, str) else request.stop or [],
                schema=schema,
                top_logprob_count=fields.top_logprobs if fields.logprobs else None,
                report_disagreement=fields.disagreement,
                # All choices have the same prompt.
                is_prompt_sent=choice_index > 0,
            )
            for choice_index in range(fields.n)
        ]

    async def _iter_local_chunks(self, request: ChatRequest, fields: LocalFields, events: EventQueue) -> Chunks:
        """Convert each choice's deltas and `JobResult` in `events` to OpenAI's response format."""
        common_fields = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.model_name}

        def build_choice(index: int, finish_reason: str | None, logprobs: list[Any]) -> dict[str, Any]:
            choice: dict[str, Any] = {"index": index, "finish_reason": finish_reason, "logprobs": None}
            return choice | {"logprobs": {"content": logprobs}} if fields.logprobs else choice

        def build_chunk(*choices: dict[str, Any]) -> dict[str, Any]:
            return common_fields | {"object": "chat.completion.chunk", "choices": list(choices)}

        if request.stream:
            for index in range(fields.n):
                yield build_chunk(build_choice(index, None, []) | {"delta": {"role": "assistant", "content": ""}})
        results: dict[int, JobResult] = {}
        all_logprobs = [list[Any]() for _ in range(fields.n)]
        while len(results) < fields.n:
            index, event = await _get_next_event(events)
            if isinstance(event, Delta):
                all_logprobs[index] += event.logprobs
                chunk = build_chunk(build_choice(index, None, event.logprobs) | {"delta": {"content": event.text}})
            else:
                results[index] = event
                chunk = build_chunk(build_choice(index, event.finish_reason, []) | {"delta": {}})
                chunk |= event.prediction.as_record()
            if request.stream:
                yield chunk

        completion_tokens = sum(result.completion_tokens for result in results.values())
        usage = {
            "prompt_tokens": results[0].prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": results[0].prompt_tokens + completion_tokens,
        }
        summary = results[0].prediction.as_record() | {"usage": usage}
        if not request.stream:
            choices = [
                build_choice(index, result.finish_reason, all_logprobs[index])
                | {"message": {"role": "assistant", "content": result.answer}}
                for index, result in sorted(results.items())
            ]
            yield common_fields | {"object": "chat.completion", "choices": choices} | summary
        elif request.stream_options and request.stream_options.include_usage:
            yield build_chunk() | summary


async def _get_next_event(events: EventQueue) -> tuple[int, Any]:
    """Wait for the next event and return it with its choice's index, or raise it if it is an `ApiError`."""
    choice_index, event = await events.get()
    if isinstance(event, ApiError):
        raise event
    return choice_index, event
