"""How each choice agrees with the sentences that are like the question, by shared words and by their vectors.

A few hundred questions are too few to learn a language from, but enough to weigh these measures.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.tasks.answer.features import Lexicon, QuestionFeatures
from rnnkit.tasks.answer.passages import TokenizedQuestion

MEASURES = 21

_STEM = 5  # letters
_ALIKE = 0.7
_BEFORE, _AFTER = 1.5, 4.0  # sentences: an answer more often follows the words of the question than precedes them
_REACH = 20


class Overlaps(NamedTuple):
    measures: Array
    """(choices, MEASURES + the size of the vectors), the latter for what each choice is about."""
    support: Array
    """(choices, sentences) how well each sentence bears out each choice. The rows add up to 1."""


def overlaps(features: QuestionFeatures, steps: Sequence[TokenizedQuestion]) -> Iterator[Overlaps]:
    """For each of these questions, which have choices."""
    inputs = features.encode(steps)
    lexicon = inputs.lexicon._replace(vectors=_unit(inputs.lexicon.vectors))
    stems = np.unique([word[:_STEM] for word in lexicon.words], return_inverse=True)[1]
    for item in np.arange(len(steps))[:, None]:
        choices = inputs.candidates.take(inputs.candidate_sets[item]).values[:, 0]
        asked = inputs.lines.take(np.append(inputs.questions[item], choices))
        yield _measured(lexicon, stems, asked, inputs.lines.take(inputs.sentences.take(inputs.sources[item]).values))


def _measured(lexicon: Lexicon, stems: Array, asked: Rows, sentences: Rows) -> Overlaps:
    """The first line of `asked` is the question, and the others are the choices."""
    count = len(sentences.lengths)
    if not count:
        sentences = Rows(sentences.values, np.zeros(1, np.int64))
    vectors, their_vectors = lexicon.vectors[asked.values], lexicon.vectors[sentences.values]
    own_stems, row_ids = stems[asked.values, None], asked.row_ids()
    found = _best(np.maximum(vectors @ their_vectors.T, own_stems == stems[sentences.values]), sentences)
    shared = _best(own_stems == own_stems.T, asked)
    padded = np.pad(found, ((0, 0), (1, 1)))
    nearby = np.maximum(found, 0.8 * np.maximum(padded[:, :-2], padded[:, 2:]))

    # A word counts for more if it is rare in training, in this context, and among the question's other lines.
    rarity = lexicon.rarity**1.5
    plain = (row_ids == np.arange(len(asked.lengths))[:, None]).astype(np.float32)
    rare = _shares(plain * rarity[asked.values])
    telling = _shares(rare / np.where(row_ids > 0, shared.sum(1), 1) / np.sqrt(1 + (found > _ALIKE).sum(1)))
    topics = _unit(telling @ vectors)
    theirs = np.zeros((len(sentences.lengths), vectors.shape[1]), np.float32)
    filled = sentences.lengths > 0
    theirs[filled] = np.add.reduceat(their_vectors * rarity[sentences.values, None], sentences.starts[filled])
    padded = np.pad(theirs, ((1, 1), (0, 0)))
    windows = theirs + 0.5 * (padded[:-2] + padded[2:])
    views = [
        (telling @ found, telling @ nearby, telling @ found.max(1)),
        (topics @ _unit(theirs).T, topics @ _unit(windows).T, topics @ _unit(theirs.sum(0))),
    ]

    focus = _focus(np.sum([single[0] + window[0] for single, window, _ in views], 0))
    measures = []
    for single, window, whole in views:
        peaks = [each.max(1) for each in (single, window, window + window[0], single + 0.1 * np.log(focus))]
        measures += [*peaks, single.mean(1), window @ focus, whole]
    for kinship in rare @ shared, _unit(rare @ vectors) @ _unit(rare @ vectors).T:
        measures += [kinship[:, 0], kinship[:, 1:].mean(1)]
    closest = (kinship - np.eye(len(kinship)))[:, 1:].max(1)
    measures += [closest, np.log1p(asked.lengths), _shares(plain) @ lexicon.rarity[asked.values]]
    support = _shares(focus * np.exp(10 * (views[0][0] + views[1][0])))
    return Overlaps(np.column_stack([*measures, _unit(plain @ vectors)])[1:], support[1:, :count])


def _focus(likeness: Array) -> Array:
    """Where the answer should be, given how like the question each sentence is."""
    peaks = np.exp(2 * (likeness - likeness.max()) / (likeness.std() + 1e-3))
    offsets = np.arange(-_REACH, _REACH + 1)
    spread = np.convolve(peaks, np.exp(-np.where(offsets < 0, -offsets / _BEFORE, offsets / _AFTER)))
    return _shares(spread[_REACH:-_REACH] + 1e-6)


def _best(likeness: Array, lines: Rows) -> Array:
    """From a column for each word of the lines to the highest in each line; 0 for an empty line."""
    best, filled = np.zeros((len(likeness), len(lines.lengths)), np.float32), lines.lengths > 0
    best[:, filled] = np.maximum.reduceat(likeness, lines.starts[filled], axis=1)
    return best


def _shares(weights: Array) -> Array:
    return (weights / (weights.sum(-1, keepdims=True) + 1e-12)).astype(np.float32)


def _unit(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)
