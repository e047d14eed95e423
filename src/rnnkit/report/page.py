"""Renders a report as HTML. Every value goes through the template's escaping; the script writes only text nodes."""

import base64
import hashlib
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import printable
from rnnkit.report import excerpts
from rnnkit.report.charts import Chart
from rnnkit.report.dynamics import Activations, Attention, GradientFlow
from rnnkit.storage.history import History
from rnnkit.tasks.display import Line
from rnnkit.tasks.metrics.confusion import most_confused

if TYPE_CHECKING:
    from rnnkit.report.inspection import Report

_MAX_CONFUSED_LABELS = 14
_LEVELS = 127  # an activation or a weight is stored as a signed byte
_MAX_COLUMNS = 64  # of an attention map
_MAX_LABEL_LENGTH = 60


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
    updates = 1 + history.norm_stride * np.arange(len(history.gradient_norms))
    lines = [Line("before clipping", "first thin", updates, history.gradient_norms)]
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


def _as_base64(values: Array) -> str:
    """Quantize values from -1 to 1 to int8, and encode them in base64."""
    return base64.b64encode(np.round(values * _LEVELS).astype(np.int8).tobytes()).decode()


def _labels(tokens: list[str]) -> list[str]:
    return [token if token == "\n" else printable(excerpts.brief(token, _MAX_LABEL_LENGTH)) for token in tokens]


def _packed(values: Array) -> dict[str, Any]:
    """Encode activations (steps, units) for the page's script, with each unit scaled by its largest magnitude."""
    values = np.nan_to_num(values)
    scales = np.maximum(np.abs(values).max(axis=0), 1e-9).astype(float)
    return {"scales": [float(f"{each:.4g}") for each in scales], "levels": _as_base64(values / scales)}


def _activation_data(items: list[Activations]) -> dict[str, Any]:
    """Convert recorded activations to the JSON data from which the page's JavaScript draws them."""
    layers = []
    for layer, names in items[0].values.items():
        joined = {name: np.concatenate([item.values[layer][name] for item in items]) for name in names}
        layers.append({"name": layer, "values": [{"name": name, **_packed(each)} for name, each in joined.items()]})
    return {"items": [(item.index + 1, _labels(item.tokens)) for item in items], "layers": layers}


def _steps_per_column(item: Attention) -> int:
    return -(-len(item.source) // _MAX_COLUMNS)


def _attention_data(item: Attention) -> dict[str, Any]:
    """Convert an attention map to JSON data for the page's JavaScript, summing adjacent columns of a long source."""
    size = _steps_per_column(item)
    weights = np.add.reduceat(np.nan_to_num(item.weights), np.arange(0, len(item.source), size), axis=-1)
    layers = [list(map(_as_base64, heads)) for heads in weights]
    return {"source": _labels(item.source[::size]), "target": _labels(item.target), "layers": layers}


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:#.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _shown(value: Any) -> Any:
    """Escape the control characters in every string that the template prints."""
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
    environment.globals |= {"Chart": Chart, "excerpts": excerpts, "steps_per_column": _steps_per_column}
    sections = {
        "activations": report.activations and _activation_data(report.activations),
        "attention": list(map(_attention_data, report.attention)),
    }
    names = ["shared", *(name for name, data in sections.items() if data)]
    script = "\n".join(files("rnnkit.report").joinpath(f"templates/{name}.js").read_text("utf-8") for name in names)
    gradient_charts = {"norms": _norm_chart(report.history), "flow": _flow_chart(report.gradient_flow)}
    return environment.get_template("report.html").render(
        report=report,
        charts=_learning_charts(report.history) | gradient_charts,
        confused=(most_confused(report.confusions, _MAX_CONFUSED_LABELS), len(set().union(*report.confusions))),
        data=sections | {"levels": _LEVELS},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
