"""`Piece`, a piece of music, which the task `music` takes as input and returns as a sample."""

from dataclasses import dataclass
from typing import Any

from rnnkit.io.examples import FilePath
from rnnkit.storage.outputs import write_atomically
from rnnkit.tasks.music.midi import midi_bytes
from rnnkit.tasks.music.notes import TEMPO, Notes, pitch_name, roll_of_notes
from rnnkit.tasks.music.piano_roll import picture_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Piece:
    """A piece of music: a list of notes, or a piano roll."""

    notes: Notes
    """The notes in time order, as a structured array: `start`, `duration` (beats), `pitch`, `velocity`, `program`."""
    tempo: float = TEMPO
    """The tempo in beats per minute."""
    steps: int | None = None
    """The length in beats if the piece is a piano roll, and otherwise None."""
    name: str = "a sample"
    """The file or example that the piece came from, for messages."""
    given: int = 0
    """For sampled music, the number of leading notes that came from the prompt rather than from the model."""

    def __len__(self) -> int:
        """The number of notes or, for a piano roll, of beats."""
        return len(self.notes) if self.steps is None else self.steps

    def __repr__(self) -> str:
        return f"<rnnkit piece: {self.describe()}>"

    def describe(self) -> str:
        unit = f"notes at {self.tempo:.0f} beats a minute" if self.steps is None else "steps"
        opening = " ".join(map(pitch_name, self.notes["pitch"][:8].tolist()))
        return f"{self.name}, {len(self):,} {unit}" + (f", from {opening}" if opening else "")

    def roll(self) -> list[list[int]]:
        """Return the piece as a piano roll: for each beat, the list of MIDI pitches that sound."""
        return roll_of_notes(self.notes, self.steps or 0)

    def as_json(self) -> Any:
        """Convert the piece to the plain data that a JSON music file holds."""
        return {"tempo": self.tempo, "notes": self.notes.tolist()} if self.steps is None else self.roll()

    def save(self, path: FilePath) -> None:
        """Write a MIDI file atomically: if this fails, an existing file is unchanged."""
        write_atomically(path, midi_bytes(self.notes, self.tempo))

    def draw(self, path: FilePath) -> None:
        """Write a PNG picture of the piano roll."""
        write_atomically(path, picture_bytes(self.notes, self.given))
