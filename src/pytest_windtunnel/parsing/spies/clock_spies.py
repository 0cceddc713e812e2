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
from typing import Any

from pytest_windtunnel.compat.patching import caller, wrapped
from pytest_windtunnel.parsing.user_code import UserCode

# Each of these reads the clock when it is given no more than this many arguments.
_BY_DEFAULT = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
# Airflow's core reads the clock for its own bookkeeping, except in these.
_CLOCK_HELPERS = ("timezone", "utils.dates", "macros")
_BYSTANDERS = ("airflow", "logging", "structlog", "importlib", "_frozen_importlib", "pytest_windtunnel")
# freezegun may have put classes of its own in the module, and the real ones are their last but one bases.
_DATE = datetime.date.__mro__[-2]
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

    def hear(kind: str) -> float | None:
        """The time to show, unless that is the true one."""
        if not _is_for_the_user(caller(), user_code):
            return None
        shift = note(kind)
        return float(next(_ticks) + shift) if _ticks else None

    def seconds(real: Callable[[], float]) -> float:
        return hear("clock") or real()

    def nanoseconds(real: Callable[[], int]) -> int:
        return int(shown * 1e9) if (shown := hear("clock")) else real()

    def converted(name: str, real: Callable[..., Any], *args: Any) -> Any:
        own = args[: _BY_DEFAULT[name]]
        if (len(args) > len(own) and args[-1] is not None) or not (shown := hear("clock")):
            return real(*args)
        return real(*own, time.localtime(shown) if name in ("asctime", "strftime") else shown)

    def now(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        value = real(*args, **kwargs)
        return value.fromtimestamp(shown, value.tzinfo) if (shown := hear("clock")) else value

    def today(real: Callable[..., Any], cls: Any) -> Any:
        return cls.fromtimestamp(shown) if (shown := hear("clock")) else real(cls)

    def draw(real: Callable[[int], bytes], size: int) -> bytes:
        return random.Random(shown).randbytes(size) if (shown := hear("chance")) else real(size)

    def draw_id(real: Callable[..., uuid.UUID], *args: Any, **kwargs: Any) -> uuid.UUID:
        shown = hear("chance")
        return uuid.UUID(bytes=random.Random(shown).randbytes(16)) if shown else real(*args, **kwargs)

    def seed(real: Callable[..., None], dice: random.Random, a: Any = None, version: int = 2) -> None:
        real(dice, hear("chance") if a is None else a, version)

    spies: list[tuple[Any, str, Callable[..., Any]]] = [
        (time, "time", seconds),
        (time, "time_ns", nanoseconds),
        *((time, name, partial(converted, name)) for name in _BY_DEFAULT),
        (_DATETIME, "now", now),
        (_DATETIME, "utcnow", now),
        (_DATE, "today", today),
        (os, "urandom", draw),
        (random, "_urandom", draw),
        (uuid, "uuid1", draw_id),
        (random.Random, "seed", seed),
    ]
    with ExitStack() as patches:
        for spy in spies:
            patches.enter_context(wrapped(*spy))
        yield


def _is_for_the_user(frame: FrameType | None, user_code: UserCode) -> bool:
    while frame:
        if frame.f_code.co_filename in user_code:
            return True
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "<module>":
            return False
        if module.startswith("airflow.providers."):
            if frame.f_code.co_name == "__init__":
                return True
        elif module.startswith(_BYSTANDERS) and not module.endswith(_CLOCK_HELPERS):
            return False
        frame = frame.f_back
    return False
