"""Media as frames: arrays with time on the first axis and channels on the last, computed once."""

import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.errors import DataError
from rnnkit.inputs.base import Preprocessor

if TYPE_CHECKING:
    from rnnkit.inputs.media import MediaFeatures
    from rnnkit.network.base import MediaEncoder

MOST_IN_MEMORY = 256 << 20
"""Bytes. A larger set of frames lies in a temporary file."""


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


class MediaPreprocessor(Preprocessor):
    """Turns each recording, series, image or video into an array of frames."""

    unit = "frame"
    default_options: ClassVar[dict[str, Any]]
    """The options that suit a model with one output per item or per frame. They were fitted on validation data."""
    default_schedule: ClassVar[dict[str, Any]]
    """The arguments of `tasks.base.schedule` that go with those."""

    @property
    @abstractmethod
    def channels(self) -> int:
        """The size of the last axis of a frame."""

    @abstractmethod
    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        """Build the module that turns frames into time steps of `size` numbers."""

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


def survey[T](inputs: Sequence[Any], look: Callable[[Any], T], count: int = 24) -> list[T]:
    """What `look` finds in some inputs from all over the set. Broken ones are passed over, unless all are."""
    found, errors = [], []
    for index in np.random.default_rng(0).permutation(len(inputs))[: 20 * count].tolist():
        try:
            found.append(look(inputs[index]))
        except DataError as error:
            errors.append(error)
        if len(found) == count:
            break
    if not found:
        raise DataError(f"none of the {len(errors):,} inputs tried can be read. For example, {errors[0]}")
    return found
