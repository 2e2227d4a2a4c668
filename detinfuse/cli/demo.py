"""Start a web page on 127.0.0.1 for trying a model on your images.

detinfuse demo --run runs/RUN
"""

import argparse

from detinfuse.cli.arguments import CommandParser
from detinfuse.inference.config_loader import load_config
from detinfuse.utils import require_extra


def add_arguments(parser: CommandParser) -> None:
    parser.add_config_arguments("model", "detection", "arbiter", with_run=True)
    parser.add_argument("--port", type=int, help="the TCP port (default: the first free one from 7860)")


def execute_command(arguments: argparse.Namespace) -> None:
    require_extra("gradio", "demo")
    config = load_config(arguments.config, arguments.run, arguments.overrides)
    from detinfuse.tools.demo.page import launch_demo

    page, url = launch_demo(config, arguments.port)
    print(url, flush=True)
    page.block_thread()
