"""Numbered tokens, for a model that predicts each from those before it."""

import numpy as np
import torch
from torch import nn

from rnnkit.features.batch import Rows
from rnnkit.networks.parts import Encoded, Encoder
from rnnkit.nn import Ragged, embedding_bag


class SymbolEncoder(Encoder):
    """Each step gets the vector of the token before it. Items close with the end symbol, which also opens them."""

    def __init__(self, symbols: int, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.table = nn.Parameter(torch.randn(symbols, size) * 0.3)

    def forward(self, inputs: Rows) -> Encoded:
        previous = torch.from_numpy(np.roll(inputs.values, 1))
        return Encoded(Ragged(embedding_bag(self.table, previous), torch.from_numpy(inputs.lengths)))
