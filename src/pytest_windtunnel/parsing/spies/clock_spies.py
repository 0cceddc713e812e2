"""Notice when the user's code reads the clock or draws a random value, and move its clock if asked to."""

from __future__ import annotations

import datetime
import itertools
import os
import random
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

from pytest_windtunnel.compat.patching import caller, wrapped
from pytest_windtunnel.parsing.user_code import UserCode

# These functions of `time` read the clock when they get no time after this many other arguments.
_CONVERTERS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
# Airflow's core reads the clock for its own bookkeeping, except in these.
_CLOCK_HELPERS = ("timezone", "utils.dates", "macros")
_BYSTANDERS = ("airflow", "logging", "structlog", "importlib", "_frozen_importlib", "pytest_windtunnel")
# freezegun may have put subclasses in the place of these two.
_DATE = next(cls for cls in datetime.date.__mro__ if cls.__module__ == "datetime")
_DATETIME = next(cls for cls in datetime.datetime.__mro__ if cls.__module__ == "datetime")

# While the clock is rigged: what the next readings show.
_ticks: Iterator[int] | None = None


@contextmanager
def rigged(start: int) -> Iterator[None]:
    """Makes what `watch_clock` hears the same in every parse, but for its shifts.

    The clock gains a second with each reading, so that a wait still ends, and each draw is seeded by it.
    """
    global _ticks
    _ticks = itertools.count(start)
    try:
        yield
    finally:
        _ticks = None


@contextmanager
def watch_clock(user_code: UserCode, note: Callable[[str], float]) -> Iterator[None]:
    """`note` gets "clock" or "chance", and returns the seconds by which to move that reading of a rigged clock."""
    spy = _ClockSpy(user_code, note)
    with ExitStack() as patches:
        patches.enter_context(wrapped(time, "time", spy.seconds))
        patches.enter_context(wrapped(time, "time_ns", spy.nanoseconds))
        for name in _CONVERTERS:
            patches.enter_context(wrapped(time, name, partial(spy.converted, name)))
        patches.enter_context(wrapped(_DATETIME, "now", spy.now))
        patches.enter_context(wrapped(_DATETIME, "utcnow", spy.now))
        patches.enter_context(wrapped(_DATE, "today", spy.today))
        patches.enter_context(wrapped(os, "urandom", spy.random_bytes))
        patches.enter_context(wrapped(random, "_urandom", spy.random_bytes))
        patches.enter_context(wrapped(uuid, "uuid1", spy.random_id))
        patches.enter_context(wrapped(random.Random, "seed", spy.seed))
        yield


class _ClockSpy:
    """Its public methods wrap the functions that read the clock or draw on chance. `real` is the wrapped one."""

    def __init__(self, user_code: UserCode, note: Callable[[str], float]) -> None:
        self._user_code = user_code
        self._note = note

    def seconds(self, real: Callable[[], float]) -> float:
        return self._hear("clock") or real()

    def nanoseconds(self, real: Callable[[], int]) -> int:
        shown = self._hear("clock")
        if shown:
            return int(shown * 1e9)
        return real()

    def converted(self, name: str, real: Callable[..., object], *args: object) -> object:
        others = args[: _CONVERTERS[name]]
        is_given_a_time = len(args) > len(others) and args[-1] is not None
        if is_given_a_time:
            return real(*args)
        shown = self._hear("clock")
        if not shown:
            return real(*args)
        if name in ("asctime", "strftime"):
            return real(*others, time.localtime(shown))
        return real(*others, shown)

    def now(
        self, real: Callable[..., datetime.datetime], *args: object, **kwargs: object
    ) -> datetime.datetime:
        value = real(*args, **kwargs)
        shown = self._hear("clock")
        if shown:
            return value.fromtimestamp(shown, value.tzinfo)
        return value

    def today(self, real: Callable[..., datetime.date], cls: type[datetime.date]) -> datetime.date:
        shown = self._hear("clock")
        if shown:
            return cls.fromtimestamp(shown)
        return real(cls)

    def random_bytes(self, real: Callable[[int], bytes], size: int) -> bytes:
        shown = self._hear("chance")
        if shown:
            return random.Random(shown).randbytes(size)
        return real(size)

    def random_id(self, real: Callable[..., uuid.UUID], *args: object, **kwargs: object) -> uuid.UUID:
        shown = self._hear("chance")
        if shown:
            return uuid.UUID(bytes=random.Random(shown).randbytes(16))
        return real(*args, **kwargs)

    def seed(
        self, real: Callable[..., None], dice: random.Random, a: object = None, version: int = 2
    ) -> None:
        if a is None:
            a = self._hear("chance")
        real(dice, a, version)

    def _hear(self, kind: str) -> float | None:
        """Notes a reading that is made for the user's code. Returns the time to show, if the clock is rigged."""
        if not _is_for_the_user(caller(), self._user_code):
            return None
        shift = self._note(kind)
        if not _ticks:
            return None
        return float(next(_ticks) + shift)


def _is_for_the_user(frame: FrameType | None, user_code: UserCode) -> bool:
    """Whether the reading may reach the user's code, and is no bookkeeping of Airflow's or of a loading library."""
    while frame:
        if frame.f_code.co_filename in user_code:
            return True
        if frame.f_code.co_name == "<module>":
            return False
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("airflow.providers."):
            # An operator's constructor may put the time into a field.
            if frame.f_code.co_name == "__init__":
                return True
        elif module.startswith(_BYSTANDERS) and not module.endswith(_CLOCK_HELPERS):
            return False
        frame = frame.f_back
    return False
