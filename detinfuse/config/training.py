"""The `training` and `pretraining` sections of the config."""

import dataclasses
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.components import ClassConfig
from detinfuse.config.fields import STRICT, Proportion, declare_added_field


@dataclass(config=STRICT, frozen=True)
class TrainingConfig:
    """One training stage.

    Args:
        data: Conversation files or question tables. `--train` sets this.
        image_root: The directory that their image paths are relative to. null is each file's directory.
        epochs: The number of passes over the data.
        rehearsal: Add this fraction of general questions, with the base model's answers, to reduce forgetting.
        evidence_examples: With `detection.evidence`, add this many generated conversations that use the evidence.
        batch_size: The number of conversations in one optimizer step, summed over all ranks.
        max_branches: The maximum number of conversations on one image that stay together in the shuffle. 1 is the
            paper's uniform shuffle.
        micro_batch_tokens: The maximum number of tokens in one forward pass. It limits memory use, and changes only
            rounding and dropout masks. auto is 1,024 on a CPU, and depends on the free memory on a GPU.
        lora_lr: LoRA's peak learning rate. null disables LoRA training.
        projector_lr: The projector's peak learning rate. null keeps the projector frozen.
        optimizer: A subclass of `torch.optim.Optimizer`. null is AdamW. It gets the learning rates above.
        lr_scheduler: A subclass of `torch.optim.lr_scheduler.LRScheduler`, which is stepped after each optimizer step.
            null is a linear warmup and a cosine decay.
        warmup: The fraction of the steps that are learning rate warmup, unless `lr_scheduler` is set.
        weight_decay: The optimizer's weight decay.
        max_grad_norm: Gradients are clipped to this norm. null disables clipping.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory. auto does so in as few
            layers as the memory allows.
        checkpoint_steps: The number of optimizer steps between checkpoints.
        validation: Benchmarks to score after each epoch, as NAME[=PATH].
        keep_best: Keep the weights that scored best on the first `validation` benchmark, instead of the last weights.
        skip_broken_images: Skip records whose image is missing or unreadable, and list them in the run directory.
        skip_unanswered: Skip conversations that have no answer, and list them in the run directory.
        skip_long_questions: Skip records whose first question leaves no tokens for an answer within
            `model.max_length`, and list them in the run directory.
    """

    data: list[str] = dataclasses.field(default_factory=list)
    image_root: str | None = None
    epochs: PositiveInt = 1
    rehearsal: Proportion = 0.0
    evidence_examples: NonNegativeInt = 0
    batch_size: PositiveInt = 128
    max_branches: PositiveInt = 16
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    lora_lr: PositiveFloat | None = 2e-4
    projector_lr: PositiveFloat | None = None
    optimizer: ClassConfig | None = declare_added_field(None)
    lr_scheduler: ClassConfig | None = declare_added_field(None)
    warmup: Proportion = 0.03
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    checkpoint_steps: PositiveInt = 50
    validation: list[str] = dataclasses.field(default_factory=list)
    keep_best: bool = False
    skip_broken_images: bool = False
    skip_unanswered: bool = False
    skip_long_questions: bool = False
