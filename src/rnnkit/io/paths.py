"""Finds the files that a table names: media, segments of recordings, and texts that are kept in files."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnnkit.errors import DataError
from rnnkit.io.examples import MEMORY, Kind, ReadOptions, Segment, show
from rnnkit.io.files import read_lines
from rnnkit.io.media import MEDIA_KINDS, SUFFIX_KINDS, as_media, is_media, kind_of, resolve_kind, wanted_kinds
from rnnkit.io.roles import Roles, flags
from rnnkit.io.table import Column, Table, TableSchema, key_of
from rnnkit.io.values import as_number, cell_text, is_missing

_TRIED_NAMES = 10


def inputs_in(
    table: Table, roles: Roles, schema: TableSchema, options: ReadOptions, notes: list[str]
) -> tuple[Kind, Sequence[Any]]:
    """Return the kind of the table's inputs, and each row's text, path, segment or array. An empty cell gives None."""
    column, wanted = roles["input"][0], wanted_kinds(schema.kinds, options)
    cells, folder = column.cells, Path(table.name).parent
    found = kind_of(column.leaf, column.sample, wanted, folder)
    if list(wanted) == ["text"] and column.sample and isinstance(first := column.sample[0], str):
        if column.leaf not in MEDIA_KINDS and not os.path.isfile(folder / first):
            found = "text"  # file names can be texts too
    elif column.shape not in ("", "list") and (found != "text" or "text" not in wanted or options.media_folder):
        folder, suffix = _locate(table, column, options, notes)
        cells = [cell if is_missing(cell) else cell_text(cell).strip() + suffix for cell in cells] if suffix else cells
        found = kind_of(column.leaf if not suffix else "", cells, wanted, folder)
    kind = resolve_kind(found, schema.kinds, options, table.name) if column.sample else wanted[0]
    if kind == "text":
        if set(map(type, cells)) != {str}:
            for row in (row for row, cell in enumerate(cells) if is_media(cell)):
                raise DataError(f"{table.place(row)}: expected text or a list of tokens, found {show(cells[row])}")
            # A program that guesses types turns a text such as 42 into a number.
            return kind, [cell_text(cell) if column.key and type(cell) is int else cell for cell in cells]
        return kind, cells if column.key == "text" else texts_in(table, column, options)
    places = [table.place(row, column if column.key else None) for row in range(len(cells))]
    media = [
        None if is_missing(cell) else as_media(cell, kind, at, folder) for cell, at in zip(cells, places, strict=True)
    ]
    if roles["start"] and kind != "audio":
        advice = f"cut the files first, or read them whole with {flags('ignore', *roles['start'])}"
        raise DataError(f"{table.name}: only audio can be read in segments; {advice}")
    return kind, [_segment(table, roles, row, each) for row, each in enumerate(media)] if roles["start"] else media


def texts_in(table: Table, column: Column, options: ReadOptions) -> Sequence[Any]:
    """Return a column's cells or, if they all name text files and the first exists, the contents of those."""
    folder = Path(table.name).parent
    is_paths = column.shape == "file" and all(key_of(cell).endswith((".txt", ".lab")) for cell in column.sample)
    if table.name == MEMORY or not is_paths or not os.path.isfile(folder / column.sample[0].strip()):
        return column.cells
    paths = (None if is_missing(cell) else folder / str(cell).strip() for cell in column.cells)
    return [path and "\n".join(read_lines(path, options.encoding)) for path in paths]


def _locate(table: Table, column: Column, options: ReadOptions, notes: list[str]) -> tuple[Path, str]:
    """Return the folder in which a column's files lie, and the suffix that their names lack, if any."""
    home = Path(table.name).parent
    names = [cell_text(cell).strip() for cell in column.sample[:_TRIED_NAMES]]
    suffixes = [""] if column.shape == "file" else ["", *SUFFIX_KINDS]

    def search(folders: Sequence[Path]) -> list[tuple[Path, str]]:
        places = ((folder, suffix) for suffix in suffixes for folder in folders)
        return [(at, end) for at, end in places if any(os.path.isfile(at / f"{name}{end}") for name in names)]

    starts = (start / os.path.expanduser(each) for each in options.listed("media_folder") for start in (home, Path()))
    given = list(filter(os.path.isdir, starts))[:1]
    if options.media_folder and "media_folder" not in options.remembered:
        if not given:
            raise DataError(f"--media-folder: there is no folder {show(options.media_folder)}")
        return next(iter(search(given)), (given[0], ""))
    if found := search([home]):
        return found[0]
    inner = [] if table.name == MEMORY else sorted(filter(os.path.isdir, home.glob("[!.]*")))
    if not (found := search(given + inner)):
        return home, ""
    if len({folder.resolve() for folder, _ in found}) > 1:  # training's folder may not be the one for this table
        advice = f"pick one as with --media-folder {shlex.quote(os.path.relpath(found[0][0], home))}"
        raise DataError(f"{table.name}: several folders have the files of column {column}; {advice}")
    notes.append(f"the files are in {found[0][0]}; --media-folder names another folder")
    return found[0]


def _segment(table: Table, roles: Roles, row: int, media: Any) -> Any:
    def seconds(role: str) -> float | None:
        for column in roles[role]:
            cell, place = column.cells[row], table.place(row, column)
            parts = re.fullmatch(r"(?:(\d+):)?(\d+):([\d.,]+)", cell_text(cell).strip())
            values = [as_number(part, place, True) for part in (parts.groups()[::-1] if parts else [cell])]
            return None if values[0] is None else sum((value or 0) * 60**at for at, value in enumerate(values))
        return None

    start, end, duration = seconds("start") or 0.0, seconds("end"), seconds("duration")
    end = start + duration if end is None and duration else end
    if start < 0 or (end is not None and end <= start) or not isinstance(media, Path | None):
        raise DataError(f"{table.place(row, roles['start'][0])}: expected a file's segment that ends after it starts")
    return media and Segment(media, start, end)
