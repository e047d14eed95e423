"""Describes the CPU instruction sets that kernels are compiled for, and selects the one in use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from rnnkit.errors import OptionError


@dataclass(frozen=True, eq=False)
class Target:
    """A CPU instruction set to compile for, with the SIMD width and matmul tile size that follow from it."""

    triple: str
    cpu: str
    features: frozenset[str]
    tile_rows = 6

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """The number of float32 values in one SIMD register."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def tile_vectors(self) -> int:
        """The width in SIMD vectors of the matmul tile that is summed in registers (24 of 32, or 12 of 16)."""
        return 4 if self.lanes == 16 or self.arm else 2

    @property
    def panel(self) -> int:
        """The number of columns in each strip (panel) into which a weight matrix is packed for multiplication."""
        return self.lanes * self.tile_vectors

    @property
    def bfloat16(self) -> bool:
        """Whether this instruction set has a bfloat16 dot-product instruction."""
        return bool(self.features & {"avx512bf16", "bf16"})

    @property
    def int8(self) -> bool:
        """Whether this instruction set has an int8 dot-product instruction."""
        return bool(self.features & {"avx512vnni", "dotprod"}) or (self.lanes == 8 and "avxvnni" in self.features)


_X86 = "x86_64-unknown-linux-gnu"
_ARM = "aarch64-unknown-linux-gnu"
_AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "bmi", "bmi2"})

TARGETS = {
    "avx512": Target(_X86, "x86-64-v4", _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}),
    "avx2": Target(_X86, "x86-64-v3", _AVX2),
    "avx2-vnni": Target(_X86, "x86-64-v3", _AVX2 | {"avxvnni"}),
    "sse4": Target(_X86, "x86-64-v2", frozenset({"sse4.2"})),
    "neon": Target(_ARM, "generic", frozenset({"neon"})),
    "neon-dot": Target(_ARM, "generic", frozenset({"neon", "dotprod", "bf16"})),
}


@cache
def runnable() -> dict[str, Target]:
    """Return the instruction sets that this processor can execute, by name. "native" uses all of its features."""
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    native = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    narrower = {name: target for name, target in TARGETS.items() if target.features <= features}
    return {"native": native} | {name: Target(native.triple, t.cpu, t.features) for name, t in narrower.items()}


def _named(name: str) -> Target:
    if name not in runnable():
        raise OptionError(f"this processor cannot run the target {name!r}; it runs {', '.join(runnable())}")
    return runnable()[name]


@cache
def _default() -> Target:
    return _named(os.environ.get("RNNKIT_TARGET") or "native")


_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def host() -> Target:
    """Return the instruction set to compile for: the one set by `use`, else by RNNKIT_TARGET, else this CPU's own."""
    return _chosen.get() or _default()


@contextmanager
def use(target: str | Target) -> Iterator[None]:
    """Compile kernels for another instruction set, such as "avx2", inside a `with` block. This CPU must support it."""
    token = _chosen.set(_named(target) if isinstance(target, str) else target)
    try:
        yield
    finally:
        _chosen.reset(token)
