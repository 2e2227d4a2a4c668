"""Selecting a model's family by the `model_type` in its config, never by its name."""

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from detinfuse.backends.hub import find_model
from detinfuse.backends.pretrained import load_hf_config
from detinfuse.config.model import ModelConfig
from detinfuse.models.families.assembled import AssembledLlava
from detinfuse.models.families.base import SUPPORTED_LANGUAGE_MODELS, ModelFamily
from detinfuse.models.families.gemma import Gemma3
from detinfuse.models.families.internvl import InternVl
from detinfuse.models.families.llava import Llava
from detinfuse.models.families.plain import PlainFamily
from detinfuse.models.families.qwen import Qwen, Qwen3
from detinfuse.models.families.smolvlm import SmolVlm
from detinfuse.utils import InputError

FAMILIES: dict[str, type[ModelFamily]] = {
    "llava": Llava,
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm,
    "qwen2_5_vl": Qwen,
    "qwen3_vl": Qwen3,
    "internvl": InternVl,
    "gemma3": Gemma3,
}


def resolve_family(model_config: ModelConfig) -> ModelFamily:
    """Return the model's family. This downloads its config, tokenizer and processor, but not its weights.

    Raises:
        InputError: The model is not supported, or does not support the settings in `model_config`.
    """
    name = model_config.name
    source = find_model(name, model_config.revision)
    hf_config = load_hf_config(source.fetch_directory(with_weights=False), name)
    model_type = hf_config.model_type
    is_vlm = type(hf_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if model_config.vision_tower:
        if is_vlm:
            raise InputError(
                f"model.vision_tower needs a language model as model.name, but {name} already has a vision encoder"
            )
        if model_type not in SUPPORTED_LANGUAGE_MODELS or not model_config.shared_prefix:
            raise InputError(
                f"model.vision_tower needs model.shared_prefix (now {model_config.shared_prefix}) and a language model "
                f"of one of these types (now {model_type}): {', '.join(SUPPORTED_LANGUAGE_MODELS)}"
            )
        return AssembledLlava(source, model_config, find_model(model_config.vision_tower, model_config.vision_revision))
    if not is_vlm or hf_config.is_encoder_decoder:
        raise InputError(f"{name} is a {model_type} model, and not a decoder-only vision-language model")

    family = FAMILIES[model_type](source, model_config) if model_type in FAMILIES else None
    if family and not family.supports_shared_prefix():
        family = None
    if model_config.tiles > 1 and not isinstance(family, SmolVlm):
        raise InputError(
            f"model.tiles is {model_config.tiles}, but applies only to SmolVLM. For {name}, set model.max_image_tokens"
        )
    if not (family and model_config.shared_prefix):
        family = PlainFamily(source, model_config, family)
    # This raises for an unusable chat template, before any weights are downloaded.
    _ = family.template
    return family
