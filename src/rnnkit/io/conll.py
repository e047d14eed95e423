"""Reader of CoNLL columns and CoNLL-U: one token per line, and a blank line between sentences."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, show
from rnnkit.io.media import MEDIA_KINDS, kind_of
from rnnkit.io.records import Record, Records
from rnnkit.io.roles import SEQUENCE_ID, STEP_LABELS
from rnnkit.io.schemes import Scheme
from rnnkit.io.table import TableSchema, TargetType, column_number
from rnnkit.io.values import shape_of

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".bioes")
_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_HEADER_NAMES = (("token", "tokens", "word", "words", "form", "text"), ("tag", "tags", "label", "ner", "ner_tag"))
_MAX_SENTENCE = 200  # tokens; a file of more that has no blank line is taken to have lost its boundaries
_MAX_UNPUNCTUATED = 40
_USUAL_SENTENCE = 10
_SENTENCE_END = re.compile("[.!?。！？؟।]+")
_CONTINUES_SPAN = re.compile("[IMEL]([-_]|$)")


class _Sentence(NamedTuple):
    line: int  # on which it starts
    rows: list[list[str]]

    def column(self, index: int) -> list[str]:
        return [cells[index] for cells in self.rows]


def conll_records(
    text: Iterable[str], name: str, suffix: str, schema: TableSchema, options: ReadOptions, size: int | None = None
) -> Iterator[Records]:
    """Parse CoNLL or CoNLL-U in parts of about `size` sentences, or whole. The first part decides the columns.

    A record's place is the line on which its sentence starts.
    """
    start, names = 1, None
    for lines in _whole_sentences(text, size):
        if names is None:
            first = next((line.split("\t") for line in lines if line.strip() and not line.startswith("#")), [""])
            is_conllu = suffix == ".conllu" or (len(first) == len(_CONLLU_COLUMNS) and _CONLLU_ID.fullmatch(first[0]))
        if is_conllu:
            sentences, names, usual = _conllu_sentences(lines, name, start), _CONLLU_COLUMNS, (1, 3)
        else:
            sentences = _column_sentences(lines, name, start, schema, len(names or ()))
            if names is None:
                names = _take_header(sentences)
                usual = _default_columns(sentences, names)
        if usual[0] == 1 and len(names) > 2:
            sentences = [part for sentence in sentences for part in _split_at_restarts(sentence)]
        yield _records(sentences, names, usual, name, schema, options)
        start += len(lines)


def is_table(top: list[str], options: ReadOptions) -> bool:
    """Whether the first lines of tagged data are a TSV table with a header: of spans, numbers or numbered sentences."""
    names, cells = ([cell.strip(' "').casefold() for cell in line.split("\t")] for line in [*top, ""][:2])
    has_id = options.id_column or any(name != "id" and SEQUENCE_ID.fullmatch(name) for name in names)
    has_tokens = not set(names).isdisjoint(_HEADER_NAMES[0])
    holds = "list" if has_tokens else "number"
    is_header = not set(names).isdisjoint((*STEP_LABELS, *_HEADER_NAMES[1], "spans", "entities", "prediction"))
    return len(names) > 1 and bool(
        has_id or (is_header and "number" not in map(shape_of, names) and holds in map(shape_of, cells))
    )


def has_tags(top: list[str], tags: Collection[str]) -> bool:
    """Whether plain lines are CoNLL columns: they have one width, and nearly all end with one of a model's tags."""
    rows = [cells for cells in map(_split_columns, top) if cells and cells[0] != "#"]
    tagged = sum(cells[-1] in tags for cells in rows)
    return len(rows) > 1 and len(set(map(len, rows))) == 1 < len(rows[0]) and tagged > 0.8 * len(rows)


def _whole_sentences(lines: Iterable[str], size: int | None) -> Iterator[list[str]]:
    part: list[str] = []
    for line in lines:
        part.append(line)
        if size and len(part) > _USUAL_SENTENCE * size and not line.strip():
            yield part
            part = []
    yield part


def _records(
    sentences: list[_Sentence],
    names: list[str],
    usual: tuple[int, int],
    name: str,
    schema: TableSchema,
    options: ReadOptions,
) -> Records:
    format_name = "CoNLL-U" if names is _CONLLU_COLUMNS else "CoNLL columns"
    token, tag = usual
    for choice in options.listed("text_column"):
        token = column_number(choice, names, "--text-column", name)
    for choice in options.listed("label_column") if schema.target is not TargetType.NONE else ():
        tag = column_number(choice, names, "--label-column", name)
    records = [Record(f"{name}, line {each.line}", each.column(token), each.column(tag)) for each in sentences]
    if schema.target is not TargetType.NONE and records:
        if token == tag:
            raise DataError(f"{records[0].place}: expected a token and a tag, found one column\n{schema.expected}")
        if all(value == "_" for record in records for value in record.target):
            raise DataError(f"{name}: column {tag + 1} holds no tags, only '_'; pick another with --label-column")
        if 2 * sum(value.count(" ") > 1 for value in records[0].input) > len(records[0].input) > 1 == len(records):
            raise DataError(f"{records[0].place}: expected one token per line, found whole texts\n{schema.expected}")
        if len(records) == 1 and kind_of("", records[0].input, MEDIA_KINDS) != "text":
            raise DataError(f"{records[0].place}: expected one token per line, found names of files\n{schema.expected}")
    dataset = Records(records, name, f"{format_name} (tokens in column {token + 1}, tags in column {tag + 1})")
    others = [at for at in range(len(names)) if at not in (token, tag) and _span_types(sentences, at)]
    if others and not options.label_column:
        dataset.notes.append(
            f"column {others[-1] + 1} has tags too; to learn those, give --label-column {others[-1] + 1}"
        )
    if schema.target is TargetType.TAGS and len(records) == 1 and len(records[0].input) > _MAX_SENTENCE:
        (_, tokens, tags, *_), line = records[0], sentences[0].line
        dataset.examples = [
            Record(f"{name}, line {line + start}", tokens[start:end], tags[start:end])
            for start, end in pairwise([*_sentence_starts(tokens, tags), len(tokens)])
        ]
        dataset.notes.append(
            f"no blank line separates sentences, so the tokens were cut into {len(dataset.examples):,}: "
            f"at each full stop, or else after about {_MAX_UNPUNCTUATED} tokens"
        )
    return dataset


def _sentence_starts(tokens: list[str], tags: list[str]) -> list[int]:
    """Choose the token indices at which to cut a file without blank lines into sentences, never inside a span."""
    starts = [0]
    for at, (before, tag) in enumerate(pairwise(tags), 1):
        in_span = before != "O" and (before == tag or _CONTINUES_SPAN.match(tag))
        if not in_span and (_SENTENCE_END.fullmatch(tokens[at - 1]) or at - starts[-1] >= _MAX_UNPUNCTUATED):
            starts.append(at)
    return starts


def _sentences(lines: list[str], start: int, cells_of: Mapping[str, list[str] | None]) -> list[_Sentence]:
    """Group rows into sentences. `cells_of` maps each line to its cells, [] for a boundary, or None to skip it."""
    sentences = []
    rows: list[list[str]] = []
    for number, cells in enumerate(map(cells_of.__getitem__, lines), start):
        if cells:
            if not rows:
                sentences.append(_Sentence(number, rows))
            rows.append(cells)
        elif cells is not None:
            rows = []
    return sentences


def _split_at_restarts(sentence: _Sentence) -> list[_Sentence]:
    """Split a sentence wherever the token numbers in its first column restart at 1."""
    numbers = sentence.column(0)
    starts = [at for at in range(1, len(numbers)) if numbers[at] == "1" and numbers[at - 1] not in ("0", "1")]
    bounds = pairwise([0, *starts, len(numbers)])
    return [_Sentence(sentence.line + start, sentence.rows[start:end]) for start, end in bounds]


def _conllu_sentences(lines: list[str], name: str, start: int) -> list[_Sentence]:
    def split(line: str) -> list[str] | None:
        if line.startswith("#") or not line.strip():
            return None if line.strip() else []
        cells = line.rstrip(" \t").split("\t")
        if len(cells) != len(_CONLLU_COLUMNS) or not _CONLLU_ID.fullmatch(cells[0]):
            raise DataError(
                f"{name}, line {lines.index(line) + start}: expected CoNLL-U's 10 columns, separated by tabs and "
                f"starting with a number, found {len(cells)} starting with {show(cells[0])}"
            )
        return cells if cells[0].isdecimal() else None  # ranges (1-2) and empty nodes (5.1) are not words

    return _sentences(lines, start, {line: split(line) for line in dict.fromkeys(lines)})


def _split_columns(line: str) -> list[str]:
    """Split a line at tabs if it has any, and otherwise at spaces. Other white space is part of a cell."""
    if not line.strip() or line.lstrip(" \t").startswith("-DOCSTART-"):
        return []
    line = line.rstrip(" \t")
    return [cell.strip(" ") or cell for cell in line.split("\t" if "\t" in line else " ") if cell]


def _column_sentences(lines: list[str], name: str, start: int, schema: TableSchema, width: int) -> list[_Sentence]:
    """Parse sentences, checking that every row has `width` columns or, if that is 0, the most common number."""
    # Most lines recur, so each is split once.
    cells_of: dict[str, list[str] | None] = {line: _split_columns(line) for line in dict.fromkeys(lines)}
    rows = [cells for cells in cells_of.values() if cells and not cells[0].startswith("#")]
    if rows and all(len(cells) > 2 and cells[0].isdecimal() for cells in rows):  # so a `#` in that column is no token
        cells_of |= {line: None for line, cells in cells_of.items() if cells and cells[0].startswith("#")}
    sentences = _sentences(lines, start, cells_of)
    if not sentences:
        return []
    width = width or Counter(len(cells) for cells in cells_of.values() if cells).most_common(1)[0][0]
    for line, cells in cells_of.items():
        if cells and len(cells) != width:
            advice = "; only CoNLL-U and files of numbered tokens have comments" if cells[0].startswith("#") else ""
            raise DataError(
                f"{name}, line {lines.index(line) + start}: expected {width} column(s) as on the other lines, "
                f"found {len(cells)} in {show(line)}{advice}\n{schema.expected}"
            )
    return sentences


def _take_header(sentences: list[_Sentence]) -> list[str]:
    """Remove the header row and return its column names, or return empty names if there is no header."""
    first = [cell.casefold() for cell in sentences[0].rows[0]] if sentences else ["", ""]
    if not all(set(first) & set(usual) for usual in _HEADER_NAMES):
        return [""] * len(first)
    del sentences[0].rows[0]
    if not sentences[0].rows:
        del sentences[0]
    return first


def _default_columns(sentences: list[_Sentence], names: list[str]) -> tuple[int, int]:
    """Return the token and tag columns: the first and the last, unless a header or the values show otherwise."""
    if any(names):
        token, tag = (next(index for index, name in enumerate(names) if name in usual) for usual in _HEADER_NAMES)
        return token, tag
    last = len(names) - 1
    token = int(last > 1 and all(cells[0].isdecimal() for sentence in sentences for cells in sentence.rows))
    if last == 1 and _span_types(sentences, 0) and not _span_types(sentences, 1):
        return 1, 0
    while last > token + 1 and _is_nested(sentences, last):
        last -= 1
    return token, last


def _span_types(sentences: list[_Sentence], column: int) -> set[str]:
    """The types of the spans in a column's first sentences. Empty if it does not hold tags with prefixes."""
    sequences = [sentence.column(column) for sentence in sentences[:200]]
    if (
        len({tag for tags in sequences for tag in tags}) > limits.TAGS
        or not (scheme := Scheme.detect(sequences)).has_prefixes
    ):
        return set()
    return {chunk.label for tags in sequences for chunk in scheme.spans(tags)}


def _is_nested(sentences: list[_Sentence], column: int) -> bool:
    """Whether a column of tags has only inner spans: they lie within those of the column before, and share types."""
    outer = _span_types(sentences, column - 1)
    within = all(cells[column] == "O" or cells[column - 1] != "O" for each in sentences[:200] for cells in each.rows)
    inner = _span_types(sentences, column)
    return (
        bool(outer)
        and within
        and (bool(inner & outer) or all(cells[column] == "O" for each in sentences for cells in each.rows))
    )
