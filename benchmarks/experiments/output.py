"""Tables in Markdown, and curves as pictures."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Curve = Mapping[int, float]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are printed as they come."""
    print("|", " | ".join(headings), "|")
    print("|", " | ".join("---" for _ in headings), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def each(values: Iterable[float], form: str) -> str:
    """A figure for each seed."""
    return ", ".join(format(value, form) for value in values)


def plot(path: Path, panels: Mapping[str, Mapping[str, Sequence[Curve]]], x: str, y: str, log: bool = False) -> None:
    """A panel for each title, a colour for each name in it, and a line for each of that name's curves."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 3.5 * len(panels), 3.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, named) in zip(row, panels.items(), strict=True):
        for colour, (name, curves) in enumerate(named.items()):
            lines = [axes.plot(list(curve), list(curve.values()), f"C{colour}", linewidth=1.2) for curve in curves]
            lines[0][0].set_label(name)
        axes.set(title=title, xlabel=x, yscale="log" if log else "linear")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    row[0].set_ylabel(y)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
