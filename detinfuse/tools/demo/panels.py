"""The HTML of the demo's messages, progress bar and answers. The template escapes all text."""

from collections.abc import Mapping, Sequence

import jinja2

from detinfuse.tools.demo.results import AnswerResult, DetectionResult, Inputs, Request, Upload, find_missing_input

CSS = """
.html-container { padding: 0 !important; }
.panel-content { display: grid; gap: .5rem; overflow-wrap: anywhere; scroll-margin: .5rem; }
.panel-content p { margin: 0; padding: .5rem .75rem; }
.panel-content p[role=alert] { border-left: 4px solid #dc2626; background: #dc262618; }
.panel-content p[role=note] { border-left: 4px solid #d97706; background: #d9770618; }
.panel-content section { padding: .5rem .75rem; border-left: 4px solid var(--border-color-primary); }
.panel-content h2 { margin: 0; font-size: var(--text-sm); color: var(--block-title-text-color); }
.panel-content output { display: block; max-height: 30dvh; overflow-y: auto; white-space: pre-wrap; }
.panel-content progress { display: block; width: 100%; }
"""
# Runs in each panel's component, whose API provides `watch` and `element`.
SCROLL_SCRIPT = """
watch("value", () => element.querySelector("[data-scroll-key]")?.scrollIntoView({ block: "nearest" }));
"""
_TEMPLATE = jinja2.Template(
    """<div class="panel-content" aria-live="polite" {% if scroll_key %}data-scroll-key="{{ scroll_key }}"{% endif %}>
{% for error in errors %}<p role="alert">{{ error }}</p>{% endfor %}
{% if is_pending %}<label>Answering…<progress></progress></label>{% endif %}
{% for title, answer in answers.items() %}
<section><h2>{{ title }}</h2><output aria-label="{{ title }}" tabindex="0">{{ answer }}</output></section>
{% endfor %}
{% for warning in warnings %}<p role="note">{{ warning }}</p>{% endfor %}
</div>""",
    autoescape=True,
)


def _render_panel(
    errors: Sequence[str], warnings: Sequence[str], answers: Mapping[str, str], is_pending: bool, scroll_key: object
) -> str:
    """Return a panel's HTML. With a true `scroll_key`, it scrolls into view when its content or that key changes."""
    distinct_errors = dict.fromkeys(filter(None, errors))
    return _TEMPLATE.render(
        errors=distinct_errors, warnings=warnings, answers=answers, is_pending=is_pending, scroll_key=scroll_key
    )


def render_upload_panel(upload: Upload) -> str:
    """Return the messages about the last uploaded file."""
    if not (upload.error or upload.warnings):
        return ""
    return _render_panel([upload.error], upload.warnings, {}, is_pending=False, scroll_key=1)


def render_answer_panel(
    inputs: Inputs, request: Request | None, detection: DetectionResult | None, answer: AnswerResult | None
) -> str:
    """Return the progress bar, answers and messages that apply to the current `inputs`."""
    errors = []
    warnings = []
    answers = {}
    is_pending = False
    scroll_key = 0
    if detection and detection.inputs.image_path == inputs.image_path:
        # An error after the boxes were drawn can be due to the question.
        if not detection.drawing or detection.inputs == inputs:
            errors.append(detection.error)
        if detection.inputs.threshold == inputs.threshold:
            warnings += detection.warnings
    if request and request.inputs == inputs:
        scroll_key = request.sequence_number
        if missing_input := find_missing_input(inputs):
            errors.append(missing_input)
        elif answer and answer.request == request:
            errors.append(answer.error)
            warnings = answer.warnings + warnings
            answers = answer.answers
        else:
            is_pending = True
    return _render_panel(errors, warnings, answers, is_pending, scroll_key or int(any(errors)))
