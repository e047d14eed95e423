"""The documentation's Python examples run, each page's in order and in one namespace."""

import re
import runpy
from pathlib import Path

import pytest

import rnnkit

_MAX_EPOCHS = 2  # on a page whose examples assert nothing, and so need only run
ROOT = Path(__file__).parent.parent
PAGES = [
    str(page.relative_to(ROOT))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def _examples_of(page: str) -> str:
    """Blank lines stand in for the prose, so that a traceback gives the page's own line numbers."""
    source, text = "", (ROOT / page).read_text("utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    return source


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    def train_briefly(*args, epochs=_MAX_EPOCHS, **options):
        return train(*args, epochs=min(epochs, _MAX_EPOCHS), **options)

    train = rnnkit.train
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{Path(page).stem}_examples.py"
    script.write_text(source := _examples_of(page), "utf-8")
    assert source, f"{page} has no Python examples"
    if "assert" not in source:
        monkeypatch.setattr(rnnkit, "train", train_briefly)
    runpy.run_path(str(script), run_name="__main__")


def test_the_tutorial_agrees_with_the_compiled_gradients(capsys):
    runpy.run_path(str(ROOT / "examples" / "numpy_rnn.py"), run_name="__main__")
    assert capsys.readouterr().out.count("agrees") == 10
