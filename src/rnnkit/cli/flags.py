"""The flags of the commands, derived from the options."""

from collections.abc import Sequence
from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter, Token

from rnnkit.errors import OptionError
from rnnkit.options import DECODING_FIELDS, FIELDS, SAMPLING_FIELDS, flag

_GROUPS = {name: Group.create_ordered(name) for name in ("Network", "Training", "Reading", "Sampling", "Decoding")}


def whole_number(_: type, tokens: Sequence[Token]) -> int:
    """Cyclopts itself would round 1.5."""
    try:
        return int(tokens[0].value)
    except ValueError:
        raise OptionError(f"expected a whole number, not {tokens[0].value!r}") from None


def _flags(*groups: str) -> Any:
    """A dataclass of the options in these groups, each None unless its flag is given."""
    columns = []
    for name, option in [*FIELDS.items(), *SAMPLING_FIELDS.items(), *DECODING_FIELDS.items()]:
        if (group := option.metadata["group"]) in groups:
            kind: Any = str if option.type is Any else option.type
            converter = whole_number if kind in (int, int | None) else None
            parameter = Parameter(
                name=flag(name), help=option.metadata["help"], group=_GROUPS[group], converter=converter
            )
            columns.append((name, Annotated[kind | None, parameter], field(default=None)))
    flags = make_dataclass("Flags", columns, kw_only=True)
    flags.__module__ = __name__  # cyclopts does not look inside a class that seems to be the standard library's
    return Annotated[flags | None, Parameter(name="*")]


if TYPE_CHECKING:
    TrainingFlags = Any
    ReadingFlags = Any
    SamplingFlags = Any
    DecodingFlags = Any
else:
    TrainingFlags = _flags("Network", "Training", "Reading")
    ReadingFlags = _flags("Reading")
    SamplingFlags = _flags("Sampling")
    DecodingFlags = _flags("Decoding")

Switch = Annotated[bool, Parameter(negative=())]
Files = Annotated[str, Parameter(allow_leading_hyphen=False)]


def given(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(flags).items() if value is not None} if flags else {}
