"""The drop-ins among the rest of PyTorch."""

import abc
import copy
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import assert_agree, results_and_gradients
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import rnnkit.nn


@pytest.fixture(params=["RNN", "GRU", "LSTM"])
def layers(request):
    """Ours and torch's, alike."""
    theirs = getattr(torch.nn, request.param)(3, 5, bidirectional=True)
    return rnnkit.nn.accelerate(copy.deepcopy(theirs)), theirs


def agree(layers, function, tolerance=1e-4):
    x = torch.randn(4, 2, 3)
    assert_agree(*(function(layer, x.clone().requires_grad_()) for layer in layers), tolerance)


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error), str(error)


def built(kind, case):
    torch.manual_seed(0)
    return kind(*case.constructor_input.args, **case.constructor_input.kwargs)


def torchs_cases(name):
    from torch.testing._internal import common_modules  # takes seconds, which only one worker need spend

    return next(info for info in common_modules.module_db if info.module_cls is getattr(torch.nn, name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_torchs_own_cases(name, dtype, compiled_runs):
    info = torchs_cases(name)
    cases = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=True)
    for case in cases:
        results = []
        for module in (rnnkit.nn, torch.nn):
            layer = built(getattr(module, name), case)
            results.append(
                results_and_gradients(layer.to(dtype), *case.forward_input.args, **case.forward_input.kwargs)
            )
        assert_agree(*results)
    assert compiled_runs.count("backward") >= (len(cases) if dtype == torch.float32 else 0)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_torchs_own_error_cases(name):
    info = torchs_cases(name)
    for case in info.module_error_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
    ):
        given = case.module_error_input
        with pytest.raises(case.error_type, match=case.error_regex):
            built(getattr(rnnkit.nn, name), given)(*given.forward_input.args, **given.forward_input.kwargs)


@pytest.mark.parametrize(
    ("shape", "state"),
    [
        *[(shape, None) for shape in [(3,), (0, 3), (4, 2), (0, 2, 3), (4, 0, 3), (4, 2, 4), (1, 4, 2, 3)]],
        *[((4, 2, 3), state) for state in [(2, 5), (1, 2, 5), (2, 3, 5), (2, 2, 4)]],
        *[((4, 3), state) for state in [(2, 5), (2, 1, 5), (1, 5)]],
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_same_result_or_same_error(layers, shape, state, dtype):
    x, h = torch.randn(shape).to(dtype), state and torch.randn(state)
    for hx in (h, state and (h, h), state and (h, h.double())):
        ours, theirs = (outcome(lambda layer=layer, hx=hx: layer(x, hx)) for layer in layers)
        if isinstance(theirs[0], type):
            assert ours == theirs
        else:
            assert_agree(ours, theirs)


def test_retain_graph_and_changing_the_output_in_place(layers):
    def twice(layer, x):
        loss = layer(x)[0].mul_(2).sin().sum()
        first = torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True)
        layer(torch.randn_like(x))
        return first, torch.autograd.grad(loss, [x, *layer.parameters()])

    agree([layers[0], layers[1].double()], lambda layer, x: twice(layer, x.to(layer.weight_hh_l0.dtype)))


def test_double_backward(layers):
    def penalised(layer, x):
        (gradient,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *layer.parameters()])

    agree(layers, penalised)


def test_batched_gradients_and_checkpointing(layers):
    with warnings.catch_warnings(action="ignore"):
        agree(layers, lambda layer, x: torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True))
    agree(layers, lambda layer, x: torch.autograd.grad(checkpoint(layer, x, use_reentrant=False)[0].sum(), x))


def test_torch_func(layers):
    def loss(parameters, layer, x):
        return torch.func.functional_call(layer, parameters, (x,))[0].square().sum()

    def doubled(layer):
        return {name: 2 * parameter for name, parameter in layer.named_parameters()}

    agree(layers, lambda layer, x: loss(doubled(layer), layer, x))
    agree(layers, lambda layer, x: torch.func.grad(loss)(doubled(layer), layer, x))


def test_torch_compile(layers):
    def compiled(layer, x):
        torch.compiler.reset()
        output = torch.compile(lambda x: layer(x * 2)[0].cos(), backend="aot_eager")(x)
        return output, torch.autograd.grad(output.sum(), x)

    with warnings.catch_warnings(action="ignore"):
        agree(layers, compiled)
        recurrent, x = rnnkit.nn.Recurrent("gru", 3, 5), torch.randn(4, 2, 3, requires_grad=True)
        assert_agree(compiled(recurrent, x)[0], recurrent(x * 2)[0].cos())
        assert_agree(torch.compile(layers[0].freeze(), backend="eager")(x), layers[1](x))


class Holder(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch no longer has TorchScript")
def test_torchscript(layers):
    with warnings.catch_warnings(action="ignore"):
        agree(layers, lambda layer, x: torch.jit.script(Holder(layer))(x))
        agree(layers, lambda layer, x: torch.jit.trace(layer, torch.zeros_like(x))(x))


def test_torch_export(layers):
    with warnings.catch_warnings(action="ignore"):
        agree(layers, lambda layer, x: torch.export.export(layer, (torch.zeros_like(x),)).module()(x))


@pytest.mark.parametrize("normalise", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("accelerate_last", [False, True])
def test_weight_norm(normalise, accelerate_last, compiled_runs):
    def trained(accelerated):
        torch.manual_seed(0)
        layer, x = (rnnkit.nn if accelerated and not accelerate_last else torch.nn).GRU(3, 5), torch.randn(4, 2, 3)
        with warnings.catch_warnings(action="ignore"):
            normalise(layer, "weight_hh_l0")
        layer = rnnkit.nn.accelerate(layer) if accelerated else layer
        for _ in range(2):
            layer(x)[0].sum().backward()
            for parameter in layer.parameters():
                parameter.data -= 0.1 * parameter.grad
        return (layer.freeze() if accelerated else layer)(x)

    assert_agree(trained(True), trained(False))
    assert compiled_runs.count("backward") == 2


def test_copies_and_pickles(layers):
    file = io.BytesIO()
    torch.save(layers[0], file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(layers[0]), pickle.loads(pickle.dumps(layers[0])), saved):
        assert type(twin) is type(layers[0])
        agree([twin, layers[1]], results_and_gradients)


def test_autocast(layers, compiled_runs):
    x = torch.randn(4, 2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        result = layers[0](x.bfloat16())
    assert result[0].dtype == torch.float32
    assert_agree(result, layers[1](x), 2e-2)
    assert compiled_runs == ["forward"]


def test_accelerate_keeps_the_optimizer_working(compiled_runs):
    class Custom(torch.nn.GRU):
        pass

    def trained(convert):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({"inner": torch.nn.Sequential(torch.nn.LSTM(3, 5)), "custom": Custom(3, 5)})
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.randn(4, 2, 3)
        for step in range(3):
            if step == 1:
                assert convert(model) is model
            optimizer.zero_grad()
            model["inner"](x)[0].sum().backward()
            optimizer.step()
        assert type(model["custom"]) is Custom
        return model.state_dict()

    assert_agree(trained(rnnkit.nn.accelerate), trained(lambda model: model))
    assert compiled_runs.count("backward") == 2


def test_calls_from_several_threads():
    layer, inputs = rnnkit.nn.LSTM(23, 91), [torch.randn(9, batch, 23) for batch in (1, 30) * 8]
    frozen = layer.freeze()

    def both(x):
        return results_and_gradients(layer, x), frozen(x)

    with ThreadPoolExecutor(4) as pool:
        assert_agree(list(pool.map(both, inputs)), list(map(both, inputs)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(layers):
    x = torch.randn(4, 2, 3)
    expected = layers[0](x, lengths=[2, 4])
    assert_agree(
        tree_map_only(torch.Tensor, torch.Tensor.cpu, layers[0].cuda()(x.cuda(), lengths=[2, 4])), expected, 1e-2
    )


def test_a_gradient_that_is_zero_without_memory(layers):
    agree(layers, lambda layer, x: torch.autograd.grad(layer(x)[0].sgn().sum(), x))
    x = torch.randn(9, requires_grad=True)
    assert not torch.autograd.grad(rnnkit.nn.dropout(x).sgn().sum(), x)[0].any()


def test_torch_fx(layers):
    agree(layers, lambda layer, x: torch.fx.symbolic_trace(Holder(layer))(x))


def test_accelerating_a_copy_leaves_a_parametrized_layer_alone():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.GRU(3, 5), "weight_hh_l0")
    twin = rnnkit.nn.accelerate(copy.deepcopy(layer))
    assert isinstance(twin, rnnkit.nn.GRU)
    assert not isinstance(layer, rnnkit.nn.GRU)
    agree([twin, layer], results_and_gradients)
    assert type(torch.nn.utils.parametrize.remove_parametrizations(twin, "weight_hh_l0")) is rnnkit.nn.GRU


@pytest.mark.parametrize("kinds", [None, {torch.nn.LSTM, torch.nn.GRU, torch.nn.Linear}])
@pytest.mark.parametrize("name", ["GRU", "LSTM", "Linear"])
def test_dynamic_quantization(name, kinds):
    def quantized(module):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return torch.ao.quantization.quantize_dynamic(Holder(getattr(module, name)(3, 5)), kinds)

    ours, theirs = quantized(rnnkit.nn), quantized(torch.nn)
    assert type(ours.layer) is getattr(torch.ao.nn.quantized.dynamic, name)
    x = torch.randn(4, 2, 3)
    assert torch.equal(ours(x), theirs(x))


def test_only_the_drop_ins_themselves_equal_torchs_classes():
    class Own(rnnkit.nn.LSTM, abc.ABC):
        pass

    assert rnnkit.nn.LSTM == torch.nn.LSTM == rnnkit.nn.LSTM != torch.nn.GRU
    assert Own not in (torch.nn.LSTM, rnnkit.nn.LSTM)
    assert isinstance(Own(3, 5), rnnkit.nn.LSTM)
    assert isinstance(rnnkit.nn.LSTM(3, 5), rnnkit.nn.LSTM)
    assert not isinstance(torch.nn.LSTM(3, 5), rnnkit.nn.LSTM)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(("steps", "depth", "bidirectional"), [(4, 1, False), (4, 3, False), (1200, 2, True)])
def test_batch_first_outputs_have_torchs_strides(name, steps, depth, bidirectional):
    theirs = getattr(torch.nn, name)(5, 5, depth, batch_first=True, bidirectional=bidirectional)
    ours, x = rnnkit.nn.accelerate(copy.deepcopy(theirs)), torch.randn(3, steps, 5)
    frozen = ours.freeze()
    for given in (x, x.transpose(0, 1).contiguous().transpose(0, 1)):
        expected = theirs(given)[0]
        for output in (ours(given)[0], frozen(given)[0], frozen(given)[0]):
            assert output.stride() == expected.stride()
            assert_agree(output, expected)
