"""Large files of the team's stand in the sandbox's home as links, until something might write through one.

Reading a link costs nothing, and deleting or moving one leaves the original alone. Before anything else, the link
becomes a copy. Python says when it is about to change a file. A program does not, so every link is copied before
one starts. Nor does native code, so a link is also copied when its path is among a task's arguments.
`fixtures.overwrites` looks after a path that a test's code builds for itself.
"""

from __future__ import annotations

import os
import posix
import shutil
import stat
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import FrameType

from pytest_windtunnel.compat.audit_events import Listener, listening
from pytest_windtunnel.compat.library_patches import libraries_wrapped
from pytest_windtunnel.compat.patching import wrapped

# Our links spell the root this way. That tells one from a test's own link, wherever it is moved.
_SIGN = "/./././."
_HAS_LINKS = ".has-links"
_CHANGES = ("chmod", "chown", "link", "rename", "setxattr", "removexattr", "truncate", "utime")
_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "ctypes.dlopen")
# Their programs have no business in the home.
_HARMLESS_STARTERS = ("platform", "ctypes.util", "uuid", "execnet.", "pytest_windtunnel.")
# These only pass on another's call.
_GO_BETWEENS = (
    "pytest_windtunnel.compat.",
    "pytest_windtunnel.parsing.spies.",
    "pytest_windtunnel.running.guard.",
    __name__,
)
# They hand each path to `os.path.expanduser`, and then to native code that may write there.
_EXPANDING_WRITERS = ("pyarrow.", "polars.")


@dataclass
class _Original:
    """A file of the team's as we last saw it, and the places of the home's links to it."""

    path: str
    status: os.stat_result
    places: set[str] = field(default_factory=set)


_protected_homes: set[str] = set()
# By inode.
_originals: dict[int, _Original] = {}


def has_links(home: Path) -> bool:
    return (home / _HAS_LINKS).exists()


def announce_links(home: Path) -> None:
    """Tells a new interpreter, which inherits no protection, that it needs one."""
    (home / _HAS_LINKS).touch()


def link(original: str, place: str) -> None:
    os.symlink(_SIGN + original, place)


def watch(original: str, status: os.stat_result, place: str) -> None:
    """Remembers a link of the home, to copy it before its original changes, or else to tell of that change."""
    known = _originals.setdefault(status.st_ino, _Original(original, status))
    known.path = original
    known.status = status
    known.places.add(place)


def count() -> int:
    """How many files the home has linked to."""
    return len(_originals)


def take_overwritten() -> list[str]:
    """The originals that have changed in place behind a link, since they were linked or last taken."""
    overwritten = []
    for original in _originals.values():
        with suppress(OSError):
            status = posix.stat(original.path)
            if not _is_overwritten(original.status, status):
                continue
            original.status = status
            if any(map(is_link, original.places)):
                overwritten.append(original.path)
    return overwritten


def _is_overwritten(before: os.stat_result, after: os.stat_result) -> bool:
    """Whether the same file has new content. git and most editors put a new file in its place."""
    if after.st_ino != before.st_ino:
        return False
    return after.st_mtime_ns != before.st_mtime_ns or after.st_size != before.st_size


def _copy_those_below(top: str) -> None:
    """Copies each link in the folder. One for which there is no room is removed, with a warning."""
    for folder, _, names in os.walk(top):
        for name in names:
            place = os.path.join(folder, name)
            if is_link(place):
                copy_or_leave_out(place)


def copy_those_named_in(value: object) -> None:
    """Copies each link whose path is in the value: a path, a command or a query, or a list or dict of such."""
    if not _protected_homes:
        return
    if type(value) is dict:
        value = list(value.values())
    if type(value) is list or type(value) is tuple:
        for member in value:
            copy_those_named_in(member)
    elif isinstance(value, str | PurePath) and any(home in str(value) for home in _protected_homes):
        for original in _originals.values():
            for place in original.places:
                if place in str(value) and is_link(place):
                    _replace_with_copy(place)


@contextmanager
def links_protected(home: Path) -> Iterator[None]:
    """Keeps this process, and those that are forked from it, from writing through the home's links."""
    if str(home) in _protected_homes:
        yield
        return
    protector = _Protector(str(home))
    native = {
        "duckdb": {"connect": protector.open_database},
        "h5py": {"File.__init__": protector.open_database},
        "tables": {"File.__init__": protector.open_database},
    }
    with ExitStack() as patches:
        _protected_homes.add(str(home))
        patches.callback(_protected_homes.discard, str(home))
        patches.enter_context(listening(protector.listeners()))
        patches.enter_context(wrapped(os, "lstat", protector.lstat))
        patches.enter_context(wrapped(os.path, "expanduser", protector.expanduser))
        patches.enter_context(libraries_wrapped(native))
        yield


class _Protector:
    def __init__(self, home: str) -> None:
        self._home = home

    def listeners(self) -> dict[str, Listener]:
        listeners: dict[str, Listener] = {"open": self._before_open, "sqlite3.connect": self._before_sqlite}
        for name in _CHANGES:
            listeners[f"os.{name}"] = self._before_change
        for event in _PROGRAM_EVENTS:
            listeners[event] = self._before_program
        return listeners

    def lstat(self, real: Callable[..., os.stat_result], path: str, **kwargs: int | None) -> os.stat_result:
        """Shows a link as the file that it stands for, so that `Path.resolve` stays in the sandbox."""
        __tracebackhide__ = True
        status = real(path, **kwargs)
        if stat.S_ISLNK(status.st_mode) and kwargs.get("dir_fd") is None and is_link(os.fsdecode(path)):
            with suppress(OSError):
                return posix.stat(path)
        return status

    def expanduser(self, real: Callable[[object], object], path: object) -> object:
        __tracebackhide__ = True
        expanded = real(path)
        if _module_of(_caller_frames()[0]).startswith(_EXPANDING_WRITERS):
            self._before_change(expanded)
            if isinstance(expanded, str) and Path(os.path.abspath(expanded)).is_relative_to(self._home):
                _copy_those_below(expanded)
        return expanded

    def open_database(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        for argument in (*args, *kwargs.values()):
            self._before_change(argument)
        return real(*args, **kwargs)

    def _before_open(self, path: object, mode: str | None, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._before_change(path)

    def _before_sqlite(self, database: str | bytes) -> None:
        self._before_change(os.fsdecode(database).removeprefix("file:").partition("?")[0])

    def _before_change(self, path: object, *others: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        # A link of the test's own may lead to ours, where `realpath` stops.
        place = os.fsdecode(path)
        if _link_text(place):
            place = os.path.realpath(place)
        if is_link(place):
            _replace_with_copy(place)
        else:
            _copy_links_to(place)

    def _before_program(self, *arguments: object) -> None:
        if _is_started_for_the_project():
            _copy_those_below(self._home)


def _copy_links_to(original: str) -> None:
    """A test may change an original on purpose. The sandbox keeps what the file held, as it does for a small one."""
    with suppress(OSError, ValueError):
        known = _originals.get(posix.stat(original).st_ino)
        if not known:
            return
        for place in known.places:
            if is_link(place) and os.path.samefile(place, original):
                _replace_with_copy(place)


def is_link(path: str) -> bool:
    """Whether the path is one of our links."""
    return _link_text(path).startswith(_SIGN)


def _link_text(path: str) -> str:
    """Empty for anything but a link."""
    try:
        return posix.readlink(path)
    except (OSError, ValueError):
        return ""


def _replace_with_copy(place: str) -> None:
    """Another process may be reading the link, or doing the same."""
    draft = f"{place}.{os.getpid()}.tmp"
    try:
        shutil.copy2(place, draft)
        os.replace(draft, place)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def copy_or_leave_out(place: str) -> None:
    """Replaces the link with a copy, or if that fails, removes it and warns."""
    try:
        _replace_with_copy(place)
    except OSError as error:
        with suppress(FileNotFoundError):
            os.unlink(place)
        warnings.warn(
            f"{place} is left out of the sandbox: something may write to it, and copying it failed: "
            f"{error.strerror}. airflow_home chooses another place for the sandbox.",
            stacklevel=1,
        )


def _is_started_for_the_project() -> bool:
    """Whether a program, or a C library, is for a test or a Dag file, and not for a library that is being imported."""
    for frame in _caller_frames():
        module = _module_of(frame)
        if module.startswith(_HARMLESS_STARTERS):
            return False
        is_installed = "-packages/" in frame.f_code.co_filename
        if not is_installed and module.partition(".")[0] not in sys.stdlib_module_names:
            return True
        if frame.f_code.co_name == "<module>":
            return False
        if module.startswith("airflow."):
            return True
    return True


def _caller_frames() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if not _module_of(frame).startswith(_GO_BETWEENS)]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
