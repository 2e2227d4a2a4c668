"""Start an OpenAI-compatible server. It does not store the images that it receives.

detinfuse serve --run my-model
DETINFUSE_API_KEY=SECRET detinfuse serve --run my-model --host 0.0.0.0
detinfuse serve --config smolvlm_tfi.yaml --model.endpoint.url http://127.0.0.1:11434/v1 --model.name NAME
detinfuse serve --run my-gguf-model --model.endpoint.url http://127.0.0.1:8080
"""

import argparse
import os

from detinfuse.cli.arguments import CommandParser
from detinfuse.inference.config_loader import load_config
from detinfuse.utils import require_extra


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments(
        "model", "detection", "arbiter", "testing.max_new_tokens", "testing.batch_tokens", with_run=True
    )
    parser.add_argument("--port", type=int, default=8000, help="the TCP port; 0 selects a free one (default: 8000)")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to bind; a non-loopback address requires DETINFUSE_API_KEY (default: 127.0.0.1)",
    )


def execute_command(arguments: argparse.Namespace) -> None:
    for module in ("fastapi", "uvicorn"):
        require_extra(module, "serve")
    config = load_config(arguments.config, arguments.run, arguments.overrides)
    from detinfuse.inference.serving.server import run_server

    model_name = arguments.run.resolve().name if arguments.run else None
    api_key = os.environ.get("DETINFUSE_API_KEY", "").strip()
    run_server(config, arguments.host, arguments.port, api_key, model_name)
