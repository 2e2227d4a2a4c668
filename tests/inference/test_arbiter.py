"""The selection of an answer's source: the boxes, the tuned model or the base model."""

import json
import queue
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import stock
import transformers
from model_helpers import generate_outputs
from PIL import Image
from scenes import read_lines, write_lines, write_table

from detinfuse import Assistant
from detinfuse.data.examples import Example
from detinfuse.data.images import require_images
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.inference.arbitration.arbiter import Arbiter
from detinfuse.inference.arbitration.confidence import (
    compute_confidence,
    compute_confidence_features,
    get_calibration_key,
)
from detinfuse.inference.arbitration.learning import ValidationExample, fit_parameters
from detinfuse.inference.arbitration.question_analysis import ParsedQuestion, parse_last_question
from detinfuse.inference.prediction import BASE_MODEL, BOXES, TUNED
from detinfuse.inference.serving.batcher import Batcher
from detinfuse.inference.serving.jobs import Delta, Job
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.packing import Packer
from detinfuse.models.probabilities import TOP_K, GenerationOutput
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError

COUNT = "How many red squares are there?"
FAMILIAR = "What defect is shown?"
UNFAMILIAR = "Why is the sky blue?"
ARBITER = ["--config", "options/arbiter.yaml"]


@pytest.fixture
def run(cli, recipe, table):
    """A run that is fine-tuned on the squares, and to answer "dent" to `FAMILIAR`."""
    rows = read_lines(write_table(table.parent, image_count=10))
    rows += [{"image": f"images/{n}.png", "question": FAMILIAR, "answer": "dent", "category": "own"} for n in range(10)]
    write_lines(table, rows)
    cli("fit", "--config", recipe, *ARBITER, "--training.epochs", 15, "--out", "run")
    return Path("run")


def iter_job_events(events):
    while isinstance(event := events.get(timeout=60), Prompt | Delta):
        yield event
    yield event


def test_each_question_goes_to_its_source_through_every_interface(cli, run, table, untrained):
    image = str(table.parent / "images/1.png")
    questions = (COUNT, FAMILIAR, UNFAMILIAR)
    replies = Assistant.from_run(run).ask(image, *questions, short=True)
    [base] = Assistant.from_recipe(untrained).ask(image, UNFAMILIAR, short=True, detections=False)
    [tuned] = Assistant.from_run(run, {"arbiter": None}).ask(image, UNFAMILIAR, short=True)
    expected = [("1", BOXES), ("dent", TUNED), (base.answer, BASE_MODEL)]
    assert [(reply.answer, reply.answered_by) for reply in replies] == expected and tuned.answer != base.answer
    printed = map(json.loads, cli("ask", image, *questions, "--run", run, "--short", "--json").splitlines())
    assert [(reply["answer"], reply["answered_by"]) for reply in printed] == expected
    batcher = Batcher(Assistant.from_run(run))
    [image_info] = require_images([image])
    for question, (text, source) in zip(questions, expected, strict=True):
        events = queue.SimpleQueue()
        example = Example(image_info, (f"{question}\n{SHORT_ANSWER_INSTRUCTION}",), question)
        batcher.submit_jobs([Job(example, DecodingOptions(6), events.put)])
        _, *deltas, result = iter_job_events(events)
        streamed_text = "".join(delta.text for delta in deltas)
        assert (streamed_text, result.answer, result.prediction.source) == (text, text, source)
    rows = [{"image": image, "question": question, "answer": "1"} for question in questions]
    test = ["test", "--benchmark", f"custom={write_lines(Path('t.jsonl'), rows)}"]
    cli("export", "--run", run, "--out", "export")
    shutil.move("export", "moved")
    for directory in (run, "moved"):
        assert "1 by the untouched model" in " ".join(
            cli(*test, "--run", directory, "--out", f"of_{directory}").split()
        )
        saved = read_lines(Path(f"of_{directory}/predictions/custom.jsonl"))
        assert [(record["text"], record["answered_by"]) for record in saved] == expected
    cli("export", "--run", run, "--out", "merged", "--merged")
    merged = Assistant.from_run("merged").ask(image, *questions, short=True)
    assert [(reply.answer, reply.answered_by) for reply in merged] == [*expected[:2], (tuned.answer, TUNED)]
    assert "defect" not in Path("moved/arbiter.json").read_text()


def build_detector_config(**arguments):
    return {"class_path": "colour_detector.ColourDetector", "init_args": arguments}


def test_ask_shows_a_disagreement_and_another_detector_denies_nothing(cli, run, table):
    image = table.parent / "images/1.png"
    seven_copies = ["--detection.objects", json.dumps(build_detector_config(copies=7))]
    printed = cli("ask", image, COUNT, "--run", run, *seven_copies)
    assert re.search(r"\n7\n\(Answered by the boxes. Confidence 0\.\d\d. The tuned model said: ", printed)
    assert "The boxes said: 7)" in cli("ask", image, COUNT, "--run", run, *seven_copies, "--arbiter", "null", "--short")
    discs = Assistant.from_run(run, {"detection.objects": build_detector_config(noun="disc")})
    assert [reply.answered_by == BOXES for reply in discs.ask(image, COUNT, "How many red discs?")] == [False, True]


def test_validation_images_are_never_trained_on(cli, recipe, table, monkeypatch):
    train_paths = set()
    pack = Packer.build_training_batch

    def record_images(self, groups, max_tokens):
        train_paths.update(prompt.example.image.path for group in groups for prompt in group)
        return pack(self, groups, max_tokens)

    monkeypatch.setattr(Packer, "build_training_batch", record_images)
    rows = read_lines(write_table(table.parent, image_count=10))
    cli("fit", "--config", recipe, "--arbiter.held_back", 0.3, "--out", "run")
    validation_rows = [row for row in rows if str(table.parent / row["image"]) not in train_paths]
    validation_scores = RunDirectory("run").read_parts()["fit"]["arbiter"]
    assert len(train_paths) == 7 and sum(scores["n"] for scores in validation_scores.values()) == len(validation_rows)
    Path("run/adapter/arbiter.json").write_text('{"weights": {"count": [1]}}')
    with pytest.raises(InputError, match="arbiter.json: weights.count"):
        cli("test", "--run", "run")
    with pytest.raises(InputError, match="Set --arbiter null"):
        cli("fit", "--config", recipe, *ARBITER, "--training.projector_lr", 0.1)


@pytest.mark.slow
def test_two_ranks_learn_and_answer_as_one_does(cli, process, recipe):
    evidence = ["--detection.evidence", "true", "--training.evidence_examples", 24]
    for out, command, flags in (("one", cli, []), ("two", process, ["--trainer.devices", 2])):
        command("fit", "--config", recipe, "--arbiter.held_back", 0.4, *evidence, "--out", out, *flags)
        command("test", "--run", out, "--out", out, *flags)
    one, two = (
        [(record["text"], record["answered_by"]) for record in read_lines(Path(out, "predictions/custom.jsonl"))]
        for out in ("one", "two")
    )
    assert one == two and len(one) == 14


def test_without_validation_images_the_boxes_answer_their_questions(cli, recipe):
    cli("fit", "--config", recipe, "--arbiter.held_back", 0, "--out", "run")
    cli("test", "--run", "run", "--out", "run")
    result = RunDirectory("run").results()["custom"]
    assert (result["score"], result["answered_by"]) == (100, {BOXES: 14})


def build_output(yes_probability):
    return GenerationOutput(
        "Yes" if yes_probability > 0.5 else "No", {"Yes": yes_probability, "No": 1 - yes_probability}
    )


def build_certain_example(reference, boxes, tuned):
    parsed = ParsedQuestion("Is it?", "existence", build_output(boxes), "existence", has_evidence=True)
    return ValidationExample(parsed, {BOXES: parsed.boxes, TUNED: build_output(tuned)}, reference)


def test_vote_weights_follow_validation_accuracy():
    useless_boxes = [
        build_certain_example(reference, boxes, tuned)
        for reference, tuned in (("Yes", 0.8), ("No", 0.2))
        for boxes in (0, 1)
    ]
    scores = fit_parameters(arbiter := Arbiter(), useless_boxes * 10)
    assert scores["existence"] == {"n": 40, BOXES: 50, TUNED: 100, "selected": 100}
    assert arbiter.select_sources(useless_boxes[0].parsed) == [BOXES, TUNED]
    assert arbiter.select_sources(useless_boxes[0].parsed._replace(kind="absence")) == [BOXES]
    # One question in which the model did better is no reason to overrule the boxes.
    examples = [build_certain_example("Yes", 0.4, 0.9), *[build_certain_example("No", 0, 0.1)] * 30]
    fit_parameters(arbiter := Arbiter(), examples)
    assert arbiter.select_sources(useless_boxes[0].parsed) == [BOXES]
    inverted_tuned_model = [
        ValidationExample(
            ParsedQuestion("Is it?", "yes or no"),
            {TUNED: build_output(1 - yes), BASE_MODEL: build_output(yes)},
            reference,
        )
        for reference, yes in (("Yes", 0.6), ("No", 0.4))
    ]
    fit_parameters(arbiter := Arbiter(), inverted_tuned_model * 10)
    assert [arbiter.select_answer(parsed, outputs).text for parsed, outputs, _ in inverted_tuned_model] == ["Yes", "No"]


def test_the_base_model_may_vote_on_short_answers_to_questions_with_evidence():
    arbiter = Arbiter(reads_evidence=True)
    sources = {
        group: arbiter.select_sources(ParsedQuestion("?", group, has_evidence=True))
        for group in ("open", "choice", "yes or no", "long")
    }
    assert sources == {
        "open": [TUNED, BASE_MODEL],
        "choice": [TUNED, BASE_MODEL],
        "yes or no": [TUNED, BASE_MODEL],
        "long": [TUNED],
    }


def test_the_base_model_cannot_outvote_an_answer_from_the_evidence(cli, recipe, table, monkeypatch):
    evidence = ["--detection.evidence", "true", "--training.evidence_examples", 8]
    cli("fit", "--config", recipe, "--arbiter.held_back", 0, *evidence, "--out", "run")
    assistant = Assistant.from_run("run")
    pending_outputs = []
    monkeypatch.setattr(Generation, "get_output", lambda _: pending_outputs.pop(0))
    # The image has one red square, so 7 is not from the evidence.
    for tuned_text, expected in (("1", "1"), ("One", "One"), ("Left", "Left"), ("7", "Wood"), ("Plastic", "Wood")):
        # The tuned model runs first, and the base model is the more confident.
        pending_outputs[:] = [GenerationOutput(tuned_text, {tuned_text: 0.3}), GenerationOutput("Wood", {"Wood": 0.9})]
        [reply] = assistant.ask(table.parent / "images/1.png", "What about that red square?", short=True)
        assert reply.answer == expected


def test_a_model_cannot_give_a_side_for_an_absent_object(cli, recipe, table, monkeypatch):
    cli("fit", "--config", recipe, "--arbiter.held_back", 0, "--out", "run")
    assistant = Assistant.from_run("run")
    assistant.prompt_builder.known_classes = frozenset(["red square", "blue square"])

    def ask_side(color, model_answer):
        monkeypatch.setattr(Generation, "get_output", lambda _: GenerationOutput(model_answer, {model_answer: 0.9}))
        [reply] = assistant.ask(table.parent / "images/1.png", f"whereabouts is that {color} square", short=True)
        return reply

    absent = ask_side("blue", "Right.")
    assert (absent.answer, absent.answered_by) == ("None was found", BOXES)
    assert absent.disagreement.endswith("model: Right.") and absent.evidence.startswith("Found: no blue squares.")
    assert ask_side("red", "Right.").answer == "Right."
    assert ask_side("blue", "Nowhere").answer == "Nowhere"


def test_no_vote_overrules_an_absent_object(untrained, table):
    assistant = Assistant.from_recipe(untrained, {"detection.maybe_above": 0.1})
    assistant.prompt_builder.known_classes = frozenset(["red square", "blue square"])
    [image] = require_images([table.parent / "images/1.png"])
    examples = [Example(image, (f"Which side is the {color} square on?",)) for color in ("red", "blue")]
    present, absent = (
        parse_last_question(prompt, assistant.prompt_builder) for prompt in assistant.build_prompts(examples)
    )
    arbiter = Arbiter(kinds=frozenset(["position"]), reads_evidence=True)
    assert (present.boxes.text, arbiter.select_sources(present)) == ("Left", [BOXES, TUNED])
    assert (absent.boxes.text, arbiter.select_sources(absent)) == ("None was found", [BOXES])
    # Its box of score 0.8 is now doubtful.
    assistant.prompt_builder.detectors["objects"].threshold = 0.9
    assert arbiter.select_sources(
        parse_last_question(assistant.build_prompts(examples)[0], assistant.prompt_builder)
    ) == [TUNED]


def test_the_confidence_is_the_accuracy_on_validation_questions():
    """The model claims 0.99 and 0.9, and is right in 80% and 60% of those questions."""
    parsed = ParsedQuestion("Is it?", "yes or no", has_evidence=True)
    examples = [
        ValidationExample(parsed, {TUNED: build_output(claimed)}, "Yes" if index < correct_count else "No")
        for claimed, correct_count in ((0.99, 400), (0.9, 300))
        for index in range(500)
    ]
    fit_parameters(arbiter := Arbiter(reads_evidence=True), examples)
    coefficients = arbiter.calibration[get_calibration_key(parsed, [TUNED])]
    features = [compute_confidence_features(parsed, "Yes", {TUNED: build_output(claimed)}) for claimed in (0.99, 0.9)]
    assert [compute_confidence(row, coefficients) for row in features] == pytest.approx([0.8, 0.6], abs=0.01)


@pytest.mark.parametrize("shared_prefix", [True, False])
def test_candidate_probabilities_match_stock_generate(model, untrained, table, shared_prefix):
    predictor = Assistant.from_recipe(untrained, {"model.shared_prefix": shared_prefix}).predictor
    [image] = require_images([table.parent / "images/1.png"])
    questions = ["Why?", "Is there a red square?"]
    batch = predictor.packer.build_generation_batch(
        [Prompt(Example(image, (question,)), {}, {}, {}) for question in questions], 2
    )
    network = transformers.AutoModelForImageTextToText.from_pretrained(model("llava"))
    processor = stock.load_processor(model("llava"))
    for question, output in zip(questions, generate_outputs(predictor.vlm, batch), strict=True):
        inputs = stock.prepare_inputs(processor, [Image.open(image.path)], [question])
        logits = network.generate(
            **inputs, do_sample=False, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
        ).logits
        first, second = (step_logits[0].softmax(-1).topk(TOP_K) for step_logits in logits)
        expected = defaultdict(float)
        for token, probability in zip(first.indices[1:], first.values[1:], strict=True):
            expected[processor.decode([token], skip_special_tokens=True).strip()] += float(probability)
        for token, probability in zip(second.indices, second.values, strict=True):
            text = processor.decode([first.indices[0], token], skip_special_tokens=True).strip()
            expected[text] += float(first.values[0] * probability)
        assert output.candidate_probabilities == pytest.approx(expected, rel=1e-3) and output.text in expected
