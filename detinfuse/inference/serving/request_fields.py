"""The request fields that a local model accepts. Any other could change the answer, so it is rejected."""

import secrets
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from detinfuse.config.fields import Proportion
from detinfuse.inference.serving.protocol import ApiError, ChatRequest, ExtensibleModel, convert_validation_error
from detinfuse.inference.structured.schemas import Schema, validate_schema
from detinfuse.models.generation import Sampling
from detinfuse.utils import InputError

MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 20
# A lower temperature selects the most likely token, since dividing by it could overflow.
MIN_TEMPERATURE = 1e-5

# These affect only random sampling. A local model ignores `top_a` and `typical_p`.
SAMPLING_FIELDS = frozenset({"temperature", "top_p", "top_k", "top_a", "min_p", "typical_p", "seed"})
# The model never calls a tool, which the API allows unless `tool_choice` requires a call.
TOOL_FIELDS = frozenset({"tools", "functions"})
# These concern accounting, caching or scheduling.
METADATA_FIELDS = frozenset(
    """user metadata store service_tier safety_identifier request_id session_id priority keep_alive prediction
    prompt_cache_key prompt_cache_retention cache_prompt cache_salt parallel_tool_calls""".split()
)
# Chat templates render neither a participant's name nor the annotations and reasoning of an earlier reply.
MESSAGE_METADATA_FIELDS = frozenset({"name", "id", "annotations", "reasoning", "reasoning_content", "cache_control"})
# By field, the values that do not change the answer.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    **{name: [1] for name in ("best_of", "repetition_penalty", "repeat_penalty", "length_penalty")},
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_tokens")},
    **{name: [False] for name in ("ignore_eos", "echo", "use_beam_search", "continue_final_message")},
    **{name: [False] for name in ("include_stop_str_in_output", "do_sample", "enable_thinking", "think")},
    **{name: [True] for name in ("add_generation_prompt", "skip_special_tokens")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{name: [[]] for name in ("stop_token_ids", "bad_words")},
    "logit_bias": [{}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
}
NEUTRAL_MESSAGE_VALUES: dict[str, list[Any]] = {"tool_calls": [[]], "images": [[]]}


class JsonSchemaFormat(BaseModel):
    definition: Any = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None


class LocalFields(BaseModel):
    """The fields that a local model applies, beyond those of `ChatRequest`. A proxy forwards them unvalidated.

    Attributes:
        disagreement: Also run the model where the boxes answer alone, to fill in the response's `disagreement`.
    """

    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    top_p: Proportion = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Proportion = 0.0
    seed: int = Field(default_factory=lambda: secrets.randbits(64))
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    response_format: ResponseFormat = ResponseFormat()
    disagreement: bool = False

    def get_sampling(self, choice_index: int) -> Sampling | None:
        if self.temperature < MIN_TEMPERATURE:
            return None
        return Sampling(self.temperature, self.seed + choice_index, self.top_p, self.top_k, self.min_p)

    def load_schema(self) -> Schema | None:
        """Return the validated schema of `response_format`, or None for plain text."""
        response_format = self.response_format
        if response_format.type == "text":
            return None
        if response_format.type == "json_object":
            return {"type": "object"}
        try:
            if not response_format.json_schema:
                raise InputError("response_format has the type json_schema, but no `json_schema`")
            return validate_schema(response_format.json_schema.definition)
        except InputError as error:
            raise ApiError(400, str(error), "invalid_schema", "response_format") from None


def parse_local_fields(request: ChatRequest) -> LocalFields:
    """Return the fields of `request` for a local model. Raise a 400 `ApiError` if one is invalid or unsupported."""
    extra_fields = {name: value for name, value in (request.model_extra or {}).items() if value is not None}
    try:
        fields = LocalFields.model_validate(extra_fields)
    except ValidationError as error:
        raise convert_validation_error(error) from None
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError(400, "`top_logprobs` requires `logprobs` to be true", param="top_logprobs")
    if request.stop and fields.response_format.type != "text":
        raise ApiError(400, "`stop` could end the answer inside the JSON of `response_format`. Remove it", param="stop")
    for name in ("tool_choice", "function_call"):
        if extra_fields.get(name, "none") not in NEUTRAL_VALUES[name]:
            message = f"This model cannot call tools, so `{name}` must be auto or none. For JSON, use `response_format`"
            raise ApiError(400, message, "unsupported_parameter", name)
    _check_unsupported_fields(request)
    return fields


def _check_unsupported_fields(request: ChatRequest) -> None:
    """Raise a 400 `ApiError` for the first field, at any depth, that the local model would have to ignore."""
    accepted_fields = {*LocalFields.model_fields, *SAMPLING_FIELDS, *TOOL_FIELDS, *METADATA_FIELDS}
    _check_extra_fields(request, "", accepted_fields, NEUTRAL_VALUES)
    for message_index, message in enumerate(request.messages):
        _check_extra_fields(message, f"messages.{message_index}.", MESSAGE_METADATA_FIELDS, NEUTRAL_MESSAGE_VALUES)
        if isinstance(message.content, str):
            continue
        for part_index, part in enumerate(message.content):
            prefix = f"messages.{message_index}.content.{part_index}."
            _check_extra_fields(part, prefix, {"cache_control", "uuid"}, {})
            if part.image_url:
                # A local model has one resolution.
                _check_extra_fields(part.image_url, f"{prefix}image_url.", {"detail"}, {})


def _check_extra_fields(
    model: ExtensibleModel, prefix: str, ignored_fields: Collection[str], neutral_values: Mapping[str, list[Any]]
) -> None:
    for name, value in (model.model_extra or {}).items():
        if name not in ignored_fields and value not in (None, *neutral_values.get(name, [])):
            raise ApiError(
                400,
                f"This model does not support `{name}`. Remove {prefix}{name}",
                "unsupported_parameter",
                prefix + name,
            )
