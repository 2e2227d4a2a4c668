"""Building a `Vlm` from a config. Validation and cache keys need no weights, which load only in `build_model`."""

import dataclasses
import logging
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from detinfuse.backends.cpu_attention import use_per_head_attention
from detinfuse.backends.cpu_kernels import use_fast_linears
from detinfuse.backends.feature_cache import FeatureCache
from detinfuse.backends.int8 import create_calibration_image, use_int8_linears
from detinfuse.backends.pretrained import load_weights_strictly
from detinfuse.backends.quantization import Quantization, preload_bitsandbytes
from detinfuse.config.fields import to_identity
from detinfuse.config.schema import Config
from detinfuse.models.adapters import NETWORK_PREFIX, Adapter, check_trained_with
from detinfuse.models.detection_projectors import DETECTION_PROJECTORS
from detinfuse.models.families.registry import resolve_family
from detinfuse.models.fused_llama import fuse_llama_layers
from detinfuse.models.generation_config import get_logits_settings
from detinfuse.models.lora import fuse_lora_layers, merge_lora_layers, reset_dora_magnitudes
from detinfuse.models.lora_config import (
    check_adapter_is_trainable,
    check_adapter_options,
    check_target_modules,
    create_peft_config,
    find_vision_lora_paths,
)
from detinfuse.models.packing import Packer
from detinfuse.models.plain import PlainPacker, PlainVlm
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.models.prompts.templates import PromptTemplate
from detinfuse.models.vlm import Vlm
from detinfuse.utils import InputError
from detinfuse.utils.device import choose_precision, has_int8_kernels
from detinfuse.utils.errors import require_extra
from detinfuse.utils.garbage_collection import reduce_garbage_collection
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def get_parameter_groups(vlm: Vlm) -> dict[str, dict[str, nn.Parameter]]:
    """Return the parameters that fine-tuning adds or changes, by group and then by parameter name."""
    projector_prefix = f"{NETWORK_PREFIX}{vlm.family.projector_path}."
    lora_parameters = {}
    projector_parameters = {}
    for name, parameter in vlm.named_parameters():
        if ".lora_" in name:
            lora_parameters[name] = parameter
        elif vlm.tunes_projector and name.startswith(projector_prefix):
            projector_parameters[name] = parameter
    return {
        "lora": lora_parameters,
        "projector": projector_parameters,
        "detection_projectors": dict(vlm.detection_projectors.named_parameters("detection_projectors")),
    }


def get_tuned_parameters(vlm: Vlm) -> dict[str, nn.Parameter]:
    """Return the parameters of all groups of `get_parameter_groups`, by name."""
    return {name: parameter for group in get_parameter_groups(vlm).values() for name, parameter in group.items()}


class ModelBuilder:
    """Validates and describes the model of a config, and builds it on request.

    Args:
        device: Where the model will run. It determines the automatic precision and the kernels.
        training: Whether the model will be trained.
    """

    def __init__(self, config: Config, device: str, training: bool = False) -> None:
        self.config = config
        self.device = device
        self.training = training
        self.adapter = Adapter(config.model.adapter) if config.model.adapter else None
        self.family = resolve_family(config.model)
        feeds_vectors = config.detection.feeding != "text"
        if feeds_vectors and not self.family.shares_prefix:
            raise InputError(
                f"detection.feeding is {config.detection.feeding}, but {config.model.name} runs without prefix "
                "sharing (the plain path), which supports only text"
            )
        self.precision = choose_precision(config.model.precision, device)
        self.quantization = self._resolve_quantization()
        self._vision_quantization_key = self._resolve_vision_quantization()
        if training or self.adapter or self.quantization:
            preload_bitsandbytes()
        # bf16 has eight bits of precision, so most of a small update would be rounded away in a merged weight.
        # The same holds for a quantized weight. An arbiter also needs the base model's answers.
        self.merges_lora = not training and self.precision == "fp32" and not (config.arbiter or self.quantization)
        trains_projector = training and any(stage.projector_lr for stage in config.get_stages().values())
        if trains_projector and not self.family.projector_path:
            raise InputError(
                f"{config.model.name} has no projector that can be trained separately from its vision encoder. "
                "Set projector_lr: null"
            )
        self.tunes_projector = trains_projector or bool(self.adapter and self.adapter.has_projector)
        self._vector_detectors = DetectionPromptBuilder(config.detection, enabled=feeds_vectors).detectors
        if self.adapter:
            check_trained_with(self.adapter.directory, self.get_training_requirements())
        self._check_lora()
        if self.family.source.is_local:
            check_trained_with(self.family.source.fetch_directory(), self.get_training_requirements())
        feature_key = self.family.get_vision_cache_key() | {
            "precision": self.precision,
            "device": device.partition(":")[0],
            # Whether the cached features are the projector's input instead of its output.
            "raw": self.tunes_projector,
        }
        feature_key |= self._vision_quantization_key
        self._has_vision_lora = bool(self.adapter and find_vision_lora_paths(self.adapter, self.family))
        if self.adapter and self._has_vision_lora:
            feature_key["adapter"] = self.adapter.compute_digest()
        self.feature_cache = FeatureCache(feature_key, config.feature_store_gb)

    def _resolve_quantization(self) -> Quantization | None:
        method = self.config.model.quantization
        if not method:
            return None
        require_extra("bitsandbytes", "quantization")
        if self.training and self.config.uses_fsdp:
            raise InputError(f"model.quantization {method} cannot be combined with trainer.strategy fsdp. Unset one")
        hf_configs = (self.family.hf_config, self.family.hf_config.get_text_config())
        if any(getattr(hf_config, "quantization_config", None) for hf_config in hf_configs):
            raise InputError(
                f"model.quantization is {method}, but model.name {self.config.model.name} is already quantized. "
                "Set model.name to the unquantized model"
            )
        return Quantization(method, self.device)

    def _resolve_vision_quantization(self) -> dict[str, str]:
        """Return the cache key entry of `model.vision_quantization`, or {} if it does not apply on this device."""
        method = self.config.model.vision_quantization
        if method and not self.family.shares_prefix:
            raise InputError(
                f"model.vision_quantization is {method}, but {self.config.model.name} runs without prefix sharing "
                "(the plain path), which does not support it. Set it to null"
            )
        return {"vision_quantization": method} if method and has_int8_kernels(self.device) else {}

    def _check_lora(self) -> None:
        lora = self.config.model.lora
        if self.adapter:
            check_adapter_options(self.adapter, self.family)
            if self.training:
                check_adapter_is_trainable(self.adapter, lora, self.family)
        elif self.training and lora.target_modules:
            check_target_modules(lora.target_modules, self.family)

    def get_training_requirements(self) -> dict[str, Any]:
        """Return the settings that trained weights depend on, which must be the same when the weights are loaded."""
        detection = {"frame": self.config.detection.frame, "feeding": self.config.detection.feeding}
        detector_keys = {kind: detector.cache_key for kind, detector in self._vector_detectors.items()}
        return {"model": self.family.get_cache_key(), "detection": detection | detector_keys}

    def get_cache_key(self, with_new_lora: bool = True) -> dict[str, Any]:
        """Return everything about the model that affects a result.

        Args:
            with_new_lora: Include the settings of a LoRA adapter that is yet to be trained.
        """
        key = self.family.get_cache_key() | self.family.get_vision_cache_key() | self._vision_quantization_key
        key["precision"] = self.precision
        if self.quantization:
            key["quantization"] = self.quantization.method
        key["max_length"] = self.config.model.max_length
        key["adapter"] = self.adapter.compute_digest() if self.adapter else None
        if self.family.short_instruction:
            key["short_instruction"] = self.family.short_instruction
        if self.adapter and not (self.training or self.merges_lora):
            key["merged"] = False
        logits_settings = get_logits_settings(self.family.generation_config)
        # Stored training runs and plain-path results lack this entry, and remain valid.
        if logits_settings and self.family.shares_prefix and not self.training:
            key["generation_config"] = logits_settings
        if self.training and with_new_lora and not self.adapter:
            key["lora"] = to_identity(self.config.model.lora)
        return key

    @property
    def execution_mode(self) -> str:
        """Either "shared prefix" or "plain", as a run's manifest records it."""
        return "shared prefix" if self.family.shares_prefix else "plain"

    def create_packer(self, template: PromptTemplate | None = None) -> Packer:
        """Return a packer for this model. `template` overrides the family's."""
        packer_class = Packer if self.family.shares_prefix else PlainPacker
        return packer_class(self.family, self.config, self.feature_cache, template)

    def get_lora_config(self) -> Any:
        """Return the `peft.LoraConfig` of the loaded adapter, or else a new one from `model.lora`."""
        lora_config = self.adapter.config if self.adapter else create_peft_config(self.config.model.lora, self.family)
        return dataclasses.replace(
            lora_config,
            base_model_name_or_path=self.family.source.name,
            modules_to_save=[self.family.projector_path.rpartition(".")[2]] if self.tunes_projector else None,
        )

    @reduce_garbage_collection()
    def build_model(self) -> Vlm:
        """Load the model, frozen and in eval mode. It is on the CPU, but quantized layers are already on `device`.

        New weights are initialized from `config.seed`. The global random state is left unchanged.
        """
        with measure_stage("loading"), torch.random.fork_rng(devices=[]):
            # `torch.manual_seed` would also seed the GPUs, whose state is not restored.
            torch.default_generator.manual_seed(self.config.seed)
            vlm = self.attach_adapters(self.family.load_network(DTYPES[self.precision], self.quantization))
            if not self.family.shares_prefix:
                logger.info(f"{self.config.model.name} takes the plain path: conversations do not share a prefix.")
            elif self.device == "cpu":
                self._use_cpu_kernels(vlm)
            return vlm

    def _use_cpu_kernels(self, vlm: Vlm) -> None:
        # Tuned layers keep PyTorch's kernel, so that they compute the same in a test as in training.
        tuned_weights = get_tuned_parameters(vlm).values()
        self._use_cpu_vision_kernels(vlm.vision_encoder, tuned_weights)
        if not self._has_vision_lora:
            vlm.load_vision_encoder = self._load_vision_encoder
        # FSDP can only shard weights that are parameters, and torch.compile cannot trace the packed kernels.
        if self.training and (self.config.uses_fsdp or self.config.model.compile is True):
            return
        fuse_llama_layers(vlm.language_model, self.training)
        use_fast_linears(vlm.network, pack=not self.training, excluded_weights=tuned_weights)

    def _load_vision_encoder(self) -> nn.Module:
        with measure_stage("loading"), torch.random.fork_rng(devices=[]):
            network = self.family.load_network(DTYPES[self.precision], self.quantization)
            vision_encoder = network.get_submodule(self.family.vision_encoder_path).eval().requires_grad_(False)
            self._use_cpu_vision_kernels(vision_encoder)
            return vision_encoder

    def _use_cpu_vision_kernels(self, vision_encoder: nn.Module, tuned_weights: Collection[torch.Tensor] = ()) -> None:
        if self._vision_quantization_key:
            pixels = self.family.preprocess_image(create_calibration_image()).to(DTYPES[self.precision])
            encode_image = partial(self.family.encode_images, vision_encoder, [pixels])
            # A released encoder can be loaded again within a training step.
            with torch.autocast("cpu", enabled=False):
                use_int8_linears(vision_encoder, encode_image, tuned_weights)
        use_fast_linears(vision_encoder, pack=True, excluded_weights=tuned_weights)
        use_per_head_attention(vision_encoder)

    def attach_adapters(self, network: Any) -> Vlm:
        """Wrap a transformers model with LoRA, the detection projectors and the adapter's weights, all frozen."""
        hidden_size = self.family.hf_config.get_text_config().hidden_size
        projectors = {
            kind: DETECTION_PROJECTORS[self.config.detection.feeding](cached.detector.vector_size(), hidden_size)
            for kind, cached in self._vector_detectors.items()
        }
        vlm_class = Vlm if self.family.shares_prefix else PlainVlm
        vlm = vlm_class(self.family, network, self.tunes_projector, projectors)
        if self.training or self.adapter:
            self._inject_lora(vlm)
            if self.adapter:
                self._load_adapter_weights(vlm, self.adapter)
            else:
                reset_dora_magnitudes(network)
            if self.merges_lora:
                merge_lora_layers(network)
            else:
                fuse_lora_layers(network, self.training)
        if not self.training:
            # Autocast would otherwise convert them at every decoding step.
            for parameter in get_parameter_groups(vlm)["lora"].values():
                parameter.data = parameter.data.to(vlm.dtype)
        return vlm.eval().requires_grad_(False)

    def _inject_lora(self, vlm: Vlm) -> None:
        """Add PEFT's LoRA layers, and convert all tuned parameters to fp32."""
        from peft import inject_adapter_in_model

        adapter_path = self.config.model.adapter
        try:
            # The projector is trained in place, without the copy that `modules_to_save` would make.
            inject_adapter_in_model(dataclasses.replace(self.get_lora_config(), modules_to_save=None), vlm.network)
        except ValueError as error:
            raise InputError(f"{adapter_path}: the adapter does not fit the model ({error})") from None
        for parameter in get_tuned_parameters(vlm).values():
            parameter.data = parameter.data.float()

    def _load_adapter_weights(self, vlm: Vlm, adapter: Adapter) -> None:
        groups = get_parameter_groups(vlm)
        projector_parameters = groups["projector"] if adapter.has_projector else {}
        parameters = groups["lora"] | projector_parameters | groups["detection_projectors"]
        load_weights_strictly(parameters, adapter.load_weights(), adapter.directory)
