"""Connectionist temporal classification (Graves, Fernandez, Gomez and Schmidhuber 2006)."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnkit.features.batch import Batch
from rnnkit.networks.guide import LanguageGuide
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear
from rnnkit.options import Decoding
from rnnkit.tasks.transcribe import CHOICES, SLOTS, Transcribe


class CTCHead(Head):
    """The loss is -log of the summed probability of every alignment of the transcript. Symbol 0 is the blank.

    Each step fills two slots with a symbol or a blank. The stack thus runs at half the rate that fast speech needs.
    """

    def __init__(self, task: Transcribe, size: int) -> None:
        super().__init__()
        self._task = task
        self.output = Linear(size, len(task.alphabet) * SLOTS)

    def log_probs(self, states: Tensor) -> Tensor:
        """(steps x slots, symbols). In the weights a symbol's slots are neighbours, so new symbols come last."""
        scores = self.output(states).unflatten(1, (len(self._task.alphabet), SLOTS))
        return scores.transpose(1, 2).flatten(0, 1).log_softmax(1)

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        slots, text = reading.states.lengths * SLOTS, batch.targets["text"]
        padded = pad_sequence(list(self.log_probs(reading.states.data).split(slots.tolist())))
        symbols, counts = torch.as_tensor(text.values), torch.as_tensor(text.lengths)
        # A recording that fits its transcript may no longer do so once training has sped it up.
        total = torch.nn.functional.ctc_loss(padded, symbols, slots, counts, reduction="sum", zero_infinity=True)
        return Loss(total, len(text.values) + len(slots))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        log_probs, choices = self.log_probs(reading.states.data).topk(min(CHOICES, len(self._task.alphabet)))
        return {"log_probs": log_probs, "choices": choices, "slots": reading.states.lengths * SLOTS}

    def search(self, reading: Reading, batch: Batch, decoding: Decoding) -> dict[str, Tensor]:
        outputs = self.predict(reading, batch)
        arrays = {name: values.cpu().numpy() for name, values in outputs.items()}
        found = self._task.decode(arrays, decoding, LanguageGuide.of(decoding, self._task))
        return outputs | {name: torch.as_tensor(values) for name, values in found.items()}
