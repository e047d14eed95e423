"""The page in headless Chromium."""

import shutil

import numpy as np
import pytest
from toy_tasks import DATA, SMALL

import rnnkit

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = ["</script><script>document.title='ran'</script>", "<img/src=x>", '"><b>&amp;', "{{7*7}}", "<!--", "北京"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards checks that it raised no error and asked for nothing but itself."""
    page, path, problems, requests = browser.new_page(), tmp_path / "report.html", [], set()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.add(request.url))

    def show(report):
        report.save(path)
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert (problems, requests) == ([], {path.as_uri()})


def test_the_text_is_coloured_by_the_chosen_unit(show):
    report = rnnkit.inspect(rnnkit.train("tag", DATA["tag"], cell="lstm", **SMALL), DATA["tag"])
    page, spans = show(report), "#texts span"
    assert page.locator(spans).all_text_contents() == [token for item in report.activations for token in item.tokens]
    page.select_option("#layer", "layer 1 backward")
    for name in ("forget", "state c"):
        values = np.concatenate([item.values["layer 1 backward"][name] for item in report.activations])
        page.select_option("#value", name)
        for unit, expected in (("4", values[:, 4]), ("mean", values.mean(axis=1))):
            page.select_option("#unit", unit)
            shown = page.eval_on_selector_all(spans, "all => all.map(span => +span.title)")
            np.testing.assert_allclose(shown, expected, atol=0.006 + np.abs(values).max() / 250)
    assert len(set(page.eval_on_selector_all(spans, "all => all.map(span => span.style.backgroundColor)"))) > 5
    page.click("#units", position={"x": 5, "y": 5})
    variances = values.var(axis=0)  # the top row is the unit that varies most, to within the page's rounding
    assert variances[int(page.input_value("#unit"))] == pytest.approx(variances.max(), rel=0.02)


@pytest.mark.parametrize("task", DATA)
def test_users_text_stays_text(show, task):
    def examples(shift):
        pairs = zip(MARKUP, MARKUP[shift:] + MARKUP[:shift], strict=True)
        return [
            {
                "tag": ([word, "a\u202eb"], [label, label]),
                "classify": (f"{word} a\u202eb", label),
                "regress": (f"{word} a\u202eb", len(label)),
                "keywords": (f"{word} a\u202eb", [label]),
                "lm": f"{word} a\u202eb",
            }[task]
            for word, label in pairs
        ]

    page = show(rnnkit.inspect(rnnkit.train(task, examples(0) * 4, **SMALL | {"epochs": 8}), examples(1)))
    assert page.title() == f"rnnkit report: {task}"
    assert (page.locator("script").count(), page.locator("img, b").count()) == (2, 0)
    for section in ("#texts", "#mistakes"):
        text = page.text_content(section)
        assert [word for word in MARKUP if word not in text] == []
        assert "\u202e" not in text
