"""Media as frames: arrays with time on the first axis and channels on the last, computed once."""

import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from rnnkit.errors import DataError
from rnnkit.features.base import Features, Splitter
from rnnkit.features.batch import Array, Rows, State

MOST_IN_MEMORY = 256 << 20
"""Bytes. A larger set of frames lies in a temporary file."""

_VALUES_AT_ONCE = 4 << 20


class FrameStore(Rows, Sequence[Array]):
    """The frames of many items, end to end: in memory or, if they are many, mapped from a file with no name."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, item: Any) -> Any:
        return self.values[self.starts[item] :][: self.lengths[item]]

    @classmethod
    def collect(cls, items: Iterable[Array | None]) -> Self:
        """The arrays have one type, and one shape but for their first axis. None stands for no frames."""
        lengths: list[int] = []

        def arrays() -> Iterator[Array]:
            for frames in items:
                lengths.append(0 if frames is None else len(frames))
                if frames is not None:
                    yield frames

        held, size, rest = [], 0, arrays()
        for frames in rest:
            held.append(frames)
            if (size := size + frames.nbytes) > MOST_IN_MEMORY:
                return cls(_mapped(chain(held, rest), frames), np.array(lengths, np.int64))
        return cls(np.concatenate(held) if held else np.empty((0, 0), np.float32), np.array(lengths, np.int64))


def _mapped(arrays: Iterable[Array], like: Array) -> Array:
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(frames.tobytes() for frames in arrays)
            file.flush()
            return np.asarray(np.memmap(file, like.dtype, "r+")).reshape(-1, *like.shape[1:])
    except OSError as error:
        raise DataError(
            f"the frames cannot be kept in {tempfile.gettempdir()} ({error.strerror}); name another folder in TMPDIR"
        ) from error


class Framer(Splitter):
    unit = "frame"

    @classmethod
    @abstractmethod
    def fit(cls, inputs: Sequence[Any]) -> Self:
        """The settings that suit these inputs, some of which may be broken."""

    @abstractmethod
    def frames(self, input: Any) -> Array:
        """(steps, ..., channels). An input that cannot be read raises a DataError that names it."""

    def split_all(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> FrameStore:
        def frames(number: int, input: Any) -> Array | None:
            try:
                return self.frames(input)
            except DataError as error:
                if broken is None:
                    raise
                broken[number] = str(error)
                return None

        return FrameStore.collect(frames(*each) for each in enumerate(inputs))


@dataclass(frozen=True)
class FrameFeatures(Features):
    """Frames as they are, and the scale of each channel in training, which the encoder applies."""

    framer: Framer
    mean: Array
    deviation: Array
    """1 for a channel that never changes."""
    gaps: bool
    """Whether training had missing values."""

    @classmethod
    def fit(cls, framer: Framer, steps: Sequence[Array]) -> Self:
        values = _stored(steps).values
        rows = values.reshape(-1, values.shape[-1])
        parts = np.array_split(rows, rows.size // _VALUES_AT_ONCE + 1)
        counts = sum((~np.isnan(part)).sum(0) for part in parts)
        mean = sum(np.nansum(part, 0, np.float64) for part in parts) / np.maximum(counts, 1)
        deviation = np.sqrt(sum(np.nansum((part - mean) ** 2, 0) for part in parts) / np.maximum(counts, 1))
        deviation = np.where(deviation > 1e-7 * np.abs(mean) + 1e-30, deviation, 1)
        return cls(framer, mean.astype(np.float32), deviation.astype(np.float32), bool(np.any(counts < len(rows))))

    @property
    def splitter(self) -> Framer:
        return self.framer

    def encode(self, steps: Sequence[Array]) -> Rows:
        return _stored(steps)

    def state(self) -> State:
        return vars(self) | {"framer": self.framer.pack()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(Framer.unpack(state["framer"]), state["mean"], state["deviation"], state["gaps"])


def _stored(steps: Sequence[Array]) -> FrameStore:
    return steps if isinstance(steps, FrameStore) else FrameStore.collect(steps)
