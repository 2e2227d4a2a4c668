"""A randomly initialized LLaVA-1.5-7B with synthetic data, shared by the GPU benchmarks."""

import gc
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import synthetic_mix
import tokenizers
import torch
import transformers
from measurement import write_jsonl
from PIL import Image

# The data has enough records for this many optimizer steps.
STEP_COUNT = 4
# As in POPE.
TEST_IMAGE_COUNT = 500
QUESTIONS_PER_IMAGE = 18
LAYER_COUNT = 32
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<image>"]
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
TINY_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_tokenizer(vocabulary_size: int) -> Any:
    """Return a tokenizer that maps each word and each punctuation mark to one token."""
    tokens = [*SPECIAL_TOKENS, *synthetic_mix.WORDS]
    tokens += [f"w{index}" for index in range(vocabulary_size - len(tokens))]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    token_pattern = tokenizers.Regex(r"[A-Za-z]+\d*|\S")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(token_pattern, "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<unk>", extra_special_tokens={"image_token": "<image>"}
    )


def write_model_config(directory: Path, tiny: bool, layer_count: int = LAYER_COUNT) -> None:
    """Write the config and the processor of LLaVA-1.5-7B or of a tiny LLaVA, with an empty weights file."""
    vocabulary_size = 128 if tiny else 32064
    image_size = 28 if tiny else 336
    text_sizes = TINY_SIZES if tiny else {"num_hidden_layers": layer_count}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**text_sizes, vocab_size=vocabulary_size),
        image_token_id=SPECIAL_TOKENS.index("<image>"),
    )
    if tiny:
        config.vision_config.update(TINY_SIZES | {"image_size": image_size})
    image_processor = transformers.LlavaImageProcessor(
        do_pad=True, size={"shortest_edge": image_size}, crop_size={"height": image_size, "width": image_size}
    )
    processor = transformers.LlavaProcessor(
        image_processor,
        build_tokenizer(vocabulary_size),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    processor.save_pretrained(directory)
    config.save_pretrained(directory)
    (directory / "model.safetensors").touch()


def create_random_model(model_directory: Path, device: str) -> Any:
    """Initialize the model directly on `device`, with the same weights on every call. It is in bf16 on a GPU."""
    gc.collect()
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(model_directory)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=DTYPES[device]).eval()
    # A special token is then never the most likely one, so every answer has the maximum length and is not empty.
    model.lm_head.weight.data[: len(SPECIAL_TOKENS)] = 0
    return model


def _write_random_image(path: Path, seed: int) -> None:
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (30, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(path)


def write_random_images(paths: Sequence[Path]) -> None:
    """Write different smooth noise to each path, at 640 × 480 pixels, which is COCO's most common size."""
    with ThreadPoolExecutor() as executor:
        list(executor.map(_write_random_image, paths, range(len(paths))))


def read_clock(device: str) -> float:
    """Wait for all queued work of `device`, and return the time in seconds."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class GpuWorkload:
    """Writes the model config, training records, POPE-style questions and images under `directory`.

    Args:
        tiny: Use a tiny model and little data, in fp32 on a CPU.
        layer_count: The depth of the language model, unless `tiny` is set.
    """

    def __init__(self, directory: Path, tiny: bool, layer_count: int = LAYER_COUNT) -> None:
        self.directory = directory
        self.device = "cpu" if tiny else "cuda"
        self.dtype = DTYPES[self.device]
        self.batch_size = 8 if tiny else 128
        self.model_directory = directory / "model"
        write_model_config(self.model_directory, tiny, layer_count)

        # The margin covers the rounding of each source's record count.
        mix_fraction = 1.05 * STEP_COUNT * self.batch_size / synthetic_mix.RECORD_COUNT
        self.records = list(synthetic_mix.generate_records(mix_fraction))
        self.records_path = write_jsonl(directory / "mix.json", [self.records])
        rng = np.random.default_rng(0)
        test_image_count = 2 if tiny else TEST_IMAGE_COUNT
        self.questions = [
            {"image": f"pope/{image_index}.jpg", "question": f"Is there a w{rng.integers(12)} in the image?"}
            for image_index in range(test_image_count)
            for _ in range(QUESTIONS_PER_IMAGE)
        ]
        self.questions_path = write_jsonl(directory / "pope.jsonl", self.questions)
        # Each has its own image, so that a batch limit of one token decodes them one at a time.
        self.long_questions = self.questions[::QUESTIONS_PER_IMAGE][:4]
        self.long_questions_path = write_jsonl(directory / "long.jsonl", self.long_questions)
        self.long_answer_tokens = 8 if tiny else 384
        image_paths = sorted({directory / row["image"] for row in self.records + self.questions if "image" in row})
        write_random_images(image_paths)

    def create_random_model(self) -> Any:
        return create_random_model(self.model_directory, self.device)

    def get_device_flags(self) -> list[object]:
        return ["--trainer.accelerator", self.device, "--trainer.devices", 1]

    def get_recipe_flags(self, recipe: str) -> list[object]:
        """Return the flags that run `recipe` with this model, the constant detector and no OCR."""
        detector_flags = ["--detection.texts", "null", *synthetic_mix.DETECTOR_FLAGS]
        # The recipe's size would fail the memory check on a small machine, and turn on checkpointing on a CPU.
        size_flags = ["--model.billions", "null"] if self.device == "cpu" else []
        return [
            "--config",
            recipe,
            "--model.name",
            self.model_directory,
            *size_flags,
            *detector_flags,
            *self.get_device_flags(),
        ]
