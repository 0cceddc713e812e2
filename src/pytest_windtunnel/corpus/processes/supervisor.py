"""Keep as many children at work as the width allows. Runs in the template."""

from __future__ import annotations

import os
import select
from collections import deque
from collections.abc import Iterator

from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.preload.stash import Stash
from pytest_windtunnel.corpus.processes import child, spawn
from pytest_windtunnel.corpus.processes.outcome import Outcome
from pytest_windtunnel.corpus.processes.watched import Watched
from pytest_windtunnel.corpus.usercode import UserCode

# After a fork the template faults on every page that it writes, so it pays to fork several times in a row.
_BATCH = 8


class Supervisor:
    def __init__(self, setup: Setup, user_code: UserCode, stash: Stash, channels: list[int]) -> None:
        self.width = 1
        self.paused = False
        # How many more jobs are known to come.
        self.expected = 0
        # To pytest. The first is listened to, and a child keeps none.
        self.channels = channels
        self.queue: deque[Job] = deque()
        self._setup, self._user_code, self._stash = setup, user_code, stash
        self._running: list[Watched] = []
        self._waiting: list[Watched] = []
        self._dying: list[int] = []

    @property
    def is_idle(self) -> bool:
        return not self._running

    def dismiss_waiting(self) -> None:
        """They are copies of the template as it was."""
        while self._waiting:
            self._waiting.pop().dismiss()

    def forget(self) -> None:
        """For a fork of the template, which has neither its jobs nor its children."""
        self.queue.clear()
        self._dying.clear()
        self.expected = 0

    def step(self) -> Iterator[Outcome]:
        """Waits until a child or the control channel has something to say, and yields what has finished."""
        self._fill()
        owners = {fd: each for each in self._running for fd in each.open}
        poll = select.poll()
        for fd in (*owners, self.channels[0]):
            poll.register(fd, select.POLLIN)
        closing = any(not each.open for each in self._running)
        for fd, _ in poll.poll((2 if closing else 50) if self._running else None):
            if fd in owners:
                owners[fd].read(fd)
        finished = [each for each in self._running if each.is_done()]
        outcomes = []
        for each in finished:
            self._running.remove(each)
            outcome = each.finish()
            self._dying += [] if each.reaped else [each.pid]
            if outcome.status < 0 and not (outcome.record or outcome.timed_out or outcome.first_signal):
                self._try_unforked(outcome)
            else:
                outcomes.append(outcome)
        self._fill()
        self._dying = [pid for pid in self._dying if not os.waitpid(pid, os.WNOHANG)[0]]
        yield from outcomes

    def _fill(self) -> None:
        while self.queue and not self.paused and len(self._running) < self.width:
            if not self._waiting:
                self._waiting = [
                    Watched(self._parse, self.channels) for _ in range(max(1, min(_BATCH, self.expected)))
                ]
            self.expected -= 1
            self._run(self._waiting.pop(), Outcome(self.queue.popleft()))

    def _run(self, watched: Watched, outcome: Outcome) -> None:
        watched.assign(outcome)
        self._running.append(watched)

    def _parse(self, job: Job, channel: int) -> None:
        child.run(job, self._setup, self._user_code, channel, self._stash)

    def _try_unforked(self, first: Outcome) -> None:
        """Some libraries do not survive a fork, which is no fault of the file."""
        fresh = Watched(lambda job, channel: spawn.execute(self._setup, [channel], job), self.channels)
        self._run(fresh, Outcome(first.job, first_signal=-first.status))
