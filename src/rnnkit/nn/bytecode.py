"""Reads from Python bytecode which names each instruction uses, and what it writes to.

A name tells its kind: "x" is a global, ".x" an attribute or a string, "local x" a local or closure variable, and
"import x" a module. A write is "store attribute", "store item", "store global", or "store x" for a closure variable.
"""

import dis
import re
from functools import lru_cache
from types import CodeType

MUTATORS = {".append", ".appendleft", ".extend", ".insert", ".pop", ".popleft", ".remove", ".clear", ".update", ".add"}
_SPELLINGS = {
    "(STORE|DELETE)_ATTR": "store attribute",
    "(STORE|DELETE)_(SUBSCR|SLICE)": "store item",
    "(STORE|DELETE)_GLOBAL": "store global",
    "(STORE|DELETE)_DEREF": "store {}",
    "LOAD_(SUPER_ATTR|ATTR|CONST)|IMPORT_FROM": ".{}",
    "LOAD_(GLOBAL|NAME)": "{}",
    ".*LOAD_(FAST|DEREF).*": "local {}",
    "IMPORT_NAME": "import {}",
}


def _names(instruction: dis.Instruction) -> list[str]:
    operation, argument = instruction.opname, instruction.argval
    values = argument if isinstance(argument, tuple) else [argument]  # one instruction may load two variables
    values = [*values, argument.partition(".")[0]] if operation == "IMPORT_NAME" else values
    spellings = [spelling for pattern, spelling in _SPELLINGS.items() if re.fullmatch(pattern, operation)]
    names = [each.format(value) for each in spellings for value in values if type(value) is str or "{" not in each]
    calls_mutator = operation == "LOAD_ATTR" and names[0] in MUTATORS
    return names + ["store item"] * (calls_mutator or (operation == "BINARY_OP" and instruction.argrepr[-1] == "="))


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the (line, column) at which a bytecode instruction's source text starts, and that at which it ends."""
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or dis.Positions())
    return (line, column), (end_line, end_column)


def _fused_target(write: dis.Instruction, earlier: list[dis.Instruction]) -> list[str]:
    """Find the variable that a bytecode write modifies, when Python has fused its load with another variable's.

    In `log[0] = h`, one instruction loads both `h` and `log`, and it has only the position of `h`.
    """
    start, end = _span(write)
    before = next((each for each in reversed(earlier) if not start <= _span(each)[0] < end), write)
    return _names(before if "_LOAD_FAST" in before.opname else earlier[-1])[-1:]


@lru_cache(maxsize=4096)
def instructions(code: CodeType) -> dict[int, tuple[list[str], list[str] | None]]:
    """Map each bytecode offset in `code` to the names that its instruction uses and, for a write, its target.

    The target of `self.log[0] = h` is ["local self", ".log"].
    """
    found: dict[int, tuple[list[str], list[str] | None]] = {}
    expressions: dict[object, list[str]] = {}  # by line and column, which an expression shares with its first operand
    earlier: list[dis.Instruction] = []
    for each in dis.get_instructions(code):
        if each.opname == "EXTENDED_ARG":
            continue
        names, expression, target = _names(each), expressions.setdefault(_span(each)[0], []), None
        if "store attribute" in names or "store item" in names:
            path = expression or _fused_target(each, earlier)
            target = [name for name in path if name != f".{each.argval}" and not name.startswith("store ")]
        # A trace function may be given the offset of an EXTENDED_ARG prefix instead of the instruction's own.
        found |= dict.fromkeys(range(each.start_offset, each.offset + 1, 2), (names, target))
        expression += names
        earlier.append(each)
    return found


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> frozenset[str]:
    """Collect the variable, attribute and module names that a function's bytecode uses, nested functions included."""
    nested = [mentions(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(name for names, _ in instructions(code).values() for name in names).union(*nested)
