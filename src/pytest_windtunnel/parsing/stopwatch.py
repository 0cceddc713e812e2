"""Time that the machine's load cannot change: the wall clock, less the wait for a core."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import ClassVar

# The seconds allowed for work that is not a Dag file's own, such as starting Airflow.
PATIENCE = 120.0
# The kernel's statistics are not read more often than this, since no longer wait can have passed unseen.
_PRECISION = 0.002


class Stopwatch:
    """Runs from its creation, for this process or another."""

    # In a child: tells the supervisor how many seconds to add to its deadline.
    on_excuse: ClassVar[Callable[[float], object]] = lambda seconds: None
    _excused: ClassVar[float] = 0.0
    # What every stopwatch of this process reads while they are stopped.
    _stopped_at: ClassVar[float | None] = None

    def __init__(self, pid: int | str = "self") -> None:
        self._statistics = f"/proc/{pid}/schedstat"
        self._waited = 0.0
        self._read_at = float("-inf")
        self._start = self._now()

    @property
    def seconds(self) -> float:
        return max(0.0, self._now() - self._start)

    @classmethod
    @contextlib.contextmanager
    def excusing(cls) -> Iterator[None]:
        """Stops every stopwatch of this process."""
        own = cls()
        cls._stopped_at = own._start
        cls.on_excuse(PATIENCE)
        try:
            yield
        finally:
            took = own._running_time() - own._start
            cls._excused += took
            cls._stopped_at = None
            cls.on_excuse(took - PATIENCE)

    def _now(self) -> float:
        if self._stopped_at is not None:
            return self._stopped_at
        return self._running_time()

    def _running_time(self) -> float:
        if time.monotonic() - self._read_at > _PRECISION:
            self._read_statistics()
        return time.monotonic() - self._waited - self._excused

    def _read_statistics(self) -> None:
        self._read_at = time.monotonic()
        # Only Linux keeps them, and only while the process lives.
        with contextlib.suppress(OSError), open(self._statistics, "rb", buffering=0) as file:
            _, nanoseconds_waited, _ = file.read(100).split()
            self._waited = int(nanoseconds_waited) / 1e9
