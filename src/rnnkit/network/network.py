"""The network of every task: encoder -> recurrent stack -> deep output -> head."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from rnnkit.batch import Batch, Inputs
from rnnkit.network.base import (
    Encoded,
    Encoder,
    EncoderOutput,
    GraphInterface,
    Head,
    Loss,
    NamedState,
    named_state,
    nested_state,
    state_sizes,
)
from rnnkit.nn import CRF, Ragged, Recurrent, dropout
from rnnkit.storage.schema import State

Stack = Callable[..., tuple[Any, Any]]
"""The recurrent layers, or anything that is called like them."""

_RESET_PROBABILITY = 0.02
"""In training, the chance that a row starts its window afresh, so that the model also learns to begin a text."""


class Network(nn.Module):
    """`stack` is None where there are no recurrent layers."""

    def __init__(
        self, encoder: Encoder, stack: Recurrent | None, deep: nn.ModuleList, head: Head[Any], rate: float
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.stack = stack
        self.deep = deep
        self.head = head
        self.dropout = rate
        self._stack_state = state_sizes(stack)

    @property
    def causal(self) -> bool:
        return self.stack is None or not self.stack.bidirectional

    def forward(self, batch: Batch, stack: Stack | None = None) -> Loss:
        return self.head.loss(self.read(batch, stack), batch)

    def read(self, batch: Batch, stack: Stack | None = None) -> EncoderOutput:
        """Runs everything before the head. `stack` replaces the network's recurrent layers, as with a snapshot."""
        encoded = self.encoder(batch.inputs)
        encoded = Encoded(self._dropped(encoded.steps), encoded.linear_scores)
        stack = stack or self.stack
        return self.finish(encoded.steps if stack is None else self._dropped(stack(encoded.steps)[0]), encoded)

    def step(
        self, inputs: Inputs, state: NamedState | None = None, stack: Stack | None = None
    ) -> tuple[EncoderOutput, NamedState]:
        """Reads the next time steps of each sequence, for inference. Returns what the head reads, and the new state.

        `state` is what the call before returned, or None at the start. `stack` is as in `read`.
        """
        encoded, next_state = self.encoder.step(inputs, state)
        steps, stack = encoded.steps, stack or self.stack
        if stack is not None:
            steps, final = stack(steps, nested_state(state, self._stack_state) if state else None)
            next_state |= named_state(final)
        return self.finish(steps, encoded), next_state

    def trace(self, graph: GraphInterface) -> None:
        """Runs the network on the inputs that its encoder declares, up to the outputs that its head declares."""

        def encode() -> tuple[EncoderOutput, Batch]:
            batch = Batch(self.encoder.declare_inputs(graph), {})
            if not (self.head.streams and self.causal):
                return self.read(batch), batch
            sizes = [pair for entry in (self.encoder.state_sizes, *self._stack_state) for pair in entry.items()]
            state = {name: graph.input(name, "float32", "batch", size) for name, size in sizes}
            encoder_output, state = self.step(batch.inputs, state)
            for name, value in state.items():
                graph.output(f"next_{name}", value, "batch")
            return encoder_output, batch

        self.head.declare_outputs(graph, encode)

    def finish(self, states: Ragged, encoded: Encoded) -> EncoderOutput:
        """Applies the deep output to the states of the recurrent layers."""
        for layer in self.deep:
            states = self._dropped(Ragged(torch.relu(layer(states.data)), states.lengths))
        return EncoderOutput(states, encoded)

    def _dropped(self, steps: Ragged) -> Ragged:
        return Ragged(dropout(steps.data, self.dropout, True), steps.lengths) if self.training else steps

    def inherit(self, earlier: Network) -> None:
        """Take the weights of a network of the same design that knew fewer words and labels."""
        boundaries = {f"{name}.transitions" for name, module in self.named_modules() if isinstance(module, CRF)}
        own = self.state_dict()
        for name, old in earlier.state_dict().items():
            if name in own:
                places = [torch.arange(size) for size in old.shape]
                if name in boundaries:  # a CRF's last row and column are the boundary, however many tags it has
                    places = [torch.cat([place[:-1], torch.tensor([-1])]) for place in places]
                own[name][torch.meshgrid(*places, indexing="ij")] = old


def carrying(stack: Stack | None, data: Batch) -> Stack | None:
    """The stack to read the batches of `data` with: if they continue one another, it keeps its state between calls."""
    return Carry(stack) if stack is not None and data.continuous else stack


class Carry:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._state: list[tuple[Tensor, ...]] | None = None

    def __call__(self, steps: Ragged) -> tuple[Any, Any]:
        output, state = self._stack(steps, self._state)
        if torch.is_grad_enabled():
            kept = torch.rand(len(steps.lengths), 1) >= _RESET_PROBABILITY
            state = [tuple(each.detach() * kept for each in layer) for layer in state]
        self._state = state
        return output, state

    def state_dict(self) -> State:
        return {name: each.cpu() for name, each in named_state(self._state or ()).items()}

    def load_state_dict(self, saved: State, device: torch.device) -> None:
        tensors = {name: each.to(device).float() for name, each in saved.items()}
        self._state = nested_state(tensors, state_sizes(cast(Recurrent, self._stack))) if saved else None
