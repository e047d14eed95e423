"""The inference back end that runs a trained network in PyTorch."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from rnnkit.batch import Array, Batch, Inputs
from rnnkit.decoding import SamplingRule
from rnnkit.kernels.precision import Precision
from rnnkit.network.base import Head, Loss
from rnnkit.network.devices import default_device
from rnnkit.network.network import Network, Stack, carrying
from rnnkit.nn import sampler
from rnnkit.options import Decoding
from rnnkit.tasks.backend import Backend, Outputs, RecurrentState, StepOutputs


class TorchBackend(Backend):
    """Runs a network for inference in PyTorch. On the CPU it uses a frozen copy, which is made at the first call."""

    def __init__(self, network: Network, precision: Precision = "float32") -> None:
        self.network: Network = network.eval()
        self.precision, self.causal = precision, network.causal

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the network and precision only. The frozen inference copy is rebuilt on first use."""
        return type(self), (self.network, self.precision)

    def with_precision(self, precision: Precision) -> TorchBackend:
        return TorchBackend(self.network, precision)

    @cached_property
    def _snapshot(self) -> tuple[torch.device, Stack | None, Head[Any]]:
        device, stack, head = next(self.network.eval().parameters()).device, self.network.stack, self.network.head
        if device.type != "cpu":
            return device, stack, head
        return device, None if stack is None else stack.freeze(self.precision), head.snapshot()

    def predict(self, batch: Batch, decoding: Decoding, losses: list[Loss] | None = None) -> Outputs:
        """Predict a batch in sub-batches. If `losses` is given, append each sub-batch's validation loss to it."""
        device, stack, head = self._snapshot
        parts, stack = [], carrying(stack, batch)
        with torch.inference_mode(), default_device(device):
            for part in batch.parts(head.batch_size(decoding)):
                encoder_output = self.network.read(part, stack)
                parts.append(head.search(encoder_output, part, decoding))
                if losses is not None:
                    losses.append(head.validation_loss(encoder_output, part, parts[-1]))
        if len(parts) == 1:
            return {name: values.cpu().numpy() for name, values in parts[0].items()}
        return {name: np.concatenate([part[name].cpu().numpy() for part in parts]) for name in parts[0]}

    def step(self, inputs: Inputs, state: RecurrentState | None = None) -> tuple[StepOutputs, RecurrentState]:
        device, stack, _ = self._snapshot
        with torch.inference_mode(), default_device(device):
            encoder_output, state = self.network.step(inputs, state, stack)

        def output(name: str, **given: Array) -> Array:
            with torch.inference_mode(), default_device(device):
                tensors = {key: torch.as_tensor(values) for key, values in given.items()}
                return self.network.head.step_output(name, encoder_output, **tensors).numpy(force=True)

        return output, state

    def choose(self, logits: Array, rule: SamplingRule, random: np.random.Generator) -> Array:
        return sampler.choose(torch.from_numpy(logits), rule, random)
