"""Reader of FASTA: a header that starts with `>`, then a sequence of bases or amino acids on any number of lines."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, show
from rnnkit.io.records import Record, Records
from rnnkit.io.table import TableSchema, TargetType

SUFFIXES = (".fasta", ".fa", ".fas", ".fna", ".faa", ".ffn", ".frn")
_RESIDUES = re.compile(r"[A-Z*.-]{8,}|[a-z*.-]{8,}|[ACGTUNacgtun]{8,}")
_STRAY = re.compile(r"[^A-Za-z*.-]")
_SPAN = re.compile(r"(.+):(\d{1,12})-(\d{1,12})")
_LABELS = "as in '>name label=promoter'"
_TAGS = "as in '>name spans=exon:1-30,exon:61-90', or as a letter for each after the sequence and a line '+'"


class Entry(NamedTuple):
    """One FASTA entry: its header, and its sequence lines with their line numbers."""

    name: str  # of the file
    line: int
    header: str
    lines: list[tuple[int, str]]

    @property
    def place(self) -> str:
        return f"{self.name}, line {self.line}"

    def field(self, key: str) -> str | None:
        """Return the value of `key=value` in the header. A value with spaces is quoted, or in brackets as at NCBI."""
        key = re.escape(key)
        pattern = rf'\[{key}=([^]]{{0,1000}})]|(?<![^\s>|;]){key}=(?:"([^"]*)"|([^\s|;]*))'
        match = re.search(pattern, self.header, re.IGNORECASE)
        return match and match[match.lastindex or 0]

    def sequence(self) -> str:
        for number, line in self.lines:
            if stray := _STRAY.search(line):
                raise DataError(f"{self.name}, line {number}: expected bases or amino acids, found {show(stray[0])}")
        return "".join(line for _, line in self.lines).upper()


def is_fasta(suffix: str, top: list[str]) -> bool:
    """Whether a file is FASTA, by its suffix or its first non-blank lines. Quoted prose also starts with `>`."""
    return suffix in SUFFIXES or (len(top) > 1 and top[0][0] == ">" and bool(_RESIDUES.fullmatch(top[1].strip())))


def entries(blocks: Iterable[list[str]], name: str) -> Iterator[list[Entry]]:
    """Parse FASTA incrementally: for each block of lines, yield the entries that it completes."""
    found: list[Entry] = []
    number = 0
    for lines in blocks:
        for number, line in enumerate(lines, number + 1):  # noqa: B020
            if line.lstrip().startswith(">"):
                found.append(Entry(name, number, line.strip(), []))
            elif (letters := "".join(line.split())) and not letters.startswith(";"):
                if not found:
                    raise DataError(
                        f"{name}, line {number}: expected a header that starts with '>', found {show(line)}"
                    )
                found[-1].lines.append((number, letters))
        yield found[:-1]
        del found[:-1]
    yield found


def fasta_records(lines: list[str], name: str, schema: TableSchema, options: ReadOptions) -> Records:
    """Parse FASTA into upper-case sequences, with targets from their headers or their lines of tags."""
    found = [entry for block in entries([lines], name) for entry in block]
    if schema.target is TargetType.NONE:
        records = [Record(entry.place, untagged(entry)) for entry in found]
    elif schema.target is TargetType.TAGS:
        records = _tagged(found, name)
    elif schema.target in (TargetType.CLASS, TargetType.NUMBER):
        keys = options.listed("label_column") or schema.target_names
        key = next((key for key in keys if any(entry.field(key) for entry in found[:1000])), None)
        if found and key is None:
            raise DataError(
                f"{found[0].place}: expected a label in the header, {_LABELS}, found {show(found[0].header)}; "
                "name another key with --label-column"
            )
        records = [Record(entry.place, entry.sequence(), entry.field(str(key))) for entry in found]
    else:
        raise DataError(f"{name}: this task cannot read FASTA\n{schema.expected}")
    return Records(records, name, "FASTA", upper_case=True)


def untagged(entry: Entry) -> str:
    """Return a FASTA entry's sequence, without any per-residue tags that follow a `+` line."""
    halves = _sequence_and_tags(entry)
    return halves[0] if halves else entry.sequence()


def _sequence_and_tags(entry: Entry) -> tuple[str, str] | None:
    """Split an entry into sequence and tags at a `+` line, as in FASTQ. Returns None if it has no such line."""
    texts = [line for _, line in entry.lines]
    if "+" not in texts:
        return None
    middle = texts.index("+")
    return entry._replace(lines=entry.lines[:middle]).sequence(), "".join(texts[middle + 1 :])


def _tagged(found: list[Entry], name: str) -> list[Record]:
    spanned = any(entry.field("spans") for entry in found)
    records = []
    for entry in found:
        if halves := _sequence_and_tags(entry):
            sequence, tags = halves[0], list(halves[1])
        elif spanned:
            sequence = entry.sequence()
            tags = _span_tags(entry, len(sequence))
        else:
            raise DataError(f"{entry.place}: expected tags for this sequence, {_TAGS}")
        records.append(Record(entry.place, list(sequence), tags, entry.field("label")))
    return records


def _span_tags(entry: Entry, length: int) -> list[str]:
    """Convert the header's `spans` to BIO tags. Positions are 1-based and inclusive, as in GFF."""
    tags = ["O"] * length
    for span in filter(None, (entry.field("spans") or "").split(",")):
        match = _SPAN.fullmatch(span.strip())
        if not match or not 1 <= int(match[2]) <= int(match[3]) <= length:
            raise DataError(f"{entry.place}: expected a span such as exon:1-30, within 1-{length}, found {show(span)}")
        start, end = int(match[2]) - 1, int(match[3])
        if set(tags[start:end]) != {"O"}:
            raise DataError(f"{entry.place}: expected spans that do not overlap, found {show(span)} on another")
        tags[start:end] = [f"B-{match[1]}"] + [f"I-{match[1]}"] * (end - start - 1)
    return tags
