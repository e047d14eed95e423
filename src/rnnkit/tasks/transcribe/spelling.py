"""The two ways in which a network can write a transcript: in characters, or in subwords and characters."""

from collections.abc import Sequence

from rnnkit.batch import Rows
from rnnkit.inputs.audio.features import FRAMES_PER_SECOND, FRAMES_PER_STEP
from rnnkit.tasks.labels import numbering
from rnnkit.tasks.transcribe.search import BLANK
from rnnkit.tasks.transcribe.subwords import splitter

CHARACTER_SLOTS = 2
"""CTC distributions (slots) per time step for characters, of which fast speech has more than one a step."""


class Spelling:
    """The symbols of one CTC output layer. `alphabet` has the blank and then the characters."""

    def __init__(self, alphabet: Sequence[str], subwords: Sequence[str] = ()) -> None:
        self.name = "subwords" if subwords else "characters"
        self.symbols = [BLANK, *subwords, *alphabet[1:]]  # characters come last, since training may add more
        self.slots = 1 if subwords else CHARACTER_SLOTS
        self.slots_per_second = self.slots * FRAMES_PER_SECOND / FRAMES_PER_STEP
        # Where subwords begin with a space, so does each transcript, so that its first word is like any other.
        self.prefix = " " * any(subword.startswith(" ") for subword in subwords)
        self._subwords = subwords

    def encode(self, texts: Sequence[str]) -> Rows:
        """Convert texts to the numbers of their symbols, leaving out unknown characters."""
        numbers, split = numbering(self.symbols), splitter(self._subwords)
        return Rows.of([[numbers[each] for each in split(self.prefix + text) if each in numbers] for text in texts])
