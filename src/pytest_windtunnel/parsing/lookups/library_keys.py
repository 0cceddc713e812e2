"""Tell a lookup that an installed library makes for itself from one that the Dag file asked it to make."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from types import FrameType

from pytest_windtunnel.parsing.user_code import UserCode, read_source


def is_a_librarys_own(key: str, stack: Sequence[FrameType], user_code: UserCode) -> bool:
    """Whether the user's code gave the library neither the key nor a hook. `stack` has its innermost frame first."""
    entry = _entry_into_library(stack, user_code)
    if not entry or _package_of(entry) in ("airflow", "pytest_windtunnel"):
        return False
    if entry.f_code.co_name == "<module>":
        # A package that looks a key up as it is imported is the team's own, installed.
        return False
    arguments = _arguments_of(entry)
    if any(map(_is_hook, arguments)):
        return False
    if not any(isinstance(value, str) and key == str(value) for value in arguments):
        return True
    # A key that the library spells out is the default of its parameter.
    source = read_source(entry.f_code.co_filename).decode(errors="replace")
    return f'"{key}"' in source or f"'{key}'" in source


def _entry_into_library(stack: Sequence[FrameType], user_code: UserCode) -> FrameType | None:
    """The first frame outside the standard library that the user's innermost line led to."""
    entry = None
    for frame in stack:
        if frame.f_code.co_filename in user_code:
            break
        if _package_of(frame) not in sys.stdlib_module_names:
            entry = frame
    return entry


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _arguments_of(frame: FrameType) -> list[object]:
    call = inspect.getargvalues(frame)
    arguments = [call.locals.get(name) for name in call.args]
    if call.varargs:
        arguments += call.locals.get(call.varargs, ())
    if call.keywords:
        arguments += call.locals.get(call.keywords, {}).values()
    return arguments


def _is_hook(value: object) -> bool:
    return any(base.__name__ == "BaseHook" for base in type(value).__mro__)
