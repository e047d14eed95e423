"""Builds a task's network, new or from saved weights, and refuses one that would be too large."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rnnkit import limits
from rnnkit.cells import CELLS, CellFactory
from rnnkit.errors import OptionError
from rnnkit.io.examples import FilePath
from rnnkit.network.devices import float32_by_default
from rnnkit.network.network import Network
from rnnkit.nn import Linear, Recurrent
from rnnkit.options import DecoderOptions, Options
from rnnkit.saved import SavedModel
from rnnkit.tasks.base import AnyTask

_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn
_GATES = 4
_MAX_EXTRA_VALUES = 1_000_000  # values that a network may allocate besides its weights


def cell_named(name: str) -> CellFactory:
    if name not in CELLS:
        raise OptionError(f"there is no cell {name!r}; the cells are {', '.join(CELLS)}")
    return CELLS[name]


def cell_name(cell: CellFactory) -> str:
    """Return the name under which a model's options record a cell class: its built-in name, or "cell ClassName"."""
    built_in = (name for name, factory in CELLS.items() if factory is cell)
    return next(built_in, f"cell {getattr(cell, '__name__', type(cell).__name__)}")


def build(task: AnyTask, options: Options, cell: CellFactory, max_weights: int = limits.WEIGHTS) -> Network:
    """Build a network with random weights."""
    _check_size(limits.WEIGHTS, _estimated_weights(options))
    with _WeightLimit(max_weights):
        encoder = task.features.encoder(options.embedding, task.linear_outputs)
        size, stack = encoder.output_size, None
        if options.layers:
            stack = Recurrent(
                cell,
                size,
                options.hidden,
                num_layers=options.layers,
                bidirectional=options.bidirectional,
                dropout=options.dropout if options.layers > 1 else 0.0,
                recurrent_dropout=options.recurrent_dropout,
                zoneout=options.zoneout,
            )
            size = stack.output_size
        deep = torch.nn.ModuleList(Linear(size, size) for _ in range(options.deep_output))
        return Network(encoder, stack, deep, task.head(size, options, encoder, cell), options.dropout)


def restore(saved: SavedModel, cell: CellFactory) -> Network:
    """Build a saved model's network, on the CPU and in evaluation mode."""
    max_weights = limits.WEIGHTS
    if cell in CELLS.values():  # the file's own weights bound what its options may ask for
        max_weights = min(2 * sum(array.size for array in saved.weights.values()) + _MAX_EXTRA_VALUES, max_weights)
    with torch.random.fork_rng(devices=[]), float32_by_default():
        network = build(saved.task, saved.options, cell, max_weights)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in saved.weights.items()})
    return network.eval()


def saved_cell(name: str, cell: CellFactory | None, path: FilePath) -> CellFactory:
    """Return the cell class for the `name` in a saved model, checking it against the `cell` that the user passed."""
    if cell is None and name not in CELLS:
        raise OptionError(f"{path} uses its author's own {name}: open it with rnnkit.load(path, cell=TheClass)")
    if cell is not None and cell_name(cell) != name:
        raise OptionError(f"{path} was trained with {name}, not with {cell_name(cell)}")
    return cell or CELLS[name]


class _WeightLimit(TorchFunctionMode):
    """Counts the elements of the tensors created in its context, and raises OptionError before they exceed `limit`."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self._count = limit, 0

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in _FACTORIES and args:
            self._count += math.prod(args[0] if isinstance(args[0], Sequence) else args)
            _check_size(self._limit, self._count)
        return function(*args, **(kwargs or {}))


def _check_size(limit: int, weights: int) -> None:
    if weights > limit:
        raise OptionError(
            f"the network would have {weights:,} weights or more, and the limit is {limit:,}; "
            "lower --hidden, --layers, --embedding or --vocabulary"
        )


def _estimated_weights(options: Options) -> int:
    """Estimate a network's parameter count as if its layers were LSTMs, to refuse a huge one before building it."""
    hidden, directions = options.hidden, 1 + options.bidirectional
    size = directions * hidden if options.layers else options.embedding
    inputs = options.embedding + (options.layers - 1) * size if options.layers else 0
    weights = _GATES * directions * hidden * (inputs + options.layers * hidden) + options.deep_output * size**2
    if isinstance(options, DecoderOptions):
        weights += options.decoder_layers * 2 * _GATES * options.embedding**2
    return weights
