"""The scores of each task, as dicts ready for JSON, with a confidence interval for the headline metric."""

from rnnkit.tasks.metrics.classes import class_scores, multilabel_scores
from rnnkit.tasks.metrics.matches import keyword_scores, phrase_key, tag_scores
from rnnkit.tasks.metrics.numbers import language_scores, regression_scores

__all__ = [
    "class_scores",
    "keyword_scores",
    "language_scores",
    "multilabel_scores",
    "phrase_key",
    "regression_scores",
    "tag_scores",
]
