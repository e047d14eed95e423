"""The commands. Their docstrings are their help."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import DecodingFlags, Files, ReadingFlags, Switch, TrainingFlags, given
from rnnkit.cli.vectors import write_vectors
from rnnkit.tasks import TASKS


def train(
    task: Annotated[str, Parameter(help=f"One of {', '.join(TASKS)}.")],
    data: str,
    /,
    *,
    output: Annotated[str, Parameter(alias="-o")],
    valid: str | None = None,
    start_from: str | None = None,
    quiet: Switch = False,
    options: TrainingFlags = None,
) -> None:
    """Train a model on your own file. An option that you leave out is chosen from the data.

    Args:
        data: The training file or folder.
        output: Where to save the model.
        valid: Validation data. Default: a seeded slice of DATA.
        start_from: A model to continue from. New words and labels are added.
        quiet: Print no progress.
    """
    from rnnkit.cli.training import train_and_save

    train_and_save(task, data, output, given(options), valid=valid, start_from=start_from, quiet=quiet)


def evaluate(
    model: str, data: str, /, *, json: Switch = False, decoding: DecodingFlags = None, reading: ReadingFlags = None
) -> None:
    """Score a model on labelled data.

    Args:
        model: The model file.
        data: A file in any format that the task trains on.
        json: Print one JSON object.
    """
    from rnnkit.cli import output

    scores = rnnkit.load(model).evaluate(data, **given(decoding), **given(reading))
    output.write([output.as_json(scores)] if json else output.score_lines(scores))


def predict(
    model: str,
    /,
    *files: Files,
    json: Switch = False,
    output: Annotated[str | None, Parameter(alias="-o")] = None,
    decoding: DecodingFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Print one result for each input, in order.

    Args:
        model: The model file.
        files: Text with an input a line, tables, CoNLL files or media. Default: standard input.
        json: Print one JSON object a line.
        output: A file to write instead. If it ends in .npy, an embed model's vectors as one matrix.
    """
    from rnnkit.cli.output import as_json, result_line, top_line, write
    from rnnkit.model import task_options
    from rnnkit.storage.outputs import FileKind, check_output, writing_whole

    options, loaded = given(decoding), rnnkit.load(model)
    chunks = loaded.task.read_inputs(files, loaded.read_options(**given(reading)))
    decoders = task_options(type(loaded.task), "decoding_class", options)  # opens the models that they name, once
    line: Callable[[Any], str] = top_line if "top" in options else partial(result_line, loaded.task)
    if json or (output or "").lower().endswith(".jsonl"):
        line = as_json
    if output is None:
        for inputs in chunks:
            write(map(line, loaded.predict(inputs, **decoders)))
        return
    as_matrix = output.lower().endswith(".npy")
    kind = FileKind.ARRAY if as_matrix else FileKind.TEXT
    sources = ["/dev/stdin" if file == "-" else file for file in files or "-"]
    sources += [model, *(value for value in options.values() if isinstance(value, str))]
    check_output(output, kind, inputs=sources, training_data=loaded.history.sources)

    def results() -> Iterator[list[Any]]:
        for inputs in chunks:
            if media := list(filter(None, map(loaded.task.input_path, inputs))):
                check_output(output, kind, inputs=media)
            yield loaded.predict(inputs, **decoders)

    with writing_whole(output) as file:
        if as_matrix:
            write_vectors(file, loaded.task, results())
            return
        for number, chunk in enumerate(results()):
            content = "".join(f"{line(result)}\n" for result in chunk).encode()
            if number == 0:  # refuse now, and not only when all the work is done
                check_output(output, kind, content)
            file.write(content)


def info(model: str, /) -> None:
    """Show a model's task, sizes, options and training history.

    Args:
        model: The model file.
    """
    from rnnkit.cli import output
    from rnnkit.saved import SavedModel

    output.write(output.info_lines(SavedModel.read(model)[0]))


def inspect(
    model: str, data: str, /, *, output: Annotated[str, Parameter(alias="-o")], reading: ReadingFlags = None
) -> None:
    """Write an HTML page of a model's learning curves, gradients, gates and errors.

    Args:
        model: The model file.
        data: Labelled data, in any format that the task trains on.
        output: Where to write the page.
    """
    from rnnkit.io.messages import say
    from rnnkit.storage.outputs import FileKind, check_output

    check_output(output, FileKind.REPORT, inputs=[model, data])
    rnnkit.inspect(rnnkit.load(model), data, **given(reading)).save(output)
    say(f"saved {output}")
