"""The commands that train, run and convert a model. Their docstrings are their `--help` texts."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import (
    DecodingFlags,
    Files,
    OptionalOutput,
    Output,
    ReadingFlags,
    SamplingFlags,
    Switch,
    TrainingFlags,
    given,
)
from rnnkit.cli.vectors import write_vectors
from rnnkit.tasks import TASKS

if TYPE_CHECKING:
    from rnnkit.tasks.base import AnyTask


def train(
    task: Annotated[str, Parameter(help=f"One of {', '.join(TASKS)}.")],
    data: str,
    /,
    *,
    output: Output,
    valid: str | None = None,
    start_from: str | None = None,
    quiet: Switch = False,
    options: TrainingFlags = None,
) -> None:
    """Train a model on your own file. An option that you leave out is chosen from the data.

    Args:
        data: The training file or folder.
        output: Where to save the model.
        valid: Validation data. Default: a random part of DATA, chosen by --seed, or its end for forecast.
        start_from: A model to continue from. New words and labels are added.
        quiet: Print no progress.
    """
    from rnnkit.cli.training import train_and_save

    train_and_save(task, data, output, given(options), valid, start_from, quiet)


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
    output: OptionalOutput = None,
    decoding: DecodingFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Print one result for each input, in order.

    Args:
        model: The model file.
        files: Text with one input per line, tables, CoNLL files or media. Default: standard input.
        json: Print one JSON object per line.
        output: Write to this file. A .csv, .tsv, .jsonl or .parquet file gets the input's columns and the results. A
            .npy file gets an embed model's vectors as one matrix, and a .png file a plot of forecasts.
    """
    from rnnkit.cli.output import as_json, result_line, top_line, write
    from rnnkit.cli.tables import output_kind, table_lines, with_results
    from rnnkit.io.writing import WRITERS
    from rnnkit.model import task_options
    from rnnkit.storage.outputs import atomic_writer, check_output

    options, loaded = given(decoding), rnnkit.load(model)
    chunks = _noting_letters(loaded.task, loaded.task.read_inputs(files, loaded.read_options(**given(reading))))
    decoding_options = task_options(type(loaded.task), "decoding_class", options)  # loads any named model once
    decoding_options |= given(reading)
    line: Callable[[Any], str] = (
        as_json if json else top_line if "top" in options else partial(result_line, loaded.task)
    )

    def lines(number: int, inputs: list[Any], results: list[Any]) -> Iterable[str]:
        return (None if json else table_lines(loaded.task, inputs, results, header=not number)) or map(line, results)

    if output is None:
        for number, inputs in enumerate(chunks):
            write(lines(number, inputs, loaded.predict(inputs, **decoding_options)))
        return
    suffix = "" if json else Path(output).suffix.lower()
    kind = output_kind(output, suffix)
    sources = ["/dev/stdin" if file == "-" else file for file in files or "-"]
    sources += [model, *(value for value in options.values() if isinstance(value, str))]
    check_output(output, kind, inputs=sources, training_data=loaded.history.sources)

    def results() -> Iterator[tuple[list[Any], list[Any]]]:
        for inputs in chunks:
            if media := list(filter(None, map(loaded.task.input_path, inputs))):
                check_output(output, kind, inputs=media)
            yield inputs, loaded.predict(inputs, **decoding_options)

    with atomic_writer(output) as file:
        if suffix == ".npy":
            write_vectors(file, loaded.task, (chunk for _, chunk in results()))
        elif suffix == ".png":
            file.write(loaded.task.picture(*next(results(), ([], []))))
        elif suffix in WRITERS:
            WRITERS[suffix](file, (with_results(loaded.task, *each, "top" in options) for each in results()))
        else:
            for number, each in enumerate(results()):
                content = "".join(f"{text}\n" for text in lines(number, *each)).encode()
                if number == 0:  # refuse early, before the remaining predictions
                    check_output(output, kind, content)
                file.write(content)


def _noting_letters(task: AnyTask, chunks: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Yield the chunks of inputs, and say so if the model does not know the letters of the first."""
    from rnnkit.io.messages import say
    from rnnkit.tasks.letters import unknown_letters_note

    for number, inputs in enumerate(chunks):
        if not number and (note := unknown_letters_note(task, inputs)):
            say(note)
        yield inputs


def info(model: str, /) -> None:
    """Show a model's task, sizes, options and training history.

    Args:
        model: The model file.
    """
    from rnnkit.cli import output
    from rnnkit.saved import SavedModel

    output.write(output.info_lines(SavedModel.read(model)[0]))


def inspect(model: str, data: str, /, *, output: Output, reading: ReadingFlags = None) -> None:
    """Write an HTML page of a model's learning curves, gradients, gates and errors.

    Args:
        model: The model file.
        data: Labelled data, in any format that the task trains on.
        output: Where to write the page.
    """
    with _saving(output, "REPORT", model, data):
        rnnkit.inspect(rnnkit.load(model), data, **given(reading)).save(output)


def listen(
    model: str, file: str = "-", /, *, rate: int | None = None, json: Switch = False, decoding: DecodingFlags = None
) -> None:
    """Transcribe one recording as it arrives. The model must have been trained with --no-bidirectional.

    Args:
        model: The model file.
        file: A recording. Default: a WAV stream on standard input.
        rate: Read raw mono 16-bit audio without a header, at this many samples per second.
        json: Print one JSON object at the end, with the time of each word.
    """
    from rnnkit.cli import output
    from rnnkit.io.audio import stream_audio
    from rnnkit.io.examples import printable

    def echo(text: str) -> None:
        if text and not json:
            print(printable(text), end="", flush=True)

    transcriber = rnnkit.load(model).listen(**given(decoding))
    try:
        for chunk in stream_audio(sys.stdin.fileno() if file == "-" else Path(file), rate):
            echo(transcriber.feed(*chunk))
    except KeyboardInterrupt:
        pass  # Ctrl-C is how a recording from a microphone ends
    echo(transcriber.finish())
    output.write([output.as_json(transcriber.transcript) if json else ""])


def sample(model: str, /, *, output: OptionalOutput = None, options: SamplingFlags = None) -> None:
    """Print new text or music: by default 10 items of up to 200 tokens, or one piece of 200 notes.

    Args:
        model: The model file.
        output: Write to this file. For music, solo.mid also gives a picture, solo.png; -n numbers the files.
    """
    from rnnkit.cli.output import write
    from rnnkit.io.messages import say
    from rnnkit.storage.outputs import check_output, kind_of, write_atomically

    loaded: Any = rnnkit.load(model)
    settings = getattr(loaded.task, "command_sampling", {}) | given(options)
    samples = loaded.sample(**settings)
    if output is None:
        write(loaded.task.sample_lines(samples))
        if loaded.task.sampling_hint:
            say(loaded.task.sampling_hint)
        return
    files, inputs = loaded.task.sample_files(samples, Path(output).expanduser()), [model, settings.get("prefix")]
    for path, content in files.items():  # no file is written unless all can be
        check_output(path, kind_of(content), content, inputs=inputs, training_data=loaded.history.sources)
    for path, content in files.items():
        write_atomically(path, content)
        say(f"saved {path}")


def export(model: str, /, *, output: Output, int8: Switch = False) -> None:
    """Write a model as one ONNX file, which runs without PyTorch.

    Args:
        model: The model file.
        output: Where to write the ONNX file.
        int8: Quantize the weight matrices to int8.
    """
    with _saving(output, "ONNX", model):
        loaded = rnnkit.load(model)
        (loaded.quantize() if int8 else loaded).export(output)


def quantize(model: str, /, *, output: Output) -> None:
    """Write a copy of a model that is stored and run in int8.

    Args:
        model: The model file.
        output: Where to save the copy.
    """
    with _saving(output, "MODEL", model):
        rnnkit.load(model).quantize().save(output)


@contextmanager
def _saving(output: str, kind: Literal["REPORT", "ONNX", "MODEL"], *inputs: str) -> Iterator[None]:
    """Context manager: first check that `output` may be written, and on success print that it was saved."""
    from rnnkit.io.messages import say
    from rnnkit.storage.outputs import FileKind, check_output

    check_output(output, FileKind[kind], inputs=inputs)
    yield
    say(f"saved {output}")
