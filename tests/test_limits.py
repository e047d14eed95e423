"""Inputs past each limit, at their real size, in one process whose memory and time are capped."""

import bz2
import gzip
import json
import os
import re
import resource
import struct
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from model_fixtures import FOLDER

import rnnkit
from rnnkit import limits
from rnnkit.storage.modelfile import read_state, write_state

_MOST_MEMORY = 3 << 29
_MOST_SECONDS = 10


def _train(task, data, **options):
    return rnnkit.train(task, data, quiet=True, **options)


def _predict(model, *inputs):
    return rnnkit.load(FOLDER / f"{model}.rnn").predict(inputs)


def _file(name, content):
    Path(name).write_bytes(content)
    return Path(name)


def _png(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIB4x", side, side, 8)) + chunk(b"IDAT")


def _flac(hours):
    """A moment of silence whose header claims far more."""
    rnnkit.errors.require("soundfile", "audio").write("short.flac", np.zeros(800), 8000)
    content = Path("short.flac").read_bytes()
    return content[:22] + struct.pack(">I", hours * 3600 * 8000) + content[26:]


def _widened(hidden):
    state = read_state(FOLDER / "tag.rnn")
    write_state("wide.rnn", state | {"options": state["options"] | {"hidden": hidden}})
    return "wide.rnn"


_PAIRS = [("a b", "x"), ("c d", "y")]
CASES = {
    r"line\.tsv\.gz, line 1: .* at most 100,000,000 characters": lambda: _train(
        "classify", _file("line.tsv.gz", gzip.compress(b"a" * 10**6, 1) * 2000)
    ),
    r"bomb\.txt\.bz2: unpacks to over 500 times": lambda: _train(
        "classify", _file("bomb.txt.bz2", bz2.compress(b"a" * 10**6 + b"\n") * 50_000)
    ),
    "has 20,000,002 characters": lambda: _predict("tag", "a " * 10_000_001),
    "has 2,000,001 tokens": lambda: _predict("tag", "a " * 2_000_001),
    "has 50,001 tokens": lambda: _train("translate", [("a", "b " * 50_001)], target_unit="word"),
    "at most 100,000 different labels": lambda: _train(
        "classify", [("a", f"x{at}") for at in (0, 0, *range(100_001))], valid=_PAIRS
    ),
    "at most 5,000 different labels": lambda: _train("tag", [(["a"] * 5002, [f"x{at % 5001}" for at in range(5002)])]),
    "the most is 100,000": lambda: _predict("answer", {"context": "a " * 100_001, "question": "Why?"}),
    "the most is 2,000": lambda: _predict("answer", {"context": "a", "question": "a " * 2001}),
    "long.flac: .* limit of 6 hours": lambda: _predict("transcribe", _file("long.flac", _flac(100))),
    "1,000 to 768,000 samples per second": lambda: _predict("transcribe", (np.zeros(100_000), 1)),
    "huge.png: .* at most 89,000,000 pixels": lambda: _predict("classify-image", _file("huge.png", _png(9440))),
    "vast.png: .* pixels": lambda: _predict("classify-image", _file("vast.png", _png(10**6))),
    "up to 10,000 channels": lambda: _train("classify", [{"series": np.ones((2, 10_001)), "label": x} for x in "ab"]),
    "long.mid: .* at most 16,000,000 bytes": lambda: _predict("music", _file("long.mid", b"MThd" * 4_000_001)),
    "at most 250,000 steps": lambda: _predict("music-roll", [[]] * 250_001),
    "the limit is 500,000,000; lower --hidden": lambda: _train("classify", _PAIRS, hidden=4096, layers=64),
    "weights or more, and the limit is 500,000,000": lambda: _train(
        "lm", [" ".join(f"w{at}" for at in range(70_000))] * 2, unit="word", vocabulary=10**9, embedding=8192, layers=0
    ),
    "wide.rnn: .* the network would have": lambda: rnnkit.load(_widened(5000)),
    "-n times --length 200,000,000": lambda: rnnkit.load(FOLDER / "lm.rnn").sample(10**6, length=10**6),
    "-n times --length 10,000,000": lambda: rnnkit.load(FOLDER / "music.rnn").sample(1000, length=100_000),
}


def _try_all():
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (12 * _MOST_SECONDS, 12 * _MOST_SECONDS))
    for pattern, case in CASES.items():
        start, message = time.process_time(), "not refused"
        try:
            case()
        except rnnkit.Error as error:
            message = str(error)
        print(json.dumps([pattern, message, time.process_time() - start]), flush=True)


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # each thread's buffers would count against the cap
    run = subprocess.run(
        [sys.executable, __file__],
        cwd=tmp_path_factory.mktemp("limits"),
        env=one_thread,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return {pattern: rest for pattern, *rest in map(json.loads, run.stdout.splitlines())}


@pytest.mark.parametrize("pattern", CASES)
def test_a_refusal_is_quick_and_names_the_limit(pattern, refusals):
    message, seconds = refusals[pattern]
    assert re.search(pattern, message), message
    assert seconds < _MOST_SECONDS


def test_the_table_has_every_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text("utf-8")
    for name in filter(str.isupper, vars(limits)):
        for number in np.ravel(getattr(limits, name)).tolist():
            assert re.search(rf" ({number:,}|{round(number / 2**30)} GiB),? ", page), name


if __name__ == "__main__":
    _try_all()
