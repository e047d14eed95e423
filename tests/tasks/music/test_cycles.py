import numpy as np

from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.features import NoteFeatures
from rnnkit.tasks.music.notes import as_notes
from rnnkit.tasks.music.pieces import Piece

PREPROCESSOR = ev.MusicPreprocessor(rolls=False, own_grid=True)
HIJAZ = [0, 0, 0, 1, 4, 5, 7, 7, 8, 10]  # no major scale, with the tonic and its fifth most often


def piece(tonic, beats, offset=0.0, bars=12):
    """Synthetic: random eighths of the scale, over a long tonic at the start of each bar."""
    degrees = np.random.default_rng([tonic, beats]).choice(HIJAZ, 2 * beats * bars)
    melody = [(offset + at / 2, 0.5, 60 + tonic + degree, 80, 0) for at, degree in enumerate(degrees)]
    bass = [(offset + bar * beats, beats, 36 + tonic, 80, 0) for bar in range(bars)]
    return Piece(as_notes(sorted(melody + bass)))


TRAINING = [piece(tonic, beats, tonic / 7) for tonic in range(8) for beats in (3, 7)]
FEATURES = NoteFeatures.fit(PREPROCESSOR, TRAINING, PREPROCESSOR.split_all(TRAINING))


def test_a_scale_and_bars_are_learned_and_found_in_a_new_piece_wherever_it_starts():
    assert FEATURES.bars == [3, 7]
    for beats, first_place in (3, 0), (7, 72):
        rows = FEATURES.followed(PREPROCESSOR.split_all([piece(10, beats, offset=1.23)])).values[60:]
        assert set(rows[:, ev.KEY]) == {10}
        assert set(rows[rows[:, ev.LAST + ev.PITCH] == 46, ev.BAR_PLACE]) == {first_place}


def test_a_new_key_takes_over():
    notes = np.concatenate([piece(0, 3, bars=30).notes, piece(3, 3, offset=90, bars=30).notes])
    keys = FEATURES.followed(PREPROCESSOR.split_all([Piece(notes)])).values[:, ev.KEY]
    assert (set(keys[30:210]), set(keys[320:])) == ({0}, {3})


def test_following_note_by_note_equals_following_the_whole_piece():
    (rows,) = PREPROCESSOR.split_all([piece(5, 7, bars=20)])
    scores, parts = None, []
    for row in rows:
        followed, scores = FEATURES.follow(row[None, None], scores)
        parts.append(followed[0, 0])
    np.testing.assert_array_equal(parts, FEATURES.followed([rows]).values)


def test_notes_half_a_tick_off_keep_their_even_waits():
    starts = np.arange(50) / 4 + 1 / 48 + np.random.default_rng(0).normal(0, 0.002, 50)
    events = PREPROCESSOR.events(Piece(as_notes((start, 0.25, 60, 80, 0) for start in starts)))
    assert {event[ev.WAIT] for event in events[1:]} == {6}
