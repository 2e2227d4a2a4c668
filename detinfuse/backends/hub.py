"""Locating a model's files, in a local directory or in the Hugging Face cache, and downloading missing ones."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detinfuse.utils import InputError
from detinfuse.utils.digests import hash_files

logger = logging.getLogger(__name__)

# Python files are excluded, because loading a model must not run its author's code.
METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.yml"]
# Vicuna and CLIP are published only as `pytorch_model.bin`, which transformers reads with `weights_only=True`.
WEIGHT_PATTERNS = ["*.safetensors", "*.onnx", "pytorch_model*.bin"]
# In order of preference. Each may be split into shards, which `NAME.index.json` lists.
CHECKPOINT_NAMES = ["model.safetensors", "pytorch_model.bin", "inference.onnx"]
# In a GGUF export, this file identifies the weights, which only llama-server loads.
GGUF_MANIFEST_FILE = "gguf.json"

IMAGE_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
CHAT_TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json"]
# The first of these makes the others unnecessary.
VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt", "vocab.json", "merges.txt"]
# Loading reads each of these that a repository has.
LOADED_FILES = [
    "generation_config.json",
    "inference.yml",
    "tokenizer_config.json",
    *IMAGE_PROCESSOR_FILES,
    *CHAT_TEMPLATE_FILES,
]


@dataclass(frozen=True)
class ModelSource:
    """A model at one revision.

    Attributes:
        name: A hub ID, or the absolute path of a local directory.
        revision: The hub's commit hash, or the hash of the directory's files.
    """

    name: str
    revision: str

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def cache_key(self) -> str:
        """An identifier of the weights that does not depend on their path."""
        return self.revision if self.is_local else f"{self.name}@{self.revision}"

    def fetch_directory(self, with_weights: bool = True) -> Path:
        """Return the model's directory, after downloading missing files. If all are cached, open no connection.

        Args:
            with_weights: If False, only the config, tokenizer and processor files are required.
        """
        if self.is_local:
            return Path(self.name)
        snapshot = _find_cached_snapshot(self.name, self.revision)
        if not (snapshot and _has_weights(snapshot) and _has_metadata(self.name, snapshot)):
            snapshot = _download_metadata(self.name, self.revision)
        if with_weights and not _has_weights(snapshot):
            _download_weights(self.name, snapshot)
        return snapshot


def list_model_files(directory: Path) -> list[Path]:
    """Return the metadata and weight files in `directory`, sorted."""
    return sorted(path for pattern in METADATA_PATTERNS + WEIGHT_PATTERNS for path in directory.glob(pattern))


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Pin a hub ID or a local directory to a revision, without downloading its weights."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        if not (_has_weights(directory) or (directory / GGUF_MANIFEST_FILE).exists()):
            raise InputError(f"{name}: the directory has no model weights. Expected {' or '.join(CHECKPOINT_NAMES)}")
        return ModelSource(str(directory.resolve()), hash_files(list_model_files(directory)))
    if directory.is_absolute() or name.startswith("."):
        raise InputError(f"{name}: there is no such model directory")
    snapshot = _find_cached_snapshot(name, revision) or _download_metadata(name, revision)
    return ModelSource(name, snapshot.name)


def list_checkpoint_files(directory: Path, checkpoint_name: str) -> list[Path]:
    """Return the file `checkpoint_name` or all of its shards, or an empty list if any is missing from `directory`."""
    if (directory / checkpoint_name).exists():
        return [directory / checkpoint_name]
    index_path = directory / f"{checkpoint_name}.index.json"
    if not index_path.exists():
        return []
    shard_paths = [directory / shard_name for shard_name in _read_shard_names(index_path)]
    return shard_paths if all(path.exists() for path in shard_paths) else []


def _has_weights(directory: Path) -> bool:
    return any(list_checkpoint_files(directory, checkpoint_name) for checkpoint_name in CHECKPOINT_NAMES)


def _read_shard_names(index_path: Path) -> list[str]:
    return sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))


def _get_cached_listing(name: str, snapshot: Path) -> set[str] | None:
    """Return the repository's file names, if `snapshot_download` has cached them. `from_pretrained` does not."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {file.path for file in get_cached_repo_tree(name, revision=snapshot.name)}
    except CachedRepoTreeNotFoundError:
        return None


def _has_metadata(name: str, snapshot: Path) -> bool:
    """Return, without opening a connection, whether all of the processor's and the tokenizer's files are cached."""
    listing = _get_cached_listing(name, snapshot)
    if listing is None:
        return not _list_missing_components(name, snapshot)
    vocabulary_files = ["tokenizer.json"] if "tokenizer.json" in listing else VOCABULARY_FILES
    return all((snapshot / file).exists() for file in listing.intersection(LOADED_FILES + vocabulary_files))


def _list_missing_components(name: str, snapshot: Path) -> list[str]:
    """List the components that `config.json` implies, and that are neither cached nor known to be absent."""
    from huggingface_hub import try_to_load_from_cache

    if (snapshot / "inference.yml").exists() or not (snapshot / "config.json").exists():
        return []
    config = json.loads((snapshot / "config.json").read_bytes())
    takes_images = "vision_config" in config or "vocab_size" not in config
    takes_text = "text_config" in config or "vocab_size" in config
    components = {}
    if takes_images:
        components["image processor"] = IMAGE_PROCESSOR_FILES
    if takes_text:
        components["tokenizer"] = VOCABULARY_FILES
    if takes_images and (snapshot / "generation_config.json").exists():
        components["chat template"] = CHAT_TEMPLATE_FILES

    missing_components = []
    for component, files in components.items():
        # Each entry is a path if the file is cached, None if it is unknown, or else a sentinel for "does not exist".
        entries = [try_to_load_from_cache(name, file, revision=snapshot.name) for file in files]
        is_cached = any(isinstance(entry, str) for entry in entries)
        if not is_cached and None in entries:
            missing_components.append(component)
    return missing_components


def _download_metadata(name: str, revision: str | None) -> Path:
    from huggingface_hub.utils import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    # Index files are skipped, because transformers would follow the index of a format whose shards are not cached.
    snapshot = _download_files(name, revision, METADATA_PATTERNS, ["*.index.json"], tqdm_class=DisabledProgressBar)
    # Without a connection and without a cached listing, `snapshot_download` returns whatever is cached.
    if _get_cached_listing(name, snapshot) is None:
        # A chat template can also be in `tokenizer_config.json`.
        missing_components = [part for part in _list_missing_components(name, snapshot) if part != "chat template"]
        if missing_components:
            raise InputError(
                f"{name}: the cache lacks its {' and '.join(missing_components)}, and the hub cannot be reached"
            )
    return snapshot


def _download_weights(name: str, snapshot: Path) -> None:
    """Download one checkpoint. A repository can hold the same weights in several formats."""
    listing = _get_cached_listing(name, snapshot)
    if listing is None:
        raise InputError(f"{name}: the cache lacks its weights, and the hub cannot be reached")
    logger.info(f"Downloading {name}")
    for checkpoint_name in CHECKPOINT_NAMES:
        if checkpoint_name in listing:
            _download_files(name, snapshot.name, [checkpoint_name])
            return
        index_name = f"{checkpoint_name}.index.json"
        if index_name in listing:
            _download_files(name, snapshot.name, [index_name])
            _download_files(name, snapshot.name, _read_shard_names(snapshot / index_name))
            return
    raise InputError(f"{name}: the repository has none of {', '.join(CHECKPOINT_NAMES)}")


def _find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "inference.yml"):
        try:
            path = try_to_load_from_cache(name, file, revision=revision)
        except ValueError:
            raise InputError(f"{name}: neither a directory nor a valid model ID on the Hugging Face hub") from None
        if isinstance(path, str):
            return Path(path).parent
    return None


def _download_files(
    name: str, revision: str | None, patterns: list[str], ignore_patterns: list[str] | None = None, **options: Any
) -> Path:
    """Download the repository's top-level files that match `patterns`, and return the snapshot's directory."""
    from huggingface_hub import snapshot_download

    options |= {"allow_patterns": patterns, "ignore_patterns": ["*/*", *(ignore_patterns or [])]}
    try:
        return Path(snapshot_download(name, revision=revision, **options))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{name}: not a directory, and it cannot be downloaded from the hub ({cause})") from None
