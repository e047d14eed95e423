"""A look at a few inputs, from which a framer takes its settings."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from rnnkit.errors import DataError

T = TypeVar("T")


def survey(inputs: Sequence[Any], look: Callable[[Any], T], count: int = 24) -> list[T]:
    """What `look` finds in some inputs from all over the set. Broken ones are passed over, unless all are."""
    found, errors = [], []
    for index in np.random.default_rng(0).permutation(len(inputs))[: 20 * count]:
        try:
            found.append(look(inputs[index]))
        except DataError as error:
            errors.append(error)
        if len(found) == count:
            break
    if not found:
        raise DataError(f"none of the {len(errors):,} inputs tried can be read. For example, {errors[0]}")
    return found
