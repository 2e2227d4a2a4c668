"""Each detector's parity with its library's reference implementation, and the `detect` command."""

import itertools
import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import official_layouts
import pytest
import torch
import transformers
from colour_detector import ColourDetector
from PIL import Image
from sample_images import SAMPLE_IMAGES
from scenes import draw_scene, read_lines, write_lines

from detinfuse.data.images import load_image, require_images
from detinfuse.data.inflection import pluralize_name
from detinfuse.detection import Detections, GroundingDino, OwlVit, PaddleOcr, Picture, TransformersDetector, Yolo
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.detection.noun_phrases import extract_noun_phrases
from detinfuse.models.evidence.detector_answers import answer_from_detections
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext


def run_detector(detector, image, phrases=(), with_vectors=False):
    detector.wants_vectors = with_vectors
    detector.load("cpu")
    return detector.detect([Picture(image, "", tuple(phrases))])[0]


def assert_same_boxes(detections, expected_scores, expected_pixel_boxes, image_size):
    order = np.argsort(-np.asarray(expected_scores), kind="stable")
    assert len(detections) == len(order) > 0
    np.testing.assert_allclose(detections.scores, np.asarray(expected_scores)[order], atol=1e-3)
    expected_boxes = (np.asarray(expected_pixel_boxes)[order] / (*image_size, *image_size)).clip(0, 1)
    np.testing.assert_allclose(detections.boxes, expected_boxes, atol=1e-3)


def test_detr_matches_transformers():
    image = load_image(SAMPLE_IMAGES / "coffee.png")
    size = {"shortest_edge": 320, "longest_edge": 640}
    detector = TransformersDetector(size=size)
    detections = run_detector(detector, image, with_vectors=True).filter_by_score(0.5)
    directory = detector._source.fetch_directory()
    processor = transformers.AutoImageProcessor.from_pretrained(directory, size=size)
    reference_model = transformers.AutoModelForObjectDetection.from_pretrained(directory)
    with torch.no_grad():
        outputs = reference_model(**processor(image, return_tensors="pt"))
    [expected] = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
    assert_same_boxes(detections, expected["scores"], expected["boxes"], image.size)
    best_query = outputs.logits[0].softmax(-1)[:, :-1].amax(-1).argmax()
    np.testing.assert_allclose(detections.vectors[0], outputs.last_hidden_state[0, best_query], atol=0.02)
    assert {"cup", "spoon"} <= set(detections.labels)
    assert detections.vectors.shape[1] == detector.vector_size()


def test_owl_vit_detects_non_coco_classes_from_the_question(cli, offline):
    offline("google/owlvit-base-patch32")
    command = ["detect", SAMPLE_IMAGES / "astronaut.png", "--config", "detectors/owl_vit.yaml", "--json"]
    objects = json.loads(cli(*command, "--question", "Is there a flag or a helmet in the image?"))["objects"]
    assert {record["label"] for record in objects} <= {"flag", "helmet"}
    _, y1, x2, y2 = next(record["box"] for record in objects if record["label"] == "flag")
    assert x2 < 0.3 and y2 - y1 > 0.5
    with pytest.raises(InputError, match="needs --question"):
        cli(*command)


def test_owl_vit_matches_transformers(model):
    image = load_image(SAMPLE_IMAGES / "coffee.png")
    phrases = ["saucer", "spoon"]
    detector = OwlVit(model=model("owl_vit"))
    detections = run_detector(detector, image, phrases).filter_by_score(0.1)
    inputs = detector.processor(text=[["a photo of a saucer", "a photo of a spoon"]], images=image, return_tensors="pt")
    with torch.no_grad():
        outputs = detector.network(**inputs)
    [expected] = detector.processor.post_process_grounded_object_detection(outputs, 0.1, [image.size[::-1]])
    expected_boxes = (expected["boxes"].numpy() / (image.size * 2)).clip(0, 1)
    for label, score, box in zip(detections.labels, detections.scores, detections.boxes, strict=True):
        index = (expected["scores"] - score).abs().argmin().item()
        assert phrases[expected["labels"][index]] == label
        np.testing.assert_allclose(box, expected_boxes[index], atol=1e-3)
    assert set(detections.labels) == set(phrases)


def test_grounding_dino_matches_transformers_and_labels_boxes_with_complete_phrases(model):
    image = load_image(SAMPLE_IMAGES / "coffee.png")
    phrases = ["car", "taxi", "minivan", "red cup"]
    detector = GroundingDino(model("grounding_dino"), text_threshold=0)
    detections = run_detector(detector, image, phrases).filter_by_score(0.35)
    inputs = detector._processor(images=image, text="car. taxi. minivan. red cup.", return_tensors="pt")
    with torch.no_grad():
        outputs = detector._model(**inputs)
    [expected] = detector._processor.post_process_grounded_object_detection(
        outputs, inputs["input_ids"], 0.35, 0.25, [image.size[::-1]]
    )
    expected_boxes = (expected["boxes"].numpy() / (image.size * 2)).clip(0, 1)
    np.testing.assert_allclose(np.sort(detections.boxes, 0), np.sort(expected_boxes, 0), atol=1e-4)
    np.testing.assert_allclose(detections.scores, expected["scores"].sort(descending=True).values, atol=1e-5)
    assert set() < set(detections.labels) <= set(phrases)
    assert not set(expected["text_labels"]) <= set(phrases)
    long_phrase_list = [f"word{index}" for index in range(300)]
    assert [phrase for _, spans in detector._iter_captions(long_phrase_list) for phrase in spans] == long_phrase_list


def test_yolo_matches_ultralytics_with_the_correct_channel_order(offline):
    offline()
    from ultralytics import YOLO

    thread_count = torch.get_num_threads()
    torch.manual_seed(0)
    yolo = YOLO("yolov8n.yaml")
    image = load_image(SAMPLE_IMAGES / "coffee.png")
    # A random model detects nothing in any image, unless its batch norms are fitted and its class biases are raised.
    for layer in yolo.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    yolo.model.train()(torch.from_numpy(np.array(image.resize((160, 128)))).permute(2, 0, 1)[None] / 255)
    for head in yolo.model.model[-1].cv3:
        head[-1].bias.data.fill_(-3)
        head[-1].weight.data *= 0.1
    yolo.save("custom.pt")
    detections = run_detector(Yolo("custom.pt", size=160), image).filter_by_score(0)
    assert torch.get_num_threads() == thread_count
    # ultralytics expects arrays in BGR order.
    expected = YOLO("custom.pt").predict(np.asarray(image)[..., ::-1], conf=0.05, imgsz=160)[0].boxes
    channel_swapped = YOLO("custom.pt").predict(np.asarray(image), conf=0.05, imgsz=160)[0].boxes
    assert_same_boxes(detections, expected.conf, expected.xyxy, image.size)
    assert not torch.equal(expected.xyxy[:5], channel_swapped.xyxy[:5])


@pytest.fixture
def ocr_flags(model):
    init_args = {"detection_model": f"{model('ocr')}/det", "recognition_model": f"{model('ocr')}/rec"}
    return ["--config", "detectors/paddle_ocr.yaml", "--detection.texts.init_args", json.dumps(init_args)]


def test_text_from_real_ocr_reaches_the_prompt(cli, untrained, ocr_flags, shared, tmp_path):
    image_paths = [shared / "photos/icdar_train/images/img_276.jpg", draw_scene(tmp_path / "a.png", 0)]
    table_path = write_lines(tmp_path / "t.jsonl", [{"image": str(path), "question": "What?"} for path in image_paths])
    cli("test", "--config", untrained, *ocr_flags, "--benchmark", f"custom={table_path}", "--out", "out")
    with_text, without_text = (record["detections"] for record in read_lines(Path("out/predictions/custom.jsonl")))
    assert "Here are the central coordinates of certain texts in this image: " in with_text
    assert "'GUCCI'[" in with_text
    assert without_text == ""


def test_ocr_receives_bgr_and_returns_one_vector_per_line(model, offline):
    offline()
    detector = PaddleOcr(f"{model('ocr')}/det", f"{model('ocr')}/rec")
    detections = run_detector(detector, load_image(SAMPLE_IMAGES / "page.png"), with_vectors=True)
    assert any("segmentation" in label for label in detections.labels)
    assert len(np.unique(detections.vectors, axis=0)) == len(detections)
    assert detections.vectors.shape[1] == detector.vector_size()

    input_arrays = []
    predict = detector._ocr.predict

    def record_and_predict(arrays):
        input_arrays.extend(arrays)
        return predict(arrays)

    detector._ocr.predict = record_and_predict
    assert len(detector.detect([Picture(Image.new("RGB", (64, 64), "red"))])[0]) == 0
    assert input_arrays[0][0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is there a bear in the image?", ["bear"]),
        ("How many people are near the fire hydrant?", ["fire hydrant", "person"]),
        ("What color is the sink?", ["sink"]),
        ("Is there an orange in the picture?", ["orange"]),
        ("Is the red car on the left or the right side of the buses?", ["bus", "red car"]),
        ("What is this?", []),
    ],
)
def test_extract_noun_phrases(question, expected):
    assert list(extract_noun_phrases(question)) == expected


def test_coco_results_apply_to_images_embedded_in_a_benchmark(cli, untrained, table, tmp_path):
    official_layouts.mmbench(tmp_path / "mmbench")
    image_list = Path(cli("prepare", f"mmbench={tmp_path}/mmbench", "--list_images", "image_list").strip())
    [entry] = json.loads(image_list.read_text())["images"]
    assert Image.open(entry["file_name"]).size == (entry["width"], entry["height"]) == (64, 120)
    boxes = [
        {"image_id": entry["id"], "bbox": [0, 0, 32, 60], "score": score, "category_id": 17} for score in (0.4, 0.2)
    ]
    write_lines(tmp_path / "dino.json", [boxes])
    write_lines(tmp_path / "ocr.json", [[boxes[0] | {"text": "STOP"}]])
    write_lines(tmp_path / "categories.json", [{"categories": [{"id": 17, "name": "cat"}]}])
    flags = ["--config", untrained]
    for kind, results in (("objects", "dino.json"), ("texts", "ocr.json")):
        init_args = {"results": results, "images": str(image_list), "categories": "categories.json"}
        detector = {"class_path": "detinfuse.detection.CocoResults", "init_args": init_args, "threshold": 0.3}
        flags += [f"--detection.{kind}", json.dumps(detector)]
    cli("test", *flags, "--benchmark", f"mmbench={tmp_path}/mmbench", "--out", "out")
    detection_text = read_lines(Path("out/predictions/mmbench.jsonl"))[0]["detections"]
    contents = [sentence.partition(": ")[2] for sentence in detection_text.splitlines()]
    assert contents == ["1 cat:{[0.25, 0.25]}.", "'STOP'[0.25, 0.25]."]
    with pytest.raises(InputError, match="2.png matches 0 entries"):
        cli("detect", table.parent / "images/2.png", *flags)


def test_detect_prints_json_and_draws_without_overwriting_files(cli, untrained, tmp_path):
    image_paths = [draw_scene(tmp_path / "x/a.png", 1), draw_scene(tmp_path / "y/a.png", 4)]
    output = cli("detect", *image_paths, "--config", untrained, "--json", "--draw", "x")
    red_result, empty_result = map(json.loads, output.splitlines())
    assert empty_result == {"image": str(image_paths[1]), "objects": [], "texts": [], "prompt": ""}
    [record] = red_result["objects"]
    assert (record["label"], record["score"]) == ("red square", 0.8)
    assert (record["box"][0], record["box"][2]) == (round(2 / 64, 4), round(18 / 64, 4))
    assert sorted(path.name for path in Path("x").iterdir()) == ["a.boxes.jpg", "a.boxes2.jpg", "a.png"]


def test_missing_extra_error_includes_the_install_command(cli, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddleocr", None)
    with pytest.raises(InputError, match=r"pip install '.\[ocr\]'"):
        cli("detect", table.parent / "images", "--config", "detectors/paddle_ocr.yaml")


def test_detect_shards_a_training_file_across_ranks(cli, recipe, table, detected, monkeypatch):
    for rank, expected_count in (("0", 3), ("1", 2)):
        with monkeypatch.context() as patch:
            for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}.items():
                patch.setenv(name, value)
            cli("detect", table, "--config", recipe)
        assert len(detected()) == expected_count
    cli("fit", "--config", recipe)
    assert detected() == []


# A detector that keeps its arguments in private attributes, which the default `identity` does not cover.
PRIVATE_ATTRIBUTE_DETECTOR = """
from pathlib import Path
from detinfuse.detection import Detections, Detector

class Parent(Detector):
    def detect(self, inputs):
        text = "".join(file.read_text() for file in [self._weights, *self._weights.rglob("*")] if file.is_file())
        return [Detections([self._prefix + text], [0.9], [[0, 0, 1, 1]]) for _ in inputs]

class Private(Parent):
    def __init__(self, weights="default.txt", prefix=""):
        self._weights = Path(weights if isinstance(weights, str) else weights[0])
        self._prefix = prefix
"""


def test_cache_key_of_a_custom_detector_covers_its_arguments_and_their_files(cli):
    Path("private.py").write_text(PRIVATE_ATTRIBUTE_DETECTOR)
    Path("directory/inner").mkdir(parents=True)

    def detect_label(**init_args):
        detector = json.dumps({"class_path": "private.Private", "init_args": init_args})
        output = cli("detect", draw_scene(Path("a.png"), 1), "--detection.objects", detector, "--json")
        return json.loads(output)["objects"][0]["label"]

    for init_args, weights_path in (
        ({}, "default.txt"),
        ({"weights": "a.txt"}, "a.txt"),
        ({"weights": ["a.txt"]}, "a.txt"),
        ({"weights": "directory"}, "directory/inner/w"),
    ):
        for content in ("cat", "dog"):
            Path(weights_path).write_text(content)
            assert detect_label(**init_args) == content
            assert detect_label(**init_args, prefix="hot ") == f"hot {content}"


@pytest.mark.parametrize(
    ("file_name", "list_directory"), [("train/0001.png", "."), ("0001.png", "train"), ("train\\0001.png", "x")]
)
def test_coco_results_reject_another_image_with_the_same_name(cli, file_name, list_directory):
    train_image = draw_scene(Path("train/0001.png"), 1)
    test_image = draw_scene(Path("test/0001.png"), 4)
    image_list = {"images": [{"id": 1, "file_name": file_name}], "categories": [{"id": 1, "name": "cat"}]}
    init_args = {
        "images": write_lines(Path(list_directory, "images.json"), [image_list]),
        "results": write_lines(Path("r.json"), [[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 1}]]),
    }
    detector = json.dumps({"class_path": "detinfuse.detection.CocoResults", "init_args": init_args}, default=str)
    assert "1 cat" in cli("detect", train_image, "--detection.objects", detector)
    with pytest.raises(InputError, match="test/0001.png matches 0 entries"):
        cli("detect", test_image, "--detection.objects", detector)


def test_voc_class_names_map_to_coco_names(cli, model):
    voc_names = ["diningtable", "pottedplant", "tvmonitor", "sofa", "motorbike", "aeroplane"]
    coco_names = ["dining table", "potted plant", "tv", "couch", "motorcycle", "airplane"]
    coco_to_voc = dict(zip(coco_names, voc_names, strict=True))
    directory = shutil.copytree(TransformersDetector()._source.fetch_directory(), Path("detr"))
    config = json.loads((directory / "config.json").read_text())
    config["id2label"] = {class_id: coco_to_voc.get(name, name) for class_id, name in config["id2label"].items()}
    (directory / "config.json").write_text(json.dumps(config))
    flags = ["--detection.objects.init_args", "{model: ./detr, size: {shortest_edge: 320, longest_edge: 640}}"]
    assert "1 dining table" in cli("detect", SAMPLE_IMAGES / "coffee.png", *flags)
    for label, queried_name in zip(voc_names + coco_names, coco_names + voc_names, strict=True):
        detections = {"objects": (Detections([label], [1], [[0, 0, 1, 1]]), 0.5)}
        assert answer_from_detections(f"How many {pluralize_name(queried_name)} are in the image?", detections) == "1"


def test_slow_detection_logs_its_device_and_a_time_estimate(tmp_path, monkeypatch):
    messages = []
    clock = itertools.count(step=30)
    monkeypatch.setattr("detinfuse.detection.cached_detector.logger.info", messages.append)
    monkeypatch.setattr("detinfuse.detection.cached_detector.time", types.SimpleNamespace(perf_counter=clock.__next__))
    images = require_images([draw_scene(tmp_path / f"{index}.png", index) for index in range(8)])
    CachedDetector(ColourDetector(), 0.5).populate_cache(((image, "") for image in images), DistributedContext("cpu"))
    assert messages == ["ColourDetector runs on the CPU. 6 more images will take about 3 min."]


def test_ocr_warns_when_it_falls_back_to_the_cpu(model, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("requires a machine without a GPU")
    warnings = []
    monkeypatch.setattr("detinfuse.detection.paddle_ocr.logger.warning", warnings.append)
    detector = PaddleOcr(f"{model('ocr')}/det", f"{model('ocr')}/rec")
    detector.load("cuda:0")
    assert detector.runs_on("cuda:0") == "cpu"
    assert warnings[0].startswith("OCR runs on the CPU")
