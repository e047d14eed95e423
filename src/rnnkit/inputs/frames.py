"""Preprocessing and storage of media frames: arrays with time on the first axis and channels on the last."""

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

_MAX_BYTES_IN_MEMORY = 256 << 20
"""Frames beyond this total size are stored in a memory-mapped temporary file."""


class FrameStore(Rows, Sequence[Array]):
    """The concatenated frames of many items, in memory or, if they are large, in a memory-mapped temporary file."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, item: Any) -> Any:
        return self.values[self.starts[item] :][: self.lengths[item]]

    @classmethod
    def collect(cls, items: Iterable[Array | None]) -> Self:
        """Concatenate arrays that differ only in their first axis. None stands for an item with no frames."""
        lengths: list[int] = []

        def arrays() -> Iterator[Array]:
            for frames in items:
                lengths.append(0 if frames is None else len(frames))
                if frames is not None:
                    yield frames

        held, size, rest = [], 0, arrays()
        for frames in rest:
            held.append(frames)
            if (size := size + frames.nbytes) > _MAX_BYTES_IN_MEMORY:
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
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields that a training option of the same name sets."""
    default_options: ClassVar[dict[str, Any]]
    """Default hyperparameters for classifying or tagging this kind of media, tuned on validation data."""
    default_schedule: ClassVar[dict[str, Any]]
    """Arguments of `tasks.defaults.schedule`, which sets the default batch size and epochs for this media."""

    @property
    @abstractmethod
    def channels(self) -> int:
        """The size of the last axis of a frame."""

    @abstractmethod
    def encoder(self, features: MediaFeatures, size: int) -> MediaEncoder:
        """Build the module that turns frames into one vector of `size` dimensions per time step."""

    @classmethod
    @abstractmethod
    def fit(cls, inputs: Sequence[Any]) -> Self:
        """Create a preprocessor whose settings suit these inputs, some of which may be unreadable."""

    @abstractmethod
    def frames(self, input: Any) -> Array:
        """Convert one input to (frames, ..., channels). An unreadable input raises a DataError that names it."""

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


def sample_inputs[T](inputs: Sequence[Any], read: Callable[[Any], T], count: int = 24) -> list[T]:
    """Apply `read` to a fixed random sample of `count` inputs. Unreadable ones are skipped, unless all are."""
    found, errors = [], []
    for index in np.random.default_rng(0).permutation(len(inputs))[: 20 * count].tolist():
        try:
            found.append(read(inputs[index]))
        except DataError as error:
            errors.append(error)
        if len(found) == count:
            break
    if not found:
        raise DataError(f"none of the {len(errors):,} inputs tried can be read. For example, {errors[0]}")
    return found
