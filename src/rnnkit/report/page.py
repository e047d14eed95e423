"""Lays a report out as HTML. Every value goes through the template's escaping; the script writes only text nodes."""

import base64
import hashlib
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import printable
from rnnkit.report import excerpts
from rnnkit.report.attention import Attention
from rnnkit.report.charts import Chart, Line
from rnnkit.report.dynamics import Activations, GradientFlow
from rnnkit.storage.history import History
from rnnkit.tasks.metrics.classes import most_confused

if TYPE_CHECKING:
    from rnnkit.report.inspection import Report

_MOST_CONFUSED = 14
_LEVELS = 127  # an activation or a weight is stored as a signed byte
_MOST_COLUMNS = 64  # of an attention map
_LONGEST_LABEL = 60


def _learning_charts(history: History) -> dict[str, Chart]:
    epochs, best = history.epochs, history.best
    numbers = [epoch.number for epoch in epochs]
    losses = [
        Line("training", "first", numbers, [epoch.train_loss for epoch in epochs]),
        Line("validation", "second", numbers, [epoch.valid_loss for epoch in epochs]),
    ]
    scores = [
        Line("validation", "second", numbers, [epoch.score for epoch in epochs]),
        Line("the epoch kept", "kept", [best.number], [best.score]),
    ]
    return {"loss": Chart("epoch", "loss", losses), "score": Chart("epoch", history.metric, scores)}


def _norm_chart(history: History) -> Chart:
    steps = 1 + history.norm_stride * np.arange(len(history.gradient_norms))
    lines = [Line("before clipping", "first thin", steps, history.gradient_norms)]
    if history.clip:
        name = "clipping threshold" + (" (of each value)" if history.clip_by == "value" else "")
        lines.append(Line(name, "limit", [1, history.updates], [history.clip] * 2))
    return Chart("update", "gradient norm", lines, log=True)


def _flow_chart(flows: dict[str, GradientFlow]) -> Chart | None:
    lines = []
    for (name, flow), style in zip(flows.items(), ("first", "second"), strict=False):
        distances = np.arange(len(flow.median))
        outline = np.concatenate([distances, distances[::-1]]), np.concatenate([flow.low, flow.high[::-1]])
        lines += [Line("", f"{style} band", *outline), Line(name, style, distances, flow.median)]
    return Chart("steps back", "relative gradient norm", lines, log=True) if lines else None


def _as_text(shares: Array) -> str:
    """Values from -1 to 1."""
    return base64.b64encode(np.round(shares * _LEVELS).astype(np.int8).tobytes()).decode()


def _labels(tokens: list[str]) -> list[str]:
    return [token if token == "\n" else printable(excerpts.brief(token, _LONGEST_LABEL)) for token in tokens]


def _packed(values: Array) -> dict[str, Any]:
    """Each unit is scaled by its largest size."""
    values = np.nan_to_num(values)
    scales = np.maximum(np.abs(values).max(axis=0), 1e-9).astype(float)
    return {"scales": [float(f"{each:.4g}") for each in scales], "levels": _as_text(values / scales)}


def _activation_data(items: list[Activations]) -> dict[str, Any]:
    """The number and labels of each item, and each layer's values for all their steps end to end."""
    layers = [
        {
            "name": layer,
            "values": [
                {"name": name, **_packed(np.concatenate([item.values[layer][name] for item in items]))}
                for name in named
            ],
        }
        for layer, named in items[0].values.items()
    ]
    return {"items": [(item.index + 1, _labels(item.tokens)) for item in items], "layers": layers}


def _steps_a_column(item: Attention) -> int:
    return -(-len(item.source) // _MOST_COLUMNS)


def _attention_data(item: Attention) -> dict[str, Any]:
    """A column of a long source has the total weight of several steps, and the label of their first."""
    size = _steps_a_column(item)
    weights = np.add.reduceat(np.nan_to_num(item.weights), np.arange(0, len(item.source), size), axis=-1)
    layers = [list(map(_as_text, heads)) for heads in weights]
    return {"source": _labels(item.source[::size]), "target": _labels(item.target), "layers": layers}


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:#.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _shown(value: Any) -> Any:
    """Applied to all that the template prints: control characters in users' text become visible."""
    return printable(value) if type(value) is str else value


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rnnkit.report"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.globals |= {"excerpts": excerpts, "steps_a_column": _steps_a_column}
    sections = {
        "activations": report.activations and _activation_data(report.activations),
        "attention": list(map(_attention_data, report.attention)),
    }
    names = ["shared", *(name for name, data in sections.items() if data)]
    script = "\n".join(files("rnnkit.report").joinpath(f"templates/{name}.js").read_text("utf-8") for name in names)
    return environment.get_template("report.html").render(
        report=report,
        charts={
            **_learning_charts(report.history),
            "norms": _norm_chart(report.history),
            "flow": _flow_chart(report.gradient_flow),
        },
        confused=(most_confused(report.confusions, _MOST_CONFUSED), len(set().union(*report.confusions))),
        data=sections | {"levels": _LEVELS},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
