"""CoNLL columns and CoNLL-U: a token a line, and a blank line between sentences."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from rnnkit.data.columns import Row, column_number
from rnnkit.data.examples import Dataset, ReadOptions, show
from rnnkit.data.records import Layout, Record, Target
from rnnkit.data.schemes import Scheme
from rnnkit.errors import DataError

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".bioes")
_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_HEADER_NAMES = (("token", "tokens", "word", "words", "form", "text"), ("tag", "tags", "label", "ner", "ner_tag"))


def conll_records(lines: list[str], name: str, suffix: str, layout: Layout, options: ReadOptions) -> Dataset[Record]:
    """Read either format. A record's place is the line on which its sentence starts."""
    first = next((line.split("\t") for line in lines if line.strip() and not line.startswith("#")), [""])
    if suffix == ".conllu" or (len(first) == len(_CONLLU_COLUMNS) and _CONLLU_ID.fullmatch(first[0])):
        sentences, names, usual, format_name = _conllu_sentences(lines, name), _CONLLU_COLUMNS, (1, 3), "CoNLL-U"
    else:
        sentences, names = _column_sentences(lines, name, layout)
        usual, format_name = _usual_columns(sentences, names), "CoNLL columns"
    token, tag = usual
    if options.text_column is not None:
        token = column_number(options.text_column, names, "--text-column", name)
    if options.label_column is not None:
        tag = column_number(options.label_column, names, "--label-column", name)
    records = [
        Record(f"{name}, line {rows[0].line}", [row.cells[token] for row in rows], [row.cells[tag] for row in rows])
        for rows in sentences
    ]
    if layout.target is not Target.NONE and records:
        if token == tag:
            raise DataError(f"{records[0].place}: expected a token and a tag, found one column\n{layout.expected}")
        if all(value == "_" for record in records for value in record.target):
            raise DataError(f"{name}: column {tag + 1} holds no tags, only '_'; pick another with --label-column")
        if 2 * sum(value.count(" ") > 1 for value in records[0].input) > len(records[0].input) > 1 == len(records):
            raise DataError(f"{records[0].place}: expected a token a line, found whole texts\n{layout.expected}")
    return Dataset(records, name, f"{format_name} (tokens in column {token + 1}, tags in column {tag + 1})")


def _sentences(lines: list[str], split: Callable[[str], list[str] | None]) -> Iterator[list[Row]]:
    """Group rows between blank lines. `split` gives no cells for a boundary, and None for a line to pass over."""
    rows: list[Row] = []
    for number, line in enumerate([*lines, ""], 1):
        cells = split(line) if line.strip() else []
        if cells:
            rows.append(Row(number, cells))
        elif cells is not None and rows:
            yield rows
            rows = []


def _conllu_sentences(lines: list[str], name: str) -> list[list[Row]]:
    sentences = list(_sentences(lines, lambda line: None if line.startswith("#") else line.rstrip(" \t").split("\t")))
    for row in (row for rows in sentences for row in rows):
        if len(row.cells) != len(_CONLLU_COLUMNS) or not _CONLLU_ID.fullmatch(row.cells[0]):
            raise DataError(
                f"{name}, line {row.line}: expected CoNLL-U's 10 columns, separated by tabs and starting with a "
                f"number, found {len(row.cells)} starting with {show(row.cells[0])}"
            )
    # Ranges (1-2) and empty nodes (5.1) are not words of the sentence.
    return [words for rows in sentences if (words := [row for row in rows if row.cells[0].isdecimal()])]


def _split_columns(line: str) -> list[str]:
    """Tabs separate the columns of a line that has them, else spaces do. No other white space does."""
    line = line.rstrip(" \t")
    cells = [cell.strip(" ") or cell for cell in line.split("\t") if cell] if "\t" in line else line.split(" ")
    if "" in cells:
        cells = [cell for cell in cells if cell]
    return [] if cells[0].startswith("-DOCSTART-") else cells


def _column_sentences(lines: list[str], name: str, layout: Layout) -> tuple[list[list[Row]], list[str]]:
    """The sentences, and the names of the columns: empty strings unless there is a header."""
    sentences = list(_sentences(lines, _split_columns))
    if not sentences:
        return [], ["", ""]
    width = Counter(len(row.cells) for rows in sentences for row in rows).most_common(1)[0][0]
    for row in (row for rows in sentences for row in rows):
        if len(row.cells) != width:
            advice = "; only CoNLL-U has comments" if row.cells[0].startswith("#") else ""
            raise DataError(
                f"{name}, line {row.line}: expected {width} column(s) as on the other lines, found {len(row.cells)} "
                f"in {show(lines[row.line - 1])}{advice}\n{layout.expected}"
            )
    first = [cell.casefold() for cell in sentences[0][0].cells]
    if not all(set(first) & set(usual) for usual in _HEADER_NAMES):
        return sentences, [""] * width
    del sentences[0][0]
    return [rows for rows in sentences if rows], first


def _usual_columns(sentences: list[list[Row]], names: list[str]) -> tuple[int, int]:
    """The token is first and the tag last, unless a header or the values say otherwise."""
    if any(names):
        token, tag = (next(index for index, name in enumerate(names) if name in usual) for usual in _HEADER_NAMES)
        return token, tag
    last = len(names) - 1
    sample = sentences[:200]

    def has_prefixes(column: int) -> bool:
        return Scheme.detect([row.cells[column] for row in rows] for rows in sample).has_prefixes

    if last > 1 and all(row.cells[0].isdecimal() for rows in sentences for row in rows):
        return 1, last  # the first column numbers the tokens
    return (1, 0) if last == 1 and has_prefixes(0) and not has_prefixes(1) else (0, last)
