"""What a function's bytecode does, and which outside names it reads."""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torchgrid.engine.hashing import digest_of

ADDING_METHODS = ("append", "extend", "add")
SETS_AN_ITEM, ADDS_TO_AN_ITEM = "[key] = …", "[key].append"
"""These end a chain of attributes whose last value is only written to."""

_KEY_STEPS = ("LOAD_", "BUILD_", "FORMAT_", "BINARY_SUBSCR", "PRECALL", "CALL")
_LONGEST_KEY = 16
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CLOSURE_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_OF_GET = [(load, "get") for load in _ATTRIBUTE_LOADS]
_AFTER_AN_ARGUMENT = ("BINARY_", "PRECALL", "CALL", "LOAD_CONST", "LOAD_SMALL_INT")


class Bytecode:
    """The instructions of a function, with those of the functions and classes defined inside it."""

    def __init__(self, code: CodeType) -> None:
        self._codes = list(_with_nested(code))
        self._instructions = [
            instruction
            for nested in self._codes
            for instruction in dis.get_instructions(nested)
            if instruction.opname != "EXTENDED_ARG"
        ]

    def digest(self) -> str:
        """Return a digest that comments, docstrings and the place in a file do not change."""
        signatures = [(code.co_argcount, code.co_varnames) for code in self._codes]
        steps = [(step.opname, _argument_text(step.argval)) for step in self._instructions]
        return digest_of(signatures, steps)

    def numbers(self) -> list[int | float]:
        """Return the numeric literals, in the order of the code."""
        return [
            step.argval
            for step in self._instructions
            if step.opname.endswith(("_CONST", "_SMALL_INT")) and type(step.argval) in (int, float)
        ]

    def names(self) -> set[str]:
        """Return every name of a global, an attribute or an import."""
        return {name for code in self._codes for name in code.co_names}

    def imports(self) -> list[str]:
        """Return the modules that import statements name. A relative one starts with dots."""
        modules = []
        for index, step in enumerate(self._instructions):
            if step.opname == "IMPORT_NAME":
                level = self._instructions[index - 2].argval  # the imported names come between
                modules.append("." * level + step.argval)
        return modules

    def global_reads(self) -> list[tuple[str, ...]]:
        """Return each global that is read, with the attributes that follow, as in `args.weight`."""
        return self._reads(_GLOBAL_LOADS)

    def closure_reads(self) -> list[tuple[str, ...]]:
        """Return the same as `global_reads`, for the variables of enclosing functions."""
        return self._reads(_CLOSURE_LOADS)

    def environment_reads(self) -> list[str | None]:
        """Return the names of the environment variables that are read. A computed name is None."""
        steps = [
            step
            for step in self._instructions
            if step.opname != "PUSH_NULL" and (step.opname, step.argval) not in _LOADS_OF_GET
        ]
        names = []
        for step, name, following in zip(steps, steps[1:], steps[2:], strict=False):
            is_load = step.opname in _GLOBAL_LOADS + _ATTRIBUTE_LOADS
            if is_load and step.argval in ("environ", "getenv"):
                is_string = name.opname == "LOAD_CONST" and isinstance(name.argval, str)
                is_whole = following.opname.startswith(_AFTER_AN_ARGUMENT)
                names.append(name.argval if is_string and is_whole else None)
        return names

    def _reads(self, loads: tuple[str, ...]) -> list[tuple[str, ...]]:
        steps = self._instructions
        chains = set()
        for start, step in enumerate(steps):
            if step.opname not in loads:
                continue
            end = start + 1
            while steps[end].opname in _ATTRIBUTE_LOADS:
                end += 1
            chain = tuple(step.argval for step in steps[start:end])
            chains.add(_with_write(chain, steps[end : end + _LONGEST_KEY]))
        return sorted(chains)


def _with_write(chain: tuple[str, ...], following: list[dis.Instruction]) -> tuple[str, ...]:
    """Extend a chain if the code goes on as `x[key] = …`, `x[key].append` or
    `x.setdefault(key, []).append`, as a callback does that keeps a log.
    """
    is_setdefault = len(chain) > 1 and chain[-1] == "setdefault"
    depth = 1 if is_setdefault else 0  # how many values lie on the stack above `x`
    for step, next_step in itertools.pairwise(following):
        if step.opname == "STORE_SUBSCR" and depth == 1 and not is_setdefault:
            return (*chain, SETS_AN_ITEM)
        if not step.opname.startswith(_KEY_STEPS):
            break
        depth += dis.stack_effect(step.opcode, step.arg)
        if depth > 0:
            continue
        gets_item = step.opname == ("CALL" if is_setdefault else "BINARY_SUBSCR")
        is_added_to = next_step.opname in _ATTRIBUTE_LOADS and next_step.argval in ADDING_METHODS
        if depth == 0 and gets_item and is_added_to:
            return (*(chain[:-1] if is_setdefault else chain), ADDS_TO_AN_ITEM)
        break
    return chain


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _argument_text(argument: Any) -> str:
    if isinstance(argument, CodeType):  # its repr has an address
        return argument.co_name
    if isinstance(argument, frozenset):  # its order depends on PYTHONHASHSEED
        return repr(sorted(map(repr, argument)))
    return repr(argument)
