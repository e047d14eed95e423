"""The suites that time rnnkit's RNN, GRU and LSTM against peers, a row for each case."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

import torch

from benchmarks.layers import torch_contenders as layers
from benchmarks.layers.cases import CASE_HEADING, GATES, Case, Entry, Problem, Settings, check_agreement
from benchmarks.layers.jax_contender import jax_scan
from benchmarks.layers.onnx_contender import onnx_runtime
from benchmarks.layers.peak import peak
from benchmarks.layers.timing import race
from rnnkit.kernels.precision import Precision

HIDDEN = (64, 100, 128, 200, 256, 512)


class Row(NamedTuple):
    case: Case
    seconds: dict[str, float]  # rnnkit's first
    ratio: float  # the fastest peer's time over rnnkit's
    share: float  # of the peak, reached by rnnkit


@dataclass(frozen=True)
class Comparison:
    """Every combination of the sizes below. Contenders named in `aside` are shown but do not enter the ratio."""

    title: str
    ours: Entry
    peers: Mapping[str, Entry]
    aside: Mapping[str, Entry] = field(default_factory=dict)
    cells: Sequence[str] = tuple(GATES)
    hidden: Sequence[int] = HIDDEN
    batch: Sequence[int] = (32,)
    steps: Sequence[int] = (50,)
    ragged: Sequence[bool] = (False,)
    bidirectional: bool = False
    training: Sequence[bool] = (True,)
    precision: Precision = "float32"
    patience: float = 1  # the share of the time for a measurement that it gets
    most_flops: float = float("inf")
    most_positions: float = float("inf")

    def cases(self, settings: Settings) -> Iterator[Case]:
        sizes = settings.hidden or self.hidden, settings.batch or self.batch, settings.steps or self.steps
        for training, ragged, cell, *size in product(self.training, self.ragged, settings.among(self.cells), *sizes):
            case = Case(cell, *size, ragged=ragged, bidirectional=self.bidirectional, training=training)
            same_as_equal = ragged and len(self.ragged) > 1 and 1 in (case.batch, case.steps)
            if not same_as_equal and case.flops <= self.most_flops and case.batch * case.steps <= self.most_positions:
                yield case

    def measure(self, case: Case, settings: Settings) -> Row:
        problem = Problem(case)
        entries = {"rnnkit": self.ours, **self.peers, **self.aside}
        contenders = {name: entry(problem) for name, entry in entries.items()}
        check_agreement(contenders, str(case))
        hurried = Settings(settings.seconds * self.patience, max(1, round(settings.rounds * self.patience**0.5)))
        seconds = race({name: each.run for name, each in contenders.items()}, hurried)
        ratio = min(seconds[name] for name in self.peers) / seconds["rnnkit"]
        return Row(case, seconds, ratio, case.flops / seconds["rnnkit"] / peak(self.precision))

    def __call__(self, settings: Settings) -> list[Row]:
        names = ["rnnkit", *self.peers, *self.aside]
        print(f"{self.title}. Milliseconds; the ratio is to the fastest of {', '.join(self.peers)}.")
        print(CASE_HEADING, *(f"{name:>12}" for name in names), "  ratio of peak")
        rows = []
        for case in self.cases(settings):
            rows.append(row := self.measure(case, settings))
            times = (f"{1000 * row.seconds[name]:12.3f}" for name in names)
            print(case, *times, f"{row.ratio:6.2f}x {row.share:7.0%}", flush=True)
        cells = list(dict.fromkeys(row.case.cell for row in rows))
        for cell in cells:
            _summarise(cell, [row for row in rows if row.case.cell == cell])
        if len(cells) > 1:
            _summarise("all", rows)
        return rows


def _summarise(name: str, rows: list[Row]) -> None:
    worst, mean = min(rows, key=lambda row: row.ratio), geometric_mean(row.ratio for row in rows)
    where, behind = " ".join(str(worst.case).split()), sum(row.ratio < 1 for row in rows)
    print(f"{name:4} geometric mean {mean:.2f}x, worst {worst.ratio:.2f}x ({where}), behind in {behind} of {len(rows)}")


def _onnx(int8: bool = False) -> dict[str, Entry]:
    counts = sorted({1, torch.get_num_threads()})
    return {f"onnx-{count}": partial(onnx_runtime, threads=count, int8=int8) for count in counts}


_TORCH = {"torch": layers.torch_layer}
_TORCH_AND_JAX = {**_TORCH, "jax": jax_scan}

COMPARISONS = {
    "ragged": Comparison(
        "Training, ragged, bidirectional, both on a PackedSequence",
        layers.rnnkit_layer,
        _TORCH,
        ragged=(True,),
        bidirectional=True,
    ),
    "expert": Comparison(
        "Training, ragged, bidirectional, padded: against masked JAX, and torch.nn with each row reversed by hand",
        layers.rnnkit_with_lengths,
        {"torch": layers.torch_reversed_by_hand, "jax": jax_scan},
        ragged=(True,),
        bidirectional=True,
    ),
    "equal": Comparison("Training, equal lengths", layers.rnnkit_layer, _TORCH_AND_JAX, cells=("gru", "rnn")),
    "lstm": Comparison("Training, equal lengths", layers.rnnkit_layer, _TORCH_AND_JAX, cells=("lstm",)),
    "bfloat16": Comparison(
        "Training under bfloat16 autocast, against torch.nn in float32",
        partial(layers.rnnkit_layer, bfloat16=True),
        _TORCH,
        aside={"torch-bf16": partial(layers.torch_layer, bfloat16=True)},
        cells=("lstm",),
        hidden=(256, 300, 384, 512),
        precision="bfloat16",
    ),
    "frozen": Comparison(
        "Frozen float32 inference; onnx-N is ONNX Runtime on N threads",
        layers.rnnkit_frozen,
        _TORCH_AND_JAX | _onnx(),
        batch=(1, 32),
        training=(False,),
    ),
    "int8": Comparison(
        "Frozen int8 inference, against ONNX Runtime's dynamically quantised LSTM",
        partial(layers.rnnkit_frozen, precision="int8"),
        _onnx(int8=True),
        cells=("lstm",),
        batch=(1, 32),
        training=(False,),
        precision="int8",
    ),
    "grid": Comparison(
        "Drop-ins, not frozen; cases above 8 GFLOP or 16,000 positions are left out",
        layers.rnnkit_layer,
        _TORCH,
        hidden=(32, 100, 256, 1024),
        batch=(1, 8, 32, 128),
        steps=(1, 10, 100, 2000),
        ragged=(False, True),
        training=(True, False),
        patience=0.2,
        most_flops=8e9,
        most_positions=16_000,
    ),
}
