"""Questions: a sequence for each distinct sentence, question and choice, then one for each recording or image."""

import torch
from torch import Tensor, as_tensor

from rnnkit.features.questions import QuestionFeatures, QuestionInputs
from rnnkit.features.vocabulary import UNKNOWN
from rnnkit.networks.encoders.media import media_encoder
from rnnkit.networks.parts import Encoded, Encoder
from rnnkit.nn import Linear, Ragged, embedding_bag
from rnnkit.options import Options

_WORD_DROPOUT = 0.02
_SCALE = 0.5
VECTOR_SCALE = 0.25


class QuestionEncoder(Encoder):
    """In training some words are read as unknown, rare ones more often, so that the reader can cope with new ones."""

    dropped: Tensor

    def __init__(self, features: QuestionFeatures, options: Options) -> None:
        super().__init__()
        self.output_size = size = options.embedding
        self.table = torch.nn.Parameter(torch.randn(len(features.vocabulary), size) * _SCALE)
        self.projection = None if features.vectors is None else Linear(features.vectors.size, size, bias=False)
        self.media = None if features.frames is None else media_encoder(features.frames, size)
        rate = _WORD_DROPOUT if self.media is None else 0.0
        self.register_buffer("dropped", as_tensor(rate + 0.1 / (features.counts + 1) ** 2), persistent=False)

    def forward(self, inputs: QuestionInputs) -> Encoded:
        arrays = inputs.arrays
        symbols, lengths = as_tensor(arrays.symbols), as_tensor(arrays.line_lengths)
        if self.training:
            symbols = symbols.masked_fill(torch.rand(len(symbols)) < self.dropped[symbols], UNKNOWN)
        steps = embedding_bag(self.table, symbols)
        if self.projection is not None:
            vectors = self.projection(as_tensor(arrays.vectors) * VECTOR_SCALE)
            steps = steps + vectors.index_select(0, as_tensor(arrays.token_words))
        if self.media is None:
            return Encoded(Ragged(steps, lengths))
        media = self.media(inputs.media).steps
        return Encoded(Ragged(torch.cat([steps, media.data]), torch.cat([lengths, media.lengths])))
