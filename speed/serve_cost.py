"""Measure the CPU seconds and the memory of `detinfuse serve`, alone or in front of llama-server, on one thread.

Usage:
    python speed/serve_cost.py TABLE --run RUN_OR_EXPORT --out ANSWERS.jsonl [--image_count N]

The table's questions are sent one at a time, as `detinfuse test` words them, and `detinfuse score` reads the answers.
For a GGUF export, the llama-server on PATH is started too, and its cost is included. The costs per image and
per question are those of the questions that the tuned model answers.
"""

import argparse
import base64
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
from chat_client import ChatClient, start_detinfuse_server
from llama_cpp_server import connect_to_server, find_free_port
from measurement import write_jsonl

from detinfuse.backends.hub import GGUF_MANIFEST_FILE
from detinfuse.backends.llama_server import MODEL_FILE, PROJECTOR_FILE
from detinfuse.config.schema import TestingConfig
from detinfuse.data.examples import Example
from detinfuse.inference.datasets import open_datasets
from detinfuse.inference.prediction import MODEL, TUNED

LONG_QUESTION = "Describe this image in detail."
LONG_ANSWER_TOKENS = 128
LONG_ANSWER_COUNT = 2


@contextmanager
def start_servers(run: Path) -> Iterator[list[ChatClient]]:
    """Yield a client of each server. The last is `detinfuse serve`."""
    with ExitStack() as stack:
        clients = []
        flags: list[object] = ["--run", run]
        if (run / GGUF_MANIFEST_FILE).exists():
            port = find_free_port()
            command = ["llama-server", "--model", run / MODEL_FILE, "--mmproj", run / PROJECTOR_FILE]
            command += f"--port {port} --threads 1 --parallel 1 --ctx-size 4096 --cache-ram 0".split()
            clients.append(stack.enter_context(connect_to_server(command, port)))
            flags += ["--model.endpoint.url", f"http://127.0.0.1:{port}"]
        cache_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield [*clients, stack.enter_context(start_detinfuse_server(flags, cache_directory))]


def read_cpu_seconds(clients: list[ChatClient]) -> list[float]:
    return [sum(psutil.Process(client.server_pid).cpu_times()[:2]) for client in clients]


def send_example(clients: list[ChatClient], example: Example, max_tokens: int) -> tuple[Any, list[float]]:
    """Return the completion, and the CPU seconds that it took in each server."""
    assert example.image
    url = f"data:image/jpeg;base64,{base64.b64encode(Path(example.image.path).read_bytes()).decode()}"
    first_content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": example.turns[0]}]
    messages: Any = [{"role": "system", "content": example.system}] if example.system else []
    for index, content in enumerate([first_content, *example.turns[1:]]):
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    start_seconds = read_cpu_seconds(clients)
    completion = clients[-1].api.chat.completions.create(model="", messages=messages, max_tokens=max_tokens)
    return completion, [stop - start for start, stop in zip(start_seconds, read_cpu_seconds(clients), strict=True)]


def measure_token_seconds(clients: list[ChatClient], example: Example) -> tuple[int, float]:
    """Return the tokens of a long answer after its first, and their CPU seconds. The first request fills the caches."""
    example = Example(example.image, (LONG_QUESTION,))
    send_example(clients, example, 1)
    _, first_seconds = send_example(clients, example, 1)
    completion, seconds = send_example(clients, example, LONG_ANSWER_TOKENS)
    return completion.usage.completion_tokens - 1, sum(seconds) - sum(first_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the JSONL file of answers")
    parser.add_argument("--image_count", type=int, help="use only the table's first images")
    arguments = parser.parse_args()
    [dataset] = open_datasets([f"custom={arguments.table}"], TestingConfig())
    questions_by_image = defaultdict(list)
    for question, example in zip(dataset.questions, dataset.examples, strict=True):
        questions_by_image[example.image].append((question, example))

    os.environ["OMP_NUM_THREADS"] = "1"
    records = []
    long_answers = []
    with start_servers(arguments.run) as clients:
        for questions in list(questions_by_image.values())[: arguments.image_count]:
            for index, (question, example) in enumerate(questions):
                completion, seconds = send_example(clients, example, dataset.max_new_tokens)
                record = {"question_id": question.id, "text": completion.choices[0].message.content}
                record |= {"answered_by": completion.answered_by, "confidence": completion.confidence}
                records.append(record | {"is_new_image": index == 0, "cpu_seconds": seconds})
            if len(long_answers) < LONG_ANSWER_COUNT:
                long_answers.append(measure_token_seconds(clients, example))
            write_jsonl(arguments.out, records)
        peak_gb = [round(client.read_peak_gb(), 2) for client in clients]

    token_count, token_seconds = map(sum, zip(*long_answers, strict=True))
    for label, is_new_image in (("new image", True), ("further question", False)):
        costs = [
            sum(record["cpu_seconds"])
            for record in records
            if record["is_new_image"] == is_new_image and record["answered_by"] in (TUNED, MODEL)
        ]
        if costs:
            print(f"CPU seconds per {label}: {statistics.median(costs):.3f}, the median of {len(costs)}")
    if token_count:
        print(f"CPU seconds per token: {token_seconds / token_count:.4f}, the mean of {token_count}")
    print(f"Peak GB of each server: {peak_gb}")


if __name__ == "__main__":
    main()
