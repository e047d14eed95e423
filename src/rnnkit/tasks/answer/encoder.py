"""The input encoder of `answer`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, as_tensor

from rnnkit.batch import Rows
from rnnkit.inputs.text.vocabulary import UNKNOWN
from rnnkit.network.base import Encoded, Encoder, GraphInterface
from rnnkit.nn import Linear, Ragged, embedding_bag
from rnnkit.tasks.answer.features import HASH_VECTOR_SIZE, QuestionBatch, QuestionFeatures, QuestionInputs

_WORD_DROPOUT = 0.02
_INIT_STD = 0.5
_VECTOR_SCALE = 0.25


class TracedQuestions(NamedTuple):
    """Stands in for `QuestionInputs` during export. Its values are made from the inputs of the graph."""

    arrays: QuestionBatch
    media: Rows | None
    candidate_counts: Any


class QuestionEncoder(Encoder):
    """Embeds one sequence for each distinct sentence, question and choice, then one for each recording or image.

    Word dropout replaces some training words by <unk>, rare ones more often, so that the reader copes with new words.
    """

    word_dropout_rates: Tensor

    def __init__(self, features: QuestionFeatures, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.table = torch.nn.Parameter(torch.randn(len(features.vocabulary), size) * _INIT_STD)
        self.projection = None if features.vectors is None else Linear(features.vectors.size, size, bias=False)
        self.media = None if features.frames is None else features.frames.encoder(size)
        rates = (_WORD_DROPOUT if self.media is None else 0.0) + 0.1 / (features.counts + 1) ** 2
        self.register_buffer("word_dropout_rates", as_tensor(rates), persistent=False)

    def forward(self, inputs: QuestionInputs) -> Encoded:
        arrays = inputs.arrays
        symbols, lengths = as_tensor(arrays.symbols), as_tensor(arrays.line_lengths)
        if self.training:
            symbols = symbols.masked_fill(torch.rand(len(symbols)) < self.word_dropout_rates[symbols], UNKNOWN)
        steps = embedding_bag(self.table, symbols)
        if self.projection is not None:
            vectors = self.projection(as_tensor(arrays.vectors) * _VECTOR_SCALE)
            steps = steps + vectors.index_select(0, as_tensor(arrays.token_words))
        if self.media is None:
            return Encoded(Ragged(steps, lengths))
        media = self.media(inputs.media).steps
        return Encoded(Ragged(torch.cat([steps, media.data]), torch.cat([lengths, media.lengths])))

    def declare_inputs(self, graph: GraphInterface) -> TracedQuestions:
        def per_word(name: str, dtype: str, *sizes: int) -> Any:
            return graph.rows(name, dtype, *sizes, axes=("lines", "words"), lengths="line_lengths")

        def per_item(name: str, dtype: str, counts: str, *sizes: int) -> Any:
            return graph.rows(name, dtype, *sizes, axes=("batch", counts), lengths=counts)

        lines, media = per_word("tokens", "int64"), None
        arrays = dict.fromkeys(QuestionBatch._fields, lines.values)  # any value will do for a field that is not read
        arrays |= {"line_lengths": lines.lengths, "token_lines": lines.row_ids()}
        arrays["questions"] = graph.input("questions", "int64", "batch")
        if self.projection is not None:
            arrays["vectors"] = per_word("vectors", "float32", self.projection.in_features).values
            arrays["token_words"] = torch.arange(lines.values.shape[0])
        if self.media is None:
            sentences = per_item("sentences", "int64", "sentence_counts")
            arrays |= {"sentences": sentences.values, "sentence_counts": sentences.lengths}
            arrays["position_rarity"] = per_word("cues", "float32", 2).values
            arrays["word_hash_vectors"] = per_word("codes", "float32", HASH_VECTOR_SIZE).values
            hashes = per_item("candidate_codes", "float32", "candidate_counts", HASH_VECTOR_SIZE)
            arrays["candidate_hash_vectors"] = hashes.values
        else:
            arrays["contexts"] = graph.input("contexts", "int64", "batch")
            media = self.media.declare_inputs(graph, "media")
        candidates = per_item("candidates", "int64", "candidate_counts", 5)
        line, first, last, *rest = candidates.values.unbind(1)
        start = lines.starts[line]
        arrays["candidates"] = torch.stack([candidates.row_ids(), line, start + first, start + last, *rest], 1)
        return TracedQuestions(QuestionBatch(**arrays), media, candidates.lengths)

    def rate_factors(self, options: Any) -> dict[Tensor, float]:
        return {self.table: options.embedding_rate}
