"""Time that the machine's load cannot change: the wall clock, less the wait for a core."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

# For work that is not a Dag file's own, such as starting Airflow.
PATIENCE = 120.0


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
        self._start = self._now()

    @property
    def seconds(self) -> float:
        return max(0.0, self._now() - self._start)

    @classmethod
    @contextmanager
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
        return self._running_time() if self._stopped_at is None else self._stopped_at

    def _running_time(self) -> float:
        try:
            with open(self._statistics, "rb", buffering=0) as file:
                self._waited = int(file.read(100).split()[1]) / 1e9
        except OSError:
            pass  # Only Linux keeps them, and only while the process lives.
        return time.monotonic() - self._waited - self._excused
