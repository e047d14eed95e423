from collections import Counter

import mido
import numpy as np
import pytest
import symusic
from PIL import Image

import rnnkit
from rnnkit.tasks.music.midi import midi_bytes, read_midi
from rnnkit.tasks.music.notes import as_notes, normalize_notes, notes_of_roll, roll_of_notes
from rnnkit.tasks.music.pieces import Piece


def write(path, *tracks, **header):
    """A track is a list of (tick, message)."""
    file = mido.MidiFile(**{"ticks_per_beat": 100} | header)
    for track in tracks:
        deltas = np.diff([tick for tick, _ in track], prepend=0).tolist()
        file.tracks.append(mido.MidiTrack(each.copy(time=at) for at, (_, each) in zip(deltas, track, strict=True)))
    file.save(path)
    return path


def on(tick, pitch=60, velocity=70, channel=0):
    return tick, mido.Message("note_on", note=pitch, velocity=velocity, channel=channel)


def off(tick, pitch=60, channel=0):
    return tick, mido.Message("note_off", note=pitch, channel=channel)


def control(tick, number, value=0, channel=0):
    return tick, mido.Message("control_change", control=number, value=value, channel=channel)


def program(tick, number, channel=0):
    return tick, mido.Message("program_change", program=number, channel=channel)


def read(path):
    notes, _ = read_midi(path, changes := Counter())
    return [note[:3] for note in notes.tolist()], dict(+changes)


@pytest.mark.parametrize("ticks", [24, 96, 1024])
def test_type_resolution_and_spelling_of_a_release_change_nothing(tmp_path, ticks):
    high = [on(0, 72), on(ticks // 2, 72, velocity=0)]
    low = [on(0, 48, channel=1), off(2 * ticks, 48, channel=1)]
    apart = write(tmp_path / "1.mid", high, low, ticks_per_beat=ticks)
    together = write(tmp_path / "0.mid", [high[0], low[0], high[1], low[1]], ticks_per_beat=ticks, type=0)
    assert read(apart) == read(together) == ([(0, 0.5, 72), (0, 2, 48)], {})


STRUCK = {"notes ended by being struck again": 1}
PEDAL, DOWN = {"notes held by the sustain pedal": 1}, control(0, 64, 127)
RULES = {
    "overlapping": ([on(0), on(100), off(110), off(200)], [(0, 1), (1, 1)], STRUCK),
    "one release for two": ([on(0), on(100), off(200), on(300), off(400)], [(0, 1), (1, 1), (3, 1)], STRUCK),
    "a stray release": ([off(0), on(100), off(200), off(300)], [(1, 1)], {}),
    "never released": ([on(0), off(300, 61)], [(0, 3)], {"unreleased notes ended with their track": 1}),
    "no length": ([on(0), off(0), on(100), off(200)], [(1, 1)], {"notes of no length dropped": 1}),
    "unison": ([on(0), on(0, channel=1), off(100), off(200, channel=1)], [(0, 2)], {"doubled notes merged": 1}),
    "across channels": ([on(0), on(100, channel=1), off(200, channel=1), off(300)], [(0, 1), (1, 1)], STRUCK),
    "drums": ([on(0), on(0, 36, channel=9), off(50, 36, channel=9), off(100)], [(0, 1)], {"drum notes dropped": 1}),
    "pedal": ([DOWN, on(0), off(100), control(300, 64)], [(0, 3)], PEDAL),
    "pedal lifted early": ([DOWN, on(0), control(50, 64), off(100)], [(0, 1)], {}),
    "pedal pressed late": ([on(0), off(100), control(150, 64, 127), control(300, 64)], [(0, 1)], {}),
    "pedal of another channel": ([control(0, 64, 127, 1), on(0), off(100), control(300, 64, 0, 1)], [(0, 1)], {}),
    "pedal and a repeat": ([DOWN, on(0), off(50), on(100), off(150), control(300, 64)], [(0, 1), (1, 2)], PEDAL),
    "pedal reset": ([DOWN, on(0), off(100), control(200, 121), off(900, 61)], [(0, 2)], PEDAL),
    "all notes off": ([on(0), control(100, 123), off(900)], [(0, 1)], {}),
    "all notes off under the pedal": ([DOWN, on(0), control(100, 123), control(200, 64)], [(0, 2)], PEDAL),
    "all sound off under the pedal": ([DOWN, on(0), control(100, 120), control(200, 64), off(900)], [(0, 1)], {}),
}


@pytest.mark.parametrize(("track", "times", "changes"), RULES.values(), ids=RULES)
def test_each_rule_is_applied_and_counted(tmp_path, track, times, changes):
    assert read(write(tmp_path / "a.mid", track)) == ([(*each, 60) for each in times], changes)


def test_time_passes_before_a_meta_event_of_any_type(tmp_path):
    path = write(tmp_path / "a.mid", [(100, mido.MetaMessage("text", text="x")), on(200), off(300)])
    path.write_bytes(path.read_bytes().replace(b"\xff\x01\x01x", b"\xff\x08\x01x"))
    assert read(path) == ([(2, 1, 60)], {})


def test_tempo_is_the_mean_and_another_track_may_set_the_instrument(tmp_path):
    tempi = [(tick, mido.MetaMessage("set_tempo", tempo=beat)) for tick, beat in ((0, 10**6), (100, 500_000))]
    setup = [(0, mido.Message("program_change", program=65)), *tempi]
    notes, tempo = read_midi(write(tmp_path / "a.mid", setup, [on(0), off(200)]), Counter())
    assert (notes.tolist(), tempo) == ([(0, 2, 60, 70, 65)], 80)


@pytest.mark.parametrize(
    ("header", "message"), [({"type": 2}, "found type 2"), ({"ticks_per_beat": -6360}, "found timecode")]
)
def test_files_without_one_line_of_beats_are_refused(tmp_path, header, message):
    with pytest.raises(rnnkit.Error, match=f"a.mid: .*{message}"):
        read(write(tmp_path / "a.mid", [on(0), off(100)], **header))


def test_a_damaged_file_gives_notes_or_an_error(tmp_path):
    marks = [mido.MetaMessage("key_signature"), mido.MetaMessage("set_tempo"), mido.MetaMessage("time_signature")]
    track = [*((0, mark) for mark in marks), on(0), off(100), on(100, 62), off(200, 62)]
    content, random, refused = (path := write(tmp_path / "a.mid", track)).read_bytes(), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(content[: None if random.random() < 0.9 else random.integers(1, len(content))])
        damaged[random.integers(len(damaged))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            notes, tempo = read_midi(path, Counter())
        except rnnkit.Error:
            refused += 1
        else:
            assert (notes["duration"] > 0).all()
            assert midi_bytes(notes, tempo).startswith(b"MThd")
    assert 50 < refused < 350


def test_written_notes_read_back_here_and_in_another_parser(tmp_path):
    random = np.random.default_rng(0)
    starts, durations = random.integers([0, 1], [500, 90], (600, 2)).T / 24
    others = random.integers([58, 1, 0], [64, 128, 20], (600, 3)).T  # more instruments than there are channels
    notes = normalize_notes(as_notes(zip(starts, durations, *others, strict=True)))
    Piece(notes, 93.0).save(tmp_path / "a.mid")

    def ticks(rows):
        return sorted((round(start * 960), round(duration * 960), *rest) for start, duration, *rest in rows)

    score = symusic.Score(str(tmp_path / "a.mid"))
    theirs = [(n.time, n.duration, n.pitch, n.velocity, track.program) for track in score.tracks for n in track.notes]
    ours, tempo = read_midi(tmp_path / "a.mid", Counter())
    assert sorted(theirs) == ticks(ours.tolist()) == ticks(notes.tolist())
    assert not any(track.is_drum for track in score.tracks)
    assert (score.tpq, round(score.tempos[0].qpm, 2), tempo) == (960, 93, 93)


def test_a_roll_becomes_held_notes_and_comes_back():
    steps = [[60, 64], [60], [], [0, 127], []]
    notes = notes_of_roll(steps)
    assert [note[:3] for note in notes.tolist()] == [(0, 1, 64), (0, 2, 60), (3, 1, 127), (3, 1, 0)]
    assert roll_of_notes(notes, 5) == steps


def test_the_picture_has_later_notes_to_the_right_and_higher_ones_above(tmp_path):
    Piece(as_notes([(0, 1, 60, 80, 0), (2, 3, 67, 80, 0)]), given=1).draw(tmp_path / "a.png")
    pixels = np.asarray(Image.open(tmp_path / "a.png"))
    grey, blue = (np.argwhere((pixels == colour).all(axis=2)) for colour in ((154, 160, 168), (37, 99, 201)))
    (grey_y, grey_x), (blue_y, blue_x) = np.median(grey, axis=0), np.median(blue, axis=0)
    assert blue_x > grey_x
    assert blue_y < grey_y
    assert len(blue) / len(grey) == pytest.approx(3, rel=0.05)


def programs(path):
    return read_midi(path, Counter())[0]["program"].tolist()


@pytest.mark.parametrize("order", [1, -1])
def test_program_changes_and_controllers_of_another_track_apply_in_time_order(tmp_path, order):
    setup = [program(0, 40), control(150, 123), program(200, 73)]
    path = write(tmp_path / "a.mid", *[setup, [on(0), on(200, 62), off(300, 62), off(900)]][::order])
    assert (programs(path), read(path)[0]) == ([40, 73], [(0, 1.5, 60), (2, 1, 62)])


def test_tracks_that_share_a_channel_number_keep_their_instruments(tmp_path):
    first, second = [program(0, 40), on(100, 70), off(200, 70)], [on(100), off(200)]
    assert programs(write(tmp_path / "a.mid", first, [program(0, 73), *second])) == [40, 73]
    other_port = [(0, mido.MetaMessage("midi_port", port=1)), program(50, 73), *second]
    assert programs(write(tmp_path / "b.mid", first, other_port)) == [40, 73]


GS_RESET = 0, mido.Message("sysex", data=[0x41, 0x10, 0x42, 0x12, 0x40, 0, 0x7F, 0, 0x41])
GS_RHYTHM = 0, mido.Message("sysex", data=[0x41, 0x10, 0x42, 0x12, 0x40, 0x11, 0x15, 2, 0x18])


@pytest.mark.parametrize(
    ("setup", "channel", "drums"),
    [
        ([control(0, 0, 120), program(0, 0)], 0, True),
        ([control(0, 0, 127), program(0, 0)], 0, True),
        ([GS_RHYTHM, program(0, 0)], 0, True),
        ([control(0, 0, 0, 9), program(0, 0, 9)], 9, True),
        ([control(0, 0, 121, 9), program(0, 0, 9)], 9, False),
        ([control(0, 0, 127), program(0, 0), control(0, 0, 0), program(0, 0)], 0, False),
        ([GS_RESET, control(0, 0, 127), program(0, 0)], 0, False),
    ],
)
def test_drums_are_dropped_on_whichever_channel_selects_them(tmp_path, setup, channel, drums):
    path = write(tmp_path / "a.mid", setup, [on(0, channel=channel), off(100, channel=channel)])
    assert read(path) == (([], {"drum notes dropped": 1}) if drums else ([(0, 1, 60)], {}))


def test_chunks_of_unknown_types_are_skipped(tmp_path):
    path = write(tmp_path / "a.mid", [on(0), off(100)], [on(100, 62), off(200, 62)])
    chunk = b"XFIH" + (20_004).to_bytes(4) + b"MTrk" + b"\xff" * 20_000
    path.write_bytes(path.read_bytes().replace(b"MTrk", chunk + b"MTrk") + chunk)
    assert read(path) == ([(0, 1, 60), (1, 1, 62)], {})
