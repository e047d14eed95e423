"""From a saved model back to its network."""

import torch

from rnnkit import limits
from rnnkit.cells import CELLS, CellFactory
from rnnkit.data.examples import FilePath
from rnnkit.errors import OptionError
from rnnkit.networks.build import build
from rnnkit.networks.devices import float32_by_default
from rnnkit.training.run import Trained
from rnnkit.training.saved import Saved, understood

_CONSTANTS = 1_000_000  # values that a network may make besides its weights


def cell_name(cell: CellFactory) -> str:
    """What the options record of a cell."""
    built_in = (name for name, factory in CELLS.items() if factory is cell)
    return next(built_in, f"cell {getattr(cell, '__name__', type(cell).__name__)}")


def restored(saved: Saved, cell: CellFactory) -> Trained:
    """On the CPU, and in evaluation mode."""
    most = limits.WEIGHTS
    if cell in CELLS.values():  # the file's own weights bound what its options may ask for
        most = min(2 * sum(array.size for array in saved.weights.values()) + _CONSTANTS, most)
    with torch.random.fork_rng(devices=[]), float32_by_default():
        network = build(saved.task, saved.options, cell, most)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in saved.weights.items()})
    return Trained(saved.task, network.eval(), saved.options, saved.history, cell)


def opened(saved: Saved, cell: CellFactory | None, path: FilePath) -> Trained:
    """`restored`, for what was read from `path`. `cell` is the user's own class, if any."""
    name = saved.options.cell
    if cell is None and name not in CELLS:
        raise OptionError(f"{path} uses its author's own {name}: open it with rnnkit.load(path, cell=TheClass)")
    if cell is not None and cell_name(cell) != name:
        raise OptionError(f"{path} was trained with {name}, not with {cell_name(cell)}")
    with understood(path):
        return restored(saved, cell or CELLS[name])
