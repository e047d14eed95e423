"""Each task learns from each kind of signal that it takes. All the data is synthetic."""

import numpy as np
import pytest

import rnnkit
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.inputs.text.positions import positions_matter

RANDOM = np.random.default_rng


def wave(random, level):
    """Faster with the level, in odd units, beside a channel of noise, and with gaps."""
    steps = np.arange(random.integers(20, 40))
    series = np.stack([5000 + 300 * np.sin(steps * (0.3 + level) + 6 * random.random()), random.random(len(steps))], 1)
    return np.where(random.random(series.shape) < 0.05, np.nan, series)


def tone(random, level):
    return 0.3 * np.sin(np.arange(random.integers(1200, 2400)) * (0.4 + level + 0.02 * random.random())), 8000


def clip(random, level):
    """A square that moves left at level 0 and right at level 1."""
    frames = np.zeros((random.integers(5, 8), 32, 32), np.uint8)
    top, left = random.integers(10, 16, 2)
    for time, frame in enumerate(frames):
        frame[top : top + 6, left + round(time * (3 * level - 1.5)) :][:, :6] = 255
    return frames


def picture(random, level):
    pixels = random.integers(40, size=(32, 32, 3), dtype=np.uint8)
    top, left = random.integers(4, 18, 2)
    pixels[top : top + 10, left : left + 10] = 255 * level, 0, 255 * (1 - level)
    return pixels


def examples(make, count, seed, levels=(0, 1)):
    random = RANDOM(seed)
    return [(make(random, level), level) for level in list(levels) * (count // len(levels))]


def train(task, data, epochs=10, **options):
    return rnnkit.train(task, data, quiet=True, epochs=epochs, hidden=16, embedding=16, learning_rate=0.01, **options)


@pytest.mark.parametrize("make", [wave, tone, clip, picture])
def test_classify_learns_and_predicts_the_same_alone_and_reloaded(make, tmp_path):
    model, test = train("classify", examples(make, 48, 0)), examples(make, 20, 1)
    assert model.evaluate(test)["accuracy"] >= 0.9
    model.save(tmp_path / "model.rnn")
    inputs = [input for input, _ in test[:3]] + [""]
    for input, together in zip(inputs, model.predict(inputs), strict=True):
        (alone,) = rnnkit.load(tmp_path / "model.rnn").predict([input])
        assert alone.probabilities == pytest.approx(together.probabilities, abs=1e-4)


@pytest.mark.parametrize("make", [wave, tone, clip, picture])
def test_regress_learns(make):
    levels = (0, 0.3, 0.7, 1)
    model = train("regress", examples(make, 48, 0, levels), epochs=15)
    assert model.evaluate(examples(make, 20, 1, levels))["r2"] > 0.7


def sine(random, level):
    return np.sin(np.arange(40) * (0.3 + level) + 6 * random.random()) + random.normal(0, 0.05, 40)


def with_error_codes(data, every):
    for number, (series, _) in enumerate(data[::every]):
        series[7 * number % 40] = -9999
    return data


@pytest.mark.parametrize("every", [60, 1, None])
def test_error_codes_in_training_or_prediction_do_not_hide_a_series(every):
    data = examples(sine, 60, 0)
    model = train("classify", with_error_codes(data, every) if every else data)
    assert model.evaluate(examples(sine, 40, 1))["accuracy"] >= 0.95
    assert model.evaluate(with_error_codes(examples(sine, 40, 1), 1))["accuracy"] >= 0.95


def test_a_large_offset_does_not_hide_a_series(tmp_path):
    def shifted(random, level):
        return 1.7e9 + 10 * sine(random, level)

    train("classify", with_error_codes(examples(shifted, 60, 0), 60)).save(tmp_path / "a.rnn")
    rnnkit.load(tmp_path / "a.rnn").export(tmp_path / "a.onnx")
    for path in tmp_path.iterdir():
        assert rnnkit.load(path).evaluate(examples(shifted, 40, 1))["accuracy"] >= 0.95


@pytest.mark.parametrize(
    ("noise", "heights"), [(1, (0, 500)), (1, (-500, 500)), (1, (100, 1000)), (0, (0, 1)), (0, (1, 5))]
)
def test_a_rare_spike_is_learned_in_a_noisy_or_constant_channel(noise, heights):
    def spiked(random, level):
        series = random.normal(0, noise, 60)
        series[random.integers(60)] += heights[level]
        return series

    assert train("classify", examples(spiked, 60, 0), 20).evaluate(examples(spiked, 40, 1))["accuracy"] >= 0.95


def test_outliers_that_recur_keep_their_order():
    series = [np.append(each, [100, 200, 1000]) for each, _ in examples(sine, 20, 0)]
    *usual, low, middle, high = SeriesPreprocessor.fit(series).frames(series[0])[:, 0]
    assert max(usual) < low < middle < high < 20


def test_ordinary_series_reach_the_network_unchanged():
    series = [each for each, _ in examples(wave, 60, 0)]
    preprocessor = SeriesPreprocessor.fit(series[:30])
    for each in series:
        np.testing.assert_array_equal(preprocessor.frames(each), each.astype(np.float32))


def test_tag_learns_a_label_for_each_step():
    def recordings(seed):
        random = RANDOM(seed)
        states = [np.arange(200) // random.integers(20, 60) % 2 for _ in range(12)]
        return [(random.normal(size=200) * (0.1 + state), np.array(["rest", "move"])[state]) for state in states]

    model = train("tag", recordings(0))
    assert model.evaluate(recordings(1))["accuracy"] > 0.9
    (result,) = model.predict([np.zeros(3)])
    assert (result.tokens, result.tags) == (["0", "1", "2"], ["rest"] * 3)
    assert [(span.label, span.start, span.end) for span in result.spans] == [("rest", 0, 3)]


def test_channels_are_read_by_name(tmp_path):
    rows = [(item, *step, label) for item, (series, label) in enumerate(examples(wave, 6, 0)) for step in series]
    for name, order in {"id,a,b,label": (0, 1, 2, 3), "b,label,id,a": (2, 3, 0, 1), "id,a,c,label": range(4)}.items():
        lines = [name, *(",".join(str(row[index]) for index in order) for row in rows)]
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    model = train("classify", tmp_path / "id,a,b,label.csv", epochs=1)
    usual, swapped = (
        model.assess(model.examples(tmp_path / f"{name}.csv"))[0] for name in ("id,a,b,label", "b,label,id,a")
    )
    assert usual == swapped
    with pytest.raises(rnnkit.Error, match="expected the channel 'b'"):
        model.evaluate(tmp_path / "id,a,c,label.csv")


def bases(random, count, letters="ACGT"):
    return "".join(random.choice(list(letters), count))


def write_fasta(path, entries):
    path.write_text("".join(f">s {header}\n{sequence}\n" for header, sequence in entries))
    return path


def test_a_base_at_a_fixed_position_is_learned(tmp_path):
    sequences = [bases(RANDOM(seed), 30) for seed in range(300)]
    entries = [(f"label={each[15] in 'AG'}", each) for each in sequences]
    model = train("classify", write_fasta(tmp_path / "a.fa", entries[:250]), epochs=15)
    assert model.evaluate(write_fasta(tmp_path / "b.fa", entries[250:]))["accuracy"] > 0.9
    assert model.predict(sequences[0].lower()) == model.predict(sequences[0])
    assert not positions_matter(list(map(list, sequences)), ["GAT" in each for each in sequences])


def test_sequences_of_20000_bases_are_classified_tagged_and_modelled(tmp_path):
    random = RANDOM(0)
    entries = [
        (
            f"label={rich} spans=island:5001-9000",
            bases(random, 5000, "AT") + bases(random, 4000, "CG") + bases(random, 11_000, rich),
        )
        for rich in ("AAAT", "ATTT")
    ]
    path = write_fasta(tmp_path / "long.fa", entries)
    classifier = train("classify", path, epochs=6)
    assert classifier.history.epochs[-1].train_loss < classifier.history.epochs[0].train_loss
    assert classifier.evaluate(path)["accuracy"] == 1
    (span,) = train("tag", path, epochs=12).predict(entries[0][1].lower()).spans
    assert (span.label, span.start, span.end) == ("island", pytest.approx(5000, abs=30), pytest.approx(9000, abs=30))
    assert train("lm", path, epochs=10).evaluate(path)["bits_per_token"] < 1.7
