"""Save a trained model, its detectors and a model card as a self-contained directory.

detinfuse export --run runs/RUN --out my-model --merged
detinfuse export --run runs/RUN --out my-model --format gguf --converter llama.cpp/convert_hf_to_gguf.py

`ask`, `serve`, `detect` and `test` accept the directory as --run. Unmodified transformers loads the model, or
llama-server with --format gguf.
"""

import argparse
import shutil
from pathlib import Path

from detinfuse.cli.arguments import CommandParser
from detinfuse.inference.config_loader import load_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError

CONVERTER_NAME = "convert_hf_to_gguf.py"
DEFAULT_GGUF_TYPE = "q8_0"


def add_arguments(parser: CommandParser) -> None:
    parser.allow_overrides("model.precision", "model.quantization", "detection")
    parser.add_argument("--run", type=Path, required=True, metavar="DIR", help="the directory of a trained run")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty output directory")
    parser.add_argument(
        "--merged", action="store_true", help="merge the adapter into the base weights instead of saving it for PEFT"
    )
    parser.add_argument(
        "--format",
        choices=["transformers", "gguf"],
        default="transformers",
        help="gguf writes merged model and projector files for llama.cpp (default: transformers)",
    )
    parser.add_argument(
        "--converter", type=Path, metavar="FILE", help=f"llama.cpp's {CONVERTER_NAME} (default: the one on PATH)"
    )
    parser.add_argument(
        "--gguf_type",
        choices=["q8_0", "f16", "bf16", "f32"],
        help=f"the tensor type of the GGUF language model (default: {DEFAULT_GGUF_TYPE})",
    )


def _find_converter(path: Path | None) -> Path:
    """Return `path`, the converter in that directory, or without `path` the converter on PATH."""
    script_path = path.expanduser() if path else Path(shutil.which(CONVERTER_NAME) or "/")
    if path and script_path.is_dir():
        script_path /= CONVERTER_NAME
    if not script_path.is_file():
        cause = f"{script_path} does not exist" if path else f"{CONVERTER_NAME} is not on PATH"
        raise InputError(
            f"--format gguf needs llama.cpp's converter, but {cause}. Run "
            f"`git clone https://github.com/ggml-org/llama.cpp`, and pass --converter llama.cpp/{CONVERTER_NAME}"
        )
    return script_path


def execute_command(arguments: argparse.Namespace) -> None:
    if arguments.format != "gguf" and (arguments.converter or arguments.gguf_type):
        raise InputError("--converter and --gguf_type need --format gguf")
    converter_path = _find_converter(arguments.converter) if arguments.format == "gguf" else None
    config = load_config([], arguments.run, arguments.overrides)
    from detinfuse.tools.export.exporter import export_run
    from detinfuse.tools.export.gguf import GgufOptions

    gguf = GgufOptions(converter_path, arguments.gguf_type or DEFAULT_GGUF_TYPE) if converter_path else None
    export_run(config, RunDirectory(arguments.run), arguments.out, arguments.merged, gguf)
    print(arguments.out)
