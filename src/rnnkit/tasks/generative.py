"""The base class of the tasks that model the probability of a sequence, and can therefore sample."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rnnkit.options import Options, Sampling
from rnnkit.tasks.backend import Backend
from rnnkit.tasks.base import Task
from rnnkit.tasks.display import Block, Excerpt


@dataclass(slots=True)
class Likelihood:
    """How probable a model finds a text or a piece of music."""

    log_prob: float
    """The log probability of the whole input, in nats. For a text, it includes the end symbol."""
    length: int
    """The number of tokens or notes scored. A word that is spelled in characters counts once."""


class GenerativeTask[Example, O: Options, Sample](Task[Example, Likelihood, O]):
    """Base class of the autoregressive tasks, `lm` and `music`, which score unlabelled sequences and sample them."""

    metric = "nll"
    lower_is_better = True
    command_sampling: ClassVar[Mapping[str, Any]] = {}
    """Default sampling options of the command `rnnkit sample`, where they differ from those of `Model.sample`."""
    sampling_hint: ClassVar[str] = ""
    """A tip that `rnnkit sample` prints on standard error after the samples, or "" for none."""

    @staticmethod
    def input_of(example: Example) -> Example:
        return example

    def printed(self, result: Likelihood) -> list[str]:
        return [f"{result.log_prob:.4f}"]

    def display(self, example: Example, result: Likelihood) -> list[Block]:
        return [Excerpt(example)]

    @abstractmethod
    def sampler(self, backend: Backend) -> Callable[[Sampling], list[Sample]]:
        """Create the function that draws samples. The model keeps it for later calls."""

    @abstractmethod
    def sample_lines(self, samples: Sequence[Sample]) -> Iterable[str]:
        """The lines that `rnnkit sample` prints."""

    def sample_files(self, samples: Sequence[Sample], path: Path) -> dict[Path, bytes]:
        """Return the path and content of each file that `rnnkit sample -o PATH` writes."""
        return {path: "".join(f"{line}\n" for line in self.sample_lines(samples)).encode(errors="backslashreplace")}
