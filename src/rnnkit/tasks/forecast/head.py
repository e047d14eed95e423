"""The forecaster's encoder, which reads a patch of seasons at each time step, and its head."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, as_tensor, nn
from torch.nn import functional

from rnnkit.batch import Batch
from rnnkit.network.base import Encoded, Encoder, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.nn import Linear, Ragged
from rnnkit.tasks.forecast.ensemble import LEVELS, MEDIAN
from rnnkit.tasks.forecast.features import WindowFeatures
from rnnkit.tasks.forecast.scaling import STATISTICS

_MAX_LAGS = 64
_RECENT_SPANS = (1, 2, 4, 8, 16, 32, 64, 128)
_WEIGHT_SCALE = 0.15  # of the weights that the head gives to past values
_MAX_SIZE = 30.0  # of a window's values, in units of its scale
_MEDIAN_WEIGHT = 3.0  # in the loss, where each other quantile has 1


def _squashed(values: Tensor) -> Tensor:
    return torch.tanh(values * 0.25) * 4


class WindowEncoder(Encoder):
    """Projects each patch of a window: its residuals, which of them are present, and the other columns."""

    def __init__(self, features: WindowFeatures, size: int) -> None:
        super().__init__()
        sizes = features.preprocessor
        self.output_size, self.shapes, self.patch, self.steps = (
            size,
            features.shapes,
            sizes.patch,
            sizes.context // sizes.patch,
        )
        self.width = sizes.layout.width
        self.project = Linear(sizes.patch * (2 + self.width), size)

    def forward(self, inputs: Any) -> Encoded:
        residuals = as_tensor(inputs.residuals)
        parts = [_squashed(residuals).reshape(-1, self.patch), as_tensor(inputs.observed).reshape(-1, self.patch)]
        if self.width:
            parts.append(as_tensor(inputs.past_columns).reshape(-1, self.patch * self.width))
        lengths = torch.full_like(residuals[:, 0], self.steps, dtype=torch.int64)
        return Encoded(Ragged(self.project(torch.cat(parts, 1)).relu(), lengths))

    def declare_inputs(self, graph: GraphInterface) -> Any:
        return SimpleNamespace(
            **{name: graph.input(name, "float32", "batch", *shape) for name, shape in self.shapes.items()}
        )


class QuantileHead(Head):
    """Predicts quantiles of the residual at every step of the horizon at once.

    One small network is shared by all the steps. It reads the last recurrent state, the values at the step's own place
    in earlier seasons, and the step's known columns and calendar. It gives weights for those earlier values and for
    means of the latest ones, so that the median can copy or extrapolate values of any size.
    """

    lags: Tensor
    phases: Tensor
    recent: Tensor
    ladder: Tensor
    levels: Tensor
    level_weights: Tensor
    growth: Tensor

    def __init__(self, features: WindowFeatures, state_size: int, size: int, bidirectional: bool) -> None:
        super().__init__()
        sizes = features.preprocessor
        context, horizon, season = sizes.context, sizes.horizon, sizes.season
        self.steps, self.state_size, self.bidirectional = context // sizes.patch, state_size, bidirectional
        self.prediction_batch_tokens = self.steps * max(4096 // horizon, 1)
        self.horizon, self.has_future = horizon, "future_columns" in features.shapes
        steps, spans = torch.arange(horizon), torch.tensor([span for span in _RECENT_SPANS if span <= context])
        back = season * torch.arange(1, min(context // season, _MAX_LAGS) + 1)
        levels, numbers = torch.tensor(LEVELS), torch.arange(len(LEVELS))
        gaps = torch.logit(levels).diff() * 0.7  # between the quantiles of a logistic distribution
        ladder = (numbers[:-1, None] < numbers).float() - (numbers[:-1, None] < MEDIAN).float()
        buffers = {
            "lags": (context + steps[:, None] % sizes.seasons[-1] - back).clamp(max=context).flatten(),
            "phases": steps % season,
            "recent": (torch.arange(context, 0, -1)[:, None] <= spans) / spans,
            "ladder": gaps[:, None] * ladder,
            "levels": levels,
            "level_weights": torch.where(numbers == MEDIAN, _MEDIAN_WEIGHT, 1.0) / len(LEVELS),
            "growth": (1 + steps[:, None] // season * 0.5).sqrt(),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)
        self.has_known = sizes.layout.known_width > 0
        self.counts = [1, len(back) + 1 + len(spans) + self.has_known, len(LEVELS) - 1]
        self.from_window = Linear(state_size + len(spans) + season + STATISTICS, size)
        self.from_step = Linear(len(back) + 1 + features.shapes.get("future_columns", (0,))[-1], size, bias=False)
        self.positions = nn.Parameter(torch.randn(horizon, size) * 0.3)
        self.hidden = Linear(size, size)
        self.output = Linear(size, sum(self.counts))
        # A column that is known only for the past reaches each step through the state, by weights of that step's own.
        self.leads = Linear(state_size, horizon) if sizes.layout.width > sizes.layout.known_width else None
        for parameter in *self.output.parameters(), *(self.leads.parameters() if self.leads else ()):
            nn.init.zeros_(parameter)

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        inputs: Any = batch.inputs
        residuals, summary = as_tensor(inputs.residuals), as_tensor(inputs.summary)
        states = encoder_output.states.data.reshape(-1, self.steps, self.state_size)
        state, half = states[:, -1], self.state_size // 2
        if self.bidirectional:
            state = torch.cat([state[:, :half], states[:, 0, half:]], 1)
        recent = residuals @ self.recent
        earlier = torch.cat(
            [
                functional.pad(residuals, (0, 1)).index_select(1, self.lags).unflatten(1, (self.horizon, -1)),
                summary[:, self.phases, None],
            ],
            2,
        )
        steps = _squashed(earlier)
        if self.has_future:
            steps = torch.cat([steps, as_tensor(inputs.future_columns)], 2)
        window = self.from_window(torch.cat([state, _squashed(recent), summary], 1))
        hidden = (self.from_step(steps) + window[:, None] + self.positions).relu()
        shift, weights, gaps = self.output(hidden + self.hidden(hidden).relu()).split(self.counts, 2)
        if self.has_known:  # such a column may change the value by a share of its size, however calm the window was
            recent = torch.cat([recent, (-2 * summary[:, -STATISTICS, None]).exp().clamp(max=_MAX_SIZE)], 1)
        values = torch.cat([earlier, recent[:, None].expand(-1, self.horizon, -1)], 2)
        median = shift + _WEIGHT_SCALE * (weights * values).sum(2, keepdim=True)
        if self.leads is not None:
            median = median + self.leads(state)[:, :, None]
        return {"quantiles": median + (functional.softplus(gaps + 0.5) * self.growth) @ self.ladder}

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        return self.validation_loss(encoder_output, batch, self.predict(encoder_output, batch))

    def validation_loss(self, encoder_output: EncoderOutput, batch: Batch, outputs: dict[str, Tensor]) -> Loss:
        """The pinball loss of the quantiles, over the steps that have a value."""
        targets, weights = (batch.targets[name].values for name in ("residuals", "weights"))
        errors = as_tensor(targets)[:, :, None] - outputs["quantiles"]
        slopes = (self.levels - (errors < 0).float()) * self.level_weights * as_tensor(weights)[:, :, None]
        return Loss((errors * slopes).sum(), int((weights > 0).sum()))
