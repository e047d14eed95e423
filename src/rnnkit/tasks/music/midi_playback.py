"""Turns MIDI messages into the notes that a synthesizer would sound."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

DRUM_CHANNEL = 9
_BANK_SELECT, _SUSTAIN, _ALL_SOUND_OFF, _RESET_CONTROLLERS, _ALL_NOTES_OFF = 0, 64, 120, 121, 123
_GM2_DRUM_BANK, _GM2_MELODY_BANK, _XG_DRUM_BANKS = 120, 121, (126, 127)
_GS, _XG = (0x41, 0x42), (0x43, 0x4C)  # the manufacturer and model in a system exclusive message
_GS_RHYTHM_PART = re.compile(rb"\x41.\x42\x12\x40([\x10-\x1f])\x15(.)", re.DOTALL)  # Roland's "use for rhythm part"
_GS_CHANNELS = [DRUM_CHANNEL, *range(DRUM_CHANNEL), *range(DRUM_CHANNEL + 1, 16)]  # by the part's number
_NOTE_MESSAGES = ("note_on", "note_off")

type TimedMessage = tuple[int, bool, int, Any]
"""A MIDI message with its absolute time: (tick, is or follows a note of its track at that tick, track, message)."""


@dataclass
class _Note:
    start: int
    pitch: int
    velocity: int
    program: int
    end: int | None = None


@dataclass
class _Channel:
    """The playback state of one MIDI channel: its program, bank, pedal and sounding notes, keyed by (track, pitch)."""

    rhythm: bool
    """Whether the channel plays drums by default, as channel 10 does."""
    drum_banks: tuple[int, ...]
    changes: Counter[str]
    bank: int = 0
    """The MIDI sound bank in use. A bank select takes effect only at the next program change."""
    next_bank: int = 0
    program: int = 0
    program_tick: int = 0
    track_programs: dict[int, int] = field(default_factory=dict)
    """The program (instrument) chosen by each track at `program_tick`, so simultaneous changes do not conflict."""
    pedal: bool = False
    held: dict[tuple[int, int], _Note] = field(default_factory=dict)
    sustained: dict[tuple[int, int], _Note] = field(default_factory=dict)
    presses: dict[tuple[int, int], tuple[_Note, int]] = field(default_factory=dict)
    """For each (track, pitch), its latest note and how many of its note-ons still await a note-off."""

    @property
    def drums(self) -> bool:
        return self.bank in self.drum_banks or (self.rhythm and self.bank != _GM2_MELODY_BANK)

    def press(self, now: int, track: int, pitch: int, velocity: int) -> _Note:
        key = track, pitch
        if earlier := self.held.get(key) or self.sustained.pop(key, None):
            earlier.end = now
            self.changes["notes ended by being struck again"] += key in self.held and now > earlier.start
        note = self.held[key] = _Note(now, pitch, velocity, self.track_programs.get(track, self.program))
        self.presses[key] = note, 1 + (self.presses[key][1] if key in self.presses else 0)
        return note

    def release(self, now: int, key: tuple[int, int]) -> None:
        """Handle a note-off. A key that was struck again while held ends at the last of its note-offs."""
        if key in self.presses:
            note, count = self.presses.pop(key)
            if count > 1:
                self.presses[key] = note, count - 1
            self.held.pop(key, None)
            note.end = now
            if self.pedal:
                self.sustained[key] = note

    def control(self, now: int, control: int, value: int) -> None:
        if control == _BANK_SELECT:
            self.next_bank = value
        elif control in (_SUSTAIN, _RESET_CONTROLLERS):
            self.pedal = control == _SUSTAIN and value >= 64
        elif control == _ALL_SOUND_OFF or control >= _ALL_NOTES_OFF:  # the mode messages also release all notes
            for key in list(self.held):
                self.release(now, key)
            self.presses.clear()
        if not self.pedal or control == _ALL_SOUND_OFF:
            self.end_sustained(now)

    def end_sustained(self, now: int) -> None:
        self.changes["notes held by the sustain pedal"] += sum(note.end != now for note in self.sustained.values())
        while self.sustained:
            self.sustained.popitem()[1].end = now

    def change_program(self, now: int, track: int, program: int) -> None:
        if now > self.program_tick:
            self.track_programs.clear()
        self.program_tick, self.program, self.track_programs[track] = now, program, program
        self.bank = self.next_bank


def play(messages: Sequence[TimedMessage], changes: Counter[str]) -> Sequence[tuple[int, ...]]:
    """Simulate MIDI playback, and return the non-drum notes as (start, duration, pitch, velocity, program) in ticks.

    At one tick, the messages that precede a track's notes come first, since they may set up another track's channel.
    """
    dialects = {message.data[:3:2] for _, _, _, message in messages if message.type == "sysex"}
    only_gs = _GS in dialects and _XG not in dialects  # Roland has pitched instruments in Yamaha's drum banks
    drum_banks = (_GM2_DRUM_BANK, *(() if only_gs else _XG_DRUM_BANKS))
    ports_in_use: dict[int, list[_Channel]] = defaultdict(
        lambda: [_Channel(number == DRUM_CHANNEL, drum_banks, changes) for number in range(16)]
    )
    ports, ends, notes = defaultdict[int, int](int), {}, []
    for now, _, track, message in sorted(messages, key=lambda each: each[:2]):
        ends[track] = now
        if message.type == "midi_port":
            ports[track] = message.port
        channels = ports_in_use[ports[track]]
        if message.type == "sysex" and (match := _GS_RHYTHM_PART.match(bytes(message.data))):
            channels[_GS_CHANNELS[match[1][0] & 15]].rhythm = match[2] != b"\0"
        if message.is_meta or not hasattr(message, "channel"):
            continue
        channel = channels[message.channel]
        if message.type == "note_on" and message.velocity:
            if channel.drums:
                changes["drum notes dropped"] += 1
            else:
                notes.append(channel.press(now, track, message.note, message.velocity))
        elif message.type in _NOTE_MESSAGES:
            channel.release(now, (track, message.note))
        elif message.type == "control_change":
            channel.control(now, message.control, message.value)
        elif message.type == "program_change":
            channel.change_program(now, track, message.program)
        elif message.type == "pitchwheel":
            changes["pitch bends ignored"] += message.pitch != 0
    for channel in chain.from_iterable(ports_in_use.values()):
        for (track, _), note in (channel.held | channel.sustained).items():
            note.end = ends[track]
            changes["unreleased notes ended with their track"] += 1
    kept = [(n.start, n.end - n.start, n.pitch, n.velocity, n.program) for n in notes if n.end and n.end > n.start]
    changes["notes of no length dropped"] += len(notes) - len(kept)
    return kept


def timed_messages(tracks: Sequence[Any]) -> Iterator[TimedMessage]:
    """Yield each MIDI message with its absolute tick and track number, one track after another."""
    for number, track in enumerate(tracks):
        now, follows_note = 0, False
        for message in track:
            now += message.time
            follows_note = message.type in _NOTE_MESSAGES or (follows_note and not message.time)
            yield now, follows_note, number, message
