"""What every kind of input provides: a splitter that cuts an input into steps, and features that number the steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from rnnkit.data.examples import Kind
from rnnkit.features.batch import Inputs, State


class Stored(ABC):
    """Something that a model file keeps. `unpack` finds its class again by name, among those that are imported."""

    _classes: ClassVar[dict[str, type["Stored"]]] = {}

    def __init_subclass__(cls) -> None:
        Stored._classes[cls.__name__] = cls

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: State) -> Self: ...

    def pack(self) -> State:
        return {"class": type(self).__name__, "state": self.state()}

    @classmethod
    def unpack(cls, packed: State) -> Self:
        found = Stored._classes[packed["class"]]
        if not issubclass(found, cls):
            raise TypeError(f"{found.__name__} is no {cls.__name__}")
        return found.from_state(packed["state"])


class Splitter(Stored):
    """Cuts inputs into steps: text into tokens, media into frames."""

    kind: Kind
    unit: str
    """What a step is called."""

    @abstractmethod
    def split_all(self, inputs: Sequence[Any], broken: dict[int, str] | None = None) -> Sequence[Any]:
        """The steps of each input. One that cannot be read is an error or, given `broken`, is entered there."""

    def extended(self, inputs: Sequence[Any]) -> Self:
        """The splitter for a model that goes on to learn from these inputs."""
        return self


class Features(Stored):
    """What training has learned about its inputs, such as a vocabulary or a scale."""

    @property
    @abstractmethod
    def splitter(self) -> Splitter: ...

    @abstractmethod
    def encode(self, steps: Sequence[Any]) -> Inputs:
        """The splitter's steps as this kind of input's encoder reads them."""
