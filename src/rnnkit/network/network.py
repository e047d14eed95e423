"""The network of every task: input encoder -> recurrent layers -> feed-forward layers (deep output) -> head."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from rnnkit.batch import Batch, Inputs
from rnnkit.network import base
from rnnkit.network.base import Encoded, Encoder, EncoderOutput, GraphInterface, Head, Loss, NamedState
from rnnkit.nn import CRF, Ragged, Recurrent, dropout
from rnnkit.nn.steps import cleared
from rnnkit.storage.schema import State

Stack = Callable[..., tuple[Any, Any]]
"""The type of a network's recurrent layers, or of a stand-in for them: a callable that gives (outputs, state)."""

_RESET_PROBABILITY = 0.02
"""Probability of zeroing a sequence's state between training windows, so the model also learns to start a text."""


class Network(nn.Module):
    """The PyTorch model: an input encoder, recurrent layers, feed-forward layers (`deep`) and a task's head.

    `stack` is None if there are no recurrent layers. `rate` is the dropout probability between the parts.
    """

    def __init__(
        self, encoder: Encoder, stack: Recurrent | None, deep: nn.ModuleList, head: Head[Any], rate: float
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.stack = stack
        self.deep = deep
        self.head = head
        self.dropout = rate
        self._stack_state = base.state_sizes(stack)

    @property
    def causal(self) -> bool:
        """Whether no output depends on later inputs."""
        return self.stack is None or not self.stack.bidirectional

    def forward(self, batch: Batch, stack: Stack | None = None) -> Loss:
        return self.head.loss(self.read(batch, stack), batch)

    def read(self, batch: Batch, stack: Stack | None = None) -> EncoderOutput:
        """Run the encoder, recurrent and feed-forward layers on a batch. `stack` overrides the recurrent layers."""
        encoded = self.encoder(batch.inputs)
        encoded = Encoded(self._dropout(encoded.steps), encoded.linear_scores)
        stack = stack or self.stack
        return self.finish(encoded.steps if stack is None else self._dropout(stack(encoded.steps)[0]), encoded)

    def step(
        self, inputs: Inputs, state: NamedState | None = None, stack: Stack | None = None
    ) -> tuple[EncoderOutput, NamedState]:
        """Run all but the head on the next chunk of each sequence, and return its output and the new state.

        `state` is what the previous call returned, or None at the start. `stack` is as in `read`.
        """
        encoded, next_state = self.encoder.step(inputs, state)
        steps, stack = encoded.steps, stack or self.stack
        if stack is not None:
            steps, final = stack(steps, base.nested_state(state, self._stack_state) if state else None)
            next_state |= base.named_state(final)
        return self.finish(steps, encoded), next_state

    def trace(self, graph: GraphInterface) -> None:
        """Trace the network into an ONNX graph, by running it on symbolic inputs."""

        def encode() -> tuple[EncoderOutput, Batch]:
            batch = Batch(self.encoder.declare_inputs(graph), {})
            if not (self.head.streams and self.causal):
                return self.read(batch), batch
            shapes: dict[str, tuple[int, ...]] = {name: (size,) for name, size in self.encoder.state_sizes.items()}
            shapes |= {name: shape for entry in self._stack_state for name, shape in entry.items()}
            state = {name: graph.input(name, "float32", "batch", *shape) for name, shape in shapes.items()}
            encoder_output, state = self.step(batch.inputs, state)
            for name, value in state.items():
                graph.output(f"next_{name}", value, "batch")
            return encoder_output, batch

        self.head.declare_outputs(graph, encode)

    def finish(self, states: Ragged, encoded: Encoded) -> EncoderOutput:
        """Apply the feed-forward layers (deep output) to the recurrent layers' outputs, to give the head's input."""
        for layer in self.deep:
            states = self._dropout(Ragged(torch.relu(layer(states.data)), states.lengths))
        return EncoderOutput(states, encoded)

    def _dropout(self, steps: Ragged) -> Ragged:
        return Ragged(dropout(steps.data, self.dropout, True), steps.lengths) if self.training else steps

    def inherit(self, initial: Network) -> None:
        """Copy the weights of a network with the same architecture, which may have fewer words and labels."""
        crf_matrices = {f"{name}.transitions" for name, module in self.named_modules() if isinstance(module, CRF)}
        own = self.state_dict()
        for name, old in initial.state_dict().items():
            if name in own:
                indices = [torch.arange(size) for size in old.shape]
                if name in crf_matrices:  # a CRF's last row and column are for the start and the end, and stay last
                    indices = [torch.cat([place[:-1], torch.tensor([-1])]) for place in indices]
                own[name][torch.meshgrid(*indices, indexing="ij")] = old


def carrying(stack: Stack | None, data: Batch) -> Stack | None:
    """Return the recurrent layers, wrapped to keep their state across batches if `data` is one running text."""
    return Carry(stack) if stack is not None and data.continuous else stack


class Carry:
    """Recurrent layers that keep their state between calls, for truncated backpropagation through time."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._state: list[tuple[Tensor, ...]] | None = None

    def __call__(self, steps: Ragged) -> tuple[Any, Any]:
        output, state = self._stack(steps, self._state)
        if torch.is_grad_enabled():
            reset = torch.rand(len(steps.lengths), 1) < _RESET_PROBABILITY
            state = [tuple(cleared([each.detach() for each in layer], reset)) for layer in state]
        self._state = state
        return output, state

    def state_dict(self) -> State:
        return {name: each.cpu() for name, each in base.named_state(self._state or ()).items()}

    def load_state_dict(self, saved: State, device: torch.device) -> None:
        tensors = {name: each.to(device).float() for name, each in saved.items()}
        self._state = base.nested_state(tensors, base.state_sizes(cast(Recurrent, self._stack))) if saved else None
