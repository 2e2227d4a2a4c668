"""A question with a JSON schema, answered in two stages.

First, each field that counts a class or asks whether it exists is asked as a short question, with its own evidence.
Then the model writes the JSON, under a schema in which those fields are constants.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from detinfuse.data.examples import Example, format_image_label
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION, strip_instructions
from detinfuse.inference.prediction import Prediction
from detinfuse.inference.predictor import Predictor
from detinfuse.inference.structured.fields import (
    ANSWER_FIELD_NAMES,
    ScalarType,
    build_nested_field_question,
    get_scalar_type,
    parse_field_value,
    split_field_name,
    split_off_image,
)
from detinfuse.inference.structured.schemas import (
    FieldPath,
    Schema,
    add_constant,
    get_fields,
    iter_subschemas,
    list_field_paths,
)
from detinfuse.models.evidence.vocabulary import ClassVocabulary
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder

MAX_FIELD_ANSWER_TOKENS = 16
JSON_INSTRUCTION = "Answer in JSON."
# An object with only these keywords is determined by the values of its fields.
_PLAIN_OBJECT_KEYWORDS = frozenset(
    "type properties required additionalProperties title description $defs $schema".split()
)
# Through such a reference, a constant would also apply to other parts of the answer.
_SELF_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')


class FieldQuestion(NamedTuple):
    """The short question for the field at `path`, or for the entire answer if that is empty."""

    path: FieldPath
    scalar_type: ScalarType
    prompt: Prompt


class StructuredQuestion:
    """The prompts of both stages for one question.

    Args:
        prompt: The question, as it would be asked without a schema.
        schema: A result of `validate_schema`.
        build_prompts: Runs the detectors on examples, and returns their prompts.

    Attributes:
        fields: The questions of the first stage.
        prompt: The prompt of the second stage.
    """

    def __init__(
        self,
        prompt: Prompt,
        schema: Schema,
        prompt_builder: DetectionPromptBuilder,
        build_prompts: Callable[[Sequence[Example]], list[Prompt]],
    ) -> None:
        self._schema = schema
        self._values: dict[FieldPath, Any] = {}
        self._field_predictions: list[Prediction] = []
        self.fields = []
        if prompt.unfiltered_detections and not _SELF_REFERENCE.search(json.dumps(schema)):
            for path, scalar_type, example in self._list_candidates(prompt, prompt_builder):
                [field_prompt] = build_prompts([example])
                if prompt_builder.find_mentions(field_prompt)[-1]:
                    self.fields.append(FieldQuestion(path, scalar_type, field_prompt))
        example = _append_instruction(prompt.example, self._build_instruction())
        self.prompt = build_prompts([example])[0] if prompt.unfiltered_detections else prompt._replace(example=example)

    def _list_candidates(
        self, prompt: Prompt, prompt_builder: DetectionPromptBuilder
    ) -> list[tuple[FieldPath, ScalarType, Example]]:
        """Return the path, the type and the example of each field that can be asked as a short question."""
        example = prompt.example
        vocabulary = prompt_builder.get_vocabulary(prompt)
        candidates = []
        for path, field in list_field_paths(self._schema) or [((), self._schema)]:
            if not isinstance(field, dict) or "const" in field:
                continue
            scalar_type = get_scalar_type(field, self._schema)
            if not any(scalar_type):
                continue
            description = _get_description(field)
            question = _build_question(prompt, path or ("",), description, scalar_type, vocabulary)
            if question:
                field_example = example._replace(turns=(question,), question_text=question)
            elif not path or (len(path) == 1 and split_field_name(path[0]) in ANSWER_FIELD_NAMES and not description):
                field_example = example
            else:
                continue
            candidates.append((path, scalar_type, _append_instruction(field_example, SHORT_ANSWER_INSTRUCTION)))
        return candidates

    def _build_instruction(self) -> str:
        """List the fields that the model writes, so that it reads their descriptions and gets evidence for them."""
        short_question_paths = {field.path for field in self.fields}
        fields = list_field_paths(self._schema)
        # Through a definition, several paths can have one schema.
        omitted_ids = {id(field) for path, field in fields if path in short_question_paths}
        omitted_ids -= {id(field) for path, field in fields if path not in short_question_paths}
        lines = [JSON_INSTRUCTION]
        for subschema in iter_subschemas(self._schema):
            for name, field in get_fields(subschema).items():
                if id(field) not in omitted_ids:
                    description = _get_description(field) if isinstance(field, dict) else ""
                    lines.append(f"{split_field_name(name)}: {description}" if description else split_field_name(name))
        return "\n- ".join(lines)

    def set_field_answers(self, predictions: Sequence[Prediction]) -> None:
        """Fix the value of each of `fields` whose answer the schema accepts. The model writes the others."""
        for field, prediction in zip(self.fields, predictions, strict=True):
            question = strip_instructions(field.prompt.example.turns[-1])
            value = parse_field_value(prediction.text, question, field.scalar_type)
            if value is not None and (fixed_schema := add_constant(self._schema, field.path, value)):
                self._schema = fixed_schema
                self._values[field.path] = value
                self._field_predictions.append(prediction)

    @property
    def schema_text(self) -> str:
        """The schema for the second stage."""
        return json.dumps(self._schema)

    def get_fixed_prediction(self) -> Prediction | None:
        """Return the answer if the first stage determined all of it, so that no second stage is needed."""
        value = self._build_value(self._schema, ())
        if value is None:
            return None
        confidences = [prediction.confidence for prediction in self._field_predictions]
        confidence = None if None in confidences else max(round(math.prod(filter(None, confidences)), 3), 0.001)
        prediction = self._merge_predictions(json.dumps(value, ensure_ascii=False), self._field_predictions)
        return prediction._replace(confidence=confidence)

    def _build_value(self, schema: Any, path: FieldPath) -> Any:
        """Return the value at `path` if the first stage determined all of it, and otherwise None."""
        if path in self._values:
            return self._values[path]
        if not (isinstance(schema, dict) and get_fields(schema) and _PLAIN_OBJECT_KEYWORDS.issuperset(schema)):
            return None
        value = {name: self._build_value(field, (*path, name)) for name, field in get_fields(schema).items()}
        return None if None in value.values() or set(schema.get("required", [])) - value.keys() else value

    def merge_prediction(self, prediction: Prediction) -> Prediction:
        """Return the second stage's `prediction`, with the sources and the evidence of both stages."""
        merged = self._merge_predictions(prediction.text, [*self._field_predictions, prediction])
        return merged._replace(is_truncated=prediction.is_truncated)

    @staticmethod
    def _merge_predictions(text: str, predictions: Sequence[Prediction]) -> Prediction:
        return Prediction(
            text,
            " and ".join(dict.fromkeys(prediction.source for prediction in predictions)),
            evidence=" ".join(dict.fromkeys(prediction.evidence for prediction in predictions if prediction.evidence)),
            has_detections=any(prediction.has_detections for prediction in predictions),
        )


def predict_structured_answers(
    predictor: Predictor, questions: Sequence[StructuredQuestion], max_new_tokens: int
) -> list[Prediction | None]:
    """Run each stage for all `questions` together. A question for which a request failed gets None."""
    field_prompts = [field.prompt for question in questions for field in question.fields]
    all_field_predictions = iter(predictor.predict(field_prompts, MAX_FIELD_ANSWER_TOKENS))
    predictions: list[Prediction | None] = [None] * len(questions)
    pending_indices = []
    for index, question in enumerate(questions):
        field_predictions = [next(all_field_predictions) for _ in question.fields]
        if None not in field_predictions:
            question.set_field_answers(list(filter(None, field_predictions)))
            predictions[index] = question.get_fixed_prediction()
            if not predictions[index]:
                pending_indices.append(index)
    prompts = [questions[index].prompt for index in pending_indices]
    schemas = [questions[index].schema_text for index in pending_indices]
    for index, prediction in zip(
        pending_indices, predictor.predict(prompts, max_new_tokens, schemas=schemas), strict=True
    ):
        predictions[index] = prediction and questions[index].merge_prediction(prediction)
    return predictions


def _build_question(
    prompt: Prompt, path: FieldPath, description: str, scalar_type: ScalarType, vocabulary: ClassVocabulary
) -> str:
    """Return the question that a field asks, or "". With several images, the field or the user must name its image."""
    if not prompt.image_prompts:
        return build_nested_field_question(path, description, scalar_type, vocabulary)
    names, image_index = split_off_image(path, len(prompt.image_prompts))
    question = build_nested_field_question(names, description, scalar_type, vocabulary)
    if image_index is None:
        image_index = prompt.get_image_references()[-1].scope
    if question and image_index is not None and 0 <= image_index < len(prompt.image_prompts):
        return f"{format_image_label(image_index)}\n{question}"
    return question if description.endswith("?") else ""


def _get_description(field: Schema) -> str:
    description = field.get("description")
    return " ".join(description.split()) if isinstance(description, str) else ""


def _append_instruction(example: Example, instruction: str) -> Example:
    """Replace any answer-format instruction of the last question with `instruction`."""
    question = f"{strip_instructions(example.turns[-1])}\n{instruction}".lstrip()
    return example._replace(turns=(*example.turns[:-1], question))
