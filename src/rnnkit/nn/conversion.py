"""`accelerate`: replaces torch.nn's recurrent layers in a model by the drop-ins, and reports on each."""

import sys
from collections.abc import Iterator

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from rnnkit.errors import OptionError
from rnnkit.nn.dropins import GRU, LSTM, RNN
from rnnkit.nn.frozen import Frozen
from rnnkit.nn.recurrent import Recurrent

_REPLACEMENTS: dict[type, type] = {kind._original: kind for kind in (RNN, GRU, LSTM)}
_OURS = RNN, GRU, LSTM, Recurrent, Frozen
_TORCH_NAMES = {kind.__name__ + suffix for kind in _REPLACEMENTS for suffix in ("", "Cell")}


def accelerate[Model: Module](model: Model, *, quiet: bool = False) -> Model:
    """Turn each torch.nn RNN, GRU and LSTM in a model into rnnkit's, in place, and return the model.

    Parameters and hooks stay the same objects, so an optimizer keeps working. Other people's subclasses are left alone.
    Unless `quiet`, it prints to standard error which modules it converted, which it left, and why.
    """
    if not isinstance(model, Module):
        raise OptionError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    names: dict[str, list[str]] = {}  # by what happened to them
    for name, module in _recurrent_modules(model):
        label = f"{name or 'the model'} ({_class_name(module)})"
        names.setdefault(_convert(module), []).append(label)
    lines = [outcome.replace("{}", ", ".join(labels), 1) for outcome, labels in names.items()]
    if not quiet:
        for line in lines or ["found no recurrent layer. To compile a loop over time steps, use rnnkit.scan"]:
            print(f"rnnkit.accelerate: {line}.", file=sys.stderr)
    return model


def _class_name(module: Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name)
    return str(parametrize.type_before_parametrizations(module).__name__)


def _recurrent_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """Yield a model's recurrent layers and cells by name, without the cells that a `Recurrent` already runs."""
    owned = {part for each in model.modules() if isinstance(each, Recurrent) for part in each.cells.modules()}
    for name, module in model.named_modules():
        if isinstance(module, (torch.nn.RNNBase, *_OURS)):
            yield name, module
        elif module not in owned:
            made_by_torch = type(module).__module__.startswith("torch.") and _class_name(module) in _TORCH_NAMES
            if made_by_torch or isinstance(module, torch.nn.RNNCellBase):
                yield name, module


def _convert(module: Module) -> str:
    """Convert a module if that is possible. Returns what happened, as a sentence with {} for the module's name."""
    if isinstance(module, _OURS):
        return "left {}: already rnnkit's" + _obstacle(module)
    if replacement := _REPLACEMENTS.get(parametrize.type_before_parametrizations(module)):
        if parametrize.is_parametrized(module):  # its class was generated, and is shared with its deep copies
            replacement = type(type(module).__name__, (replacement,), dict(vars(type(module))))
        module.__class__ = replacement
        return "converted {}" + _obstacle(module)
    if isinstance(module, torch.nn.RNNBase):
        return "left {}: a subclass may change the equations. Derive it from rnnkit.nn's RNN, GRU or LSTM instead"
    if isinstance(module, torch.nn.RNNCellBase):
        return "left {}: the loop over a cell is in your code. To compile it, write rnnkit.scan(cell, inputs, state)"
    return "left {}: scripted or quantized. Convert the model before that"


def _obstacle(module: Module) -> str:
    """Say what keeps a layer from running compiled, as the end of a sentence, if its weights' device or type does."""
    for weight in module.parameters():
        if not weight.is_cpu or weight.dtype is not torch.float32:
            found = f"{str(weight.dtype).removeprefix('torch.')} on {weight.device}"
            return f", but only float32 on the CPU is compiled, and the weights are {found}"
    return ""
