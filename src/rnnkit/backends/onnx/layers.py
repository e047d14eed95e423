"""Exports a recurrent layer, or any module, as an ONNX file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rnnkit.backends.onnx.builder import unsupported
from rnnkit.backends.onnx.tracer import Tracer, graph_bytes, write_graph
from rnnkit.backends.onnx_runtime import open_session
from rnnkit.errors import MissingExtraError, OptionError
from rnnkit.io.examples import FilePath
from rnnkit.network.base import named_state, state_sizes
from rnnkit.nn import GRU, LSTM, RNN, Recurrent
from rnnkit.nn.frozen import deep_copy, private_copy
from rnnkit.storage.outputs import write_atomically

_TRIAL_SIZES = 2, 33  # of the free axes, when a graph is compared with its module


def export_module(
    module: torch.nn.Module,
    path: FilePath,
    shapes: Mapping[str, Sequence[int | str]],
    *,
    dtypes: Mapping[str, torch.dtype] | None = None,
    int8: bool = False,
) -> None:
    """Export a PyTorch module, in evaluation mode, as an ONNX file. The module may hold any of rnnkit's layers.

    The graph's outputs are named by the keys of the dict that `forward` returns, and otherwise `output`. The tensors
    in a tuple or list add their positions to the name, as in `output_0`. A key that is also an input's name gets the
    prefix `next_`. The graph is compared with the module on random inputs, and is not written if they differ.

    Args:
        shapes: The shape of each input, by the name of its parameter in `forward`. A string names an axis of free size.
        dtypes: The type of each input that is not float32.
        int8: Quantize the weight matrices to int8.
    """

    types = dict.fromkeys(shapes, torch.float32) | dict(dtypes or {})

    def trace(graph: Tracer) -> None:
        inputs = {name: graph.input(name, types[name], *axes) for name, axes in shapes.items()}
        for name, value in _named_tensors(deep_copy(module).eval()(**inputs), ""):
            graph.output(f"next_{name}" if name in inputs else name or "output", value)

    unquantized = graph_bytes(trace, int8=False)
    _verify(unquantized, module, shapes, types)
    write_atomically(path, graph_bytes(trace, int8=True) if int8 else unquantized)


@torch.no_grad()
def _verify(graph: bytes, module: Any, shapes: Mapping[str, Sequence[int | str]], types: Mapping[str, Any]) -> None:
    """Refuse a graph whose outputs differ from the module's. Tracing cannot see all that Python code depends on."""
    free = dict.fromkeys(axis for axes in shapes.values() for axis in axes if isinstance(axis, str))
    random = torch.Generator().manual_seed(0)
    for least in _TRIAL_SIZES:
        sizes: dict[Any, int] = {axis: least + number for number, axis in enumerate(free)}
        inputs = {}
        for name, axes in shapes.items():
            values = torch.randn([int(sizes.get(axis, axis)) for axis in axes], generator=random)
            # The integers 1 and 2 are valid as tokens and as lengths.
            offset = types[name] is not torch.bool
            inputs[name] = (values if types[name].is_floating_point else (values > 0) + int(offset)).to(types[name])
        arrays = {name: each.numpy().copy() for name, each in inputs.items()}
        try:
            expected = [each for _, each in _named_tensors(deep_copy(module).eval()(**inputs), "")]
        except RuntimeError, ValueError, IndexError:  # the module itself does not take these inputs
            continue
        try:
            for found, wanted in zip(open_session(graph).run(None, arrays), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-3, strict=True)
        except MissingExtraError:
            raise
        except Exception as error:  # the runtime's exceptions share no other base
            reason = " ".join(str(error).split())[:300]
            unsupported(f"something that its ONNX graph computes differently, such as a test of a type ({reason})")


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _named_tensors(value, f"{name}_{key}" if name else key)
    elif isinstance(result, tuple | list):
        for position, value in enumerate(result):
            yield from _named_tensors(value, f"{name or 'output'}_{position}")
    elif result is not None:
        yield name, result


def export_layer(layer: Any, path: FilePath, *, lengths: bool = True, state: bool = True, int8: bool = False) -> None:
    """Export an rnnkit `Recurrent`, `RNN`, `GRU` or `LSTM` layer, in evaluation mode, as an ONNX file.

    The graph takes `input` and gives `output`, laid out as the layer's are, for any batch size and length.

    Args:
        lengths: Also take `lengths`. If False, every sequence has the full length.
        state: Also take the initial state. If False, it is zero. The final state is an output either way.
        int8: Quantize the weight matrices to int8.
    """
    if not isinstance(layer, Recurrent | RNN | GRU | LSTM):
        raise OptionError(
            f"expected a Recurrent, RNN, GRU or LSTM of rnnkit.nn, not a {type(layer).__name__}; "
            "rnnkit.accelerate converts torch.nn's, and rnnkit.export_module takes any module"
        )
    layer = private_copy(layer)
    axes = ("batch", "time") if layer.batch_first else ("time", "batch")

    def trace(graph: Tracer) -> None:
        x = graph.input("input", "float32", *axes, layer.input_size)
        given = graph.input("lengths", "int64", "batch") if lengths else None
        run = _run_recurrent if isinstance(layer, Recurrent) else _run_drop_in
        output, final, state_axes = run(graph, layer, x, given, state)
        graph.output("output", output, *axes)
        for name, value in final.items():
            graph.output(f"next_{name}", value, *state_axes)

    write_graph(path, trace, int8)


def _run_recurrent(graph: Tracer, layer: Any, x: Any, lengths: Any, with_state: bool) -> tuple[Any, ...]:
    """Trace a `Recurrent` layer into ONNX. Returns its output, its final states by name, and their leading axes."""
    entries = state_sizes(layer) if with_state else []
    initial = [[graph.input(name, "float32", "batch", *shape) for name, shape in each.items()] for each in entries]
    output, final = layer.forward(x, initial or None, lengths)
    return output, named_state(final), ["batch"]


def _run_drop_in(graph: Tracer, layer: Any, x: Any, lengths: Any, with_state: bool) -> tuple[Any, ...]:
    axes, paired = (layer.num_layers * layer._directions, "batch"), layer.mode == "LSTM"
    sizes = zip("hc", layer._state_sizes if with_state else (), strict=False)
    initial = [graph.input(name, "float32", *axes, size) for name, size in sizes]
    output, final = layer.forward(x, (initial if paired else initial[0]) if initial else None, lengths)
    return output, dict(zip("hc", final if paired else [final], strict=False)), axes
