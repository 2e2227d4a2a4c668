"""The views on which a detector's heads are trained and run, and merging their boxes."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from fake_cuda import use_fake_cuda
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenes import draw_scene

from detinfuse.config.dvdet import DvdetConfig, HeadConfig, HostConfig
from detinfuse.data.images import require_images
from detinfuse.detection.dvdet.serialization import (
    build_host,
    build_untrained_model,
    load_trained_model,
    save_dvdet_model,
)
from detinfuse.detection.dvdet.view_merging import HARD_NMS_RULES, MIN_PROPOSAL_COUNT, SOFT_NMS_RULES, merge_view_boxes
from detinfuse.detection.dvdet.view_selection import select_view_count
from detinfuse.detection.dvdet.views import BASE_VIEWS, TILE_VIEWS
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.distributed import DistributedContext

VIEWS = BASE_VIEWS + TILE_VIEWS


@given(st.sampled_from(VIEWS), st.integers(0, 85), st.integers(0, 85), st.integers(4, 15))
def test_transformed_box_aligns_with_the_cropped_object_in_every_view(view, left, top, size):
    image = Image.new("L", (200, 100))
    image.paste(255, (2 * left, top, 2 * (left + size), top + size))
    box = torch.tensor([[left, top, left + size, top + size]]) / 100
    view_box, is_visible = view.to_view_coordinates(box)
    if is_visible:
        expected_box = view.crop_image(image, 100).point(lambda value: 255 if value > 127 else 0).getbbox()
        assert (100 * view_box[0]).tolist() == pytest.approx(expected_box, abs=1.01)
    if view.contains_boxes(box):
        assert is_visible
        assert torch.allclose(view.to_image_coordinates(view_box), box, atol=1e-6)


@pytest.mark.parametrize("rules", [SOFT_NMS_RULES, HARD_NMS_RULES])
def test_object_truncated_by_tiles_merges_into_one_box(rules):
    ground_truth = torch.tensor([[0.45, 0.45, 0.55, 0.55], [0.3, 0.1, 0.95, 0.3], [0, 0.8, 0.1, 1]])
    transformed = [view.to_view_coordinates(ground_truth) for view in VIEWS]
    boxes, is_visible = map(torch.stack, zip(*transformed, strict=True))
    merged = merge_view_boxes(VIEWS, boxes, torch.where(is_visible[..., None], 0.8, 0.0), rules)
    torch.testing.assert_close(merged.boxes[merged.boxes[:, 0].argsort(descending=True)], ground_truth)
    assert merged.scores.tolist() == pytest.approx([0.8] * 3)

    # The first tile's truncated box now ends just before the tile's edge.
    boxes[2, 1, 2] -= 0.02
    view_scores = torch.tensor([0.8, 0.8, 0.7, 0.7, 0.7, 0.7]).view(6, 1, 1)
    merged = merge_view_boxes(VIEWS, boxes, torch.where(is_visible[..., None], view_scores, 0.0), rules)
    assert len(merged.scores) == 4
    assert (merged.scores > 0.35).sum() == 3

    assert not len(merge_view_boxes(VIEWS, boxes, torch.zeros(6, 3, 2), rules).boxes)


@pytest.mark.parametrize(("rules", "factor"), [(SOFT_NMS_RULES, math.exp(-(0.4**2) / 0.5)), (HARD_NMS_RULES, 1)])
def test_soft_nms_lowers_only_a_box_that_overlaps_a_better_one_of_its_class(rules, factor):
    # The second and the third box have an IoU of 0.4 with the first.
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.2, 0.5], [0.3, 0, 0.5, 0.5], [0.6, 0.6, 1, 1]]])
    scores = torch.tensor([[[0.9, 0], [0.8, 0], [0, 0.7], [0.6, 0]]])
    merged = merge_view_boxes(VIEWS[:1], boxes, scores, rules)
    assert merged.scores[merged.proposal_indices.argsort()].tolist() == pytest.approx([0.9, 0.8 * factor, 0.7, 0.6])


@pytest.mark.parametrize(("confident_count", "expected_count"), [(0, MIN_PROPOSAL_COUNT), (800, 800)])
def test_pruning_keeps_all_confident_proposals_and_the_best_of_the_others(confident_count, expected_count):
    corners = torch.cartesian_prod(torch.arange(30), torch.arange(30)) / 30
    boxes = torch.cat([corners, corners + 0.02], 1)[None]
    scores = torch.linspace(0.09, 0.03, 900)
    scores[:confident_count] = 0.5
    merged = merge_view_boxes(VIEWS[:1], boxes, scores[None, :, None], SOFT_NMS_RULES)
    assert sorted(merged.proposal_indices.tolist()) == list(range(expected_count))


def get_directions(host):
    """Return for each view 1 if a left-to-right gradient keeps its direction, and -1 if it is reversed."""
    gradient = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1)))
    rows = (np.asarray(view.crop_image(gradient, 8), int)[0] for view in host.views)
    return [np.sign(row[-1] - row[0]) for row in rows]


def test_only_detectors_from_earlier_releases_use_mirrored_views(model):
    config = DvdetConfig(HostConfig(model("smooth_owl_vit")), top_n=0, lr=None, heads=HeadConfig(precision="fp32"))
    classes = ["type 1", "type 2"]
    detector = build_untrained_model(config, classes, build_host(config, [], 1, "cpu"))
    assert get_directions(detector.host) == [1] * 6
    run = RunDirectory("run")
    save_dvdet_model(detector, run)
    reloaded_detector = load_trained_model(run.dvdet_weights_path, config, classes, build_host(config, [], 1, "cpu"))
    assert get_directions(reloaded_detector.host) == [1] * 6

    with safetensors.safe_open(run.dvdet_weights_path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load_file(run.dvdet_weights_path)
    del tensors["is_unmirrored"], tensors["view_count"], tensors["uses_soft_nms"]
    safetensors.torch.save_file(tensors, "legacy.safetensors", metadata)
    legacy_detector = load_trained_model(Path("legacy.safetensors"), config, classes, build_host(config, [], 1, "cpu"))
    assert get_directions(legacy_detector.host) == [1, -1, 1, -1, -1, 1]

    # Both detectors use one feature cache, and must share only the entries of their common views.
    [image] = require_images([draw_scene(Path("a.png"), 3)])
    legacy_detector.detect(image)
    image_views = [(image, index) for index in range(6)]
    is_equal = list(
        map(torch.equal, *(instance.host.encode_views(image_views) for instance in (legacy_detector, detector)))
    )
    assert is_equal == [True, False, True, False, False, True]


@pytest.mark.parametrize(
    ("scores", "tolerance", "expected"),
    [
        ({1: 85, 2: 85.5, 6: 86}, 1, 1),
        ({1: 84, 2: 85.5, 6: 86}, 1, 2),
        ({1: 60, 2: 59, 6: 66}, 1, 6),
        ({1: 80, 2: 86, 6: 80}, 1, 2),
        ({1: 0, 2: 0}, 0, 1),
    ],
)
def test_select_view_count(scores, tolerance, expected):
    assert select_view_count(scores, tolerance) == expected


@pytest.fixture
def head_config(model):
    return DvdetConfig(HostConfig(model("smooth_owl_vit")), top_n=0, lr=None, heads=HeadConfig(precision="fp32"))


def assert_same_detections(actual, expected):
    assert actual.labels == expected.labels
    assert len(actual) > 0
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


def test_a_saved_view_count_gives_the_boxes_of_a_detector_without_tiles(head_config):
    [image] = require_images([draw_scene(Path("a.png"), 3)])
    classes = ["red square"]
    detector = build_untrained_model(head_config, classes, build_host(head_config, [], 0, "cpu"))
    detections_by_count = detector.detect_with_view_counts(image, [2, 6])
    assert len(detections_by_count[2]) < len(detections_by_count[6])
    detector.view_count.fill_(2)
    run = RunDirectory("run")
    save_dvdet_model(detector, run)
    loaded_detector = load_trained_model(run.dvdet_weights_path, head_config, classes, detector.host)

    untiled_config = dataclasses.replace(head_config, heads=HeadConfig(precision="fp32", tiles=False))
    expected = build_untrained_model(untiled_config, classes, build_host(untiled_config, [], 0, "cpu")).detect(image)
    assert_same_detections(detections_by_count[2], expected)
    assert_same_detections(loaded_detector.detect(image), expected)


def test_a_detector_stored_without_soft_nms_keeps_its_merge_rules(head_config, monkeypatch):
    [image] = require_images([draw_scene(Path("a.png"), 3)])
    classes = ["red square"]
    detector = build_untrained_model(head_config, classes, build_host(head_config, [], 1, "cpu"))
    soft_nms_detections = detector.detect(image)
    with monkeypatch.context() as patch:
        patch.setattr("detinfuse.detection.dvdet.fine_tuned_model.SOFT_NMS_RULES", HARD_NMS_RULES)
        expected = detector.detect(image)
    assert expected.as_records() != soft_nms_detections.as_records()

    state_dict = detector.state_dict()
    del state_dict["uses_soft_nms"]
    detector.load_state_dict(state_dict)
    assert_same_detections(detector.detect(image), expected)
    run = RunDirectory("run")
    save_dvdet_model(detector, run)
    loaded_detector = load_trained_model(run.dvdet_weights_path, head_config, classes, detector.host)
    assert_same_detections(loaded_detector.detect(image), expected)


def test_views_that_are_encoded_in_a_gpu_batch_match_the_cpu(head_config):
    images = require_images([draw_scene(Path(f"{index}.png"), index) for index in range(3)])
    image_views = [(image, index) for image in images for index in range(6)]
    expected = build_host(head_config, [], 0, "cpu").encode_views(image_views)
    with use_fake_cuda():
        host = build_host(head_config, [], 1, "cuda")
        host.cache_views(image_views, DistributedContext("cuda"))
        host._encode_crops = None
        tokens = host.encode_views(image_views).cpu()
    torch.testing.assert_close(tokens, expected)
