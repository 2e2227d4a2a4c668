"""The demo's controls and events.

Handlers store their results in session state, and the page is rendered from that state and the current inputs. A
result that arrives after its inputs have changed is therefore never shown.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio
from gradio.themes import Base

from detinfuse.config.schema import Config
from detinfuse.data.images import MAX_FILE_BYTES
from detinfuse.inference.assistant import Assistant
from detinfuse.tools.demo.panels import CSS, SCROLL_SCRIPT, render_answer_panel, render_upload_panel
from detinfuse.tools.demo.results import (
    AnswerResult,
    DemoModel,
    DetectionResult,
    Inputs,
    Request,
    Upload,
    find_missing_input,
    load_upload,
)

MAX_QUESTION_LENGTH = 4000
# Passes a file that is dropped anywhere on the page to the upload button. A dragged <img> would count as such a file.
DROP_SCRIPT = """
document.addEventListener("dragstart", (event) => event.target.tagName === "IMG" && event.preventDefault());
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  const input = document.querySelector("input[type=file]");
  input.files = event.dataTransfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
});
"""


def launch_demo(config: Config, port: int | None) -> tuple[gradio.Blocks, str]:
    """Serve the demo on 127.0.0.1 in a background thread, and return the page and its URL.

    Args:
        port: The TCP port. None is the first free one from 7860.
    """
    model = DemoModel(Assistant(config))
    with gradio.Blocks(title="detinfuse", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        _DemoPage(model).register_events()
    # The default theme downloads its fonts from Google.
    theme = Base(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    _, url, _ = page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        ssr_mode=False,
        footer_links=[],
        theme=theme,
        css=CSS,
        max_file_size=MAX_FILE_BYTES,
        quiet=True,
        prevent_thread_lock=True,
    )
    return page, url


def _add_listener(
    triggers: list[Any], handler: Callable[..., Any], inputs: list[Any], outputs: list[Any], **options: Any
) -> None:
    """Run `handler` on each trigger. Triggers that fire while it runs cause one more call."""
    gradio.on(triggers, handler, inputs, outputs, trigger_mode="always_last", show_progress="hidden", **options)


class _DemoPage:
    """Creates the components in the enclosing `gradio.Blocks`. Methods with `*values` receive `self._controls`."""

    def __init__(self, model: DemoModel) -> None:
        self._model = model
        self._sequence_numbers = itertools.count(1)
        gradio.Markdown("**detinfuse.** Upload an image, and compare the answers with and without detections.")
        with gradio.Row():
            with gradio.Column():
                # `gradio.Image` as the input would discard other files without a message, and decode images itself.
                self._upload_button = gradio.UploadButton("Choose an image, or drop one on the page")
                self._upload_panel = gradio.HTML(js_on_load=SCROLL_SCRIPT + DROP_SCRIPT)
                self._image = gradio.Image(
                    label="Image", interactive=False, buttons=["fullscreen"], format="jpeg", height="min(50vh, 75vw)"
                )
                threshold: Any = gradio.Slider(
                    model.min_threshold, 1, model.default_threshold, step=0.01, label="Threshold"
                )
                # While a user types "0.5", the field is empty and then 0. Gradio's validation would reject both.
                threshold.preprocess = self._clamp_threshold
                self._threshold = threshold
                # The height is fixed: in one column, growing would push the answers out of the viewport.
                self._detection_text = gradio.Textbox(label="Detection text", interactive=False, lines=4, max_lines=4)
            with gradio.Column():
                self._question = gradio.Textbox(
                    label="Question", placeholder="How many cups are in the image?", max_length=MAX_QUESTION_LENGTH
                )
                short_checkbox = gradio.Checkbox(True, label="Answer in a word or phrase")
                self._ask_button = gradio.Button("Ask", variant="primary")
                self._answer_panel = gradio.HTML(js_on_load=SCROLL_SCRIPT)
        # The last valid upload, and the last `Request`, `DetectionResult` and `AnswerResult`.
        self._upload = gradio.State(Upload())
        self._request = gradio.State()
        self._detection = gradio.State()
        self._answer = gradio.State()
        self._controls: list[Any] = [self._upload, self._threshold, self._question, short_checkbox]

    def register_events(self) -> None:
        # The shared concurrency group makes a request wait for an upload that is being decoded.
        _add_listener(
            [self._upload_button.upload],
            self._accept_upload,
            [self._upload_button],
            [self._upload, self._upload_panel, self._request],
            concurrency_id="inputs",
        )
        _add_listener(
            [self._ask_button.click, self._question.submit],
            self._create_request,
            self._controls,
            [self._request, self._upload_panel],
            concurrency_id="inputs",
        )
        # One concurrency group serializes the calls of the model. The evidence depends on the answered question.
        _add_listener(
            [self._upload.change, self._threshold.change, self._answer.change],
            lambda *values: self._model.detect_objects(_build_inputs(*values)),
            self._controls,
            [self._detection],
            concurrency_id="model",
        )
        _add_listener(
            [self._request.change], self._answer_request, [self._request], [self._answer], concurrency_id="model"
        )
        _add_listener(
            [self._upload.change, self._detection.change],
            _render_image,
            [self._upload, self._detection],
            [self._image, self._detection_text],
        )
        result_states: list[Any] = [self._request, self._detection, self._answer]
        _add_listener(
            [component.change for component in (*result_states, *self._controls)],
            lambda request, detection, answer, *values: render_answer_panel(
                _build_inputs(*values), request, detection, answer
            ),
            [*result_states, *self._controls],
            [self._answer_panel],
        )

    def _clamp_threshold(self, value: float | None) -> float:
        if value is None:
            return self._model.default_threshold
        return min(max(value, self._model.min_threshold), 1)

    def _accept_upload(self, path: str) -> tuple[Any, str, None]:
        """Return the new upload, its messages and no request. After an invalid file, the previous image stays."""
        upload = load_upload(str(path))
        return gradio.skip() if upload.error else upload, render_upload_panel(upload), None

    def _create_request(self, upload: Upload, *values: Any) -> tuple[Request, str]:
        """Return the request, and the messages about the image that it refers to, without those about a later file."""
        return Request(_build_inputs(upload, *values), next(self._sequence_numbers)), render_upload_panel(upload)

    def _answer_request(self, request: Request | None) -> AnswerResult | None:
        if not request or find_missing_input(request.inputs):
            return None
        return self._model.answer_question(request)


def _build_inputs(upload: Upload, threshold: float, question: str | None, is_short: bool) -> Inputs:
    return Inputs(upload.path, threshold, question or "", is_short)


def _render_image(upload: Upload, detection: DetectionResult | None) -> tuple[Any, str]:
    """Return the image, with its boxes once they have arrived, and the detection text."""
    if not upload.path:
        return None, ""
    if not detection or detection.inputs.image_path != upload.path:
        return gradio.update(value=upload.preview, label="Detecting…"), ""
    return gradio.update(value=detection.drawing or upload.preview, label=Path(upload.path).name), detection.text
