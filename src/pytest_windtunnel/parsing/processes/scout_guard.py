"""Keep the user's code in the scout from acting outside that process, since the file's real parse is still to come.

Code that writes a file or makes a folder carries on, in vain. Any other such act raises. A library may do as it likes
while it loads, apart from using the network.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import os
import resource
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import NoReturn

from pytest_windtunnel.compat.audit_events import listening
from pytest_windtunnel.compat.patching import pathlib_patched_too, replaced, wrapped
from pytest_windtunnel.parsing.spies.callers import Callers
from pytest_windtunnel.parsing.spies.network_spies import Attempt, watch_network
from pytest_windtunnel.parsing.user_code import UserCode

# Python's audit events for what reaches outside the process, apart from `open` and the network.
_OUTWARD_EVENTS = """
    os.chmod os.chown os.link os.mkdir os.remove os.rename os.rmdir os.symlink os.truncate os.utime shutil.rmtree
    os.exec os.fork os.forkpty os.kill os.killpg os.posix_spawn os.spawn os.system subprocess.Popen
    os.setxattr os.removexattr sqlite3.connect syslog.syslog
""".split()  # noqa: SIM905
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@contextmanager
def leaving_no_trace(user_code: UserCode, channel: int) -> Iterator[None]:
    """`channel` is the one descriptor that still leads out."""
    _cut_inherited_descriptors(channel)
    guard = _PythonGuard(user_code)
    with ExitStack() as patches:
        patches.enter_context(listening(dict.fromkeys(_OUTWARD_EVENTS, guard.refuse)))
        patches.enter_context(listening({"open": guard.refuse_writing}))
        patches.enter_context(wrapped(builtins, "open", guard.open))
        patches.enter_context(wrapped(io, "open", guard.open))
        for name in ("mkdir", "mkfifo", "mknod"):
            patches.enter_context(wrapped(os, name, guard.skip))
        patches.enter_context(pathlib_patched_too())
        # A client whose connection is refused would wait before each retry.
        patches.enter_context(wrapped(time, "sleep", guard.skip))
        # OpenSSL could not open the file, and no connection will need it.
        patches.enter_context(wrapped(ssl.SSLContext, "load_verify_locations", guard.skip))
        patches.enter_context(watch_network(_refuse_connection))
        patches.enter_context(_DescriptorLimit(user_code).in_force())
        yield


def _cut_inherited_descriptors(channel: int) -> None:
    """A conftest or a plugin may have left a log or a connection open, for Dag files to use."""
    inherited = [int(name) for name in os.listdir("/dev/fd")]
    null = os.open(os.devnull, os.O_RDWR)
    for fd in inherited:
        if fd != channel:
            os.dup2(null, fd)


def _refuse_connection(attempt: Attempt) -> NoReturn:
    raise ConnectionRefusedError


class _PythonGuard:
    """Stops what goes through Python's own functions. `real` is the function that a method wraps."""

    def __init__(self, user_code: UserCode) -> None:
        self._is_for_a_library = Callers(user_code).is_library_loading

    def open(
        self, real: Callable[..., object], file: object, mode: str = "r", *args: object, **kwargs: object
    ) -> object:
        is_writing = not set(mode).isdisjoint("wax+")
        if is_writing and not isinstance(file, int) and not self._is_for_a_library():
            return real(os.devnull, mode.replace("x", "w"), *args, **kwargs)
        return real(file, mode, *args, **kwargs)

    def skip(self, real: Callable[..., object], *args: object, **kwargs: object) -> None:
        if self._is_for_a_library():
            real(*args, **kwargs)

    def refuse(self, *arguments: object) -> None:
        if not self._is_for_a_library():
            raise PermissionError

    def refuse_writing(self, path: object, mode: object, flags: int) -> None:
        if flags & _WRITING_FLAGS and path != os.devnull and not isinstance(path, int):
            self.refuse()


class _DescriptorLimit:
    """Stops native code, such as DuckDB's or a Kafka client's, which opens files and sockets unseen.

    The process's limit on descriptors is 0, so the system opens nothing. The limit is lifted while a library
    loads, and for each single opening that Python announces.
    """

    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self._usual_limit, self._hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._is_loading = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        machinery = importlib._bootstrap
        load = functools.partial(self._load, machinery._find_and_load)  # type: ignore[attr-defined]
        with (
            replaced(machinery, "_find_and_load", load),
            listening(dict.fromkeys(("open", "os.listdir", "os.scandir"), self._allow_one)),
            listening({"exec": self._note_code}),
        ):
            self._set_limit(0)
            yield

    def _load(self, real: Callable[..., object], *args: object) -> object:
        was_loading = self._is_loading
        self._set_loading(True)
        try:
            return real(*args)
        finally:
            self._set_loading(was_loading)

    def _note_code(self, code: object) -> None:
        """The module that is loading may turn out to be the user's."""
        if isinstance(code, CodeType) and code.co_filename in self._user_code:
            self._set_loading(False)

    def _set_loading(self, is_loading: bool) -> None:
        if is_loading != self._is_loading:
            self._is_loading = is_loading
            self._apply()

    def _allow_one(self, *arguments: object) -> None:
        if not self._is_loading:
            self._set_limit(self._usual_limit)
            # No audit event follows the opening, but a profiler hears the next call or return.
            sys.setprofile(self._after_the_opening)

    def _after_the_opening(self, *arguments: object) -> None:
        sys.setprofile(None)
        self._apply()

    def _apply(self) -> None:
        if self._is_loading:
            self._set_limit(self._usual_limit)
        else:
            self._set_limit(0)

    def _set_limit(self, limit: int) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, self._hard_limit))
