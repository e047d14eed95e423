"""The page in headless Chromium."""

import shutil

import numpy as np
import pytest
from toy_tasks import DATA, SMALL, TEXTS, TOYS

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


def test_the_maps_show_the_chosen_layer_and_head(show):
    task, data, _ = TOYS["translate"]
    model = rnnkit.train(task, data, **SMALL | {"embedding": 128})
    report = rnnkit.inspect(model, [data[0], (" ".join(TEXTS[:12]), "to Oslo")])
    page = show(report)
    for item, figure in zip(report.attention, page.locator("#maps figure").all(), strict=True):
        size = -(-len(item.source) // 64)
        assert (size > 1) == (item.index == 1) == (f"a column is {size} steps" in figure.text_content())
        assert figure.locator("th").all_text_contents() == ["", *item.source[::size], *item.target]
        for layer, head, weights in (
            ("mean", "mean", item.weights.mean(axis=(0, 1))),
            ("2", "1", item.weights[1, 0]),
            ("1", "mean", item.weights[0].mean(axis=0)),
        ):
            page.select_option("#attention-layer", layer)
            page.select_option("#attention-head", head)
            expected = [row[at : at + size].sum() for row in weights for at in range(0, len(row), size)]
            shown = figure.locator("td").evaluate_all("all => all.map(cell => +cell.title)")
            np.testing.assert_allclose(shown, expected, atol=0.01)


@pytest.mark.parametrize(("toy", "frames"), [("classify video", 4), ("answer image", 1)])
def test_a_mistaken_picture_is_shown(show, toy, frames):
    task, data, _ = TOYS[toy]
    report = rnnkit.inspect(rnnkit.train(task, data, **SMALL), [data[0] | {"label": "c", "answer": "c"}])
    _, height, width, _ = report.mistakes[0].frames.shape
    size = show(report).eval_on_selector("#mistakes img", "image => [image.naturalHeight, image.naturalWidth]")
    assert size == [height, frames * width]


@pytest.mark.parametrize("task", [*DATA, "translate", "embed", "answer"])
def test_users_text_stays_text(show, task):
    def examples(shift):
        pairs = zip(MARKUP, MARKUP[shift:] + MARKUP[:shift], strict=True)
        return [
            {
                "tag": ([word, "a\u202eb"], [label, label]),
                "classify": (f"{word} a\u202eb", label),
                "regress": (f"{word} a\u202eb", len(label)),
                "keywords": (f"{word} a\u202eb", [label]),
                "translate": (f"{word} {word} a\u202eb", f"{label} c"),
                "answer": {"context": [f"{word} a\u202eb"], "question": word, "answer": label, "choices": MARKUP},
            }.get(task, f"{word} a\u202eb" + " unseen" * shift)
            for word, label in pairs
        ]

    options = {"unit": "word", "epochs": 1} if task in ("translate", "embed") else {"epochs": 8}
    report = rnnkit.inspect(rnnkit.train(task, examples(0) * 4, **SMALL | options), examples(1))
    page = show(report)
    assert page.title() == f"rnnkit report: {task}"
    assert (page.locator("script").count(), page.locator("img, b").count()) == (2, 0)
    assert "\u202e" not in page.inner_text("body")
    assert [word for word in MARKUP if word not in page.text_content("#mistakes")] == []
    tokens = [token.replace("\u202e", "\\u202e") for item in report.activations for token in item.tokens]
    assert page.locator("#texts span").all_text_contents() == tokens
    assert all(item.source[0] == MARKUP[item.index] in page.text_content("#maps") for item in report.attention)
