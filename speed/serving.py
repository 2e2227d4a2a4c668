"""Measure the throughput, latency and memory growth of `detinfuse serve`, with local clients.

    python speed/serving.py TABLE [--images 12] [--requests 2000] [RECIPE FLAGS]

Throughput is compared with `test` on the questions in TABLE. Memory growth is measured with a tiny random model and a
distinct synthetic image per request. Set --images or --requests to 0 to skip that part.
"""

import argparse
import io
import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import synthetic_mix
from chat_client import ChatClient, start_detinfuse_server
from measurement import measure_detinfuse, read_jsonl, read_manifest_entry, sum_compute_seconds, write_tiny_llava
from PIL import Image

CLIENT_COUNT = 16
LATENCY_IMAGE_COUNT = 3
MEMORY_SAMPLE_COUNT = 8


def compare_with_test(table_path: Path, image_count: int, flags: list[object], directory: Path) -> None:
    """Print the time of `test` and of `serve` on the same questions, both with a cold cache."""
    run_directory = directory / "test"
    test_flags = ["--benchmark", f"custom={table_path}", "--testing.limit", image_count, "--out", run_directory]
    measure_detinfuse("test", *flags, *test_flags, cache_directory=directory / "test_cache")
    test_seconds = sum_compute_seconds(read_manifest_entry(run_directory, "test"))
    predictions = read_jsonl(run_directory / "predictions/custom.jsonl")
    images = [(table_path.parent / prediction["image"]).read_bytes() for prediction in predictions]
    prompts = [prediction["prompt"] for prediction in predictions]

    with start_detinfuse_server(flags, directory / "server_cache") as client:
        start_time = time.perf_counter()
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            answers = list(pool.map(client.ask_question, images, prompts))
        serve_seconds = time.perf_counter() - start_time
        match_count = sum(answer == prediction["text"] for answer, prediction in zip(answers, predictions, strict=True))
        print(f"{len(prompts)} questions: test {test_seconds:.1f} s, serve {serve_seconds:.1f} s")
        print(f"Identical answers: {match_count}")
        distinct_images = list(dict.fromkeys(images))
        measure_latency(client, distinct_images[:LATENCY_IMAGE_COUNT], instruction=prompts[0].splitlines()[-1])


def measure_latency(client: ChatClient, images: list[bytes], instruction: str) -> None:
    """Print the median latency of the first and of the second question on an image."""
    latencies: dict[str, list[float]] = {"Is there a cat?": [], "How many people are there?": []}
    for image in images:
        for question, seconds in latencies.items():
            start_time = time.perf_counter()
            # The extra byte changes the image's hash, so that its first question misses the server's caches.
            client.ask_question(image + b"\0", f"{question}\n{instruction}")
            seconds.append(time.perf_counter() - start_time)
    first_seconds, second_seconds = map(statistics.median, latencies.values())
    print(f"Latency: first question {first_seconds:.2f} s, second question {second_seconds:.2f} s")


def count_files(directory: Path) -> int:
    return sum(path.is_file() for path in directory.rglob("*"))


def measure_memory_growth(request_count: int, directory: Path) -> None:
    """Print the server's resident memory at regular intervals, and the number of files that it added to the cache."""

    def send_distinct_image(index: int) -> str:
        encoded_image = io.BytesIO()
        Image.frombytes("RGB", (4, 4), index.to_bytes(4) * 12).resize((320, 240)).save(encoded_image, "PNG")
        return client.ask_question(encoded_image.getvalue(), f"Is there a {index % 7}?", max_tokens=4)

    flags = ["--config", "smolvlm_tfi", *write_tiny_llava(directory), *synthetic_mix.DETECTOR_FLAGS]
    cache_directory = directory / "memory_cache"
    interval = max(request_count // MEMORY_SAMPLE_COUNT, 1)
    with start_detinfuse_server(flags, cache_directory) as client, ThreadPoolExecutor(CLIENT_COUNT) as pool:
        initial_file_count = count_files(cache_directory)
        for start, end in itertools.pairwise(range(0, request_count + 1, interval)):
            list(pool.map(send_distinct_image, range(start, end)))
            print(f"After {end:,} requests: {psutil.Process(client.server_pid).memory_info().rss / 1e6:.0f} MB")
        print(f"Files added to the cache: {count_files(cache_directory) - initial_file_count}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--images", type=int, default=12, help="the number of TABLE's images to use")
    parser.add_argument("--requests", type=int, default=2000, help="the number of requests for measuring memory")
    arguments, recipe_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.images:
            flags = list(recipe_flags or ["--config", "smolvlm_tfi"])
            compare_with_test(arguments.table.absolute(), arguments.images, flags, Path(directory))
        if arguments.requests:
            measure_memory_growth(arguments.requests, Path(directory))


if __name__ == "__main__":
    main()
