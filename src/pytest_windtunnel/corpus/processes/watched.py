"""The template's view of one child: what it says and prints, and whether it has overstayed."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import time
from collections.abc import Callable

from pytest_windtunnel.corpus.jobs import Job
from pytest_windtunnel.corpus.processes import child
from pytest_windtunnel.corpus.processes.keeper import fork
from pytest_windtunnel.corpus.processes.outcome import Outcome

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


class Watched:
    """A child, from the fork to its end. It waits for its job, so that it can be forked ahead."""

    def __init__(self, main: Callable[[Job, int], object], not_its_own: list[int]) -> None:
        (self._channel, channel), (self._pipe, pipe), (orders, self._orders) = os.pipe(), os.pipe(), os.pipe()

        def start() -> None:
            # At once: while any process holds these, pytest cannot tell that the template has died.
            for fd in not_its_own:
                os.close(fd)
            os.setpgid(0, 0)
            os.dup2(pipe, 1)
            os.dup2(pipe, 2)
            with open(orders, "rb") as stream:
                job = pickle.load(stream)
            main(job, channel)

        self.pid = fork(start)
        for fd in (channel, pipe, orders):
            os.close(fd)

    def assign(self, outcome: Outcome) -> None:
        self.outcome = outcome
        # If it was killed as it waited, that shows as a death like any other.
        with contextlib.suppress(BrokenPipeError), open(self._orders, "wb") as stream:
            pickle.dump(outcome.job, stream)
        self.open = [self._channel, self._pipe]
        for fd in self.open:
            os.set_blocking(fd, False)
        self._output, self._unread = _Output(), bytearray()
        self._started = time.monotonic()
        self._deadline = self._started + _TIME_TO_START
        self.reaped = False

    def dismiss(self) -> None:
        """For one that got no job."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        for fd in (self._channel, self._pipe, self._orders):
            os.close(fd)

    def read(self, fd: int) -> bool:
        try:
            data = os.read(fd, 1 << 16)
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
