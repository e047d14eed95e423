"""Names of dinosaur genera, in `dinosaurs.txt`. The list is for play: it is neither complete nor a taxonomy."""

from importlib import resources


def dinosaur_names() -> list[str]:
    """Return the names of dinosaur genera, capitalised and in alphabetical order."""
    return resources.files(__package__).joinpath("dinosaurs.txt").read_text(encoding="utf-8").split()
