"""Computes what the demo shows. Each result records its inputs, so that the page can hide it once those change."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from PIL import Image

from detinfuse.data.drawing import draw_detections
from detinfuse.data.examples import Example
from detinfuse.data.images import count_frames, load_image, require_images
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.inference.assistant import Assistant
from detinfuse.utils import InputError
from detinfuse.utils.errors import describe_resource_error

logger = logging.getLogger(__name__)

MAX_IMAGE_SIDE = 1024
ANSWER_TITLES = {True: "With detections", False: "Without detections"}


class Inputs(NamedTuple):
    """The values of the page's controls. `image_path` is "" until an image is uploaded."""

    image_path: str
    threshold: float
    question: str
    is_short: bool


class Request(NamedTuple):
    """One press of the Ask button. `sequence_number` distinguishes presses with the same inputs."""

    inputs: Inputs
    sequence_number: int


@dataclass
class Result:
    """The messages of one computation, as plain text. If `error` is set, the result is incomplete."""

    error: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Upload(Result):
    """An uploaded file.

    Args:
        preview: The decoded image, since a browser cannot show formats such as HEIC and TIFF.
        directory: Contains `path`, and is deleted when this object is garbage-collected.
    """

    path: str = ""
    preview: Image.Image | None = None
    directory: TemporaryDirectory[str] | None = None


@dataclass(kw_only=True)
class DetectionResult(Result):
    """`text` is the detection text and evidence, after truncation to the prompt limit."""

    inputs: Inputs
    drawing: Image.Image | None = None
    text: str = ""


@dataclass(kw_only=True)
class AnswerResult(Result):
    """`answers` maps each value of `ANSWER_TITLES` to its answer."""

    request: Request
    answers: dict[str, str] = field(default_factory=dict)


@contextmanager
def _record_error(result: Result, image_path: str) -> Iterator[None]:
    """Store the block's exception in `result`, with the image's name in place of its temporary path."""
    try:
        yield
    except InputError as error:
        directory, name = os.path.split(image_path)
        result.error = str(error)
        if image_path:
            result.error = result.error.replace(directory + os.sep, "").replace(f"{name}: not ", f"{name} is not ")
    except Exception as error:
        # Without a result, the page would show its progress bar forever.
        logger.exception("The demo could not process a request.")
        result.error = describe_resource_error(error) or f"{type(error).__name__}. The terminal shows the traceback"


def load_upload(uploaded_path: str) -> Upload:
    """Copy an uploaded file, and decode it as `fit` and `test` do.

    Gradio overwrites `uploaded_path` whenever any page uploads the same file, which would fail a running detection.
    """
    directory = TemporaryDirectory(prefix="detinfuse-upload-")
    path = str(Path(directory.name, Path(uploaded_path).name))
    upload = Upload(path=path, directory=directory)
    with _record_error(upload, path):
        shutil.copyfile(uploaded_path, path)
        upload.preview = load_image(path)
        upload.preview.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        frame_count = count_frames(path)
        if frame_count > 1:
            upload.warnings.append(f"{Path(path).name}: only page or frame 1 of {frame_count:,} is read.")
    return upload


def find_missing_input(inputs: Inputs) -> str:
    """Return an error message if `inputs` cannot be answered, and otherwise ""."""
    if not inputs.image_path:
        return "Upload an image first"
    return "" if inputs.question.strip() else "Type a question first"


class DemoModel:
    """Runs the detectors and the model. Calls must not overlap, because each sets the detector's threshold."""

    def __init__(self, assistant: Assistant) -> None:
        if not assistant.prompt_builder.detectors:
            raise InputError("The demo needs detections: set detection.objects or .texts, and detection.in_testing")
        self._assistant = assistant
        self._detectors = assistant.prompt_builder.detectors
        # The slider controls the first detector only.
        self._first_detector = next(iter(self._detectors.values()))
        self.min_threshold = self._first_detector.detector.score_floor
        self.default_threshold = self._first_detector.threshold

    def detect_objects(self, inputs: Inputs) -> DetectionResult:
        result = DetectionResult(inputs=inputs)
        if not inputs.image_path:
            return result
        self._first_detector.threshold = inputs.threshold
        user_text = f"{inputs.question}\n{SHORT_ANSWER_INSTRUCTION}" if inputs.is_short else inputs.question
        with _record_error(result, inputs.image_path):
            [image] = require_images([inputs.image_path], report_frames=False)
            [prompt] = self._assistant.build_prompts([Example(image, (user_text,), inputs.question, "The question")])
            result.drawing = draw_detections(
                load_image(image.path), prompt.detections.values(), MAX_IMAGE_SIDE, self._first_detector.labels
            )
            for kind, detections in prompt.detections.items():
                if warning := self._detectors[kind].describe_box_limit(len(detections)):
                    result.warnings.append(warning)
            prompt = self._assistant.truncate_prompt(prompt)
            if prompt.detection_text:
                detection_text = prompt.detection_text
            elif any(prompt.detections.values()):
                detection_text = "No detection fits in the prompt's token limit."
            else:
                detection_text = "Nothing is detected."
            result.text = f"{detection_text}\n{prompt.last_evidence}".strip()
        return result

    def answer_question(self, request: Request) -> AnswerResult:
        inputs = request.inputs
        result = AnswerResult(request=request)
        self._first_detector.threshold = inputs.threshold
        with _record_error(result, inputs.image_path):
            for with_detections, title in ANSWER_TITLES.items():
                [reply] = self._assistant.ask(
                    inputs.image_path, inputs.question, short=inputs.is_short, detections=with_detections
                )
                result.answers[title] = reply.answer
                if reply.is_truncated:
                    result.warnings.append(
                        f"The answer {title.lower()} was cut at the limit of {self._assistant.max_new_tokens} tokens. "
                        "To raise it, start the demo with --testing.max_new_tokens."
                    )
        return result
