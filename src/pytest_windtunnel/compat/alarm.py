"""Share a process's one alarm. Airflow's timeouts set it and leave it at 0, and a test's time limit needs it too."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pytest_windtunnel.compat.patching import wrapped


def real_seconds() -> float:
    """A monotonic clock that freezegun leaves running."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


@contextmanager
def alarm_kept() -> Iterator[None]:
    """Keep the present alarm through the block. One that the block sets acts only if it is due sooner."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    seconds_left, _ = signal.getitimer(signal.ITIMER_REAL)
    with ExitStack() as patches:
        if seconds_left:
            outer = _OuterAlarm(seconds_left)
            patches.enter_context(wrapped(signal, "setitimer", outer.set_timer))
            patches.enter_context(wrapped(signal, "alarm", _alarm_as_timer))
        try:
            yield
        finally:
            # This ends the block's own alarm, as the end of a worker would, and sets the outer one again.
            signal.setitimer(signal.ITIMER_REAL, 0)


class _OuterAlarm:
    """The alarm that was running when the block began."""

    def __init__(self, seconds_left: float) -> None:
        self._deadline = real_seconds() + seconds_left
        self._handler = signal.getsignal(signal.SIGALRM)

    def set_timer(self, real: Callable[..., object], which: int, seconds: float, *interval: float) -> object:
        """Take the place of `signal.setitimer`, and set this alarm in place of none or of a later one."""
        seconds_left = self._deadline - real_seconds()
        is_sooner = 0 < seconds < seconds_left
        if which != signal.ITIMER_REAL or seconds_left <= 0 or is_sooner:
            return real(which, seconds, *interval)
        signal.signal(signal.SIGALRM, self._handler)
        return real(which, seconds_left)


def _alarm_as_timer(real: Callable[..., int], seconds: int) -> int:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    return 0
