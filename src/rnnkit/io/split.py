"""The stratified split of examples into training and validation sets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np


def split[E](
    examples: Sequence[E], fraction: float, seed: int, key: Callable[[E], Hashable] | None = None
) -> tuple[list[E], list[E]]:
    """Shuffle and split examples into (training, validation), holding out `fraction` of each class given by `key`.

    Every class keeps an example for training, so the validation set is empty if no class has two.
    """
    order = np.random.default_rng(seed).permutation(len(examples)).tolist()
    classes = defaultdict(list)
    for index in order:
        classes[key(examples[index]) if key else None].append(index)
    # Spread each class evenly over [0, 1]: any prefix of the merged order then holds the classes in proportion.
    spread = sorted(
        ((rank - 0.5) / len(members), index)
        for members in classes.values()
        for rank, index in enumerate(members)
        if rank > 0
    )
    count = max(1, round(fraction * len(examples))) if fraction > 0 else 0
    held = {index for _, index in spread[:count]}
    train = [examples[index] for index in order if index not in held]
    return train, [examples[index] for index in order if index in held]
