"""`Table`, which every tabular format is read into, and `TableSchema`, which says what a task looks for in one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.io.examples import MEMORY, Kind, ReadOptions, show, show_all
from rnnkit.io.values import cell_text, is_missing, is_prose, shape_of

SAMPLE_ROWS = 5000
_SHAPE_CELLS = 100


class TargetType(Enum):
    """The type of target that a task predicts."""

    NONE = "nothing"
    CLASS = "label"
    NUMBER = "number"
    PHRASES = "keywords"
    TAGS = "tags"
    TEXT = "text"


@dataclass(frozen=True)
class TableSchema:
    """The column names and the types of input and target that a task reads. Names are lower-case, preferred first."""

    target: TargetType
    input_names: tuple[str, ...]
    target_names: tuple[str, ...]
    expected: str  # the formats, with an example, for messages
    kinds: tuple[Kind, ...] = ("text",)
    extras: tuple[str, ...] = ()  # further columns to read where they exist
    in_order: bool = False  # whether, of two columns that no name tells apart, the first is the input
    several_inputs: bool = False  # whether an input may be several texts, with features beside them
    per_token: bool = False  # whether each token or time step has a target, so that it may have a row too
    timeline: bool = False  # whether the rows are values over time, which the task gathers into series itself

    def names(self, options: ReadOptions) -> set[str]:
        """The column names that this task knows or the user has given."""
        chosen = [choice for choice in options.chosen if not choice.isdecimal()]
        return {*self.input_names, *self.target_names, *self.extras, *self.kinds, "audio", "id", "index", *chosen}


def key_of(name: object) -> str:
    """Return a column's name in the form in which names are compared."""
    return str(name).strip().casefold()


class ArrowCells(Sequence[Any]):
    """The cells of a typed column, which become Python objects only when they are asked for."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index].to_pylist() if isinstance(index, slice) else self.array[index].as_py()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array.to_pylist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array.to_numpy(zero_copy_only=False), dtype)


@dataclass(eq=False)
class Column:
    """One column of a table, and what a sample of its cells looks like. Without a header, its name is empty."""

    index: int
    name: str
    cells: Sequence[Any]

    def __str__(self) -> str:
        return show(self.name.strip(), 40) if self.key else str(self.index + 1)

    @cached_property
    def key(self) -> str:
        return key_of(self.name)

    @property
    def leaf(self) -> str:
        """The last part of a dotted name."""
        return self.key.rpartition(".")[2]

    @cached_property
    def sample(self) -> list[Any]:
        """Filled cells from the whole column, which may be sorted."""
        return [cell for cell in self.cells[:: len(self.cells) // SAMPLE_ROWS + 1] if not is_missing(cell)]

    @cached_property
    def shape(self) -> str:
        """The `shape_of` most cells, or "" if the column is empty."""
        shapes = Counter(filter(None, map(shape_of, self.sample[:: len(self.sample) // _SHAPE_CELLS + 1])))
        return max(shapes, key=shapes.__getitem__, default="")

    @cached_property
    def is_repeated(self) -> bool:
        return bool(self.sample) and len(set(map(str, self.sample))) <= 0.7 * len(self.sample)

    @cached_property
    def is_prose(self) -> bool:
        return 3 * sum(map(is_prose, self.sample)) > len(self.sample)

    def arrow(self) -> Any:
        """The cells as an Arrow array. Cells of several types become text."""
        import pyarrow as pa

        if isinstance(self.cells, ArrowCells):
            return self.cells.array
        try:
            if not pa.types.is_nested((array := pa.array(self.cells, from_pandas=True)).type):
                return array.cast(pa.string()) if pa.types.is_null(array.type) else array
        except pa.ArrowException, ValueError, TypeError, OverflowError:
            pass
        return pa.array([cell_text(cell).encode(errors="replace") for cell in self.cells], pa.string())

    @cached_property
    def codes(self) -> tuple[Array, list[Any]]:
        """Each cell's index among the distinct cells, and those in order of appearance. Outer spaces do not count."""
        from pyarrow import compute

        array, is_new = self.arrow(), np.ones(len(self.cells), bool)  # ids come in runs, so only those are looked up
        if array.null_count < len(array):
            is_new[1:] = compute.not_equal(array[1:], array[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
        starts = np.flatnonzero(is_new)
        encoded = array.take(starts).dictionary_encode(null_encoding="encode")
        distinct: dict[Any, int] = {}
        cells = (each.strip() if isinstance(each, str) else each for each in encoded.dictionary.to_pylist())
        merged = np.array([distinct.setdefault(cell, len(distinct)) for cell in cells], np.int64)
        return merged[encoded.indices.to_numpy()].repeat(np.diff(starts, append=len(array))), list(distinct)

    @property
    def has_id_name(self) -> bool:
        pattern = r"(.*[ _.-])?(id|uuid)|idx|index|unnamed: 0"
        return bool(re.fullmatch(pattern, self.key) or re.search("[a-z]I[dD]$", self.name))

    @cached_property
    def is_identifier(self) -> bool:
        """Whether the column names or counts the rows, as its name or its ascending whole numbers show."""
        if self.has_id_name:
            return True
        top = list(map(str, self.cells[:_SHAPE_CELLS]))
        ascending = sum((len(one), one) < (len(two), two) for one, two in pairwise(top))
        return len(top) > 5 and all(map(str.isdecimal, top)) and ascending > 0.8 * len(top)


@dataclass
class Table:
    """The cells of a file or data frame, or of some of its rows, as they were written."""

    name: str
    format: str
    columns: list[Column] = field(default_factory=list)
    lines: Sequence[int] = ()
    """The number of each row in its source, where it is called a `unit`."""
    unit: str = "line"
    typed: bool = True
    """Whether the format has numbers and nulls of its own. Otherwise every cell is a string."""
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    objects: Sequence[Mapping[Any, Any]] | None = None
    """For JSON, each row with its nesting."""
    arrow: Any = None
    """For Parquet, the record batch with its types."""

    def filled(self, columns: Iterable[tuple[Any, Sequence[Any]]], lines: Sequence[int]) -> Self:
        """Set the columns from their names and cells, and return the table."""
        self.columns = [Column(index, str(name), cells) for index, (name, cells) in enumerate(columns)]
        self.lines = lines
        return self

    @property
    def is_tuples(self) -> bool:
        """Whether the rows are bare inputs or (input, target) pairs, so that order alone gives the columns' roles."""
        return self.typed and bool(self.columns) and not any(column.name for column in self.columns)

    @property
    def row_prefix(self) -> str:
        return f"{self.unit} " if self.name == MEMORY else f"{self.name}, {self.unit} "

    def place(self, row: int, column: Column | None = None) -> str:
        """Locate a row or a cell for a message."""
        return f"{self.row_prefix}{self.lines[row]}" + (f", column {column}" if column else "")


def column_number(choice: str, names: Sequence[str], flag: str, name: str) -> int:
    """Return the index of the column that an option picks by its 1-based number, its name, or the end of its path."""
    key = key_of(choice)
    if key.isdecimal() and len(key) < 10 and 1 <= int(key) <= len(names):
        return int(key) - 1
    for matches in (key.__eq__, lambda other: other.endswith(f".{key}")):
        if len(found := [index for index, other in enumerate(names) if matches(key_of(other))]) == 1:
            return found[0]
    known = f"one of {show_all(names)} or " if any(names) else ""
    raise DataError(f"{name}: {flag} must be {known}a number from 1 to {len(names)}, not {show(choice)}")
