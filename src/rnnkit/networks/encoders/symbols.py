"""Numbered tokens, each with a vector of its own."""

import torch
from torch import nn

from rnnkit.features.batch import Rows
from rnnkit.networks.parts import Encoded, Encoder
from rnnkit.nn import Ragged, embedding_bag


class SymbolEncoder(Encoder):
    """`embeddings` start small enough to serve as output weights too. A step's vector is its token's, times `gain`."""

    gain = 4.0

    def __init__(self, symbols: int, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.embeddings = nn.Parameter(torch.randn(symbols, size) * size**-0.5)

    def forward(self, inputs: Rows) -> Encoded:
        tokens = torch.as_tensor(inputs.values)
        vectors = embedding_bag(self.embeddings, tokens, weights=torch.full(tokens.shape, self.gain))
        return Encoded(Ragged(vectors, torch.as_tensor(inputs.lengths)))
