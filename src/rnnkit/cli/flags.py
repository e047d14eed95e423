"""Command-line flags, derived from the options' dataclasses."""

from collections.abc import Sequence
from dataclasses import Field, field, fields, make_dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter, Token

from rnnkit.errors import OptionError
from rnnkit.options import Decoding, Options, Sampling, flag, repeats, value_type
from rnnkit.tasks import TASKS

_GROUP_NAMES = "Network", "Training", "Reading", "Forecasting", "Sampling", "Decoding"
_GROUPS = {name: Group.create_ordered(name) for name in _GROUP_NAMES}


def whole_number(_: type, tokens: Sequence[Token]) -> int:
    """Parse an integer argument strictly. Cyclopts itself would round 1.5."""
    try:
        return int(tokens[0].value)
    except ValueError:
        raise OptionError(f"expected a whole number, not {tokens[0].value!r}") from None


def _flags(base: type, group: str | None = None) -> Any:
    """Build a dataclass of flags for the options of `base` and of its subclasses in all tasks. Unset flags are None."""
    columns = []
    for name, option in _declared(base).items():
        if group in (None, option.metadata["group"]):
            kind: Any = str if option.type is Any else list[str] if repeats(option) else value_type(option)
            settings = {"help": option.metadata["help"], "group": _GROUPS[option.metadata["group"]]}
            parameter = Parameter(name=flag(name), converter=whole_number if kind is int else None, **settings)
            columns.append((name, Annotated[kind | None, parameter], field(default=None)))
    flags = make_dataclass("Flags", columns, kw_only=True, module=__name__)
    return Annotated[flags | None, Parameter(name="*")]


def _declared(base: Any) -> dict[str, Field[Any]]:
    packages = (import_module(f"rnnkit.tasks.{name}") for name in TASKS)
    classes: Any = (each for package in packages for each in vars(package).values() if isinstance(each, type))
    return {field.name: field for each in (base, *classes) if issubclass(each, base) for field in fields(each)}


if TYPE_CHECKING:
    type TrainingFlags = Any
    type ReadingFlags = Any
    type SamplingFlags = Any
    type DecodingFlags = Any
else:  # an alias is evaluated on first use, so a command builds only its own flags
    type TrainingFlags = _flags(Options)
    type ReadingFlags = _flags(Options, "Reading")
    type SamplingFlags = _flags(Sampling)
    type DecodingFlags = _flags(Decoding)

Switch = Annotated[bool, Parameter(negative=())]
Output = Annotated[str, Parameter(alias="-o")]
OptionalOutput = Annotated[str | None, Parameter(alias="-o")]
Files = Annotated[str, Parameter(allow_leading_hyphen=False)]


def given(flags: Any) -> dict[str, Any]:
    """Return the flags that the user set, as keyword arguments."""
    return {name: value for name, value in vars(flags).items() if value is not None} if flags else {}
