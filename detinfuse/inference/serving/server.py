"""Starting the server. The port is bound before the weights load, so that a port conflict is reported at once."""

import socket
from pathlib import Path

import uvicorn

from detinfuse.config.schema import Config
from detinfuse.inference.assistant import Assistant
from detinfuse.inference.serving.app import build_app, is_loopback
from detinfuse.inference.serving.completions import CompletionService
from detinfuse.utils import InputError
from detinfuse.utils.cache import use_memory_store

# The sizes of the in-memory LRU caches. The server writes no request data to the disk cache.
MEMORY_CACHE_MEGABYTES = {"detections": 8, "features": 64}


def run_server(config: Config, host: str, port: int, api_key: str, model_name: str | None) -> None:
    """Load the model, print the API's base URL to standard output, and serve until the process is stopped.

    Args:
        port: The TCP port, or 0 for any free port.
        api_key: The bearer token that clients must send. It may be empty only if `host` is a loopback address.
        model_name: The model's ID in the API. It defaults to `model.name`, without the directory for a local model.
    """
    if not api_key and not is_loopback(host):
        raise InputError(
            f"--host {host} is reachable from other machines, so it needs a key. "
            "Set the environment variable DETINFUSE_API_KEY"
        )
    if config.testing.answer_with != "model":
        raise InputError(f"`serve` requires testing.answer_with to be model, but it is {config.testing.answer_with}")
    is_ipv6 = ":" in host
    try:
        server_socket = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({error}). Pass another --port") from None

    assistant = Assistant(config)
    use_memory_store(MEMORY_CACHE_MEGABYTES)
    assistant.load()
    if not model_name:
        model_name = config.model.name if config.model.endpoint.url else Path(config.model.name).name
    app = build_app(CompletionService(assistant, model_name), api_key)
    url_host = f"[{host}]" if is_ipv6 else host
    print(f"http://{url_host}:{server_socket.getsockname()[1]}/v1", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([server_socket])
