"""The public function `train`, with overloads that tell type checkers the result type of each task."""

from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from rnnkit.errors import OptionError
from rnnkit.io.examples import Source
from rnnkit.io.messages import say
from rnnkit.model import Model, as_model, require_torch, task_options
from rnnkit.saved import SavedModel
from rnnkit.signatures import TrainingArguments
from rnnkit.storage.history import WARNING
from rnnkit.storage.outputs import fingerprints
from rnnkit.tasks import task_named
from rnnkit.tasks.base import AnyTask, Task

if TYPE_CHECKING:
    from rnnkit.tasks.answer.task import Answer
    from rnnkit.tasks.classify.task import Classify
    from rnnkit.tasks.embed.task import Embed
    from rnnkit.tasks.forecast.task import Forecaster
    from rnnkit.tasks.keywords.task import Keywords
    from rnnkit.tasks.lm.task import LanguageModel
    from rnnkit.tasks.music.task import Music
    from rnnkit.tasks.regress.task import Regress
    from rnnkit.tasks.tag.task import Tag
    from rnnkit.tasks.transcribe.task import Transcribe
    from rnnkit.tasks.translate.task import Translate


@overload
def train(task: Literal["tag"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Tag]: ...
@overload
def train(task: Literal["classify"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Classify]: ...
@overload
def train(task: Literal["regress"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Regress]: ...
@overload
def train(task: Literal["forecast"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Forecaster]: ...
@overload
def train(task: Literal["keywords"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Keywords]: ...
@overload
def train(task: Literal["lm"], data: Source, **options: Unpack[TrainingArguments]) -> Model[LanguageModel]: ...
@overload
def train(task: Literal["translate"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Translate]: ...
@overload
def train(task: Literal["embed"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Embed]: ...
@overload
def train(task: Literal["answer"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Answer]: ...
@overload
def train(task: Literal["transcribe"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Transcribe]: ...
@overload
def train(task: Literal["music"], data: Source, **options: Unpack[TrainingArguments]) -> Model[Music]: ...
@overload
def train(task: str, data: Source, **options: Unpack[TrainingArguments]) -> Model: ...
@overload
def train[T: AnyTask](task: type[T], data: Source, **options: Unpack[TrainingArguments]) -> Model[T]: ...
def train(task: str | type[AnyTask], data: Source, **options: Unpack[TrainingArguments]) -> Model[Any]:
    """Train a model on a file, a folder or examples in memory.

    Args:
        task: The name of a built-in task, or your own subclass of `rnnkit.tasks.base.Task`.
        valid: Validation data. By default it is a seeded split of `data`.
        cell: The name of a built-in cell, or a `Cell` class.
        start_from: A model to fine-tune, which is left unchanged. New words and labels are added.
        quiet: Print no progress on standard error.
        options: The other options are the flags of `rnnkit train`. Those left out are chosen from the data.
    """
    model = train_model(task, data, dict(options))
    advise(model, bool(options.get("quiet")))
    return model


def advise(model: Model[Any], quiet: bool) -> None:
    """Print the advice on a finished run, if it has any. Only the first of several processes prints."""
    from rnnkit.training.distributed import rank_and_size

    advice = model.history.advice
    if advice and (advice.startswith(WARNING) or not quiet) and rank_and_size()[0] == 0:
        say(advice)


def train_model(task: str | type[AnyTask], data: Source, values: dict[str, Any]) -> Model[Any]:
    """Do all that `train` does except to print its last line, so that the command can save the model first."""
    require_torch("training")
    from rnnkit.backends.build import cell_name
    from rnnkit.network.devices import float32_by_default
    from rnnkit.training.progress import Progress
    from rnnkit.training.run import run

    task_class = task if isinstance(task, type) and issubclass(task, Task) else task_named(task)
    if missing := sorted(task_class.__abstractmethods__ | ({"name"} - set(dir(task_class)))):
        raise OptionError(f"the task {task_class.__name__} must define {', '.join(missing)}")
    valid, start_from, quiet = (values.pop(name, None) for name in ("valid", "start_from", "quiet"))
    cell = values["cell"] if callable(values.get("cell")) else None
    overrides = task_options(task_class, "options_class", values | {"cell": cell_name(cell)} if cell else values)
    classes = {"cell": cell, "task": None if isinstance(task, str) else task_class}
    initial = None if start_from is None else as_model(start_from, "start_from", **classes).trained()
    with float32_by_default():
        trained = run(task_class, data, valid, overrides, cell, initial, Progress(bool(quiet)))
    trained.history.sources = fingerprints([data, valid])
    saved = SavedModel(task_class.name, trained.task, trained.options, trained.history, weights={}, int8=False)
    return Model.in_pytorch(saved, trained.cell, trained.network)
