"""Detection and image encoding in batches and loader workers give the results of one image at a time."""

import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from colour_detector import ColourDetector
from fake_cuda import use_fake_cuda
from PIL import Image

from detinfuse.backends.feature_cache import FeatureCache
from detinfuse.backends.loader_workers import resolve_worker_count
from detinfuse.data.images import load_image, require_images
from detinfuse.detection import Detections, GroundingDino, OwlVit, Picture, TransformersDetector
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|CUDA is not available|worker processes)")

QUESTIONS = ["Is there a car?", "Is there a red cup or a dog?"]


@pytest.fixture
def images():
    """Return seven images of random pixels, in two aspect ratios."""
    generator = np.random.default_rng(0)
    paths = [f"{index}.png" for index in range(7)]
    for index, path in enumerate(paths):
        pixels = generator.integers(0, 256, (4, 4 + 2 * (index % 2), 3), np.uint8)
        Image.fromarray(pixels.repeat(16, 0).repeat(16, 1)).save(path)
    return require_images(paths)


@pytest.fixture(scope="module")
def yolos_directory(tmp_path_factory):
    """Return a small random closed-set detector, whose input has the image's aspect ratio."""
    directory = tmp_path_factory.mktemp("yolos")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.YolosConfig(**sizes, image_size=[64, 96], num_detection_tokens=5, initializer_range=0.3)
    torch.manual_seed(0)
    transformers.YolosForObjectDetection(config).save_pretrained(directory)
    transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained(directory)
    return str(directory)


@pytest.fixture(params=["closed_set", "owl_vit", "grounding_dino", "custom"])
def detector(request, model, yolos_directory):
    if request.param == "closed_set":
        detector = TransformersDetector(yolos_directory)
        detector.wants_vectors = True
        return detector
    if request.param == "custom":
        return ColourDetector()
    return {"owl_vit": OwlVit, "grounding_dino": GroundingDino}[request.param](model(request.param))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_gpu_batches_give_the_boxes_of_single_images(detector, images, worker_count, monkeypatch):
    monkeypatch.setattr("detinfuse.detection.cached_detector.GPU_BATCH_SIZE", 3)
    monkeypatch.setattr("detinfuse.utils.distributed.ITEMS_PER_SHARD", 5)
    requests = [(image, question) for image in images for question in QUESTIONS]
    cached_detector = CachedDetector(detector, 0)
    with use_fake_cuda():
        context = DistributedContext("cuda", worker_count=worker_count)
        cached_detector.populate_cache(requests[4:7], context._replace(worker_count=0))
        cached_detector.populate_cache(requests, context)

    detector.load("cpu")
    distinct_boxes = set()
    for image, question in requests:
        [expected] = detector.detect([Picture(load_image(image.path), image.path, detector.phrases(question) or ())])
        expected = Detections.from_bytes(expected.to_bytes())
        actual = cached_detector.get_unfiltered_detections(image, question)
        assert actual.labels == expected.labels
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-4)
        if detector.wants_vectors:
            np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-2)
        distinct_boxes.add(actual.boxes.tobytes())
    assert len(distinct_boxes) > 1


def test_the_main_process_neither_decodes_nor_preprocesses(images, yolos_directory, monkeypatch):
    main_pid = os.getpid()
    preprocess = transformers.YolosImageProcessor.preprocess

    def preprocess_in_worker(*arguments, **options):
        assert os.getpid() != main_pid
        return preprocess(*arguments, **options)

    cached_detector = CachedDetector(TransformersDetector(yolos_directory), 0)
    # A spawned worker receives the preprocessor as a pickle, which must not contain the weights.
    assert len(pickle.dumps(cached_detector.load("cpu").create_preprocessor())) < 5000
    monkeypatch.setattr(transformers.YolosImageProcessor, "preprocess", preprocess_in_worker)
    random_state = torch.get_rng_state()
    cached_detector.populate_cache(((image, "") for image in images), DistributedContext("cpu", worker_count=2))
    assert all(cached_detector.get_unfiltered_detections(image) for image in images)
    assert torch.equal(torch.get_rng_state(), random_state)


class RelabelingDetector(TransformersDetector):
    def detect(self, inputs):
        return [
            detections.rename_labels(dict.fromkeys(detections.labels, "thing")) for detections in super().detect(inputs)
        ]


def test_workers_respect_a_subclass_that_overrides_detect(images, yolos_directory):
    cached_detector = CachedDetector(RelabelingDetector(yolos_directory), 0)
    cached_detector.populate_cache(((image, "") for image in images), DistributedContext("cpu", worker_count=2))
    assert set(cached_detector.get_unfiltered_detections(images[0]).labels) == {"thing"}


def load_pixels(image):
    return torch.from_numpy(np.array(load_image(image.path)))


def encode_pixels(batch):
    return [{"mean": pixels.float().mean((0, 1))} for pixels in batch]


@pytest.mark.parametrize(("device", "worker_count"), [("cpu", 0), ("cuda", 0), ("cuda", 2)])
def test_each_image_gets_its_own_features_on_two_ranks(images, device, worker_count, monkeypatch):
    monkeypatch.setattr("detinfuse.backends.feature_cache.GPU_BATCH_SIZE", 2)
    monkeypatch.setattr("detinfuse.utils.distributed.ITEMS_PER_SHARD", 3)
    cache = FeatureCache({}, 1)
    cache.populate_cache(images[2:3], encode_pixels, DistributedContext("cpu"), load_pixels)
    for rank in range(2):
        context = DistributedContext(device, rank, world_size=2, worker_count=worker_count)
        cache.populate_cache(images, encode_pixels, context, load_pixels)
    for image in images:
        expected = np.asarray(Image.open(image.path)).mean((0, 1))
        np.testing.assert_allclose(cache.get_features(image)["mean"], expected, rtol=1e-5)


def test_background_writes_stop_at_the_size_limit(images, monkeypatch):
    monkeypatch.setattr("detinfuse.backends.feature_cache.GPU_BATCH_SIZE", 2)
    # Each image's features take 12 bytes.
    cache = FeatureCache({}, 40e-9)
    cache.populate_cache(images, encode_pixels, DistributedContext("cuda", worker_count=2), load_pixels)
    assert [bool(cache.get_features(image)) for image in images] == [True] * 3 + [False] * 4
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("stage", ["detection", "encoding"])
def test_a_workers_error_has_one_line_and_stops_the_workers(images, yolos_directory, stage):
    Path(images[4].path).write_bytes(b"corrupt")
    context = DistributedContext("cpu", worker_count=2)
    with pytest.raises(InputError) as error:
        if stage == "detection":
            cached_detector = CachedDetector(TransformersDetector(yolos_directory), 0)
            cached_detector.populate_cache(((image, "") for image in images), context)
        else:
            FeatureCache({}, 1).populate_cache(images, encode_pixels, context, load_pixels)
    assert str(error.value) == f"{images[4].path}: the image was modified after it was hashed. Run the command again"
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("requested_count", "device", "image_count", "expected"),
    [
        (None, "cpu", 10_000, 0),
        (None, "cuda", 20, 0),
        (None, "cuda:1", 10_000, 6),
        (0, "cuda", 10_000, 0),
        (4, "cpu", 3, 3),
    ],
)
def test_resolve_worker_count(monkeypatch, requested_count, device, image_count, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 24)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert resolve_worker_count(requested_count, device, image_count) == expected
