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
from pytest_windtunnel.parsing.processes.messages import Word
from pytest_windtunnel.parsing.records import Failure, FileRecord, Frame
from pytest_windtunnel.parsing.secret_parts import Secrets
from pytest_windtunnel.parsing.spies.library_spies import Sighting
from pytest_windtunnel.parsing.stopwatch import PATIENCE, Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode

# Asks a stuck child where it is. faulthandler answers even from inside a C call.
WHERE_ARE_YOU = signal.SIGUSR2
# How often pytest looks at the clocks of its children.
TICK = 0.05
# Of a file's output, this much of the start and this much of the end are kept.
_OUTPUT_LIMIT = 4096
_STACK_LIMIT = 1 << 16
_MOST_FRAMES = 12
# The child's own alarm goes first, since it gives a fuller record.
_GRACE = 1.0
_SECONDS_TO_SAY_WHERE = 0.1
_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class _KeptOutput:
    """The start and the end of what a child prints."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        room = _OUTPUT_LIMIT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_OUTPUT_LIMIT:]
        self._size += len(data)

    def kept(self) -> bytes:
        if self._size <= 2 * _OUTPUT_LIMIT:
            return self._head + self._tail
        # Whole lines only, since the end of a secret would no longer be recognised and masked.
        head, _, _ = self._head.rpartition(b"\n")
        _, _, tail = self._tail.partition(b"\n")
        return b"%s\n[%d bytes left out]\n%s" % (head, self._size - len(head) - len(tail), tail)


class ChildHandle:
    """Made before its fork, which gets `theirs`. `assign` sets the child to work, and `finish` kills it."""

    def __init__(self, exit_status: Callable[[int], int | None]) -> None:
        """`exit_status` asks the fork server. A status below 0 is minus the signal that ended the child."""
        our_channel, their_channel = socket.socketpair()
        self._channel = our_channel.detach()
        self._pipe, their_pipe = os.pipe()
        self.theirs = [their_channel.detach(), their_pipe]
        # Our descriptors that have not yet reached their end.
        self.open = [self._channel, self._pipe]
        self.secrets: Secrets = {}
        self._exit_status = exit_status
        self._pid = 0
        self._status: int | None = None
        self._record = b""
        self._sighting = b""
        self._stack = b""
        self._output = _KeptOutput()
        self._unread = bytearray()
        self._is_inspecting = False
        self._limit = PATIENCE
        self._has_said_done = False
        self._has_timed_out = False

    def assign(self, job: Job) -> None:
        self._path = job.path
        # If it was killed as it waited, that shows as a death like any other.
        with contextlib.suppress(ConnectionError), open(self._channel, "wb", closefd=False) as stream:
            pickle.dump(job, stream)
        for fd in self.open:
            os.set_blocking(fd, False)
        self._started = self._looked_at = time.monotonic()
        self._allow(PATIENCE)

    def read(self, fd: int) -> bool:
        """Takes in what has arrived on one of the `open` descriptors, and returns whether there was anything."""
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

    def is_done(self) -> bool:
        if self._has_said_done:
            return True
        if not self._is_time_to_look():
            return False
        self._looked_at = time.monotonic()
        # The end of its pipes proves nothing: it may have closed them, or a process that it started may hold them.
        self._status = self._exit_status(self._pid)
        has_never_run = not self._pid and not self.open
        if self._status is not None or has_never_run:
            return True
        if self._stopwatch.seconds < self._allowed:
            return False
        has_been_asked = self._has_timed_out
        self._has_timed_out = True
        if has_been_asked or not self._pid:
            return True
        self._allow(_SECONDS_TO_SAY_WHERE)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, WHERE_ARE_YOU)
        return False

    def finish(self) -> None:
        if self._pid:
            for kill in (os.killpg, os.kill):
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
    def fatal_signal(self) -> str | None:
        """The name of the signal that ended it before it had a record."""
        if self._record or self._has_timed_out or not self._status or self._status > 0:
            return None
        number = -self._status
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        return f"{name} ({signal.strsignal(number)})"

    def sighting(self) -> Sighting | None:
        if not self._sighting:
            return None
        return codec.loads(Sighting, self._sighting)

    def record(self, user_code: UserCode) -> FileRecord:
        """Its record, with true values: nothing is masked yet."""
        if self._record:
            record = codec.loads(FileRecord, self._record)
        else:
            seconds = time.monotonic() - self._started
            record = FileRecord(self._path, seconds, self._limit, failures=(self._death(user_code),))
        return replace(record, output=self._output.kept().decode(errors="replace"))

    def _hear(self, line: bytes) -> None:
        word, _, text = line.partition(b" ")
        match word.decode(errors="replace"):
            case Word.PID:
                self._pid = int(text)
            case Word.SECRETS:
                self.secrets |= json.loads(text)
            case Word.IMPORTING:
                self._begin_phase(float(text))
            case Word.INSPECTING:
                self._is_inspecting = True
                self._begin_phase(float(text))
            case Word.EXCUSE:
                self._allowed += float(text)
            case Word.SIGHTING:
                self._sighting = text
            case Word.RECORD:
                self._record = text
            case Word.DONE:
                self._has_said_done = True
            case _ if len(self._stack) < _STACK_LIMIT:
                self._stack += line + b"\n"

    def _begin_phase(self, limit: float) -> None:
        self._limit = limit
        if limit > 0:
            self._allow(limit + _GRACE)
        else:
            self._allow(float("inf"))

    def _allow(self, seconds: float) -> None:
        self._stopwatch = Stopwatch(self._pid or "self")
        self._allowed: float = seconds

    def _is_time_to_look(self) -> bool:
        """A look waits for the fork server, which may be busy forking, so a silent child gets few."""
        if not self.open:
            return True
        silence = time.monotonic() - self._looked_at
        if self._has_timed_out:
            return silence >= TICK
        return silence >= 6 * TICK

    def _death(self, user_code: UserCode) -> Failure:
        if self._has_timed_out and self._is_inspecting:
            kind = "timeout"
            message = f"timed out: its Dags were not serialized and checked in {self._limit:g} s"
        elif self._has_timed_out:
            kind = "timeout"
            message = TIMED_OUT.format(self._limit)
        elif self.fatal_signal:
            kind = "crash"
            message = f"crashed the interpreter with {self.fatal_signal}"
        else:
            kind = "exit"
            message = f"ended the process with exit status {self._status} before the parse was done"
        locator = Locator(self._path, user_code)
        stack = self._last_stack()
        while stack and not locator.in_file(stack[-1].path):
            stack.pop()
        location = locator.locate([(frame.path, frame.line) for frame in stack])
        own = [frame for frame in stack if frame.path in user_code][:_MOST_FRAMES]
        frames = [replace(frame, source=linecache.getline(frame.path, frame.line).strip()) for frame in own]
        return Failure(location, kind, message, tuple(reversed(frames)))

    def _last_stack(self) -> list[Frame]:
        """The frames that faulthandler wrote, innermost first."""
        frames = []
        for path, line, function in _FRAME.findall(self._stack.decode(errors="replace")):
            if "\\" in path:
                # faulthandler escapes whatever is not ASCII.
                path = path.encode().decode("unicode_escape")
            frames.append(Frame(path, int(line), function))
        return frames
