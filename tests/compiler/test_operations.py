"""Each operation on shaped values is compiled, in each of its spellings, and agrees with PyTorch."""

# ruff: noqa: E501 (a table of one-line steps)

import math

import pytest
import torch
from oracles import assert_agree, assert_scan_matches_loop
from torch import nn
from torch.nn import functional as F

import rnnkit
from rnnkit.compiler.graph import walk
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.compiler.trace import trace


class Applied(nn.Module):
    """Outputs `function(step, a, m)`, where `a` (batch, 12) and `m` (batch, 3, 4) depend on the input and the state."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.matrix, self.blocks = nn.Parameter(torch.randn(12, 12) / 3), nn.Parameter(torch.randn(3, 4, 5))
        self.vector, self.norm = nn.Parameter(torch.randn(12)), nn.BatchNorm1d(3).eval()
        self.register_buffer("order", torch.tensor([3, 4, 0, 0, 11]))
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(1, 2)

    def forward(self, x, h):
        h = torch.tanh(h @ self.matrix) + x
        return self.function(self, h, h.flip(1).view(-1, 3, 4) * 0.7), h


def assigned(s, a, m):
    result = torch.zeros_like(m)
    result[:, 0], result[:, 1:, ::2] = a[:, :4], 2.0
    result[:, 2] += a[:, 5:9]
    clipped = a.clone()
    clipped[a > 1] = 0.5
    return result, clipped


def structured_matrices(s, a, m):
    u, v, eye = a[:, :4, None], a[:, None, 4:8], torch.eye(4)
    diagonal = torch.diag_embed(a[:, 8:])
    return (
        m @ (eye - 0.5 * u @ v / (1 + v * v)),
        (eye - u * v) @ diagonal @ m.mT,
        -(diagonal * v + u - v) @ u,
        m @ (diagonal @ diagonal + u),
        m @ (diagonal.flip(1) + eye.flip(1) * v) + m @ (u / (u + v).exp()),  # these have no structure to use
        torch.einsum("bij,bik->bkj", diagonal[:, :3], m),
    )


def complex_numbers(s, a, m):
    z, w = torch.complex(a, a.flip(1)), torch.view_as_complex(torch.stack([a.sin(), a], -1))
    mixed = (z * w.conj() - 2j) / (w + 3) + torch.exp(1j * a) * torch.polar(s.vector.abs(), s.vector)
    return (
        mixed,
        mixed.abs(),
        mixed.angle(),
        torch.view_as_real(torch.where(a > 0, z.sgn(), w**2).sum(1)),
        F.linear(z, s.matrix * 1j),
    )


def computed_indices(s, a, m):
    index, best = m.argmax(2), a.argmax(1)
    return (
        m.gather(2, index[..., None]),
        s.matrix[:, best - 12].T,
        F.embedding(index, s.matrix, padding_idx=1),
        a.scatter(1, best[:, None], a[:, :1] * 2),
        a.new(a.shape).zero_().scatter_(1, index, 1.0),
        a.scatter_add(1, index, m[..., 0]),
        (best % 5).clamp(max=3),
    )


# fmt: off
OPERATIONS = {
    "trigonometry": lambda s, a, m: (a.sin(), torch.cos(40 * a), a.atan(), (a / 4).tan(), torch.atan2(a, a.flip(1)), a.sinh(), a.cosh()),
    "exponentials": lambda s, a, m: (a.expm1(), torch.logaddexp(a, s.vector), a.exp2(), a.abs().add(1).log2(), torch.logit(a.sigmoid(), 0.1), F.celu(a, 2)),
    "rounding": lambda s, a, m: (a.round() * a, a.floor(), a.ceil(), a.trunc(), a % 0.7, a.detach() // 0.6, torch.fmod(a, 0.8), torch.heaviside(a.detach(), s.vector.detach())),
    "powers": lambda s, a, m: (a.abs() ** 0.3, a.sigmoid() ** a, torch.pow(2.5, a), a**9, a.abs().pow(s.vector), a**0),
    "not numbers": lambda s, a, m: (torch.where(a.detach().log().isnan(), a, 0), a.detach().sqrt().nan_to_num(2.0), (1 / a.relu()).isinf(), a.isfinite() ^ (a > 0)),
    "reshaping": lambda s, a, m: (a.view(a.size(0), 2, -1), m.reshape(-1, 6, 2), a.unflatten(1, (4, 3)).mT.flatten(1), a[:, None].squeeze(), m.unsqueeze(-1).squeeze(3)),
    "moving the batch": lambda s, a, m: ((s.matrix @ a.T).T, m.permute(2, 0, 1).softmax(0).movedim(1, 0), torch.stack([a, a * a]).sum(0), m.view(m.size(0) * 3, 4).cumsum(1).view_as(m)),
    "indexing": lambda s, a, m: (a[:, 0], a[:, ::2], m[:, 1:, -1], m[..., None, 1::3], a[:, [1, 7, 8]], a[..., s.order], a.index_select(1, s.order), m.select(2, 1), m[:, :, :3].diagonal(0, 1, 2)),
    "joining": lambda s, a, m: (torch.stack(m.unbind(1)[::-1], -1), torch.cat([m, m[:, :1] * 2], 1), m.roll((1, -1), (1, 2)), m.flip(1, 2), m.tril(), torch.diag_embed(m)),
    "padding": lambda s, a, m: (F.pad(a, (1, -2)), F.pad(m, (0, 2, 1, 0), value=3), *(F.pad(m, (2, 1), mode) for mode in ("circular", "reflect", "replicate"))),
    "repeating": lambda s, a, m: (m.repeat(1, 2, 3), a.repeat_interleave(2, 1), a[:, None].expand(-1, 3, -1), s.blocks.repeat(a.size(0), 1, 1).view(-1, 3, 4, 5) * m[..., None]),
    "assignment": assigned,
    "reductions": lambda s, a, m: (m.sum(1), m.mean((1, 2)), m.amax(1), m.amin(-1, True), m.var(1), m.std((1, 2), correction=0), m.logsumexp(2), (m > 0).any(1), (m > -1).all(2)),
    "extremes": lambda s, a, m: (m.max(1).values, m.min(dim=2)[1], F.one_hot(a.argmax(1), 12) * a, a.clamp(max=0.1).amax(1), a.clamp(max=0.1).max(1)[0]),
    "norms": lambda s, a, m: (a.norm(dim=1), m.norm(1, 2), torch.linalg.norm(m, dim=(1, 2)), torch.linalg.vector_norm(m, 3, -1), F.normalize(m, dim=1), F.cosine_similarity(m, m[:, :1], 2)),
    "softmax": lambda s, a, m: (m.softmax(1), F.log_softmax(m, dim=-1), a.masked_fill(s.vector > 0, -math.inf).softmax(1), m.cumsum(1), a.cumsum(-1)),
    "normalisation": lambda s, a, m: (F.group_norm(a, 3, s.vector, s.vector), F.layer_norm(m, (3, 4)), F.rms_norm(m, (4,), eps=0.1), s.norm(m)),
    "products of values": lambda s, a, m: (m @ m.mT, torch.bmm(m.mT, m), torch.einsum("bi,bjk->bkij", a, m), torch.einsum("bij,bkj,bk->bi", m, m, m[..., 0]), torch.linalg.vecdot(m, m)),
    "products with weights": lambda s, a, m: (torch.einsum("bhi,hij->bhj", m, s.blocks), m @ s.blocks[0], a @ s.vector, torch.tensordot(m, s.blocks), F.bilinear(m[:, 0], a[:, :5], s.blocks), s.blocks[0].T @ m.mT),
    "pieces of a product": lambda s, a, m: F.linear(torch.cat([m, a[:, None, :8].expand(-1, 3, -1)], 2).tanh(), s.matrix),
    "running products": lambda s, a, m: (m.prod(1), a.relu().prod(1, True), a.cumprod(1), m.relu().cumprod(1), *torch.var_mean(m, 2), (a.tanh() / 2).asin(), torch.rsub(a.sin().mul(0.9).acos(), 2)),
    "computed indices": computed_indices,
    "sorting": lambda s, a, m: (*a.relu().sort(stable=True), *torch.sort(m, 1, True), *m.topk(2), *a.topk(1, 1, False), (a > 0).int() * 3, torch.where(a > 1, math.nan, a).argsort(stable=True, descending=True)),
    "convolutions": lambda s, a, m: (F.conv1d(m, s.blocks.transpose(0, 1), s.vector[:4], padding=2), F.conv1d(a.view(len(a), 2, 6), s.matrix[:4, None, :2], None, 2, 1, 3, 2), a.unfold(1, 3, 2)),
    "losses": lambda s, a, m: (F.mse_loss(a, a.flip(1), reduction="none"), F.l1_loss(a, a.flip(1), reduction="none"), F.binary_cross_entropy_with_logits(a, a.sigmoid().flip(1), reduction="none"), F.cross_entropy(m, m.argmin(1), ignore_index=1, reduction="none")),
    "structured matrices": structured_matrices,
    "complex numbers": complex_numbers,
}
# fmt: on


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    assert_scan_matches_loop(
        Applied(OPERATIONS[name]), torch.randn(3, 5, 12), torch.randn(5, 12), lengths=[3, 1, 2, 3, 0]
    )


def test_an_index_out_of_range_gives_nan():
    def step(index, h):
        return (h.gather(1, index), h.scatter(1, index, 0.0)), h

    for found in rnnkit.scan(step, torch.tensor([[[-1], [0], [2], [3]]]), torch.ones(4, 3), strict=True)[0]:
        assert found[0, :, 0].isnan().tolist() == [True, False, False, True]


def test_diagonals_and_outer_products_are_never_multiplied_out():
    eye = torch.eye(8)

    def step(inputs, contexts, states):
        (k,), (s,) = inputs, states
        return [k], [torch.diag_embed(k) @ s @ (eye - k[:, :, None] @ k[:, None])]

    def largest():
        graph = trace(step, Signature((Spec((8,)),), (), (Spec((8, 8)),)), identity=step).graph
        return max(each.size for each in walk(graph.results))

    assert largest() == 8**2
    eye[0, 1] = 1  # the earlier trace no longer holds
    assert largest() == 8**3


def test_nan_and_infinity_come_out_as_in_pytorch():
    def step(x, state):
        a, b = x
        pair = torch.stack([a, b], 1)
        return (
            a.sin(),
            a.atan(),
            a.expm1(),
            a**b,
            a.round(),
            torch.logaddexp(a, b),
            pair.amax(1),
            pair.softmax(1),
            pair.logsumexp(1),
            pair.argmax(1).float(),
        ), state

    values = torch.tensor([0.0, -0.0, 1, -1, 2, -3, 0.5, 1e-3, math.inf, -math.inf, math.nan])
    inputs = tuple(each[None] for each in torch.cartesian_prod(values, values).T)
    for found, wanted in zip(
        rnnkit.scan(step, inputs, None, strict=True)[0], step([each[0] for each in inputs], None)[0], strict=True
    ):
        torch.testing.assert_close(found[0], wanted, equal_nan=True)


def test_the_exponential_of_a_product(target):
    ends = [0, 1e-30, 88.7, 89, -104, 1e10, -1e10, 3e38, -3e38, math.inf, -math.inf, math.nan]
    x = torch.cat([torch.linspace(-86, 88, 4001), torch.linspace(-0.01, 0.01, 83), torch.tensor(ends)]).view(1, -1, 32)
    found = rnnkit.scan(lambda x, _: ((x[0] * x[1]).exp(), None), (x, torch.ones_like(x)), None, strict=True)[0]
    wanted, ordinary = x.exp(), x.exp().isfinite() & (x > -100)
    torch.testing.assert_close(found[~ordinary], wanted[~ordinary], rtol=0, atol=0, equal_nan=True)
    assert ((found / wanted - 1).abs() < 3e-7 + 1e-7 * x.abs())[ordinary].all()


NOISE = {
    "randn": lambda x: torch.randn(x.shape[0], 2),
    "rand_like": lambda x: torch.rand_like(x),
    "normal": lambda x: torch.normal(x, 2 * x),
    "dropout": lambda x: F.dropout(x, 0.3),
    "bernoulli": lambda x: torch.bernoulli(x),
    "in place": lambda x: torch.empty_like(x).uniform_(-1, 3) + x.new_empty(x.shape).exponential_(2),
    "gumbel": lambda x: F.gumbel_softmax(x, 0.5) + F.gumbel_softmax(x, hard=True),
    "log_prob": lambda x: (lambda d: d.log_prob(d.sample())[:, None] + x)(
        torch.distributions.Categorical(logits=4 * x)
    ),
    "categorical": lambda x: torch.distributions.OneHotCategoricalStraightThrough(logits=4 * x).rsample(),
}


@pytest.mark.parametrize("name", NOISE)
def test_noise_has_its_distribution_and_follows_the_seed(name):
    def drawn(seed):
        torch.manual_seed(seed)
        return rnnkit.scan(lambda x, state: (NOISE[name](x), state), x, None, strict=True)[0]

    x = torch.tensor([0.2, 0.6]).expand(200, 200, 2)
    found, wanted = drawn(0), NOISE[name](x.flatten(0, 1))
    for power in 1, 2, 3:
        error = (found.flatten(0, 1) ** power).mean(0) - (wanted**power).mean(0)
        assert (error.abs() < 5 * (wanted**power).std(0) * math.sqrt(2 / len(wanted))).all()
    for axis in 0, 1:  # neither steps nor sequences share noise
        pairs = torch.stack([found[..., 0].flatten(), found[..., 0].roll(1, axis).flatten()])
        assert torch.corrcoef(pairs)[0, 1].abs() < 0.03
    assert found.equal(drawn(0))
    assert not found.equal(drawn(1))


class Scaled(torch.autograd.Function):
    """Takes a number and a parameter besides its input, and masks its gradient in place."""

    limit = 1.0

    @staticmethod
    def forward(x, factor, weight):
        return x.sign() * factor * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx, gradient):
        x, output = ctx.saved_tensors
        masked = gradient.clone()
        masked[x.abs() > Scaled.limit] = 0
        return masked * ctx.factor, None, gradient * output


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 0.4)


def test_custom_gradients_follow_what_their_backward_reads(monkeypatch):
    step = Applied(
        lambda s, a, m: (
            Scaled.apply(Scaled.apply(a, 0.5, s.vector) + a, 2.0, s.vector.tanh()),
            a @ Binarised.apply(s.matrix).T,
        )
    )
    for limit in 1.0, 0.3:
        monkeypatch.setattr(Scaled, "limit", limit)
        assert_scan_matches_loop(step, torch.randn(3, 5, 12), torch.randn(5, 12))


class Attending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.keys, self.joint = function, nn.Linear(8, 8), nn.Linear(16, 9)
        self.attention, self.layers = nn.MultiheadAttention(8, 2, batch_first=True), nn.LSTM(8, 8, 2)

    def forward(self, x, h, memory):
        h = torch.tanh(x + self.function(self, h, memory))
        return (h, torch.einsum("bld,bd->bl", memory, h).softmax(1)), h


def _concatenating(s, h, memory):
    scores = s.joint(torch.cat([h.unsqueeze(1).repeat(1, memory.shape[1], 1), memory], 2)).tanh().sum(2)
    return (scores.softmax(1).unsqueeze(-1) * memory).sum(1)


def _multi_head(s, h, memory):
    keys, values = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in (s.keys(memory), memory))
    return ((h.view(-1, 2, 1, 4) @ keys.mT).softmax(-1) @ values).flatten(1)


def _built_in(s, h, memory):
    states = torch.stack([h, h.flip(1)])
    query, hidden = s.layers(h[None], (states, states))[0].transpose(0, 1), memory[..., 0] > 1
    mixed, weights = s.attention(query, memory, memory, key_padding_mask=hidden)
    visible = ~hidden[:, None] & (h[:, :1, None] > 0)  # some rows see nothing
    return (mixed + weights @ memory + F.scaled_dot_product_attention(query, memory, memory, visible))[:, 0]


@pytest.mark.parametrize(
    ("function", "is_free"),
    [
        (_built_in, True),
        (_concatenating, True),
        (_multi_head, True),
        (
            lambda s, h, memory: (
                s.keys(memory * h[:, None]).mean(1) + (memory + h[:, None]).cumsum(1).amax(1) / memory.size(1)
            ),
            True,
        ),
        (lambda s, h, memory: memory[:, -1] * h + memory[:, 1:].sum(1), False),
    ],
)
def test_operations_along_a_free_axis(function, is_free, monkeypatch):
    step = Attending(function)
    for length in 5, 18:
        assert_scan_matches_loop(step, torch.randn(3, 2, 8), torch.randn(2, 8), torch.randn(2, length, 8))
        if is_free:
            monkeypatch.setattr(rnnkit.kernels.jit, "load", None)


class Covering(nn.Module):
    """Two of its states are as long as the memory."""

    def __init__(self):
        super().__init__()
        self.query, self.coverage = nn.Linear(8, 8), nn.Linear(1, 8)

    def forward(self, x, state, memory):
        h, weights, covered = state
        scores = (memory + self.query(h)[:, None] + self.coverage(covered[..., None])).tanh().sum(2)
        weights = (scores + weights).softmax(1)
        return weights, (torch.tanh(x + (weights[:, None] @ memory)[:, 0]), weights, covered + weights)


def test_a_state_may_have_the_free_length(monkeypatch):
    step = Covering()
    for length in 5, 37, 1:
        state, memory = (torch.randn(3, 8), *torch.rand(2, 3, length)), torch.randn(3, length, 8)
        assert_scan_matches_loop(step, torch.randn(35, 3, 8), state, memory, lengths=[35, 0, 4], reverse=length > 5)
        monkeypatch.setattr(rnnkit.kernels.jit, "load", None)


def test_a_step_that_is_compiled_for_each_length_says_so():
    def run(length):
        rnnkit.scan(lambda x, h, memory: (h, memory[:, -1, 1:]), x, x[0], torch.ones(1, length, 2), strict=True)

    x = torch.ones(1, 1, 1)
    for length in 3, 4, 5, 3:
        run(length)
    with pytest.warns(UserWarning, match="compiled again for each length") as caught:
        run(6)
    assert caught[0].filename == __file__


def test_second_derivatives_of_a_layer_norm():
    step, x, h = Applied(lambda s, a, m: F.layer_norm(a, (12,))), torch.randn(3, 5, 12), torch.randn(5, 12)

    def second(dtype):
        output = rnnkit.scan(step.to(dtype), given := x.to(dtype, copy=True).requires_grad_(), h.to(dtype))[0]
        return torch.autograd.grad(
            torch.autograd.grad(output.sin().sum(), given, create_graph=True)[0].square().sum(), given
        )

    assert_agree(second(torch.float32), second(torch.float64))
