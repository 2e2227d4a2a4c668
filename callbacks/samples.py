"""The callback that logs sample images to TensorBoard, with their boxes, prompts and answers."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from detinfuse.callbacks.predictions import get_datamodule, get_evaluator
from detinfuse.data.detections import Detections
from detinfuse.data.drawing import draw_detections
from detinfuse.data.images import ImageInfo, load_image
from detinfuse.data.instructions import replace_short_instruction
from detinfuse.models.prompts.prompt import Prompt

MAX_SAMPLE_IMAGES = 4
MAX_SIDE_PIXELS = 512


def log_sample_image(
    trainer: Trainer, tag: str, image: ImageInfo, detections: Iterable[Detections], text: str = ""
) -> None:
    """Log `image` with its boxes, and `text` if there is any. Do nothing unless this is rank 0 with TensorBoard."""
    if not (trainer.is_global_zero and isinstance(trainer.logger, TensorBoardLogger)):
        return
    writer = trainer.logger.experiment
    drawing = draw_detections(load_image(image.path), detections, MAX_SIDE_PIXELS)
    writer.add_image(tag, np.asarray(drawing), trainer.global_step, dataformats="HWC")
    if text:
        # TensorBoard renders Markdown, except in an indented block.
        writer.add_text(tag, textwrap.indent(text, "    "), trainer.global_step)


class SampleLogger(Callback):
    """Log up to `MAX_SAMPLE_IMAGES` images of the first training step, and of each benchmark in each evaluation."""

    def __init__(self) -> None:
        # The digests of the logged images, by group name and step.
        self._logged_digests: dict[tuple[str, int], list[str]] = defaultdict(list)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        if trainer.global_step != 1:
            return
        for prompt in batch.prompts:
            question, answer = prompt.example.turns[:2]
            first_turn_example = prompt.example._replace(turns=(question,))
            first_turn_prompt = prompt._replace(example=first_turn_example, evidence=prompt.evidence[:1])
            self._log_sample(trainer, "training", first_turn_prompt, answer)

    def on_test_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        label = get_evaluator(trainer).datasets[batch.dataset_index].label
        for prompt, answer in zip(batch.prompts, outputs["answers"], strict=True):
            self._log_sample(trainer, label, prompt, answer)

    on_validation_batch_end = on_test_batch_end

    def _log_sample(self, trainer: Trainer, group_name: str, prompt: Prompt, answer: str | None) -> None:
        logged_digests = self._logged_digests[group_name, trainer.global_step]
        image = prompt.example.image
        if not image or len(logged_digests) >= MAX_SAMPLE_IMAGES or image.digest in logged_digests:
            return
        logged_digests.append(image.digest)
        question = replace_short_instruction("\n".join(prompt.build_turns()), get_datamodule(trainer).short_instruction)
        text = f"{prompt.detection_text}\n{question}\nAnswer: {answer}".strip()
        tag = f"samples_{group_name}/{len(logged_digests)}"
        log_sample_image(trainer, tag, image, prompt.detections.values(), text)
