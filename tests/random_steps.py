"""Seeded random steps on shaped values, for property tests of the compiler."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F


class Softened(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient.tanh() * (2 - ctx.saved_tensors[0])


def _without_gradient(a):
    with torch.no_grad():
        gate = a.sigmoid()
    return a * gate


UNARY = (
    *(torch.tanh, torch.sigmoid, F.softplus, torch.sin, torch.cos, torch.atan, Softened.apply, _without_gradient),
    *(lambda a: a.tanh().expm1(), lambda a: a.sigmoid() ** 0.7, lambda a: torch.polar(a.sigmoid(), a).square().imag),
)
BINARY = (torch.add, torch.sub, torch.logaddexp, lambda a, b: a * b.tanh(), lambda a, b: a / (1 + b * b))
ALONG = (
    *(torch.softmax, torch.log_softmax, lambda a, dim: a.cumsum(dim) / a.shape[dim], lambda a, dim: a.flip(dim)),
    *(
        lambda a, dim: a.roll(1, dim),
        lambda a, dim: F.normalize(a.exp() + 1, dim=dim),
        lambda a, dim: a.transpose(dim, -1),
    ),
    *(lambda a, dim: a.mean(dim, True), lambda a, dim: a.amax(dim, True), lambda a, dim: a.logsumexp(dim).unsqueeze(1)),
    *(lambda a, dim: a.min(dim, True)[0], lambda a, dim: a.repeat_interleave(2, dim), lambda a, dim: a.movedim(dim, 1)),
)


class RandomStep(nn.Module):
    """Applies random operations to an input, a context and states, one of which may be a large matrix.

    `scale` multiplies the sizes of the matrix, so that it needs tiles.
    """

    def __init__(self, seed, scale=1):
        super().__init__()
        self.draw = draw = random.Random(seed)
        self.weights, self.program = nn.ParameterList(), []
        heads, rows, columns = draw.choice([1, 2, 3]), draw.choice([2, 5, 16]) * scale, draw.choice([3, 8, 17]) * scale
        self.input_shapes, self.context_shape = [(heads, rows), (columns,)], (4, columns)
        self.state_shapes = draw.sample([(heads, rows, columns), (columns,), (rows, heads), (1,)], draw.randint(1, 3))
        with torch.no_grad():
            values = [torch.randn(2, *shape) for shape in (*self.input_shapes, *self.state_shapes)]
            values.append(self._attend(values[1], torch.randn(2, *self.context_shape)))
            for _ in range(draw.randint(3, 12)):
                self._extend(values)
            self.ends = [self._shaped(values, shape, values[2 + at]) for at, shape in enumerate(self.state_shapes)]
            self.ends.append(self._add(values, self._reduced(values[self.ends[0]]), self.ends[0]))
        del self.draw

    def arguments(self, steps, batch, length=4):
        inputs = tuple(torch.randn(steps, batch, *shape) for shape in self.input_shapes)
        states = tuple(torch.randn(batch, *shape) for shape in self.state_shapes)
        return inputs, states, torch.randn(batch, length, self.context_shape[1])

    @staticmethod
    def _attend(query, memory):
        return torch.einsum("bl,bld->bd", (memory @ query[..., None] / 4).squeeze(2).softmax(1), memory)

    def _add(self, values, function, *sources, weight=None):
        if weight:
            self.weights.append(torch.randn(weight) / math.sqrt(weight[-1]))
        self.program.append((function, sources, len(self.weights) - 1 if weight else None))
        values.append(function(*(values[at] for at in sources), *([self.weights[-1]] if weight else [])))
        return len(values) - 1

    def _reduced(self, like):
        dim = self.draw.randrange(1, like.ndim)
        return lambda a: a.sum(dim).tanh()

    def _partner(self, values, shape):
        """Add a value that broadcasts to `shape`."""
        draw, source = self.draw, self.draw.randrange(len(values))
        wanted = [size if draw.random() < 0.6 else 1 for size in shape]
        for at in draw.sample(range(len(values)), len(values)):
            if values[at][0].numel() == math.prod(wanted) > 1:
                return self._add(values, lambda a: a.reshape(a.shape[0], *wanted), at)
        while math.prod(wanted) > 60:
            wanted[draw.randrange(len(wanted))] = 1
        while values[source][0].numel() > 200:
            source = self._add(values, self._reduced(values[source]), source)
        weight = math.prod(wanted), values[source][0].numel()
        return self._add(
            values, lambda a, w: F.linear(a.reshape(a.size(0), -1), w).view(-1, *wanted), source, weight=weight
        )

    def _shaped(self, values, shape, old):
        """Add a new state of `shape`, which stays bounded."""
        same = [at for at, each in enumerate(values) if each.shape == old.shape]
        sources = self.draw.choice(same), self._partner(values, shape), self._partner(values, shape)
        return self._add(values, lambda a, gate, b: 0.6 * a.tanh() * gate.sigmoid() + b.tanh() * gate.cos(), *sources)

    def _extend(self, values):
        draw = self.draw
        first = draw.choice([at for at, each in enumerate(values) if each.ndim > 1][-draw.choice([2, 99]) :])
        shape, dim = values[first].shape[1:], draw.randrange(1, values[first].ndim)
        size, small = shape[dim - 1], math.prod(shape) <= 300
        start, along = draw.randrange(size), (slice(None),) * dim
        part = (*along, slice(start, draw.randint(start + 1, size), draw.choice([1, 1, 2])))

        def assigned(a, b):
            result = a.clone()
            result[part] = b.expand_as(a)[part]
            return result

        match draw.choice(
            ["unary", "binary", "binary", "along", "along", "slice", "join", "split", "outer", "weights"]
        ):
            case "unary":
                self._add(values, draw.choice(UNARY), first)
            case "binary":
                self._add(values, draw.choice([*BINARY, assigned]), first, self._partner(values, shape))
            case "along":
                self._add(values, lambda a, function=draw.choice(ALONG): function(a, dim), first)  # noqa: B008
            case "slice":
                self._add(values, lambda a: a[part], first)
            case "join" if small:
                join = draw.choice([torch.cat, torch.stack])
                self._add(values, lambda a, b: join([a, b.expand_as(a)], dim), first, self._partner(values, shape))
            case "split":
                factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
                self._add(
                    values, draw.choice([lambda a: a.unflatten(dim, (factor, -1)), lambda a: a.flatten(1)]), first
                )
            case "outer" if small:
                second = self._add(values, lambda a: a.reshape(a.size(0), -1)[:, :7], draw.randrange(len(values)))
                self._add(values, lambda a, b: torch.einsum("b...,bk->b...k", a, b.tanh()), first, second)
            case "weights" if len(shape) == 2 and draw.random() < 0.5:
                weight = shape[0], draw.choice([1, 3, 9]), shape[1]
                self._add(values, lambda a, w: torch.bmm(a.transpose(0, 1), w.mT).transpose(0, 1), first, weight=weight)
            case "weights":
                self._add(values, F.linear, first, weight=(draw.choice([1, 4, 16]), shape[-1]))

    def forward(self, inputs, states, memory):
        values = [*inputs, *states, self._attend(inputs[1], memory)]
        for function, sources, weight in self.program:
            values.append(
                function(*(values[at] for at in sources), *([] if weight is None else [self.weights[weight]]))
            )
        return values[self.ends[-1]], tuple(values[at] for at in self.ends[:-1])
