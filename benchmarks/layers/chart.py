"""The README's chart: each contender's speed as a multiple of torch.nn's."""

from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

from benchmarks.layers.comparisons import Row

_COLOURS = {"rnnkit": "#d1495b", "torch.nn": "#4a5568", "JAX": "#66a3c2", "ONNX Runtime": "#b8bec7"}
_PREFIXES = {"rnnkit": "rnnkit", "torch.nn": "torch", "JAX": "jax", "ONNX Runtime": "onnx"}
_PANELS = {
    "Training, ragged, bidirectional": ("ragged",),
    "Training, equal lengths": ("lstm", "equal"),
    "Inference, batch 1 and 32": ("frozen",),
}
SUITES = [suite for suites in _PANELS.values() for suite in suites]


def _speed(rows: list[Row], prefix: str) -> float | None:
    times = [[time for name, time in row.seconds.items() if name.startswith(prefix)] for row in rows]
    if not all(times):
        return None
    return geometric_mean(row.seconds["torch"] / min(each) for row, each in zip(rows, times, strict=True))


def draw(results: Mapping[str, list[Row]], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.3), layout="constrained")
    panels, legend, sizes = figure.subplots(1, len(_PANELS), sharey=True), {}, set()
    for axes, (title, suites) in zip(panels, _PANELS.items(), strict=True):
        rows = [row for suite in suites for row in results[suite]]
        sizes |= {row.case.hidden for row in rows}
        cells = list(dict.fromkeys(row.case.cell for row in rows))
        for place, cell in enumerate(cells):
            own = [row for row in rows if row.case.cell == cell]
            speeds = {name: speed for name, prefix in _PREFIXES.items() if (speed := _speed(own, prefix))}
            width = 0.84 / len(speeds)
            for at, (name, speed) in enumerate(speeds.items()):
                legend[name] = axes.bar(place - 0.42 + (at + 0.5) * width, speed, width, color=_COLOURS[name])
                axes.bar_label(legend[name], fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(cells)), [cell.upper() for cell in cells])
        axes.set_yticks([])
        axes.margins(y=0.12)
        axes.set_title(title, fontsize=10)
        axes.spines[["left", "top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend), frameon=False)
    caption = f"Speed as a multiple of torch.nn's: geometric mean over hidden {min(sizes)} to {max(sizes)}. {machine}."
    figure.supxlabel(caption, fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
