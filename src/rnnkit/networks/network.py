"""The network of every task: encoder -> recurrent stack -> deep output -> head."""

import numpy as np
import torch
from torch import nn

from rnnkit.features.batch import Batch
from rnnkit.kernels.precision import Precision
from rnnkit.networks.carry import Stack, carrying
from rnnkit.networks.devices import placed
from rnnkit.networks.parts import Encoded, Encoder, Head, Loss, Reading
from rnnkit.nn import CRF, Ragged, Recurrent, dropout
from rnnkit.options import Decoding
from rnnkit.tasks.base import Outputs


class Network(nn.Module):
    """`stack` is None where there are no recurrent layers."""

    def __init__(self, encoder: Encoder, stack: Recurrent | None, deep: nn.ModuleList, head: Head, rate: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.stack = stack
        self.deep = deep
        self.head = head
        self.dropout = rate

    def forward(self, batch: Batch, stack: Stack | None = None) -> Loss:
        return self.head.loss(self.read(batch, stack), batch)

    def read(self, batch: Batch, stack: Stack | None = None) -> Reading:
        """Everything up to the head. `stack` stands in for the network's own: a snapshot, say."""
        encoded = self.encoder(batch.inputs)
        encoded = Encoded(self._dropped(encoded.steps), encoded.direct)
        stack = stack or self.stack
        return self.finish(encoded.steps if stack is None else self._dropped(stack(encoded.steps)[0]), encoded)

    def finish(self, states: Ragged, encoded: Encoded) -> Reading:
        """From the stack's output to what the head reads."""
        for layer in self.deep:
            states = self._dropped(Ragged(torch.relu(layer(states.data)), states.lengths))
        return Reading(states, encoded)

    def _dropped(self, steps: Ragged) -> Ragged:
        return Ragged(dropout(steps.data, self.dropout, True), steps.lengths) if self.training else steps

    def inherit(self, earlier: "Network") -> None:
        """Take the weights of a network of the same design that knew fewer words and labels."""
        boundaries = {f"{name}.transitions" for name, module in self.named_modules() if isinstance(module, CRF)}
        own = self.state_dict()
        for name, old in earlier.state_dict().items():
            if name in own:
                places = [torch.arange(size) for size in old.shape]
                if name in boundaries:  # a CRF's last row and column are the boundary, however many tags it has
                    places = [torch.cat([place[:-1], torch.tensor([-1])]) for place in places]
                own[name][torch.meshgrid(*places, indexing="ij")] = old


class Predictor:
    """Runs a network without gradients, and on the CPU with a snapshot of its recurrent layers."""

    def __init__(self, network: Network, precision: Precision = "float32") -> None:
        self._network = network.eval()
        self._device = next(network.parameters()).device
        self._head = network.head.snapshot() if self._device.type == "cpu" else network.head
        self._stack: Stack | None = network.stack
        if network.stack is not None and self._device.type == "cpu":
            self._stack = network.stack.freeze(precision)

    def __call__(self, batch: Batch, decoding: Decoding, losses: list[Loss] | None = None) -> Outputs:
        """The head's outputs for a batch of any size. The loss of each part of it is appended to `losses`."""
        parts, stack = [], carrying(self._stack, batch)
        with torch.inference_mode(), placed(self._device):
            for part in batch.parts(self._head.batch_size(decoding)):
                reading = self._network.read(part, stack)
                parts.append(self._head.search(reading, part, decoding))
                if losses is not None:
                    losses.append(self._head.validation_loss(reading, part, parts[-1]))
        if len(parts) == 1:
            return {name: values.cpu().numpy() for name, values in parts[0].items()}
        return {name: np.concatenate([part[name].cpu().numpy() for part in parts]) for name in parts[0]}
