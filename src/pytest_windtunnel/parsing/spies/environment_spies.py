"""Notice which environment variables running code reads, by name or by walking them all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.spies.callers import Callers, module_of, outer_caller
from pytest_windtunnel.parsing.spies.environment_walks import EVERY_NAME, names_sought
from pytest_windtunnel.parsing.user_code import UserCode

# The functions of `os` that read one variable by its name.
_READS_BY_NAME = ("get", "getenv", "getenvb", "__contains__", "pop", "setdefault", "expandvars", "expanduser")


@contextmanager
def watch_environment(
    user_code: UserCode, on_read: Callable[[str], object], on_walk: Callable[[str], object] | None = None
) -> Iterator[None]:
    """`on_read` gets the name of each variable that is read, and `on_walk` a part of the names that a walk seeks.

    That part is in upper case, and empty where any name may matter. What a walk passes over does not count as read.
    """
    spy = _EnvironmentSpy(user_code, on_read, on_walk)
    environ_class = type(os.environ)
    with (
        wrapped(environ_class, "__getitem__", spy.read),
        wrapped(environ_class, "__iter__", spy.walk),
        wrapped(environ_class, "__repr__", spy.walk),
    ):
        yield


class _EnvironmentSpy:
    def __init__(
        self, user_code: UserCode, on_read: Callable[[str], object], on_walk: Callable[[str], object] | None
    ) -> None:
        self._callers = Callers(user_code)
        self._on_read = on_read
        self._on_walk = on_walk
        # What the latest walk at each line seeks.
        self._walks: dict[tuple[CodeType, int], tuple[str, ...]] = {}

    def read(self, real: Callable[..., object], environ: object, name: object) -> object:
        __tracebackhide__ = True
        if isinstance(name, str | bytes) and self._counts_as_read(name):
            self._on_read(os.fsdecode(name))
        return real(environ, name)

    def walk(self, real: Callable[..., object], environ: object) -> object:
        frame = outer_caller().frame
        parts = names_sought(frame)
        self._walks[_line_of(frame)] = parts
        if parts == EVERY_NAME and self._callers.is_library_loading():
            # A library that copies the environment as it loads looks up no Variable by that.
            self._walks[_line_of(frame)] = ()
        if self._on_walk:
            for part in parts:
                self._on_walk(part)
        return real(environ)

    def _counts_as_read(self, name: str | bytes) -> bool:
        if isinstance(name, str) and not self._walks:
            return True
        frame, called = outer_caller()
        if isinstance(name, bytes) and _is_ours(frame):
            # This package reads by bytes what is not to count.
            return False
        if called in _READS_BY_NAME:
            return True
        parts = self._walks.get(_line_of(frame), EVERY_NAME)
        upper_name = os.fsdecode(name).upper()
        return any(part in upper_name for part in parts)


def _line_of(frame: FrameType) -> tuple[CodeType, int]:
    return frame.f_code, frame.f_lineno


def _is_ours(frame: FrameType) -> bool:
    return module_of(frame).startswith("pytest_windtunnel.")
