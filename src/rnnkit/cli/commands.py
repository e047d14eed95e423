"""The commands. Their docstrings are their help."""

import sys
from typing import Annotated

from cyclopts import Parameter

import rnnkit
from rnnkit.cli.flags import ReadingFlags, Switch, TrainingFlags, given


def train(
    task: str,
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
        task: tag, classify, regress, keywords or lm.
        data: The training file or folder.
        output: Where to save the model.
        valid: Validation data. Default: a seeded slice of DATA.
        start_from: A model to continue from. New words and labels are added.
        quiet: Print no progress.
    """
    from rnnkit.data.modelfile import check_writable

    settings = given(options)
    check_writable(output, protect=[path for path in (data, valid, settings.get("vectors")) if path])
    rnnkit.train(task, data, valid=valid, start_from=start_from, quiet=quiet, **settings).save(output)
    if not quiet:
        print(f"saved {output}", file=sys.stderr)


def evaluate(model: str, data: str, /, *, json: Switch = False, reading: ReadingFlags = None) -> None:
    """Score a model on labelled data.

    Args:
        model: The model file.
        data: A file in any format that the task trains on.
        json: Print one JSON object.
    """
    from rnnkit.cli import output

    scores = rnnkit.load(model).evaluate(data, **given(reading))
    output.write([output.as_json(scores)] if json else output.score_lines(scores))


def predict(
    model: str,
    /,
    *files: Annotated[str, Parameter(allow_leading_hyphen=False)],
    json: Switch = False,
    top: int | None = None,
    reading: ReadingFlags = None,
) -> None:
    """Print one result for each input, in order.

    Args:
        model: The model file.
        files: Text with an input a line, tables or CoNLL files. Default: standard input.
        json: Print one JSON object a line.
        top: Give the probabilities of this many classes.
    """
    from rnnkit.cli import output
    from rnnkit.data.examples import ReadOptions
    from rnnkit.data.inputs import read_inputs

    loaded = rnnkit.load(model)
    for inputs in read_inputs(files, ReadOptions(**given(reading))):
        results = loaded.predict(inputs, top=top)
        output.write(map(output.as_json if json else output.top_line if top else output.result_line, results))


def sample(
    model: str,
    /,
    *,
    n: Annotated[int, Parameter(name="-n")] = 10,
    prefix: str = "",
    length: int = 200,
    temperature: float = 1.0,
    seed: int | None = None,
) -> None:
    """Print new text from a language model.

    Args:
        model: The model file.
        n: How many items.
        prefix: Text that each starts with.
        length: The most tokens to add.
        temperature: Below 1 is safer, above 1 more adventurous.
        seed: Makes the samples repeatable.
    """
    from rnnkit.cli import output

    items = rnnkit.load(model).sample(n, prefix=prefix, length=length, temperature=temperature, seed=seed)
    output.write(map(output.printable, items))


def info(model: str, /) -> None:
    """Show a model's task, sizes, options and training history.

    Args:
        model: The model file.
    """
    from rnnkit.cli import output
    from rnnkit.training.saved import Saved

    output.write(output.info_lines(Saved.read(model)))
