"""The `Task` class of `tag`, and its results."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from rnnkit import limits
from rnnkit.batch import Array, Rows, cut, lengths_of, starts_of
from rnnkit.errors import OptionError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.fitting import batch_items, fit_features
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.inputs.text.tokens import Tokenizer, choose_unit, locate
from rnnkit.io.examples import Dataset, Tagged, Text
from rnnkit.io.labels import limit_labels, require_classes, unseen_labels
from rnnkit.io.readers import read_tagged
from rnnkit.io.schemes import Scheme
from rnnkit.options import FeatureOptions, Unit
from rnnkit.storage.schema import expect
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues, item_defaults, schedule
from rnnkit.tasks.display import Block, LabelDiff, TagDiff
from rnnkit.tasks.labels import expect_distinct, listed, numbering, ranked, softmax, with_new
from rnnkit.tasks.metrics import tag_scores

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_FEW_LABELS = 10


@dataclass(slots=True)
class Span:
    label: str
    text: str
    start: int
    """Character offsets into the input, the end excluded. Ready tokens count as joined by single spaces.

    In a series they count steps, and `text` is empty.
    """
    end: int
    confidence: float
    """The lowest probability, given the whole item, of any of the span's tags."""


@dataclass(slots=True)
class Tagging:
    tokens: list[str]
    """For a series, the numbers of its steps, from 0."""
    tags: list[str]
    spans: list[Span]
    label: str | None = None
    """The label of the whole item (its intent), if the model learned one."""
    probabilities: dict[str, float] | None = None


class _TagTable(NamedTuple):
    """What each of the network's tags means."""

    names: Array
    needs_converting: bool
    """Whether `names` are the network's own, as the user's tag for one of them depends on its neighbours."""
    labels: Array
    """The label of the span that the tag is part of, or None."""
    inside: Array
    joins: Array
    """(from, to): whether the two tags, one after the other, are in the same span."""


class Tag(Task[Tagged, Tagging]):
    """The network learns `tags`, in the `inner` scheme; users give and get tags in their own `scheme`."""

    scheme: str
    inner: str
    tags: list[str]
    labels: list[str]
    """The labels of whole items; empty if the data has none."""

    name = "tag"
    metric = "f1"
    read = staticmethod(read_tagged)

    def __post_init__(self) -> None:
        expect_distinct(self.tags, 1, limits.TAGS)
        expect_distinct(self.labels, 0, limits.LABELS)
        expect(Scheme(self.scheme).has_spans == Scheme(self.inner).has_spans, "two schemes of one kind")

    @staticmethod
    def stratum(example: Tagged) -> Hashable:
        return example.label

    @staticmethod
    def classes(example: Tagged) -> set[Hashable]:
        return set(example.tags)

    @classmethod
    def fit_preprocessor(cls, data: Dataset[Tagged], inputs: Sequence[Any], overrides: OptionValues) -> Preprocessor:
        preprocessor = super().fit_preprocessor(data, inputs, overrides)
        return replace(preprocessor, stride=1) if isinstance(preprocessor, SeriesPreprocessor) else preprocessor

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        found = choose_unit(texts)
        if unit == "subword" or (unit == "char" and found != "char"):
            raise OptionError(f"--unit {unit} does not fit this data: its tags belong to tokens that are {found}s")
        return Tokenizer.fit(texts, unit or found, aligned=True)

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        if tokenized.preprocessor.kind != "text":
            return item_defaults(tokenized, overrides) | {"direct": False, "dropout": 0.1}
        shared = {"embedding": 96, "direct": False, "vocabulary": 28_000}
        if tokenized.tokenizer.unit == "word" and not _meets_new_words(tokenized):
            steps = schedule(tokenized, batch_tokens=512, updates=2800, epochs=(3, 30), batch_items=4)
            return shared | steps | {"hidden": 128, "learning_rate": 0.008, "weight_decay": 0.15, "dropout": 0.3}
        # With neighbours or character pairs among the features, the data is soon learned by heart: go gently.
        fewest = 10 if tokenized.size < 500_000 else 4
        steps = schedule(
            tokenized, batch_tokens=512, updates=1000, epochs=(fewest, 60), batch_items=batch_items(tokenized, 4)
        )
        rate, dropout = (0.3, 0.5) if overrides.get("vectors") else (0.6, 0.4)
        return shared | steps | {"cell": "gru", "hidden": 96, "embedding_rate": rate, "dropout": dropout}

    @classmethod
    def fit(cls, data: Dataset[Tagged], tokenized: Tokenized, options: FeatureOptions, initial: Self | None) -> Self:
        sequences = [example.tags for example in data.examples]
        scheme = Scheme.detect(sequences)
        if initial and all(_is_legal(tags, Scheme(initial.scheme)) for tags in sequences):
            scheme = Scheme(initial.scheme)  # a few new examples may fit several schemes, or have no spans at all
        require_classes(chain(*sequences, initial.tags if initial else []), data.name)
        span_labels = {chunk.label for tags in sequences for chunk in scheme.spans(tags)}
        if initial is None:
            inner = _inner_scheme(scheme, len(span_labels))
        elif scheme.has_spans == Scheme(initial.inner).has_spans:
            inner = Scheme(initial.inner)
        else:
            raise OptionError(f"the model to start from has {initial.scheme} tags, but {data.name} has {scheme.name}")
        tags = {tag for sequence in sequences for tag in _convert(sequence, scheme, inner)}
        if inner.has_spans and "O" not in tags:  # every length needs a legal sequence, which O otherwise provides
            tags |= set(inner.tagset(sorted(span_labels))) - {"O"}
        labels = {example.label for example in data.examples if example.label is not None}
        known_tags = with_new(initial.tags if initial else [], tags)
        known_labels = with_new(initial.labels if initial else [], labels)
        limit_labels(known_tags, data.name, limits.TAGS)
        limit_labels(known_labels, data.name, limits.LABELS)
        return cls(
            fit_features(
                tokenized,
                options,
                initial,
                neighbours=data.kind == "text" and _meets_new_words(tokenized),
            ),
            scheme.name,
            inner.name,
            known_tags,
            known_labels,
        )

    def allowed(self) -> tuple[Array, Array, Array]:
        """Which tags may start an item, follow one another (from, to) and end it."""
        start, transitions, end = Scheme(self.inner).allowed(self.tags)
        scheme, table = Scheme(self.scheme), self._table
        if len(scheme.spans(scheme.tags([(0, 1, "X"), (1, 2, "X")], 2))) == 1:  # it cannot part touching spans (IO)
            transitions &= table.joins | ~table.inside | (table.labels[:, None] != table.labels)
        return start, transitions, end

    def targets(self, examples: Sequence[Tagged], tokenized: Tokenized) -> dict[str, Rows]:
        scheme, inner = Scheme(self.scheme), Scheme(self.inner)
        tags, labels = numbering(self.tags), numbering(self.labels)
        start, _, end = self.allowed()
        filler = tags.get("O", int(np.argmax(start & end)))
        rows = []
        for example in examples:
            sequence = _convert(example.tags, scheme, inner)
            row = [tags.get(tag, -1) for tag in sequence]
            if -1 in row:  # a validation span that training lacks: left out of the loss, though not of the scores
                for first, after, _label in inner.spans(sequence):
                    if -1 in row[first:after]:
                        row[first:after] = [filler] * (after - first)
            rows.append([filler if tag < 0 else tag for tag in row])
        return {
            "tags": Rows.of(rows),
            "labels": Rows.of([[labels[example.label]] if example.label in labels else [] for example in examples]),
        }

    @cached_property
    def _table(self) -> _TagTable:
        inner = Scheme(self.inner)
        labels = [next((chunk.label for chunk in inner.spans([tag])), None) for tag in self.tags]
        joins = np.zeros((len(labels), len(labels)), bool)
        for first, label in enumerate(labels):
            for second in (number for number, other in enumerate(labels) if other == label and label is not None):
                joins[first, second] = len(inner.spans([self.tags[first], self.tags[second]])) == 1
        inside = np.array([label is not None for label in labels])
        renamed = _renamed(self.tags, inner, Scheme(self.scheme))
        return _TagTable(np.array(renamed or self.tags, object), not renamed, np.array(labels, object), inside, joins)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Tagging]:
        lengths = lengths_of(tokenized.sequences)
        tags = cut(self._table.names[outputs["tags"]].tolist(), lengths)
        if self._table.needs_converting:
            inner, scheme = Scheme(self.inner), Scheme(self.scheme)
            tags = [_convert(sequence, inner, scheme) for sequence in tags]
        tokens = (
            tokenized.sequences
            if tokenized.preprocessor.kind == "text"
            else [list(map(str, range(size))) for size in lengths]
        )
        results = list(map(Tagging, tokens, tags, self._spans(tokenized, lengths, outputs), strict=True))
        if self.labels:
            for result, probabilities in zip(results, ranked(self.labels, softmax(outputs["scores"])), strict=True):
                result.label, result.probabilities = next(iter(probabilities)), probabilities
        return results

    def _spans(self, tokenized: Tokenized, lengths: Array, outputs: Outputs) -> list[list[Span]]:
        """The spans of each item, found for all items at once."""
        tags, table = outputs["tags"], self._table
        item_ends = np.add.accumulate(lengths)
        opens = np.empty(len(tags) + 1, bool)
        opens[1:-1] = ~table.joins[tags[:-1], tags[1:]]
        if tokenized.preprocessor.kind != "text" and not Scheme(self.scheme).has_spans:  # a run of steps with one label
            opens[1:-1] = tags[:-1] != tags[1:]
        opens[0] = opens[item_ends] = True
        edges = opens.nonzero()[0]
        confidences = np.minimum.reduceat(outputs["confidence"], edges[:-1])
        inside = table.inside[tags[edges[:-1]]]
        firsts, lasts = edges[:-1][inside], edges[1:][inside] - 1
        items = item_ends.searchsorted(firsts, side="right")
        texts, starts, ends = _places(tokenized, lengths)
        spans: list[list[Span]] = [[] for _ in texts]
        columns = items, table.labels[tags[firsts]], starts[firsts], ends[lasts], confidences[inside]
        for item, label, start, end, confidence in zip(*(column.tolist() for column in columns), strict=True):
            spans[item].append(Span(label, texts[item][start:end], start, end, confidence))
        return spans

    def scores(self, examples: Sequence[Tagged], results: Sequence[Tagging], interval: bool = True) -> Scores:
        gold, predicted = [example.tags for example in examples], [result.tags for result in results]
        scores = tag_scores(gold, predicted, Scheme(self.scheme), interval=interval)
        pairs = [(example.label, result.label) for example, result in zip(examples, results, strict=True)]
        if hits := [label == guess for label, guess in pairs if label is not None and guess is not None]:
            scores["label_accuracy"] = sum(hits) / len(hits)
        return scores

    def unseen(self, examples: Sequence[Tagged]) -> list[str]:
        scheme = Scheme(self.scheme)
        types = (chunk.label for example in examples for chunk in scheme.spans(example.tags))
        labels = (example.label for example in examples if self.labels and example.label is not None)
        return unseen_labels(self._table.labels, types) + unseen_labels(self.labels, labels)

    def describe(self) -> dict[str, Any]:
        types = sorted({label for label in self._table.labels if label is not None})
        return {"types": listed(types)} | ({"labels": listed(self.labels)} if self.labels else {})

    def head(self, size: int, options: FeatureOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.tag.head import TagHead

        return TagHead(
            size, encoder.output_size if options.direct and options.layers else 0, self.allowed(), len(self.labels)
        )

    def printed(self, result: Tagging) -> list[str]:
        tagged = " ".join(map("/".join, zip(result.tokens, result.tags, strict=True)))
        return [tagged] if result.label is None else [tagged, result.label]

    def cost(self, example: Tagged, result: Tagging) -> tuple[float, str]:
        wrong_label = None not in (example.label, result.label) and example.label != result.label
        return sum(map(str.__ne__, example.tags, result.tags, strict=True)) + wrong_label, "wrong tags"

    def confusions(self, example: Tagged, result: Tagging) -> Iterable[tuple[str, str]]:
        return zip(example.tags, result.tags, strict=True)

    def display(self, example: Tagged, result: Tagging) -> list[Block]:
        tags = TagDiff(result.tokens, example.tags, result.tags, merge=not isinstance(example.tokens, list))
        return [tags, LabelDiff([example.label], [result.label])] if example.label and result.label else [tags]


def _places(tokenized: Tokenized, lengths: Array) -> tuple[list[str], Array, Array]:
    """The text of each item, and where in its item each step starts and ends."""
    if tokenized.preprocessor.kind != "text":
        starts = np.arange(lengths.sum()) - starts_of(lengths).repeat(lengths)
        return [""] * len(lengths), starts, starts + 1
    texts = [text if isinstance(text, str) else " ".join(text) for text in tokenized.inputs]
    inputs = tokenized.inputs
    if tokenized.tokenizer.case:  # the tokens are then pieces of the text in upper case
        inputs = [text.upper() if isinstance(text, str) else text for text in inputs]
    return texts, *locate(inputs, tokenized.sequences)


def _meets_new_words(tokenized: Tokenized) -> bool:
    """Whether over a tenth of the tokens in use will be unknown, going by how many occur only once (Good-Turing).

    Such a tagger must learn from context rather than by heart.
    """
    counts = Counter(chain.from_iterable(tokenized.sequences))
    return list(counts.values()).count(1) > 0.1 * counts.total()


def _inner_scheme(scheme: Scheme, labels: int) -> Scheme:
    """Marking where spans end helps, but doubles the tags, which pays only while they are few."""
    if not scheme.has_spans:
        return scheme
    return Scheme("BIOES" if labels <= _FEW_LABELS else "BIO")


def _renamed(tags: list[str], source: Scheme, target: Scheme) -> list[str] | None:
    """The tag of `target` that each of `tags` always stands for, or None if that depends on its neighbours."""
    if source == target:
        return tags
    names: dict[str, str] = {}
    for label in {chunk.label for chunk in source.spans(tags)}:
        chunks = [(0, 3, label), (3, 4, label), (5, 6, label), (6, 8, label)]  # long and short, touching and apart
        for tag, name in zip(source.tags(chunks, 8), target.tags(chunks, 8), strict=True):
            if names.setdefault(tag, name) != name:
                return None
    return [names[tag] for tag in tags]


def _is_legal(tags: list[str], scheme: Scheme) -> bool:
    return scheme.has_prefixes and _convert(tags, scheme, scheme) == tags


def _convert(tags: list[str], source: Scheme, target: Scheme) -> list[str]:
    """The same spans in another scheme, as a legal sequence even if `tags` is not."""
    return target.tags(source.spans(tags), len(tags)) if source.has_spans else tags
