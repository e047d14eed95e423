"""The built-in recurrent cells. In their formulas σ is the sigmoid, [a, b] concatenates, and * is elementwise."""

from collections.abc import Callable

from rnnkit.cells.base import Cell, output_size_of
from rnnkit.cells.elman import IRNN, Elman, ElmanRelu, ElmanSigmoid
from rnnkit.cells.gru import GRU, ClassicGRU, SimpleGRU
from rnnkit.cells.jordan import Jordan
from rnnkit.cells.linear import DeltaNet, Mamba, MinGRU
from rnnkit.cells.lstm import LSTM, CoupledLSTM, NormLSTM, PeepholeLSTM
from rnnkit.cells.xlstm import MLSTM, SLSTM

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
    "min-gru": MinGRU,
    "slstm": SLSTM,
    "mlstm": MLSTM,
    "mamba": Mamba,
    "delta-net": DeltaNet,
}

__all__ = [
    "CELLS",
    "GRU",
    "IRNN",
    "LSTM",
    "MLSTM",
    "SLSTM",
    "Cell",
    "CellFactory",
    "ClassicGRU",
    "CoupledLSTM",
    "DeltaNet",
    "Elman",
    "ElmanRelu",
    "ElmanSigmoid",
    "Jordan",
    "Mamba",
    "MinGRU",
    "NormLSTM",
    "PeepholeLSTM",
    "SimpleGRU",
    "output_size_of",
]
