"""The split of examples into training and validation sets, which share no input and no group."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from rnnkit.io.examples import Fields, Segment


def identity(input: Any) -> Hashable:
    """Return a key that equal inputs share. Texts are equal if they differ only in case or spacing."""
    if isinstance(input, str):
        return " ".join(normalize("NFC", input).casefold().split())
    if isinstance(input, list) and all(isinstance(token, str) for token in input):
        return identity(" ".join(input))
    if isinstance(input, tuple | list):
        return tuple(map(identity, input))
    if isinstance(input, Fields):
        return identity(input.texts) if any(input.texts) else tuple(input.features.values())
    if isinstance(input, np.ndarray):
        return input.shape, hash(input.tobytes())
    return input if isinstance(input, Path | Segment | int | float) else id(input)


def held_out(
    units: Sequence[Hashable],
    count: int,
    order: Sequence[int],
    strata: Sequence[Hashable],
    classes: Callable[[int], set[Hashable]],
) -> set[int]:
    """Choose about `count` examples for validation, and return their indices.

    Args:
        units: A key for each example. Examples with one key are held out together or not at all.
        order: The indices of the examples, with those to hold out first. The first of a stratum is always kept.
        strata: A key for each example, such as its label. Each is held out in proportion.
        classes: Gives the labels in an example. Every label keeps an example for training.
    """
    members = defaultdict(list)
    for index in order:
        members[units[index]].append(index)
    by_stratum = defaultdict(list)
    for unit in members.values():
        by_stratum[strata[unit[0]] if len(unit) == 1 or len({strata[at] for at in unit}) == 1 else None].append(unit)
    # Spread each stratum evenly over [0, 1]: any prefix of the merged order then holds the strata in proportion.
    spread = [((rank + 0.5) / len(own), unit) for own in by_stratum.values() for rank, unit in enumerate(own[1:])]
    left = Counter(label for index in order for label in classes(index))
    held: set[int] = set()
    for limit in 2 * count, len(units) // 2:  # a unit that is far too large is the last resort
        for _, unit in sorted(spread):
            taken = Counter(label for index in unit for label in classes(index))
            if len(held) + len(unit) <= limit and all(left[label] > own for label, own in taken.items()):
                held.update(unit)
                left.subtract(taken)
            if len(held) >= count:
                break
        if held:
            break
    return held
