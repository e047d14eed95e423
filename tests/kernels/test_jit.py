import multiprocessing
import re
import warnings

import pytest
import torch

from rnnkit.compiler import emit
from rnnkit.compiler.lowering import lower
from rnnkit.compiler.training import training_of
from rnnkit.kernels import jit, launch, packing, products, tiles, work_sharing
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.target import TARGETS, host
from rnnkit.kernels.values import Floats
from rnnkit.nn import LSTM, Recurrent
from rnnkit.nn.tracing import trace_cell


@pytest.mark.parametrize(
    ("name", "precision", "instruction"),
    [
        ("neon", "float32", "fmla"),
        ("neon", "int8", "sadalp"),
        ("neon-dot", "bfloat16", "bfdot"),
        ("neon-dot", "int8", "sdot"),
    ],
)
def test_products_compile_for_aarch64(name, precision, instruction):
    def assembly(each):
        return jit.assembly(each(TARGETS[name], precision=precision).text, TARGETS[name])

    assert instruction in assembly(tiles.block)
    for each in (products.multiply, packing.pack_transposed, *([] if precision == "int8" else [packing.pack])):
        assert set(re.findall(r"\b__\w+", assembly(each))) == set()  # no run-time library is linked


@pytest.mark.parametrize("cell", ["lstm-norm", "mamba"])
def test_a_cell_compiles_for_aarch64(cell):
    neon = TARGETS["neon"]
    training = training_of(lower(trace_cell(Recurrent(cell, 5, 19)._steps(reset=False)[0][0]).graph).graph, (True,))
    for plan in (training.forward, training.backward):
        assert re.search(r"fmla\s+v\d+\.4s", jit.assembly(emit.run_chunk(neon, schedule=plan).text, neon))
    assert "FPCR" in jit.assembly(launch.dispatch(neon).text, neon)
    assert "yield" in jit.assembly(work_sharing.assist(neon).text, neon)


@kernel
def write(b: Builder, result: Floats, *, number):
    result[0] = number


def loaded(number):
    """Loads the kernel afresh, as a new process would, and runs it."""
    result = torch.zeros(1)
    launch.Program([[[jit.load(write(number=number).text, host(), {}), 1, result.data_ptr()]]])()
    return result.item()


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    launch.Program()
    count, optimised = [], jit._optimised
    monkeypatch.setenv("RNNKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(jit, "_optimised", lambda *args: (count.append(1), optimised(*args))[1])
    return count


def test_code_is_reused_from_disk(compilations):
    assert [loaded(1.5), loaded(2.5), loaded(1.5)] == [1.5, 2.5, 1.5]
    assert len(compilations) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: path.write_bytes(path.read_bytes()[:-9]),
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, other: path.chmod(0o666),
    ],
)
def test_a_doubtful_entry_is_compiled_again(damage, compilations, tmp_path):
    loaded(1.5), loaded(2.5)
    damage(*(tmp_path / jit.fingerprint(write(number=number).text, host()) for number in (1.5, 2.5)))
    assert [loaded(1.5), loaded(1.5)] == [1.5, 1.5]
    assert len(compilations) == 3


def test_a_cache_that_cannot_be_written_is_done_without(compilations, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RNNKIT_CACHE", str(tmp_path / "file" / "cache"))
    assert loaded(1.5) == 1.5


def test_entries_differ_by_processor():
    assert len({jit.fingerprint("", target) for target in TARGETS.values()}) == len(TARGETS)


def test_a_forked_child_does_not_wait_for_its_parents_threads(threads):
    threads(2)
    frozen, x = LSTM(8, 260).freeze(), torch.randn(20, 1, 8)
    expected = frozen(x)[0].tolist()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with warnings.catch_warnings(action="ignore"):
        context.Process(target=lambda: results.put(frozen(x)[0].tolist()), daemon=True).start()
    assert results.get(timeout=60) == expected
