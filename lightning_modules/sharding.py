"""FSDP for a model that does not fit on one GPU.

Only the frozen weights are sharded, since they take nearly all the memory. The trained weights are replicated by
Lightning's DDP strategy, so a checkpoint is the same as that of a single process.
"""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from detinfuse.models.builder import get_tuned_parameters
from detinfuse.models.packing import PackedSequence
from detinfuse.models.vlm import Vlm


def create_device_mesh(device: str, world_size: int) -> DeviceMesh:
    """Create a one-dimensional mesh of all ranks. All ranks must call this together."""
    return init_device_mesh(torch.device(device).type, (world_size,))


def shard_frozen_blocks(vlm: Vlm, mesh: DeviceMesh) -> None:
    """Keep only this rank's shard of each language model block, on its device. This does not communicate."""
    tuned_parameters = set(get_tuned_parameters(vlm).values())
    for block in vlm.language_model.layers:
        # A block is already sharded if that happened while loading, or in an earlier stage.
        if not isinstance(block, FSDPModule):
            fully_shard(block, mesh=mesh, ignored_params=tuned_parameters, reshard_after_forward=True)


def find_sharded_parameters(module: nn.Module) -> list[str]:
    """Return the names of the parameters that FSDP has sharded."""
    return [name for name, parameter in module.named_parameters() if isinstance(parameter, DTensor)]


def make_dummy_sequence(vlm: Vlm) -> PackedSequence:
    """Return a sequence of one token without a label. A rank with no data runs it to join each block's all-gather."""
    input_ids = torch.zeros(1, dtype=torch.long)
    subtree_ends = torch.ones(1, dtype=torch.long)
    position_ids = torch.from_numpy(vlm.family.compute_position_ids(input_ids.numpy()))
    empty = torch.zeros(0, dtype=torch.long)
    return PackedSequence(input_ids, subtree_ends, position_ids, logit_indices=empty, labels=empty)
