"""Notice what running code reads from outside: files, folders, variables, the network, other programs."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from pytest_windtunnel.corpus.fingerprints import Fingerprints, Unknowable
from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.usercode import UserCode

_NETWORK = {
    "socket.connect",
    "socket.sendto",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "socket.gethostbyaddr",
}
_PROGRAMS = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.forkpty",
}
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", *_NETWORK, *_PROGRAMS}
_PLUMBING = ("os", "posixpath", "genericpath", "pathlib", "collections.abc", "_collections_abc", __name__)
_READS_TIMES = {"stat", "lstat", "getmtime", "getctime", "getatime", "getsize"}
_SYSTEM = ("/proc/", "/sys/", "/dev/fd", "/dev/null", "/dev/tty")


@dataclass
class Trace:
    # Fingerprints, taken before the read, by the name of the input.
    inputs: dict[str, str] = field(default_factory=dict)
    used_network: bool = False
    # It did something whose answer the next run cannot check.
    opaque: bool = False

    @property
    def checkable(self) -> dict[str, str] | None:
        # Airflow's options are many, and all of them are part of the cache's key.
        inputs = {name: value for name, value in self.inputs.items() if not name.startswith("env:AIRFLOW__")}
        return None if self.opaque else inputs

    def add(self, other: Trace) -> None:
        self.inputs = {**other.inputs, **self.inputs}
        self.opaque |= other.opaque


class _Tracer:
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.only_user = False
        self._busy = threading.local()
        self._installed = False

    def start(self, user_code: UserCode, environ: Mapping[str, str]) -> None:
        self._user_code, self._prints = user_code, Fingerprints(environ)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        sys.meta_path.insert(0, self)
        if self._installed:
            return
        self._installed = True
        sys.addaudithook(self._audit)
        for name in ("stat", "lstat", "access"):
            real = getattr(os, name)
            setattr(os, name, probe := self._spy(real, self._probed))
            for supported in (
                os.supports_dir_fd,
                os.supports_fd,
                os.supports_follow_symlinks,
                os.supports_effective_ids,
            ):
                if real in supported:
                    supported.add(probe)
        if sys.version_info < (3, 11):
            pathlib._NormalAccessor.stat = staticmethod(os.stat)
        environment: Any = type(os.environ)
        environment.__getitem__ = self._spy(environment.__getitem__, self._variable_read)
        environment.__iter__ = self._spy(environment.__iter__, self._environment_read)

    def _spy(self, real: Callable[..., Any], notice: Callable[..., None]) -> Callable[..., Any]:
        @functools.wraps(real)
        def spy(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self.traces and args and kwargs.get("dir_fd") is None:
                self._guarded(notice, real.__name__, *args[:2])
            return real(*args, **kwargs)

        return spy

    def _guarded(self, notice: Callable[..., None], *args: Any) -> None:
        # Taking a fingerprint reads too.
        if not getattr(self._busy, "now", False):
            self._busy.now = True
            try:
                if not self.only_user or self._on_behalf_of_user():
                    notice(*args)
            finally:
                self._busy.now = False

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self.traces and event in _EVENTS:
            self._guarded(self._happened, event, args)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if self.traces:
            self._guarded(self._sought, name, path)

    def _sought(self, name: str, path: Any) -> None:
        for folder in sys.path if path is None else list(path):
            self._path("module", os.path.join(folder, name.rpartition(".")[2]))

    def _happened(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & os.O_ACCMODE != os.O_WRONLY and not args[2] & (os.O_TRUNC | os.O_EXCL):
                self._path("file", args[0])
        elif event in ("os.listdir", "os.scandir"):
            # The import system lists whole folders, but only the names that it seeks matter.
            if "importlib" not in _caller()[0].f_globals.get("__name__", ""):
                self._path("names", "." if args[0] is None else args[0])
        elif event in _PROGRAMS and self._is_library_loading():
            pass  # It asks what machine this is, as croniter does with `file`.
        elif args[:1] != (":memory:",):
            for trace in self.traces:
                trace.opaque = True
                trace.used_network |= event in _NETWORK

    def _probed(self, function: str, path: Any, *rest: Any) -> None:
        frame, called = _caller(function)
        exact = called in _READS_TIMES and frame.f_code.co_filename in self._user_code
        self._path("stat" if exact else "probe", path)

    def _variable_read(self, function: str, environ: object, name: Any) -> None:
        # A walk over all of them is noted on its own.
        if isinstance(name, str | bytes) and sys._getframe(3).f_code.co_name != "__iter__":
            self._note(f"env:{os.fsdecode(name)}")

    def _environment_read(self, function: str, environ: object) -> None:
        library = _caller()[0].f_globals.get("__name__", "").partition(".")[0]
        # Airflow looks for AIRFLOW__ variables, which are all part of the cache's key.
        if library != "airflow":
            # A library that configures itself as it loads seeks its own prefix, as FSSPEC_. CI changes the rest.
            self._note(f"environ:{library.upper() if self._is_library_loading() else ''}")

    def _is_library_loading(self) -> bool:
        frame = _caller()[0]
        while frame.f_back and frame.f_code.co_filename not in self._user_code:
            if frame.f_code.co_name == "<module>":
                return True
            frame = frame.f_back
        return False

    def _path(self, kind: str, path: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(path))
        if "__pycache__" in path or path.startswith((*_SYSTEM, f"{self._prints.home}/logs")):
            return
        if path.startswith(f"{self._prints.home}/"):
            # The sandbox is new on every run, and so are its copies of the user's folders.
            self._note(f"{kind}:<home>{path.removeprefix(self._prints.home)}")
        elif path != self._prints.home and os.path.join(path, "") in self._user_code:
            self._note(f"{kind}:{path}")

    def _note(self, name: str) -> None:
        for trace in self.traces:
            if name not in trace.inputs:
                try:
                    trace.inputs[name] = self._prints.of(name)
                except Unknowable:
                    trace.opaque = True

    def _on_behalf_of_user(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith(("_pytest", "pluggy")):
            if frame.f_code.co_filename in self._user_code:
                return True
            frame = frame.f_back
        return False


def _caller(called: str = "") -> tuple[FrameType, str]:
    """The nearest frame outside `os` and `pathlib`, and the function of theirs that it called."""
    frame = sys._getframe()
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).partition("._")[0] in _PLUMBING:
        called = called if module == __name__ else frame.f_code.co_name
        frame = frame.f_back
    return frame, called


_TRACER = _Tracer()


@contextmanager
def tracing(user_code: UserCode, environ: Mapping[str, str], *, only_user: bool = False) -> Iterator[Trace]:
    """`environ` is the environment that the parse starts with. `only_user` leaves out pytest's own reads."""
    _TRACER.start(user_code, environ)
    _TRACER.only_user = only_user
    _TRACER.traces.append(trace := Trace())
    try:
        yield trace
    finally:
        _TRACER.traces.pop()


def traced(setup: Setup, user_code: UserCode) -> AbstractContextManager[Trace]:
    """Traces only for a run that caches."""
    return tracing(user_code, setup.environ) if setup.caching else nullcontext(Trace(opaque=True))


def also_read(other: Trace) -> None:
    """For work that was done ahead, on behalf of the code that is being traced."""
    for trace in _TRACER.traces:
        trace.add(other)
