"""A run's directory and its manifest, `run.json`.

A run consists of parts: `fit`, `validate`, `test`, one `test/LABEL` for each benchmark, or `export`. The manifest
records each part's identity, that is, the settings, weights and data that determine its result. A command resumes a
part only if its identity is unchanged.
"""

import glob
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from detinfuse.config.sources import escape_interpolation, read_yaml
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.runs.migration import has_outdated_arbiter_test, migrate_manifest
from detinfuse.utils import InputError, format_list, is_first_rank
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.digests import hash_files
from detinfuse.utils.files import write_json
from detinfuse.utils.identity import describe_differences, find_differences, normalize_identity

RUN_FORMAT = 2
RUNS_DIRECTORY = Path("runs")
# Glob patterns of the files that each kind of part writes. None may exist before the part starts. `{}` is the label.
PART_FILE_PATTERNS = {
    "fit": ("checkpoints", "adapter", "descriptors.yaml", "detector.yaml", "skipped_*training.txt"),
    "validate": ("validation", "scores.json"),
    "test": ("test_config.yaml",),
    "test/": ("predictions/{}.jsonl*", "grades/{}.json", "submissions/{}.*"),
}
# Long enough for the data loader workers of a killed command to exit and release the lock.
LOCK_TIMEOUT_SECONDS = 6

# The identity of each part, by the part's name.
Identities = dict[str, dict[str, Any]]


def hash_adapter_files(directory: Path) -> str | None:
    """Return a hash of the PEFT adapter and any detection projectors in `directory`, or None if it has no adapter."""
    adapter_config_path = directory / "adapter_config.json"
    if not adapter_config_path.exists():
        return None
    paths = [adapter_config_path, directory / "adapter_model.safetensors", directory / "feeders.safetensors"]
    return hash_files(filter(Path.exists, paths))


class RunDirectory:
    """The directory of a run, a test or an export. It need not exist yet, and its files are read on each call."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_path = self.path / "config.yaml"
        self.scores_path = self.path / "scores.json"
        self.adapter_directory = self.path / "adapter"
        self.dvdet_weights_path = self.adapter_directory / "dvdet.safetensors"
        self._manifest_path = self.path / "run.json"

    def __fspath__(self) -> str:
        return str(self.path)

    def read_parts(self) -> dict[str, Any]:
        """Return the manifest's record of each part by name, in the current format, or {} without a manifest."""
        if not self._manifest_path.exists():
            return {}
        manifest = read_json_object(self._manifest_path)
        if manifest.get("format") not in range(1, RUN_FORMAT + 1):
            raise InputError(
                f"{self._manifest_path}: its format is {manifest.get('format')}, "
                f"but this release reads only formats 1 to {RUN_FORMAT}"
            )
        return migrate_manifest(manifest)

    def update_part(self, part: str, **fields: Any) -> None:
        """On rank 0, add `fields` to the manifest's record of `part`."""
        if is_first_rank():
            parts = self.read_parts()
            parts.setdefault(part, {}).update(fields)
            write_json(self._manifest_path, {"format": RUN_FORMAT, "parts": parts})

    def is_finished(self, part: str) -> bool:
        return self.read_parts().get(part, {}).get("finished", False)

    def get_identity(self, part: str) -> dict[str, Any]:
        """Return the stored identity of `part`, or {} if this run has no such part."""
        return self.read_parts().get(part, {}).get("identity") or {}

    def get_changed_keys(self, identities: Identities) -> set[str]:
        """Return the dotted keys in which `identities` differ from those of the parts that this run has."""
        stored_parts = self.read_parts().keys() & identities.keys()
        return {key for part in stored_parts for key in find_differences(self.get_identity(part), identities[part])}

    def is_export(self) -> bool:
        """Return whether this is an export. A directory with an unrelated or unreadable `run.json` is not."""
        with suppress(InputError, OSError, KeyError, TypeError):
            return "export" in self.read_parts()
        return False

    def has_trained_model(self) -> bool:
        """Return whether this is an export or the run of a `fit`, finished or not."""
        return not self.read_parts().keys().isdisjoint({"fit", "export"})

    def get_adapter_digest(self) -> str | None:
        """Return a hash of the vision-language model's trained weights in this run or export, or None without any."""
        return hash_adapter_files(self.adapter_directory if self.adapter_directory.is_dir() else self.path)

    def check_tested_weights(self, weights: str | None) -> None:
        """Raise `InputError` if this directory holds a trained model, and a test that writes here loads another one.

        The scores in a trained run's directory are reported as the scores of that run's model.

        Args:
            weights: The directory or hub ID that the test loads its weights from, or None if it loads none.
        """
        weight_directories = (self.path.resolve(), self.adapter_directory.resolve())
        loads_this_run = weights and Path(weights).expanduser().resolve() in weight_directories
        if self.has_trained_model() and not loads_this_run:
            raise InputError(
                f"{self.path} holds a trained model, but this test does not load its weights. Pass another --out"
            )

    def get_test_config_path(self) -> Path:
        """Return the path of a test's config. A test in a trained run must not overwrite the run's `config.yaml`."""
        return self.path / "test_config.yaml" if self.has_trained_model() else self.config_path

    def results(self) -> dict[str, Any]:
        """Return each benchmark's result in `scores.json` by label, or {} if there are no scores."""
        return read_json_object(self.scores_path)["benchmarks"] if self.scores_path.exists() else {}

    def list_tests(self) -> list["RunDirectory"]:
        """Return the directories with test scores, among this one and those under its `tests/`."""
        candidates = [self, *map(RunDirectory, sorted(self.path.glob("tests/*")))]
        return [candidate for candidate in candidates if "test" in candidate.read_parts() and candidate.results()]

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and lock it on rank 0. The operating system releases the lock of a killed process."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if is_first_rank():
                    stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=LOCK_TIMEOUT_SECONDS))
            except filelock.Timeout:
                raise InputError(f"{self.path}: another command is writing to this directory") from None
            except OSError as error:
                raise InputError(f"{self.path}: cannot be written ({error.strerror}). Pass another --out") from None
            yield

    @contextmanager
    def reserve_parts(self, identities: Identities) -> Iterator[None]:
        """Lock the directory for the duration of the block, and record the parts in `identities` in the manifest.

        Raises:
            InputError: One of the parts exists with another identity, or would overwrite files that it did not write.
        """
        with self.acquire_lock():
            parts = self.read_parts()
            if is_first_rank() and (conflicting_files := self._find_conflicting_files(parts, identities.keys())):
                raise InputError(
                    f"{self.path} already holds files that this command would overwrite "
                    f"({', '.join(conflicting_files)}). Pass another --out"
                )
            for part, identity in identities.items():
                if part in parts and (differences := describe_differences(parts[part]["identity"], identity)):
                    raise InputError(
                        f"{self.path} holds a {part} with other settings, weights or data:"
                        f"{format_list(differences, 10)}\nThe directory is unchanged. Pass another --out"
                    )
            for part, identity in identities.items():
                # A resumed `fit` records its identity again, which replaces any wildcards from a migration.
                is_resumed_fit = part == "fit" and not self.is_finished(part)
                if part not in parts or is_resumed_fit:
                    self.update_part(part, identity=normalize_identity(identity))
            yield

    def _find_conflicting_files(self, parts: dict[str, Any], requested_parts: Collection[str]) -> list[str]:
        """Return the existing files that the `requested_parts` that are not among `parts` would overwrite."""
        new_parts = set(requested_parts) - parts.keys()
        patterns = []
        if not parts or "fit" in new_parts:
            patterns += [self.config_path.name, self.scores_path.name]
        for part in new_parts:
            kind, slash, label = part.partition("/")
            patterns += [pattern.format(label) for pattern in PART_FILE_PATTERNS[kind + slash]]
        return sorted(str(path.relative_to(self.path)) for pattern in patterns for path in self.path.glob(pattern))


def select_run_directory(
    parent: Path,
    name: str,
    identities: Identities,
    defaults: dict[str, Any],
    any_name: bool = False,
    is_resumable: Callable[[RunDirectory], bool] | None = None,
) -> RunDirectory:
    """Return the run under `parent` that has these `identities`, or else a new directory `NAME-HASH`.

    Args:
        defaults: Config sections that do not affect these parts' results, but that later commands inherit from the
            run. An existing run must have the same values.
        any_name: Search every run under `parent`, and not only those whose name starts with `name`.
        is_resumable: Accepts a run with other identities, if no run has exactly these.
    """

    def has_identities(run: RunDirectory) -> bool:
        return identities.keys() <= run.read_parts().keys() and not run.get_changed_keys(identities)

    manifest_paths = sorted(parent.glob("*/run.json" if any_name else f"{glob.escape(name)}-*/run.json"))
    runs = [RunDirectory(manifest_path.parent) for manifest_path in manifest_paths]
    predicates = [has_identities, is_resumable] if is_resumable else [has_identities]
    for is_match in predicates:
        for run in runs:
            with suppress(InputError, OSError):
                is_outdated = "test" in identities and has_outdated_arbiter_test(run.read_parts())
                if not is_outdated and is_match(run) and _has_defaults(run, defaults):
                    return run
    return RunDirectory(parent / f"{name}-{compute_fingerprint([identities, defaults])[:8]}")


def _has_defaults(run: RunDirectory, defaults: dict[str, Any]) -> bool:
    """Return whether the run's saved config agrees with `defaults` in every setting that both have."""
    if not (defaults and run.config_path.exists()):
        return True
    return _has_equal_common_keys(read_yaml(run.config_path).values, escape_interpolation(defaults))


def _has_equal_common_keys(saved: Any, expected: Any) -> bool:
    """Compare nested dicts. A section differs from a single value, such as a format's name or null."""
    # A later release can pin more arguments of a detector, which has a third key, but not those of a user's class.
    if isinstance(saved, dict) and isinstance(expected, dict) and expected.keys() != {"class_path", "init_args"}:
        return all(_has_equal_common_keys(saved[name], expected[name]) for name in saved.keys() & expected.keys())
    return saved == expected


def find_latest_run() -> RunDirectory | None:
    """Return the run under `runs/` that `fit` wrote to last, excluding the arms of studies, or None without any."""
    runs = [RunDirectory(manifest_path.parent) for manifest_path in RUNS_DIRECTORY.glob("*/run.json")]
    trained_runs = [run for run in runs if "fit" in run.read_parts()]
    standalone_runs = [run for run in trained_runs if not run.read_parts()["fit"].get("for_study")]
    if trained_runs and not standalone_runs:
        raise InputError(f"The runs under {RUNS_DIRECTORY}/ are all arms of studies. Select one with --run DIR")
    return max(standalone_runs, key=_get_modification_time, default=None)


def _get_modification_time(run: RunDirectory) -> float:
    path = run.config_path if run.config_path.exists() else run.path
    return path.stat().st_mtime
