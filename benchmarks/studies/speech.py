"""Speech recognition: new speakers, spoken digits, strings of them, synthetic sentences, and spoken stories."""

import gzip
import json
import random
import re
import tarfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

import rnnkit
from benchmarks.studies import recordings
from benchmarks.studies.run import Run

_SENTENCES = {"train": 1050, "valid": 100, "test": 300}
_STORIES = 300


def an4(run: Run) -> dict[str, Any]:
    """Letters, numbers and commands, by speakers whom training did not hear."""
    folder = recordings.an4(run)
    model = run.train("transcribe", folder / "train.tsv", valid=folder / "valid.tsv")
    return _errors(model, folder / "test.tsv")


def an4_streaming(run: Run) -> dict[str, Any]:
    """The same, with a one-directional model that gets the sound 100 ms at a time."""
    folder = recordings.an4(run)
    model = run.train("transcribe", folder / "train.tsv", valid=folder / "valid.tsv", bidirectional=False)
    return _streamed(model, folder / "test.tsv")


def fsdd(run: Run) -> dict[str, Any]:
    """Single digits. `same_at_44khz` is the share of test transcripts that a stereo copy at that rate leaves as is."""
    folder = recordings.fsdd(run)
    model = run.train("transcribe", folder / "train.tsv")
    paths = [example.audio for example in model.examples(folder / "test.tsv")]
    copies = [run.folder("fsdd-44khz") / path.name for path in paths]
    for path, copy in zip(paths, copies, strict=True):
        samples = soxr.resample(*soundfile.read(path), 44_100).clip(-1, 1)
        soundfile.write(copy, np.stack([samples, samples], 1), 44_100)
    same = [one.text == other.text for one, other in zip(model.predict(paths), model.predict(copies), strict=True)]
    return _errors(model, folder / "test.tsv") | {"same_at_44khz": float(np.mean(same))}


def strings(run: Run) -> dict[str, Any]:
    """`timed` is the share of words, in the strings that are right, whose middle lies within the spoken digit."""
    folder = recordings.digit_strings(run)
    model = run.train("transcribe", folder / "transcribe-train.tsv", valid=folder / "transcribe-valid.tsv")
    examples = model.examples(test := folder / "transcribe-test.tsv")
    results, times = model.assess(examples)[0], json.loads((folder / "times-test.json").read_text())
    timed = [
        start <= (word.start + word.end) / 2 <= end
        for example, result, spans in zip(examples, results, times, strict=True)
        if result.text == example.text
        for word, (start, end) in zip(result.words, spans, strict=True)
    ]
    return _errors(model, test) | {"timed": sum(timed) / max(len(timed), 1)}


def streaming(run: Run) -> dict[str, Any]:
    """The strings, with a one-directional model that gets them 100 ms at a time."""
    folder = recordings.digit_strings(run)
    valid, test = folder / "transcribe-valid.tsv", folder / "transcribe-test.tsv"
    model = run.train("transcribe", folder / "transcribe-train.tsv", valid=valid, bidirectional=False)
    return _streamed(model, test)


def _streamed(model: Any, test: Path) -> dict[str, Any]:
    paths = [example.audio for example in model.examples(test)]
    sounds, heard, start = [soundfile.read(path) for path in paths], [], time.perf_counter()
    for samples, rate in sounds:
        listener = model.listen()
        pieces = [listener.feed(samples[at : at + rate // 10], rate) for at in range(0, len(samples), rate // 10)]
        heard.append("".join(pieces) + listener.finish())
    speed = sum(len(samples) / rate for samples, rate in sounds) / (time.perf_counter() - start)
    same = [text == result.text for text, result in zip(heard, model.predict(paths), strict=True)]
    return _errors(model, test) | {"same_as_whole": float(np.mean(same)), "streamed_times_real_time": speed}


def sentences(run: Run) -> dict[str, Any]:
    """About an hour of synthetic speech. The language model learns from the text of all of multi30k's training set."""
    folder = _sentences(run)
    model = run.train("transcribe", folder / "train.tsv", valid=folder / "valid.tsv")
    model.save(folder / "model.rnn")
    lm = rnnkit.train("lm", _captions(run, "train"), unit="word", epochs=2, seed=run.seed, quiet=True)
    helped = model.evaluate(folder / "test.tsv", lm=lm)
    known = {word for example in model.examples(folder / "train.tsv") for word in example.text.split()}
    examples = model.examples(folder / "test.tsv")
    new = [
        word in result.text.split()
        for example, result in zip(examples, model.assess(examples)[0], strict=True)
        for word in example.text.split()
        if word not in known
    ]
    figures = {"lm_wer": helped["wer"], "lm_cer": helped["cer"], "new_words": len(new), "new_words_right": sum(new)}
    return (
        _errors(model, folder / "test.tsv")
        | figures
        | {"training_minutes_of_audio": _seconds(model, folder / "train.tsv") / 60}
    )


def stories(run: Run) -> dict[str, Any]:
    """bAbI task 1 in synthetic speech. The reader learns from the written stories, the recogniser from a few aloud."""
    folder = _stories(run)
    recogniser = run.train("transcribe", folder / "train.tsv")
    recogniser.save(folder / "model.rnn")
    reader = rnnkit.train("answer", folder / "train.txt", epochs=5, seed=run.seed, quiet=True)
    return {
        "wer": recogniser.evaluate(folder / "test.tsv")["wer"],
        "written_accuracy": reader.evaluate(folder / "test.txt")["accuracy"],
        "spoken_accuracy": reader.evaluate(folder / "test.jsonl", transcriber=recogniser)["accuracy"],
    }


def _errors(model: Any, test: Path) -> dict[str, Any]:
    start = time.perf_counter()
    scores = model.evaluate(test)
    speed, greedy = _seconds(model, test) / (time.perf_counter() - start), model.evaluate(test, beam=1)
    return {
        "valid_greedy_cer": model.history.best.score,
        "epochs": model.history.epochs[-1].number,
        "spelling": model.task.spelling.name,
        "weight": model.task.lm_weight,
        "wer": scores["wer"],
        "cer": scores["cer"],
        "greedy_wer": greedy["wer"],
        "greedy_cer": greedy["cer"],
        "times_real_time": speed,
    }


def _seconds(model: Any, table: Path) -> float:
    return sum(soundfile.info(example.audio).duration for example in model.examples(table))


def _captions(run: Run, split: str) -> list[str]:
    """The English side of multi30k in lower case, without punctuation, and less the captions that have digits."""
    (path,) = run.data.glob(f"multi30k/{split}.tsv*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        texts = [line.split("\t")[1].lower() for line in list(file)[1:]]
    return [" ".join(re.findall("[a-z']+", text)) for text in texts if text.isascii() and not re.search(r"\d", text)]


def _sentences(run: Run) -> Path:
    folder = run.folder("sentences")
    if not (folder / "test.tsv").exists():
        for split, count in _SENTENCES.items():
            _read_aloud(random.Random(0).sample(_captions(run, split), count), folder, split)
    return folder


def _stories(run: Run) -> Path:
    """A test question comes with a recording of its story so far."""
    folder = run.folder("stories")
    if not (folder / "test.jsonl").exists():
        with tarfile.open(run.data / "babi/en.tar.xz") as archive:
            for split in ("train", "test"):
                text = archive.extractfile(f"en/qa1_single-supporting-fact_{split}.txt").read()
                (folder / f"{split}.txt").write_bytes(text)
        train, test = (_questions(folder / f"{split}.txt") for split in ("train", "test"))
        short = [story for story, _, _ in train if story.count(".") <= 4]
        _read_aloud(short[:_STORIES], folder, "train")
        names = _read_aloud([story for story, _, _ in test], folder, "test")
        records = ({"audio": name, "question": q, "answer": a} for name, (_, q, a) in zip(names, test, strict=True))
        recordings.write_records(folder / "test.jsonl", records)
    return folder


def _questions(path: Path) -> list[tuple[str, str, str]]:
    """The story so far, the question and the answer."""
    questions, story = [], []
    for line in path.read_text().splitlines():
        number, text = line.split(" ", 1)
        story = [] if number == "1" else story
        if "\t" in text:
            question, answer, _ = text.split("\t")
            questions.append((" ".join(story), question.strip(), answer))
        else:
            story.append(text)
    return questions


def _read_aloud(texts: list[str], folder: Path, split: str) -> list[str]:
    names = recordings.read_aloud(texts, folder, split)
    recordings.write_table(folder / f"{split}.tsv", "text", zip(names, texts, strict=True))
    return names
