"""Connectionist temporal classification (Graves, Fernandez, Gomez and Schmidhuber 2006)."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rnnkit.batch import Batch
from rnnkit.network.base import Encode, EncoderOutput, GraphInterface, Head, Loss
from rnnkit.nn import Linear
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.spelling import Spelling
from rnnkit.tasks.transcribe.task import TOP_SYMBOLS, Transcribe

_CHARACTER_WEIGHT = 0.4  # of the characters' loss beside that of the subwords, which has fewer terms


class CTCHead(Head[TranscribeDecoding]):
    """The speech recognition head: an output layer for each of the task's spellings, trained with the CTC loss.

    With `skip_size`, the layers also read the encoder's vectors, which so learn the sounds before the recurrent layers
    can pass them on.
    """

    streams = True

    def __init__(self, task: Transcribe, size: int, skip_size: int) -> None:
        super().__init__()
        self._task, self._skips = task, skip_size > 0
        layers = [Linear(size + skip_size, len(each.symbols) * each.slots) for each in task.spellings]
        self.output, self.subwords = layers[0], layers[1] if task.subwords else None

    def log_probs(self, encoder_output: EncoderOutput, spelling: Spelling) -> Tensor:
        """Return the CTC log probabilities as (time steps * slots, symbols). Symbol 0 is the blank."""
        x = encoder_output.states.data
        x = torch.cat([x, encoder_output.encoded.steps.data], 1) if self._skips else x
        layer = self.subwords if self.subwords and spelling.name == "subwords" else self.output
        scores = layer(x).unflatten(1, (len(spelling.symbols), spelling.slots))
        return scores.transpose(1, 2).flatten(0, 1).log_softmax(1)

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        characters, *subwords = (self._ctc_loss(encoder_output, batch, each) for each in self._task.spellings)
        total = _CHARACTER_WEIGHT * characters + subwords[0] if subwords else characters
        return Loss(total, len(batch.targets["characters"].values) + len(batch.inputs.lengths))

    def _ctc_loss(self, encoder_output: EncoderOutput, batch: Batch, spelling: Spelling) -> Tensor:
        slots, text = encoder_output.states.lengths * spelling.slots, batch.targets[spelling.name]
        padded = pad_sequence(list(self.log_probs(encoder_output, spelling).split(slots.tolist())))
        symbols, counts = torch.as_tensor(text.values), torch.as_tensor(text.lengths)
        # Fast speech can have too few slots for its symbols, which makes its loss infinite.
        return torch.nn.functional.ctc_loss(padded, symbols, slots, counts, reduction="sum", zero_infinity=True)

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        """Give the likeliest symbols of each slot. Until validation has chosen a spelling, `other_*` has the other."""
        outputs: dict[str, Tensor] = {}
        for prefix, spelling in self._task.candidates.items():
            log_probs, choices = self.log_probs(encoder_output, spelling).topk(min(TOP_SYMBOLS, len(spelling.symbols)))
            found = {
                "log_probs": log_probs,
                "choices": choices,
                "slots": encoder_output.states.lengths * spelling.slots,
            }
            outputs |= {prefix + name: values for name, values in found.items()}
        return outputs

    def search(self, encoder_output: EncoderOutput, batch: Batch, decoding: TranscribeDecoding) -> dict[str, Tensor]:
        outputs = self.predict(encoder_output, batch)
        arrays = {name: values.cpu().numpy() for name, values in outputs.items()}
        found = self._task.decode(arrays, decoding)
        return outputs | {name: torch.as_tensor(values) for name, values in found.items()}

    def step_output(self, name: str, encoder_output: EncoderOutput, **given: Tensor) -> Tensor:
        return self.log_probs(encoder_output, self._task.spelling)

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """Declare the ONNX outputs: CTC log probabilities over all symbols, and their number per recording."""
        encoder_output, spelling = encode()[0], self._task.spelling
        log_probs, slots = self.log_probs(encoder_output, spelling), encoder_output.states.lengths * spelling.slots
        graph.output("log_probs", graph.padded(log_probs, slots, "slots"), "batch", "slots")
        graph.output("slots", slots, "batch")
