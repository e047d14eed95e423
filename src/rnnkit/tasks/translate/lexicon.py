"""Reads pronunciation lexicons, where each line has a word and then its symbols, with only spaces between them."""

import os
import re
from itertools import islice

from rnnkit.io.examples import ReadOptions, Source
from rnnkit.io.files import Lines, extension
from rnnkit.io.formats import STRUCTURED_SUFFIXES, existing_path
from rnnkit.io.records import Record, Records

_SUFFIXES = (".dict", ".lex")
_ENTRY = re.compile(r" *(\S+?)(?:\(\d+\))?[ \t]+(.*?)(?: #.*)?")  # `word(2)` is a word's second pronunciation
_SYMBOLS = re.compile(r"[^\s,;|]+ +(?:[^\s,;|]{1,3}(?: |$))+(#.*)?")
_COMMENT = (";;;", "# ")


def lexicon_records(source: Source, options: ReadOptions) -> Records | None:
    """Read a lexicon, which its suffix shows or else its lines of short symbols. None if the source is not one."""
    if not isinstance(source, str | os.PathLike) or not (path := existing_path(source)).is_file():
        return None
    if extension(path) in STRUCTURED_SUFFIXES or options.chosen:
        return None
    lines = Lines(path, options.encoding)
    top = "\n".join(line.strip() for line in islice(lines, 1000) if not line.startswith(_COMMENT)).strip()
    if extension(path) not in _SUFFIXES and not all(map(_SYMBOLS.fullmatch, top.split("\n"))):
        return None
    records = Records([], str(path), "lexicon")
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith(_COMMENT):
            word, symbols = entry.groups() if (entry := _ENTRY.fullmatch(line)) else (line, None)
            records.examples.append(Record(f"{path}, line {number}", word, symbols))
    return records
