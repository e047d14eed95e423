"""Notices input in another script or encoding than the training data, about which a model can only guess."""

from collections.abc import Sequence
from typing import Any

from rnnkit.inputs.text.features import HashedFeatures
from rnnkit.inputs.text.hashing import hash_words
from rnnkit.inputs.text.tokens import compose
from rnnkit.inputs.text.vocabulary import VocabularyFeatures
from rnnkit.io.examples import Fields, show
from rnnkit.tasks.base import AnyTask

_INPUTS, _CHARACTERS = 100, 1000  # the size of the sample
_MIN_LETTERS = 20


def unknown_letters_note(task: AnyTask, inputs: Sequence[Any]) -> str | None:
    """Return a note if over half of the letters in the first inputs are unknown to the model."""
    texts = [
        each if isinstance(each, Fields) else each[:_CHARACTERS]
        for each in inputs[:_INPUTS]
        if isinstance(each, str | list | Fields)
    ]
    if not texts or not isinstance(features := task.features, HashedFeatures | VocabularyFeatures):
        return None
    if isinstance(features, HashedFeatures) and features.vectors is not None:  # they know words that training lacked
        return None
    words = [compose(word) for tokens in task.split(texts).sequences for word in tokens]
    if (total := sum(map(str.isalpha, "".join(words)))) < _MIN_LETTERS:
        return None
    unknown = "".join(filter(str.isalpha, _unknown(features, words)))
    if 2 * len(unknown) <= total:
        return None
    return (
        f"the model does not know {len(unknown) / total:.0%} of the letters in the first inputs, such as "
        f"{show(unknown[:10])}, so its results are guesses; check the language and --encoding"
    )


def _unknown(features: HashedFeatures | VocabularyFeatures, words: list[str]) -> str:
    """The characters that a vocabulary lacks. Hashed features keep no alphabet, so there whole words count."""
    if isinstance(features, VocabularyFeatures):
        known = set("".join(features.vocabulary.tokens))
        return "".join(each for each in "".join(words) if each not in known)
    keys = hash_words(words).keys
    found = (features.linear or features.embedded).index.find(keys.values) > 0
    found[keys.starts + 1] = False  # a word's shape, such as Xxx, is the same in any script
    known_words = set(keys.row_ids()[found].tolist())
    return "".join(word for number, word in enumerate(words) if number not in known_words)
