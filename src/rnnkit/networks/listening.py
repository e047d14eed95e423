"""Transcribing a recording while it arrives."""

from typing import Any

import numpy as np
import torch

from rnnkit.data.audio import checked_rate, mono
from rnnkit.errors import OptionError
from rnnkit.features.audio import BANDS, FRAMES_A_STEP, SILENCE, FrameStream, LogMel
from rnnkit.features.batch import Array, Batch, Rows
from rnnkit.kernels.precision import Precision
from rnnkit.networks.guide import LanguageGuide
from rnnkit.networks.network import Network
from rnnkit.nn import Ragged
from rnnkit.options import Decoding
from rnnkit.tasks.transcribe import Transcribe, Transcript


class Listener:
    """One recording, given in chunks of any size. Its transcript is the one that `predict` gives for the whole.

    `feed` and `finish` return the text that has become final, so their returns add up to `transcript.text`.
    """

    def __init__(self, task: Transcribe, network: Network, decoding: Decoding, precision: Precision) -> None:
        if network.stack is not None and network.stack.bidirectional:
            raise OptionError("this model needs the whole recording; train one with --no-bidirectional to listen")
        assert isinstance(task.features.framer, LogMel)
        self.rate = task.features.framer.rate
        self._task, self._network, self._decoding = task, network, decoding
        self._stack = None if network.stack is None else network.stack.freeze(precision)
        self._search = task.search(self._decoding, LanguageGuide.of(self._decoding, task))
        self._stream: FrameStream | None = FrameStream(self.rate)
        # The frames of the last step, which the encoder looks back on, and those that do not yet fill the next.
        self._frames = np.full((FRAMES_A_STEP, BANDS), SILENCE, np.float32)
        self._state: Any = None
        self._frame_count = self._symbols_said = 0
        self._words_said = False

    @property
    def transcript(self) -> Transcript:
        """The best guess so far, with the time of each word."""
        return Transcript.of(self._search.best(), self._frame_count)

    def feed(self, samples: Array, rate: int | None = None) -> str:
        """The next samples, of one or several channels. `rate` is by default the model's."""
        frames = self._unfinished().feed(mono(samples), self.rate if rate is None else checked_rate(rate))
        self._hear(frames, last=False)
        return self._said("".join(self._search.settled[self._symbols_said :]))

    def finish(self) -> str:
        """End the recording."""
        self._hear(self._unfinished().finish(), last=True)
        self._stream = None
        return self._said(self._search.best().text[self._symbols_said :])

    def _unfinished(self) -> FrameStream:
        if self._stream is None:
            raise OptionError("this recording has been finished; call listen() again for the next")
        return self._stream

    @torch.inference_mode()
    def _hear(self, new: Array, last: bool) -> None:
        self._frame_count += len(new)
        frames = np.concatenate([self._frames, new])
        count = len(frames) if last else len(frames) // FRAMES_A_STEP * FRAMES_A_STEP
        self._frames = frames[count - FRAMES_A_STEP :]
        if count == FRAMES_A_STEP:
            return
        batch = Batch(Rows(frames[:count], np.array([count])), {})
        encoded = self._network.encoder(batch.inputs)
        steps = Ragged(encoded.steps.data[1:], encoded.steps.lengths - 1)
        if self._stack is not None:
            steps, self._state = self._stack(steps, self._state)
        outputs = self._network.head.predict(self._network.finish(steps, encoded), batch)
        arrays = {name: values.cpu().numpy() for name, values in outputs.items()}
        self._search.feed(self._task.shortlists(arrays, self._decoding))

    def _said(self, symbols: str) -> str:
        """With single spaces. A space at the end waits for the word after it."""
        symbols = symbols.rstrip(" ")
        self._symbols_said += len(symbols)
        text = " " * (self._words_said and symbols.startswith(" ")) + " ".join(symbols.split())
        self._words_said |= bool(text)
        return text
