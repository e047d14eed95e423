"""Connectionist temporal classification (Graves, Fernandez, Gomez and Schmidhuber 2006)."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnkit.batch import Batch
from rnnkit.network.base import Encode, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.nn import Linear
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.task import TOP_SYMBOLS, Transcribe


class CTCHead(Head[TranscribeDecoding]):
    """The speech recognition head: distributions over symbols, trained with the CTC loss. Symbol 0 is the blank.

    A time step emits two distributions (slots) if the speech has too many symbols a second for one.
    """

    streams = True

    def __init__(self, task: Transcribe, size: int, skip_size: int) -> None:
        super().__init__()
        self._task = task
        self.output = Linear(size, len(task.alphabet) * task.slots)
        # A skip connection lets the encoder learn the sounds before the recurrent layers pass them on.
        self.skip = Linear(skip_size, len(task.alphabet) * self._task.slots, bias=False) if skip_size else None

    def log_probs(self, encoder_output: EncoderOutput) -> Tensor:
        """Return the CTC log probabilities as (time steps * slots, symbols)."""
        scores = self.output(encoder_output.states.data)
        if self.skip is not None:
            scores = scores + self.skip(encoder_output.encoded.steps.data)
        scores = scores.unflatten(1, (len(self._task.alphabet), self._task.slots))
        return scores.transpose(1, 2).flatten(0, 1).log_softmax(1)

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        slots, text = encoder_output.states.lengths * self._task.slots, batch.targets["text"]
        padded = pad_sequence(list(self.log_probs(encoder_output).split(slots.tolist())))
        symbols, counts = torch.as_tensor(text.values), torch.as_tensor(text.lengths)
        # Speed augmentation can make a recording too short for its transcript, and its loss infinite.
        total = torch.nn.functional.ctc_loss(padded, symbols, slots, counts, reduction="sum", zero_infinity=True)
        return Loss(total, len(text.values) + len(slots))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        log_probs, choices = self.log_probs(encoder_output).topk(min(TOP_SYMBOLS, len(self._task.alphabet)))
        return {"log_probs": log_probs, "choices": choices, "slots": encoder_output.states.lengths * self._task.slots}

    def search(self, encoder_output: EncoderOutput, batch: Batch, decoding: TranscribeDecoding) -> dict[str, Tensor]:
        outputs = self.predict(encoder_output, batch)
        arrays = {name: values.cpu().numpy() for name, values in outputs.items()}
        found = self._task.decode(arrays, decoding)
        return outputs | {name: torch.as_tensor(values) for name, values in found.items()}

    def step_output(self, name: str, encoder_output: EncoderOutput, **given: Tensor) -> Tensor:
        return self.log_probs(encoder_output)

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """Declare the ONNX outputs: CTC log probabilities over the whole alphabet, and their number per recording."""
        encoder_output = encode()[0]
        slots = encoder_output.states.lengths * self._task.slots
        graph.output("log_probs", graph.padded(self.log_probs(encoder_output), slots, "slots"), "batch", "slots")
        graph.output("slots", slots, "batch")
