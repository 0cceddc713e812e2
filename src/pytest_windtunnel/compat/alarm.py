"""A process has one alarm. Airflow's timeouts set it and leave it at 0, and a test's time limit needs it too."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytest_windtunnel.compat.patching import wrapped


def real_seconds() -> float:
    """A monotonic clock that freezegun leaves running."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


@contextmanager
def alarm_kept() -> Iterator[None]:
    """An alarm that is set in the block takes the place of the present one only while it is due sooner."""
    left, _ = signal.getitimer(signal.ITIMER_REAL)
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not left:
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)  # The block's alarm would have ended with its process.
        return
    deadline, handler = real_seconds() + left, signal.getsignal(signal.SIGALRM)

    def set_timer(real: Callable[..., Any], which: int, seconds: float, *interval: float) -> Any:
        left = deadline - real_seconds()
        if which != signal.ITIMER_REAL or left <= 0 or 0 < seconds < left:
            return real(which, seconds, *interval)
        signal.signal(signal.SIGALRM, handler)
        return real(which, left)

    def set_alarm(real: Callable[..., Any], seconds: int) -> int:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return 0

    with wrapped(signal, "setitimer", set_timer), wrapped(signal, "alarm", set_alarm):
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
