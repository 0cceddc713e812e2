"""Notice what running code reads from outside, and take a fingerprint of each such input."""

from __future__ import annotations

import datetime
import hashlib
import importlib.machinery
import os
import pathlib
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.sandbox.environment import RANDOM_OPTIONS, variable_name

_PROGRAMS = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.forkpty",
}
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", *_PROGRAMS}
_OURS = (__name__, wrapped.__module__)
_PLUMBING = ("os", "posixpath", "genericpath", "pathlib", "collections.abc", "_collections_abc", *_OURS)
_READS_TIMES = {"stat", "lstat", "getmtime", "getctime", "getatime", "getsize"}
_SYSTEM = ("/proc/", "/sys/", "/dev/fd", "/dev/null", "/dev/tty")
# A parse that reads a larger file is not cached: checking it would cost more than parsing.
LARGEST_FILE = 64 << 20
_MODULE_ENDINGS = ("", "/__init__.py", *importlib.machinery.all_suffixes())
# These differ between any two runs, and say nothing about the project.
_VOLATILE = (
    "PYTEST_",
    "COV_CORE_",
    "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN",
    *(variable_name(*o) for o in RANDOM_OPTIONS),
)


class Unknowable(Exception):
    """The input has no state that a later run could compare."""


def digest(content: bytes | str) -> str:
    data = content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


class Fingerprints:
    """An input is named `kind:subject`, where the subject is an absolute path or a variable's name."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.home = environ["AIRFLOW_HOME"]
        self.environ = {
            name: value.replace(self.home, "<home>")
            for name, value in environ.items()
            if not name.startswith(_VOLATILE)
        }

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(":")
        try:
            return getattr(self, f"_{kind}")(subject.replace("<home>", self.home, 1))
        except (OSError, ValueError) as error:
            return type(error).__name__

    def _day(self, subject: str) -> str:
        return datetime.date.today().isoformat()

    def _env(self, name: str) -> str:
        value = self.environ.get(name)
        return "unset" if value is None else digest(f"{name}={value}")

    def _environ(self, part: str) -> str:
        return digest(repr(sorted(pair for pair in self.environ.items() if part in pair[0])))

    def _file(self, path: str) -> str:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return "directory"
        if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_FILE:
            raise Unknowable(path)
        with open(path, "rb") as file:
            return digest(file.read())

    def _names(self, path: str) -> str:
        with os.scandir(path) as entries:
            # Unsorted: a Dag built from a listing gets its tasks in this order.
            return digest(
                repr([(entry.name, entry.is_dir()) for entry in entries if entry.name != "__pycache__"])
            )

    def _probe(self, path: str) -> str:
        link = os.readlink(path) if os.path.islink(path) else ""
        return f"{os.stat(path).st_mode:o}{link and digest(link)}"

    def _stat(self, path: str) -> str:
        status = os.stat(path)
        return f"{status.st_mode:o} {status.st_size} {status.st_mtime_ns}"

    def _module(self, stem: str) -> str:
        return "".join("y" if os.path.exists(stem + ending) else "n" for ending in _MODULE_ENDINGS)


@contextmanager
def watch_environment(
    user_code: UserCode, on_read: Callable[[str], object], on_walk: Callable[[str], object] | None = None
) -> Iterator[None]:
    """`on_read` gets the name of each variable that is read, and `on_walk` a part of the names that a walk seeks.

    A library that configures itself as it loads seeks its own prefix, as FSSPEC_, and Airflow seeks AIRFLOW__.
    What such a walk passes over does not count as read.
    """
    walking: set[tuple[CodeType, int]] = set()

    def read(real: Callable[..., Any], environ: object, name: Any) -> Any:
        __tracebackhide__ = True
        if type(name) is str:
            frame = _caller()[0]
            if (frame.f_code, frame.f_lineno) not in walking:
                on_read(name)
        return real(environ, name)

    def walk(real: Callable[..., Any], environ: object) -> Any:
        frame = _caller()[0]
        library = frame.f_globals.get("__name__", "").partition(".")[0]
        is_selective = library == "airflow" or _is_library_loading(frame, user_code)
        if is_selective:
            walking.add((frame.f_code, frame.f_lineno))
        if on_walk and library != "airflow":
            on_walk(library.upper() if is_selective else "")
        return real(environ)

    with wrapped(type(os.environ), "__getitem__", read), wrapped(type(os.environ), "__iter__", walk):
        yield


class InputTrace:
    """The inputs that code reads within `watching()`, each with a fingerprint that is taken before the read."""

    def __init__(self, user_code: UserCode, environ: Mapping[str, str], *, only_user: bool = False) -> None:
        """`environ` is the environment that the parse starts with. `only_user` leaves out pytest's own reads."""
        self._user_code, self._prints, self._only_user = user_code, Fingerprints(environ), only_user
        self.inputs: dict[str, str] = {}
        # The code did something whose answer the next run cannot check.
        self.is_opaque = False
        self._busy = threading.local()

    @property
    def checkable(self) -> dict[str, str] | None:
        return None if self.is_opaque else self.inputs

    @contextmanager
    def watching(self) -> Iterator[InputTrace]:
        if not _audited:
            # An audit hook cannot be removed, so one serves every trace.
            _audited.append(None)
            sys.addaudithook(_audit)
        with ExitStack() as patches:
            for name in ("stat", "lstat", "access"):
                real = getattr(os, name)
                patches.enter_context(wrapped(os, name, self._probe))
                for abilities in (
                    os.supports_dir_fd,
                    os.supports_fd,
                    os.supports_follow_symlinks,
                    os.supports_effective_ids,
                ):
                    abilities.update([getattr(os, name)] if real in abilities else [])
            if sys.version_info < (3, 11):
                patches.enter_context(replaced(pathlib._NormalAccessor, "stat", staticmethod(os.stat)))
            patches.enter_context(watch_environment(self._user_code, self._variable_read, self._walked))
            sys.meta_path.insert(0, self)
            patches.callback(lambda: sys.meta_path.remove(self) if self in sys.meta_path else None)
            _audited.append(self)
            patches.callback(_audited.remove, self)
            yield self

    def note_today(self) -> None:
        self._note("day:")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self.notice(self._sought, name, path)

    def notice(self, handler: Callable[..., None], *args: Any) -> None:
        # Taking a fingerprint reads too.
        if not getattr(self._busy, "now", False):
            self._busy.now = True
            try:
                if not self._only_user or self._is_on_behalf_of_user():
                    handler(*args)
            finally:
                self._busy.now = False

    def happened(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & os.O_ACCMODE != os.O_WRONLY and not args[2] & (os.O_TRUNC | os.O_EXCL):
                self._path("file", args[0])
        elif event in ("os.listdir", "os.scandir"):
            # The import system lists whole folders, but only the names that it seeks matter.
            if "importlib" not in _caller()[0].f_globals.get("__name__", ""):
                self._path("names", "." if args[0] is None else args[0])
        elif event in _PROGRAMS and _is_library_loading(_caller()[0], self._user_code):
            pass  # It asks what machine this is, as croniter does with `file`.
        elif args[:1] != (":memory:",):
            self.is_opaque = True

    def _sought(self, name: str, path: Any) -> None:
        for folder in sys.path if path is None else list(path):
            self._path("module", os.path.join(folder, name.rpartition(".")[2]))

    def _probe(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if args and kwargs.get("dir_fd") is None:
            self.notice(self._probed, getattr(real, "__name__", ""), args[0])
        return real(*args, **kwargs)

    def _probed(self, function: str, path: Any) -> None:
        frame, called = _caller(function)
        is_exact = called in _READS_TIMES and frame.f_code.co_filename in self._user_code
        self._path("stat" if is_exact else "probe", path)

    def _variable_read(self, name: str) -> None:
        # Airflow's options are many, and all of them are part of the cache's key.
        if not name.startswith("AIRFLOW__"):
            self.notice(self._note, f"env:{name}")

    def _walked(self, part: str) -> None:
        self.notice(self._note, f"environ:{part}")

    def _path(self, kind: str, path: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(path))
        home = self._prints.home
        if "__pycache__" in path or path.startswith((*_SYSTEM, f"{home}/logs")):
            return
        if path.startswith(f"{home}/"):
            # The sandbox is new on every run, and so are its copies of the user's folders.
            self._note(f"{kind}:<home>{path.removeprefix(home)}")
        elif path != home and os.path.join(path, "") in self._user_code:
            self._note(f"{kind}:{path}")

    def _note(self, name: str) -> None:
        if name not in self.inputs:
            try:
                self.inputs[name] = self._prints.of(name)
            except Unknowable:
                self.is_opaque = True

    def _is_on_behalf_of_user(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith(("_pytest", "pluggy")):
            if frame.f_code.co_filename in self._user_code:
                return True
            frame = frame.f_back
        return False


# The traces that are watching, after a None that marks the audit hook as installed.
_audited: list[InputTrace | None] = []


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        for trace in filter(None, _audited):
            trace.notice(trace.happened, event, args)


def joined(*traced: dict[str, str] | None) -> dict[str, str] | None:
    """The inputs of several steps together. The fingerprint that was taken first counts."""
    known = [inputs for inputs in traced if inputs is not None]
    return (
        {name: was for inputs in known[::-1] for name, was in inputs.items()}
        if len(known) == len(traced)
        else None
    )


def _caller(called: str = "") -> tuple[FrameType, str]:
    """The nearest frame outside `os` and `pathlib`, and the function of theirs that it called."""
    frame = sys._getframe()
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).partition("._")[0] in _PLUMBING:
        called = called if module in _OURS else frame.f_code.co_name
        frame = frame.f_back
    return frame, called


def _is_library_loading(frame: FrameType, user_code: UserCode) -> bool:
    while frame.f_back and frame.f_code.co_filename not in user_code:
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
