"""The spoken data of the studies, made once under the work folder. Each function returns a folder of manifests."""

import json
import random
import shutil
import subprocess
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.studies.run import Run

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_NUMERALS = "零一二三四五六七八九"
_STRINGS = {"train": 2000, "valid": 200, "test": 300}
_RATE = 8000
_QUESTIONS = {
    "which digit came first?": lambda digits: digits[0],
    "which digit came second?": lambda digits: digits[1],
    "which digit came last?": lambda digits: digits[-1],
}


def fsdd(run: Run) -> Path:
    """train.tsv and test.tsv, with `audio` and `text`."""
    return _unpacked(run, "fsdd")


def an4(run: Run) -> Path:
    """train.tsv, valid.tsv and test.tsv, with `audio`, `text` and `speaker`. No speaker is in two of them."""
    return _unpacked(run, "an4")


def _unpacked(run: Run, name: str) -> Path:
    folder = run.folder(name)
    if not (folder / "test.tsv").exists():
        with tarfile.open(run.data / name / "recordings.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        for table in (run.data / name).glob("*.tsv"):
            shutil.copyfile(table, folder / table.name)
    return folder


def digit_strings(run: Run) -> Path:
    """Strings of 2 to 7 digits by one speaker, with pauses of up to 150 ms. No recording is in two splits.

    Each of train, valid and test has transcribe-SPLIT.tsv (`audio`, `text`), translate-SPLIT.tsv (`audio`, and `target`
    in Chinese numerals, digit by digit), answer-SPLIT.jsonl (`audio`, `question`, `answer`: three questions a string)
    and times-SPLIT.json (the start and end of each digit, in seconds).
    """
    source, folder = fsdd(run), run.folder("digit-strings")
    if not (folder / "answer-test.jsonl").exists():
        for split, count in _STRINGS.items():
            paths = [path for path in sorted(source.glob("recordings/*.wav")) if _split_of(path) == split]
            _join(paths, count, folder, split)
    return folder


def _split_of(path: Path) -> str:
    """The official test set has the takes 0 to 4."""
    take = int(path.stem.split("_")[2])
    return "test" if take < 5 else "valid" if take < 9 else "train"


def _join(paths: list[Path], count: int, folder: Path, split: str) -> None:
    draw, by_speaker = random.Random(split), {}
    for path in paths:
        digit, speaker, _ = path.stem.split("_")
        by_speaker.setdefault(speaker, []).append((int(digit), soundfile.read(path, dtype="int16")[0]))
    (folder / split).mkdir(exist_ok=True)
    strings, times = {}, []
    for number in range(count):
        digits, sounds = zip(*draw.sample(draw.choice(list(by_speaker.values())), draw.randint(2, 7)), strict=True)
        pieces = [
            piece for sound in sounds for piece in (np.zeros(draw.randint(0, _RATE * 15 // 100), np.int16), sound)
        ]
        times.append((np.cumsum(list(map(len, pieces))) / _RATE).reshape(-1, 2).tolist())
        soundfile.write(folder / (name := f"{split}/{number}.wav"), np.concatenate(pieces), _RATE)
        strings[name] = digits
    (folder / f"times-{split}.json").write_text(json.dumps(times))
    spoken = [(name, " ".join(DIGITS[digit] for digit in digits)) for name, digits in strings.items()]
    write_table(folder / f"transcribe-{split}.tsv", "text", spoken)
    numerals = [(name, "".join(_NUMERALS[digit] for digit in digits)) for name, digits in strings.items()]
    write_table(folder / f"translate-{split}.tsv", "target", numerals)
    questions = [
        {"audio": name, "question": question, "answer": DIGITS[pick(digits)]}
        for name, digits in strings.items()
        for question, pick in _QUESTIONS.items()
    ]
    write_records(folder / f"answer-{split}.jsonl", questions)


def read_aloud(texts: Sequence[str], folder: Path, split: str) -> list[str]:
    """Synthetic speech by espeak-ng, in one of several voices and at a varying speed and pitch. Returns the files."""
    draw, names = random.Random(split), [f"{split}/{number}.wav" for number in range(len(texts))]
    (folder / split).mkdir(exist_ok=True)
    for name, text in zip(names, texts, strict=True):
        voice = draw.choice(["en-us", "en-gb"]) + draw.choice(["", "+m3", "+f2", "+f4"])
        manner = ["-v", voice, "-s", str(draw.randint(150, 190)), "-p", str(draw.randint(35, 65))]
        subprocess.run(["espeak-ng", *manner, "-w", folder / name, "--stdin"], input=text, text=True, check=True)
    return names


def write_table(path: Path, target: str, rows: Iterable[tuple[str, str]]) -> None:
    path.write_text("".join(f"{audio}\t{text}\n" for audio, text in [("audio", target), *rows]), "utf-8")


def write_records(path: Path, records: Iterable[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
