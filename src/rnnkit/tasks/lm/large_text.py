"""A language model's corpus that is too large for memory. It is sampled, then tokenised into a temporary file."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import batched, islice
from pathlib import Path
from zlib import crc32

from rnnkit import limits
from rnnkit.batch import Batch
from rnnkit.errors import DataError
from rnnkit.inputs.base import Tokenized
from rnnkit.io import fasta
from rnnkit.io.examples import Dataset, Source, Text
from rnnkit.io.files import extension, file_lines, file_text, files_under
from rnnkit.io.formats import STRUCTURED_SUFFIXES, existing_path
from rnnkit.kernels.jit import cache_folder
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.lm.defaults import language_defaults
from rnnkit.tasks.lm.streams import Passage, passages
from rnnkit.tasks.lm.task import LanguageModel
from rnnkit.tasks.lm.token_file import mapped_tokens

_MAX_BYTES_IN_MEMORY = 16_000_000  # as lists of tokens, text takes some 50 times its size
_ASSUMED_COMPRESSION_RATIO = 4
_PIECE_CHARACTERS = 2000
_MAX_SAMPLED_PIECES = 3000  # a larger sample is halved
_HELD_OUT_PIECES = 64
_PIECES_PER_BLOCK = 128
_BYTE_ORDER_MARKS = re.compile("(?<=\n)\ufeff+")


def large_path(source: Source, encoding: str, stream: bool) -> Path | None:
    """Return the path of `source` if it is a plain-text corpus too large to load into memory, or else None."""
    if not isinstance(source, str | os.PathLike):
        return None
    files = files_under(path := existing_path(source))
    if any(extension(file) in (fasta.SUFFIXES if stream else STRUCTURED_SUFFIXES) for file in files):
        return None
    is_large = sum(map(_uncompressed_size, files)) > _MAX_BYTES_IN_MEMORY
    return path if is_large and (stream or not _opens_as_fasta(files[0], encoding)) else None


def _uncompressed_size(file: Path) -> int:
    """Estimate the number of bytes of text in a file."""
    compressed = extension(file) != file.suffix.lower()
    return file.stat().st_size * (_ASSUMED_COMPRESSION_RATIO if compressed else 1)


def _opens_as_fasta(file: Path, encoding: str) -> bool:
    non_blank = (line for lines in file_lines(file, encoding) for line in lines if line.strip())
    return fasta.is_fasta(extension(file), list(islice(non_blank, 2)))


class LargeText:
    """A language-model corpus too large for memory: one running text (`stream`), or one item per non-blank line.

    It is read in chunks of text, called pieces. `sample` has evenly spaced ones, and `held_out` some for validation.
    """

    def __init__(self, path: Path, encoding: str, stream: bool, hold_out: bool, log: Callable[[str], None]) -> None:
        self._path, self._encoding, self._stream, self._log = path, encoding, stream, log
        log(f"{path}: too large to keep in memory; the tokens and the defaults follow from a sample")
        sample, characters, self.checksum = self._survey()
        gap = max(len(sample) // _HELD_OUT_PIECES, 10)
        self._left_out = set(list(sample)[gap // 2 :: gap] if hold_out else ())
        self.held_out = self._examples([sample.pop(number) for number in sorted(self._left_out)])
        self.scale = characters / sum(map(len, sample.values()))
        description = f"{characters:,} characters of {'running text' if stream else 'one item per line'}, sampled"
        self.sample: Dataset[Text] = Dataset(self._examples(list(sample.values())), str(path), description)

    def defaults(self, tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        return language_defaults(tokenized, overrides, round(tokenized.size * self.scale))

    def batch(self, task: LanguageModel, initial: LanguageModel | None) -> Batch:
        """Tokenise the whole corpus, and update `task`, which was fitted to the sample, with the full token counts."""
        folder = cache_folder()  # the system's temporary folder is often in memory
        self._log(f"tokenising into a temporary file in {folder}")
        pieces = (piece for number, piece in enumerate(self._pieces()) if number not in self._left_out)
        blocks = map("".join, batched(pieces, _PIECES_PER_BLOCK, strict=False))
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            batch, counts = mapped_tokens(folder, blocks, task.features, task.window)
        except OSError as error:
            advice = "set RNNKIT_CACHE to another folder"
            raise DataError(f"{folder}: cannot be written: {error.strerror}; {advice}") from error
        task.count(counts, initial)
        task.known = task.known[:0]
        return batch

    def _survey(self) -> tuple[dict[int, str], int, int]:
        """Scan the corpus, and return evenly spaced text chunks keyed by index, its character count and its CRC."""
        sample, stride, characters, checksum = dict[int, str](), 1, 0, 0
        for number, piece in enumerate(self._pieces()):
            characters, checksum = characters + len(piece), crc32(piece.encode(errors="surrogatepass"), checksum)
            if number % stride == 0:
                sample[number] = piece
                if len(sample) > _MAX_SAMPLED_PIECES:
                    sample, stride = dict(list(sample.items())[::2]), 2 * stride
        if not any(map(str.strip, sample.values())):
            raise DataError(f"{self._path}: expected text, found only blank lines")
        return sample, characters, checksum

    def _examples(self, pieces: list[str]) -> list[Text]:
        """Convert chunks of the corpus to examples: one passage per chunk of running text, or else one per line."""
        return list(map(Passage, pieces) if self._stream else "".join(pieces).split("\n")[:-1])

    def _pieces(self) -> Iterator[str]:
        rest = ""
        for file in files_under(self._path):
            for block in self._running_text(file) if self._stream else self._items(file):
                pieces = list(passages(rest + block, _PIECE_CHARACTERS, whole_lines=not self._stream))
                yield from pieces[:-2]  # where the last two end may depend on the next block
                rest = "".join(pieces[-2:])
        yield from passages(rest, _PIECE_CHARACTERS, whole_lines=not self._stream)

    def _running_text(self, file: Path) -> Iterator[str]:
        last = "\n"
        for block in file_text(file, self._encoding):
            if "\ufeff" in block:
                block = _BYTE_ORDER_MARKS.sub("", last + block)[1:]
            last = block[-1:] or last
            yield block
        if last != "\n":
            yield "\n"

    def _items(self, file: Path) -> Iterator[str]:
        read = 0
        for lines in file_lines(file, self._encoding):
            if len(longest := max(lines, key=len)) > limits.CORPUS_ITEM_CHARACTERS:
                place = f"{file}, line {read + lines.index(longest) + 1}"
                raise DataError(f"{place}: {len(longest):,} characters are too many for one item; use --stream")
            read += len(lines)
            yield "\n".join([*(line.strip(" \t") for line in lines if line and not line.isspace()), ""])
