"""The predictor for `testing.answer_with: detector`, which uses no language model."""

from collections.abc import Sequence
from typing import Any

from detinfuse.config.schema import Config
from detinfuse.inference.arbitration.image_analysis import compare_image_counts, find_single_image_question
from detinfuse.inference.prediction import BOXES, Prediction
from detinfuse.inference.predictor import Predictor
from detinfuse.models.evidence.detector_answers import answer_from_detections
from detinfuse.models.evidence.paraphrases import PARAPHRASES
from detinfuse.models.evidence.templates import QUESTION_TEMPLATES
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.utils import InputError
from detinfuse.utils.cache import compute_fingerprint


class DetectorOnlyPredictor(Predictor):
    """Computes answers from the detections. The answer to a question that matches no template is empty."""

    def __init__(self, config: Config, prompt_builder: DetectionPromptBuilder) -> None:
        self.prompt_builder = prompt_builder
        self.class_groups = config.detection.class_groups

    def get_cache_key(self) -> dict[str, Any]:
        return {"answer_with": "detector", "reader": compute_fingerprint([QUESTION_TEMPLATES, PARAPHRASES])}

    def predict(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        report_disagreement: bool = False,
        schemas: Sequence[str] | None = None,
    ) -> list[Prediction]:
        if schemas:
            raise InputError("With testing.answer_with: detector, a schema can have only counts and existence fields")
        predictions = []
        for prompt in prompts:
            predictions.append(Prediction(self._compute_answer(prompt) or "", BOXES, evidence=prompt.last_evidence))
        return predictions

    def _compute_answer(self, prompt: Prompt) -> str | None:
        single_image = find_single_image_question(prompt)
        if prompt.image_prompts and not single_image:
            output = compare_image_counts(prompt, self.prompt_builder.get_vocabulary(prompt))
            return output.text if output else None
        question, image_prompt = single_image or (prompt.example.question_text, prompt)
        return answer_from_detections(question, image_prompt.unfiltered_detections, self.class_groups)
