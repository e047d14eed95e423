"""A recurrent layer as an ONNX file."""

from typing import Any

from rnnkit.data.examples import FilePath
from rnnkit.errors import OptionError
from rnnkit.export.builder import Value, graph_input, graph_output, op
from rnnkit.export.files import write_graph
from rnnkit.export.recurrent import State, state_inputs, state_outputs, time_major
from rnnkit.nn import GRU, LSTM, RNN, Recurrent
from rnnkit.nn.frozen import private_copy


def export_layer(layer: Any, path: FilePath, *, lengths: bool = True, state: bool = True, int8: bool = False) -> None:
    """Write a `Recurrent`, or a drop-in for torch.nn's layers, as it computes in evaluation mode.

    The graph takes `input` and gives `output`, laid out as the layer's are, for any batch size and length.

    Args:
        lengths: Also take `lengths`. Without, every sequence is whole.
        state: Also take the initial state. Without, it is zero. The final state is given either way.
        int8: Store the matrices in 8 bits.
    """
    if not isinstance(layer, Recurrent | RNN | GRU | LSTM):
        raise OptionError(
            f"expected a Recurrent, RNN, GRU or LSTM of rnnkit.nn, not a {type(layer).__name__}; "
            "rnnkit.accelerate converts torch.nn's"
        )
    write_graph(path, lambda: _build(private_copy(layer), lengths, state), int8)


def _build(layer: Any, with_lengths: bool, with_state: bool) -> None:
    axes = ("batch", "time") if layer.batch_first else ("time", "batch")
    own = isinstance(layer, Recurrent)

    def turned(steps: Value) -> Value:
        return steps.transpose(1, 0, 2) if layer.batch_first else steps

    x = turned(graph_input("input", "float32", *axes, layer.input_size))
    lengths = graph_input("lengths", "int64", "batch") if with_lengths else x.size(0).expand(x.size(1))
    initial = (state_inputs if own else _stacked_inputs)(layer) if with_state else None
    output, final = time_major(layer, x, lengths, initial)
    size = layer.output_size if own else layer._directions * layer._state_sizes[0]
    graph_output("output", turned(output), (*axes, size))
    (state_outputs if own else _stacked_outputs)(layer, final)


def _stacked_shapes(layer: Any) -> dict[str, tuple[int, str, int]]:
    """torch.nn keeps a state of all layers and directions in one tensor."""
    entries = layer.num_layers * layer._directions
    return {name: (entries, "batch", size) for name, size in zip("hc", layer._state_sizes, strict=False)}


def _stacked_inputs(layer: Any) -> State:
    shapes = _stacked_shapes(layer)
    states = [graph_input(name, "float32", *shape) for name, shape in shapes.items()]
    return [[state[entry] for state in states] for entry in range(shapes["h"][0])]


def _stacked_outputs(layer: Any, final: State) -> None:
    for (name, shape), entries in zip(_stacked_shapes(layer).items(), zip(*final, strict=True), strict=True):
        graph_output(f"next_{name}", op.Concat(*(each[None] for each in entries), axis=0), shape)
