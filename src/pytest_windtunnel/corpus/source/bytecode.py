"""Find, in the code that an import can reach, what follows the hash seed or the address space."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

_BUILD_SET = dis.opmap["BUILD_SET"]
_BUILTINS = {"set": "order", "frozenset": "order", "hash": "order", "id": "address"}
_SET_OPERATORS = ("-", "&", "|", "^", "BINARY_SUBTRACT", "BINARY_AND", "BINARY_OR", "BINARY_XOR")
_SUSPECT_NAMES = {*_BUILTINS, "keys"}
_FILLING = ("LOAD_CONST", "SET_UPDATE", "PUSH_NULL", "EXTENDED_ARG")


def accidents(
    modules: Sequence[CodeType], task_codes: Callable[[], Collection[CodeType]]
) -> dict[str, tuple[str, int]]:
    """A file and line for "order" and for "address", if there is one. The bodies of tasks do not count."""
    if not any(_might_vary(code) for module in modules for code in within(module)):
        return {}
    reached = _reached(modules, task_codes())
    ordered = {
        step.argval
        for steps in reached.values()
        for index, step in enumerate(steps)
        if (_loads(step) and not _order_is_moot(steps, index)) or _is_renamed(step, _following(steps, index))
    }
    found: dict[str, tuple[str, int]] = {}
    for code, steps in reached.items():
        for index, step in enumerate(steps):
            if (kind := _kind(steps, index)) and not _order_is_moot(steps, index):
                following = _following(steps, index)
                is_idle = following.opname.startswith("STORE_") and following.argval not in ordered
                store = next((each for each in steps[index:] if each.opname.startswith("STORE_")), step)
                # Operators often list their fields from a set, and Airflow sorts that list.
                if not is_idle and store.argval != "template_fields":
                    found.setdefault(kind, (code.co_filename, line_of(code, step)))
    return found


def literal_sets(modules: Sequence[CodeType]) -> Iterator[set[Any]]:
    """The members of `{"a", "b"}`, `set(["a", "b"])` and the like."""
    for code in (code for module in modules for code in within(module) if _might_vary(code)):
        yield from (set(each) for each in code.co_consts if type(each) is frozenset)
        steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
        for index, step in enumerate(steps):
            if step.opname == "BUILD_SET":
                literals = steps[index - (step.arg or 0) : index]
            elif step.argval in ("set", "frozenset"):
                literals = list(
                    takewhile(lambda each: "CALL" not in each.opname, steps[index + 1 : index + 6])
                )
            else:
                continue
            values = [each.argval for each in literals if each.opname == "LOAD_CONST"]
            yield {member for value in values for member in (value if type(value) is tuple else [value])}


def line_of(code: CodeType, step: dis.Instruction) -> int:
    return (
        next(line for start, end, line in code.co_lines() if start <= step.offset < end)
        or code.co_firstlineno
    )


def within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from within(constant)


def _might_vary(code: CodeType) -> bool:
    return (
        _BUILD_SET in code.co_code[::2]
        or not _SUSPECT_NAMES.isdisjoint(code.co_names)
        or frozenset in map(type, code.co_consts)
    )


def _reached(
    modules: Sequence[CodeType], tasks: Collection[CodeType]
) -> dict[CodeType, list[dis.Instruction]]:
    """A function counts as reached once reached code mentions its name, and a constructor with its class."""
    reached: dict[CodeType, list[dis.Instruction]] = {}
    names: set[str] = set()
    waiting: list[tuple[str | None, CodeType]] = [(None, module) for module in modules]
    while ready := [code for name, code in waiting if name is None or name in names]:
        waiting = [(name, code) for name, code in waiting if not (name is None or name in names)]
        for code in ready:
            steps = reached[code] = list(dis.get_instructions(code))
            names.update(_names(steps))
            waiting += [
                (_trigger(inner, code), inner)
                for inner in code.co_consts
                if type(inner) is CodeType and inner not in tasks
            ]
    return reached


def _names(steps: list[dis.Instruction]) -> Iterator[str]:
    for step, following in pairwise(steps):
        if _loads(step) or _is_renamed(step, following):
            yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def _is_renamed(step: dis.Instruction, following: dis.Instruction) -> bool:
    """An import under another name hides the later mentions."""
    return step.opname == "IMPORT_FROM" and following.argval != step.argval


def _trigger(code: CodeType, parent: CodeType) -> str | None:
    if code.co_name.startswith("<") or not code.co_flags & inspect.CO_OPTIMIZED:
        return None
    return parent.co_name if code.co_name.startswith("__") else code.co_name


def _loads(step: dis.Instruction) -> bool:
    return "LOAD_" in step.opname and step.opname != "LOAD_CONST" and isinstance(step.argval, str | tuple)


def _kind(steps: list[dis.Instruction], index: int) -> str | None:
    step = steps[index]
    if step.opname == "BUILD_SET":
        return "order"
    if step.opname == "LOAD_CONST" and type(step.argval) is frozenset:
        return None if steps[index - 1].opname == "BUILD_SET" else "order"
    if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
        return _BUILTINS.get(step.argval)
    if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval == "keys":
        # The difference of two dictionaries' keys is a set.
        near = steps[index : index + 10]
        return "order" if any({each.argrepr, each.opname} & {*_SET_OPERATORS} for each in near) else None
    return None


def _following(steps: list[dis.Instruction], index: int) -> dis.Instruction:
    """The instruction that uses the value made at `index`."""
    skipped = _FILLING if steps[index].opname == "BUILD_SET" else ()
    return next((step for step in steps[index + 1 :] if step.opname not in skipped), steps[index])


def _order_is_moot(steps: list[dis.Instruction], index: int) -> bool:
    before = [step.argval for step in steps[max(0, index - 2) : index] if step.opname != "PUSH_NULL"]
    return _following(steps, index).opname == "CONTAINS_OP" or before[-1:] in (["sorted"], ["len"])
