"""The suites about any cell: against its own Python loop, a single step, and the error of lower precisions."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

import rnnkit.nn
from benchmarks.layers.cases import Contender, Settings, check_agreement, relative_error
from benchmarks.layers.timing import race
from benchmarks.layers.torch_contenders import differentiated
from rnnkit.cells import CELLS, Cell


class MinimalGated(Cell):
    """A cell as a user writes it: Zhou et al. (2016), "Minimal gated unit for recurrent neural networks"."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(state_sizes=(hidden_size,))
        self.input = torch.nn.Linear(input_size, 2 * hidden_size)
        self.gate = torch.nn.Linear(hidden_size, hidden_size, bias=False)
        self.candidate = torch.nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_gate, x_candidate = self.input(x).chunk(2, dim=-1)
        forget = torch.sigmoid(x_gate + self.gate(h))
        return (1 - forget) * h + forget * torch.tanh(x_candidate + self.candidate(forget * h))


ALL_CELLS = {**CELLS, "MinimalGated": MinimalGated}


def _layers(settings: Settings) -> Iterator[tuple[str, Any, Tensor]]:
    """A label, a new layer and its input, for each cell and size."""
    for name in settings.among(list(ALL_CELLS)):
        for hidden in settings.hidden or (128,):
            torch.manual_seed(0)
            x = torch.randn((settings.steps or [50])[0], (settings.batch or [32])[0], hidden)
            yield f"{name:14}{hidden:5}", rnnkit.nn.Recurrent(ALL_CELLS[name], hidden, hidden), x


def _python_loop(cell: Cell, x: Tensor) -> Tensor:
    states, outputs = [x.new_zeros(x.shape[1], *shape) for shape in cell.state_shapes], []
    for step in x.unbind():
        results = cell(step, *states)
        results = [results] if isinstance(results, Tensor) else results
        states = results[-len(states) :]
        outputs.append(results[0])
    return torch.stack(outputs)


def _against_loop(label: str, layer: Any, x: Tensor, settings: Settings) -> dict[str, float]:
    cell, gradient, reset = layer.cells[0], torch.randn_like(x), torch.rand(x.shape[:2]) < 0.05

    def sharing_cell(**options: float) -> Any:
        return rnnkit.nn.Recurrent(lambda *sizes: cell, layer.input_size, layer.hidden_size, **options)

    dropping, zoning = sharing_cell(recurrent_dropout=0.25), sharing_cell(zoneout=0.15)
    forwards = {
        "loop": lambda x: _python_loop(cell, x),
        "compiled": lambda x: layer(x)[0],
        "dropout": lambda x: dropping(x)[0],
        "zoneout": lambda x: zoning(x)[0],
        "reset": lambda x: layer(x, reset=reset)[0],
    }
    runs = {name: differentiated(each, x, cell.parameters(), gradient) for name, each in forwards.items()}
    # A rectifier's derivative jumps where rounding moves its input across zero.
    check_agreement({name: Contender(runs[name], tolerance=5e-3) for name in ("loop", "compiled")}, label)
    for run in runs.values():
        run()
    return race(runs, settings)


def against_loops(settings: Settings) -> None:
    print("Training each cell, compiled and in its own Python loop. Milliseconds; the last three are compiled with")
    print("recurrent dropout, zoneout or a reset mask.")
    print(f"{'cell':15}size      loop  compiled   ratio   dropout   zoneout     reset")
    ratios = {}
    for label, layer, x in _layers(settings):
        loop, compiled, *others = _against_loop(label, layer, x, settings).values()
        ratios[label] = loop / compiled
        times = [f"{1000 * each:9.2f}" for each in (loop, compiled, *others)]
        print(label, *times[:2], f"{ratios[label]:6.2f}x", *times[2:], flush=True)
    worst = min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {geometric_mean(ratios.values()):.2f}x, worst {ratios[worst]:.2f}x ({worst.split()[0]})")


def _one_step(hidden: int, batch: int, settings: Settings) -> dict[str, float]:
    torch.manual_seed(0)
    layer, cell = rnnkit.nn.LSTM(hidden, hidden), torch.nn.LSTMCell(hidden, hidden)
    cell.load_state_dict({name.removesuffix("_l0"): each for name, each in layer.state_dict().items()})
    frozen, (x, h, c) = layer.freeze(), torch.randn(3, 1, batch, hidden)
    state, flat_x, flat_state = (h, c), x[0], (h[0], c[0])
    contenders = {
        "rnnkit": Contender(lambda: frozen(x, state), lambda result: [each[0] for each in result[1]]),
        "torch": Contender(lambda: cell(flat_x, flat_state)),
    }
    with torch.inference_mode():
        check_agreement(contenders, "one step")
        return race({name: each.run for name, each in contenders.items()}, settings)


def single_step(settings: Settings) -> None:
    print("One step of a frozen LSTM with carried state, called from Python under inference mode. Microseconds.")
    print("size batch    rnnkit  LSTMCell   ratio")
    for hidden in settings.hidden or (128,):
        for batch in settings.batch or (1,):
            ours, theirs = _one_step(hidden, batch, settings).values()
            print(f"{hidden:4} {batch:5} {1e6 * ours:9.2f} {1e6 * theirs:9.2f} {theirs / ours:6.2f}x")


def _under_autocast(layer: Any, x: Tensor) -> list[float]:
    """The error of the output, and the largest error of any gradient."""
    run = differentiated(lambda x: layer(x)[0], x, layer.parameters(), torch.randn_like(x))
    exact = run()
    with torch.autocast("cpu", torch.bfloat16):
        output, *gradients = map(relative_error, run(), exact, strict=True)
    return [output, max(gradients)]


def errors(settings: Settings) -> None:
    print("Error against float32, as a share of the values' root mean square, with new weights and normal inputs.")
    print(f"{'':19}    frozen    frozen  autocast  autocast")
    print(f"{'cell':15}size  bfloat16      int8    output  gradient")
    for label, layer, x in _layers(settings):
        exact = layer(x)[0]
        frozen = [relative_error(layer.freeze(precision)(x)[0], exact) for precision in ("bfloat16", "int8")]
        print(label, *(f"{each:9.2%}" for each in (*frozen, *_under_autocast(layer, x))), flush=True)
