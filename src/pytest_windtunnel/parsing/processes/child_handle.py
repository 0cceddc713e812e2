"""pytest's view of one child: what it says and prints, whether it has overstayed, and the record that results."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import pickle
import re
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.jobs import TIMED_OUT, Job
from pytest_windtunnel.parsing.records import Failure, FileRecord, Frame
from pytest_windtunnel.parsing.secret_parts import Secrets
from pytest_windtunnel.parsing.stopwatch import PATIENCE, Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode

# Asks a stuck child where it is. faulthandler answers even from inside a C call.
WHERE_ARE_YOU = signal.SIGUSR2
# Of a file's output, this much of the start and this much of the end are kept.
_OUTPUT_LIMIT = 4096
# The child's own alarm goes first, since it gives a fuller record.
_GRACE = 1.0
# How often a silent child is looked at.
TICK = 0.05
_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class _Output:
    def __init__(self) -> None:
        self._head, self._tail, self._size = b"", b"", 0

    def add(self, data: bytes) -> None:
        room = _OUTPUT_LIMIT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_OUTPUT_LIMIT:]
        self._size += len(data)

    def kept(self) -> bytes:
        if self._size <= 2 * _OUTPUT_LIMIT:
            return self._head + self._tail
        # Whole lines only, since the end of a secret would no longer be recognised and masked.
        head, tail = self._head.rpartition(b"\n")[0], self._tail.partition(b"\n")[2]
        return b"%s\n[%d bytes left out]\n%s" % (head, self._size - len(head) - len(tail), tail)


class ChildHandle:
    """Made before its fork, which gets `theirs`. `assign` sets the child to work, and `finish` kills it."""

    def __init__(self, exit_status: Callable[[int], int | None]) -> None:
        """`exit_status` asks the fork server, as subprocess would: minus the signal, if one ended the child."""
        self._channel, channel = (end.detach() for end in socket.socketpair())
        self._pipe, pipe = os.pipe()
        self.theirs, self.open = [channel, pipe], [self._channel, self._pipe]
        self.secrets: Secrets = {}
        # Whether it was forked with libraries that production leaves to the file, and whether that showed.
        self.has_borrowed, self.is_disturbed = True, False
        self._exit_status = exit_status
        self._pid = 0
        self._status: int | None = None
        self._record = self._stack = b""
        self._output, self._unread = _Output(), bytearray()
        self._phase, self._limit = "starting", PATIENCE
        self._has_timed_out = False

    def assign(self, job: Job) -> None:
        self.job = job
        # If it was killed as it waited, that shows as a death like any other.
        with contextlib.suppress(ConnectionError), open(self._channel, "wb", closefd=False) as stream:
            pickle.dump(job, stream)
        for fd in self.open:
            os.set_blocking(fd, False)
        self._started = self._looked_at = time.monotonic()
        self._stopwatch, self._allowed = Stopwatch(), PATIENCE

    def read(self, fd: int) -> bool:
        try:
            data = os.read(fd, 1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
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
        match word:
            case b"record":
                self._record = text
            case b"pid":
                self._pid = int(text)
            case b"secrets":
                self.secrets |= json.loads(text)
            case b"borrowed":
                self.has_borrowed = json.loads(text)
            case b"disturbed":
                self.is_disturbed = True
            case b"excuse":
                self._allowed += float(text)
            case b"importing" | b"inspecting":
                self._phase, self._limit = word.decode(), float(text)
                self._stopwatch = Stopwatch(self._pid)
                self._allowed = self._limit + _GRACE if self._limit > 0 else float("inf")
            case _ if len(self._stack) < 1 << 16:
                self._stack += line + b"\n"

    def is_done(self) -> bool:
        if self._record:
            return True
        # Asking waits for the fork server, which may be busy forking.
        if self.open and time.monotonic() < self._looked_at + (TICK if self._has_timed_out else 6 * TICK):
            return False
        self._looked_at = time.monotonic()
        # The end of its pipes proves nothing: it may have closed them, or a process that it started may hold them.
        self._status = self._exit_status(self._pid)
        if self._status is not None or not (self._pid or self.open):
            return True
        if self._stopwatch.seconds < self._allowed:
            return False
        if self._has_timed_out or not self._pid:
            self._has_timed_out = True
            return True
        self._has_timed_out, self._stopwatch, self._allowed = True, Stopwatch(self._pid), 0.1
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, WHERE_ARE_YOU)
        return False

    def finish(self) -> None:
        for kill in (os.killpg, os.kill) if self._pid else ():
            with contextlib.suppress(OSError):
                kill(self._pid, signal.SIGKILL)
        for fd in tuple(self.open):
            # Bounded, since a detached process may still be writing.
            for _ in range(16):
                if not self.read(fd):
                    break
        self.close()

    def close(self) -> None:
        """A child that still waits for its job then ends."""
        while self.open:
            os.close(self.open.pop())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def fatal_signal(self) -> str | None:
        """The name of the signal that ended it before it had a record."""
        if self._record or self._has_timed_out or not self._status or self._status > 0:
            return None
        number = -self._status
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        return f"{name} ({signal.strsignal(number)})"

    def record(self, user_code: UserCode) -> FileRecord:
        """With true values: nothing is masked yet."""
        record = codec.loads(FileRecord, self._record) if self._record else self._death(user_code)
        return replace(record, output=self._output.kept().decode(errors="replace"))

    def _death(self, user_code: UserCode) -> FileRecord:
        if self._has_timed_out and self._phase == "inspecting":
            kind, message = (
                "timeout",
                f"timed out: its Dags were not serialized and checked in {self._limit:g} s",
            )
        elif self._has_timed_out:
            kind, message = "timeout", TIMED_OUT.format(self._limit)
        elif self.fatal_signal:
            kind, message = "crash", f"crashed the interpreter with {self.fatal_signal}"
        else:
            kind, message = (
                "exit",
                f"ended the process with exit status {self._status} before the parse was done",
            )
        locator = Locator(self.job.path, user_code)
        stack = [
            # faulthandler escapes whatever is not ASCII.
            (path.encode().decode("unicode_escape") if "\\" in path else path, int(line), function)
            for path, line, function in _FRAME.findall(self._stack.decode(errors="replace"))
        ]
        while stack and not locator.in_file(stack[-1][0]):
            stack.pop()
        frames = [Frame(*at, linecache.getline(*at[:2]).strip()) for at in stack if at[0] in user_code]
        failure = Failure(
            locator.locate([at[:2] for at in stack]), kind, message, tuple(reversed(frames[:12]))
        )
        return FileRecord(self.job.path, self.seconds, self._limit, failures=(failure,))
