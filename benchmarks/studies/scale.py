"""Training past one process: a kill and a resume, two workers, two network namespaces, and a 1 GB corpus.

These run the command line, as a user would. They need Linux, and `namespaces` needs root and iproute2.
"""

import gzip
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import rnnkit
from benchmarks.studies.run import Run
from rnnkit.options import flag

_TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
_TWO_WORKERS = [*_TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
_ADDRESSES = "10.213.0.1", "10.213.0.2"  # they exist only inside the study's own namespaces
_CORPUS_BYTES = 10**9


def _train(run: Run, task: str, data: Path, model: Path, **options: Any) -> list[str]:
    """What follows `python` or `torchrun`."""
    settings = ({"seed": run.seed} | options | run.options).items()
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in settings]
    return ["-m", "rnnkit", "train", task, str(data), "-o", str(model), *flags]


def _snips(run: Run, model: Path, **options: Any) -> list[str]:
    folder = run.data / "snips"
    return _train(run, "tag", folder / "train.conll.gz", model, valid=folder / "valid.conll", **options)


def _timed(run: Run, command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    run.seconds += (seconds := time.perf_counter() - start)
    return seconds


def _same_weights(first: Path, second: Path) -> bool:
    return all(
        map(torch.equal, *(rnnkit.load(path).network.state_dict().values() for path in (first, second)), strict=True)
    )


def _await_checkpoint(model: Path, process: subprocess.Popen[Any], number: int = 1) -> None:
    path, written = Path(f"{model}.checkpoint"), set()
    while len(written) < number:
        if process.poll() is not None:
            raise RuntimeError(f"the run ended before checkpoint {number}")
        if path.exists():
            written.add(path.stat().st_mtime_ns)
        time.sleep(0.05)


def _fresh(folder: Path, *names: str) -> list[Path]:
    for name in names:
        (folder / f"{name}.checkpoint").unlink(missing_ok=True)
    return [folder / name for name in names]


def resume(run: Run) -> dict:
    """The snips tagger, killed at a random moment after its first checkpoint, beside an unbroken run."""
    whole, broken = _fresh(run.folder("scale"), "whole.rnn", "broken.rnn")
    _timed(run, [sys.executable, *_snips(run, whole)])
    moment = random.Random(run.seed).uniform(0, 0.5) * rnnkit.load(whole).history.epochs[-1].seconds
    with subprocess.Popen([sys.executable, *_snips(run, broken)]) as process:
        _await_checkpoint(broken, process)
        time.sleep(moment)
        process.kill()
    size = Path(f"{broken}.checkpoint").stat().st_size
    _timed(run, [sys.executable, *_snips(run, broken, resume=True)])
    return {"same_weights": _same_weights(whole, broken), "checkpoint_mb": size / 1e6, "killed_after": moment}


def snips(run: Run) -> dict:
    """F1 of one process and of two."""
    figures = {}
    for name, launcher in ("one", [sys.executable]), ("two", _TWO_WORKERS):
        seconds = _timed(run, [*launcher, *_snips(run, path := run.folder("scale") / f"snips-{name}.rnn")])
        model = rnnkit.load(path)
        test = model.evaluate(run.data / "snips" / "test.conll")["f1"]
        figures[name] = {"valid_f1": model.history.best.score, "test_f1": test, "command_seconds": seconds}
    return figures


def shakespeare(run: Run) -> dict:
    """One one-thread worker and two, for the same epochs. `seconds` leave out starting Python and saving."""
    folder, figures = run.data / "tinyshakespeare", {}
    for name, launcher in ("one", [sys.executable]), ("two", _TWO_WORKERS):
        path, options = run.folder("scale") / f"plays-{name}.rnn", {"stream": True, "threads": 1}
        command = _train(run, "lm", folder / "train.txt.gz", path, valid=folder / "valid.txt", **options)
        seconds = _timed(run, [*launcher, *command])
        model = rnnkit.load(path)
        first, last = model.history.epochs[0], model.history.epochs[-1]
        figures[name] = {
            "command_seconds": seconds,
            "seconds": last.seconds,
            "epoch_seconds": (last.seconds - first.seconds) / (last.number - 1),
            "step_ms": 1000 * (last.seconds - first.seconds) / (last.steps - first.steps),
            "epochs": last.number,
            "test_bits": model.evaluate(folder / "test.txt")["bits_per_token"],
        }
    kinds = "command_seconds", "seconds", "epoch_seconds"
    speed_up = {kind: figures["one"][kind] / figures["two"][kind] for kind in kinds}
    gradient = 4 * sum(parameter.numel() for parameter in model.network.parameters())
    return figures | {"speed_up": speed_up, "gradient_mb": gradient / 1e6}


@contextmanager
def _two_namespaces() -> Iterator[list[str]]:
    """Two network namespaces that reach each other, through `link0`, and nothing else."""

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    names = [f"rnnkit-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add link0 type veth peer name link0 netns {names[1]}")
        for name, address in zip(names, _ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev link0")
            ip(f"-n {name} link set link0 up")
            ip(f"-n {name} link set lo up")
        yield names


def _nodes(names: list[str], command: list[str], kill_for: Path | None = None) -> list[int]:
    """Run a torchrun in each namespace. The second one's worker is killed after a checkpoint of `kill_for`."""
    launch = [*_TORCHRUN, "--nnodes=2", "--nproc-per-node=1", f"--master-addr={_ADDRESSES[0]}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "link0"}
    with ExitStack() as stack:
        agents = []
        for rank, name in enumerate(names):
            node = ["ip", "netns", "exec", name, *launch, f"--node-rank={rank}", *command]
            agents.append(stack.enter_context(subprocess.Popen(node, env=environment)))
            stack.callback(agents[-1].terminate)
        if kill_for:
            _await_checkpoint(kill_for, agents[0], 2)  # the first can follow the very first step
            (worker,) = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
            os.kill(int(worker), signal.SIGKILL)
        return [agent.wait(900) for agent in agents]


def namespaces(run: Run) -> dict:
    """The snips tagger on two nodes, unbroken, and again with a worker killed and the job started anew."""
    whole, broken = _fresh(run.folder("scale"), "nodes-whole.rnn", "nodes-broken.rnn")
    start = time.perf_counter()
    with _two_namespaces() as names:
        exits = {
            "whole": _nodes(names, _snips(run, whole, threads=1)),
            "killed": _nodes(names, _snips(run, broken, threads=1), kill_for=broken),
            "resumed": _nodes(names, _snips(run, broken, threads=1, resume=True)),
        }
    run.seconds += time.perf_counter() - start
    f1 = rnnkit.load(broken).evaluate(run.data / "snips" / "test.conll")["f1"]
    return {"exits": exits, "same_weights": _same_weights(whole, broken), "test_f1": f1}


def _write_corpus(run: Run, path: Path) -> None:
    """Synthetic: tinyshakespeare's speeches, shuffled again and again."""
    speeches = gzip.decompress((run.data / "tinyshakespeare" / "train.txt.gz").read_bytes()).split(b"\n\n")
    order = np.random.default_rng(run.seed)
    with path.open("wb") as file:
        while file.tell() < _CORPUS_BYTES:
            file.write(b"\n\n".join([speeches[at] for at in order.permutation(len(speeches)).tolist()]) + b"\n\n")


def _memory(pid: int) -> dict[str, int]:
    """In bytes. `RssAnon` is the private memory; `VmRSS` also counts mapped files, which the system can drop."""
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {line[0][:-1]: 1024 * int(line[1]) for line in lines if line[0] in ("RssAnon:", "VmRSS:")}


def corpus(run: Run) -> dict:
    """`lm --stream` on 1 GB for a minute and a half, tokenising included, with its memory read 20 times a second."""
    folder, peaks = run.folder("scale"), dict[str, int]()
    _write_corpus(run, text := folder / "corpus.txt")
    command = _train(run, "lm", text, model := folder / "corpus.rnn", stream=True, unit="char", minutes=1.5)
    start = time.perf_counter()
    with (
        TemporaryDirectory(dir=folder) as cache,
        subprocess.Popen([sys.executable, *command], env=os.environ | {"RNNKIT_CACHE": cache}) as process,
    ):
        while process.poll() is None:
            peaks |= {name: max(size, peaks.get(name, 0)) for name, size in _memory(process.pid).items()}
            time.sleep(0.05)
    run.seconds += time.perf_counter() - start
    size = text.stat().st_size
    text.unlink()
    if process.returncode:
        raise RuntimeError("training failed")
    trained = rnnkit.load(model)
    return {
        "corpus_gb": size / 1e9,
        "private_gb": peaks["RssAnon"] / 1e9,
        "resident_gb": peaks["VmRSS"] / 1e9,
        "steps": trained.history.updates,
        "test_bits": trained.evaluate(run.data / "tinyshakespeare" / "test.txt")["bits_per_token"],
    }
