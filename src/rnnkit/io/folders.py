"""Readers of folders that hold one file per example."""

from pathlib import Path

from rnnkit.errors import DataError
from rnnkit.io.examples import Kind, ReadOptions, show_all
from rnnkit.io.files import files_under, read_lines, visible_entries
from rnnkit.io.media import NOUNS, SUFFIX_KINDS, fits, kind_of, resolve_kind, suffix_of, wanted_kinds
from rnnkit.io.records import Record, Records
from rnnkit.io.table import TableSchema


def class_records(folder: Path, schema: TableSchema, options: ReadOptions) -> Records:
    """Read a folder that has one subfolder per class."""
    entries = visible_entries(folder)
    classes = [entry for entry in entries if entry.is_dir()]
    if not classes:
        found = show_all(entry.name for entry in entries) or "nothing"
        raise DataError(f"{folder}: expected a file, or a folder with a folder for each class; it holds {found}")
    if {"train", "test"} <= {entry.name.lower() for entry in classes}:
        raise DataError(f"{folder}: 'train' and 'test' are not classes; name one of those folders instead")
    labels = {path: entry.name for entry in classes for path in files_under(entry)}
    kind = folder_kind(folder, list(labels), schema, options)
    if kind == "text":
        texts = [Record(str(file), "\n".join(read_lines(file, options.encoding))) for file in labels]
        dataset = Records(texts, str(folder), "")
    else:
        dataset = media_records(folder, list(labels), kind)
    dataset.examples = [record._replace(target=labels[Path(record.place)]) for record in dataset.examples]
    dataset.format = "one folder per class" + ("" if kind == "text" else f" ({NOUNS[kind]})")
    if len(entries) > len(classes):
        dataset.skipped["file outside a class's folder"] = len(entries) - len(classes)
    return dataset


def folder_kind(folder: Path, files: list[Path], schema: TableSchema, options: ReadOptions) -> Kind:
    """Detect whether a folder holds text or a kind of media. Media win with a third of the files, to allow sidecars."""
    wanted = wanted_kinds(schema.kinds, options)
    media = [file for file in files if suffix_of(file) in SUFFIX_KINDS]
    useful = [file for file in files if any(fits(file, kind) for kind in wanted)]
    for group in ([file for file in useful if suffix_of(file) in SUFFIX_KINDS], useful, media):
        if group and (3 * len(group) >= len(files) or "text" not in wanted):
            return resolve_kind(kind_of("", group, wanted), schema.kinds, options, str(folder))
    return resolve_kind("text", schema.kinds, options, str(folder))


def media_records(folder: Path, files: list[Path], kind: Kind) -> Records:
    """Make one record per file of this media kind (such as audio), and count the other files as skipped."""
    records = [Record(str(file), file) for file in files if fits(file, kind)]
    if not records:
        found = show_all((file.name for file in files), 4) or "nothing"
        raise DataError(f"{folder}: expected files of {NOUNS[kind]}, found {found}")
    dataset = Records(records, str(folder), f"a folder of {NOUNS[kind]}", kind=kind)
    if len(files) > len(records):
        dataset.skipped[f"not a file of {NOUNS[kind]}"] = len(files) - len(records)
    return dataset
