"""Fixtures shared by all tests. Helper functions are in `tests/support`."""

import gc
import json
import os
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hypothesis
import pytest
import yaml
from environment import ROOT, build_command
from scenes import make_conversation, write_lines, write_table

from detinfuse.utils.device import configure_allocator

TEST_DATA = os.environ.get("DETINFUSE_TEST_DATA") and Path(os.environ["DETINFUSE_TEST_DATA"]).absolute()

# pytest-xdist runs one worker per core, so each worker gets one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The inherited entries may hold dependencies, as they do under `speed/gpu_check.py`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
)
# The same thresholds as in `detinfuse.cli.main`. With the defaults, importing PyTorch triggers many collections.
gc.set_threshold(50_000, 20)
# `detinfuse.cli.main` also does this, but commands that run in the test process bypass it.
configure_allocator()
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="how many times to kill each of fit and test")


def pytest_collection_finish():
    """Exclude the imported modules' objects from later garbage collections."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path, monkeypatch):
    """Give each test a separate working directory, cache and detector log."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DETINFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DETECTOR_LOG", str(tmp_path / "detector.log"))


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """Undo ultralytics' `torch.set_num_threads`, which would oversubscribe the cores in all later tests of a worker."""
    import torch

    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def shared():
    """Return the directory of real test data, or skip the test if there is none."""
    if not TEST_DATA:
        pytest.skip("DETINFUSE_TEST_DATA is not set to a directory with goldens/ and photos/")
    return TEST_DATA


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function from a tiny model's name to its directory. Each model is written once per session."""
    import tiny_models

    root = tmp_path_factory.mktemp("models")
    return lambda name: str(tiny_models.build_model(name, root))


@pytest.fixture
def table(tmp_path):
    """Return the path of a question table on five synthetic images."""
    return write_table(tmp_path / "data")


def write_recipe(directory, model_directory, table):
    """Write `tiny.yaml` and `untrained.yaml`. They use fp32, so that answers are the same on every processor."""
    settings = {
        "model": {"name": model_directory, "precision": "fp32", "lora": {"rank": 4, "alpha": 8, "dropout": 0.0}},
        "detection": {"objects": {"class_path": "colour_detector.ColourDetector"}},
        "training": {"data": [str(table)], "batch_size": 4, "lora_lr": 0.01},
        "testing": {"benchmarks": [f"custom={table}"], "max_new_tokens": 6, "batch_tokens": 300},
        "trainer": {"accelerator": "cpu"},
    }
    (directory / "tiny.yaml").write_text(yaml.safe_dump(settings))
    (directory / "untrained.yaml").write_text(yaml.safe_dump({"base": "tiny.yaml", "training": None}))
    return directory / "tiny.yaml"


@pytest.fixture
def recipe(tmp_path, model, table):
    """Return the path of a recipe that fine-tunes the tiny LLaVA on `table`, with detections."""
    return write_recipe(tmp_path, model("llava"), table)


@pytest.fixture(scope="session")
def _session_run_directory(tmp_path_factory, model):
    from detinfuse.cli import run_command

    directory = tmp_path_factory.mktemp("session_run")
    recipe_path = write_recipe(directory, model("llava"), write_table(directory / "data"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETINFUSE_CACHE", str(directory / "cache"))
        patch.setenv("DETECTOR_LOG", str(directory / "detector.log"))
        run_command(["fit", "--config", str(recipe_path), "--out", str(directory / "run")])
    return directory


@pytest.fixture
def trained_run(_session_run_directory, tmp_path):
    """Copy a finished `fit` of `recipe`, trained once per session, to `run` and its cache to this test's cache.

    Its config names the session's copy of `table`, which a test must not modify.
    """
    shutil.copytree(_session_run_directory / "cache", tmp_path / "cache", dirs_exist_ok=True)
    return shutil.copytree(_session_run_directory / "run", tmp_path / "run")


@pytest.fixture
def untrained(recipe):
    """Return the path of `recipe` without its training stage."""
    return recipe.with_name("untrained.yaml")


@pytest.fixture
def rbi(recipe, model, table):
    """Return the path of a two-stage RBI recipe that connects the tiny CLIP to the tiny language model."""
    captions = write_lines(
        table.with_name("captions.json"),
        [[make_conversation(f"images/{index}.png", "<image>\nSay", f"A square {index}") for index in range(5)]],
    )
    first_stage = {
        "data": [str(captions)],
        "batch_size": 2,
        "lora_lr": None,
        "projector_lr": 0.01,
        "checkpoint_steps": 1,
    }
    settings = {"model": {"name": model("language_model"), "vision_tower": model("clip")}, "pretraining": first_stage}
    recipe.with_name("rbi.yaml").write_text(
        yaml.safe_dump({"base": recipe.name, "training.projector_lr": 0.001, **settings})
    )
    return recipe.with_name("rbi.yaml")


@pytest.fixture
def detected(tmp_path):
    """Return a function that lists the image files that `ColourDetector` has processed since its last call."""

    def pop_file_names():
        log = tmp_path / "detector.log"
        paths = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(Path(path).name for path in paths)

    return pop_file_names


@pytest.fixture
def before_step(monkeypatch):
    """Return a function that installs `hook(module)` to run before each training step."""
    from detinfuse.lightning_modules.vlm import VlmModule

    original_training_step = VlmModule.training_step

    def install_hook(hook):
        def training_step(self, batch, batch_idx):
            hook(self)
            return original_training_step(self, batch, batch_idx)

        monkeypatch.setattr(VlmModule, "training_step", training_step)

    return install_hook


@pytest.fixture
def rates():
    """Yield a list that records the first parameter group's learning rate at every optimizer step."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    learning_rates = []
    hook = register_optimizer_step_pre_hook(
        lambda optimizer, *_: learning_rates.append(optimizer.param_groups[0]["lr"])
    )
    yield learning_rates
    hook.remove()


@pytest.fixture
def offline(monkeypatch):
    """Yield a function that downloads the named models. Any later connection or DNS lookup fails the test."""
    from detinfuse.backends.hub import find_model

    attempts = []

    def disable_network(*model_names):
        for name in model_names:
            find_model(name).fetch_directory()
        monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
        monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))

    yield disable_network
    assert attempts == []


@pytest.fixture
def cli(capsys):
    """Return a function that runs a detinfuse command in this process, and returns its standard output."""
    from detinfuse.cli import run_command

    def run_in_process(*arguments):
        capsys.readouterr()
        run_command([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_in_process


@pytest.fixture
def process():
    """Return a function that runs a detinfuse command in a subprocess, and asserts that it fails only if `fails`."""

    def run_subprocess(*arguments, fails=False, **options):
        completed = subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=400, **options)
        assert bool(completed.returncode) == fails, completed.stderr
        return completed

    return run_subprocess


@pytest.fixture
def serve():
    """Yield a function that serves `respond(request) -> (status, headers, body)` on 127.0.0.1, and returns the URL."""
    servers = []

    def start_server(respond):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = respond(self)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        # `shutdown` blocks for up to `poll_interval` seconds.
        threading.Thread(target=servers[-1].serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start_server
    for server in servers:
        server.shutdown()


@pytest.fixture
def chat_server(serve):
    """Return a function that starts a mock OpenAI-compatible server, and returns its base URL.

    Its argument `reply(request_body)` returns one of:
    - a string: the assistant message;
    - an integer: an HTTP error status, with a message that echoes the Authorization header;
    - a dict with the key `error`: the body of a 400 response;
    - any other dict: the complete entry of `choices`.
    """

    def start_chat_server(reply):
        def handle_request(request):
            result = reply(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
            headers = {"Content-Type": "application/json", "retry-after-ms": "1"}
            if isinstance(result, int):
                error = {"message": f"refused {request.headers['Authorization']}"}
                return result, headers, json.dumps({"error": error}).encode()
            choice = result if isinstance(result, dict) else {"message": {"role": "assistant", "content": result}}
            if "error" in choice:
                return 400, headers, json.dumps(choice).encode()
            return 200, headers, json.dumps({"choices": [choice]}).encode()

        return f"{serve(handle_request)}/v1"

    return start_chat_server


@pytest.fixture
def page():
    """Yield a headless Chromium page that records its request URLs in `requested` and script errors in `errors`."""
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.requested = []
        page.errors = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", page.errors.append)
        yield page
        browser.close()
