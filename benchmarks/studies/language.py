"""Language models."""

from typing import Any

from benchmarks.studies.run import Run


def shakespeare(run: Run) -> dict[str, Any]:
    """A character model of tinyshakespeare, trained for one minute. `--set cell=NAME` compares the cells."""
    folder = run.data / "tinyshakespeare"
    options = {"stream": True, "unit": "char", "minutes": 1}
    model = run.train("lm", folder / "train.txt.gz", valid=folder / "valid.txt", quiet=True, **options)
    return {
        "hidden": model.options.hidden,
        "weights": sum(weight.numel() for weight in model.network.parameters()),
        "updates": model.history.epochs[-1].updates,
        **{part: model.evaluate(folder / f"{part}.txt")["bits_per_token"] for part in ("valid", "test")},
    }
