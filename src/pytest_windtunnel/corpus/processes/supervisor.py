"""Start children, read them, and kill those that overstay. Runs in the template."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator

from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.preload.stash import Stash
from pytest_windtunnel.corpus.processes import child, spawn
from pytest_windtunnel.corpus.processes.keeper import fork
from pytest_windtunnel.corpus.processes.outcome import Outcome
from pytest_windtunnel.corpus.usercode import UserCode

# Of a file's output, this much of the start and this much of the end are kept.
OUTPUT_LIMIT = 4096
# Airflow's own alarm goes first, since it gives a better traceback.
_GRACE = 1.0
_TIME_TO_START = 120.0


class _Output:
    def __init__(self) -> None:
        self._head, self._tail, self._size = b"", b"", 0

    def add(self, data: bytes) -> None:
        room = OUTPUT_LIMIT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-OUTPUT_LIMIT:]
        self._size += len(data)

    def kept(self) -> bytes:
        if self._size <= 2 * OUTPUT_LIMIT:
            return self._head + self._tail
        # Whole lines only, since half of a secret would no longer be recognised and masked.
        head, tail = self._head.rpartition(b"\n")[0], self._tail.partition(b"\n")[2]
        return b"%s\n[%d bytes left out]\n%s" % (head, self._size - len(head) - len(tail), tail)


class _Child:
    def __init__(self, outcome: Outcome, main: Callable[[int], object]) -> None:
        self.outcome = outcome
        (self._channel, channel), (self._pipe, pipe) = os.pipe(), os.pipe()

        def start() -> None:
            os.setpgid(0, 0)
            os.dup2(pipe, 1)
            os.dup2(pipe, 2)
            main(channel)

        self.pid = fork(start)
        os.close(channel)
        os.close(pipe)
        self.open = [self._channel, self._pipe]
        for fd in self.open:
            os.set_blocking(fd, False)
        self._output, self._unread = _Output(), bytearray()
        self._started = time.monotonic()
        self._deadline = self._started + _TIME_TO_START
        self.reaped = False

    def read(self, fd: int) -> bool:
        try:
            data = os.read(fd, 1 << 20)
        except BlockingIOError:
            return False
        if not data:
            self.open.remove(fd)
            os.close(fd)
        elif fd == self._pipe:
            self._output.add(data)
        else:
            self._unread += data
            if b"\n" in data:
                *lines, self._unread = self._unread.split(b"\n")
                for line in lines:
                    self._hear(bytes(line))
        return bool(data)

    def _hear(self, line: bytes) -> None:
        word, _, text = line.partition(b" ")
        if word == b"record":
            self.outcome.record = text
        elif word == b"secrets":
            self.outcome.secrets += json.loads(text)
        elif word == b"libraries":
            self.outcome.libraries = json.loads(text)
        elif word in (b"importing", b"inspecting"):
            self.outcome.imported, self.outcome.limit = word == b"inspecting", float(text)
            self._deadline = time.monotonic() + (
                self.outcome.limit + _GRACE if self.outcome.limit > 0 else 1e9
            )
        elif len(self.outcome.stack) < 1 << 16:
            self.outcome.stack += line + b"\n"

    def is_done(self) -> bool:
        if self.outcome.record:
            return True
        # The end of its pipes proves nothing: a process that it started may hold them.
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self.reaped, self.outcome.status = True, os.waitstatus_to_exitcode(status)
            return True
        if time.monotonic() < self._deadline:
            return False
        if self.outcome.timed_out:
            return True
        self.outcome.timed_out, self._deadline = True, time.monotonic() + 0.1
        os.kill(self.pid, child.WHERE_ARE_YOU)
        return False

    def finish(self) -> Outcome:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        if not self.reaped:
            os.kill(self.pid, signal.SIGKILL)
        for fd in tuple(self.open):
            # Bounded, since a detached process may still be writing.
            for _ in range(16):
                if not self.read(fd):
                    break
        for fd in self.open:
            os.close(fd)
        self.outcome.output, self.outcome.seconds = self._output.kept(), time.monotonic() - self._started
        return self.outcome


class Supervisor:
    def __init__(self, setup: Setup, user_code: UserCode, stash: Stash, channels: list[int]) -> None:
        self.width = 1
        self.paused = False
        # To pytest. The first is listened to, and a child keeps none.
        self.channels = channels
        self.queue: deque[Job] = deque()
        self._setup, self._user_code, self._stash = setup, user_code, stash
        self._running: list[_Child] = []
        self._dying: list[int] = []

    @property
    def is_idle(self) -> bool:
        return not self._running

    def forget(self) -> None:
        """For a fork of the template, which has neither its jobs nor its children."""
        self.queue.clear()
        self._dying.clear()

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
            self._start(self.queue.popleft())

    def _start(self, job: Job) -> None:
        def main(channel: int) -> None:
            for fd in self.channels:
                os.close(fd)
            child.run(job, self._setup, self._user_code, channel, self._stash)

        self._running.append(_Child(Outcome(job), main))

    def _try_unforked(self, first: Outcome) -> None:
        """Some libraries do not survive a fork, which is no fault of the file."""
        outcome = Outcome(first.job, first_signal=-first.status)
        self._running.append(
            _Child(outcome, lambda channel: spawn.execute(self._setup, [channel], first.job))
        )
