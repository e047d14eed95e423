"""Which cells learn to carry a fact over 100 steps?"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import rnnkit.nn
from benchmarks.experiments import problems
from benchmarks.experiments.output import Curve, each, plot, table
from rnnkit.cells import CELLS, Cell, CellFactory

COMPARED = {name: CELLS[name] for name in ("rnn", "irnn", "gru", "lstm")}
RATES = (0.001, 0.01)
SOLVED = 0.01


def without_slow_units(name: str, input_size: int, hidden_size: int) -> Cell:
    """A GRU or LSTM with the usual biases in every unit: 1 in the second gate, which keeps the state, and else 0."""
    cell = CELLS[name](input_size, hidden_size)
    cell.input.bias.data.zero_()[hidden_size : 2 * hidden_size] = 1
    return cell


def learn(cell: CellFactory, problem: problems.Problem, rate: float, seed: int, updates: int) -> Curve:
    """The test error every 100 updates of Adam with the gradient's norm clipped at 1, until it is below `SOLVED`."""
    learner = problems.Learner(cell, problem, seed)
    optimizer = rnnkit.nn.AdamW([{"params": list(learner.parameters()), "lr": rate, "weight_decay": 0.0}])
    curve = {}
    for update in range(1, updates + 1):
        learner.loss_on_new_batch().backward()
        optimizer.step(clip_norm=1.0)
        if update % 100 == 0:
            curve[update] = learner.test_error()
            if curve[update] < SOLVED:
                break
    return curve


def _compare(
    cells: dict[str, CellFactory], problem: problems.Problem, updates: int, seeds: int, rates: Sequence[float] = RATES
) -> dict[str, dict[str, list[Curve]]]:
    panels: dict[str, dict[str, list[Curve]]] = {}

    def rows() -> Iterator[list[object]]:
        for name, cell in cells.items():
            for rate in rates:
                curves = [learn(cell, problem, rate, seed, updates) for seed in range(seeds)]
                panels.setdefault(f"learning rate {rate}", {})[name] = curves
                ends = [max(curve.items()) for curve in curves]
                solved = ", ".join(str(update) if error < SOLVED else "never" for update, error in ends)
                yield [name, rate, solved, each((error for _, error in ends), ".3f")]

    table(["cell", "learning rate", f"updates to an error below {SOLVED}", "last error"], rows())
    return panels


def agreement(seeds: int, pictures: Path | None) -> None:
    cells = COMPARED | {f"{name}, bias 1": partial(without_slow_units, name) for name in ("gru", "lstm")}
    for distance in (10, 100):
        print(f"Agreement across {distance} tokens; the error is the share of wrong verbs.\n")
        _compare(cells, problems.agreement(distance), 1500, seeds)


def adding(seeds: int, pictures: Path | None) -> None:
    print("Adding over 100 steps; the error is the mean square.\n")
    panels = _compare(COMPARED, problems.adding(100), 3000, seeds)
    if pictures:
        plot(pictures / "adding.png", panels, "updates", "test mean squared error", log=True)


def recall(seeds: int, pictures: Path | None) -> None:
    print("Recall of 8 pairs across 100 steps; the error is the share of wrong values.\n")
    names = "rnn", "gru", "lstm", "min-gru", "slstm", "mlstm", "mamba", "delta-net"
    _compare({name: CELLS[name] for name in names}, problems.recall(8, 100), 1000, seeds, rates=[0.01])
