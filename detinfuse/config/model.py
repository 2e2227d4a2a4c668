"""The `model` section of the config."""

import dataclasses
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from detinfuse.config.components import EndpointConfig
from detinfuse.config.fields import STRICT, Proportion, declare_added_field


@dataclass(config=STRICT, frozen=True)
class LoraConfig:
    """LoRA on the linear layers of the language model's blocks.

    Args:
        rank: The rank of each LoRA update.
        alpha: Each update is scaled by alpha / rank.
        dropout: The dropout probability on each update's input, during training.
        use_dora: Also train the norm of each weight row, as in DoRA.
        use_rslora: Scale each update by alpha / sqrt(rank) instead.
        target_modules: A list of the language model's layer names, such as [q_proj, v_proj], or a regular expression
            for full module paths. null and all-linear select every linear layer of its blocks.
    """

    rank: PositiveInt = 128
    alpha: PositiveInt = 256
    dropout: Proportion = 0.05
    use_dora: bool = declare_added_field(False)
    use_rslora: bool = declare_added_field(False)
    target_modules: Annotated[list[str] | str, Field(min_length=1)] | None = declare_added_field(None)


@dataclass(config=STRICT, frozen=True)
class ModelConfig:
    """The vision-language model.

    Args:
        name: The hub ID or directory of a vision-language model. With `vision_tower`, that of a language model.
            With `endpoint.url`, the model's name on that server.
        revision: The hub commit. A run records the one that it used.
        format: gguf is the format of `export --format gguf`, whose weights run in the llama-server at `endpoint.url`.
        vision_tower: A vision encoder to connect to the language model through a new projector, as RBI does.
        vision_revision: The hub commit of `vision_tower`.
        billions: The number of parameters, in billions. If set, insufficient memory is reported before any download.
        adapter: A run directory or a PEFT adapter directory, whose trained weights are loaded.
        precision: auto is bf16 on a GPU or CPU that supports it, and otherwise fp32. fp32 also applies to the detector.
        quantization: Store the frozen linear layers of the language model's blocks in 4 bits (nf4) or 8 bits (int8).
            It needs the extra `quantization`.
        vision_quantization: int8 runs the vision encoder's linear layers in 8 bits. It applies only on an x86 CPU.
        attention: sdpa uses one dense attention mask per image. flex skips masked blocks, on a GPU.
        compile: Train with compiled language model blocks. auto does so on a GPU if the run is long enough and the
            first batch matches the eager result, and otherwise runs eagerly. true always compiles, and stops on a
            failure. On a GPU, it also selects whether decoding replays CUDA graphs.
        shared_prefix: Compute the tokens that an image's conversations share only once. false uses one batch row per
            conversation, as for an unsupported model family.
        max_length: The maximum number of tokens in one conversation, including the image tokens.
        max_image_tokens: The maximum number of tokens for one image, in model families where that number varies.
        tiles: SmolVLM splits an image's longer side into this many tiles, and also encodes the full image. 2 gives up
            to five crops in total.
        short_instruction: The instruction that requests a short answer. auto is the model family's, and null is
            LLaVA's.
    """

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    format: Literal["transformers", "gguf"] = declare_added_field("transformers")
    vision_tower: str | None = None
    vision_revision: str | None = None
    billions: PositiveFloat | None = None
    adapter: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    quantization: Literal["nf4", "int8"] | None = declare_added_field(None)
    vision_quantization: Literal["int8"] | None = declare_added_field(None)
    attention: Literal["sdpa", "flex"] = "sdpa"
    compile: bool | Literal["auto"] = "auto"
    shared_prefix: bool = True
    max_length: PositiveInt = 2048
    max_image_tokens: PositiveInt = 576
    tiles: Annotated[PositiveInt, Field(le=4)] = 1
    short_instruction: str | None = "auto"
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    endpoint: EndpointConfig = dataclasses.field(default_factory=EndpointConfig)
