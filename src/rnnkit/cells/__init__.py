"""The built-in recurrent cells. In their formulas σ is the sigmoid, [a, b] concatenates, and * is elementwise."""

from collections.abc import Callable

from rnnkit.cells.base import Cell
from rnnkit.cells.elman import IRNN, Elman, ElmanRelu, ElmanSigmoid
from rnnkit.cells.gru import GRU, ClassicGRU, SimpleGRU
from rnnkit.cells.jordan import Jordan
from rnnkit.cells.lstm import LSTM, CoupledLSTM, NormLSTM, PeepholeLSTM

CellFactory = Callable[[int, int], Cell]  # (input_size, hidden_size) -> a cell

CELLS: dict[str, CellFactory] = {
    "rnn": Elman,
    "rnn-relu": ElmanRelu,
    "rnn-sigmoid": ElmanSigmoid,
    "irnn": IRNN,
    "jordan": Jordan,
    "gru-simple": SimpleGRU,
    "gru-classic": ClassicGRU,
    "gru": GRU,
    "lstm": LSTM,
    "lstm-peephole": PeepholeLSTM,
    "lstm-coupled": CoupledLSTM,
    "lstm-norm": NormLSTM,
}

__all__ = [
    "CELLS",
    "GRU",
    "IRNN",
    "LSTM",
    "Cell",
    "CellFactory",
    "ClassicGRU",
    "CoupledLSTM",
    "Elman",
    "ElmanRelu",
    "ElmanSigmoid",
    "Jordan",
    "NormLSTM",
    "PeepholeLSTM",
    "SimpleGRU",
]
