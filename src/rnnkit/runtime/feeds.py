"""A batch's features as the inputs of an exported graph."""

from typing import TYPE_CHECKING, cast

import numpy as np

from rnnkit.features.base import Features
from rnnkit.features.batch import Array, Inputs, Rows, starts_of
from rnnkit.features.text import Lookups, TextFeatures, TextInputs

if TYPE_CHECKING:
    from rnnkit.features.questions import QuestionInputs

Feed = dict[str, Array]

BUNDLE = 8
"""A word's features come in bundles of so many, which one product adds up. Scattering each by itself is far slower."""


def real_steps(lengths: Array, time: int) -> Array:
    return np.arange(time) < lengths[:, None]


def padded(values: Array, lengths: Array) -> Array:
    """Rows that lie end to end as (batch, time, ...), with zeros past each length. There is at least one step."""
    mask = real_steps(lengths, max(lengths.max(), 1))
    result = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    result[mask] = values
    return result


def feed(features: Features, inputs: Inputs) -> Feed:
    """`inputs` are what `features` made."""
    if isinstance(inputs, TextInputs):
        assert isinstance(features, TextFeatures)
        return _hashed(features, inputs)
    if not isinstance(inputs, Rows):
        return _questions(cast("QuestionInputs", inputs))
    name = "tokens" if features.splitter.kind in ("text", "music") else "frames"
    return {name: padded(inputs.values, inputs.lengths), "lengths": inputs.lengths}


def _hashed(features: TextFeatures, inputs: TextInputs) -> Feed:
    lengths = inputs.lengths
    result = {"tokens": padded(inputs.tokens.values, lengths), "lengths": lengths}
    result |= _lookups("embedded", inputs.embedded, features.embedded.index.reliability, lengths)
    if features.direct and inputs.direct:
        result |= _lookups("direct", inputs.direct, features.direct.index.rarity, lengths)
    if inputs.vectors is not None:
        result["vectors"] = np.pad(inputs.vectors, ((0, 1), (0, 0)))  # padding is word 0, even if there are no words
    return result


def _lookups(name: str, lookups: Lookups, factors: Array, lengths: Array) -> Feed:
    words = lookups.words
    bundles = -(-words.lengths // BUNDLE)
    places = (starts_of(bundles) * BUNDLE - words.starts).repeat(words.lengths) + np.arange(len(words.values))
    rows, weights = (np.zeros((bundles.sum(), BUNDLE), kind) for kind in (np.int64, np.float32))
    rows.ravel()[places], weights.ravel()[places] = words.values, lookups.weights * factors[words.values]
    result = {"rows": rows, "weights": weights, "words": np.arange(len(bundles)).repeat(bundles)}
    if lookups.phrases.shape[1]:
        phrases = padded(lookups.phrases, lengths)
        result |= {"phrases": phrases, "phrase_weights": factors[phrases]}
    return {f"{name}_{part}": values for part, values in result.items()}


def _questions(inputs: "QuestionInputs") -> Feed:
    """A candidate is its line, its first and last token there, 1 + its number among the known answers, and whether it
    is a choice.
    """
    arrays = inputs.arrays
    lengths, counts = arrays.line_lengths, inputs.candidates.lengths[inputs.candidate_sets]
    candidates = arrays.candidates[:, 1:].copy()
    candidates[:, 1:3] -= starts_of(lengths)[candidates[:, :1]]
    result = {
        "tokens": padded(arrays.symbols, lengths),
        "line_lengths": lengths,
        "questions": arrays.questions,
        "candidates": padded(candidates, counts),
        "candidate_counts": counts,
    }
    if arrays.vectors.shape[1]:
        result["vectors"] = padded(arrays.vectors[arrays.token_words], lengths)
    if inputs.frames is not None:
        media = inputs.media
        return result | {
            "frames": padded(media.values, media.lengths),
            "lengths": media.lengths,
            "contexts": arrays.contexts,
        }
    return result | {
        "codes": padded(arrays.codes, lengths),
        "cues": padded(arrays.cues, lengths),
        "sentences": padded(arrays.sentences, arrays.sentence_counts),
        "sentence_counts": arrays.sentence_counts,
        "candidate_codes": padded(arrays.candidate_codes, counts),
    }
