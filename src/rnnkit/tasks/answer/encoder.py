"""Questions: a sequence for each distinct sentence, question and choice, then one for each recording or image."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, as_tensor

from rnnkit.batch import Rows
from rnnkit.inputs.text.vocabulary import UNKNOWN
from rnnkit.network.base import Encoded, Encoder, GraphInterface
from rnnkit.nn import Linear, Ragged, embedding_bag
from rnnkit.tasks.answer.features import CODE_SIZE, QuestionBatch, QuestionFeatures, QuestionInputs

_WORD_DROPOUT = 0.02
_SCALE = 0.5
_VECTOR_SCALE = 0.25


class TracedQuestions(NamedTuple):
    """What the network reads of `QuestionInputs`, made from the inputs of an exported graph."""

    arrays: QuestionBatch
    media: Rows | None
    candidate_counts: Any


class QuestionEncoder(Encoder):
    """In training some words are read as unknown, rare ones more often, so that the reader can cope with new ones."""

    dropped: Tensor

    def __init__(self, features: QuestionFeatures, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.table = torch.nn.Parameter(torch.randn(len(features.vocabulary), size) * _SCALE)
        self.projection = None if features.vectors is None else Linear(features.vectors.size, size, bias=False)
        self.media = None if features.frames is None else features.frames.encoder(size)
        rate = _WORD_DROPOUT if self.media is None else 0.0
        self.register_buffer("dropped", as_tensor(rate + 0.1 / (features.counts + 1) ** 2), persistent=False)

    def forward(self, inputs: QuestionInputs) -> Encoded:
        arrays = inputs.arrays
        symbols, lengths = as_tensor(arrays.symbols), as_tensor(arrays.line_lengths)
        if self.training:
            symbols = symbols.masked_fill(torch.rand(len(symbols)) < self.dropped[symbols], UNKNOWN)
        steps = embedding_bag(self.table, symbols)
        if self.projection is not None:
            vectors = self.projection(as_tensor(arrays.vectors) * _VECTOR_SCALE)
            steps = steps + vectors.index_select(0, as_tensor(arrays.token_words))
        if self.media is None:
            return Encoded(Ragged(steps, lengths))
        media = self.media(inputs.media).steps
        return Encoded(Ragged(torch.cat([steps, media.data]), torch.cat([lengths, media.lengths])))

    def declare_inputs(self, graph: GraphInterface) -> TracedQuestions:
        def of_words(name: str, dtype: str, *sizes: int) -> Any:
            return graph.rows(name, dtype, *sizes, axes=("lines", "words"), lengths="line_lengths")

        def of_items(name: str, dtype: str, counts: str, *sizes: int) -> Any:
            return graph.rows(name, dtype, *sizes, axes=("batch", counts), lengths=counts)

        lines, media = of_words("tokens", "int64"), None
        arrays = dict.fromkeys(QuestionBatch._fields, lines.values)  # any value will do for a field that is not read
        arrays |= {"line_lengths": lines.lengths, "token_lines": lines.row_ids()}
        arrays["questions"] = graph.input("questions", "int64", "batch")
        if self.projection is not None:
            arrays["vectors"] = of_words("vectors", "float32", self.projection.in_features).values
            arrays["token_words"] = torch.arange(lines.values.shape[0])
        if self.media is None:
            sentences = of_items("sentences", "int64", "sentence_counts")
            arrays |= {"sentences": sentences.values, "sentence_counts": sentences.lengths}
            arrays["cues"] = of_words("cues", "float32", 2).values
            arrays["codes"] = of_words("codes", "float32", CODE_SIZE).values
            arrays["candidate_codes"] = of_items("candidate_codes", "float32", "candidate_counts", CODE_SIZE).values
        else:
            arrays["contexts"] = graph.input("contexts", "int64", "batch")
            media = self.media.declare_inputs(graph, "media")
        candidates = of_items("candidates", "int64", "candidate_counts", 5)
        line, first, last, *rest = candidates.values.unbind(1)
        start = lines.starts[line]
        arrays["candidates"] = torch.stack([candidates.row_ids(), line, start + first, start + last, *rest], 1)
        return TracedQuestions(QuestionBatch(**arrays), media, candidates.lengths)

    def rate_factors(self, options: Any) -> dict[Tensor, float]:
        return {self.table: options.embedding_rate}
