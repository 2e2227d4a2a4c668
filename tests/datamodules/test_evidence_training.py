"""Evidence through the commands: what the model is trained on, and what each source receives."""

import json
from pathlib import Path

import pytest
import yaml
from scenes import read_lines, write_boxes, write_lines, write_table
from training_helpers import assert_same_weights, stop_at

from detinfuse import Assistant
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.datamodules import evidence_examples
from detinfuse.inference.arbitration.arbiter import Arbiter
from detinfuse.inference.prediction import BASE_MODEL, BOXES, TUNED
from detinfuse.inference.serving.protocol import parse_chat_request
from detinfuse.models.packing import Packer
from detinfuse.utils import InputError

EVIDENCE = ["--config", "options/evidence.yaml", "--training.evidence_examples", 40]
ARBITER = ["--config", "options/arbiter.yaml"]
SYSTEM = "You inspect tiles."
NO_BLUE_SQUARES = "Found: no blue squares. Present: No, absent: Yes. Side: None was found. Height: None was found."
FREE_FORM_QUESTION = "so, what number of red squares is on that board"


@pytest.fixture
def image(table):
    """It has a red square at the left, and no other."""
    write_table(table.parent, image_count=10)
    return str(table.parent / "images/1.png")


@pytest.fixture
def encoded_prompts(monkeypatch):
    """The prompts that are tokenized from now on, each with its decoded text."""
    prompts = []
    encode = Packer.encode_prompt

    def record_prompt(self, prompt):
        encoded = encode(self, prompt)
        prompts.append(
            (prompt, self.family.tokenizer.decode_tokens(encoded.input_ids[encoded.input_ids >= 0].tolist()))
        )
        return encoded

    monkeypatch.setattr(Packer, "encode_prompt", record_prompt)
    return prompts


def test_a_question_on_a_class_is_answered_with_evidence_in_every_interface(
    cli, recipe, image, encoded_prompts, monkeypatch
):
    # A random model takes no answer from the evidence, so a vote with the base model would have a random winner.
    monkeypatch.setattr(Arbiter, "is_vote_possible", lambda *_: False)
    cli("fit", "--config", recipe, *EVIDENCE, *ARBITER, "--out", "run")
    cli("export", "--run", "run", "--out", "export")
    for directory in ("run", "export"):
        assistant = Assistant.from_run(directory)
        encoded_prompts.clear()
        questions = FREE_FORM_QUESTION, "How many blue squares are there?", "Why is the sky grey?"
        free, template, unrelated = assistant.ask(image, *questions, short=True, system=SYSTEM)
        assert free.answered_by == TUNED and free.evidence.startswith("Found: 1 red square. ")
        assert (template.answer, template.answered_by, template.evidence) == ("0", BOXES, NO_BLUE_SQUARES)
        assert (unrelated.answered_by, unrelated.evidence, unrelated.detections) == (BASE_MODEL, "", "")
        assert all(0 < reply.confidence < 1 for reply in (free, template, unrelated))
        expected_text = (
            f"{free.detections}\n{SYSTEM}\n{free.evidence}\n{FREE_FORM_QUESTION}\n{SHORT_ANSWER_INSTRUCTION}"
        )
        assert any(expected_text in text for _, text in encoded_prompts)

    [follow_up] = assistant.ask(image, "and the green ones?", history=[(FREE_FORM_QUESTION, "1")])
    no_green_squares = NO_BLUE_SQUARES.replace("blue", "green")
    with_sum = no_green_squares.replace("Present", "Together with the red squares: 1. Present")
    assert (follow_up.answered_by, follow_up.evidence) == (TUNED, with_sum)
    printed = json.loads(cli("ask", image, FREE_FORM_QUESTION, "--run", "run", "--short", "--system", SYSTEM, "--json"))
    assert (printed["answer"], printed["confidence"], printed["evidence"]) == (
        free.answer,
        free.confidence,
        free.evidence,
    )
    detected = json.loads(cli("detect", image, "--run", "export", "--question", "Any green squares?", "--json"))
    assert detected["evidence"] == no_green_squares

    rows = [
        {"image": image, "system": SYSTEM, "question": FREE_FORM_QUESTION, "answer": "1"},
        {"image": image, "history": [[FREE_FORM_QUESTION, "1"]], "query": "and the green ones?", "response": "0"},
    ]
    cli("test", "--run", "run", "--benchmark", f"custom={write_lines(Path('t.jsonl'), rows)}", "--out", "tested")
    first, _, last = read_lines(Path("tested/predictions/custom.jsonl"))
    for record, reply in ((first, free), (last, follow_up)):
        assert (record["answered_by"], record["evidence"]) == (reply.answered_by, reply.evidence)
    assert (first["text"], first["confidence"]) == (free.answer, pytest.approx(free.confidence, abs=0.002))


def test_the_base_model_gets_the_detections_for_a_question_on_a_class(cli, recipe, image):
    cli("fit", "--config", recipe, *ARBITER, "--out", "run")
    [reply] = Assistant.from_run("run").ask(image, "Tell me about the red squares.")
    assert reply.answered_by == BASE_MODEL
    assert "1 red square" in reply.detections and reply.evidence == ""


def test_generated_examples_avoid_validation_images_and_survive_a_resume(
    cli, recipe, image, encoded_prompts, before_step, monkeypatch
):
    # At the default probability, the 10 draws of this run can all be without a system text.
    monkeypatch.setattr(evidence_examples, "SYSTEM_TEXT_PROBABILITY", 0.5)
    fit = ["fit", "--config", recipe, *EVIDENCE, "--arbiter.held_back", 0.5, "--training.checkpoint_steps", 1]
    cli(*fit, "--out", "uninterrupted")
    train_prompts = [prompt for prompt, _ in encoded_prompts if len(prompt.example.turns) % 2 == 0]
    generated = [prompt for prompt in train_prompts if "evidence_examples" in prompt.example.location]
    assert len(generated) == 40
    assert len({prompt.example.image for prompt in train_prompts}) == 5
    assert {bool(prompt.example.system) for prompt in generated} == {True, False}
    assert all(
        prompt.evidence[0].startswith("Found: ") for prompt in train_prompts if "square" in prompt.example.turns[0]
    )
    before_step(stop_at(3))
    with pytest.raises(InputError, match="stopped by the test"):
        cli(*fit, "--out", "resumed")
    before_step(lambda module: None)
    cli(*fit, "--out", "resumed")
    assert_same_weights("uninterrupted", "resumed")


def test_a_control_without_detections_gets_no_generated_examples(cli, recipe, encoded_prompts):
    cli("fit", "--config", recipe, *EVIDENCE, "--detection.in_training", "false", "--out", "run")
    assert len(encoded_prompts) == 14 and not any("Found" in text for _, text in encoded_prompts)


def test_an_endpoint_gets_the_system_text_the_history_and_the_evidence(untrained, image, chat_server):
    requests = []
    url = chat_server(lambda body: requests.append(body["messages"]) or "0")
    assistant = Assistant.from_recipe(untrained, {"model.endpoint.url": url, "detection.evidence": True})
    [reply] = assistant.ask(image, "On the right?", system=SYSTEM, history=[("Any red squares?", "Yes")])
    [[first, answer, last]] = requests
    assert first["content"][1]["text"] == f"{reply.detections}\n{SYSTEM}\n{reply.evidence}\nAny red squares?"
    assert answer == {"role": "assistant", "content": "Yes"}
    assert last == {"role": "user", "content": f"{reply.evidence}\nOn the right?"}
    assert reply.evidence.startswith("Found: 1 red square. ") and reply.confidence is None


def test_the_servers_system_messages_are_not_part_of_the_question():
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "How many?"}]
    request = parse_chat_request(json.dumps({"messages": messages}).encode())
    assert (request.get_system_text(), request.get_turns()) == (SYSTEM, ("How many?",))


def test_supercategories_become_class_groups(cli, untrained, tmp_path):
    path = write_boxes(tmp_path / "labels", image_count=12)
    labels = json.loads(path.read_text())
    for category, supercategory in zip(labels["categories"], ["light", "light", "none"], strict=True):
        category["supercategory"] = supercategory
    path.write_text(json.dumps(labels))
    cli("calibrate", "--config", untrained, "--train", path, "--out", "threshold.yaml")
    groups = yaml.safe_load(Path("threshold.yaml").read_text())["detection"]["class_groups"]
    assert groups == {"light": ["green square", "red square"]}
    ask = ["ask", path.parent / "images/3.png", "How many lights are there?", "--testing.answer_with", "detector"]
    assert json.loads(cli(*ask, "--config", untrained, "--config", "threshold.yaml", "--json"))["answer"] == "2"
