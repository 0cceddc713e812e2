"""Skipping waits by moving Airflow's clock, so that timeouts fall where they really would."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from typing import overload

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.alarm import real_seconds
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.errors import DagRunDriveError

# Each of these modules has a `utcnow`. They go by their names in `compat.names`.
_TIMEZONE_MODULES = ("timezone", "sdk_timezone", "public_timezone")
NEVER_MET = "its condition is never met and it has no timeout"
_NEVER_RUN = "it waits for a Dag run that it triggered, and only run_dag(follow=True) runs that one"
# The modules that sleep while they wait, and why such a wait may never end.
_SLEEPERS = {"sensors": NEVER_MET, "run_waiter": _NEVER_RUN}

# After this many rounds each wait doubles, so a week's timeout takes 20 more, not 10,000.
_EXACT_ROUNDS = 100
_LAST_ROUND = 128  # Some 17 years on.

# A sensor that pokes this often may be watching the test's own thread or process.
_SHORT_SLEEP = 1.0
_SHORT_SLEEPS_IN_ALL = 5.0


def now() -> datetime:
    return names.timezone.utcnow()


@overload
def aware(moment: datetime | str) -> datetime: ...
@overload
def aware(moment: None) -> None: ...
def aware(moment: datetime | str | None) -> datetime | None:
    """The moment as Airflow keeps one: a pendulum datetime, in the default time zone if it had none."""
    if isinstance(moment, str):
        return names.timezone.parse(moment)
    return names.timezone.coerce_datetime(moment)


class Clock:
    """Adds up the waits that one run has skipped, and ends a task that would wait for ever."""

    def __init__(self) -> None:
        self.skipped = timedelta()
        self._rounds: Counter[Hashable] = Counter()
        self.begin("", None)

    def begin(
        self, task: str, execution_timeout: timedelta | None, run_limit: timedelta | None = None
    ) -> None:
        """Note which task is about to run. `run_limit` is the skipped time at which its run times out."""
        self._task = task
        self._run_limit = run_limit
        self._task_limit: timedelta | None = None
        if execution_timeout is not None:
            self._task_limit = self.skipped + execution_timeout
        self._started = real_seconds()
        self._rounds.pop("sleep", None)

    def skip_to(self, moment: datetime) -> None:
        # Airflow wants the moment passed, not reached, and the test may have frozen time.
        wait = max(moment - now(), timedelta())
        self.skipped += wait + timedelta(milliseconds=1)

    def count_round(self, key: Hashable, why_endless: str) -> None:
        """Count one more wait of the task. After many the clock jumps further, and after yet more this raises."""
        __tracebackhide__ = True
        self._rounds[key] += 1
        rounds = self._rounds[key]
        if rounds > _LAST_ROUND:
            raise DagRunDriveError(f"Task {self._task!r} would wait for ever: {why_endless}.")
        if rounds > _EXACT_ROUNDS:
            self.skipped += timedelta(seconds=2 ** (rounds - _EXACT_ROUNDS))

    def sleep(self, seconds: float, why_endless: str) -> None:
        """Skip a sleep within an attempt, and raise if that passes a timeout."""
        __tracebackhide__ = True
        if self._is_worth_sleeping(seconds):
            self._really_sleep(seconds)
            return
        self.skipped += timedelta(seconds=seconds)
        self.count_round("sleep", why_endless)
        if self._has_run_timed_out_first():
            raise names.AirflowSkipException("The run has passed its dagrun_timeout.")
        if self._task_limit is not None and self.skipped > self._task_limit:
            raise names.AirflowTaskTimeout(f"Task {self._task!r} ran past its execution_timeout")

    def _is_worth_sleeping(self, seconds: float) -> bool:
        elapsed = real_seconds() - self._started
        return seconds <= _SHORT_SLEEP and elapsed < _SHORT_SLEEPS_IN_ALL

    def _really_sleep(self, seconds: float) -> None:
        before = time.monotonic()
        time.sleep(seconds)
        # Under a frozen clock no time has passed, so the sleep counts as skipped.
        passed = time.monotonic() - before
        self.skipped += timedelta(seconds=max(0, seconds - passed))

    def _has_run_timed_out_first(self) -> bool:
        """Whether the run's limit has passed. One long sleep may pass the task's too, and then the earlier acts."""
        if self._run_limit is None or self.skipped <= self._run_limit:
            return False
        return not self._task_limit or self._run_limit < self._task_limit


class _SkippingTime:
    """The `time` module, as Airflow's waiting loops see it."""

    def __init__(self, clock: Clock, why_endless: str) -> None:
        self._clock = clock
        self._why_endless = why_endless

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)

    def monotonic(self) -> float:
        return time.monotonic() + self._clock.skipped.total_seconds()

    def sleep(self, seconds: float) -> None:
        __tracebackhide__ = True
        self._clock.sleep(seconds, self._why_endless)


@contextmanager
def skipping_waits() -> Iterator[Clock]:
    """Put Airflow on a new clock for the length of the block."""
    clock = Clock()

    def ahead(utcnow: Callable[[], datetime]) -> datetime:
        return utcnow() + clock.skipped

    with ExitStack() as stack:
        for name in _TIMEZONE_MODULES:
            module = names.if_loaded(name)
            if module:
                stack.enter_context(wrapped(module, "utcnow", ahead))
        for name, why_endless in _SLEEPERS.items():
            module = names.if_loaded(name)
            # A test may have put a mock there.
            if module and module.time is time:
                stack.enter_context(replaced(module, "time", _SkippingTime(clock, why_endless)))
        yield clock
