"""The bAbI format (Weston et al. 2015): stories of numbered lines, some of which are questions."""

import re
from collections.abc import Iterator
from pathlib import Path

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io.examples import Dataset, show
from rnnkit.io.files import extension, file_lines, files_under, read_lines
from rnnkit.io.records import Record

_LINE = re.compile(r"\s*([0-9]{1,9})\s+(.*)", re.DOTALL)
_QUESTION_WITHOUT_TAB = re.compile(r".*\?\s+\S+(\s+[0-9]+)+\s*")


def is_babi(path: Path, encoding: str) -> bool:
    """Whether this is a folder, or a file that is not named as a table and starts with a story's first line."""
    if path.is_dir():
        return True
    first = next((line for lines in file_lines(path, encoding) for line in lines if line.strip()), "")
    return extension(path) not in (".csv", ".tsv") and first.split()[:1] == ["1"]


def babi_records(path: Path, encoding: str) -> Dataset[Record]:
    """Read the questions of a file, or of all files in a folder. The numbers of the supporting facts are ignored."""
    files = files_under(path)
    if {"train", "test"} <= {word for file in files for word in re.findall("[a-z]+", file.name.lower())}:
        raise DataError(f"{path}: holds files for both training and testing; name a file, or a folder with one of them")
    records = [record for file in files for record in _questions(file, encoding)]
    return Dataset(records, str(path), "bAbI stories")


def _questions(path: Path, encoding: str) -> Iterator[Record]:
    story: list[str] = []
    previous = 0
    for index, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        place, match = f"{path}, line {index}", _LINE.fullmatch(line)
        if match is None or int(match[1]) not in (1, previous + 1):
            numbers = f"1 or {previous + 1}" if previous else "1"
            raise DataError(f"{place}: expected a line of a bAbI story that starts with {numbers}, found {show(line)}")
        if (previous := int(match[1])) == 1:
            story = []
        if previous > limits.STORY_LINES:  # each question has its own copy of the lines before it
            raise DataError(f"{place}: a story can have at most {limits.STORY_LINES:,} lines")
        text, answer, *_ = map(str.strip, f"{match[2]}\t".split("\t"))
        if answer or text.endswith("?"):
            yield Record(place, tuple(story), answer, extras={"question": text})
        elif _QUESTION_WITHOUT_TAB.fullmatch(text):
            raise DataError(f"{place}: expected a tab between the question and its answer, found {show(line)}")
        else:
            story.append(text)
