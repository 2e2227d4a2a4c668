"""Benchmark the detection pass and the image encoding pass against their models alone, with random weights.

    python speed/gpu_image_passes.py          on one GPU; needs no network and no data
    python speed/gpu_image_passes.py --tiny   checks the same steps on a CPU; its timings are meaningless

A pass reads JPEG files and writes the cache. The model alone runs on inputs that are already on the device, so its
throughput is the limit of the pass.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from gpu_workload import create_random_model, read_clock, write_model_config, write_random_images

from detinfuse.backends import feature_cache
from detinfuse.config.model import ModelConfig
from detinfuse.config.schema import Config
from detinfuse.data.images import ImageInfo, load_image, require_images
from detinfuse.detection import TransformersDetector, cached_detector
from detinfuse.models.builder import ModelBuilder
from detinfuse.utils.device import configure_allocator
from detinfuse.utils.distributed import DistributedContext

IMAGE_COUNT = 2000
# Without workers, the pass is timed on this fraction of the images.
SINGLE_PROCESS_FRACTION = 0.1
MODEL_BATCH_COUNT = 10


def measure_pass(
    name: str,
    images: Sequence[ImageInfo],
    run_pass: Callable[[Sequence[ImageInfo], DistributedContext], None],
    run_model_batch: Callable[[], Any],
    batch_size: int,
    device: str,
) -> dict[str, Any]:
    """Return the images per second of the model alone, and of the pass with the default workers and with none."""

    def measure_throughput(function: Callable[[], Any], image_count: int) -> float:
        start_time = read_clock(device)
        function()
        return round(image_count / (read_clock(device) - start_time), 1)

    run_model_batch()
    model_throughput = measure_throughput(
        lambda: [run_model_batch() for _ in range(MODEL_BATCH_COUNT)], MODEL_BATCH_COUNT * batch_size
    )
    split_index = round(SINGLE_PROCESS_FRACTION * len(images))
    single_process_throughput = measure_throughput(
        lambda: run_pass(images[:split_index], DistributedContext(device, worker_count=0)), split_index
    )
    throughput = measure_throughput(
        lambda: run_pass(images[split_index:], DistributedContext(device)), len(images) - split_index
    )
    return {
        "workload": name,
        "images_per_second": throughput,
        "without_workers": single_process_throughput,
        "model_alone": model_throughput,
    }


def measure_detection(directory: Path, images: Sequence[ImageInfo], device: str) -> dict[str, Any]:
    """Measure DETR with a ResNet-50 backbone. On a CPU, the images are resized to 64 pixels instead of 800."""
    transformers.DetrForObjectDetection(transformers.DetrConfig(num_labels=91)).save_pretrained(directory)
    size = {"shortest_edge": 64 if device == "cpu" else 800, "longest_edge": 1333}
    transformers.DetrImageProcessor(size=size).save_pretrained(directory)
    detector = cached_detector.CachedDetector(TransformersDetector(model=str(directory)), threshold=0.5)
    loaded_detector: Any = detector.load(device)
    batch_size = 1 if device == "cpu" else cached_detector.GPU_BATCH_SIZE
    pixel_values = loaded_detector.create_preprocessor()(load_image(images[0].path))["pixel_values"]
    pixel_values = pixel_values.repeat(batch_size, 1, 1, 1).to(device, memory_format=torch.channels_last)

    def run_pass(pass_images: Sequence[ImageInfo], distributed: DistributedContext) -> None:
        detector.populate_cache([(image, "") for image in pass_images], distributed)

    run_model_batch = torch.inference_mode()(lambda: loaded_detector._model(pixel_values=pixel_values))
    return measure_pass("Detection", images, run_pass, run_model_batch, batch_size, device)


def measure_encoding(directory: Path, images: Sequence[ImageInfo], device: str) -> dict[str, Any]:
    """Measure LLaVA-1.5's vision encoder and projector."""
    write_model_config(directory, tiny=device == "cpu", layer_count=1)
    builder = ModelBuilder(Config(model=ModelConfig(name=str(directory)), feature_store_gb=20), device)
    vlm = builder.attach_adapters(create_random_model(directory, device))
    batch_size = 1 if device == "cpu" else feature_cache.GPU_BATCH_SIZE
    pixels = [builder.family.preprocess_image(load_image(images[0].path)).to(device)] * batch_size

    def run_pass(pass_images: Sequence[ImageInfo], distributed: DistributedContext) -> None:
        vlm.cache_image_features(pass_images, builder.feature_cache, distributed)

    return measure_pass("Image encoding", images, run_pass, lambda: vlm.encode_images(pixels), batch_size, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="use small inputs and a tiny encoder on a CPU")
    tiny = parser.parse_args().tiny
    device = "cpu" if tiny else "cuda"
    configure_allocator()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ["DETINFUSE_CACHE"] = str(directory / "cache")
        paths = [directory / f"images/{index}.jpg" for index in range(10 if tiny else IMAGE_COUNT)]
        write_random_images(paths)
        images = require_images(paths)
        print(json.dumps(measure_detection(directory / "detr", images, device)), flush=True)
        print(json.dumps(measure_encoding(directory / "llava", images, device)), flush=True)


if __name__ == "__main__":
    main()
