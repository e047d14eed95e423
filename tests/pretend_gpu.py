"""A device that computes on the CPU, but refuses what a GPU would: mixing its tensors with the host's, and NumPy."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")  # only its name is used

_HOST_ONLY = "numpy", "__array__", "data_ptr"
_MAY_MIX = "copy_", "ctc_loss", "_has_compatible_shallow_copy_type", "lstm", "gru", "rnn_tanh", "rnn_relu"


def is_there(tensor):
    return vars(tensor).get("there", False)


class PretendGPU(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there = any(map(is_there, tensors))
        if name == "__set__" and function.__self__.__name__ == "data":
            args[0].there = is_there(args[1])
        elif name == "__get__" and there:
            answers = {"device": DEVICE, "is_cpu": False, "is_cuda": True}
            if function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]
        elif name in ("to", "cpu"):
            return self._moved(name, args, kwargs)
        elif function in _device._device_constructors() or kwargs.get("device"):
            there = torch.device(kwargs.get("device") or _device.CURRENT_DEVICE or "cpu") == DEVICE
            kwargs["device"] = "cpu"
        elif there:
            assert name not in _HOST_ONLY, f"{name} of a tensor on the device"
            indexing = name in ("__getitem__", "__setitem__") and is_there(args[0])
            mixed = any(each.dim() and not is_there(each) for each in tensors)
            assert not mixed or indexing or name in _MAY_MIX, f"{name} of tensors on two devices"
        result = function(*args, **kwargs)
        for each in tree_leaves(result) if there else ():
            if isinstance(each, Tensor):
                each.there = True
        return result

    def _moved(self, name, args, kwargs):
        tensor, *settings = *args, *kwargs.values()
        there, dtype = is_there(tensor) and name == "to", tensor.dtype
        for each in settings:
            if isinstance(each, Tensor):
                there, dtype = is_there(each), each.dtype
            elif isinstance(each, torch.device | str):
                there = torch.device(each) == DEVICE
            elif isinstance(each, torch.dtype):
                dtype = each
        moved = tensor.to(dtype, copy=True)
        moved.there = there
        return moved
