"""The base class of cells, and the parts and weight initialisation that the built-in cells share."""

import math
from collections.abc import Sequence

import torch

from rnnkit.errors import OptionError

_HEAD_WIDTH = 32
SLOWEST = math.log(255)  # the bias with which a gate keeps the state for 256 steps


class Cell(torch.nn.Module):
    """Base class of recurrent cells. A subclass defines one time step of the network, in ordinary PyTorch.

    `forward(x, *states)` takes a (batch, input_size) tensor and a (batch, size) tensor for each of `state_sizes`, where
    a size may also be a shape. It returns the new states in the same order, as a tuple or, if there is only one, as a
    tensor. The first state is the layer's output. With `output_size`, it instead returns a (batch, output_size) tensor
    before its states.
    """

    own_output_size: int | None = None

    def __init__(self, state_sizes: Sequence[int | Sequence[int]], output_size: int | None = None) -> None:
        super().__init__()
        sizes = list(state_sizes) if isinstance(state_sizes, Sequence) else []
        self.state_sizes = tuple(tuple(map(int, each)) if isinstance(each, Sequence) else int(each) for each in sizes)
        if not sizes or any(size < 1 for shape in self.state_shapes for size in shape):
            raise OptionError(f"state_sizes must list one positive size or shape for each state, not {state_sizes!r}")
        if output_size is not None:
            self.own_output_size = int(output_size)
        if len(self.state_shapes[0]) != 1 if output_size is None else output_size < 1:
            raise OptionError("a cell needs a positive output_size, unless its first state is a vector and its output")

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each state, without the batch axis."""
        return tuple(each if isinstance(each, tuple) else (each,) for each in self.state_sizes)


def output_size_of(cell: Cell) -> int:
    return cell.own_output_size or (size[0] if isinstance(size := cell.state_sizes[0], tuple) else size)


def input_map(input_size: int, hidden_size: int, biases: Sequence[float | torch.Tensor] = (0,)) -> torch.nn.Linear:
    """Create the linear layer from a cell's input to its gates: Glorot-uniform, with one of `biases` for each gate."""
    layer = torch.nn.Linear(input_size, len(biases) * hidden_size)
    with torch.no_grad():
        for gate, block in enumerate(layer.weight.split(hidden_size)):
            torch.nn.init.xavier_uniform_(block)
            layer.bias.view(-1, hidden_size)[gate] = biases[gate]
    return layer


def recurrent_map(
    state_size: int, hidden_size: int, gates: int = 1, bias: bool = False, gain: float = 1
) -> torch.nn.Linear:
    """Create the linear layer from a cell's state to its gates, initialised orthogonally for each gate."""
    layer = torch.nn.Linear(state_size, gates * hidden_size, bias=bias)
    with torch.no_grad():
        for block in layer.weight.split(hidden_size):
            torch.nn.init.orthogonal_(block, gain)
        if bias:
            layer.bias.zero_()
    return layer


def spread_time_scales(size: int) -> torch.Tensor:
    """Return biases for a gate that keeps the state, such that a few units remember long and most forget quickly.

    The slow ones let training find a distant cause, but with many of them a language model learns more slowly. These
    are the uniform gates of Gu et al. (2020), "Improving the gating mechanism of recurrent neural networks", less 1.
    """
    biases = -torch.logit((torch.arange(size) + 0.5) / size) - 1
    biases[0] = SLOWEST  # so that a narrow layer reaches as far
    return biases


def heads_for(hidden_size: int) -> tuple[int, int]:
    """Divide about `hidden_size` units among the heads of a matrix memory. Returns their number and their width."""
    return -(-hidden_size // _HEAD_WIDTH), min(hidden_size, _HEAD_WIDTH)


def normalised(y: torch.Tensor) -> torch.Tensor:
    """Scale what was read from a memory to a root mean square of about 1, along the last axis.

    The epsilon is large, so that a read that finds next to nothing stays small. Scaled up, it would amplify rounding.
    """
    return torch.nn.functional.rms_norm(y, y.shape[-1:], eps=0.01)


class ShortConvolution(torch.nn.Module):
    """A causal convolution of each unit over its last `width` values. A cell keeps the earlier ones as a state."""

    sealed = True

    def __init__(self, size: int, width: int = 4) -> None:
        super().__init__()
        self.state_shape = (width - 1, size)
        self.weight = torch.nn.Parameter(torch.empty(width, size).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, x: torch.Tensor, window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the convolution at this step, and the new window."""
        values = [*window.unbind(1), x]
        first, *others = (each * weight for each, weight in zip(values, self.weight.unbind(), strict=True))
        return sum(others, first), torch.stack(values[1:], 1)
