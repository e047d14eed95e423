"""A tag for each step, through a linear-chain CRF (Huang, Xu and Yu 2015), and optionally a label for the item."""

from torch import Tensor, as_tensor

from rnnkit.features.batch import Array, Batch
from rnnkit.networks.heads.items import LabelHead
from rnnkit.networks.parts import Head, Loss, Reading, StepScores
from rnnkit.nn import CRF, Ragged


class TagHead(Head):
    """The loss is the negative log-likelihood of the tag sequences, plus the cross-entropy of the items' labels."""

    def __init__(self, size: int, shortcut: int, allowed: tuple[Array, Array, Array], labels: int) -> None:
        super().__init__()
        start, transitions, end = allowed
        self.output = StepScores(size, shortcut, len(start))
        self.crf = CRF(len(start), start=start, transitions=transitions, end=end)
        self.item = LabelHead(size, [1.0] * labels) if labels else None

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        tags = as_tensor(batch.targets["tags"].values)
        total = self.crf.loss(Ragged(self.output(reading), reading.states.lengths), tags)
        if self.item is not None:
            total = total + self.item.loss(reading, batch).total
        return Loss(total, len(tags))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        tags, confidence = self.crf.decode(Ragged(self.output(reading), reading.states.lengths))
        outputs = {"tags": tags, "confidence": confidence}
        return outputs if self.item is None else outputs | self.item.predict(reading, batch)
