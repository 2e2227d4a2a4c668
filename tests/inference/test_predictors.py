"""The predictors without a local model, through the `Predictor` interface."""

from scenes import draw_scene

from detinfuse import Assistant
from detinfuse.data.examples import Example
from detinfuse.data.images import require_images
from detinfuse.inference.prediction import Prediction


def predict_answers(recipe, settings, image_path, questions):
    assistant = Assistant.from_recipe(recipe, settings)
    assistant.load()
    assert assistant.predictor.packer is None
    [image_info] = require_images([image_path])
    prompts = assistant.build_prompts([Example(image_info, (question,), question) for question in questions])
    return assistant.predictor.predict(prompts, 4)


def test_detector_only_predictor_answers_from_the_boxes(untrained, tmp_path):
    questions = ["How many red squares are in the image?", "Why?"]
    settings = {"testing.answer_with": "detector"}
    predictions = predict_answers(untrained, settings, draw_scene(tmp_path / "1.png", 1), questions)
    assert predictions == [Prediction("1", "boxes"), Prediction("", "boxes")]


def test_api_predictor_deduplicates_requests_and_returns_none_for_a_failure(untrained, chat_server, tmp_path):
    bodies = []

    def get_reply(body):
        bodies.append(body)
        return " A square " if "What?" in body["messages"][0]["content"][1]["text"] else 400

    settings = {"model.endpoint.url": chat_server(get_reply)}
    predictions = predict_answers(untrained, settings, draw_scene(tmp_path / "1.png", 1), ["What?", "Why?", "What?"])
    assert predictions == [Prediction("A square", "model"), None, Prediction("A square", "model")]
    assert [body["max_tokens"] for body in bodies] == [4, 4]
