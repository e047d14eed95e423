"""The head of `translate`: a recurrent decoder that reads a summary vector of the input, and may attend to it too."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rnnkit.batch import Array, Batch, Rows, cut
from rnnkit.cells import Cell, CellFactory
from rnnkit.decoding import Beams
from rnnkit.inputs.base import END_LABEL
from rnnkit.inputs.text.encoder import TokenEncoder
from rnnkit.inputs.text.vocabulary import END, UNKNOWN
from rnnkit.kernels.target import host
from rnnkit.network import base
from rnnkit.network.base import Encode, EncoderOutput, GraphInterface, Head, Loss, NamedState, positions
from rnnkit.nn import Linear, Ragged, Recurrent, attend, attention_weights, cross_entropy, dropout, embedding_bag
from rnnkit.nn.beam import beam_search
from rnnkit.nn.recurrent import State
from rnnkit.options import BeamDecoding, DecoderOptions
from rnnkit.tasks.translate import TranslateDecoding
from rnnkit.tasks.translate.summary import Summary
from rnnkit.tasks.translate.target import BEAM, TargetVocabulary, search_settings

_ATTENTION_HEAD_SIZE = 64
_LABEL_SMOOTHING = 0.1


class Memory(NamedTuple):
    """The encoder's output as the decoder uses it: a summary vector per input, and attention keys and values."""

    vectors: Tensor
    """One fixed-size vector per input that summarises its whole sequence."""
    keys: Ragged | None = None
    """The attention keys of each input's time steps. None without attention."""
    values: Tensor | None = None
    """The attention values, with the same rows as `keys`."""


class DecoderLayer(nn.Module):
    """One decoder layer: a recurrent layer and then attention, each with pre-normalisation and a residual connection.

    Attention feeds the next layer, not the next time step, so a layer runs over a whole target as one compiled loop
    (as in Wu et al. 2016). The layer above knows what was attended to so far.
    """

    def __init__(self, options: DecoderOptions, cell: CellFactory, attention: bool) -> None:
        super().__init__()
        width, self.dropout = options.embedding, options.dropout
        self.heads = 1 if width % _ATTENTION_HEAD_SIZE else width // _ATTENTION_HEAD_SIZE
        self.norm = nn.LayerNorm(width)
        self.recurrent = Recurrent(
            cell, width, width, recurrent_dropout=options.recurrent_dropout, zoneout=options.zoneout
        )
        given = self.recurrent.output_size
        self.resize = nn.Identity() if given == width else Linear(given, width)  # a cell may choose its output's size
        self.query = nn.Sequential(nn.LayerNorm(width), Linear(width, width)) if attention else None
        self.context = Linear(width, width) if attention else None

    def forward(
        self, x: Ragged, counts: Tensor, memory: Memory, state: State | None, maps: list[Tensor] | None
    ) -> tuple[Ragged, State]:
        """Run the recurrent layer on `x`, then attend to `memory`. Returns the output and the new recurrent state.

        `counts` is the number of rows of `x` per source. The attention weights are appended to `maps`, if given.
        """
        output, state = self.recurrent(Ragged(self.norm(x.data), x.lengths), state)
        data = x.data + dropout(self.resize(output.data), self.dropout, self.training)
        if self.query is not None and self.context is not None:
            assert memory.keys is not None
            assert memory.values is not None
            queries = Ragged(self.query(data), counts)
            context = self.context(attend(queries, memory.keys, memory.values, self.heads))
            data = data + dropout(context, self.dropout, self.training)
            if maps is not None:
                maps.append(attention_weights(queries, memory.keys, self.heads))
        return Ragged(data, x.lengths), state


class DecoderHead[D: BeamDecoding = TranslateDecoding](Head[D]):
    """A decoder with tied input and output embeddings, trained by teacher forcing with label smoothing."""

    prediction_batch_tokens = 4096

    def __init__(
        self, target: TargetVocabulary, options: DecoderOptions, size: int, cell: CellFactory, attention: bool
    ) -> None:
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
        self._trained_in_bfloat16 = options.precision == "bfloat16"

    def batch_size(self, decoding: D) -> int:
        return self.prediction_batch_tokens * BEAM // max(search_settings(decoding)[0], BEAM)

    def snapshot(self) -> DecoderHead[D]:
        """Copy the head with its weights packed for beam search, in the precision that it was trained in."""
        head = copy.deepcopy(self, {id(self.target): self.target})
        use_bfloat16 = self._trained_in_bfloat16 and host().bfloat16
        for parent in [each for each in head.modules() if not isinstance(each, Cell)]:
            for name, child in parent.named_children():
                if isinstance(child, Linear | Recurrent):
                    setattr(parent, name, child.freeze("bfloat16" if use_bfloat16 else "float32"))
        return head

    def encode(self, encoder_output: EncoderOutput) -> Memory:
        """Turn the encoder's output into the decoder's `Memory`: summary vectors, and attention keys and values."""
        lengths = encoder_output.states.lengths
        steps = self.joined_norm(self.join(encoder_output.states.data) + encoder_output.encoded.steps.data)
        vectors = self.summary(Ragged(steps, lengths), positions(lengths))
        return Memory(vectors, None if self.keys is None else Ragged(self.keys(steps), lengths), steps)

    def _logits(
        self,
        previous: Ragged,
        token_positions: Tensor,
        counts: Tensor,
        memory: Memory,
        states: Sequence[State | None],
        maps: list[Tensor] | None = None,
    ) -> tuple[Tensor, list[State]]:
        """Compute the logits of the tokens that follow `previous`, and each layer's new state.

        `token_positions` are the positions of the tokens to predict, and `counts` has their number for each input.
        """
        vectors = memory.vectors.index_select(0, torch.repeat_interleave(counts))
        # Without the flip, the residual path and the tied weights would make each token predict itself.
        embedded = embedding_bag(self.output.weight, previous.data).flip(1) * TokenEncoder.gain
        data = embedded + self.summary.unbind(vectors, token_positions)
        x, next_states = Ragged(dropout(data, self.dropout, self.training), previous.lengths), []
        for layer, state in zip(self.layers, states, strict=True):
            x, state = layer(x, counts, memory, state, maps)
            next_states.append(state)
        return self.output(self.norm(x.data)), next_states

    def teacher_force(self, encoder_output: EncoderOutput, batch: Batch, maps: list[Tensor] | None = None) -> Tensor:
        """The logits of each token of the references, given those before it. `maps` receives the attention weights."""
        return self._teacher_forced(self.encode(encoder_output), batch, maps)

    def _teacher_forced(self, memory: Memory, batch: Batch, maps: list[Tensor] | None = None) -> Tensor:
        references = batch.targets["references"]
        tokens, counts = torch.as_tensor(references.values), torch.as_tensor(references.lengths)
        lengths = (tokens == END).nonzero()[:, 0].diff(prepend=torch.tensor([-1]))
        previous = Ragged(tokens.roll(1), lengths)
        return self._logits(previous, positions(lengths), counts, memory, [None] * len(self.layers), maps)[0]

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        memory, references = self.encode(encoder_output), batch.targets["references"]
        tokens, smoothing = torch.as_tensor(references.values), _LABEL_SMOOTHING if self.training else 0.0
        total = cross_entropy(self._teacher_forced(memory, batch), tokens, smoothing).sum()
        if self.training:
            total = total + self._auxiliary_loss(memory, encoder_output.states.lengths, references)
        return Loss(total, len(tokens))

    def _auxiliary_loss(self, memory: Memory, steps: Tensor, references: Rows) -> Tensor | float:
        """Return an extra training-only loss for subclasses to add; here 0. `steps` has each input's length."""
        return 0.0

    def generate(self, memory: Memory, limits: Tensor, decoding: BeamDecoding) -> dict[str, Tensor]:
        """Decode by beam search, and return the `n_best` hypotheses per input: tokens, lengths, log_probs, counts."""
        states: Sequence[State | None] = [None] * len(self.layers)

        def step(beams: Beams) -> Tensor:
            nonlocal states
            states = [state and [tuple(each.index_select(0, beams.parents) for each in state[0])] for state in states]
            previous = Ragged(beams.tokens, torch.ones_like(beams.tokens))
            logits, states = self._logits(previous, torch.tensor([beams.position]), beams.counts, memory, states)
            return logits

        width, length_penalty, n_best = search_settings(decoding)
        return beam_search(step, limits, width, END, UNKNOWN, length_penalty, n_best)._asdict()

    def search(self, encoder_output: EncoderOutput, batch: Batch, decoding: D) -> dict[str, Tensor]:
        limits = torch.as_tensor(self.target.length_limits(batch.inputs.lengths))
        return self.generate(self.encode(encoder_output), limits, decoding)

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        return self.search(encoder_output, batch, cast(D, TranslateDecoding()))

    def attention_map(self, encoder_output: EncoderOutput, batch: Batch, most: int) -> tuple[list[str], Array] | None:
        if self.keys is None:
            return None
        # These are the search's own tokens, since its text could be split into others. No row depends on a later token.
        generated, maps = self.predict(encoder_output, batch)["tokens"].tolist()[:most], list[Tensor]()
        self.teacher_force(encoder_output, Batch(batch.inputs, {"references": Rows.of([[*generated, END]])}), maps)
        labels = [*self.target.symbols.vocabulary.decode(generated), END_LABEL]
        return labels[:most], torch.cat(maps)[:, :, :most].numpy()

    def _memory_shapes(self) -> dict[str, tuple[int | str, ...]]:
        """Return the shapes, without batch axis, of the encoder outputs that an ONNX decoder passes between calls."""
        shapes: dict[str, tuple[int | str, ...]] = {"summary": (self.summary.write.out_features,)}
        if self.keys is not None:
            shapes |= dict.fromkeys(("keys", "values"), ("steps", self.keys.out_features)) | {"key_counts": ()}
        return shapes

    def _padded_memory(self, graph: GraphInterface, encoder_output: EncoderOutput, batch: Batch) -> NamedState:
        vectors, keys, values = self.encode(encoder_output)
        if keys is None:
            return {"summary": vectors}
        padded = {"keys": graph.padded(*keys, "steps"), "values": graph.padded(values, keys.lengths, "steps")}
        return {"summary": vectors, **padded, "key_counts": keys.lengths}

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        self._declare_step(graph, encode)

    def _declare_step(self, graph: GraphInterface, encode: Encode) -> NamedState:
        """Declare the ONNX graph for one decoding step, and return the symbolic state that the step starts from.

        A call with the source encodes it and scores the first token. A call with `previous`, the last generated token,
        continues from the `next_` outputs of the call before. Each of those has a row for every hypothesis.
        """
        entries = base.state_sizes(*(cast(DecoderLayer, layer).recurrent for layer in self.layers))
        sizes = {name: shape for entry in entries for name, shape in entry.items()}
        shapes = {"previous": (), "position": (), **self._memory_shapes(), **sizes}

        def continued() -> list[Tensor]:
            return [graph.input(name, "float32" if axes else "int64", "batch", *axes) for name, axes in shapes.items()]

        def started() -> list[Tensor]:
            memory = self._padded_memory(graph, *encode())
            zeros = torch.zeros_like(memory["summary"][:, 0], dtype=torch.int64)
            states = (torch.zeros(*zeros.shape, *axes) for axes in sizes.values())
            return [zeros + END, zeros, *memory.values(), *states]

        state = dict(zip(shapes, graph.branch("previous", continued, started), strict=True))
        memory, ones = Memory(state["summary"]), torch.ones_like(previous := state.pop("previous"))
        if self.keys is not None:
            keys, values = (graph.packed(state[name], state["key_counts"]) for name in ("keys", "values"))
            memory = Memory(memory.vectors, Ragged(keys, state["key_counts"]), values)
        initial = [[entry] for entry in base.nested_state(state, entries)]
        logits, final = self._logits(Ragged(previous, ones), state["position"], ones, memory, initial)
        graph.output("log_probs", logits.log_softmax(1), "batch")
        updates = {"position": state["position"] + 1} | base.named_state(entry for (entry,) in final)
        for name, value in (state | updates).items():
            graph.output(f"next_{name}", value, "batch", *shapes[name])
        return state


class SpeechDecoderHead(DecoderHead):
    """A decoder with an auxiliary CTC loss in training, on the first reference, with the end symbol as the blank.

    Attention alone is slow to learn an alignment over so many frames. The CTC loss teaches the encoder to detect the
    target's words without a transcript of the source, even if their order differs.
    """

    def _auxiliary_loss(self, memory: Memory, steps: Tensor, references: Rows) -> Tensor:
        firsts = Rows.of([own[: own.index(END)] for own in cut(references.values.tolist(), references.lengths)])
        log_probs = pad_sequence(list(self.output(memory.values).log_softmax(1).split(steps.tolist())))
        targets = torch.as_tensor(firsts.values), steps, torch.as_tensor(firsts.lengths)
        return nn.functional.ctc_loss(log_probs, *targets, END, "sum", zero_infinity=True)
