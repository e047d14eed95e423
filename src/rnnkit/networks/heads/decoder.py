"""A recurrent decoder that writes text, given a summary of the input and, with attention, its steps."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rnnkit.cells import Cell, CellFactory
from rnnkit.features.batch import Batch, Rows, cut
from rnnkit.features.vocabulary import END, UNKNOWN
from rnnkit.kernels.target import host
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.heads.summary import Summary, positions
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear, Ragged, Recurrent, attend, attention_weights, cross_entropy, dropout, embedding_bag
from rnnkit.nn.beam import Beams, beam_search
from rnnkit.nn.recurrent import State
from rnnkit.options import Decoding, Options
from rnnkit.tasks.generated import Target

BEAM = 5
_HEAD_SIZE = 64
_SMOOTHING = 0.1


class Memory(NamedTuple):
    """What the decoder knows of each input."""

    vectors: Tensor
    keys: Ragged | None = None
    values: Tensor | None = None


class DecoderLayer(nn.Module):
    """A recurrent layer and then attention, each added to what it read.

    Attention feeds the next layer, not the next step, so a layer runs over a whole target as one compiled loop
    (as in Wu et al. 2016). The layer above knows what was attended to so far.
    """

    def __init__(self, options: Options, cell: CellFactory, attention: bool) -> None:
        super().__init__()
        width, self.dropout = options.embedding, options.dropout
        self.heads = 1 if width % _HEAD_SIZE else width // _HEAD_SIZE
        self.norm = nn.LayerNorm(width)
        self.recurrent = Recurrent(
            cell, width, width, recurrent_dropout=options.recurrent_dropout, zoneout=options.zoneout
        )
        self.query = nn.Sequential(nn.LayerNorm(width), Linear(width, width)) if attention else None
        self.context = Linear(width, width) if attention else None

    def forward(
        self, x: Ragged, counts: Tensor, memory: Memory, state: State | None, maps: list[Tensor] | None
    ) -> tuple[Ragged, State]:
        """`counts` has the number of rows of `x` that belong to each input."""
        output, state = self.recurrent(Ragged(self.norm(x.data), x.lengths), state)
        data = x.data + dropout(output.data, self.dropout, self.training)
        if self.query is not None and self.context is not None:
            assert memory.keys is not None
            assert memory.values is not None
            queries = Ragged(self.query(data), counts)
            context = self.context(attend(queries, memory.keys, memory.values, self.heads))
            data = data + dropout(context, self.dropout, self.training)
            if maps is not None:
                maps.append(attention_weights(queries, memory.keys, self.heads))
        return Ragged(data, x.lengths), state


class DecoderHead(Head):
    """The loss is the smoothed cross-entropy of each input's references. The output weights are the embeddings."""

    tokens_at_once = 4096

    def __init__(self, target: Target, options: Options, size: int, cell: CellFactory, attention: bool) -> None:
        super().__init__()
        width, self.target, self.dropout = options.embedding, target, options.dropout
        self.join = Linear(size, width)
        self.joined_norm = nn.LayerNorm(width)
        self.keys = Linear(width, width, bias=False) if attention else None
        self.summary = Summary(width, options.vector_size, width)
        self.layers = nn.ModuleList(DecoderLayer(options, cell, attention) for _ in range(options.decoder_layers))
        self.norm = nn.LayerNorm(width)
        frequencies = torch.as_tensor(target.counts + 1.0).float()
        self.output = Linear(width, len(frequencies))
        self.output.weight.data.normal_(std=width**-0.5)
        self.output.bias.data = (frequencies / frequencies.mean()).log()
        self._lowered = options.precision == "bfloat16"

    def batch_size(self, decoding: Decoding) -> int:
        return self.tokens_at_once * BEAM // max(_width(decoding), BEAM)

    def snapshot(self) -> Head:
        """A copy with packed weights, in the precision that it was trained in: a search multiplies by them often."""
        head = copy.deepcopy(self, {id(self.target): self.target})
        for parent in [each for each in head.modules() if not isinstance(each, Cell)]:
            for name, child in parent.named_children():
                if isinstance(child, Linear | Recurrent):
                    setattr(parent, name, child.freeze("bfloat16" if self._lowered and host().bfloat16 else "float32"))
        return head

    def remember(self, reading: Reading) -> Memory:
        lengths = reading.states.lengths
        steps = self.joined_norm(self.join(reading.states.data) + reading.encoded.steps.data)
        vectors = self.summary(Ragged(steps, lengths), positions(lengths))
        return Memory(vectors, None if self.keys is None else Ragged(self.keys(steps), lengths), steps)

    def _logits(
        self,
        before: Ragged,
        places: Tensor,
        counts: Tensor,
        memory: Memory,
        states: Sequence[State | None],
        maps: list[Tensor] | None = None,
    ) -> tuple[Tensor, list[State]]:
        """For the token at each of `places`, given the one `before` it. `counts` has the number of each input's."""
        vectors = memory.vectors.index_select(0, torch.repeat_interleave(counts))
        # Flipped, or the residual path and the tied weights would have each token predict itself, and stutter.
        embedded = embedding_bag(self.output.weight, before.data).flip(1) * SymbolEncoder.gain
        data = embedded + self.summary.recall(vectors, places)
        x, after = Ragged(dropout(data, self.dropout, self.training), before.lengths), []
        for layer, state in zip(self.layers, states, strict=True):
            x, state = layer(x, counts, memory, state, maps)
            after.append(state)
        return self.output(self.norm(x.data)), after

    def follow(self, reading: Reading, batch: Batch, maps: list[Tensor] | None = None) -> Tensor:
        """The logits of each token of the references, given those before it. `maps` receives the attention weights."""
        return self._followed(self.remember(reading), batch, maps)

    def _followed(self, memory: Memory, batch: Batch, maps: list[Tensor] | None = None) -> Tensor:
        references = batch.targets["references"]
        tokens, counts = torch.as_tensor(references.values), torch.as_tensor(references.lengths)
        lengths = (tokens == END).nonzero()[:, 0].diff(prepend=torch.tensor([-1]))
        before = Ragged(tokens.roll(1), lengths)
        return self._logits(before, positions(lengths), counts, memory, [None] * len(self.layers), maps)[0]

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        return self._loss(self.remember(reading), batch)

    def _loss(self, memory: Memory, batch: Batch) -> Loss:
        tokens = torch.as_tensor(batch.targets["references"].values)
        costs = cross_entropy(self._followed(memory, batch), tokens, _SMOOTHING if self.training else 0.0)
        return Loss(costs.sum(), len(tokens))

    def write(self, memory: Memory, limits: Tensor, decoding: Decoding) -> dict[str, Tensor]:
        """The `n_best` hypotheses of each input, as `Target.texts` reads them."""
        states: Sequence[State | None] = [None] * len(self.layers)

        def step(beams: Beams) -> Tensor:
            nonlocal states
            kept = [state and [tuple(each.index_select(0, beams.parents) for each in state[0])] for state in states]
            before = Ragged(beams.tokens, torch.ones_like(beams.tokens))
            logits, states = self._logits(before, torch.tensor([beams.position]), beams.counts, memory, kept)
            return logits

        found = beam_search(step, limits, _width(decoding), END, UNKNOWN, decoding.length_penalty)
        wanted = positions(found.counts) < decoding.n_best
        return {
            "tokens": found.tokens[torch.repeat_interleave(wanted, found.lengths)],
            "lengths": found.lengths[wanted],
            "log_probs": found.log_probs[wanted],
            "counts": found.counts.clamp(max=decoding.n_best),
        }

    def search(self, reading: Reading, batch: Batch, decoding: Decoding) -> dict[str, Tensor]:
        return self.write(self.remember(reading), torch.as_tensor(self.target.limits(batch.inputs.lengths)), decoding)

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        return self.search(reading, batch, Decoding())


class SpeechDecoderHead(DecoderHead):
    """Training adds a CTC loss of the input's steps against the first reference, with the end symbol as the blank.

    Attention alone is slow to find words among so many steps. That loss teaches the encoder to hear them with no
    transcript, even if their order differs.
    """

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        total, terms = self._loss(memory := self.remember(reading), batch)
        if not self.training:
            return Loss(total, terms)
        references, steps = batch.targets["references"], reading.states.lengths
        firsts = Rows.of([own[: own.index(END)] for own in cut(references.values.tolist(), references.lengths)])
        log_probs = pad_sequence(list(self.output(memory.values).log_softmax(1).split(steps.tolist())))
        targets = torch.as_tensor(firsts.values), steps, torch.as_tensor(firsts.lengths)
        return Loss(total + nn.functional.ctc_loss(log_probs, *targets, END, "sum", zero_infinity=True), terms)


def _width(decoding: Decoding) -> int:
    return max(decoding.beam or BEAM, decoding.n_best)
