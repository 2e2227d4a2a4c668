"""Identifies what produced a test's answers: the run's model, another model, an endpoint, or the detector alone."""

from detinfuse.runs.directory import RunDirectory


def uses_run_adapter(test: RunDirectory, run: RunDirectory) -> bool:
    """Return whether `test` was run with the adapter weights that `run` holds."""
    adapter_digest = test.get_identity("test")["model"].get("adapter")
    return bool(adapter_digest) and adapter_digest == run.get_adapter_digest()


def describe_answer_source(test: RunDirectory, run: RunDirectory) -> str:
    """Return a label for `test` among the tests of `run`, such as "the untrained model, with detections"."""
    test_part = test.read_parts()["test"]
    model_identity = test_part["identity"]["model"]
    detection_note = "with detections" if test_part["identity"]["detection"] else "without detections"
    if not model_identity or model_identity.get("answer_with") == "detector":
        return "the detector alone"
    if "url" in model_identity:
        return f"the served {model_identity['name']}, {detection_note}"
    if test_part.get("is_control"):
        return f"the run before fine-tuning, {detection_note}"
    if not run.get_adapter_digest() or uses_run_adapter(test, run):
        return detection_note
    if model_identity["adapter"]:
        return f"another adapter, {detection_note}"
    return f"the untrained model, {detection_note}"
