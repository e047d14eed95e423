"""Fuzz one parser for some seconds of processor time, and list every distinct failure. Needs the extra `fuzz`."""

import argparse
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

_CASE_SECONDS = 3  # of processor time, so that a busy machine causes no failure
_MEMORY_BYTES = 2 << 30
_CASE_BYTES = 50_000
_HEADER_BYTES = 6000  # of a long file, such as a model, the start tells the most
_NEVER = 10**6  # seconds, for libFuzzer's limits by the wall clock


class TooSlow(BaseException):
    """Not an Exception, so that no reader catches it."""


def _too_slow(*_: object) -> None:
    raise TooSlow(f"over {_CASE_SECONDS} s")


def _mutated(case: bytes, most: int, seed: int) -> bytes:
    """Mostly libFuzzer's own. Rarely a few bytes are repeated many times, to find deep recursion and backtracking."""
    chance = random.Random(seed)
    if chance.random() > 0.002:
        cut = chance.choice([_HEADER_BYTES // 4, _HEADER_BYTES, most])
        head, rest = case[:cut], case[cut:]
        return atheris.Mutate(head, max(min(most - len(rest), len(head) + 100), len(head), 1)) + rest
    at, width = chance.randrange(len(case) + 1), chance.randint(1, 4)
    return (case[:at] + case[at : at + width] * ((most - len(case)) // width) + case[at:])[:most]


def _kind(error: BaseException) -> str:
    """Failures are alike if they have one type and leave rnnkit at one line."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if Path(frame.filename).parent.name != "fuzz"), frames[-1])
    frame = next((frame for frame in reversed(frames) if "rnnkit" in Path(frame.filename).parts), frame)
    return f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"


def main() -> None:
    with atheris.instrument_imports(include=["rnnkit"]):
        from fuzz.targets import TARGETS, WORDS

        parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
        parser.add_argument("target", choices=TARGETS)
        parser.add_argument("seconds", type=float)
        parser.add_argument("--work", type=Path, default=Path(".fuzz_cache"), help="keeps the corpus and the failures")
        arguments = parser.parse_args()
        target, work = TARGETS[arguments.target], arguments.work / arguments.target
        (corpus := work / "corpus").mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=work)
        for number, case in enumerate(target.cases):
            (corpus / f"seed-{number}").write_bytes(case)
        for case in target.cases[:: len(target.readers)]:  # late imports and compilation are no case's cost
            target.run(case, Path(scratch.name))
    (words := work / "words").write_text("".join('"\\x' + word.hex(" ").replace(" ", "\\x") + '"\n' for word in WORDS))
    failures: dict[str, int] = {}  # the size of the smallest case of each kind
    runs = 0

    def run(case: bytes) -> None:
        nonlocal runs
        runs += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, _CASE_SECONDS)
            try:
                target.run(case, Path(scratch.name))
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except (Exception, TooSlow) as error:
            if (kind := _kind(error)) not in failures:
                print(f"{work / kind}: {str(error)[:200]!a}", flush=True)
            if len(case) < failures.setdefault(kind, len(case) + 1):
                failures[kind] = len(case)
                (work / f"{kind}.case").write_bytes(case)
                (work / f"{kind}.txt").write_text(traceback.format_exc(), errors="backslashreplace")
        if (spent := time.process_time()) > arguments.seconds:
            print(f"{arguments.target}: {runs:,} runs in {spent:.0f} s, {len(failures)} failure(s)", flush=True)
            scratch.cleanup()
            os._exit(bool(failures))  # libFuzzer stops only by the wall clock or by a count

    signal.signal(signal.SIGPROF, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    flags = {"dict": words, "artifact_prefix": f"{work}/", "max_len": _CASE_BYTES, "len_control": 0}
    flags |= {"timeout": _NEVER, "report_slow_units": _NEVER, "rss_limit_mb": 0, "entropic_scale_per_exec_time": 1}
    atheris.Setup([sys.argv[0], str(corpus), *(f"-{k}={v}" for k, v in flags.items())], run, custom_mutator=_mutated)
    atheris.Fuzz()


main()
