"""The head of `regress` for a series that has a number at each time step."""

from torch import Tensor, as_tensor

from rnnkit.batch import Batch
from rnnkit.network.base import EncoderOutput, Head, Loss, StepScores


class StepValueHead(Head):
    """One output for each time step, trained with squared error on the steps that have a label."""

    time_outputs = ("scores",)

    def __init__(self, size: int, skip_size: int) -> None:
        super().__init__()
        self.output = StepScores(size, skip_size, 1)

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        return {"scores": self.output(encoder_output)}

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        labels = as_tensor(batch.targets["value"].values)
        present = ~labels.isnan()
        errors = (self.output(encoder_output)[:, 0] - labels.nan_to_num()) * present
        return Loss(errors.square().sum(), int(present.sum()))
