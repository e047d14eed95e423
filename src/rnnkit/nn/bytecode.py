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
    "LOAD_(SUPER_)?(ATTR|METHOD|CONST)|IMPORT_FROM": ".{}",
    "LOAD_(GLOBAL|NAME)": "{}",
    ".*LOAD_(FAST|DEREF).*": "local {}",
    "IMPORT_NAME": "import {}",
}


def _names(instruction: dis.Instruction) -> list[str]:
    operation, argument = instruction.opname, instruction.argval
    values = argument if isinstance(argument, tuple) else [argument]  # Python 3.13 loads two variables at once
    values = [*values, argument.partition(".")[0]] if operation == "IMPORT_NAME" else values
    spellings = [spelling for pattern, spelling in _SPELLINGS.items() if re.fullmatch(pattern, operation)]
    names = [each.format(value) for each in spellings for value in values if type(value) is str or "{" not in each]
    calls_mutator = operation in ("LOAD_ATTR", "LOAD_METHOD") and names[0] in MUTATORS
    return names + ["store item"] * (calls_mutator or (operation == "BINARY_OP" and instruction.argrepr[-1] == "="))


@lru_cache(maxsize=4096)
def instructions(code: CodeType) -> dict[int, tuple[list[str], list[str] | None]]:
    """By offset, each instruction's names and, for a write, the names in its target, such as ["local self", ".log"]."""
    found: dict[int, tuple[list[str], list[str] | None]] = {}
    expressions: dict[object, list[str]] = {}  # by line and column, which an expression shares with its first operand
    offsets, previous = [], [""]
    for each in dis.get_instructions(code):
        offsets.append(each.offset)
        if each.opname != "EXTENDED_ARG":  # a trace function may see this prefix instead of its instruction
            names, expression = _names(each), expressions.setdefault(each.positions and each.positions[::2], [])
            target = [
                name for name in expression or previous[-1:] if name != f".{each.argval}" and name[:6] != "store "
            ]
            found |= dict.fromkeys(offsets, (names, target if {"store attribute", "store item"} & {*names} else None))
            expression += names
            offsets, previous = [], names
    return found


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> frozenset[str]:
    """All the names in a function and in the functions that it defines."""
    nested = [mentions(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(name for names, _ in instructions(code).values() for name in names).union(*nested)
