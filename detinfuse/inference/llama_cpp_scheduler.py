"""Running generations in llama-server. Its tokens enter the same `Generation` as those of a local model."""

import json
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from detinfuse.backends.llama_server import LlamaServer, RejectedRequestError
from detinfuse.config.components import EndpointConfig
from detinfuse.data.images import ImageInfo, to_data_url
from detinfuse.inference.scheduler import Scheduler, Task
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.generation_config import get_logits_settings
from detinfuse.models.json_grammar import JsonValidator, SchemaError
from detinfuse.models.llama_cpp_format import create_llama_cpp_format
from detinfuse.models.packing import Packer
from detinfuse.models.probabilities import GenerationOutput, TokenLogprobs
from detinfuse.models.prompts.guarded_tokenizer import sanitize_text
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.utils import InputError

logger = logging.getLogger(__name__)

# `run_step` returns after this long without a chunk, so that `serve` can start new requests.
STEP_TIMEOUT_SECONDS = 0.05
MAX_CACHED_IMAGES = 8
# llama.cpp takes an unsigned 32-bit seed, whose largest value selects a random one.
SEED_COUNT = 2**32 - 1


class Request:
    """One generation in llama-server.

    Attributes:
        received_count: The number of tokens that the server has reported.
    """

    def __init__(self, prompt: Prompt, generation: Generation) -> None:
        self.prompt = prompt
        self.generation = generation
        self.received_count = 0
        self.error: BaseException | None = None


class LlamaCppScheduler(Scheduler):
    """Streams each generation on its own thread, with at most `config.concurrency` at a time.

    Requests on the same images run one after another. The server then reuses the images' KV cache, whereas each of its
    slots would encode them again.
    """

    def __init__(self, packer: Packer, config: EndpointConfig) -> None:
        self._packer = packer
        self._family = packer.family
        self._config = config
        self._format = create_llama_cpp_format(packer.family)
        self.server = LlamaServer(config, Path(packer.family.source.name), packer.encoder.max_length)
        self._pending_requests: list[Request] = []
        self._active_requests: dict[Request, str] = {}
        # The last event of a request is None or an exception.
        self._events = queue.SimpleQueue[tuple[Request, dict[str, Any] | BaseException | None]]()
        self._encoded_images = LRUCache[str, str](MAX_CACHED_IMAGES)
        self._has_warned = False

    def generate_output(
        self,
        prompt: Prompt,
        options: DecodingOptions,
        uses_adapter: bool = True,
        on_token: Callable[[Generation], bool] | None = None,
    ) -> Task[GenerationOutput]:
        generation = Generation(self._family, options, bool(prompt.last_evidence), on_token)
        if options.schema:
            generation.matcher = JsonValidator(self._family, options.schema)
        request = Request(prompt, generation)
        self._pending_requests.append(request)
        yield from self._wait_for_generation(generation)
        if error := request.error or generation.error:
            raise error
        return generation.get_output()

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_requests or self._active_requests)

    def drain_next_queue(self) -> None:
        """Run until no request is left, or until one fails."""
        requests = [*self._pending_requests, *self._active_requests]
        while self.is_busy and not any(request.error for request in requests):
            self.run_step()

    def run_step(self) -> None:
        self._start_requests()
        if not self._active_requests:
            return
        with suppress(queue.Empty):
            self._handle_event(*self._events.get(timeout=STEP_TIMEOUT_SECONDS))

    def _start_requests(self) -> None:
        requests = [request for request in self._pending_requests if not request.generation.is_finished]
        self._pending_requests = []
        for request in requests:
            images_key = request.prompt.example.images_key
            is_blocked = bool(images_key) and images_key in self._active_requests.values()
            if is_blocked or len(self._active_requests) >= self._config.concurrency:
                self._pending_requests.append(request)
                continue
            try:
                # Both use caches that are not thread-safe.
                input_ids = self._packer.encode_prompt(request.prompt).input_ids
                images = [self._encode_image(image) for image in request.prompt.example.images]
            except InputError as error:
                self._fail_request(request, error)
                continue
            self._active_requests[request] = images_key
            threading.Thread(target=self._stream_chunks, args=(request, input_ids, images), daemon=True).start()

    def _encode_image(self, image: ImageInfo) -> str:
        """Return the resized image as a PNG in base64."""
        if image.digest not in self._encoded_images:
            resized_image = self._format.render_image(image)
            url = to_data_url(resized_image, max(resized_image.size), "PNG", compress_level=1)
            self._encoded_images[image.digest] = url.partition(",")[2]
        return self._encoded_images[image.digest]

    def _stream_chunks(self, request: Request, input_ids: np.ndarray, images: list[str]) -> None:
        """Send `request`, and queue its events until it ends or is cancelled."""
        try:
            prompt = self._format.build_text(input_ids, request.prompt.example.images, self.server.fetch_media_marker())
            fields = self._build_fields(request.generation)
            fields["prompt"] = {"prompt_string": prompt.text, "multimodal_data": images}
            with closing(self.server.stream_completion(fields)) as chunks:
                for chunk in chunks:
                    self._check_token_count(chunk["tokens_evaluated"], prompt.token_count)
                    self._events.put((request, chunk))
                    if request.generation.is_finished:
                        break
        except BaseException as error:
            self._events.put((request, error))
        else:
            self._events.put((request, None))

    def _build_fields(self, generation: Generation) -> dict[str, Any]:
        """Return the fields with which the server selects tokens as `token_selection.select_tokens` does."""
        options = generation.options
        fields: dict[str, Any] = {
            "n_predict": generation.max_token_count,
            "n_probs": options.top_token_count,
            "samplers": ["top_k"],
            "top_k": 1,
        }
        if sampling := options.sampling:
            fields |= sampling._asdict()
            fields |= {"seed": sampling.seed % SEED_COUNT, "samplers": ["temperature", "top_k", "top_p", "min_p"]}
        if penalty := get_logits_settings(self._family.generation_config).get("repetition_penalty"):
            fields |= {"repeat_penalty": penalty, "repeat_last_n": self._packer.encoder.max_length}
            fields["samplers"].insert(0, "penalties")
        if options.schema:
            fields["json_schema"] = json.loads(options.schema)
        return {name: value for name, value in self._config.parameters.items() if value is not None} | fields

    def _check_token_count(self, server_count: int, expected_count: int | None) -> None:
        if expected_count not in (None, server_count) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"llama-server counts {server_count} tokens in a prompt of {expected_count}, so the model does not get "
                "the format of its training. Check that the server's --mmproj is from this export."
            )

    def _handle_event(self, request: Request, event: dict[str, Any] | BaseException | None) -> None:
        generation = request.generation
        if isinstance(event, dict):
            if event["stop"]:
                self._finish_generation(generation, event["stop_type"])
            else:
                for step in self._iter_steps(event, event["tokens_predicted"] - request.received_count):
                    generation.append_token(step)
                request.received_count = event["tokens_predicted"]
            return
        del self._active_requests[request]
        if isinstance(event, RejectedRequestError) and generation.options.schema:
            event = SchemaError("llama-server rejects it")
        if event:
            self._fail_request(request, event)

    def _fail_request(self, request: Request, error: BaseException) -> None:
        if not request.generation.is_finished:
            request.error = error
            request.generation.is_finished = True

    def _iter_steps(self, chunk: dict[str, Any], token_count: int) -> Iterator[TokenLogprobs]:
        """Yield the `token_count` tokens that `chunk` adds."""
        if token_count > 1:
            # The server omits the ID of a token that ends inside a UTF-8 character, and sends its text with the next.
            token_ids, _ = self._family.tokenizer.encode_text(sanitize_text(chunk["content"]), add_special_tokens=False)
            yield from map(TokenLogprobs, token_ids.tolist())
        elif "completion_probabilities" in chunk:
            [token] = chunk["completion_probabilities"]
            top_logprobs = [(candidate["id"], candidate["logprob"]) for candidate in token["top_logprobs"]]
            yield TokenLogprobs(token["id"], token["logprob"], top_logprobs)
        else:
            yield from map(TokenLogprobs, chunk["tokens"])

    def _finish_generation(self, generation: Generation, stop_type: str) -> None:
        """Finish a generation that the server ended first: at its own stop token, or at the end of its context."""
        if stop_type != "limit":
            generation.append_token(TokenLogprobs(self._family.stop_token_ids[0]))
        elif not generation.is_finished:
            generation.finish_reason = "length"
            generation.is_finished = True
            if generation.on_token:
                generation.on_token(generation)
