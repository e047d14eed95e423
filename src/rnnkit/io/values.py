"""Validation of single values (texts, labels, numbers), shared by every format and by examples in memory."""

import ast
import json
import math
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np

from rnnkit.errors import DataError
from rnnkit.io.arrays import MISSING_NUMBERS
from rnnkit.io.examples import Text, show
from rnnkit.io.media import is_media

_DECIMAL_COMMA = re.compile(r"[-+−]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_COMMA = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
_NESTED = re.compile(r"""\[\s*([-\d"'\[{(].*)?\]|\{\s*["'].*\}|\(\s*["'].*["'],?\s*\)""", re.DOTALL)
_SHAPES = re.compile(
    r"(?P<time>\d{1,4}([-/.])\d\d?\2\d{1,4}([ T,].{0,24})?|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?"
    r"|(?=.*\d{4})(\w{3},? )?(\d\d?[ -])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[ -]\d[\d :,+-]*"
    r"([a-z]{2,3}[\d :+-]*)?)"
    # Also the spellings that `as_number` refuses, so that such a column is never taken for text.
    r"|(?P<number>[-+−(]?[$€£¥]? ?[.,]?\d([\d.,]|[ \xa0\u202f'](?=\d{3}\b))*(e[-+]?\d+)?"
    r"([-)]|[ \xa0]?[%$€£¥]| [a-z°/]{1,3}|\.\d+[a-z]{1,3})?)"
    r"|(?P<file>[^\s]*\.[a-z][a-z\d]{1,3})"
    r"|(?P<code>(?=.*\d)[\w#:/-]+)",
    re.IGNORECASE | re.ASCII,
)


def is_list(value: object) -> bool:
    """Whether a value is an ordered collection; a string is not one."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_prose(value: object) -> bool:
    """Whether a cell is more than a short name: over 2 words or 40 characters, or a list of over 2 tokens."""
    if isinstance(value, str):
        return (len(value) > 40 or len(value.split()) > 2) and not _NESTED.fullmatch(value.strip())
    return isinstance(value, list) and len(value) > 2 and isinstance(value[0], str) and " " not in value[0]


def shape_of(value: Any) -> str:
    """Name what a cell looks like: "number", "time", "file", "code" (such as R_012), "list", "text", or "" if empty."""
    if isinstance(value, str):
        if (value := value.strip()).casefold() in MISSING_NUMBERS:
            return ""
        match = _SHAPES.fullmatch(value[:1000])
        return "list" if _NESTED.fullmatch(value) else str(match.lastgroup) if match else "text"
    if isinstance(value, numbers.Number):
        return "number"
    return "time" if isinstance(value, date | time) else "file" if hasattr(value, "__fspath__") else "list"


def cell_text(value: Any) -> str:
    """Write a typed cell as a spreadsheet shows it: 3.0 as 3, and a date without a time of midnight."""
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def unwrapped(value: Any) -> Any:
    """Return what an object wraps, as `{"choices": [...]}` or `{"text": ..., "start": ...}` do. Else return it."""
    if isinstance(value, Mapping) and (len(value) == 1 or "text" in value):
        return value.get("text", next(iter(value.values())))
    return value


def parsed(value: Any, place: str) -> Any:
    """Parse a cell that holds a list or an object, as JSON or as Python prints it. Return any other as it is."""
    if not isinstance(value, str) or not _NESTED.fullmatch(text := value.strip()):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if re.fullmatch(r"\[[-+\d.e\s]+\]|\[(\s*'[^'\\]*')+\s*\]", text):  # NumPy prints no commas
        text = "[" + ",".join(re.findall(r"'[^']*'|[^][\s]+", text)) + "]"
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise DataError(f"{place}: expected a list of quoted labels or of numbers, found {show(value)}") from error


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
    if isinstance(value, bool | np.bool_ | date):
        return cell_text(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, float | np.floating | Decimal) and math.isfinite(value):
        return str(int(value)) if value == int(value) else str(value)
    raise DataError(f"{place}: expected a label (a string or a number), found {show(value)}")


def canonical(label: str) -> str:
    """Return one spelling for the labels that are the same value: 1 for 1.0, and True for TRUE."""
    return label.title() if label.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def as_labels(value: Any, place: str, separator: str | None) -> list[str] | None:
    """Parse a multi-label value (a list, a set, or a string of several) into its labels, or else return None."""
    value = unwrapped(parsed(value, place))
    if isinstance(value, str) and separator:
        value = (value.strip()[1:-1] if re.fullmatch(r"\s*\[[^][]*\]\s*", value) else value).split(separator)
    elif isinstance(value, AbstractSet):
        value = sorted(value, key=str)
    return [as_label(unwrapped(item), place) for item in value if not is_missing(item)] if is_list(value) else None


def has_decimal_commas(cells: Iterable[Any]) -> bool:
    """Whether cells use decimal commas: one like `4,5` (but not `1,234`) occurs, and none has a point."""
    written = [cell.strip() for cell in cells if isinstance(cell, str)]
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
