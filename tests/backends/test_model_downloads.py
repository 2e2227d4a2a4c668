"""Downloads and the hub's cache, against a hub that is simulated in this process."""

import hashlib
import re
from pathlib import Path

import httpx2
import psutil
import pytest
import torch
import transformers
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from detinfuse.backends.hub import find_model
from detinfuse.backends.pretrained import load_pretrained
from detinfuse.utils import InputError

REPOSITORY = "owner/model"
COMMIT = "c0ffee00" * 5


class FakeHub:
    """Serves `files` as one repository, and records the requests."""

    def __init__(self):
        self.files = {}
        self.requests = []
        self.downloads = []
        self.is_reachable = True

    def publish_directory(self, directory):
        self.files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}

    def handle_request(self, request):
        path = request.url.path
        self.requests.append(path)
        if not self.is_reachable:
            raise httpx2.ConnectError("network is unreachable")
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in self.files.items()}
        if re.search(r"/tree/[^/]+$", path):
            entries = [
                {"type": "file", "path": name, "size": len(self.files[name]), "oid": hashes[name]} for name in hashes
            ]
            return httpx2.Response(200, json=entries)
        if path.startswith("/api/") and "/tree/" not in path:
            return httpx2.Response(200, json={"id": REPOSITORY, "sha": COMMIT})
        name = path.split("/", 5)[-1]
        if name not in self.files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if request.method == "GET":
            self.downloads.append(name)
        return httpx2.Response(200, headers={"ETag": hashes[name], "X-Repo-Commit": COMMIT}, content=self.files[name])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake_hub = FakeHub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(fake_hub.handle_request)))
    yield fake_hub
    set_client_factory(default_client_factory)


@pytest.mark.parametrize(
    ("name", "loaders"),
    [
        ("owl_vit", ["AutoModel"]),
        ("owl_vit", ["AutoModel", "AutoTokenizer"]),
        ("owl_vit", ["AutoModel", "AutoImageProcessor"]),
        ("owl_vit", ["AutoProcessor", "AutoConfig"]),
        ("language_model", ["AutoModelForCausalLM"]),
        ("qwen", ["AutoModelForImageTextToText", "AutoImageProcessor"]),
    ],
)
def test_missing_files_of_a_partially_cached_model_are_downloaded(hub, model, name, loaders):
    hub.publish_directory(model(name))
    for loader in loaders:
        getattr(transformers, loader).from_pretrained(REPOSITORY)

    snapshot = find_model(REPOSITORY).fetch_directory()

    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == hub.files
    assert hub.downloads.count("model.safetensors") == 1
    hub.requests.clear()
    assert find_model(REPOSITORY).fetch_directory() == snapshot
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "loaders"),
    [
        ("owl_vit", ["AutoModel", "AutoProcessor"]),
        ("language_model", ["AutoModelForCausalLM", "AutoTokenizer"]),
        ("llava", ["AutoModelForImageTextToText", "AutoProcessor"]),
    ],
)
def test_a_fully_cached_model_opens_no_connection(hub, model, name, loaders):
    hub.publish_directory(model(name))
    hub.files["eval_results.json"] = b"{}"
    for loader in loaders:
        getattr(transformers, loader).from_pretrained(REPOSITORY)
    hub.requests.clear()

    assert (find_model(REPOSITORY).fetch_directory() / "model.safetensors").exists()
    assert hub.requests == []


def test_an_interrupted_download_is_completed(hub, model):
    hub.publish_directory(model("qwen"))
    (find_model(REPOSITORY).fetch_directory() / "chat_template.jinja").unlink()
    assert (find_model(REPOSITORY).fetch_directory() / "chat_template.jinja").exists()


def test_a_partial_cache_without_a_network_reports_the_missing_components(hub, model, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.publish_directory(model("owl_vit"))
    transformers.AutoModel.from_pretrained(REPOSITORY)
    hub.is_reachable = False
    with pytest.raises(InputError, match=f"{REPOSITORY}: the cache lacks its image processor and tokenizer"):
        find_model(REPOSITORY).fetch_directory()


@pytest.mark.parametrize("checkpoint_format", ["safetensors", "shards", "pytorch"])
def test_weights_are_downloaded_in_one_format(hub, model, checkpoint_format):
    network = transformers.CLIPModel.from_pretrained(model("clip"))
    network.save_pretrained("published", max_shard_size="1MB" if checkpoint_format == "shards" else "1GB")
    torch.save(network.state_dict(), "published/pytorch_model.bin")
    if checkpoint_format == "pytorch":
        Path("published/model.safetensors").unlink()
    expected_files = sorted(path.name for path in Path("published").glob("model*.safetensors")) or ["pytorch_model.bin"]
    hub.publish_directory("published")
    hub.files["open_clip_model.safetensors"] = b"the same weights, for another library"

    snapshot = find_model(REPOSITORY).fetch_directory()

    assert sorted(name for name in hub.downloads if not name.endswith(".json")) == expected_files
    loaded_network = load_pretrained(transformers.CLIPModel, snapshot, torch.float32)
    torch.testing.assert_close(loaded_network.state_dict(), network.state_dict())


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_loading_without_a_gpu_maps_no_file_and_matches_from_pretrained(model, has_generation_config, monkeypatch):
    network = transformers.AutoModelForCausalLM.from_pretrained(model("language_model"), dtype=torch.bfloat16)
    network.generation_config.repetition_penalty = 1.5
    network.save_pretrained("published", max_shard_size="20KB")
    if not has_generation_config:
        Path("published/generation_config.json").unlink()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    loaded_network = load_pretrained(transformers.AutoModelForCausalLM, Path("published"), torch.bfloat16)

    assert not [mapping for mapping in psutil.Process().memory_maps() if str(Path.cwd()) in mapping.path]
    expected_network = transformers.AutoModelForCausalLM.from_pretrained("published")
    torch.testing.assert_close(loaded_network.state_dict(), expected_network.state_dict(), atol=0, rtol=0)
    assert loaded_network.generation_config.to_dict() == expected_network.generation_config.to_dict()
