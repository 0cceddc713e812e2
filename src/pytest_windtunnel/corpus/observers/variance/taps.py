"""Listen to every source of time and of chance, and move the clock if asked to."""

from __future__ import annotations

import ctypes
import datetime
import functools
import gc
import os
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Each of these reads the clock when it is given no more than this many arguments.
_BY_DEFAULT = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_CHANCE = ((os, "urandom"), (random, "_urandom"), (uuid, "uuid1"))
_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
_clock = time.time
_localtime = time.localtime


class _Listener:
    """Goes quiet after the parse, since a module may have kept a tap through `from time import time`."""

    note: Callable[[str, FrameType], None] | None = None
    shift = 0

    def hear(self, kind: str) -> int:
        if self.note:
            self.note(kind, sys._getframe(2))
        return self.shift


_listener = _Listener()


class _Tap:
    """Takes a built-in function's place. Unlike a Python function, it does not become a method in a class."""

    def __init__(self, real: Any, kind: str, call: Callable[..., Any] | None = None) -> None:
        functools.update_wrapper(self, real)
        self._real, self._kind, self._call = real, kind, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > _BY_DEFAULT.get(self._real.__name__, len(args)) and args[-1] is not None:
            return self._real(*args)
        shift = _listener.hear(self._kind)
        return self._call(self._real, shift, *args) if shift and self._call else self._real(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules[self._real.__module__], self._real.__name__)

    def __deepcopy__(self, memo: object) -> _Tap:
        return self


def _converted(real: Any, shift: int, *args: Any) -> Any:
    now = _clock() + shift
    takes_tuple = real.__name__ in ("asctime", "strftime")
    return real(*args[: _BY_DEFAULT[real.__name__]], _localtime(now) if takes_tuple else now)


def _class_tap(cls: type, name: str) -> Any:
    real = vars(cls)[name]

    @functools.wraps(real)
    def read(cls: Any, *args: Any, **kwargs: Any) -> Any:
        shift = _listener.hear("clock")
        if name == "today":
            return cls.fromtimestamp(time.time()) if shift else real(cls)
        value = real(cls, *args, **kwargs)
        return value + datetime.timedelta(seconds=shift) if shift else value

    return classmethod(read)


def _seed(self: random.Random, a: Any = None, version: int = 2, real: Any = random.Random.seed) -> None:
    if a is None:
        _listener.hear("chance")
    real(self, a, version)


def _members(owner: Any) -> dict[str, Any]:
    # Swapping `datetime` for a subclass would change what Airflow serializes, so its own methods are replaced.
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


_TAPS: list[tuple[Any, str, Any]] = [
    (time, "time", _Tap(time.time, "clock", lambda real, shift: real() + shift)),
    (time, "time_ns", _Tap(time.time_ns, "clock", lambda real, shift: real() + shift * 10**9)),
    *((time, name, _Tap(getattr(time, name), "clock", _converted)) for name in _BY_DEFAULT),
    *((module, name, _Tap(getattr(module, name), "chance")) for module, name in _CHANCE),
    (random.Random, "seed", _seed),
]
# freezegun may have put classes of its own in the module, and the real ones are their last but one bases.
_DATE = datetime.date.__mro__[-2]
_DATETIME = next(cls for cls in datetime.datetime.__mro__ if cls.__module__ == "datetime")
_TAPS += [
    (cls, name, _class_tap(cls, name))
    for cls, name in ((_DATETIME, "now"), (_DATETIME, "utcnow"), (_DATE, "today"))
]


def _swap(replacements: list[tuple[Any, str, Any]]) -> list[tuple[Any, str, Any]]:
    replaced = []
    for owner, name, value in replacements:
        members = _members(owner)
        replaced.append((owner, name, members[name]))
        members[name] = value
    for cls in (_DATE, _DATETIME, random.Random):
        _type_modified(cls)
    return replaced


@contextmanager
def tapped(note: Callable[[str, FrameType], None], shift: int) -> Iterator[None]:
    """`note` gets "clock" or "chance", and the frame that asked. `shift` is in seconds."""
    originals = _swap(_TAPS)
    _listener.note, _listener.shift = note, shift
    try:
        yield
    finally:
        _listener.note, _listener.shift = None, 0
        _swap(originals)
