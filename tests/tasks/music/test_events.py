from dataclasses import replace

import numpy as np

from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.features import Excerpts, NoteFeatures
from rnnkit.tasks.music.notes import as_notes, notes_of_roll
from rnnkit.tasks.music.pieces import Piece

NOTES = ev.MusicPreprocessor(rolls=False)


def melody(pitches):
    return Piece(as_notes((number / 2, 0.5, pitch, 80, 0) for number, pitch in enumerate(pitches)))


def test_events_give_back_their_notes():
    notes = as_notes([(1, 1 / 3, 72, 90, 65), (1, 4, 40, 50, 32), (4 / 3, 0.125, 74, 90, 65), (16 / 3, 32, 0, 50, 32)])
    (rows,) = NOTES.split_all([Piece(notes)])
    features = NoteFeatures.fit(NOTES, [Piece(notes)], [rows])
    assert features.note_fields == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(features.notes(rows[:, : ev.LAST], as_notes([])).tolist(), notes.tolist())


def test_rounding_to_ticks_does_not_drift():
    piece = Piece(as_notes((0.26 * number, 0.2, 60, 80, 0) for number in range(500)))
    starts = ev.TIMES[np.array(NOTES.events(piece))[:, ev.WAIT]].cumsum() / ev.TICKS_PER_BEAT
    assert abs(starts - piece.notes["start"]).max() <= 0.5 / ev.TICKS_PER_BEAT


def test_the_repeat_prediction_continues_past_a_changed_note():
    theme = list(range(50, 62))
    (rows,) = NOTES.split_all([melody([*theme, *theme[:6], 99, *theme[7:]])])
    assert rows[:, ev.REPEAT + ev.PITCH].tolist() == [ev.NONE] * 15 + theme[3:]


def test_context_columns_depend_only_on_earlier_events():
    random = np.random.default_rng(0)
    steps = [random.choice(range(60, 64), 2).tolist() for _ in range(40)]
    for preprocessor in NOTES, ev.MusicPreprocessor(rolls=True):
        rows, _ = preprocessor.rows_and_context(Piece(notes_of_roll(steps), steps=40))
        context = ev.MusicContext(preprocessor.rolls, 120)
        for row in rows.tolist():
            assert context.columns == tuple(row[ev.LAST :])
            context.copy().append((3, 20, 3, 0, 0, 0))
            context.append(tuple(row[: ev.LAST]))


def test_an_epoch_has_each_event_once_and_transposes_as_if_the_piece_were():
    pieces = [melody([1, 5, 9] * 10), melody([126, 120] * 20), melody([60, 62, 65, 62] * 9)]
    steps = NOTES.split_all(pieces)
    features = NoteFeatures.fit(NOTES, pieces, steps)
    rows = features.followed(steps)
    data, random, shifts = Excerpts(rows, {}, features, 8, 4), np.random.default_rng(0), {0: set(), 1: set(), 2: set()}
    for _ in range(12):
        groups = data.groups(32, random)
        assert len(groups) == len(data.groups(32))
        covered = [at for start, length, _ in np.concatenate(groups) for at in range(start, start + length)]
        assert sorted(covered) == list(range(106))
        for start, length, shift in np.concatenate(groups):
            shifts[owner := rows.row_ids()[start]].add(shift)
            notes = pieces[owner].notes.copy()
            notes["pitch"] += shift
            whole = features.followed(NOTES.split_all([replace(pieces[owner], notes=notes)])).values
            moved = whole[start - rows.starts[owner] :][:length]
            batch = data.take(np.array([[start, length, shift]]))
            assert (batch.inputs.values == features.inputs(moved, shift)).all()
            assert (batch.targets["events"].values == moved[:, features.fields]).all()
    assert shifts == {0: set(range(-1, 5)), 1: set(range(-4, 2)), 2: set(range(-4, 5))}
