"""The head of `regress`."""

from torch import Tensor, as_tensor
from torch.nn import functional

from rnnkit.batch import Batch
from rnnkit.tasks.classify.head import ItemHead


class ValueHead(ItemHead):
    """One output per item, trained with squared error."""

    def __init__(self, size: int) -> None:
        super().__init__(size, 1)

    def cost(self, scores: Tensor, batch: Batch) -> Tensor:
        return functional.mse_loss(scores[:, 0], as_tensor(batch.targets["value"].values), reduction="sum")
