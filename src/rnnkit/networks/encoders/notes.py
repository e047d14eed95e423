"""What is known before each event of a piece of music, as a sum of vectors."""

import torch
from torch import Tensor, nn

from rnnkit.features.batch import Rows
from rnnkit.features.notes import NoteFeatures
from rnnkit.networks.parts import Encoded, Encoder
from rnnkit.nn import Ragged, embedding_bag


class NoteEncoder(Encoder):
    def __init__(self, features: NoteFeatures, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.embeddings = nn.Parameter(torch.randn(features.input_vectors, size) * 0.1)

    def forward(self, inputs: Rows) -> Encoded:
        vectors = summed(self.embeddings, torch.as_tensor(inputs.values))
        return Encoded(Ragged(vectors, torch.as_tensor(inputs.lengths)))


def summed(table: Tensor, numbers: Tensor) -> Tensor:
    """For each row of `numbers`, the sum of those rows of `table`."""
    return embedding_bag(table, numbers.reshape(-1), torch.full_like(numbers[:, 0], numbers.shape[1]))
