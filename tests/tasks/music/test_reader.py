import gzip
import json

import pytest

import rnnkit
from rnnkit.io.examples import ReadOptions
from rnnkit.tasks.music.notes import as_notes
from rnnkit.tasks.music.pieces import Piece
from rnnkit.tasks.music.reader import check_pieces, read_pieces

ROLL = [[], [60, 64], [60], [62]]
TUNE = Piece(as_notes([(0, 0.5, 60, 90, 3), (0.75, 1, 62, 70, 3)]), 100.0)


def rolls(source):
    return [piece.roll() for piece in read_pieces(source).examples]


def test_each_form_of_a_roll_gives_the_same_pieces(tmp_path):
    (tmp_path / "list.json").write_text("\ufeff" + json.dumps([ROLL, ROLL], indent=1).replace("62", "62.0, 62"))
    (tmp_path / "list.json.gz").write_bytes(gzip.compress(json.dumps([ROLL, ROLL]).encode()))
    (tmp_path / "lines.jsonl").write_text(f"{ROLL}\r\n\r\n{ROLL}")
    (tmp_path / "folder").mkdir()
    for name in "a.json", "b.JSON":
        (tmp_path / "folder" / name).write_text(str(ROLL))
    for source in [*tmp_path.iterdir(), [ROLL, tmp_path / "folder/a.json"]]:
        assert rolls(source) == [ROLL, ROLL], source


def test_a_piece_reads_back_from_its_json():
    (piece,) = check_pieces([json.loads(json.dumps(TUNE.as_json()))])
    assert (piece.notes.tolist(), piece.tempo, piece.steps) == (TUNE.notes.tolist(), 100, None)


def test_a_broken_file_is_skipped_in_training_and_an_error_afterwards(tmp_path):
    TUNE.save(tmp_path / "good.MID")
    Piece(as_notes([])).save(tmp_path / "silent.mid")
    (tmp_path / "broken.mid").write_bytes(b"")
    (tmp_path / "about.json").write_text("{}")
    counts, broken, first = read_pieces(tmp_path).summary()
    assert counts.endswith("read 4, kept 1, skipped 1 (other files), skipped 1 (cannot be read), skipped 1 (no notes)")
    assert "broken.mid: cannot be read as MIDI" in broken
    assert first.endswith("2 notes at 100 beats a minute, from C4 D4")
    with pytest.raises(rnnkit.Error, match=r"broken\.mid"):
        read_pieces(tmp_path, ReadOptions(kind="music"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no pieces"),
        ("[[[60], [128]]]", "piece 1, step 2: expected a list of MIDI pitches"),
        ("[[[60, NaN]]]", "piece 1, step 1"),
        ("[[[60.5]]]", "piece 1, step 1"),
        ("[[[true]]]", "piece 1, step 1"),
        ("[60, 62]", "piece 1: expected a piece"),
        (str([[[0] * 87 + [1]]]), "found a value for every key"),
        ('{"train": [], "test": []}', "save each split"),
        ('{"notes": [[0, 0, 60, 80, 0]]}', "note 1: expected .start, duration"),
        ('{"notes": [], "tempo": 0}', "expected a tempo"),
        ("[[60]]\n[[62]]", r"line 2.*named \.jsonl"),
        ("[" * 100_000, "expected JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(rnnkit.Error, match=f"a.json.*{message}"):
        read_pieces(tmp_path / "a.json")


def test_a_folder_of_splits_and_other_files_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("C D E")
    with pytest.raises(rnnkit.Error, match=r"no music among 'notes\.txt'"):
        read_pieces(tmp_path)
    with pytest.raises(rnnkit.Error, match="not a music file"):
        read_pieces(tmp_path / "notes.txt")
    for name in "train.json", "test.json":
        (tmp_path / name).write_text(str([ROLL]))
    with pytest.raises(rnnkit.Error, match="both train and test"):
        read_pieces(tmp_path)
