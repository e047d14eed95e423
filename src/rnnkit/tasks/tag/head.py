"""The head of `tag`: a linear-chain CRF (Huang, Xu and Yu 2015), and optionally a classifier for the whole item."""

from torch import Tensor, as_tensor

from rnnkit.batch import Array, Batch
from rnnkit.network.base import EncoderOutput, Head, Loss, StepScores
from rnnkit.nn import CRF, Ragged
from rnnkit.tasks.classify.head import LabelHead


class TagHead(Head):
    """The tagging head: a CRF over per-token scores, plus a classifier if whole items have labels too."""

    time_outputs = "tags", "confidence"
    adjustments = 0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0

    def __init__(
        self, size: int, skip_size: int, allowed: tuple[Array, Array, Array], labels: int, outside: int | None
    ) -> None:
        """`outside` is the number of the tag O, if the tags mark spans."""
        super().__init__()
        self._outside = outside
        self.adjusted_option = None if outside is None else "recall_bias"
        start, transitions, end = allowed
        self.output = StepScores(size, skip_size, len(start))
        self.crf = CRF(len(start), start=start, transitions=transitions, end=end)
        self.item = LabelHead(size, [1.0] * labels) if labels else None

    def adjust(self, value: float) -> None:
        self.output.from_states.bias.data[self._outside] -= value

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        tags = as_tensor(batch.targets["tags"].values)
        total = self.crf.loss(Ragged(self.output(encoder_output), encoder_output.states.lengths), tags)
        if self.item is not None:
            total = total + self.item.loss(encoder_output, batch).total
        return Loss(total, len(tags))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        tags, confidence = self.crf.decode(Ragged(self.output(encoder_output), encoder_output.states.lengths))
        outputs = {"tags": tags, "confidence": confidence}
        return outputs if self.item is None else outputs | self.item.predict(encoder_output, batch)
