"""An export's README: usage instructions, its detectors and its test scores."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detinfuse.backends.llama_server import format_server_command
from detinfuse.backends.quantization import get_bitsandbytes_options
from detinfuse.benchmarks import NAMES, get_benchmark_class
from detinfuse.config.components import ClassConfig
from detinfuse.config.schema import Config
from detinfuse.data.detections import Detections
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.detection.weight_digests import have_weights_changed
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.families.llava import Llava
from detinfuse.models.generation_config import get_required_overrides
from detinfuse.models.prompts.format_factory import build_text_format
from detinfuse.runs.answer_source import uses_run_adapter
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.local_paths import redact_path
from detinfuse.runs.migration import get_scorer_version
from detinfuse.runs.training_images import format_overlap_notes
from detinfuse.tools.export.bundling import BASE_MODEL_DIRECTORY
from detinfuse.utils.nested import get_nested_value, map_strings
from detinfuse.utils.table import Table, format_number

CARD_TEMPLATE = """---
library_name: {library}
pipeline_tag: image-text-to-text
tags: [detinfuse]
---

# {base_model}, tuned with detection infusion

This directory contains {content}. The base model's licence applies.
`detinfuse ask IMAGE QUESTION --run EXPORT_DIRECTORY{endpoint_flag}` runs the detectors in `config.yaml` and then the
model.{arbiter}

{settings}
{usage}
## Scores

{scores}"""

TRANSFORMERS_USAGE = """## In transformers

`detections` below is the `prompt` field of `detinfuse detect IMAGE --run EXPORT_DIRECTORY --json`, such as:

    {example}
{evidence}{int8_note}
```python
from transformers import AutoModelForImageTextToText, AutoProcessor{quantization_code}

processor = AutoProcessor.from_pretrained(EXPORT_DIRECTORY{processor_options})
model = AutoModelForImageTextToText.from_pretrained({weights_path}, dtype="{dtype}"{model_options}){load_adapter}
content = [{{"type": "image", "image": image}}, {{"type": "text", "text": (detections + "\\n" + question).lstrip()}}]
options = {{"tokenize": True, "return_dict": True, "return_tensors": "pt", "enable_thinking": False}}
inputs = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True, **options)
print(processor.decode(model.generate(**inputs, {generate_options}, max_new_tokens=64)[0]))
```
"""
LLAMA_CPP_USAGE = """## In llama.cpp

```sh
{server_command} --port 8080
detinfuse serve --run EXPORT_DIRECTORY --model.endpoint.url http://127.0.0.1:8080
```

Send requests to `detinfuse serve`. llama-server alone does not add the detections that the model was trained with.
The scores below are those of the run, before its conversion to GGUF.
"""

ARBITER_NOTE = """
For the question types selected in `arbiter.json`, detinfuse answers from the detected boxes instead of the model.
The scores below include these answers, which the model alone does not give."""
MERGED_ARBITER_NOTE = " They also include answers of the untrained model, which merged weights cannot give."
INT8_NOTE = """
transformers also quantizes the activations of an int8 model, so its answers can differ from detinfuse's.
"""
QUANTIZATION_CODE = """, BitsAndBytesConfig

quantization = BitsAndBytesConfig({arguments})"""
EVIDENCE_NOTE = """
The model also expects a line of evidence before a question that mentions a class, such as "Found: 1 cat (left, top)."
It is the `evidence` field of `detinfuse detect IMAGE --run EXPORT_DIRECTORY --question QUESTION --json`. Append it to
`detections` as a further line.
"""


def build_model_card(config: Config, run: RunDirectory, family: ModelFamily, is_merged: bool, dtype: str) -> str:
    """Return the Markdown text of the README.

    Args:
        run: The exported run, whose tests provide the scores.
        is_merged: Whether the export has merged weights instead of an adapter.
        dtype: The name of the torch dtype in which the example code loads the model.
    """
    is_gguf = config.model.format == "gguf"
    arbiter_note = ""
    if config.arbiter:
        arbiter_note = ARBITER_NOTE + MERGED_ARBITER_NOTE if is_merged else ARBITER_NOTE
    if is_gguf:
        library, content = "gguf", "merged weights in GGUF"
        usage = LLAMA_CPP_USAGE.format(server_command=format_server_command("EXPORT_DIRECTORY"))
    else:
        library, content = "peft", "a LoRA adapter"
        if is_merged:
            library, content = "transformers", "merged weights, in fp32 because bf16 would round off small updates"
        usage = _format_transformers_usage(config, family, is_merged, dtype)
    score_table = Table(["Benchmark", "Score", "Questions", "Detectors"], list(_iter_score_rows(run, config)))
    return CARD_TEMPLATE.format(
        library=library,
        base_model=Path(config.model.name).name,
        content=content,
        endpoint_flag=" --model.endpoint.url URL" if is_gguf else "",
        arbiter=arbiter_note,
        settings=_build_settings_table(config, family).to_markdown(),
        usage=usage,
        scores=score_table.to_markdown() if score_table.rows else "It has not been tested.\n",
    )


def _format_transformers_usage(config: Config, family: ModelFamily, is_merged: bool, dtype: str) -> str:
    # transformers finds a base model on the Hub through the adapter's config, but not one bundled in a subdirectory.
    has_bundled_base = Path(config.model.name).is_absolute() and not is_merged
    generation_overrides = get_required_overrides(family.generation_config, family.stop_token_ids)
    example_detections = Detections(["cat"], [0.9], [[0.1, 0.2, 0.5, 0.8]])
    return TRANSFORMERS_USAGE.format(
        example=build_text_format(config.detection.format).format_objects(example_detections, None),
        evidence=EVIDENCE_NOTE if config.detection.evidence else "",
        processor_options=', backend="pil"' if isinstance(family, Llava) else "",
        weights_path=f'f"{{EXPORT_DIRECTORY}}/{BASE_MODEL_DIRECTORY}"' if has_bundled_base else "EXPORT_DIRECTORY",
        dtype=dtype,
        int8_note=INT8_NOTE if config.model.quantization == "int8" else "",
        quantization_code=_format_quantization_code(config.model.quantization, family, dtype),
        model_options=", quantization_config=quantization" if config.model.quantization else "",
        load_adapter="\nmodel.load_adapter(EXPORT_DIRECTORY)" if has_bundled_base else "",
        generate_options=_format_arguments(generation_overrides),
    )


def _format_arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _format_quantization_code(method: str | None, family: ModelFamily, dtype: str) -> str:
    if not method:
        return ""
    options = get_bitsandbytes_options(method, family.block_linear_pattern)
    if method == "nf4":
        options["bnb_4bit_compute_dtype"] = dtype
    return QUANTIZATION_CODE.format(arguments=_format_arguments(options))


def _build_settings_table(config: Config, family: ModelFamily) -> Table:
    rows = [
        [kind, _describe_detector(detector.class_path, detector.init_args, detector.threshold)]
        for kind, detector in config.detection.get_detector_configs().items()
    ]
    if isinstance(config.detection.format, ClassConfig):
        rows.append(["text format", f"{config.detection.format.class_path}, whose module is not included"])
    rows.append(["coordinate frame", config.detection.frame])
    rows.append(["trained with detections", str(config.detection.in_training)])
    rows.append(["instruction for a short answer", family.short_instruction or SHORT_ANSWER_INSTRUCTION])
    return Table(["Setting", "Value"], rows)


def _describe_detector(class_path: str, init_args: dict[str, Any], threshold: float | None) -> str:
    """Return a detector's class name, arguments and threshold. A local path is reduced to its file name."""
    public_args = map_strings(init_args, lambda text: Path(text).name if redact_path(text) != text else text)
    parts = [class_path.rpartition(".")[2]]
    parts += [f"{name} {value}" for name, value in public_args.items() if value and "revision" not in name]
    if threshold is not None:
        parts.append(f"above {threshold}")
    return ", ".join(parts)


def _iter_score_rows(run: RunDirectory, config: Config) -> Iterator[list[str]]:
    """Yield a table row for each result of the run's trained adapter, with the detectors that the test used."""
    for test in run.list_tests():
        if not uses_run_adapter(test, run) or _uses_other_detector_weights(test, config):
            continue
        quantization = get_nested_value(test.get_identity("test"), "model.quantization")
        for label, result in test.results().items():
            detector_descriptions = []
            for detector in result["detectors"].values():
                init_args = {name: value for name, value in detector.items() if name not in ("class", "threshold")}
                detector_descriptions.append(_describe_detector(detector["class"], init_args, detector["threshold"]))
            score = _format_score(result) + (f" ({quantization} base weights)" if quantization else "")
            yield [label, score, str(result["n"]), "; ".join(detector_descriptions) or "none"]


def _format_score(result: dict[str, Any]) -> str:
    notes = ["partial"] if result["partial"] else []
    notes += format_overlap_notes(result)
    name = result["benchmark"]
    if name in NAMES and get_scorer_version(result) < get_benchmark_class(name).scorer_version:
        notes.append("by an earlier release's scorer")
    return format_number(result["score"]) + "".join(f" ({note})" for note in notes)


def _uses_other_detector_weights(test: RunDirectory, config: Config) -> bool:
    """Return whether `test` used a detector of the same class as the exported one, but with other local weights."""
    recorded_detectors = test.get_identity("test")["detection"]
    return any(
        get_nested_value(recorded_detectors, f"{kind}.class") == detector.class_path.rpartition(".")[2]
        and have_weights_changed(detector, kind, recorded_detectors[kind])
        for kind, detector in config.detection.get_detector_configs().items()
    )
