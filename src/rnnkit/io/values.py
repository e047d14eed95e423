"""Validation of single values (texts, labels, numbers), shared by every format and by examples in memory."""

import ast
import math
import numbers
import re
import unicodedata
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from rnnkit.errors import DataError
from rnnkit.io.arrays import MISSING_NUMBERS
from rnnkit.io.examples import Text, show
from rnnkit.io.media import is_media
from rnnkit.io.records import Record, is_list

_DECIMAL_COMMA = re.compile(r"[-+−]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_COMMA = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
_LIST_IN_A_CELL = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)


def is_missing(value: object) -> bool:
    """Whether a value is None, NaN (a data frame's empty cell) or blank."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def as_text(value: Any, place: str) -> Text:
    """Validate a string or a list of tokens, and return it unchanged."""
    if isinstance(value, str):
        return _valid_unicode(str(value), place)
    if is_list(value) and not (is_media(value) and len(value)):
        return as_tokens(value, place)
    raise DataError(f"{place}: expected text or a list of tokens, found {show(value)}")


def as_tokens(value: Any, place: str) -> list[str]:
    """Validate a list of strings. A string is never taken for a list of its characters."""
    if not is_list(value):
        raise DataError(f"{place}: expected a list of tokens, found {show(value)}")
    tokens = value.tolist() if isinstance(value, np.ndarray) else list(value)
    try:
        _valid_unicode("".join(tokens), place)
    except TypeError:
        wrong = next(token for token in tokens if not isinstance(token, str))
        raise DataError(f"{place}: expected every token to be a string, found {show(wrong)}") from None
    return tokens


def as_label(value: Any, place: str) -> str:
    """Convert a class, tag or phrase to a string, stripped of outer spaces and normalised to NFC."""
    if isinstance(value, str) and (label := value.strip()):
        return label if label.isascii() else unicodedata.normalize("NFC", _valid_unicode(label, place))
    if isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, float | np.floating) and math.isfinite(value):
        return str(int(value)) if value == int(value) else str(value)
    raise DataError(f"{place}: expected a label (a string or a number), found {show(value)}")


def as_labels(value: Any, place: str, separator: str | None) -> list[str] | None:
    """Parse a multi-label value (a list, a set, or a string of several) into distinct labels, or else return None."""
    if isinstance(value, str) and _LIST_IN_A_CELL.fullmatch(value.strip()):
        try:
            value = ast.literal_eval(value.strip())  # how data frames write a list to CSV
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            raise DataError(f"{place}: expected a list of quoted labels, found {show(value)}") from error
    elif isinstance(value, str) and separator:
        value = value.split(separator)
    elif isinstance(value, AbstractSet):
        value = sorted(value, key=str)
    if not is_list(value):
        return None
    return list(dict.fromkeys(as_label(item, place) for item in value if not is_missing(item)))


def has_decimal_commas(records: Sequence[Record]) -> bool:
    """Whether the targets use decimal commas: one like `4,5` (but not `1,234`) occurs, and none has a point."""
    written = [record.target.strip() for record in records if isinstance(record.target, str)]
    certain = any(_DECIMAL_COMMA.fullmatch(value) and not _THOUSANDS_COMMA.fullmatch(value) for value in written)
    return certain and not any("." in value for value in written)


def as_number(value: Any, place: str, decimal_comma: bool) -> float | None:
    """Parse a finite number, or return None for a missing one."""
    if is_missing(value) or (isinstance(value, str) and value.strip().casefold() in MISSING_NUMBERS):
        return None
    written = value
    if isinstance(value, str):
        if "," in value and not decimal_comma and re.fullmatch(r"[-+−\d.,\s]+", value):
            raise DataError(
                f"{place}: cannot tell what the comma in {show(value)} means; "
                "write numbers with a decimal point and no thousands separator"
            )
        written = value.replace("−", "-").replace(",", ".")
    try:
        number = float(written)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise DataError(f"{place}: expected a finite number such as 4.5, found {show(value)}")
    return number


def _valid_unicode(text: str, place: str) -> str:
    """Reject lone surrogates, which JSON and Python strings can hold but UTF-8 cannot encode."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{place}: expected Unicode text, found the lone surrogate {text[error.start]!r}") from None
    return text
