import io
import json
import math
import sys
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import symusic
import torch

import rnnkit
from rnnkit.cli import main
from rnnkit.tasks.music.notes import as_notes
from rnnkit.tasks.music.pieces import Piece

CHORDS = [[60, 64, 67], [60, 65, 69], [], [59, 62, 67]]
SCALE = [60, 62, 64, 65, 67, 69, 71, 72]
SMALL = {"hidden": 32, "embedding": 16, "batch_tokens": 200, "window": 24, "quiet": True, "threads": 1}


def scale(count, first=0):
    """Synthetic: swung eighths up a scale, accented off the beat, on a saxophone."""
    long, short = (0, 2 / 3), (2 / 3, 1 / 3)
    times = [
        (number // 2 + (short if number % 2 else long)[0], (short if number % 2 else long)[1])
        for number in range(count)
    ]
    rows = [(*each, SCALE[(first + number) % 8], 60 + number % 2 * 40, 65) for number, each in enumerate(times)]
    return Piece(as_notes(rows), 150.0)


@pytest.fixture(scope="module")
def rolls():
    return rnnkit.train("music", [CHORDS * 4] * 16, epochs=25, transpose=0, dropout=0, **SMALL)


@pytest.fixture(scope="module")
def solos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("solos")
    for number in range(16):
        scale(40, number).save(folder / f"{number}.mid")
    return rnnkit.train("music", folder, epochs=25, **SMALL)


def test_rolls_are_learned_and_scored_by_the_step(rolls):
    scores = rolls.evaluate([CHORDS * 4, CHORDS])
    assert (scores["steps"], scores["nll"] < 0.2) == (20, True)
    assert rolls.sample(1, length=8, temperature=0)[0].roll() == CHORDS * 2


def test_the_probabilities_of_all_steps_add_up_to_one():
    """Over six pitches, of which training had two. Sampling draws the steps with those same probabilities."""
    model = rnnkit.train("music", [[[1, 4], [1], []]] * 2, epochs=1, **SMALL)
    with torch.no_grad():
        model.network.head.fields[0].values.bias[6:128] = -1e4
    steps = [list(step) for size in range(7) for step in combinations(range(6), size)]
    for past in [], [[1, 4], [0, 1], [1, 4]]:
        before, *after = (result.log_prob for result in model.predict([past, *([*past, step] for step in steps)]))
        chances = np.exp(np.array(after) - before)
        assert chances.sum() == pytest.approx(1, abs=1e-5)
        assert chances.min() > 0
        if not past:
            drawn = Counter(tuple(piece.roll()[0]) for piece in model.sample(1500, length=1, unknown=True, seed=0))
            assert [drawn[tuple(step)] / 1500 for step in steps] == pytest.approx(chances, abs=0.04)


def test_the_probabilities_of_all_notes_add_up_to_one():
    model = rnnkit.train("music", [scale(6)], epochs=1, **SMALL)
    kept = [range(1, 4), range(60, 63), range(1, 3), range(15, 17)]  # waits, pitches, durations, levels of velocity
    with torch.no_grad():
        for field, values in zip(model.network.head.fields[:4], kept, strict=True):
            field.values.bias[[at for at in range(len(field.values.bias)) if at not in values]] -= 1e4
    grid = np.stack(np.meshgrid(*kept), axis=-1).reshape(-1, 4).tolist()
    pieces = [Piece(as_notes([(wait / 24, ticks / 24, pitch, 4 * level, 0)])) for wait, pitch, ticks, level in grid]
    assert sum(math.exp(result.log_prob) for result in model.predict(pieces)) == pytest.approx(1, abs=1e-5)


def test_what_training_lacked_is_unlikely_but_possible(rolls, solos):
    for model, usual, odd in (rolls, CHORDS, [[0, 127]] * 4), (solos, scale(1), {"notes": [[99, 99, 0, 1, 127]]}):
        likely, unlikely = model.predict([usual, odd])
        assert -1000 < unlikely.log_prob < likely.log_prob - 10


def test_a_piece_scores_the_same_alone_in_a_batch_and_after_saving(solos, tmp_path):
    scale(9).save(tmp_path / "a.mid")
    solos.save(tmp_path / "model")
    alone, empty = rnnkit.load(tmp_path / "model").predict(tmp_path / "a.mid"), solos.predict([[]])[0]
    _, among, nothing = solos.predict([scale(30, 3), scale(9), []])
    assert (alone.log_prob, alone.length) == (pytest.approx(among.log_prob, abs=1e-4), 9)
    assert (empty.log_prob, empty.length) == (nothing.log_prob, nothing.length) == (0, 0)


def test_a_sample_continues_its_opening_in_time_pitch_and_accent(solos, tmp_path):
    scale(5, 3).save(tmp_path / "opening.mid")
    for piece in solos.sample(2, prefix=tmp_path / "opening.mid", length=15, temperature=0):
        np.testing.assert_allclose(piece.notes.tolist(), scale(20, 3).notes.tolist(), atol=1e-9)
        assert (piece.given, piece.tempo) == (5, 150)


def test_a_sample_ends_where_training_pieces_do_if_asked(rolls):
    assert rolls.sample(1, length=40, temperature=0, until_end=True)[0].roll() == CHORDS * 4
    assert len(rolls.sample(1, length=40, temperature=0)[0].roll()) == 40


def test_a_model_of_rolls_continues_midi_but_does_not_score_it_off_the_beat(rolls, tmp_path):
    rolls.sample(1, length=2, temperature=0)[0].save(tmp_path / "opening.mid")
    assert rolls.sample(1, prefix=tmp_path / "opening.mid", length=6, temperature=0)[0].roll() == CHORDS * 2
    with pytest.raises(rnnkit.Error, match=r"starts at beat 0\.66.*learned piano rolls"):
        rolls.predict([scale(4)])


def test_bold_samples_stay_one_voice_in_range_and_a_seed_repeats_them(solos):
    first, again, other = (solos.sample(3, length=40, temperature=5, seed=seed) for seed in (1, 1, 2))
    assert [each.as_json() for each in first] == [each.as_json() for each in again]
    assert first[0].as_json() not in (first[1].as_json(), other[0].as_json())
    for notes in (piece.notes for piece in first):
        assert (len(notes), notes["pitch"].min() >= 60, notes["pitch"].max() <= 72) == (40, True, True)
        assert (notes["duration"][:-1] <= np.diff(notes["start"]) + 1e-9).all()


@pytest.mark.parametrize("design", [{"cell": "gru", "layers": 2, "deep_output": 1}, {"layers": 0}])
def test_other_designs_train_further_and_sample(design, tmp_path):
    model = rnnkit.train("music", [scale(9)], epochs=1, **SMALL | design)
    model = rnnkit.train("music", [CHORDS], start_from=model, epochs=1, quiet=True)
    scale(3).save(tmp_path / "opening.mid")
    assert [piece.given < len(piece) <= 7 for piece in model.sample(2, prefix=tmp_path / "opening.mid", length=4)] == [
        True
    ] * 2


def test_options_that_mean_nothing_for_music_are_refused(rolls):
    for option in {"bidirectional": True}, {"unit": "word"}:
        with pytest.raises(rnnkit.Error, match=f"--{next(iter(option))}"):
            rnnkit.train("music", [CHORDS], **option, quiet=True)
    with pytest.raises(rnnkit.Error, match="--only-new"):
        rolls.sample(only_new=True)


class TestCommand:
    @pytest.fixture
    def sample(self, solos, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        solos.save("model")
        return lambda *more: main(["sample", "model", "--length", "12", "--seed", "0", *more])

    def test_the_file_has_the_notes_that_are_printed(self, sample, tmp_path, capsys, monkeypatch):
        sample()
        notes = json.loads(printed := capsys.readouterr().out)["notes"]
        sample("-o", "solo.mid")
        (track,) = symusic.Score("solo.mid", ttype="quarter").tracks
        read = [[note.time, note.duration, note.pitch, note.velocity, track.program] for note in track.notes]
        np.testing.assert_allclose(read, notes, atol=1e-5)
        assert (tmp_path / "solo.png").read_bytes().startswith(b"\x89PNG")

        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{printed}\nsolo.mid\n".encode())))
        main(["predict", "model"])
        piped, blank, named = capsys.readouterr().out.split()
        assert (piped, float(blank)) == (named, 0)

    def test_several_are_numbered_and_replace_only_their_own_kind(self, sample, tmp_path, capsys):
        for _ in range(2):
            sample("-n", "2", "-o", "a.mid")
        assert sorted(path.name for path in tmp_path.glob("a*")) == ["a-1.mid", "a-1.png", "a-2.mid", "a-2.png"]
        (tmp_path / "b.png").write_bytes(b"a photograph")
        for arguments, message in [
            (["-o", "b.mid"], "b.png: saving there would overwrite"),
            (["-o", "a.mid", "-n", "2", "--prefix", "a-2.mid"], "would overwrite"),
            (["-o", "b.wav"], "ends in .mid"),
        ]:
            with pytest.raises(SystemExit, match="2"):
                sample(*arguments)
            assert message in capsys.readouterr().err
        assert [path.read_bytes() for path in tmp_path.glob("b*")] == [b"a photograph"]
