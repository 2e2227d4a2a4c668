"""The predictor for `model.endpoint.url`: a model behind an OpenAI-compatible API."""

import logging
from collections.abc import Sequence
from typing import Any

from detinfuse.backends.chat_content import encode_image_url, escape_control_tokens, escape_tags, prepend_detection_text
from detinfuse.backends.endpoint import Endpoint, RequestError
from detinfuse.config.schema import Config
from detinfuse.data.images import ImageInfo
from detinfuse.inference.prediction import MODEL, Prediction
from detinfuse.inference.predictor import Predictor
from detinfuse.models.evidence.citations import remove_citation
from detinfuse.models.prompts.prompt import Prompt

logger = logging.getLogger(__name__)


class ApiPredictor(Predictor):
    """Sends one request per distinct prompt, and logs each distinct error message once."""

    def __init__(self, config: Config) -> None:
        self.endpoint = Endpoint(config.model.endpoint, config.model.name)
        self._logged_errors: set[str] = set()

    def get_cache_key(self) -> dict[str, Any]:
        config = self.endpoint.config
        return {"name": self.endpoint.model, "url": config.url, "parameters": config.parameters}

    def predict(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        report_disagreement: bool = False,
        schemas: Sequence[str] | None = None,
    ) -> list[Prediction | None]:
        requests = [
            (prompt.example.images, _build_escaped_turns(prompt), schema)
            for prompt, schema in zip(prompts, schemas or [""] * len(prompts), strict=True)
        ]
        image_infos = {image_info for images, _, _ in requests for image_info in images}
        image_urls = {image_info: encode_image_url(image_info) for image_info in image_infos}

        def send_request(request: tuple[tuple[ImageInfo, ...], tuple[str, ...], str]) -> str:
            images, turns, schema = request
            image_parts = [{"type": "image_url", "image_url": {"url": image_urls[image]}} for image in images]
            first_content: list[dict[str, Any]] = [*image_parts, {"type": "text", "text": turns[0]}]
            contents = [first_content, *turns[1:]]
            return self.endpoint.request_reply(
                contents[-1], max_new_tokens, history=contents[:-1], schema=schema
            ).strip()

        unique_requests = list(dict.fromkeys(requests))
        replies = dict(zip(unique_requests, self.endpoint.map_requests(send_request, unique_requests), strict=True))
        predictions: list[Prediction | None] = []
        for request, prompt in zip(requests, prompts, strict=True):
            reply = replies[request]
            if isinstance(reply, RequestError):
                self._log_error_once(str(reply))
                predictions.append(None)
            else:
                text = remove_citation(reply) if prompt.last_evidence else reply
                predictions.append(Prediction(text, MODEL, evidence=prompt.last_evidence))
        return predictions

    def _log_error_once(self, message: str) -> None:
        if message not in self._logged_errors:
            self._logged_errors.add(message)
            logger.warning(f"A request failed: {message}")


def _build_escaped_turns(prompt: Prompt) -> tuple[str, ...]:
    """Return the turns with the detection text and the evidence. Their tags are escaped, since OCR can output any."""
    first_turn, *later_turns = map(escape_control_tokens, prompt.build_turns(escape_tags))
    return prepend_detection_text(prompt.detection_text, first_turn), *later_turns
