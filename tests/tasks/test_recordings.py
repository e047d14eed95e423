"""translate and embed learn from audio: synthetic tunes of low, middle and high tones."""

import numpy as np

import rnnkit

RATE, HERTZ = 8000, {"低": 300, "中": 1000, "高": 2600}
QUICK = {"hidden": 16, "embedding": 32, "layers": 1, "batch_tokens": 300, "quiet": True, "threads": 1}


def tunes(count, seed):
    rng = np.random.default_rng(seed)

    def tone(name):
        times = np.arange(rng.integers(900, 1300)) / RATE
        return np.sin(2 * np.pi * HERTZ[name] * rng.uniform(0.95, 1.05) * times) * np.hanning(len(times)) * 0.3

    names = ["".join(rng.choice(list(HERTZ), 2)) for _ in range(count)]
    return [((np.concatenate(list(map(tone, name))).astype(np.float32), RATE), name) for name in names]


def test_translate_learns_with_no_transcript():
    model = rnnkit.train("translate", tunes(150, 0), epochs=20, learning_rate=0.005, **QUICK)
    assert model.evaluate(tunes(30, 1))["exact_match"] > 0.85
    assert model.predict([np.zeros(0)])[0].text == ""


def test_embed_puts_like_recordings_together():
    (corpus, known), (queries, names) = (zip(*tunes(*each), strict=True) for each in ((100, 0), (30, 1)))
    model = rnnkit.train("embed", list(corpus), epochs=10, **QUICK)
    found = [known[near[0].index] for near in model.nearest(list(queries), list(corpus), 1)]
    assert np.mean(np.equal(found, names)) > 0.85
    assert model.evaluate(list(queries))["reconstruction"] > 0.3
    assert model.decode([model.predict([queries[0]])[0].vector])[0].shape[1] == 40
