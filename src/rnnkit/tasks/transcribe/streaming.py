"""Transcribes a recording while it arrives."""

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.errors import OptionError
from rnnkit.inputs.audio.features import BANDS, FRAMES_A_STEP, AudioPreprocessor, FrameStream
from rnnkit.io.audio import checked_rate, mono
from rnnkit.tasks.backend import Backend, RecurrentState
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.task import Transcribe, Transcript, likeliest


class StreamingTranscriber:
    """Transcribes one recording from chunks of any size. The transcript is the one that `predict` gives for the whole.

    `feed` and `finish` return the text that has become final, so their returns add up to `transcript.text`.
    """

    def __init__(self, task: Transcribe, backend: Backend, decoding: TranscribeDecoding) -> None:
        if not backend.causal:
            raise OptionError("this model needs the whole recording; train one with --no-bidirectional to listen")
        assert isinstance(task.features.preprocessor, AudioPreprocessor)
        self.rate = task.features.preprocessor.rate
        self._task, self._backend, self._decoding = task, backend, decoding
        self._search = task.search(decoding, task.scorer(decoding))
        self._stream: FrameStream | None = FrameStream(self.rate)
        self._frames = np.empty((0, BANDS), np.float32)  # those that do not yet fill a time step
        self._state: RecurrentState | None = None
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

    def _hear(self, new: Array, last: bool) -> None:
        self._frame_count += len(new)
        frames = np.concatenate([self._frames, new])
        count = len(frames) if last else len(frames) // FRAMES_A_STEP * FRAMES_A_STEP
        self._frames = frames[count:]
        if count:
            output, self._state = self._backend.step(Rows(frames[:count], np.array([count])), self._state)
            self._search.feed(self._task.shortlists(likeliest(output("log_probs")), self._decoding))

    def _said(self, symbols: str) -> str:
        """With single spaces. A space at the end waits for the word after it."""
        symbols = symbols.rstrip(" ")
        self._symbols_said += len(symbols)
        text = " " * (self._words_said and symbols.startswith(" ")) + " ".join(symbols.split())
        self._words_said |= bool(text)
        return text
