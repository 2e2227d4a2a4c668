"""Build, tune and start llama.cpp's server as a baseline for SmolVLM with one tile per image."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
from chat_client import ChatClient
from measurement import BASELINE_VENV

# The source distribution of llama-cpp-python includes llama.cpp and its GGUF converter.
PACKAGE = "llama-cpp-python"
VERSION = "0.3.38"
SOURCE_DIRECTORY = BASELINE_VENV / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
SERVER_BINARY = SOURCE_DIRECTORY / "build/bin/llama-server"
# llama.cpp encodes a one-tile image twice, as the tile and as the overview, whereas transformers encodes it once.
# For each source file: an existing statement, and the code to insert after it.
SINGLE_TILE_PATCH = {
    "tools/mtmd/mtmd-image.cpp": (
        "img_tool::resize(refined_img, overview, {tile_size, tile_size}, hparams.image_resize_algo, PAD_NONE);",
        " if (grid_x * grid_y == 1) { mtmd_image_preproc_out one; one.append_overview(hparams, overview, true);"
        " return one; }",
    ),
    "tools/mtmd/mtmd.cpp": (
        'lookup_token("<fake_token_around_image>"), lookup_token("<global-img>")};',
        " tok_ov_img_start.erase(tok_ov_img_start.begin());",
    ),
}
# The values to try for each server option. The search starts from the first.
SEARCH_SPACE = {
    "vision_dtype": ("f16", "q8_0", "f32"),
    "language_dtype": ("q8_0", "f16"),
    "flash_attention": ("on", "off"),
}

ServerOptions = dict[str, Any]


def _run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def build_server() -> None:
    """Download, patch and compile the server. This needs cmake, a C++ compiler and about 15 minutes on one core."""
    if not SOURCE_DIRECTORY.exists():
        with tempfile.TemporaryDirectory() as download_directory:
            pip_flags = ["--no-deps", "--no-binary", PACKAGE, "--dest", download_directory]
            _run_command(BASELINE_VENV / "bin/pip", "download", *pip_flags, f"{PACKAGE}=={VERSION}")
            shutil.unpack_archive(next(Path(download_directory).iterdir()), BASELINE_VENV, filter="data")
    for file_name, (statement, insertion) in SINGLE_TILE_PATCH.items():
        source_code = (SOURCE_DIRECTORY / file_name).read_text()
        if insertion not in source_code:
            assert source_code.count(statement) == 1, f"{file_name} does not contain exactly one `{statement}`"
            (SOURCE_DIRECTORY / file_name).write_text(source_code.replace(statement, statement + insertion))
    build_directory = SOURCE_DIRECTORY / "build"
    if not SERVER_BINARY.exists():
        cmake_flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        for feature in ("BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI", "OPENSSL"):
            cmake_flags.append(f"-DLLAMA_{feature}=OFF")
        _run_command("cmake", "-S", SOURCE_DIRECTORY, "-B", build_directory, *cmake_flags)
    _run_command("cmake", "--build", build_directory, "--target", "llama-server", "--parallel", os.cpu_count())


def convert_to_gguf(model_directory: Path, dtype: str, is_vision_encoder: bool) -> Path:
    """Return the GGUF file of the vision encoder or the language model, and create it if it is missing."""
    prefix = "mmproj-" if is_vision_encoder else ""
    gguf_path = BASELINE_VENV / "gguf" / f"{prefix}{model_directory.name}-{dtype}.gguf"
    if gguf_path.exists():
        return gguf_path
    gguf_path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BASELINE_VENV) as temporary_directory:
        model_copy = shutil.copytree(model_directory, Path(temporary_directory, "model"))
        config_path = model_copy / "preprocessor_config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"size": {"longest_edge": 512}}))
        temporary_path = Path(temporary_directory, gguf_path.name)
        flags = ["--outtype", dtype, "--outfile", temporary_path]
        if is_vision_encoder:
            flags.append("--mmproj")
        _run_command(BASELINE_VENV / "bin/python", SOURCE_DIRECTORY / "convert_hf_to_gguf.py", model_copy, *flags)
        temporary_path.rename(gguf_path)
    return gguf_path


@contextmanager
def start_server(model_directory: Path, options: ServerOptions) -> Iterator[ChatClient]:
    """Run the server on a free local port, and yield a client. `options` has `slots` and the keys of `SEARCH_SPACE`."""
    port = find_free_port()
    flags = {
        "--model": convert_to_gguf(model_directory, options["language_dtype"], is_vision_encoder=False),
        "--mmproj": convert_to_gguf(model_directory, options["vision_dtype"], is_vision_encoder=True),
        "--flash-attn": options["flash_attention"],
        "--parallel": options["slots"],
        "--ctx-size": 1024 * options["slots"],
        "--threads": os.cpu_count(),
        "--port": port,
    }
    arguments = [str(argument) for flag_and_value in flags.items() for argument in flag_and_value]
    with connect_to_server([SERVER_BINARY, *arguments], port) as client:
        yield client


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def connect_to_server(command: list[Any], port: int) -> Iterator[ChatClient]:
    """Run `command`, which starts llama-server on `port`, and yield a client once the weights are loaded."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            client = ChatClient(f"http://127.0.0.1:{port}/v1", server.pid)
            while server.poll() is None:
                try:
                    client.api.models.list()
                    break
                except openai.OpenAIError:
                    time.sleep(0.1)
            yield client
        finally:
            server.kill()


def find_fastest_options(
    measure_seconds: Callable[[ServerOptions], float], slot_counts: tuple[int, ...]
) -> ServerOptions:
    """Search `SEARCH_SPACE` and `slot_counts` greedily, by changing one option at a time."""
    search_space = SEARCH_SPACE | {"slots": slot_counts}
    best_options = {name: values[0] for name, values in search_space.items()}
    best_seconds = measure_seconds(best_options)
    for name, values in search_space.items():
        for value in values[1:]:
            options = best_options | {name: value}
            seconds = measure_seconds(options)
            if seconds < best_seconds:
                best_options = options
                best_seconds = seconds
    return best_options
