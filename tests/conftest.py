import gc
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from rnnkit.compiler import engine
from rnnkit.kernels import target as targets

# The tests compile a thousand kernels that nobody needs in their own cache.
os.environ.setdefault("RNNKIT_CACHE", str(Path(__file__).parent.parent / ".pytest_cache" / "kernels"))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import ONNX Runtime themselves

# These have few tests but take long, mostly in other processes.
SLOW_FILES = {
    "test_safety",
    "test_distributed",
    "test_docs",
    "test_command_benchmark",
    "test_page",
    "test_onnx_runtime",
}


def pytest_collection_modifyitems(config, items):
    """Hand parallel workers the slow files first and then the largest, so that none works on alone at the end."""
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path.stem not in SLOW_FILES, -counts[item.path]))


def pytest_collection_finish():
    """Keep the garbage collector from searching PyTorch and the test modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)  # torch.manual_seed also records a stack trace for each kind of GPU


@pytest.fixture(params=list(targets.runnable()))
def target(request):
    """Runs a test once for each instruction set that this processor can execute."""
    with targets.use(request.param):
        yield targets.host()


@pytest.fixture
def compiled_runs(monkeypatch):
    """Lists "forward" and "backward" as compiled passes run."""
    runs = []
    for name in ("forward", "backward"):
        real = getattr(engine, name)
        monkeypatch.setattr(engine, name, lambda *args, name=name, real=real: (runs.append(name), real(*args))[1])
    return runs


@pytest.fixture
def threads():
    """`threads(n)` sets PyTorch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def write(tmp_path):
    """Write a file exactly as given, text as UTF-8, and return its path."""

    def write(name: str, content: str | bytes) -> Path:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
