"""Building a DVDet model, and saving and loading its trained weights and descriptor bank."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from detinfuse.backends.pretrained import load_weights_strictly
from detinfuse.config.dvdet import DvdetConfig
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank
from detinfuse.detection.dvdet.descriptor_files import write_descriptors
from detinfuse.detection.dvdet.descriptor_update import get_initial_descriptors
from detinfuse.detection.dvdet.fine_tuned_model import FineTunedModel
from detinfuse.detection.dvdet.heads import VisionEncoderHost
from detinfuse.detection.dvdet.hosts import Host, OwlVitHost
from detinfuse.detection.dvdet.model import DvdetModel
from detinfuse.detection.dvdet.proposals import list_background_classes, resolve_proposals
from detinfuse.detection.dvdet.two_stage_host import TwoStageHost
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError, format_list
from detinfuse.utils.case_folding import get_class_key
from detinfuse.utils.files import write_atomically
from detinfuse.utils.identity import describe_differences


def build_host(config: DvdetConfig, classes: Sequence[str], max_cache_gb: float, device: str) -> Host:
    """Build the host that detects `classes`, with a feature cache of at most `max_cache_gb`. No weights are loaded."""
    if config.heads:
        return VisionEncoderHost(config.host, config.heads, max_cache_gb, device)
    if config.host.proposals:
        return TwoStageHost(resolve_proposals(config.host, classes), max_cache_gb, device)
    return OwlVitHost(config.host, max_cache_gb, device)


def build_dvdet_model(descriptor_bank: DescriptorBank, config: DvdetConfig, host: Host) -> DvdetModel:
    """Build an untrained model with `descriptor_bank` on the device of `host`, which is from `build_host(config)`."""
    descriptor_bank = descriptor_bank.to(host.device)
    if isinstance(host, VisionEncoderHost):
        return FineTunedModel(config, host, descriptor_bank).to(host.device)
    return DvdetModel(config, host, descriptor_bank).to(host.device)


def build_untrained_model(config: DvdetConfig, classes: Sequence[str], host: Host) -> DvdetModel:
    """Build an untrained model with the initial descriptors of `classes`."""
    background_classes = list_background_classes(config.host, classes)
    all_classes = [*classes, *background_classes]
    descriptors = get_initial_descriptors(all_classes, config, host.device)
    bank = DescriptorBank.from_class_names(all_classes, host.embed_texts)
    bank = bank.add_descriptors(descriptors, host.embed_texts, config)
    return build_dvdet_model(replace(bank, background_count=len(background_classes)), config, host)


def load_trained_model(path: Path, config: DvdetConfig, classes: Sequence[str], host: Host) -> DvdetModel:
    """Load the weights file at `path` as a model that detects `classes`.

    Classes that are not in the file get their initial descriptors, and a class vector of zero.
    """
    model = _read_model(path, config, host)
    trained_keys = [get_class_key(name) for name in model.descriptor_bank.classes]
    background_classes = list_background_classes(config.host, classes)
    all_classes = [*classes, *background_classes]
    new_classes = [name for name in all_classes if get_class_key(name) not in trained_keys]
    new_descriptors = get_initial_descriptors(new_classes, config, host.device)
    bank = model.descriptor_bank.with_classes(all_classes, host.embed_texts)
    bank = replace(bank, background_count=len(background_classes))
    model.descriptor_bank = bank.add_descriptors(new_descriptors, host.embed_texts, config).to(host.device)
    if isinstance(model, FineTunedModel):
        class_vectors = model.heads.class_vectors
        vector_by_key = dict(zip(trained_keys, class_vectors.data, strict=True))
        zero_vector = torch.zeros_like(class_vectors[0])
        class_vectors.data = torch.stack([vector_by_key.get(get_class_key(name), zero_vector) for name in classes])
    return model


def _get_named_weights(model: DvdetModel) -> dict[str, Tensor]:
    """Return the model's parameters, and the buffers that define its views, by their names in the weights file."""
    parameters = {name.replace("prompt.weight", "prompt"): weight for name, weight in model.named_parameters()}
    return {**parameters, **dict(model.named_buffers(recurse=False))}


def save_dvdet_model(model: DvdetModel, run: RunDirectory) -> None:
    """Write the weights and the descriptor bank to `run`, and the descriptors also as editable YAML."""
    tensors = model.descriptor_bank.as_tensors()
    tensors |= {name: weight.detach().cpu() for name, weight in _get_named_weights(model).items()}
    metadata = {"host": json.dumps(model.host.source.cache_key)}
    with write_atomically(run.dvdet_weights_path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))
    if model.config.top_n or not model.config.heads:
        write_descriptors(run.path / "descriptors.yaml", model.descriptor_bank.get_descriptors_by_class())


def _read_model(path: Path, config: DvdetConfig, host: Host) -> DvdetModel:
    try:
        with safe_open(path, "pt") as file:
            saved_host_key = json.loads(file.metadata()["host"])
        tensors = safetensors.torch.load_file(path)
        bank = DescriptorBank.from_tensors(tensors)
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is corrupt, or is not a DVDet weights file ({error})") from None
    changes = describe_differences({"dvdet.host.model": saved_host_key}, {"dvdet.host.model": host.source.cache_key})
    if changes:
        raise InputError(f"{path} was trained on another host model:{format_list(changes)}")
    model = build_dvdet_model(bank, config, host)
    if isinstance(model, FineTunedModel):
        model.restore_stored_rules(tensors)
    bank_keys = bank.as_tensors().keys()
    weights = {name: tensor for name, tensor in tensors.items() if name not in bank_keys}
    load_weights_strictly(_get_named_weights(model), weights, path)
    return model
