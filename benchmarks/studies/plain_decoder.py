"""The peer of beam search: a translator's own weights in torch.nn's layers, searched as a careful script would.

Sentences are sorted by length and batched, a sentence's hypotheses share its keys and values, and finished sentences
leave the batch. The rules of the search are rnnkit's, so that the two do the same work and give the same text.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from rnnkit.inputs.text.vocabulary import END, UNKNOWN
from rnnkit.options import Decoding


def _linear(layer, x):
    return functional.linear(x, layer.weight, layer.bias)


def _copy(cell, target, suffix):
    getattr(target, f"weight_ih{suffix}").copy_(cell.input.weight)
    getattr(target, f"bias_ih{suffix}").copy_(cell.input.bias)
    getattr(target, f"weight_hh{suffix}").copy_(cell.recurrent.weight)
    getattr(target, f"bias_hh{suffix}").zero_()


class PlainDecoder:
    @torch.no_grad()
    def __init__(self, model, beam=5):
        self.task, self.beam, self.head, self.symbols = model.task, beam, model.network.head, model.network.encoder
        options, width = model.options, model.options.embedding
        assert (options.cell, options.bidirectional, options.attention) == ("lstm", True, True)
        self.encoder = nn.LSTM(width, options.hidden, options.layers, batch_first=True, bidirectional=True)
        for number, cell in enumerate(model.network.stack.cells):
            _copy(cell, self.encoder, f"_l{number // 2}" + "_reverse" * (number % 2))
        self.cells = [nn.LSTMCell(width, width) for _ in self.head.layers]
        for layer, cell in zip(self.head.layers, self.cells, strict=True):
            _copy(layer.recurrent.cells[0], cell, "")

    @torch.inference_mode()
    def __call__(self, texts, batch_size, bfloat16=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return self._translate(texts, batch_size)

    def _translate(self, texts, batch_size):
        rows = self.task.features.encode(self.task.split(texts).sequences)
        sources = torch.as_tensor(rows.values).split(rows.lengths.tolist())
        order, found = rows.lengths.argsort().tolist(), {}
        for start in range(0, len(order), batch_size):
            items = order[start : start + batch_size]
            found |= dict(zip(items, self._search([sources[item] for item in items]), strict=True))
        symbols = self.task.target.symbols
        return [symbols.tokenizer.join(symbols.vocabulary.decode(found[item])).strip() for item in range(len(texts))]

    def _codes(self, places):
        return (places[:, None] * self.head.summary.frequencies + self.head.summary.phases).cos() * 2**0.5

    def _encode(self, sources, lengths):
        head = self.head
        embedded = (
            functional.embedding(pad_sequence(sources, batch_first=True), self.symbols.embeddings) * self.symbols.gain
        )
        packed = pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        states = pad_packed_sequence(self.encoder(packed)[0], batch_first=True)[0]
        steps = head.joined_norm(_linear(head.join, states) + embedded)
        places = torch.arange(steps.shape[1])
        inside = places < lengths[:, None]
        vectors = functional.normalize(
            (_linear(head.summary.write, steps) * self._codes(places) * inside[..., None]).sum(1)
        )
        keys, values = (self._in_heads(each).contiguous() for each in (_linear(head.keys, steps), steps))
        return vectors * vectors.shape[1] ** 0.5, keys, values, inside[:, None, None]

    def _in_heads(self, x):
        return x.unflatten(2, (self.head.layers[0].heads, -1)).transpose(1, 2)

    def _step(self, tokens, position, memory, states):
        head, (vectors, keys, values, inside) = self.head, memory
        recalled = _linear(head.summary.read, vectors * self._codes(torch.tensor([position])))
        x = functional.embedding(tokens, head.output.weight).flip(2) * self.symbols.gain + recalled[:, None]
        after = []
        for layer, cell, state in zip(head.layers, self.cells, states, strict=True):
            after.append(cell(layer.norm(x).flatten(0, 1), state))
            x = x + after[-1][0].view_as(x)
            queries = self._in_heads(_linear(layer.query[1], layer.query[0](x)))
            context = functional.scaled_dot_product_attention(queries, keys, values, inside)
            x = x + _linear(layer.context, context.transpose(1, 2).flatten(2))
        return _linear(head.output, head.norm(x)).float().log_softmax(-1), after

    def _search(self, sources):
        lengths = torch.tensor([len(source) for source in sources])
        memory, limits = (
            self._encode(sources, lengths),
            torch.as_tensor(self.task.target.length_limits(lengths.numpy())),
        )
        items, wanted = torch.arange(len(sources)), torch.full((len(sources), 1), self.beam)
        paths, scores = torch.full((len(sources), 1, 1), END), torch.zeros(len(sources), 1)
        states, best = [None] * len(self.cells), [(-math.inf, [])] * len(sources)
        while len(items):
            position = paths.shape[2] - 1
            log_probs, states = self._step(paths[..., -1], position, memory, states)
            log_probs[..., UNKNOWN] = -math.inf
            log_probs[position >= limits[items], :, END + 1 :] = -math.inf
            top, choices = log_probs.add_(scores[..., None]).flatten(1).topk(self.beam)
            parents, tokens = choices // log_probs.shape[2], choices % log_probs.shape[2]
            alive = (torch.arange(self.beam) < wanted) & (top > -math.inf)
            rows = torch.arange(len(items))[:, None] * scores.shape[1] + parents
            paths, ends = torch.cat([paths.flatten(0, 1)[rows], tokens[..., None]], 2), alive & (tokens == END)
            ended = (
                items[ends.nonzero()[:, 0]],
                top[ends] / (position + 1) ** Decoding().length_penalty,
                paths[ends][:, 1:-1],
            )
            for item, score, path in zip(*(each.tolist() for each in ended), strict=True):
                best[item] = max(best[item], (score, path))
            wanted, alive = wanted - ends.sum(1, keepdim=True), alive & ~ends
            scores = top.masked_fill(~alive, -math.inf)
            if not (going := alive.any(1)).all():
                items, wanted, paths, scores, rows, *memory = (
                    each[going] for each in (items, wanted, paths, scores, rows, *memory)
                )
            states = [tuple(each[rows.flatten()] for each in state) for state in states]
        return [path for _, path in best]
