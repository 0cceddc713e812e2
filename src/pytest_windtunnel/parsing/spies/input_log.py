"""The list of inputs that the spies of one trace write to."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from pytest_windtunnel.compat.audit_events import Listener
from pytest_windtunnel.parsing.records import Location, Miss
from pytest_windtunnel.parsing.spies.callers import Callers, outer_caller
from pytest_windtunnel.parsing.spies.fingerprints import DATA, HOME, Fingerprints, Unknowable
from pytest_windtunnel.parsing.user_code import CodeLine, UserCode

# What the kernel makes up on each read, and what stands for a stream that is already open.
KERNEL_FOLDERS = ("/proc/", "/sys/")
_STREAMS = ("/dev/fd", "/dev/null", "/dev/tty", "/dev/stdout", "/dev/stderr")


class _Deafness(threading.local):
    """Whether this thread's spies are to ignore what they hear."""

    is_on = False


_deafness = _Deafness()


@contextmanager
def untraced() -> Iterator[None]:
    """For this package's own work in the middle of a parse."""
    was_on = _deafness.is_on
    _deafness.is_on = True
    try:
        yield
    finally:
        _deafness.is_on = was_on


class InputLog:
    """Inputs in the order in which they were first read, each with a fingerprint that is taken before the read."""

    def __init__(self, user_code: UserCode, environ: Mapping[str, str], *, only_user: bool = False) -> None:
        """`environ` is the environment that the parse starts with. `only_user` leaves out pytest's own reads."""
        self.user_code = user_code
        self.callers = Callers(user_code)
        self.prints = Fingerprints(environ)
        self.inputs: dict[str, str] = {}
        # The file and line of the user's that first read each input.
        self.read_at: dict[str, tuple[str, int]] = {}
        # The first thing that the code did whose answer the next run cannot check.
        self.unrepeatable: Miss | None = None
        self._only_user = only_user
        # The sandbox's logs and each child's own database start empty.
        self._ignored: tuple[str, ...] = (f"{self.prints.home}/logs", f"{self.prints.home}/parse-")
        self._ignored += KERNEL_FOLDERS + _STREAMS

    def notice(self, handler: Callable[..., object], *arguments: object) -> None:
        """Calls a spy's handler, unless the spy has only heard a fingerprint being taken."""
        if _deafness.is_on:
            return
        _deafness.is_on = True
        try:
            if not self._only_user or self.callers.users_line():
                handler(*arguments)
        finally:
            _deafness.is_on = False

    def listeners(self, handlers: Mapping[str, Listener]) -> dict[str, Listener]:
        """The handlers of audit events, each behind `notice`."""
        return {event: partial(self.notice, handler) for event, handler in handlers.items()}

    def note(self, name: str) -> None:
        if name in self.inputs:
            return
        try:
            self.inputs[name] = self._fingerprint(name)
        except Unknowable:
            self.give_up("reads something too large to compare, or no regular file")
        line = self.callers.users_line()
        if line:
            self.read_at[name] = line
        elif name.startswith("env"):
            # A library that is imported ahead has no line of the user's above it.
            self.read_at[name] = CodeLine.of(outer_caller().frame)

    def _fingerprint(self, name: str) -> str:
        if name == DATA:
            # The cache fills it in, from the one that pytest's process took before any parse.
            return ""
        return self.prints.of(name)

    def note_path(self, kind: str, path: object) -> None:
        subject = self.subject_of(path)
        if subject:
            self.note(f"{kind}:{subject}")

    def give_up(self, reason: str) -> None:
        """Marks the traced code as one whose result cannot be kept."""
        if self.unrepeatable:
            return
        line = self.callers.users_line()
        if line:
            self.unrepeatable = Miss(reason, location=Location(line.path, line.line))
        else:
            self.unrepeatable = Miss(reason)

    def ignore_below(self, path: str) -> None:
        self._ignored += (path,)

    def subject_of(self, path: object) -> str | None:
        """The path as an input names it, unless what lies there cannot differ between runs."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        given = os.fsdecode(path)
        spelled = os.path.abspath(given)
        reached = spelled
        if os.pardir in given.split(os.sep):
            # After a link, `..` leads to the parent of its target.
            spelled = os.path.join(os.getcwd(), given)
            reached = os.path.realpath(spelled)
        if "__pycache__" in reached or reached.startswith(self._ignored):
            return None
        home = self.prints.home
        if spelled.startswith(f"{home}/"):
            return HOME + spelled.removeprefix(home)
        if reached == home or reached not in self.user_code:
            return None
        return spelled
