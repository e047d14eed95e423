"""Reads a corpus that is too large for memory in numbered pieces, and samples them to fit the task to."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self
from zlib import crc32

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io import fasta
from rnnkit.io.examples import Source, Text
from rnnkit.io.files import extension, file_lines, file_text, files_under
from rnnkit.io.formats import STRUCTURED_SUFFIXES, existing_path
from rnnkit.tasks.lm.streams import Passage, passages

_MAX_BYTES_IN_MEMORY = 16_000_000  # as lists of tokens, text takes some 50 times its size
_ASSUMED_COMPRESSION_RATIO = 4
_PIECE_CHARACTERS = 2000
_MAX_SAMPLED_PIECES = 3000  # a larger sample is halved
_HELD_OUT_PIECES = 64
_PIECES_PER_BLOCK = 128
_BYTE_ORDER_MARKS = re.compile("(?<=\n)\ufeff+")


def _uncompressed_size(file: Path) -> int:
    """Estimate the number of bytes of text in a file."""
    compressed = extension(file) != file.suffix.lower()
    return file.stat().st_size * (_ASSUMED_COMPRESSION_RATIO if compressed else 1)


def _opens_as_fasta(file: Path, encoding: str) -> bool:
    non_blank = (line for lines in file_lines(file, encoding) for line in lines if line.strip())
    return fasta.is_fasta(extension(file), list(islice(non_blank, 2)))


class Survey(NamedTuple):
    """The sample, the size and the checksum of a corpus, from one pass over it."""

    sample: list[str]
    """Every `stride`-th piece."""
    stride: int
    characters: int
    checksum: int

    @property
    def held_out(self) -> dict[int, str]:
        """Evenly spread pieces of the sample to validate on, by their numbers in the corpus."""
        step = max(len(self.sample) // _HELD_OUT_PIECES, 10)
        return {place * self.stride: self.sample[place] for place in range(step // 2, len(self.sample), step)}

    def without(self, numbers: dict[int, str]) -> list[str]:
        """The sample without the pieces that have these numbers in the corpus."""
        return [piece for place, piece in enumerate(self.sample) if place * self.stride not in numbers]


class Corpus(NamedTuple):
    """A file or folder of plain text: one running text with `stream`, and otherwise an item per non-blank line."""

    path: Path
    encoding: str
    stream: bool

    @classmethod
    def at(cls, source: Source, encoding: str, stream: bool) -> Self | None:
        """Open `source` if it is plain text and too large for the in-memory readers. Otherwise return None."""
        if not isinstance(source, str | os.PathLike):
            return None
        files = files_under(path := existing_path(source))
        if any(extension(file) in (fasta.SUFFIXES if stream else STRUCTURED_SUFFIXES) for file in files):
            return None
        size = sum(map(_uncompressed_size, files))
        if size <= _MAX_BYTES_IN_MEMORY or (not stream and _opens_as_fasta(files[0], encoding)):
            return None
        return cls(path, encoding, stream)

    def survey(self) -> Survey:
        sample, stride, characters, checksum = list[str](), 1, 0, 0
        for number, piece in enumerate(self._pieces()):
            characters, checksum = characters + len(piece), crc32(piece.encode(errors="surrogatepass"), checksum)
            if number % stride == 0:
                sample.append(piece)
                if len(sample) > _MAX_SAMPLED_PIECES:
                    sample, stride = sample[::2], 2 * stride
        if not any(map(str.strip, sample)):
            raise DataError(f"{self.path}: expected text, found only blank lines")
        return Survey(sample, stride, characters, checksum)

    def blocks(self, left_out: dict[int, str]) -> Iterator[str]:
        """Yield the text in large blocks, without the pieces that have these numbers."""
        pieces = (piece for number, piece in enumerate(self._pieces()) if number not in left_out)
        while block := "".join(islice(pieces, _PIECES_PER_BLOCK)):
            yield block

    def examples(self, pieces: list[str]) -> list[Text]:
        """Convert pieces to the examples that the in-memory readers would give."""
        return list(map(Passage, pieces) if self.stream else "".join(pieces).split("\n")[:-1])

    def _pieces(self) -> Iterator[str]:
        rest = ""
        for file in files_under(self.path):
            for block in self._running_text(file) if self.stream else self._items(file):
                pieces = list(passages(rest + block, _PIECE_CHARACTERS, whole_lines=not self.stream))
                yield from pieces[:-2]  # where the last two end may depend on the next block
                rest = "".join(pieces[-2:])
        yield from passages(rest, _PIECE_CHARACTERS, whole_lines=not self.stream)

    def _running_text(self, file: Path) -> Iterator[str]:
        last = "\n"
        for block in file_text(file, self.encoding):
            if "\ufeff" in block:
                block = _BYTE_ORDER_MARKS.sub("", last + block)[1:]
            last = block[-1:] or last
            yield block
        if last != "\n":
            yield "\n"

    def _items(self, file: Path) -> Iterator[str]:
        read = 0
        for lines in file_lines(file, self.encoding):
            if len(longest := max(lines, key=len)) > limits.CORPUS_ITEM_CHARACTERS:
                place = f"{file}, line {read + lines.index(longest) + 1}"
                raise DataError(f"{place}: {len(longest):,} characters are too many for one item; use --stream")
            read += len(lines)
            yield "\n".join([*(line.strip(" \t") for line in lines if line and not line.isspace()), ""])
