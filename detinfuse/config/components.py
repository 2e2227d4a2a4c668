"""Config sections that occur under several keys: a class with its arguments, a detector, and an endpoint."""

import dataclasses
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT, Proportion


@dataclass(config=STRICT, frozen=True)
class ClassConfig:
    """A class and its arguments. `detinfuse.config.extensions` constructs it.

    Args:
        class_path: The import path of the class. Its module can be in the working directory.
        init_args: The arguments of its constructor.
    """

    class_path: str
    init_args: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(config=STRICT, frozen=True)
class DetectorConfig(ClassConfig):
    """One detector.

    Args:
        class_path: The import path of a subclass of `detinfuse.detection.Detector`.
        threshold: Boxes with a score above this are used. It is reset if the detector or its weights are replaced.
            null is the detector's default.
    """

    threshold: Proportion | None = None


@dataclass(config=STRICT, frozen=True)
class EndpointConfig:
    """An OpenAI-compatible server.

    Args:
        url: The base URL, such as http://127.0.0.1:8000/v1.
        key_variable: The environment variable that holds the API key. The key itself is never saved.
        concurrency: The maximum number of concurrent requests.
        retries: The number of retries after a transient failure, with exponential backoff.
        timeout: The timeout of one request, in seconds.
        parameters: Additional fields of each request, such as reasoning_effort. A field that is null is omitted.
    """

    # The URL is saved with the run, so it must not have credentials or a query string, which can hold secrets.
    url: Annotated[str, Field(pattern=r"^https?://[^@?\s]+$")] | None = None
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"
    concurrency: Annotated[PositiveInt, Field(le=256)] = 4
    retries: NonNegativeInt = 4
    timeout: PositiveFloat = 120.0
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
