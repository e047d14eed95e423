"""The commands. Their docstrings are their help."""

import sys
from typing import Annotated

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import DecodingFlags, ReadingFlags, Switch, TrainingFlags, given


def train(
    task: str,
    data: str,
    /,
    *,
    output: Annotated[str, Parameter(alias="-o")],
    valid: str | None = None,
    start_from: str | None = None,
    transcriber: str | None = None,
    quiet: Switch = False,
    options: TrainingFlags = None,
) -> None:
    """Train a model on your own file. An option that you leave out is chosen from the data.

    Args:
        task: tag, classify, regress, keywords, lm, translate, embed, answer, transcribe or music.
        data: The training file or folder.
        output: Where to save the model.
        valid: Validation data. Default: a seeded slice of DATA.
        start_from: A model to continue from. New words and labels are added.
        transcriber: For answer: a transcribe model that turns spoken passages into text.
        quiet: Print no progress.
    """
    from rnnkit.data.modelfile import check_writable

    settings = given(options)
    check_writable(output, protect=[path for path in (data, valid, settings.get("vectors")) if path])
    rnnkit.train(task, data, valid=valid, start_from=start_from, transcriber=transcriber, quiet=quiet, **settings).save(
        output
    )
    if not quiet:
        print(f"saved {output}", file=sys.stderr)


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
    *files: Annotated[str, Parameter(allow_leading_hyphen=False)],
    json: Switch = False,
    decoding: DecodingFlags = None,
    reading: ReadingFlags = None,
) -> None:
    """Print one result for each input, in order.

    Args:
        model: The model file.
        files: Text with an input a line, tables or CoNLL files. Default: standard input.
        json: Print one JSON object a line.
    """
    from rnnkit.cli import output

    loaded = rnnkit.load(model)
    options = given(decoding)
    line = output.as_json if json else output.top_line if "top" in options else output.result_line
    for inputs in loaded.task.read_inputs(files, loaded.read_options(**given(reading))):
        output.write(map(line, loaded.predict(inputs, **options)))


def info(model: str, /) -> None:
    """Show a model's task, sizes, options and training history.

    Args:
        model: The model file.
    """
    from rnnkit.cli import output
    from rnnkit.training.saved import Saved

    output.write(output.info_lines(Saved.read(model)))


def inspect(
    model: str, data: str, /, *, output: Annotated[str, Parameter(alias="-o")], reading: ReadingFlags = None
) -> None:
    """Write an HTML page of a model's learning curves, gradients, gates and errors.

    Args:
        model: The model file.
        data: Labelled data, in any format that the task trains on.
        output: Where to write the page.
    """
    from rnnkit.data.modelfile import check_writable

    check_writable(output, protect=[model, data])
    rnnkit.inspect(rnnkit.load(model), data, **given(reading)).save(output)
    print(f"saved {output}", file=sys.stderr)
