"""Answers under a JSON schema, from `Assistant`, `ask` and `serve`. The jsonschema package validates them."""

import csv
import json
from enum import Enum
from pathlib import Path

import jsonschema
import openai
import openpyxl
import pytest
from pydantic import BaseModel, Field
from serving_helpers import build_messages, join_deltas, make_openai_client

from detinfuse import Assistant, InputError
from detinfuse.data.examples import Example
from detinfuse.data.images import require_images
from detinfuse.inference.arbitration.arbiter import Arbiter
from detinfuse.inference.structured.fields import ScalarType, build_field_question, build_nested_field_question
from detinfuse.models.evidence.vocabulary import get_vocabulary

SHORT_STRING = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SETTINGS = {"testing.max_new_tokens": 120, "detection.evidence": True}


def build_object_schema(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


SCHEMAS = [
    build_object_schema(name=SHORT_STRING, size=DIGIT, is_new={"type": "boolean"}),
    {"type": "array", "items": build_object_schema(x=DIGIT), "minItems": 2, "maxItems": 3},
    {"enum": ["left", "right", "é</s>"]},
    {"type": "integer", "minimum": 10, "maximum": 999},
    build_object_schema(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}, note={"anyOf": [DIGIT, {"type": "null"}]}
    ),
]


@pytest.fixture
def image_path(table):
    return table.parent / "images/2.png"


@pytest.fixture
def assistant(untrained):
    return Assistant.from_recipe(untrained, SETTINGS)


def to_response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("family", ["llava", "qwen"])
def test_a_random_models_answers_validate_and_are_the_same_in_serve(untrained, model, image_path, family):
    assistant = Assistant.from_recipe(untrained, SETTINGS | {"model.name": model(family)})
    replies = [assistant.ask(image_path, "Why?", schema=schema)[0] for schema in SCHEMAS]
    client = make_openai_client(assistant)
    for schema, reply in zip(SCHEMAS, replies, strict=True):
        jsonschema.validate(reply.data, schema)
        options = {"model": "any", "messages": build_messages(image_path, "Why?")}
        options["response_format"] = to_response_format(schema)
        assert join_deltas(client.chat.completions.create(**options, stream=True)) == reply.answer
        for choice in client.chat.completions.create(**options, temperature=2, seed=0, n=3).choices:
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.message.content), schema)


def test_the_plain_path_gives_the_same_json(untrained, model, image_path):
    answers = set()
    for shared_prefix in (True, False):
        settings = SETTINGS | {"model.name": model("qwen"), "model.shared_prefix": shared_prefix}
        assistant = Assistant.from_recipe(untrained, settings)
        family = assistant.packer.family
        # The tiny models also stop at some ordinary tokens.
        family.stop_token_ids = family.stop_token_ids[:1]
        answers.add(assistant.ask(image_path, "Why?", schema=SCHEMAS[0])[0].answer)
    [answer] = answers
    jsonschema.validate(json.loads(answer), SCHEMAS[0])


class Side(Enum):
    LEFT = "left"
    RIGHT = "right"


class Squares(BaseModel):
    red_square_count: int
    has_blue_square: bool | None
    side: Side = Field(description="Is the red square on the left or the right side of the image?")


class DescribedSquares(Squares):
    caption: str = Field(max_length=3)
    green_squares: int = Field(ge=5, le=9)


def test_fields_that_the_boxes_answer_equal_the_same_questions_asked_alone(assistant, image_path):
    assistant.predictor.arbiter = Arbiter()
    assistant.prompt_builder.known_classes = frozenset(["blue square"])
    [reply] = assistant.ask(image_path, "Describe it.", schema=Squares)
    assert reply.data == {"red_square_count": 1, "has_blue_square": False, "side": "left"}
    assert reply.answered_by == "boxes"
    assert "vlm" not in vars(assistant.predictor)
    questions = ["How many red squares are in the image?", "Is there a blue square in the image?"]
    assert all(alone.evidence in reply.evidence for alone in assistant.ask(image_path, *questions, short=True))

    for schema, expected in ((DIGIT, 1), (build_object_schema(count=DIGIT), {"count": 1})):
        assert assistant.ask(image_path, questions[0], schema=schema)[0].data == expected
    assert assistant.ask(image_path, questions[1], schema={"enum": ["YES", "NO"]})[0].data == "NO"

    # The model writes the caption, and the count that the schema rejects.
    messages = build_messages(image_path, "Describe it.")
    client = make_openai_client(assistant)
    parsed = client.chat.completions.parse(model="any", messages=messages, response_format=DescribedSquares)
    assert reply.data.items() <= parsed.choices[0].message.parsed.model_dump(mode="json").items()
    assert parsed.answered_by == "boxes and tuned model"


@pytest.mark.parametrize(
    ("name", "description", "json_type", "expected"),
    [
        ("dog_count", "", "integer", "How many dogs are in the image?"),
        ("numPeople", "", "integer", "How many people are in the image?"),
        ("person", "", "integer", "How many people are in the image?"),
        ("a", "The number of brown dogs visible in the image.", "integer", "How many brown dogs are in the image?"),
        ("dog_count", "How many dogs are asleep?", "integer", "How many dogs are asleep?"),
        ("dog_count", "Only the brown ones", "integer", ""),
        ("dog_age", "", "integer", ""),
        ("bus_number", "", "integer", ""),
        ("has_dogs", "", "boolean", "Is there a dog in the image?"),
        ("is_umbrella_visible", "", "boolean", "Is there an umbrella in the image?"),
        ("a", "Whether there is a bus in the photo", "boolean", "Is there a bus in the image?"),
        ("dog_is_asleep", "", "boolean", ""),
    ],
)
def test_the_question_that_a_field_stands_for(name, description, json_type, expected):
    scalar_type = ScalarType(json_type == "integer", json_type == "boolean", [])
    vocabulary = get_vocabulary(["dog", "person", "bus", "umbrella"])
    assert build_field_question(name, description, scalar_type, vocabulary) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["scene", "object_counts", "dogs"], "How many dogs are in the image?"),
        (["animals", "dog_count"], "How many dogs are in the image?"),
        (["dogs", "count"], "How many dogs are in the image?"),
        (["left_half", "dog_count"], "Left half: How many dogs are in the image?"),
        (["vehicles", "dogs"], "Vehicles: How many dogs are in the image?"),
        (["dog", "age"], ""),
    ],
)
def test_the_question_that_a_nested_field_stands_for(names, expected):
    vocabulary = get_vocabulary(["dog", "cat", "bus", "car"])
    assert build_nested_field_question(names, "", ScalarType(True, False, []), vocabulary) == expected


class Counts(BaseModel):
    red_squares: int
    has_green_square: bool


class NestedCounts(BaseModel):
    counts: Counts


class CountsByImage(BaseModel):
    image_1: Counts
    second_image: Counts
    green_squares_in_image2: int


def test_nested_fields_get_the_boxes_answers(assistant, image_path):
    assistant.predictor.arbiter = Arbiter()
    [reply] = assistant.ask(image_path, "Describe it.", schema=NestedCounts)
    assert (reply.data, reply.answered_by) == ({"counts": {"red_squares": 1, "has_green_square": True}}, "boxes")

    [reply] = assistant.ask([image_path.with_name("0.png"), image_path], "Describe them.", schema=CountsByImage)
    assert reply.answered_by == "boxes"
    assert reply.data == {
        "image_1": {"red_squares": 0, "has_green_square": False},
        "second_image": {"red_squares": 1, "has_green_square": True},
        "green_squares_in_image2": 1,
    }

    counts = build_object_schema(red_squares=DIGIT, name=SHORT_STRING)
    counts["properties"]["parts"] = {"$ref": "#/$defs/counts"}
    schema = build_object_schema(counts={"$ref": "#/$defs/counts"}) | {"$defs": {"counts": counts}}
    [prompt] = assistant.build_prompts([Example(*require_images([image_path]), ("Describe it.",))])
    question = assistant.build_structured_question(prompt, schema)
    assert [field.path for field in question.fields] == [("counts", "red_squares")]


@pytest.mark.parametrize("schema", [SCHEMAS[0], {"type": "integer", "minimum": 10**8}])
def test_truncated_output_is_never_valid_json(untrained, image_path, schema):
    assistant = Assistant.from_recipe(untrained, {"testing.max_new_tokens": 3})
    [reply] = assistant.ask(image_path, "Why?", schema=schema)
    assert (reply.is_truncated, reply.data) == (True, None)
    options = {"model": "any", "messages": build_messages(image_path, "Why?")}
    options["response_format"] = to_response_format(schema)
    client = make_openai_client(assistant)
    [choice] = client.chat.completions.create(**options).choices
    assert choice.finish_reason == "length"
    for text in (
        reply.answer,
        choice.message.content,
        join_deltas(client.chat.completions.create(**options, stream=True)),
    ):
        with pytest.raises(json.JSONDecodeError):
            json.loads(text)


def test_json_object_starts_an_object(assistant, image_path):
    messages = build_messages(image_path, "Why?")
    options = {"response_format": {"type": "json_object"}, "max_tokens": 4}
    completion = make_openai_client(assistant).chat.completions.create(model="any", messages=messages, **options)
    assert completion.choices[0].message.content.startswith("{")


def test_an_invalid_schema_gets_a_400_that_names_the_cause(assistant, image_path, serve):
    fetched_paths = []
    url = serve(lambda request: fetched_paths.append(request.path) or (200, {}, b'{"type": "integer"}'))
    deep_schema = DIGIT
    for _ in range(40):
        deep_schema = {"items": deep_schema}
    cases = [
        ({"type": "text"}, "Invalid type: text"),
        ([], "must be a JSON object"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": url}, "invalid or not supported"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"description": "x" * 16_000}, "limit of 16,000 characters"),
        (deep_schema, "limit of 32 levels"),
        (build_object_schema(**{f"f{index}": {} for index in range(101)}), "101 top-level fields"),
    ]
    client = make_openai_client(assistant)
    options = {"model": "any", "messages": build_messages(image_path, "Why?")}
    for schema, cause in cases:
        with pytest.raises(openai.BadRequestError, match=cause) as error_info:
            client.chat.completions.create(**options, response_format=to_response_format(schema))
        assert error_info.value.param == "response_format"
        with pytest.raises(InputError, match=cause):
            assistant.ask(image_path, "Why?", schema=schema)
    assert not fetched_paths
    with pytest.raises(openai.BadRequestError, match="`stop` could end"):
        client.chat.completions.create(**options, response_format=to_response_format(DIGIT), stop="1")


def test_ask_writes_a_column_for_each_field(cli, untrained, image_path):
    fields = {"size": DIGIT, "answer": {"const": "=1+1"}, "=flag": {"const": True}, "tags": {"const": ["é"]}}
    Path("schema.json").write_text(json.dumps(build_object_schema(**fields)))
    command = ["ask", image_path, "Why?", "--config", untrained, "--schema", "schema.json"]
    for name in ("answers.csv", "answers.xlsx"):
        data = json.loads(cli(*command, "--testing.max_new_tokens", 99, "--out", name, "--json"))["data"]
    header, row = csv.reader(Path("answers.csv").read_text().splitlines())
    assert header[2:8] == ["answer", "size", "answer.answer", "'=flag", "tags", "detections"]
    assert row[3:7] == [str(data["size"]), "'=1+1", "true", '["é"]']
    _, cells = openpyxl.load_workbook("answers.xlsx").active.values
    assert cells[3:7] == (data["size"], "=1+1", True, '["é"]')

    with pytest.raises(InputError, match=r"2.png: the JSON is incomplete after 6 tokens"):
        cli(*command)
    Path("schema.json").write_text('{"type": "text"}')
    with pytest.raises(InputError, match=r"schema.json: The schema is invalid"):
        cli(*command)


def test_an_endpoint_gets_the_schema_and_must_return_complete_json(untrained, image_path, chat_server):
    bodies = []
    replies = ["2", '{"red_squares": 2, "name": "a"}', "9.", {"message": {"content": "12"}, "finish_reason": "length"}]
    url = chat_server(lambda body: bodies.append(body) or replies.pop(0))
    assistant = Assistant.from_recipe(untrained, {"model.endpoint.url": url})
    [reply] = assistant.ask(image_path, "Why?", schema=build_object_schema(red_squares=DIGIT, name=SHORT_STRING))
    assert reply.data == {"red_squares": 2, "name": "a"}
    assert "response_format" not in bodies[0]
    assert bodies[1]["response_format"]["json_schema"]["schema"]["properties"]["red_squares"]["const"] == 2
    for _ in range(2):
        with pytest.raises(InputError, match="1 of 1 requests failed"):
            assistant.ask(image_path, "Why?", schema=DIGIT)
