"""A benchmark client for OpenAI-compatible servers, so that detinfuse and llama.cpp get identical requests."""

import base64
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
from measurement import build_detinfuse_command, build_environment


class ChatClient:
    """Sends questions to the server at `base_url`, whose local process ID is `server_pid`.

    The `measure_` methods take rows with an `image` path and a `prompt`, and return `seconds`, `answers` and `peak_gb`.
    """

    def __init__(self, base_url: str, server_pid: int) -> None:
        self.api = openai.OpenAI(base_url=base_url, api_key="none", max_retries=0)
        self.server_pid = server_pid

    def send_request(self, image: bytes, question: str, max_tokens: int, **options: Any) -> Any:
        url = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        return self.api.chat.completions.create(
            model="", messages=messages, max_tokens=max_tokens, temperature=0, **options
        )

    def ask_question(self, image: bytes, question: str, max_tokens: int = 128) -> str:
        return self.send_request(image, question, max_tokens).choices[0].message.content.strip()

    def read_peak_gb(self) -> float:
        """Return the peak resident memory of the server process."""
        status = Path(f"/proc/{self.server_pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e9

    def measure_throughput(self, rows: Sequence[dict[str, Any]], client_count: int, max_tokens: int) -> dict[str, Any]:
        """Answer `rows` concurrently. One client asks all questions on an image, so the server can reuse its prefix."""
        indices_by_image = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_image[row["image"]].append(index)
        answers = [""] * len(rows)

        def ask_about_image(image_path: str) -> None:
            for index in indices_by_image[image_path]:
                answers[index] = self.ask_question(Path(image_path).read_bytes(), rows[index]["prompt"], max_tokens)

        start_time = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            list(pool.map(ask_about_image, indices_by_image))
        return {"seconds": time.perf_counter() - start_time, "answers": answers, "peak_gb": self.read_peak_gb()}

    def measure_decoding(self, rows: Sequence[dict[str, Any]], max_tokens: int) -> dict[str, Any]:
        """Stream one answer at a time. `seconds` is per 1,000 tokens, and excludes the time to the first token."""
        seconds = 0.0
        token_count = 0
        answers = []
        for row in rows:
            image = Path(row["image"]).read_bytes()
            stream = self.send_request(
                image, row["prompt"], max_tokens, stream=True, stream_options={"include_usage": True}
            )
            timed_chunks = [(time.perf_counter(), chunk) for chunk in stream]
            _, usage_chunk = timed_chunks.pop()
            timed_texts = [(timestamp, chunk.choices[0].delta.content) for timestamp, chunk in timed_chunks]
            first_token_time = next(timestamp for timestamp, text in timed_texts if text)
            seconds += timed_texts[-1][0] - first_token_time
            token_count += usage_chunk.usage.completion_tokens - 1
            answers.append("".join(text for _, text in timed_texts if text).strip())
        return {"seconds": 1000 * seconds / token_count, "answers": answers, "peak_gb": self.read_peak_gb()}


@contextmanager
def start_detinfuse_server(flags: Sequence[object], cache_directory: Path) -> Iterator[ChatClient]:
    """Run `detinfuse serve` on a free local port, and yield a client once the weights are loaded."""
    command = build_detinfuse_command("serve", "--port", 0, *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=build_environment(cache_directory)) as server:
        try:
            base_url = server.stdout.readline().strip()
            if not base_url:
                raise RuntimeError(f"`detinfuse serve` exited with status {server.wait()} before printing its URL")
            yield ChatClient(base_url, server.pid)
        finally:
            server.kill()
