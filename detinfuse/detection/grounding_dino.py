"""Grounding DINO through transformers. The authors' package cannot build a model with transformers 5."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.dataclasses import dataclass

from detinfuse.config.fields import STRICT, Proportion
from detinfuse.data.detections import Detections
from detinfuse.detection.hub_detector import PreprocessedImage
from detinfuse.detection.open_set import OpenSetDetector


@dataclass(config=STRICT)
class GroundingDino(OpenSetDetector):
    """An open-set detector that runs a `GroundingDinoForObjectDetection`.

    Args:
        text_threshold: A box is labeled with a phrase only if one of the phrase's tokens scores above this.
    """

    model: str = "IDEA-Research/grounding-dino-base"
    text_threshold: Proportion = 0.25

    default_threshold = 0.35
    image_input_names = ("pixel_values", "pixel_mask")

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"text_threshold": self.text_threshold}

    def load(self, device: str) -> None:
        import torch
        from transformers import AutoProcessor, GroundingDinoForObjectDetection

        from detinfuse.backends.pretrained import load_pretrained

        directory = self._source.fetch_directory()
        self._processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        self._model = load_pretrained(GroundingDinoForObjectDetection, directory, torch.float32).to(device)

    def _iter_captions(self, phrases: Sequence[str]) -> Iterator[tuple[list[int], dict[str, slice]]]:
        """Pack `phrases` into captions of the form "cat. dog." that fit the model's `max_text_len`.

        Yields:
            The token ids of a caption, and the token span of each phrase in it.
        """
        tokenizer = self._processor.tokenizer
        input_ids: list[int] = [tokenizer.cls_token_id]
        spans: dict[str, slice] = {}
        for phrase in phrases:
            # A period or a question mark would end the phrase, and brackets could form a special token.
            text = re.sub(r"[.?\[\]]", " ", phrase.lower()) + "."
            phrase_ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            if spans and len(input_ids) + len(phrase_ids) >= self._model.config.max_text_len:
                yield [*input_ids, tokenizer.sep_token_id], spans
                input_ids = [tokenizer.cls_token_id]
                spans = {}
            spans[phrase] = slice(len(input_ids), len(input_ids) + len(phrase_ids) - 1)
            input_ids += phrase_ids
        yield [*input_ids, tokenizer.sep_token_id], spans

    def get_image_processor(self) -> Any:
        return self._processor.image_processor

    def detect_preprocessed(self, images: Sequence[PreprocessedImage]) -> list[Detections]:
        # The model fuses the image with the caption, so a batch would need padded captions.
        return [self._detect_phrases(image, phrases) for image in images for phrases in image.phrase_lists]

    def _detect_phrases(self, image: PreprocessedImage, all_phrases: Sequence[str]) -> Detections:
        """Label each box with its best phrase. transformers' labels join tokens, as in "car taxi" or "##van"."""
        import torch
        from transformers.image_transforms import center_to_corners_format

        device = self._model.device
        image_inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in image.tensors.items()}
        labels = []
        scores = []
        boxes = []
        for input_ids, spans in self._iter_captions(all_phrases):
            with torch.inference_mode():
                outputs = self._model(input_ids=torch.tensor([input_ids], device=device), **image_inputs)
            token_scores = outputs.logits[0].sigmoid()
            phrase_scores = torch.stack([token_scores[:, span].amax(1) for span in spans.values()])
            best_scores, phrase_indices = phrase_scores.max(0)
            is_kept = best_scores > self.text_threshold
            phrases = list(spans)
            labels += [phrases[index] for index in phrase_indices[is_kept].tolist()]
            scores += token_scores[is_kept].amax(1).tolist()
            boxes += center_to_corners_format(outputs.pred_boxes[0, is_kept]).tolist()
        return Detections(labels, scores, boxes)
