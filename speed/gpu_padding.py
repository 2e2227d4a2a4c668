"""Count the padding of fixed-length micro-batches on the synthetic mix, with LLaVA-1.5-7B's prompts."""

import argparse
import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import synthetic_mix
from gpu_workload import write_model_config
from measurement import write_jsonl
from PIL import Image

import detinfuse
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.models.memory_budget import MAX_GPU_MICRO_BATCH_TOKENS

BATCH_SIZE = 128


def create_datamodule(directory: Path, step_count: int) -> VlmDataModule:
    """Write the records of `step_count` steps with small, distinct images, and run the constant detector on them."""
    write_model_config(directory / "model", tiny=False)
    records = list(synthetic_mix.generate_records(1.05 * step_count * BATCH_SIZE / synthetic_mix.RECORD_COUNT))
    for index, name in enumerate(sorted({record["image"] for record in records if "image" in record})):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (16, 16), index).save(directory / name, "PNG")
    settings = {
        "model": {"name": str(directory / "model"), "compile": True},
        "detection": {"objects": {"class_path": synthetic_mix.DETECTOR_FLAGS[1]}},
        "training": {
            "data": [str(write_jsonl(directory / "mix.json", [records]))],
            "batch_size": BATCH_SIZE,
            "micro_batch_tokens": MAX_GPU_MICRO_BATCH_TOKENS,
        },
    }
    datamodule = VlmDataModule(detinfuse.load_config(write_jsonl(directory / "recipe.yaml", [settings])))
    datamodule.setup("fit")
    return datamodule


def count_tokens(datamodule: VlmDataModule, step_count: int, world_size: int) -> dict[str, float]:
    """Return the percentages of the first rank's computed tokens that are padding, and that run eagerly."""
    collator = datamodule.create_train_collator()
    collator.world_size = world_size
    counts: Counter[str] = Counter()
    for step in range(step_count):
        for micro_batch in collator(step).micro_batches:
            counts["computed"] += micro_batch.padded_length or micro_batch.token_count
            if micro_batch.padded_length:
                counts["padding"] += micro_batch.padded_length - micro_batch.token_count
            else:
                counts["eager"] += micro_batch.token_count
    percentages = {
        f"{name}_percent": round(100 * counts[name] / counts["computed"], 2) for name in ("padding", "eager")
    }
    return {"ranks": world_size, "tokens_per_step": counts["computed"] // step_count} | percentages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="the number of optimizer steps (default: 20)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DETINFUSE_CACHE"] = f"{directory}/cache"
        datamodule = create_datamodule(Path(directory), arguments.steps)
        for world_size in (1, 4, 8):
            print(json.dumps(count_tokens(datamodule, arguments.steps, world_size)), flush=True)


if __name__ == "__main__":
    main()
