"""Reading comprehension, and questions about recordings and images."""

import json
import tarfile
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.studies.recordings import digit_strings, write_records
from benchmarks.studies.run import Run

_VECTORS = "sentence-transformers/all-MiniLM-L6-v2"


def babi(run: Run) -> dict:
    """A model for each of the 20 tasks of the 1k set."""
    folder = run.folder("babi")
    with tarfile.open(run.data / "babi/en.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    tasks = {}
    for number in range(1, 21):
        train, test = (next(folder.glob(f"en/qa{number}_*_{split}.txt")) for split in ("train", "test"))
        tasks[number] = _figures(run.train("answer", train, quiet=True), test)
    means = {split: mean(each[split] for each in tasks.values()) for split in ("valid", "test")}
    return means | {"tasks": {number: each["test"] for number, each in tasks.items()}}


def toefl(run: Run, vectors: str | None = _VECTORS) -> dict:
    """A question with several right options counts only if just those are picked."""
    train, valid, test = (_toefl_table(run, split) for split in ("train", "valid", "test"))
    model = run.train("answer", train, valid=valid, vectors=vectors)
    scores = model.evaluate(test)
    single = scores["single_answer_accuracy"]
    return {"valid": model.history.best.score, "test": scores["accuracy"], "test_single_answer": single}


def toefl_without_vectors(run: Run) -> dict:
    return toefl(run, None)


def spoken_digits(run: Run) -> dict:
    """Which digit came first, second or last, straight from the sound."""
    train, valid, test = (digit_strings(run) / f"answer-{split}.jsonl" for split in ("train", "valid", "test"))
    return _figures(run.train("answer", train, valid=valid), test)


def easy_vqa(run: Run) -> dict:
    """The validation questions are those about the last 200 training images."""
    train, test = _easy_vqa_questions("train"), _easy_vqa_questions("test")
    held_out = set(list(dict.fromkeys(each["image"] for each in train))[-200:])
    valid = [each for each in train if each["image"] in held_out]
    return _figures(run.train("answer", [each for each in train if each["image"] not in held_out], valid=valid), test)


def _figures(model: Any, test: Any) -> dict:
    return {"valid": model.history.best.score, "test": model.evaluate(test)["accuracy"]}


def _toefl_table(run: Run, split: str) -> Path:
    with tarfile.open(run.data / f"toefl-qa/{split}.tar.xz") as archive:
        members = sorted((each for each in archive if each.isfile()), key=lambda each: each.name)
        texts = [archive.extractfile(member).read().decode() for member in members]
    write_records(path := run.folder("toefl-qa") / f"{split}.jsonl", map(_toefl_question, texts))
    return path


def _toefl_question(text: str) -> dict:
    lines = {"SENTENCE": [], "QUESTION": [], "OPTION": []}
    for line in filter(str.strip, text.splitlines()):
        kind, _, rest = line.partition(" ")
        lines[kind].append(rest.strip())
    options = [option.rpartition(" ") for option in lines["OPTION"]]
    return {
        "context": lines["SENTENCE"],
        "question": " ".join(lines["QUESTION"]),
        "choices": [choice for choice, _, _ in options],
        "answer": [choice for choice, _, right in options if right == "1"],
    }


def _easy_vqa_questions(split: str) -> list[dict]:
    folder = Path(find_spec("easy_vqa").origin).parent / "data" / split
    rows = json.loads((folder / "questions.json").read_text())
    return [
        {"question": text, "answer": answer, "image": folder / f"images/{image}.png"} for text, answer, image in rows
    ]
