"""All handling of the runs, checkpoints and exports that older releases wrote, in formats 1 and 2.

A setting that a stored run lacks gets the value that was in effect when the run was created. Stored files are migrated
in memory, as they are read.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from detinfuse.config.sources import read_yaml
from detinfuse.data.instructions import replace_short_instruction
from detinfuse.utils.identity import ANY_VALUE
from detinfuse.utils.nested import flatten_dict, get_nested_value

# Runs of format 2 store the two keys of `classes.json`, "classes" and "detector", in this file instead.
FORMAT_2_KNOWN_CLASSES_FILE = "arbiter.json"
# A marker tensor in the checkpoints and weight files of a fine-tuned detector. See `was_trained_on_mirrored_views`.
UNMIRRORED_KEY = "is_unmirrored"

_FORMAT_2_MIN_SPLIT_IMAGES = 20
_STAGE_NAMES = ("pretraining", "training")


class RecordedTrainingData(NamedTuple):
    """The data of one training stage, as its run recorded it.

    Args:
        paths: The stage's `data` setting.
        image_root: The stage's `image_root` setting.
        images_digest: The hash of all the stage's images at the time of training.
    """

    paths: list[str]
    image_root: str | None
    images_digest: str


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Update the content of a `run.json` to the current format, in place, and return its `parts`."""
    parts = manifest["parts"]
    if manifest["format"] == 1:
        for part_name in parts.keys() & {"fit", "test"}:
            _migrate_format_1_identity(parts, part_name)
    _mark_outdated_arbiter_test(parts)
    return parts


def _migrate_format_1_identity(parts: dict[str, Any], part_name: str) -> None:
    """Add the keys that format 2 introduced to the identity of `parts[part_name]`.

    An unfinished `fit` gets `ANY_VALUE` wherever format 1 had a bug, so that it resumes with the fixed behaviour.
    """
    identity = parts[part_name]["identity"]
    is_unfinished_fit = part_name == "fit" and not parts[part_name].get("finished")
    for stage_name in identity.keys() & _STAGE_NAMES:
        if "dvdet" not in identity:
            identity[stage_name].setdefault("rehearsal", 0)
        identity[stage_name]["keep_best"] = False
    if part_name == "fit":
        identity.update(callbacks=ANY_VALUE, validation=ANY_VALUE)
    if "dvdet" in identity:
        identity["training"]["schedule"] = ANY_VALUE if is_unfinished_fit else "constant, at the first step's rate"

    detection = identity.get("detection", {})
    if "max_tokens" in detection:
        # Format 1 always dropped a sentence that was too long. Without such a sentence, `too_long` has no effect.
        depends_on_dropping = not is_unfinished_fit and _has_dropped_sentences(parts, part_name)
        detection["too_long"] = "drop" if depends_on_dropping else ANY_VALUE
    if is_unfinished_fit:
        for kind in detection.keys() & {"objects", "texts"}:
            detection[kind].setdefault("floor", ANY_VALUE)
            detection[kind].update(arguments=ANY_VALUE, class_names=ANY_VALUE)


def _has_dropped_sentences(parts: dict[str, Any], part_name: str) -> bool:
    """Return whether any stage of a `fit`, or any benchmark of a `test`, dropped a detection sentence."""
    if part_name == "fit":
        records = list(parts["fit"].values())
    else:
        records = [part for name, part in parts.items() if name.startswith("test/")]
    token_counts = [record["tokens"] for record in records if isinstance(record, dict) and "tokens" in record]
    return any(counts["over_limit"] + counts["gave_way"] > 0 for counts in token_counts)


def _mark_outdated_arbiter_test(parts: dict[str, Any]) -> None:
    """Mark a test that started under version 1 of the arbiter's rules, whose identity has no `known_classes`."""
    model_identity = get_nested_value(parts, "test.identity.model") or {}
    if "arbiter" in model_identity and "known_classes" not in model_identity:
        model_identity.update(arbiter=ANY_VALUE, known_classes=ANY_VALUE)
        parts["test"]["has_earlier_rules"] = True


def has_outdated_arbiter_test(parts: dict[str, Any]) -> bool:
    """Return whether the migrated `parts` hold a test that started under version 1 of the arbiter's rules.

    Such a test keeps its answers and resumes if `--out` names it. Without `--out`, a new test starts.
    """
    return bool(get_nested_value(parts, "test.has_earlier_rules"))


def find_overrun_step_keys(fit_identity: dict[str, Any], changed_keys: set[str], max_steps: int | None) -> set[str]:
    """Return the `changed_keys` that are step counts, and whose value in the stored `fit_identity` is `max_steps`.

    Older releases trained for `trainer.max_steps` steps even if `training.epochs` gave fewer. Such a run resumes with
    its original schedule.
    """
    stored_values = flatten_dict(fit_identity)
    step_keys = changed_keys & {"steps", "pretraining.steps", "training.steps"}
    return {key for key in step_keys if stored_values.get(key) == max_steps}


def migrate_config_values(values: dict[str, Any]) -> None:
    """Add the settings that an older `config.yaml` lacks and whose default differs from the old behaviour, in place."""
    values["model"].setdefault("short_instruction", None)
    # Only the paper's recipes set `model.billions`. In the other recipes, dropping a long sentence was a bug.
    values["detection"].setdefault("too_long", "drop" if values["model"].get("billions") else "shorten")


def read_recorded_training_data(config_path: Path, fit_identity: dict[str, Any]) -> list[RecordedTrainingData]:
    """Return the data of each stage of a run that stores no hashes of its training images, as in formats 1 and 2."""
    values = read_yaml(config_path).values
    records = []
    for stage_name in _STAGE_NAMES:
        if stage := values.get(stage_name):
            images_digest = get_nested_value(fit_identity, f"{stage_name}.data.images") or ""
            records.append(RecordedTrainingData(stage["data"], stage["image_root"], images_digest))
    return records


def was_split_in_format_2(has_splits: bool, image_count: int) -> bool:
    """Return whether a detector run of format 2, which has no record of its test images, took any from a label set.

    Args:
        has_splits: Whether the label set defines its own train and test splits.
        image_count: The number of images in the label set.
    """
    return has_splits or image_count >= _FORMAT_2_MIN_SPLIT_IMAGES


def migrate_state_dict_keys(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return `state_dict` with the current name of the module that was called `feeders`."""
    return {name.replace("feeders.", "detection_projectors."): tensor for name, tensor in state_dict.items()}


def was_trained_on_mirrored_views(tensor_names: Collection[str], prefix: str = "") -> bool:
    """Return whether a fine-tuned detector's weights are from an older release, which also used mirrored views."""
    return prefix + UNMIRRORED_KEY not in tensor_names


def iter_recorded_prompts(prompt: str, recorded_instructions: Iterable[str | None]) -> Iterator[str]:
    """Yield the forms that a benchmark's `prompt` can have in a predictions file.

    A test that started in format 1 or 2 recorded LLaVA's short-answer instruction, even if the model received another
    one. After it resumes, its file holds both forms.

    Args:
        recorded_instructions: The distinct `short_instruction` fields in the file. None is LLaVA's instruction.
    """
    for instruction in recorded_instructions:
        yield replace_short_instruction(prompt, instruction)


def get_scorer_version(result: Mapping[str, Any]) -> int:
    """Return the version of the scorer that computed a result in `scores.json`. Older results do not record it."""
    return result.get("scorer", 1)
