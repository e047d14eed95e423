"""Reads tagged text whose spans are given as character offsets."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from rnnkit.errors import DataError
from rnnkit.inputs.text.tokens import Tokenizer, choose_unit, locate
from rnnkit.io import formats
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, ReadOptions, Source, Tagged, show
from rnnkit.io.labels import label_names, named
from rnnkit.io.readers import tagged_examples
from rnnkit.io.records import Record
from rnnkit.io.schemes import Scheme
from rnnkit.io.values import as_label, as_text, is_list, is_missing, parsed, unwrapped

RAW_TEXT_CUTS = ["clitics", "hyphens"]
"""Where raw text is cut for training, so that nearly every span starts and ends with a token."""

_KEYS = (
    ("start", "start_offset", "begin", "start_char"),
    ("end", "end_offset", "end_char"),
    ("label", "type", "entity", "tag", "labels", "entity_group"),
)


def read_tagged_text(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Tagged]:
    """Read what `read_tagged` does, or else texts with lists of spans, which become tokens with BIO tags."""
    records = formats.read_records(source, formats.TAGGED, options)
    texts = [each.input for each in records.examples if isinstance(each.input, str)]
    targets = (parsed(each.target, each.target_place) for each in records.examples if isinstance(each.input, str))
    first = next((target[0] for target in map(unwrapped, targets) if is_list(target) and len(target)), ())
    if not texts or not (is_list(first) or isinstance(first, Mapping)):
        return tagged_examples(records, options, label_names(options))
    tokenize = options.tokenize or Tokenizer(choose_unit(texts), aligned=True, cuts=RAW_TEXT_CUTS, links=True).split
    records.examples = [_tagged(record, tokenize, options, records.changed) for record in records.examples]
    records.format, records.tokenized = f"{records.format} with spans as character offsets", True
    return tagged_examples(records, options, names=[])


def _tagged(
    record: Record, tokenize: Callable[[str], list[str]], options: ReadOptions, changes: Counter[str]
) -> Record:
    place, spans = record.target_place, unwrapped(parsed(record.target, record.target_place))
    text = "" if is_missing(record.input) else as_text(record.input, record.input_place)
    spans = [] if is_missing(spans) else spans
    if not isinstance(text, str) or not is_list(spans):
        raise DataError(f"{record.place}: expected a text and a list of spans, found {show(text)} and {show(spans)}")
    tokens = tokenize(text)
    starts, ends = (offsets.tolist() for offsets in locate([text], [tokens]))
    chunks: list[tuple[int, int, str]] = []
    for start, end, label in sorted({_span(span, text, place) for span in spans}, key=lambda s: (s[0] - s[1], s)):
        first, after = bisect_right(ends, start), bisect_left(starts, end)
        if first >= after or any(first < chunk[1] and chunk[0] < after for chunk in chunks):
            changes["span(s) left out, as they are blank or overlap a longer one"] += 1
            continue
        changes["span(s) widened to whole tokens"] += starts[first] < start or end < ends[after - 1]
        chunks.append((first, after, named(label, label_names(options), place)))
    return record._replace(input=tokens, target=Scheme("BIO").tags(chunks, len(tokens)))


def _span(span: Any, text: str, place: str) -> tuple[int, int, str]:
    """Validate a span that is written as [start, end, label], or as an object with such fields."""
    parts, written = span, None
    if isinstance(span, Mapping):
        fields = span["value"] if isinstance(span.get("value"), Mapping) else span
        parts = [next((fields[key] for key in keys if key in fields), None) for keys in _KEYS]
        written = fields.get("text")
    if not is_list(parts) or len(parts) != 3 or not all(isinstance(offset, Integral) for offset in parts[:2]):
        raise DataError(f"{place}: expected a span as [start, end, label] or with those fields, found {show(span)}")
    start, end, label = parts
    if not 0 <= start < end <= len(text) or written not in (None, text[start:end]):
        found = f"{show(span, 100)} marks {show(text[max(start, 0) : end])} in a text of {len(text):,}"
        raise DataError(f"{place}: expected offsets that count characters from 0 and exclude the end, but {found}")
    return start, end, as_label(label[0] if is_list(label) and len(label) == 1 else label, place)
