"""Who is at work when a spy hears something: the user's code, a library, Airflow or this package."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from pytest_windtunnel.parsing.user_code import CodeLine, UserCode

# The modules of ours that stand between a caller and the function that it called.
_SPIES = (
    f"{__package__}.",
    "pytest_windtunnel.compat.audit_events",
    "pytest_windtunnel.compat.patching",
    "pytest_windtunnel.running.guard.",
    "pytest_windtunnel.sandbox.linked_files",
)
# The standard library's modules that pass a caller's question on to the system.
_PLUMBING = ("os", "posixpath", "genericpath", "pathlib", "collections.abc", "_collections_abc")


class OuterCaller(NamedTuple):
    frame: FrameType
    # The function of `os` or `pathlib` that it called. Empty if it called the spied function itself.
    called: str


def outer_caller() -> OuterCaller:
    """The nearest frame outside the spies, `os` and `pathlib`."""
    frame = sys._getframe(1)
    called = ""
    while frame.f_back:
        module = module_of(frame)
        if module.partition("._")[0] in _PLUMBING:
            called = frame.f_code.co_name
        elif not module.startswith(_SPIES):
            break
        frame = frame.f_back
    return OuterCaller(frame, called)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_airflows_core(module: str) -> bool:
    return module.partition(".")[0] == "airflow" and not module.startswith("airflow.providers.")


class Callers:
    """Questions about the stack as it is now. Each looks from the spy outwards, as far as the user's code."""

    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code

    def users_line(self) -> CodeLine | None:
        """The file and line of the user's on whose behalf this runs."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not module_of(frame).startswith(("_pytest", "pluggy")):
            if frame.f_code.co_filename in self._user_code:
                return CodeLine.of(frame)
            frame = frame.f_back
        return None

    def is_for_airflow(self) -> bool:
        """Whether Airflow's core does this for itself, and not the user's code or a library of theirs."""
        return any(is_airflows_core(module_of(frame)) for frame in self.library_frames())

    def is_library_loading(self) -> bool:
        """Whether an installed library does this as it is imported."""
        return any(map(_is_import_of_a_file, self.library_frames()))

    def is_asked_by_user(self) -> bool:
        """Whether the user's code called for this, by itself or through a library's function."""
        if not self.users_line() or self.is_library_loading():
            return False
        return not any(module_of(frame).startswith("pytest_windtunnel.") for frame in self.library_frames())

    def library_frames(self) -> Iterator[FrameType]:
        """The frames between the spy and the user's code, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename not in self._user_code:
            if not module_of(frame).startswith(_SPIES):
                yield frame
            frame = frame.f_back


def _is_import_of_a_file(frame: FrameType) -> bool:
    """Text that is run with `exec` or `runpy` has a module's frame too, but no place among the libraries."""
    code = frame.f_code
    return code.co_name == "<module>" and os.path.isabs(code.co_filename) and module_of(frame) != "__main__"
