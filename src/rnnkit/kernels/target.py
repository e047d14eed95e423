"""The processors that code is generated for."""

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
    """An instruction set, and the vector width and register tile that follow from it."""

    triple: str
    cpu: str
    features: frozenset[str]
    tile_rows = 6

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """How many float32 values a vector holds."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def tile_vectors(self) -> int:
        """The width of a product's register tile, in vectors. The tile takes 24 of 32 registers, or 12 of 16."""
        return 4 if self.lanes == 16 or self.arm else 2

    @property
    def panel(self) -> int:
        """The number of columns in one panel of a packed matrix."""
        return self.lanes * self.tile_vectors

    @property
    def bfloat16(self) -> bool:
        """Whether there is a bfloat16 dot-product instruction."""
        return bool(self.features & {"avx512bf16", "bf16"})

    @property
    def int8(self) -> bool:
        """Whether there is an int8 dot-product instruction."""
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
    """The targets that this processor can execute, by name. "native" uses everything it has."""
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
    """The target in force: the one given to `use`, else the one RNNKIT_TARGET names, else the processor's own."""
    return _chosen.get() or _default()


@contextmanager
def use(target: str | Target) -> Iterator[None]:
    """Generate and run code for another of the `runnable` targets."""
    token = _chosen.set(_named(target) if isinstance(target, str) else target)
    try:
        yield
    finally:
        _chosen.reset(token)
