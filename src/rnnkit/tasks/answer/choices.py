"""Multiple-choice questions: a linear model that scores choices, and its ensemble with the network.

The model's features measure how each choice overlaps the sentences that resemble the question, by shared words and by
pretrained word vectors. A few hundred questions are too few to learn a language from, but enough to weight these.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rnnkit.batch import Array, Rows
from rnnkit.tasks.answer.features import Lexicon, QuestionFeatures
from rnnkit.tasks.answer.passages import TokenizedQuestion

NUM_OVERLAP_FEATURES = 21
MAX_FIT_QUESTIONS = 10_000
"""The linear model is fitted to at most this many questions. It has too few weights to gain from more."""

_L2_PENALTY = 7.0  # on the weights of the scaled features
_EMBEDDING_SCALE = 2.5  # a choice's embedding is multiplied by this, where the other features are standardised
_NEWTON_STEPS = 6

_STEM_LETTERS = 5
_MATCH_THRESHOLD = 0.7  # the cosine above which two words count as a match
_DECAY_BEFORE, _DECAY_AFTER = 1.5, 4.0  # in sentences: an answer more often follows the question's words
_MAX_OFFSET = 20  # in sentences


class OverlapFeatures(NamedTuple):
    """Features of how each choice of one question overlaps its context, which the linear model scores."""

    values: Array
    """The feature matrix, with a row per choice: `NUM_OVERLAP_FEATURES` similarities, then its embedding."""
    support: Array
    """How well each context sentence supports each choice, as (choices, sentences). Each row sums to 1."""


def overlap_features(features: QuestionFeatures, questions: Sequence[TokenizedQuestion]) -> Iterator[OverlapFeatures]:
    """Yield, for each multiple-choice question, features of how its choices overlap the context and the question."""
    inputs = features.encode(questions)
    lexicon = inputs.lexicon._replace(vectors=_l2_normalize(inputs.lexicon.vectors))
    stems = np.unique([word[:_STEM_LETTERS] for word in lexicon.words], return_inverse=True)[1]
    for item in np.arange(len(questions))[:, None]:
        choices = inputs.candidates.take(inputs.candidate_sets[item]).values[:, 0]
        queries = inputs.lines.take(np.append(inputs.questions[item], choices))
        sentences = inputs.lines.take(inputs.sentences.take(inputs.sources[item]).values)
        yield _question_features(lexicon, stems, queries, sentences)


def _question_features(lexicon: Lexicon, stems: Array, queries: Rows, sentences: Rows) -> OverlapFeatures:
    """Compute one question's overlap features. `queries` has the word ids of the question, then of each choice."""
    num_sentences = len(sentences.lengths)
    if not num_sentences:
        sentences = Rows(sentences.values, np.zeros(1, np.int64))
    vectors, context_vectors = lexicon.vectors[queries.values], lexicon.vectors[sentences.values]
    query_stems, row_ids = stems[queries.values, None], queries.row_ids()

    # Each query word's best match in each sentence, in each sentence and its neighbours, and in each query.
    similarity = np.maximum(vectors @ context_vectors.T, query_stems == stems[sentences.values])
    in_sentence = _max_per_line(similarity, sentences)
    padded = np.pad(in_sentence, ((0, 0), (1, 1)))
    before, after = padded[:, :-2], padded[:, 2:]
    in_neighbours = np.maximum(before, after) * 0.8
    in_window = np.maximum(in_sentence, in_neighbours)
    in_query = _max_per_line(query_stems == query_stems.T, queries)

    # Word weights (queries, words), like IDF: higher if rare in training, in the other queries and in this context.
    rarity = lexicon.rarity**1.5
    membership = (row_ids == np.arange(len(queries.lengths))[:, None]).astype(np.float32)
    rarity_weights = _l1_normalize(membership * rarity[queries.values])
    query_frequency = np.where(row_ids > 0, in_query.sum(1), 1)
    sentence_frequency = (in_sentence > _MATCH_THRESHOLD).sum(1)
    weights = _l1_normalize(rarity_weights / query_frequency / np.sqrt(1 + sentence_frequency))

    # Each query's similarity to each sentence, each window of three and the whole context, measured in two ways.
    by_words = weights @ in_sentence, weights @ in_window, weights @ in_sentence.max(1)
    by_embeddings = _cosines(weights @ vectors, context_vectors * rarity[sentences.values, None], sentences)
    views = by_words, by_embeddings

    prior = _location_prior(np.sum([single[0] + window[0] for single, window, _ in views], 0))
    columns = []
    for single, window, whole in views:
        maxima = [each.max(1) for each in (single, window, window + window[0], single + 0.1 * np.log(prior))]
        columns += [*maxima, single.mean(1), window @ prior, whole]

    # Each choice's similarity to the question and to the choices, then its length and its mean rarity.
    embeddings = _l2_normalize(rarity_weights @ vectors)
    cosines = embeddings @ embeddings.T
    for between_queries in rarity_weights @ in_query, cosines:
        columns += [between_queries[:, 0], between_queries[:, 1:].mean(1)]
    nearest_choice = (cosines - np.eye(len(cosines)))[:, 1:].max(1)
    columns += [nearest_choice, np.log1p(queries.lengths), _l1_normalize(membership) @ lexicon.rarity[queries.values]]

    values = np.column_stack([*columns, _l2_normalize(membership @ vectors)])
    support = _l1_normalize(prior * np.exp(10 * (by_words[0] + by_embeddings[0])))
    return OverlapFeatures(values[1:], support[1:, :num_sentences])


def _cosines(queries: Array, word_vectors: Array, sentences: Rows) -> tuple[Array, Array, Array]:
    """Each query's cosine with the summed word vectors of each sentence, each window of three and the whole context."""
    sums = np.zeros((len(sentences.lengths), word_vectors.shape[1]), np.float32)
    nonempty = sentences.lengths > 0
    sums[nonempty] = np.add.reduceat(word_vectors, sentences.starts[nonempty])
    padded = np.pad(sums, ((1, 1), (0, 0)))
    windows = sums + 0.5 * (padded[:-2] + padded[2:])
    queries = _l2_normalize(queries)
    return queries @ _l2_normalize(sums).T, queries @ _l2_normalize(windows).T, queries @ _l2_normalize(sums.sum(0))


def _location_prior(similarity: Array) -> Array:
    """A distribution over the sentence that holds the answer, given each sentence's similarity to the question."""
    peaks = np.exp(2 * (similarity - similarity.max()) / (similarity.std() + 1e-3))
    offsets = np.arange(-_MAX_OFFSET, _MAX_OFFSET + 1)
    kernel = np.exp(-np.where(offsets < 0, -offsets / _DECAY_BEFORE, offsets / _DECAY_AFTER))
    return _l1_normalize(np.convolve(peaks, kernel)[_MAX_OFFSET:-_MAX_OFFSET] + 1e-6)


def _max_per_line(similarity: Array, lines: Rows) -> Array:
    """Max-pool a similarity matrix's columns, one per word, into one per row of `lines`. An empty row gets 0."""
    best, nonempty = np.zeros((len(similarity), len(lines.lengths)), np.float32), lines.lengths > 0
    best[:, nonempty] = np.maximum.reduceat(similarity, lines.starts[nonempty], axis=1)
    return best


def _l1_normalize(weights: Array) -> Array:
    return (weights / (weights.sum(-1, keepdims=True) + 1e-12)).astype(np.float32)


def _l2_normalize(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


def fit_weights(overlaps: Sequence[OverlapFeatures], correct: Rows) -> Array:
    """Fit an L2-regularised logistic regression, with a softmax over each question's choices, by Newton's method.

    `correct` has the indices of each question's correct choices.
    """
    features = _joined([each.values - each.values.mean(0) for each in overlaps])
    scales = np.full(features.values.shape[1], _EMBEDDING_SCALE)
    scales[:NUM_OVERLAP_FEATURES] = 1 / np.maximum(features.values[:, :NUM_OVERLAP_FEATURES].std(0), 1e-3)
    x, targets = features.values * scales, _target_distribution(features, correct)
    weights = np.zeros(len(scales))
    for _ in range(_NEWTON_STEPS):
        probs = _row_softmax(Rows(x @ weights, features.lengths))
        weighted = x * probs[:, None]
        means = np.add.reduceat(weighted, features.starts)
        gradient = (probs - targets) @ x + _L2_PENALTY * weights
        hessian = (x.T * probs) @ x - means.T @ means + _L2_PENALTY * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return (weights * scales).astype(np.float32)


def best_network_weight(network: Sequence[Array], linear: Sequence[Array], correct: Rows) -> float:
    """Choose the network's weight in the ensemble, of 0, 0.1, ... 1, that has the lowest cross-entropy.

    `network` and `linear` have each model's logits for the choices of each question.
    """
    network_logits, linear_logits = _joined(network), np.concatenate(linear)
    targets = _target_distribution(network_logits, correct)

    def loss(weight: float) -> float:
        logits = weight * network_logits.values + (1 - weight) * linear_logits
        return float(-np.log(_row_softmax(Rows(logits, network_logits.lengths)) + 1e-30) @ targets)

    return min((tenths / 10 for tenths in range(11)), key=loss)


def select_choices(probabilities: dict[str, float], count_logits: Array) -> list[str]:
    """Decide how many choices are correct, and return that many (k) from the front of the sorted `probabilities`.

    Each k scores the network's logit for k choices being correct, minus twice the KL divergence from the uniform
    distribution over the top k to `probabilities`. That uniform distribution is the target in training.
    """
    log_probs = np.log(np.fromiter(probabilities.values(), float)[: len(count_logits)] + 1e-30)
    k = np.arange(1, len(log_probs) + 1)
    scores = count_logits[: len(k)] + 2 * (log_probs.cumsum() / k + np.log(k))
    return list(probabilities)[: scores.argmax() + 1]


def _target_distribution(choices: Rows, correct: Rows) -> Array:
    """A probability for each choice, which is uniform over the correct choices of its question."""
    targets, row_ids = np.zeros(len(choices.values)), correct.row_ids()
    targets[choices.starts[row_ids] + correct.values] = 1 / correct.lengths[row_ids]
    return targets


def _joined(rows: Sequence[Array]) -> Rows:
    return Rows(np.concatenate(rows), np.array(list(map(len, rows))))


def _row_softmax(logits: Rows) -> Array:
    exps = np.exp(logits.values - np.maximum.reduceat(logits.values, logits.starts).repeat(logits.lengths))
    return exps / np.add.reduceat(exps, logits.starts).repeat(logits.lengths)
