"""Converting a merged export to GGUF, with llama.cpp's own converter in a subprocess."""

import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from detinfuse.backends.hub import GGUF_MANIFEST_FILE, list_model_files
from detinfuse.backends.llama_server import MODEL_FILE, PROJECTOR_FILE, format_weights_comment
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.llama_cpp_format import create_llama_cpp_format
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.digests import hash_file
from detinfuse.utils.files import write_json, write_text

logger = logging.getLogger(__name__)

MAX_ERROR_LINES = 3


class GgufOptions(NamedTuple):
    """The path of `convert_hf_to_gguf.py`, and its `--outtype` for the language model."""

    script_path: Path
    tensor_type: str


class GgufConverter:
    """Runs the converter for the model of `family`.

    Raises:
        InputError: The family is not supported, or the converter cannot run or does not know the model.
    """

    def __init__(self, options: GgufOptions, family: ModelFamily) -> None:
        self.script_path = options.script_path.absolute()
        self.tensor_type = options.tensor_type
        self._format = create_llama_cpp_format(family)
        self._model_name = Path(family.model_config.name).name
        # The vocabulary needs no weights, so this fails in seconds, and not after the merge.
        with tempfile.TemporaryDirectory() as directory:
            model_directory = family.source.fetch_directory(with_weights=False)
            self._run_script(model_directory, Path(directory, MODEL_FILE), "f16", "--vocab-only")

    def convert_directory(self, directory: Path) -> None:
        """Replace the safetensors weights of the transformers model in `directory` with GGUF files."""
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            model_directory = Path(temporary_directory, "model")
            model_directory.mkdir()
            for path in list_model_files(directory):
                transfer_file = shutil.move if ".safetensors" in path.name else shutil.copy
                transfer_file(path, model_directory)
            weight_digests = [hash_file(str(path)) for path in sorted(model_directory.glob("*.safetensors"))]
            weights_digest = compute_fingerprint([weight_digests, self.tensor_type])
            self._edit_metadata(model_directory, weights_digest)
            logger.info("Converting the model to GGUF")
            self._run_script(model_directory, directory / MODEL_FILE, self.tensor_type)
            projector_type = "f32" if self.tensor_type == "f32" else "f16"
            self._run_script(model_directory, directory / PROJECTOR_FILE, projector_type, "--mmproj")
        write_json(directory / GGUF_MANIFEST_FILE, {"weights": weights_digest})

    def _edit_metadata(self, model_directory: Path, weights_digest: str) -> None:
        template_path = model_directory / "chat_template.jinja"
        chat_template = template_path.read_text(encoding="utf-8") if template_path.exists() else ""
        write_text(template_path, format_weights_comment(weights_digest) + chat_template)
        processor_path = model_directory / "processor_config.json"
        processor_config = read_json_object(processor_path)
        processor_config["image_processor"] |= self._format.get_processor_overrides()
        write_json(processor_path, processor_config)

    def _run_script(self, model_directory: Path, output_path: Path, tensor_type: str, *flags: str) -> None:
        command: list[str | Path] = [sys.executable, self.script_path, model_directory, "--outfile", output_path]
        command += ["--outtype", tensor_type, f"--model-name={self._model_name}", *flags]
        completed = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if completed.returncode or not output_path.is_file():
            cause = "\n".join(completed.stderr.strip().splitlines()[-MAX_ERROR_LINES:])
            raise InputError(
                f"{self.script_path} did not write {output_path.name} (exit status {completed.returncode}):\n{cause}"
            )
