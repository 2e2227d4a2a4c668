"""Export of a trained run as a directory that detinfuse can load, and also transformers or llama.cpp."""

import shutil
from pathlib import Path

from detinfuse.backends.pretrained import suppress_transformers_output
from detinfuse.backends.quantization import Quantization, copy_dequantized_weights
from detinfuse.config.schema import Config
from detinfuse.data.tables.json_files import read_json_object
from detinfuse.datamodules.provenance import find_training_images
from detinfuse.inference.arbitration.arbiter import ARBITER_FILE
from detinfuse.models.adapters import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, TRAINED_WITH_FILE
from detinfuse.models.builder import DTYPES, ModelBuilder
from detinfuse.models.pinning import pin_config
from detinfuse.models.prompts.known_classes import KNOWN_CLASSES_FILE, find_known_classes_file
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.local_paths import redact_path
from detinfuse.runs.saved_config import read_saved_config
from detinfuse.runs.trust import trust_classes
from detinfuse.tools.export.bundling import BASE_MODEL_DIRECTORY, export_detector, write_export_config
from detinfuse.tools.export.gguf import GgufConverter, GgufOptions
from detinfuse.tools.export.model_card import build_model_card
from detinfuse.utils import InputError
from detinfuse.utils.files import create_directory_atomically, write_json, write_text
from detinfuse.utils.nested import get_nested_value, map_strings, replace_nested


def export_run(
    config: Config, run: RunDirectory, output_directory: Path, is_merged: bool, gguf: GgufOptions | None = None
) -> None:
    """Export the vision-language model or the detector that `run` trained.

    Args:
        config: The run's config, with any overrides.
        output_directory: Must be absent or empty. It is created atomically.
        is_merged: Whether to save the complete weights with the adapter merged in, instead of the PEFT adapter.
        gguf: If set, the weights are merged and converted to GGUF.
    """
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise InputError(f"{output_directory} is not empty. Pass a new directory as --out")
    if config.dvdet and run.dvdet_weights_path.exists():
        if gguf:
            raise InputError(f"--format gguf needs a vision-language model, but {run.path} trained a detector")
        with create_directory_atomically(output_directory) as temporary_directory:
            export_detector(pin_config(config, with_model=False), run, temporary_directory)
        return
    if not config.model.adapter:
        raise InputError(f"{run.path} contains no adapter to export")
    if config.detection.feeding != "text":
        raise InputError(
            f"Cannot export a run with detection.feeding {config.detection.feeding}: transformers cannot feed "
            "detections as vectors. Pass the run directory itself as --run to the other commands"
        )
    trained_quantization = get_nested_value(run.get_identity("fit"), "model.quantization")
    if gguf and config.model.quantization not in (None, trained_quantization):
        raise InputError(f"model.quantization {config.model.quantization} does not apply to GGUF. Use --gguf_type")
    is_merged = is_merged or gguf is not None
    if config.model.vision_tower and not is_merged:
        raise InputError(
            "This model was assembled from model.vision_tower and a language model, so no base model can load its "
            "adapter. Add --merged"
        )
    config = pin_config(config, with_detectors=config.detection.in_testing)
    builder = ModelBuilder(config, "cpu")
    converter = GgufConverter(gguf, builder.family) if gguf else None
    with create_directory_atomically(output_directory) as temporary_directory:
        _export_model(config, builder, run, temporary_directory, is_merged, converter)
    # The user who exported these detectors has approved them, so this machine loads them without confirmation.
    trust_classes(read_saved_config(RunDirectory(output_directory)).values)


def _export_model(
    config: Config,
    builder: ModelBuilder,
    run: RunDirectory,
    directory: Path,
    is_merged: bool,
    converter: GgufConverter | None,
) -> None:
    fit_identity = run.get_identity("fit")
    training_precision = get_nested_value(fit_identity, "model.precision")
    if is_merged:
        configured_precision = "bf16" if config.model.precision == "bf16" else "fp32"
        config = replace_nested(config, {"model.precision": "fp32"})
        # LoRA is merged into the dequantized weights that it was trained on. Quantizing the sum again would round the
        # update. Any other `model.quantization` applies when the export is loaded.
        base_quantization = None
        if config.model.quantization == get_nested_value(fit_identity, "model.quantization"):
            base_quantization = builder.quantization
            config = replace_nested(config, {"model.quantization": None})
        _save_merged_model(config, training_precision or configured_precision, base_quantization, directory)
    else:
        _copy_adapter(builder, directory)
    if converter:
        converter.convert_directory(directory)
        config = replace_nested(config, {"model.format": "gguf"})
    if config.arbiter and builder.adapter and (builder.adapter.directory / ARBITER_FILE).exists():
        shutil.copy(builder.adapter.directory / ARBITER_FILE, directory)
    # A bundled detector has a separate record of its training images.
    find_training_images(config, with_model=True, with_detectors=False).save_to(directory)
    known_classes_path = find_known_classes_file(config)
    if known_classes_path:
        content = read_json_object(known_classes_path)
        write_json(directory / KNOWN_CLASSES_FILE, {key: content.get(key) for key in ("classes", "detector")})
    dtype = "bfloat16" if training_precision == "bf16" and not is_merged else "float32"
    write_text(directory / "README.md", build_model_card(config, run, builder.family, is_merged, dtype))
    write_export_config(config, directory, with_base_model=not is_merged)
    detection_identity = map_strings(fit_identity.get("detection", {}), redact_path)
    RunDirectory(directory).update_part("export", merged=is_merged, identity={"detection": detection_identity})


def _copy_adapter(builder: ModelBuilder, directory: Path) -> None:
    """Copy the PEFT adapter to `directory`, and save the processor beside it."""
    assert builder.adapter
    for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, TRAINED_WITH_FILE):
        if (builder.adapter.directory / name).exists():
            shutil.copy(builder.adapter.directory / name, directory)
    if builder.family.source.is_local:
        adapter_config = read_json_object(directory / ADAPTER_CONFIG_FILE)
        adapter_config["base_model_name_or_path"] = BASE_MODEL_DIRECTORY
        write_json(directory / ADAPTER_CONFIG_FILE, adapter_config)
    builder.family.build_processor(None).save_pretrained(directory)


@suppress_transformers_output()
def _save_merged_model(
    config: Config, training_precision: str, base_quantization: Quantization | None, directory: Path
) -> None:
    """Save the merged weights in fp32, because bf16 would round small LoRA updates to zero.

    Args:
        config: A config with `model.precision` fp32.
        training_precision: The base weights are rounded to this precision before merging, as they were in training.
        base_quantization: The base weights are also quantized and dequantized before merging.
    """
    builder = ModelBuilder(replace_nested(config, {"arbiter": None, "model.quantization": None}), "cpu")
    dtype = DTYPES[training_precision]
    network = builder.family.load_network(dtype)
    if base_quantization:
        # A model that was loaded with quantization would not be saved with its checkpoint's parameter names.
        copy_dequantized_weights(builder.family.load_network(dtype, base_quantization), network)
    vlm = builder.attach_adapters(network.float())
    if builder.family.shares_prefix:
        # The tree attention function is not available outside detinfuse.
        vlm.language_model.set_attn_implementation("sdpa")
    write_json(directory / TRAINED_WITH_FILE, {"detection": builder.get_training_requirements()["detection"]})
    builder.family.build_processor(vlm.network).save_pretrained(directory)
    builder.family.save_network(vlm.network, directory)
    # `save_pretrained` updates the top-level dtype, but the sub-configs keep the dtype in which they were loaded.
    model_config = read_json_object(directory / "config.json")
    for sub_config in model_config.values():
        if isinstance(sub_config, dict) and "dtype" in sub_config:
            sub_config["dtype"] = "float32"
    write_json(directory / "config.json", model_config)
