"""Tensors whose memory is not what it seems, and things that change after they were checked."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from oracles import assert_agree
from torch.autograd.graph import saved_tensors_hooks

from rnnkit import nn
from rnnkit.errors import OptionError
from rnnkit.kernels import target
from rnnkit.nn import Ragged
from rnnkit.nn.sampler import Sampler, SamplingRule, choose

LENGTHS = [3, 0, 1, 7, 0]
TAGS = torch.arange(11) % 5
LSTM, LINEAR, CRF = nn.LSTM(5, 19, bidirectional=True), nn.Linear(5, 19), nn.CRF(5)
FROZEN, FROZEN_LINEAR = LSTM.freeze(), LINEAR.freeze()
FROZEN(torch.zeros(11, 1, 5))  # from now on this shape takes the short way


def attention(x, lengths):
    return nn.attend(Ragged(x, lengths), Ragged(x, lengths), x)


def dropout(x, _):
    torch.manual_seed(0)
    return nn.dropout(x)


def adamw(x, _):
    weights = torch.ones(11, 5, requires_grad=True)
    weights.grad = x
    nn.AdamW([{"params": [weights]}]).step()
    return weights.detach()


# Each takes (11, 5) numbers and lengths for them.
TRAINED = {
    "lstm": lambda x, lengths: LSTM(Ragged(x, lengths))[0].data,
    "linear": lambda x, _: LINEAR(x),
    "bags": lambda x, lengths: nn.embedding_bag(x, TAGS, lengths),
    "pooling": lambda x, lengths: nn.max_pool(Ragged(x, lengths)),
    "attention": attention,
    "crf": lambda x, lengths: CRF.loss(Ragged(x, lengths), TAGS),
    "softmax": lambda x, _: nn.cross_entropy(x, TAGS),
    "dropout": dropout,
}
BLOCKS = TRAINED | {
    "snapshot": lambda x, _: FROZEN(torch.as_strided(x, (11, 1, 5), (x.stride(0), 5, x.stride(1))))[0],
    "frozen linear": lambda x, _: FROZEN_LINEAR(x),
    "viterbi": lambda x, lengths: CRF.decode(Ragged(x, lengths)).confidences,
    "beams": lambda x, _: nn.beam_search(lambda _: x, torch.zeros(11), 1, 2).log_probs,
    "choose": lambda x, _: torch.tensor(choose(x, SamplingRule(), np.random.default_rng(0))).float(),
    "adamw": adamw,
}
RAGGED = "lstm", "bags", "pooling", "attention", "crf"

# A tensor of the same shape with unusual memory.
ODD = {
    "negative bit": torch._neg_view,
    "zero without memory": lambda x: torch._efficientzerotensor(x.shape),
    "expanded": lambda x: x.flatten()[0].clone().expand(x.shape),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "unaligned": lambda x: torch.frombuffer(bytearray(1) + x.numpy().tobytes(), dtype=x.dtype, offset=1).view(x.shape),
}


def ordinary(x):
    return torch.empty(x.shape).copy_(x)


def gradient(result, x, seed=None):
    return torch.autograd.grad(result, x, torch.ones_like(result) if seed is None else seed)[0].to_dense()


def given():
    return torch.randn(11, 5, requires_grad=True), torch.tensor(LENGTHS)


@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "dropout"])  # PyTorch draws other masks
def test_inputs_with_odd_memory(name):
    for odd in ODD.values():
        x, lengths = odd(torch.randn(11, 5)), torch.tensor(LENGTHS)
        assert_agree(BLOCKS[name](x, lengths), BLOCKS[name](ordinary(x), lengths))


@pytest.mark.parametrize("name", TRAINED)
def test_gradients_with_odd_memory(name):
    x, lengths = given()
    for odd in ODD.values():
        seed = odd(torch.randn_like(TRAINED[name](x, lengths)))
        assert_agree(*(gradient(TRAINED[name](x, lengths), x, each) for each in (seed, ordinary(seed))))


@pytest.mark.parametrize("odd", ODD)
def test_a_snapshots_state_with_odd_memory(odd):
    x, state = torch.randn(11, 1, 5), ODD[odd](torch.randn(2, 1, 19))
    assert_agree(FROZEN(x, (state, state)), FROZEN(x, (ordinary(state), ordinary(state))))


@pytest.mark.parametrize("name", BLOCKS)
def test_other_types_and_layouts_give_a_result_or_an_error(name):
    x, lengths = torch.randn(11, 5).round(), torch.tensor(LENGTHS)
    expected = BLOCKS[name](x, lengths)
    for other in x.double(), x.bfloat16(), x.to(torch.int8), x.to_sparse(), x.to_mkldnn():
        try:
            result = BLOCKS[name](other, lengths)
        except RuntimeError, ValueError, TypeError:
            continue
        if name != "dropout":  # PyTorch draws other masks
            assert_agree(result.to_dense().float(), expected, 5e-2)


@pytest.mark.parametrize("size", [0, 216])
@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "snapshot"])
def test_storage_that_was_cut_short_is_refused(name, size):
    x = torch.randn(11, 5)
    x.untyped_storage().resize_(size)
    with pytest.raises(OptionError, match="storage"):
        BLOCKS[name](x, torch.tensor(LENGTHS))


@pytest.mark.parametrize("freed", range(3))
def test_a_snapshot_refuses_storage_that_was_freed(freed):
    x, *state = tensors = torch.randn(11, 1, 5), torch.randn(2, 1, 19), torch.randn(3, 1, 19)[1:]
    tensors[freed].untyped_storage().resize_(0)
    with pytest.raises(OptionError, match="storage"):
        FROZEN(x, state)


@pytest.mark.parametrize("name", RAGGED)
def test_lengths_that_overflow_are_refused(name):
    for lengths in [2**63 - 1, 2**63 - 1, 13], [12, -1], [2**32 + 11]:
        with pytest.raises(OptionError, match="add up to the 11"):
            BLOCKS[name](torch.randn(11, 5), torch.tensor(lengths))


@pytest.mark.parametrize("name", RAGGED)
def test_lengths_with_odd_memory(name):
    x, lengths = given()
    for odd in torch._neg_view(-lengths), ODD["strided"](lengths):
        assert_agree(BLOCKS[name](x, odd), BLOCKS[name](x, lengths))


@pytest.mark.parametrize("name", RAGGED)
def test_lengths_that_change_before_the_backward_pass(name):
    x, lengths = given()
    expected, result = gradient(TRAINED[name](x, lengths), x), TRAINED[name](x, lengths)
    lengths.numpy()[0] = 2**40  # which autograd does not notice
    if name == "bags":  # whose many rows are not copied, but checked again
        with pytest.raises(OptionError, match="add up"):
            gradient(result, x)
    else:
        assert_agree(gradient(result, x), expected)


@pytest.mark.parametrize("change", [lambda x: x[:1].clone(), lambda x: x.repeat(9999, 1)])
@pytest.mark.parametrize("name", ["lstm", "linear", "pooling", "attention", "softmax"])
def test_data_that_is_swapped_before_the_backward_pass_is_refused(name, change):
    x, lengths = given()
    result = TRAINED[name](x, lengths)
    x.data = change(x.data)
    with pytest.raises(OptionError, match="changed its shape"):
        gradient(result, x)


@pytest.mark.parametrize("name", ["lstm", "linear", "pooling", "attention", "softmax"])
def test_storage_that_is_freed_before_the_backward_pass_is_refused(name):
    x, lengths = given()
    result = TRAINED[name](x, lengths)
    x.untyped_storage().resize_(0)
    with pytest.raises(OptionError, match="storage"):
        gradient(result, x)


@pytest.mark.parametrize("name", TRAINED)
def test_hooks_that_give_saved_tensors_back_in_another_form(name):
    x, lengths = given()
    expected = gradient(TRAINED[name](x, lengths), x)
    for unpack in ODD["strided"], lambda each: each.double() if each.is_floating_point() else each.int():
        with saved_tensors_hooks(torch.Tensor.detach, unpack):
            result = TRAINED[name](x, lengths)
        assert_agree(gradient(result, x), expected)


@pytest.mark.parametrize("kind", [np.int8, np.int32, np.array, torch.tensor])
def test_numbers_of_other_types_are_taken_by_value(kind):
    logits = torch.randn(5)

    def results(number):
        found = nn.beam_search(
            lambda beams: logits.expand(len(beams.tokens), 5), torch.full([9], 3), *map(number, [3, 2, 1])
        )
        choice = SamplingRule(top_k=number(2), barred=number(int(logits.argmax())))
        return found.tokens.tolist(), choose(logits.expand(40, 5), choice, np.random.default_rng(0)).tolist()

    assert results(kind) == results(int)


def test_empty_tensors():
    for rows, width in (0, 5), (3, 0), (0, 0):
        x, lengths = torch.randn(rows, width, requires_grad=True), torch.tensor([0, rows])
        results = nn.max_pool(Ragged(x, lengths)), nn.dropout(x), nn.embedding_bag(x, torch.arange(rows), lengths)
        results += nn.linear(x, x), nn.dense.FrozenLinear(x, None, "float32")(torch.ones(2, width))
        assert [each.shape for each in results] == [(2, width), x.shape, (2, width), (rows, rows), (2, rows)]
        assert all(gradient(each, x).shape == x.shape for each in results[:4])


def litter():
    """Fills memory that was just freed."""
    gc.collect()
    return [torch.full([size], torch.nan) for size in (5, 7, 19, 76) * 50]


def test_nothing_done_to_a_snapshot_reaches_its_kernels():
    frozen, dense, x = LSTM.freeze(), LINEAR.freeze(), torch.randn(40, 1, 5)
    expected = frozen(x), dense(x[:, 0])
    frozen._layer.share_memory()  # as sending it to another process does; the weights move
    frozen.input_size, dense.bias, dense.precision = 1, torch.zeros(1), "bfloat16"
    _held = litter()
    assert_agree((frozen(x), dense(x[:, 0])), expected, 0)
    with pytest.raises(RuntimeError, match="input_size"):
        frozen(x[..., :1])


def test_parameters_of_the_wrong_shape_are_not_frozen():
    layer = nn.Linear(5, 19)
    layer.bias.data = torch.zeros(2)
    with pytest.raises(OptionError, match="a bias for each"):
        layer.freeze()
    stack = nn.Recurrent("rnn", 5, 7)
    stack.output_size = 9000
    with pytest.raises(OptionError, match="gives 7 scores"):
        Sampler(torch.randn(9000, 5), [stack.freeze()])(1, [0], 3, SamplingRule(), np.random.default_rng(0))


def test_packed_weights_go_to_a_processor_with_other_vectors():
    x = torch.randn(40, 5)
    with target.use("avx2" if "avx2" in target.runnable() else "native"):
        frozen = LINEAR.freeze()
    assert_agree([frozen(x), pickle.loads(pickle.dumps(frozen))(x)], [LINEAR(x)] * 2)


def test_a_copy_of_a_sampler_outlives_the_original():
    sampler = Sampler(torch.randn(7, 5), [nn.Recurrent("rnn", 5, 7).freeze()])
    expected = sampler(3, [0], 9, SamplingRule(), np.random.default_rng(0))
    sampler = copy.deepcopy(sampler)
    _held = litter()
    assert sampler(3, [0], 9, SamplingRule(), np.random.default_rng(0)) == expected
