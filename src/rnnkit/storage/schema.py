"""The base class of everything that a model file holds, and its conversion to and from plain data.

The annotations of a `Saved` class are its schema. msgspec checks it on loading. Where a field can hold one of
several classes, each has a `tag` that the file stores, so renaming a class does not change the format.
"""

from abc import ABCMeta
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from rnnkit.batch import Array

State = dict[str, Any]
"""The serialised form of an object: nested dicts of JSON values and NumPy arrays."""

Count = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**53)]


class _AbstractStructMeta(msgspec.StructMeta, ABCMeta):
    """Lets a msgspec struct have abstract methods."""


class Saved(msgspec.Struct, metaclass=_AbstractStructMeta, dict=True, eq=False, forbid_unknown_fields=True):
    """A dataclass-like object whose fields a model file stores: JSON values, arrays and other `Saved` objects.

    Checks that annotations cannot express belong in `__post_init__`. Derived values belong in cached properties.
    """

    def int8_fields(self) -> State:
        """Return the quantized form of the fields that an int8 model stores differently."""
        return {}


def to_state(value: Any, int8: bool = False) -> Any:
    """Convert an object to nested dicts of JSON values and arrays."""
    if isinstance(value, Saved):
        tag = {"type": value.__struct_config__.tag} if value.__struct_config__.tag else {}
        value = tag | msgspec.structs.asdict(value) | (value.int8_fields() if int8 else {})
    if isinstance(value, dict):
        return {name: to_state(each, int8) for name, each in value.items()}
    if isinstance(value, np.ndarray):
        return value
    return msgspec.to_builtins(value, order="deterministic", enc_hook=np.generic.item)


def from_state[T](state: Any, schema: type[T]) -> T:
    """Rebuild an object from its `to_state` form. A ValueError names the first field that breaks the schema."""
    return msgspec.convert(state, schema, dec_hook=_finite_array)


def _finite_array(_: type, value: Any) -> Array:
    """Decode an array for msgspec: dequantize an int8 matrix to float32, and refuse NaN and infinity."""
    if isinstance(value, dict) and value.keys() == {"codes", "scales"}:
        with np.errstate(invalid="ignore"):
            value = np.multiply(value["codes"], value["scales"], dtype=np.float32)
    if not isinstance(value, np.ndarray) or not (value.dtype.kind in "iub" or np.isfinite(value).all()):
        raise ValueError("Expected an array of finite numbers")
    return value


def expect(condition: object, what: str) -> None:
    """Raise ValueError("Expected {what}") unless `condition` holds. It validates fields of a loaded model."""
    if not condition:
        raise ValueError(f"Expected {what}")


def expect_array(array: Array, dtype: Any, *shape: int, low: float = 0, high: float = 2**64) -> None:
    """Check an array's type, which may be abstract like `np.integer`, its shape, and the range of its values."""
    fits = np.issubdtype(array.dtype, dtype) and array.shape == shape
    within = fits and (not array.size or low <= float(array.min()) <= float(array.max()) <= high)
    expect(within, f"an array {shape} of {dtype.__name__} from {low:g} to {high:g}")
