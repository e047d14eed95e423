"""The `Task` class of `tag`, and its results."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec.structs import replace

from rnnkit import limits
from rnnkit.batch import Array, Rows, cut, lengths_of, starts_of
from rnnkit.errors import OptionError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.fitting import fit_features
from rnnkit.inputs.series.features import SeriesPreprocessor
from rnnkit.inputs.text.tokens import Tokenizer, choose_unit, locate
from rnnkit.io.examples import Dataset, LabelType, Tagged, Text
from rnnkit.io.formats import TAGGED
from rnnkit.io.labels import limit_labels, require_classes, unseen_labels
from rnnkit.io.schemes import Scheme
from rnnkit.options import Unit
from rnnkit.storage.schema import expect
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues, between, item_defaults, ramp, schedule, text_batch_items, widths
from rnnkit.tasks.display import Block, LabelDiff, TagDiff
from rnnkit.tasks.labels import (
    as_given,
    common_type,
    empty_inputs,
    expect_distinct,
    listed,
    numbering,
    ranked,
    softmax,
    with_new,
)
from rnnkit.tasks.metrics import tag_scores
from rnnkit.tasks.tag import TagOptions
from rnnkit.tasks.tag.offsets import RAW_TEXT_CUTS, read_tagged_text

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_MAX_BIOES_LABELS = 10  # BIOES has twice the tags of BIO, which pays off only with few labels

# A tagger that meets many new words must rely on context and spelling, and overfits much sooner.
_FAMILIAR_WORDS: OptionValues = {
    "hidden": 128, "updates": 2800, "epochs": 3, "max_epochs": 30,
    "learning_rate": 0.008, "embedding_rate": 1.5, "weight_decay": 0.15, "dropout": 0.3,
}  # fmt: skip
_NEW_WORDS: OptionValues = {
    "hidden": 96, "updates": 1000, "epochs": 10, "max_epochs": 60,
    "learning_rate": 0.004, "embedding_rate": 0.6, "weight_decay": 0.01, "dropout": 0.4,
}  # fmt: skip
_WITH_VECTORS: OptionValues = {"embedding_rate": 0.3, "dropout": 0.5}


@dataclass(slots=True)
class Span:
    """A labelled part of an input, such as a named entity or a slot."""

    label: str
    text: str
    """The input from `start` to `end`, as written. Empty for a series."""
    start: int
    """The offset of the first character. Pre-tokenised input counts as joined by single spaces.

    For a series, the index of the first time step.
    """
    end: int
    """The offset just past the last character or time step."""
    confidence: float
    """The lowest marginal probability among the span's tags, given the whole input."""


@dataclass(slots=True)
class Tagging:
    """The result of `tag` for one input."""

    tokens: list[str]
    """The input's tokens. For a series, the indices of its time steps, from "0"."""
    tags: list[str]
    """A tag for each token, in the tagging scheme of the training data."""
    spans: list[Span]
    """The spans that the tags mark, in order."""
    label: str | None = None
    """The label of the whole item (its intent), if the model learned one."""
    probabilities: dict[str, float] | None = None
    """The probability of each value of `label`, highest first. None if the model learned no such label."""


class Tag(Task[Tagged, Tagging, TagOptions]):
    """Sequence labelling with a CRF, optionally with a label for the whole item."""

    scheme: str
    """The tagging scheme of the user's data and of the results, such as BIO."""
    inner: str
    """The tagging scheme that the network is trained on, such as BIOES, which may differ from the user's."""
    tags: list[str]
    """The tags that the network predicts, written in its training scheme (`inner`) rather than the user's."""
    labels: list[str]
    """The labels of whole items; empty if the data has none."""
    label_type: LabelType = "str"
    """The type in which the tags of a series were given."""

    name = "tag"
    metric = "f1"
    options_class = TagOptions
    read = staticmethod(read_tagged_text)
    input_schema = TAGGED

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
        if isinstance(preprocessor, Tokenizer) and data.tokenized:
            return Tokenizer(preprocessor.unit, aligned=True, cuts=RAW_TEXT_CUTS, links=True)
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
        novelty = _novelty(tokenized)
        options = between(_FAMILIAR_WORDS, _NEW_WORDS | (_WITH_VECTORS if overrides.get("vectors") else {}), novelty)
        sizes = widths(tokenized, overrides, hidden=options.pop("hidden"), embedding=96, vocabulary=28_000)
        fewest = options.pop("epochs") * min(500_000 / max(tokenized.size, 1), 1) ** 0.5
        steps = schedule(
            tokenized,
            batch_tokens=512,
            updates=options.pop("updates"),
            epochs=(max(round(fewest), 3), options.pop("max_epochs")),
            batch_items=text_batch_items(tokenized, 4),
        )
        return options | sizes | steps | {"cell": "gru", "direct": False, "refit": True, "neighbours": novelty > 0}

    @classmethod
    def fit(cls, data: Dataset[Tagged], tokenized: Tokenized, options: TagOptions, initial: Self | None) -> Self:
        sequences = [example.tags for example in data.examples]
        scheme = Scheme.detect(sequences)
        if initial and all(_is_legal(tags, Scheme(initial.scheme)) for tags in sequences):
            scheme = Scheme(initial.scheme)  # a few new examples may fit several schemes, or have no spans at all
        require_classes(chain(*sequences, initial.tags if initial else []), data.name)
        span_labels = {chunk.label for tags in sequences for chunk in scheme.spans(tags)}
        if initial is None:
            inner = Scheme("BIOES" if len(span_labels) <= _MAX_BIOES_LABELS else "BIO") if scheme.has_spans else scheme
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
        features = fit_features(tokenized, options, initial, neighbours=options.neighbours)
        label_type = common_type(data.label_type, initial.label_type if initial else None)
        return cls(features, scheme.name, inner.name, known_tags, known_labels, label_type)

    def allowed(self) -> tuple[Array, Array, Array]:
        """The CRF's constraints: masks of the legal first tags, transitions (from, to) and last tags."""
        start, transitions, end = Scheme(self.inner).allowed(self.tags)
        scheme, labels = Scheme(self.scheme), self._span_labels
        if len(scheme.spans(scheme.tags([(0, 1, "X"), (1, 2, "X")], 2))) == 1:  # IO cannot separate adjacent spans
            transitions &= self._joins | ~self._inside | (labels[:, None] != labels)
        return start, transitions, end

    def targets(self, examples: Sequence[Tagged], tokenized: Tokenized) -> dict[str, Rows]:
        scheme, inner = Scheme(self.scheme), Scheme(self.inner)
        tags, labels = numbering(self.tags), numbering(self.labels)
        start, _, end = self.allowed()
        outside = tags.get("O", int(np.argmax(start & end)))
        rows = []
        for example in examples:
            sequence = _convert(example.tags, scheme, inner)
            row = [tags.get(tag, -1) for tag in sequence]
            if -1 in row:  # a validation span with an unseen tag is dropped for the loss, but not for the metrics
                for first, after, _label in inner.spans(sequence):
                    if -1 in row[first:after]:
                        row[first:after] = [outside] * (after - first)
            rows.append([outside if tag < 0 else tag for tag in row])
        return {
            "tags": Rows.of(rows),
            "labels": Rows.of([[labels[example.label]] if example.label in labels else [] for example in examples]),
        }

    @cached_property
    def _span_labels(self) -> Array:
        """For each of the network's tags, its span label (PER for B-PER), or None for the outside tag."""
        inner = Scheme(self.inner)
        return np.array([next((chunk.label for chunk in inner.spans([tag])), None) for tag in self.tags], object)

    @cached_property
    def _inside(self) -> Array:
        """A mask over the network's tags: True for those that are part of a span, so False for O."""
        return np.array([label is not None for label in self._span_labels])

    @cached_property
    def _joins(self) -> Array:
        """A (from, to) matrix: whether two consecutive tags belong to the same span."""
        inner, joins = Scheme(self.inner), self._inside & (self._span_labels[:, None] == self._span_labels)
        for first, second in np.argwhere(joins).tolist():
            joins[first, second] = len(inner.spans([self.tags[first], self.tags[second]])) == 1
        return joins

    @cached_property
    def _user_tags(self) -> Array | None:
        """The network's tags translated to the user's tagging scheme, or None if that depends on adjacent tags."""
        inner, scheme = Scheme(self.inner), Scheme(self.scheme)
        names: dict[str, str] = {}
        for label in set(self._span_labels[self._inside]) if inner != scheme else ():
            chunks = [(0, 3, label), (3, 4, label), (5, 6, label), (6, 8, label)]  # long, short, adjacent and apart
            for tag, name in zip(inner.tags(chunks, 8), scheme.tags(chunks, 8), strict=True):
                if names.setdefault(tag, name) != name:
                    return None
        return np.array([names.get(tag, tag) for tag in self.tags], object)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Tagging]:
        lengths = lengths_of(tokenized.sequences)
        if self._user_tags is not None:
            tags = cut(self._user_tags[outputs["tags"]].tolist(), lengths)
        else:
            inner, scheme, names = Scheme(self.inner), Scheme(self.scheme), np.array(self.tags, object)
            tags = [_convert(sequence, inner, scheme) for sequence in cut(names[outputs["tags"]].tolist(), lengths)]
        is_text = tokenized.preprocessor.kind == "text"
        tokens = tokenized.sequences if is_text else [list(map(str, range(size))) for size in lengths]
        results = list(map(Tagging, tokens, tags, self._spans(tokenized, lengths, outputs), strict=True))
        if self.labels:
            for result, probabilities in zip(results, ranked(self.labels, softmax(outputs["scores"])), strict=True):
                result.label, result.probabilities = next(iter(probabilities)), probabilities
        return results

    def _spans(self, tokenized: Tokenized, lengths: Array, outputs: Outputs) -> list[list[Span]]:
        """Extract the spans of every item, vectorised over the batch."""
        tags, item_ends = outputs["tags"], np.add.accumulate(lengths)
        is_boundary = np.empty(len(tags) + 1, bool)
        is_boundary[1:-1] = ~self._joins[tags[:-1], tags[1:]]
        if tokenized.preprocessor.kind != "text" and not Scheme(self.scheme).has_spans:
            # In a series with plain tags, a span is a run of equal tags.
            is_boundary[1:-1] = tags[:-1] != tags[1:]
        is_boundary[0] = is_boundary[item_ends] = True
        boundaries = is_boundary.nonzero()[0]
        confidences = np.minimum.reduceat(outputs["confidence"], boundaries[:-1])
        inside = self._inside[tags[boundaries[:-1]]]
        firsts, lasts = boundaries[:-1][inside], boundaries[1:][inside] - 1
        items = item_ends.searchsorted(firsts, side="right")
        texts, starts, ends = _token_offsets(tokenized, lengths)
        spans: list[list[Span]] = [[] for _ in texts]
        columns = items, self._span_labels[tags[firsts]], starts[firsts], ends[lasts], confidences[inside]
        for item, label, start, end, confidence in zip(*(column.tolist() for column in columns), strict=True):
            spans[item].append(Span(label, texts[item][start:end], start, end, confidence))
        return spans

    def reading(self) -> dict[str, Any]:
        tokenizer, tags = self.features.preprocessor, Scheme(self.scheme).tagset(set(self._span_labels[self._inside]))
        return super().reading() | {"labels": tags, "tokenize": getattr(tokenizer, "split", None)}

    def returned(self, inputs: Sequence[Any], results: list[Tagging]) -> list[Tagging]:
        for index in empty_inputs(inputs) if self.labels else ():
            results[index].label, results[index].probabilities = None, {}
        for result in results if self.label_type != "str" else ():
            given = as_given(self.tags, self.label_type)
            result.tags = [given[tag] for tag in result.tags]
            for span in result.spans:
                span.label = given[span.label]
        return results

    def cells(self, input: Any, result: Tagging) -> dict[str, Any]:
        """Raw text gets its spans, in a form that `train` reads, and tokens or frames their tags."""
        spans = [
            {"start": each.start, "end": each.end, "label": each.label, "text": each.text} for each in result.spans
        ]
        confidence = min((round(span.confidence, 4) for span in result.spans), default=None)
        cells = {"prediction": spans if isinstance(input, str) else result.tags, "confidence": confidence}
        return cells | ({"predicted_label": result.label} if self.labels else {})

    def step_cells(self, input: Any, result: Tagging) -> list[dict[str, Any]]:
        """Each token or frame gets its tag, and the confidence of the span that it is in."""
        shared = self.cells(input, result) | {"confidence": None}
        rows = [shared | {"prediction": tag} for tag in result.tags]
        chunks: Sequence[Any] = Scheme(self.scheme).spans(result.tags) if isinstance(input, list) else result.spans
        for chunk, span in zip(chunks, result.spans, strict=True):
            for row in rows[chunk.start : chunk.end]:
                row["confidence"] = round(span.confidence, 4)
        return rows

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
        return unseen_labels(self._span_labels, types) + unseen_labels(self.labels, labels)

    def describe(self) -> dict[str, Any]:
        types = sorted(set(self._span_labels[self._inside]))
        return {"types": listed(types)} | ({"labels": listed(self.labels)} if self.labels else {})

    def head(self, size: int, options: TagOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.tag.head import TagHead

        skip_size = encoder.output_size if options.direct and options.layers else 0
        outside = numbering(self.tags).get("O") if Scheme(self.inner).has_spans else None
        return TagHead(size, skip_size, self.allowed(), len(self.labels), outside)

    def printed(self, result: Tagging) -> list[str]:
        tagged = " ".join(map("/".join, zip(result.tokens, map(str, result.tags), strict=True)))
        return [tagged] if result.label is None else [tagged, result.label]

    def cost(self, example: Tagged, result: Tagging) -> tuple[float, str]:
        wrong_label = None not in (example.label, result.label) and example.label != result.label
        return sum(map(str.__ne__, example.tags, result.tags, strict=True)) + wrong_label, "wrong tags"

    def confusions(self, example: Tagged, result: Tagging) -> Iterable[tuple[str, str]]:
        return zip(example.tags, result.tags, strict=True)

    def display(self, example: Tagged, result: Tagging) -> list[Block]:
        tags = TagDiff(result.tokens, example.tags, result.tags, merge=not isinstance(example.tokens, list))
        return [tags, LabelDiff([example.label], [result.label])] if example.label and result.label else [tags]


def _token_offsets(tokenized: Tokenized, lengths: Array) -> tuple[list[str], Array, Array]:
    """Each item's text, and each token's start and end in characters. A series has no text, and counts in rows."""
    if tokenized.preprocessor.kind != "text":
        starts = np.arange(lengths.sum()) - starts_of(lengths).repeat(lengths)
        return [""] * len(lengths), starts, starts + 1
    texts = [text if isinstance(text, str) else " ".join(text) for text in tokenized.inputs]
    inputs = tokenized.inputs
    if tokenized.tokenizer.case:  # the tokens are then pieces of the text in upper case
        inputs = [text.upper() if isinstance(text, str) else text for text in inputs]
    return texts, *locate(inputs, tokenized.sequences)


def _novelty(tokenized: Tokenized) -> float:
    """Rate from 0 to 1 how many future words will be unknown, by the Good-Turing estimate from those seen once.

    Text that is read a character at a time counts as 1: its pairs of characters are as rare as new words.
    """
    if tokenized.tokenizer.unit != "word":
        return 1.0
    counts = Counter(chain.from_iterable(tokenized.sequences))
    return ramp(list(counts.values()).count(1) / max(counts.total(), 1), 0.07, 0.14)


def _is_legal(tags: list[str], scheme: Scheme) -> bool:
    return scheme.has_prefixes and _convert(tags, scheme, scheme) == tags


def _convert(tags: list[str], source: Scheme, target: Scheme) -> list[str]:
    """Convert tags from one tagging scheme to another, such as BIO to BIOES. Illegal sequences are repaired."""
    return target.tags(source.spans(tags), len(tags)) if source.has_spans else tags
