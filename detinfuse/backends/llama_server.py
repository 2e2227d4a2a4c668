"""The client for llama-server's native API, which takes a prompt as text and returns token IDs with probabilities."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detinfuse.backends.endpoint import RequestError, format_api_error, get_api_key
from detinfuse.backends.hub import GGUF_MANIFEST_FILE
from detinfuse.config.components import EndpointConfig
from detinfuse.data.tables.json_files import read_json_object

MODEL_FILE = "model.gguf"
PROJECTOR_FILE = "mmproj.gguf"


class RejectedRequestError(RequestError):
    """llama-server responded with status 400."""


def format_weights_comment(weights_digest: str) -> str:
    """Return the Jinja comment that identifies a GGUF file in its chat template, which llama-server reports."""
    return f"{{# detinfuse weights {weights_digest} #}}"


def format_server_command(export_directory: Path | str) -> str:
    return f"llama-server --model {export_directory}/{MODEL_FILE} --mmproj {export_directory}/{PROJECTOR_FILE}"


class LlamaServer:
    """A thread-safe client of the llama-server that runs the GGUF export in `export_directory`.

    Args:
        min_context_length: The number of tokens that each of the server's slots must hold.
    """

    def __init__(self, config: EndpointConfig, export_directory: Path, min_context_length: int) -> None:
        import openai

        assert config.url
        self._url = config.url.rstrip("/").removesuffix("/v1")
        self._export_directory = export_directory
        self._min_context_length = min_context_length
        weights_digest = read_json_object(export_directory / GGUF_MANIFEST_FILE).get("weights")
        self._weights_comment = format_weights_comment(str(weights_digest))
        self._api_key = get_api_key(config)
        self._client = openai.OpenAI(
            base_url=self._url, api_key=self._api_key or "none", max_retries=config.retries, timeout=config.timeout
        )

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        import openai

        try:
            yield
        except openai.BadRequestError as error:
            raise RejectedRequestError(f"{self._url}: {format_api_error(error, self._api_key)}") from None
        # A stream that breaks raises the error of whichever HTTP library this version of `openai` uses.
        except Exception as error:
            raise self._build_error(format_api_error(error, self._api_key).rstrip(".")) from None

    def _build_error(self, cause: str) -> RequestError:
        command = format_server_command(self._export_directory)
        return RequestError(f"{self._url}: {cause}. model.endpoint.url must be the address of `{command}`")

    def fetch_media_marker(self) -> str:
        """Return the text that stands for an image in a prompt. The server chooses a new one each time it starts.

        Raises:
            RequestError: The server is unreachable, runs other weights, has no projector, or has too short a context.
        """
        with self._convert_errors():
            properties: Any = self._client.get("/props", cast_to=object)
        try:
            if self._weights_comment not in properties["chat_template"]:
                raise self._build_error("the server runs another model, or was started with another chat template")
            if not properties["modalities"]["vision"]:
                raise self._build_error("the server was started without --mmproj")
            context_length = properties["default_generation_settings"]["n_ctx"]
            if context_length < self._min_context_length:
                raise RequestError(
                    f"{self._url}: the server's context has {context_length} tokens per slot, but model.max_length is "
                    f"{self._min_context_length}. Raise its --ctx-size, or lower model.max_length"
                )
            return properties["media_marker"]
        except (KeyError, TypeError):
            raise self._build_error("the server is not llama-server, or is too old") from None

    def stream_completion(self, fields: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Yield the chunks of `/completion`, of which the last has `stop`. Closing this cancels the request."""
        import openai

        with self._convert_errors():
            body = fields | {"stream": True}
            stream = self._client.post(
                "/completion", cast_to=object, body=body, stream=True, stream_cls=openai.Stream[Any]
            )
            with stream:
                for chunk in stream:
                    yield chunk
                    if chunk["stop"]:
                        return
        raise RequestError(f"{self._url}: the server closed the connection before the end of the answer")
