"""The command that finds anomalies with a forecaster."""

from pathlib import Path

import rnnkit
from rnnkit.cli.flags import OptionalOutput, ReadingFlags, Switch, given


def anomalies(
    model: str, data: str, /, *, json: Switch = False, output: OptionalOutput = None, reading: ReadingFlags = None
) -> None:
    """List the spans of each series that lie far from what a forecaster expected from their past.

    Args:
        model: The file of a model for forecast.
        data: A table of series.
        json: Print one JSON object for each series, with the score of every time.
        output: Also write every score to this .csv, .tsv, .jsonl or .parquet file, or a plot to a .png file.
    """
    from rnnkit.cli.output import as_json, write
    from rnnkit.cli.tables import output_kind, with_results
    from rnnkit.io.examples import printable
    from rnnkit.io.messages import say
    from rnnkit.io.values import cell_text
    from rnnkit.io.writing import WRITERS
    from rnnkit.storage.outputs import atomic_writer, check_output

    loaded, suffix = rnnkit.load(model), Path(output or "").suffix.lower()
    loaded.anomalies([])  # a model for another task is refused before anything is read
    if output is not None:
        if suffix not in (*WRITERS, ".png"):
            raise rnnkit.OptionError(f"-o {output}: expected a name that ends in {', '.join(WRITERS)} or .png")
        check_output(output, output_kind(output, suffix), inputs=[model, data], training_data=loaded.history.sources)
    inputs = loaded.task.table_inputs(data, loaded.read_options(**given(reading)))
    results = loaded.anomalies(inputs)
    if output is not None:
        with atomic_writer(output) as file:
            if suffix in WRITERS:
                WRITERS[suffix](file, [with_results(loaded.task, inputs, results, probabilities=False)])
            else:
                file.write(loaded.task.picture(inputs, results))
    if json:
        write(map(as_json, results))
        return
    rows = [(each.id, span.start, span.end, f"{span.score:.1f}") for each in results for span in each.spans]
    header = [("id", "start", "end", "score")] * bool(rows)
    write("\t".join(printable(cell_text(cell)) for cell in row) for row in header + rows)
    say(f"{len(rows):,} span(s) stand out in {len(results):,} series")
