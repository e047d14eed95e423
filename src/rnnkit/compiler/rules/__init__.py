"""Defines each PyTorch function that a compiled step may call, in terms of the compiler's graph.

A rule takes the function's own arguments, with a `Traced` or a `Complex` for each tensor and an `Extent` for each size
that is not fixed. Its key is the name that `torch`, `torch.nn.functional` and `Tensor` share.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from rnnkit.compiler.graph import CACHED_NODES
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.complex_numbers import COMPLEX, LINEAR, OF_REAL, part_by_part
from rnnkit.compiler.rules.elementwise import ELEMENTWISE
from rnnkit.compiler.rules.indexing import INDEXING
from rnnkit.compiler.rules.layers import LAYERS
from rnnkit.compiler.rules.products import AFFINE, PRODUCTS
from rnnkit.compiler.rules.reductions import REDUCTIONS
from rnnkit.compiler.rules.structure import OTHERS, STRUCTURE
from rnnkit.compiler.rules.values import Complex, pointwise
from rnnkit.compiler.rules.views import VIEWS, viewed

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, formula) for name, formula in ELEMENTWISE.items()},
    **STRUCTURE,
    **OTHERS,
    **REDUCTIONS,
    **PRODUCTS,
    **AFFINE,
    **INDEXING,
    **LAYERS,
    **OF_REAL,
}

# Other names for the same things.
SYNONYMS = {
    "absolute": "abs", "clip": "clamp", "concat": "cat", "concatenate": "cat", "divide": "div", "multiply": "mul",
    "negative": "neg", "subtract": "sub", "true_divide": "div", "truediv": "div", "floordiv": "floor_divide",
    "mod": "remainder", "arctan": "atan", "arctan2": "atan2", "arctanh": "atanh", "special_expit": "sigmoid",
    "invert": "logical_not", "and": "logical_and", "or": "logical_or", "xor": "logical_xor", "data": "detach",
    "threshold_": "threshold", "tile": "repeat", "baddbmm": "addmm", "conj_physical": "conj",
    **dict.fromkeys(("mm", "bmm", "mv", "linalg_matmul"), "matmul"),
    **dict.fromkeys(("contiguous", "clone", "float", "cfloat", "bool", "long", "int"), "to"),
    **dict.fromkeys(("type", "type_as", "positive"), "to"),
}  # fmt: skip
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other", "batch1": "mat1", "batch2": "other"}


def _has_complex(value: Any) -> bool:
    return any(map(_has_complex, value)) if type(value) is tuple else isinstance(value, Complex | complex)


def _rule(name: str, function: Callable[..., Any], is_complex: bool) -> Callable[..., Any]:
    rule = RULES.get(name) or (partial(viewed, function) if name in VIEWS else None)
    if is_complex and name in COMPLEX:
        return COMPLEX[name]
    if not rule:
        raise UnsupportedError
    if is_complex and not (name in LINEAR or name in VIEWS or (name in STRUCTURE and name not in ("pad", "setitem"))):
        raise UnsupportedError("of complex numbers", "Apply it to the real and imaginary parts")
    return partial(part_by_part, rule) if is_complex else rule


@lru_cache(CACHED_NODES)
def _translate(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]
) -> Any:
    kwargs = {key if name in VIEWS else _KEYWORDS.get(key, key): value for key, value in keywords}
    return _rule(name, function, _has_complex((args, keywords)))(*args, **kwargs)


def translate(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Translate a call of the PyTorch `function`, whose canonical name is `name`, or raise UnsupportedError."""
    try:
        return _translate(name, function, args, tuple(kwargs.items()))
    except UnsupportedError as error:
        raise UnsupportedError(f"{name} {error}".strip(), error.remedy) from error
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise UnsupportedError(f"{name} with these arguments{''.join(f', {key}=' for key in kwargs)}") from error
