"""Chat messages, and OpenAI's client for a server in this process."""

import base64

import openai
from fastapi.testclient import TestClient

from detinfuse.inference.serving.app import build_app
from detinfuse.inference.serving.completions import CompletionService


def to_png_data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def build_messages(image, question):
    """Return a conversation of one user message. `image` is a URL, or the `Path` of a PNG file to embed."""
    url = image if isinstance(image, str) else to_png_data_url(image.read_bytes())
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def join_deltas(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def make_http_client(assistant):
    return TestClient(build_app(CompletionService(assistant, "model"), ""), base_url="http://localhost")


def make_openai_client(assistant):
    http_client = make_http_client(assistant)
    return openai.OpenAI(base_url="http://localhost/v1", api_key="none", max_retries=0, http_client=http_client)
