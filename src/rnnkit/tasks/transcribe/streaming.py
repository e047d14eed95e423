"""Streaming transcription: decodes a recording while it arrives."""

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.errors import OptionError
from rnnkit.inputs.audio.features import BANDS, FRAMES_PER_STEP, FrameStream
from rnnkit.io.audio import checked_rate, mono
from rnnkit.tasks.backend import Backend, RecurrentState
from rnnkit.tasks.transcribe import TranscribeDecoding
from rnnkit.tasks.transcribe.task import Transcribe, Transcript, top_symbols


class StreamingTranscriber:
    """Transcribes one recording from chunks of any size, with the same result as `predict` on the whole.

    `feed` and `finish` return the text that has become final. Concatenated, their results equal `transcript.text`.
    """

    def __init__(self, task: Transcribe, backend: Backend, decoding: TranscribeDecoding) -> None:
        if not backend.causal:
            raise OptionError("this model needs the whole recording; train one with --no-bidirectional to listen")
        self.rate = task.preprocessor.rate
        self._task, self._backend, self._decoding = task, backend, decoding
        self._search = task.search(decoding, task.scorer(decoding))
        self._stream: FrameStream | None = FrameStream(self.rate, task.preprocessor.delay)
        self._pending_frames = np.empty((0, BANDS), np.float32)  # those that do not yet fill a time step
        self._state: RecurrentState | None = None
        self._frame_count = self._emitted_symbols = 0
        self._emitted_words = False

    @property
    def transcript(self) -> Transcript:
        """The best hypothesis so far, with the time of each word."""
        return self._task.transcript(self._search.best(), self._frame_count)

    def feed(self, samples: Array, rate: int | None = None) -> str:
        """Add samples of one or more channels, and return any newly final text. `rate` defaults to the model's."""
        frames = self._open_stream().feed(mono(samples), self.rate if rate is None else checked_rate(rate))
        self._process(frames, last=False)
        return self._emit("".join(self._search.committed[self._emitted_symbols :]))

    def finish(self) -> str:
        """End the recording, and return the rest of the text."""
        self._process(self._open_stream().finish(), last=True)
        self._stream = None
        return self._emit(self._search.best().text[self._emitted_symbols :])

    def _open_stream(self) -> FrameStream:
        if self._stream is None:
            raise OptionError("this recording has been finished; call listen() again for the next")
        return self._stream

    def _process(self, new: Array, last: bool) -> None:
        self._frame_count += len(new)
        frames = np.concatenate([self._pending_frames, new])
        count = len(frames) if last else len(frames) // FRAMES_PER_STEP * FRAMES_PER_STEP
        self._pending_frames = frames[count:]
        if count:
            output, self._state = self._backend.step(Rows(frames[:count], np.array([count])), self._state)
            top = top_symbols(output("log_probs"))
            self._search.feed(self._task.prune_symbols(top, self._decoding), sum(top["log_probs"][:, 0].tolist()))

    def _emit(self, symbols: str) -> str:
        """Format newly final symbols with single spaces. A trailing space is held back until the next word."""
        symbols = symbols.rstrip(" ")
        self._emitted_symbols += len(symbols)
        text = " " * (self._emitted_words and symbols.startswith(" ")) + " ".join(symbols.split())
        self._emitted_words |= bool(text)
        return text
