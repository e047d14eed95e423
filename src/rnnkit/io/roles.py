"""The resolver, which gives each column of a table its role.

A role goes to the columns that an option names, or else to the one with a usual name, or else to the only one whose
values fit. If several fit, the error names the option that settles it.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rnnkit.errors import DataError
from rnnkit.io.examples import ReadOptions, show, show_all
from rnnkit.io.media import MEDIA_KINDS, media_column, wanted_kinds
from rnnkit.io.table import Column, Table, TableSchema, TargetType, column_number, key_of
from rnnkit.io.values import cell_text

SEQUENCE_ID = re.compile(
    r"(series|sequence|seq|item|case|sample|recording|trial|instance|segment|window|unique)([ _]?id)?|id"
    r"|(sentence|sent)[ _]?(id|idx|no|number|#)"
)
GROUP = re.compile(r"(.*\.)?(speaker|subject|user|patient|participant|person|client|customer|group)([ _.-]?id)?")
TIME_NAMES = (
    *("time", "t", "step", "timestamp", "timestep", "time_step", "date", "datetime", "frame", "ts", "ds"),
    *("elapsed", "seconds", "millis", "cycle"),
)
_TIME_UNIT = re.compile(r"[ _]*[(\[]?\b[mnuµ]?s(ec(onds)?)?[)\]]?$|_[mnu]?s$")
STEP_LABELS = ("label", "tag", "tags", "labels", "class", "target", "activity", "state", "category", "y")
_OPTIONS = {"input": "text", "label": "label", "feature": "feature", "id": "id", "time": "time", "group": "group"}
_SEGMENT = {"start": ("offset", "start", "start_time", "begin"), "end": ("end", "end_time"), "duration": ("duration",)}
_CHANNELS = ("channel", "variable", "dimension", "sensor", "feature")
_WHOLE_NUMBER = re.compile(r"\s*-?\d+(\.0*(e\+0+)?)?\s*")
_MIN_STEPS_IN_A_ROW = 4
_MAX_LISTED = 30


@dataclass
class Roles:
    """Which columns play each role, such as "input", "label", "feature", "id", "time" or "group"."""

    columns: defaultdict[str, list[Column]] = field(default_factory=lambda: defaultdict(list))
    row: Literal["example", "token", "time step", "series", "moment"] = "example"
    """What one row of the table holds."""
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, role: str) -> list[Column]:
        return self.columns.get(role, [])

    @classmethod
    def in_order(cls, table: Table) -> Roles:
        """Return the roles of the parts of a tuple, such as (input, label)."""
        roles = zip(("input", "label", "label of the whole"), table.columns, strict=False)
        return cls(defaultdict(list, {role: [column] for role, column in roles}))

    def of(self, table: Table) -> Roles:
        """Return the same roles in a later part of the table."""
        columns = {role: [table.columns[each.index] for each in own] for role, own in self.columns.items()}
        return Roles(defaultdict(list, columns), self.row)


def flags(option: str, *columns: Column) -> str:
    """Write the command-line arguments that pick these columns."""
    names = (
        each.name.strip() if each.key[:1] not in ("", "-") and not each.key.isdecimal() else "" for each in columns
    )
    choices = (shlex.quote(name or str(each.index + 1)) for name, each in zip(names, columns, strict=True))
    return " ".join(f"--{option}-column {choice}" for choice in choices)


def by_channel(columns: Sequence[Column]) -> list[list[Column]]:
    """Group the columns of a series that lies along a row by their names without numbers, as in x0, x1, y0, y1."""
    channels = defaultdict(list)
    for column in columns:
        channels[re.sub(r"[-+.\d]+", "", column.key)].append(column)
    return list(channels.values())


def listed(columns: Sequence[Column], limit: int = _MAX_LISTED) -> str:
    """Name some columns for a message."""
    return ", ".join(map(str, columns[:limit])) + (f" and {len(columns) - limit:,} more" if columns[limit:] else "")


class Resolver:
    """Decides the role of every column, and describes them all in the notes."""

    def __init__(self, table: Table, schema: TableSchema, options: ReadOptions) -> None:
        self.table, self.schema, self.options, self.roles = table, schema, options, Roles()
        self.kinds, self.labelled = wanted_kinds(schema.kinds, options), schema.target is not TargetType.NONE
        self.free = dict.fromkeys(table.columns)

    def resolve(self) -> Roles:
        roles, schema = self.roles, self.schema
        self.by_options()
        for extra in schema.extras if not schema.per_token else ():
            self.by_name(extra, (extra,))
        self.media()
        names = {each.leaf for each in self.free}
        if schema.per_token and names.isdisjoint(("tags", "ner_tags")) and not names.isdisjoint(("spans", "entities")):
            self.by_name("input", ("text",))  # spans point into the text, even if there are tokens too
        self.by_name("input", schema.input_names)
        if not ("series" in self.kinds and self.series()):
            self.examples()
        if not roles["group"]:
            self.take("group", self.where(lambda each: _is_group(each) and each.is_repeated)[:1])
        for role in "input", "label":
            if len(roles[role]) > 1 and not self.may_repeat(role):
                raise DataError(f"{self.table.name}: this task reads one --{_OPTIONS[role]}-column, not several")
        if roles["feature"] and roles["input"] and not schema.several_inputs:
            raise DataError(f"{self.table.name}: only classify and regress read a --feature-column beside the input")
        self.describe()
        return roles

    def take(self, role: str, columns: Sequence[Column]) -> None:
        self.roles.columns[role] += columns
        for column in columns:
            self.free.pop(column, None)

    def where(self, fits: Callable[[Column], object]) -> list[Column]:
        return list(filter(fits, self.free))

    def by_options(self) -> None:
        names = [column.name for column in self.table.columns]
        for role, option in (_OPTIONS | {"ignored": "ignore", "known": "known"}).items():
            remembered = f"{option}_column" in self.options.remembered
            needed = role == "input" or (role == "feature" and "text" in self.kinds)
            optional = not self.labelled if role == "label" and not self.schema.timeline else remembered and not needed
            for choice in self.options.listed(f"{option}_column"):
                with suppress(*[DataError] * optional):
                    column = self.table.columns[column_number(choice, names, f"--{option}-column", self.table.name)]
                    if column not in self.free and not (role in ("id", "group") and column not in self.roles["label"]):
                        raise DataError(f"{self.table.name}: two options both pick column {column}")
                    if not (optional and choice.isdecimal() and role == "label" and "series" not in self.kinds):
                        self.take(role, [column])

    def by_name(self, role: str, usual: Sequence[str]) -> None:
        """Take the one column with the first of these names or, if there is none, the one with any of them."""
        for part, names in ((part, names) for part in ("key", "leaf") for names in (usual[:1], usual[1:])):
            matches = [] if self.roles[role] else [each for each in self.free if getattr(each, part) in names]
            if len(matches) > 1 and part == "key" and matches[0].key == matches[1].key and role in _OPTIONS:
                advice = f"pick one by its number, as with --{_OPTIONS[role]}-column {matches[0].index + 1}"
                raise DataError(f"{self.table.name}: two columns are named {show(matches[0].key)}; {advice}")
            self.take(role, matches if len(matches) == 1 else [])

    def first_named(self, role: str, usual: Sequence[str]) -> None:
        names = {_TIME_UNIT.sub("", each.key) if role == "time" else each.key: each for each in reversed(self.free)}
        self.take(role, [] if self.roles[role] else [names[name] for name in usual if name in names][:1])

    def by_values(self, role: str, *tests: Callable[[Column], object]) -> None:
        """Take the one column that is left or, of several, the one that passes the first test that any passes."""
        if self.roles[role]:
            return
        in_order = self.schema.in_order  # where a date, too, may be translated
        left = self.where(lambda each: not each.is_identifier and (each.shape not in ("", "time") or in_order))
        left = left or self.where(_is_group)
        found = [matches for test in tests if (matches := list(filter(test, left)))]
        matches = left if len(left) == 1 and role == "label" else next(iter(found), [])
        matches = [each for each in matches if not _is_group(each)] or matches
        matches = list(self.free) if len(self.table.columns) == 1 and role == "input" else matches
        if len(matches) != 1:
            option, candidates = _OPTIONS[role], matches or left or [*self.free, *self.roles["feature"]]
            advice = f"pick it by name or number, as with {flags(option, candidates[0])}" if candidates else "add one"
            are_flags = all(set(map(cell_text, each.sample)) <= {"0", "1"} for each in matches)
            if matches and self.may_repeat(role) and (role == "input" or are_flags):
                advice = f"to read them all give {flags(option, *matches)}, or name only one"
            elif role == "input" and not matches and "series" in self.kinds and any(c.shape == "number" for c in left):
                ids = self.where(lambda each: each.is_repeated) or candidates
                advice = f"if each row is a time step, name the series as with {flags('id', ids[0])}"
            raise DataError(
                f"{self.table.name}: cannot tell which of the columns {listed(matches or self.table.columns)} holds "
                f"the {role}; {advice}\n{self.schema.expected}"
            )
        self.take(role, matches)

    def may_repeat(self, role: str) -> bool:
        target = self.schema.target
        return self.schema.several_inputs if role == "input" else target in (TargetType.CLASS, TargetType.NONE)

    def media(self) -> None:
        has_text = any(each.leaf in self.schema.input_names for each in self.free)
        columns = self.where(lambda each: each.key not in self.schema.target_names and each.shape != "number")
        names, cells = [each.leaf for each in columns], [each.sample for each in columns]
        folder = Path(self.table.name).parent / (self.options.media_folder or "")
        index = media_column(names, cells, self.kinds, has_text and "text" in self.kinds, folder)
        if index is None and not has_text:
            index = media_column(names, cells, MEDIA_KINDS, True, folder)
        if index is not None and not self.roles["input"]:
            self.take("input", [columns[index]])

    def examples(self) -> None:
        """Find the input and the label of a table that has an example, or a token, in each row."""
        roles, schema = self.roles, self.schema
        if self.labelled:
            self.by_name("label", [name for name in schema.target_names if name not in schema.extras])
            self.by_name("label", (*schema.extras[:1], "prediction") if schema.per_token else ("prediction",))
        texts = self.where(lambda each: each.shape and not each.is_identifier) if schema.in_order else []
        if not roles["input"] and len(texts) <= 2 - len(roles["label"]):
            self.take("input", texts[:1])  # either of two texts could be the source, whatever their values
        tests = _TEXTS if "text" in self.kinds else [lambda each: each.shape in ("file", "code")]
        self.by_values("input", *([] if schema.in_order else tests))
        if self.labelled:
            self.take("verdict", self.where(_is_verdict) if roles["label"] or len(self.free) > 1 else [])
            self.by_values("label", _TARGETS.get(schema.target, _is_label))
        if schema.per_token:
            wholes = self.where(lambda each: each.key in schema.extras and each.shape != "list")
            self.take("label of the whole", wholes[:1])
            words = roles["input"][0]
            if words.shape != "list" and not words.is_prose and not any(c.shape == "list" for c in roles["label"]):
                self.sequence_id(lambda each: each.key == "sentence" or SEQUENCE_ID.fullmatch(each.key))
                repeats = any(len(set(map(str, each.cells))) < len(each.cells) for each in roles["id"])
                roles.row = "token" if repeats or self.labelled else "example"
        if (roles["input"][0].shape != "text" and "text" not in self.kinds) or roles["input"][0].shape == "file":
            for role, names in _SEGMENT.items():
                self.first_named(role, names if role == "start" or roles["start"] else ())

    def sequence_id(self, fits: Callable[[Column], object]) -> None:
        named = sorted(self.where(fits), key=lambda each: not each.is_repeated)
        self.take("id", [] if self.roles["id"] else named[:1])

    def series(self) -> bool:
        """Take the columns of a table of numbers, with a time step or a series in each row. False if it is neither."""
        roles, before = self.roles, (self.roles.of(self.table), dict(self.free))
        if any(each.shape != "number" or each.key == "text" for each in roles["input"]):
            return False
        self.free = dict.fromkeys(sorted([*self.free, *roles.columns.pop("input", [])], key=lambda each: each.index))
        has_x = any(each.key == "x" for each in self.free)
        self.first_named("label", (*STEP_LABELS[: -has_x or None], *self.schema.target_names[2:], "prediction"))
        self.sequence_id(lambda each: SEQUENCE_ID.fullmatch(each.key))
        self.sequence_id(lambda each: each.key.endswith(("_id", " id")) and each.is_repeated and not _is_group(each))
        self.sequence_id(
            lambda each: each.key in ("unit", "engine", "machine") and each.shape == "number" and each.is_repeated
        )
        self.first_named("time", TIME_NAMES)
        if [each.key for each in roles["time"]] == ["time"] and roles["time"][0].shape == "time":
            roles.columns["time"][:0] = self.where(lambda each: each.key == "date")
        if value := self.where(lambda each: each.key == "value"):
            self.first_named("channel", _CHANNELS)
            self.take("feature", value if roles["channel"] else [])
        channels = self.where(lambda each: each.key and each.key in self.options.channels)
        if not channels or len(channels) < len(self.options.channels):
            has_header = any(each.key for each in self.free)
            numbers = self.where(lambda each: each.shape in ("number", "") and not _is_group(each))
            numbers = [each for each in numbers if (each.key or not has_header) and (each.shape or not self.labelled)]
            channels = [each for each in numbers if not (has_header and each.is_identifier)] or numbers
        self.take("feature", [] if roles["feature"] else channels)
        if roles["feature"] and (self.along_rows() or self.down_rows()):
            if self.labelled:
                self.by_values("label", _TARGETS.get(self.schema.target, _is_label))
            return True
        self.roles.columns, self.free = before[0].columns, before[1]
        return False

    def along_rows(self) -> bool:
        """Whether each row is a series: its columns are numbered or unnamed, and no id or time links the rows."""
        roles, numbers = self.roles, self.roles["feature"]
        channels = [each for each in by_channel(numbers) if len(each) >= _MIN_STEPS_IN_A_ROW]
        if self.schema.per_token or roles["time"] or self.ids_repeat() or self.where(lambda each: each.is_prose):
            return False
        if len(set(map(len, channels))) != 1 or len(self.options.channels or channels) != len(channels):
            return False
        roles.columns["feature"] = steps = [column for channel in channels for column in channel]
        self.free |= dict.fromkeys(sorted(set(numbers).difference(steps), key=lambda each: each.index))
        ends = [each for each in (steps[0], steps[-1]) if not each.key and not roles["label"]]
        whole = [each for each in ends if all(_WHOLE_NUMBER.fullmatch(str(cell)) for cell in each.sample)]
        if len(whole) == 1 and not self.where(lambda each: each.is_repeated):  # a class beside measurements
            self.take("label", whole)
            steps.remove(whole[0])
        roles.row = "series"
        return True

    def down_rows(self) -> bool:
        """Whether each row is a time step: ids repeat, and no text changes within a series."""
        roles = self.roles
        groups = roles["group"] or self.where(_is_group)[:1]
        self.take("id", [] if roles["id"] else groups)
        self.take("group", [] if roles["group"] else groups)
        texts = zip(*(each.cells[:1000] for each in self.where(_is_text)), strict=True)
        series = zip(*(each.cells[:1000] for each in roles["id"]), strict=True)
        has_numbers = self.schema.target is TargetType.NUMBER and roles["time"]  # which may be one for each step
        is_one = (self.schema.per_token or has_numbers) and roles["label"] and not roles["id"]
        steps = (self.ids_repeat() or is_one) and len(set(map(str, texts))) <= max(len(set(map(str, series))), 1)
        if not (steps or list(self.kinds) == ["series"] or self.options.id_column or self.options.time_column):
            return False
        if self.labelled and not (roles["id"] or self.schema.per_token or is_one):
            found = show_all(each.name for each in self.table.columns)
            raise DataError(f"{self.table.name}: name the column that tells the series apart with --id-column: {found}")
        roles.row = "time step"
        return True

    def ids_repeat(self) -> bool:
        ids = self.roles["id"]
        distinct = set(zip(*(map(str, each.cells) for each in ids), strict=True))
        return bool(ids) and 2 * len(distinct) <= len(self.table.lines)

    def describe(self) -> None:
        """Note every column's role, and the options that would use the columns that have none."""
        roles, schema = self.roles, self.schema
        used = {role: roles[role] for role in (*_OPTIONS, *roles.columns)} | {"not used": list(self.free)}
        roles.notes.append("columns: " + "; ".join(f"{role}: {listed(own)}" for role, own in used.items() if own))
        left = self.where(
            lambda each: each.shape != "time" and not each.is_identifier and len(set(map(str, each.sample))) > 1
        )
        texts = [each for each in left if _is_text(each) and each.is_prose]
        features = [
            each
            for each in left
            if each.shape == "number" or (each.is_repeated and each.shape != "list" and each not in texts)
        ]
        if schema.several_inputs and roles["input"] and _is_text(roles["input"][0]):
            if texts:
                roles.notes.append(f"to read {listed(texts)} too, give {flags('text', *roles['input'], *texts)}")
            if features := features[:_MAX_LISTED]:
                advice = flags("feature", *roles["feature"], *features)
                roles.notes.append(f"to read {listed(features)} too, give {advice}")
        labels = [each for each in left if _TARGETS.get(schema.target, _is_label)(each)]
        if labels and self.labelled and not self.options.label_column:
            roles.notes.append(f"if the label is in {listed(labels)}, pick it as with {flags('label', labels[0])}")
        if "choices" in schema.extras and not (roles["choices"] or roles["options"]) and left:
            roles.notes.append("choices are read only from one column of lists, named 'choices'")


def _is_label(column: Column) -> bool:
    return column.is_repeated or column.shape == "list"


def _is_text(column: Column) -> bool:
    return column.shape == "text" or (column.shape == "list" and column.is_prose)


def _is_group(column: Column) -> bool:
    return bool(GROUP.fullmatch(column.key)) and not column.is_prose


def _is_verdict(column: Column) -> bool:
    """Whether a column says which rows an annotator accepted."""
    verdicts = {key_of(cell).removesuffix("ed") for cell in column.sample}
    return (
        column.leaf in ("answer", "verdict") and bool(verdicts) and verdicts <= {"accept", "reject", "ignore", "ignor"}
    )


_TEXTS: list[Callable[[Column], object]] = [
    lambda each: _is_text(each) and each.is_prose,
    lambda each: _is_text(each) and not each.is_repeated,
    _is_text,
]
_TARGETS: dict[TargetType, Callable[[Column], object]] = {
    TargetType.NUMBER: lambda each: each.shape == "number",
    TargetType.TEXT: lambda each: each.shape != "number" and (each.is_prose or not each.is_repeated),
    TargetType.PHRASES: lambda each: each.shape == "list",
}
