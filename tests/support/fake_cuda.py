"""A CUDA device without a GPU: CPU tensors of a subclass that reports `cuda:0`, under CUDA's placement rules."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cuda", 0)
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = DEVICE
    is_cuda = True
    is_cpu = False

    def numpy(self, **options):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


def cast_tensors(values, tensor_class):
    def cast_tensor(tensor):
        return tensor if type(tensor) is tensor_class else tensor.as_subclass(tensor_class)

    return tree_map_only(torch.Tensor, cast_tensor, values)


def check_placement(name, arguments, options):
    """Raise where CUDA would. It accepts CPU scalars, CPU indices of a CUDA tensor, and copies between devices."""
    if name in ("copy_", "_has_compatible_shallow_copy_type"):
        return
    if name in INDEXING_FUNCTIONS and isinstance(arguments[0], CudaTensor):
        arguments = (arguments[0], *arguments[2:])
    for value in tree_leaves((arguments, options)):
        if isinstance(value, torch.Tensor) and not isinstance(value, CudaTensor) and value.dim() > 0:
            raise RuntimeError(f"{name}: expected all tensors on cuda:0, but one of shape {value.shape} is on the CPU")


class FakeCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        name = function.__name__
        if name in ("to", "cpu"):
            return self.move_tensor(*arguments, **options) if name == "to" else self.move_tensor(arguments[0], "cpu")
        if options.get("device") is not None and name != "_parse_to":
            is_cuda = torch.device(options["device"]).type == "cuda"
            if is_cuda:
                options["device"] = "cpu"
            return cast_tensors(function(*arguments, **options), CudaTensor if is_cuda else torch.Tensor)
        if not any(isinstance(value, CudaTensor) for value in tree_leaves((arguments, options))):
            return function(*arguments, **options)
        check_placement(name, arguments, options)
        outputs = function(*arguments, **options)
        return outputs if isinstance(outputs, torch.Size) else cast_tensors(outputs, CudaTensor)

    def move_tensor(self, tensor, *arguments, **options):
        if arguments and isinstance(arguments[0], torch.Tensor):
            arguments = (arguments[0].device, arguments[0].dtype)
        options.pop("copy", None)
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        is_cuda = (device or tensor.device).type == "cuda"
        return cast_tensors(tensor.to(dtype or tensor.dtype), CudaTensor if is_cuda else torch.Tensor)


@contextmanager
def use_fake_cuda():
    # Otherwise `Module.to` assigns to `parameter.data`, which keeps the parameter's class.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with FakeCudaMode():
            yield
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
