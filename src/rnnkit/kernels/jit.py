"""JIT-compiles LLVM IR to machine code and loads it into this process, with a cache on disk."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from rnnkit.kernels import executable
from rnnkit.kernels.target import Target

ENTRY = "entry"

_ARM_STUB = 20  # bytes that the linker appends to AArch64 code for each function that it imports

_lock = threading.RLock()
_engines: list[object] = []  # they own the machine code, which is never unloaded

os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _features(target: Target) -> str:
    flags = [f"+{name}" for name in sorted(target.features)]
    with _lock:  # llvmlite has a lock of its own, which no thread may hold at a fork
        if target.triple == llvm.get_process_triple() and target.cpu == llvm.get_host_cpu_name():
            # A virtual machine may hide features that the processor's name implies.
            flags = llvm.get_host_cpu_features().flatten().split(",") + flags
    return ",".join(flags)


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu=target.cpu, features=_features(target), opt=2, jit=True)


def _optimised(text: str, target: Target, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The text is already vectorised and unrolled, so a few passes do all that the full pipeline would.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


def assembly(text: str, target: Target) -> str:
    """Compile LLVM IR to an assembly listing for `target`, whether or not this processor can run it."""
    with _lock:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(text, target, machine)))


def fingerprint(text: str, target: Target) -> str:
    """Hash LLVM IR with the LLVM version and the target processor, as the cache key of its machine code."""
    parts = (llvmlite.__version__, str(llvm.llvm_version_info), target.triple, target.cpu, _features(target), text)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:40]


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("RNNKIT_CACHE") or platformdirs.user_cache_dir("rnnkit"))
    except RuntimeError:  # the user has no home folder
        return Path(_temporary_folder().name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Create a private cache folder for a user who has no home folder. It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="rnnkit-", ignore_cleanup_errors=True)


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read_cached(name: str) -> bytes | None:
    """Read machine code from the disk cache. None if it is missing, damaged, or writable by another user."""
    with suppress(OSError), open(cache_folder() / name, "rb") as file:
        status = os.fstat(file.fileno())
        seal, code = file.read(32), file.read()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and seal == _seal(name, code):
            return code
    return None


def _write_cached(name: str, code: bytes) -> None:
    with suppress(OSError):  # without a writable cache, code is compiled in each process
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache_folder()) as file:
            file.write(_seal(name, code) + code)
            file.flush()
            os.replace(file.name, cache_folder() / name)


def load(text: str, target: Target, symbols: Mapping[str, int]) -> int:
    """Compile LLVM IR, or read it from the cache, link it to `symbols`, and return its entry function's address."""
    name = fingerprint(text, target)
    with _lock:
        machine = _machine(target)
        code = _read_cached(name)
        if code is None:
            code = machine.emit_object(_optimised(text, target, machine))
            _write_cached(name, code)
        for symbol, address in symbols.items():
            llvm.add_symbol(symbol, address)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        address = int(engine.get_function_address(ENTRY))
        if executable.is_denied():
            size = sum(section.size() for section in llvm.ObjectFileRef.from_data(code).sections() if section.is_text())
            executable.remap(address, size + _ARM_STUB * len(symbols) * target.arm)
        return address
