"""Reads recordings with their transcripts."""

from typing import NamedTuple, cast
from unicodedata import normalize

from rnnkit.io import formats
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, Media, ReadOptions, Source, show
from rnnkit.io.readers import SkipError, convert, input_of
from rnnkit.io.records import Record
from rnnkit.io.table import TableSchema, TargetType
from rnnkit.io.values import as_text, is_missing

_LAYOUT = TableSchema(
    TargetType.TEXT,
    ("audio", "audio_filepath", "path", "file", "file_name", "wav"),
    ("text", "transcript", "transcription", "sentence", "target"),
    "Expected a table (CSV, TSV or JSONL) with the path of a recording and its transcript, such as:\n"
    "  audio,text\n  clips/0001.wav,turn the light off",
    kinds=("audio",),
)


class Utterance(NamedTuple):
    audio: Media
    text: str
    """The transcript, normalised to NFC and to single spaces."""

    def describe(self) -> str:
        return f"{show(self.audio, 80)} -> {show(self.text, 80)}"


def read_utterances(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Utterance]:
    def example(record: Record) -> Utterance:
        audio = cast(Media, input_of(record))
        text = "" if is_missing(record.target) else as_text(record.target, record.target_place)
        if not (words := normalize("NFC", text if isinstance(text, str) else " ".join(text)).split()):
            raise SkipError("no transcript")
        return Utterance(audio, " ".join(words))

    return convert(formats.read_records(source, _LAYOUT, options), example, _LAYOUT)
