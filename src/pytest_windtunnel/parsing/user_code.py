"""The user's code: which files it is, their source, and its place in a stack or an exception."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import site
import sys
import sysconfig
import threading
import traceback
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_windtunnel.parsing import error_text
from pytest_windtunnel.parsing.records import Failure, Frame, Location

# A failure keeps so many of the user's innermost frames.
_MOST_FRAMES = 12


class CodeLine(NamedTuple):
    """A line of a file."""

    path: str
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> CodeLine:
        return cls(frame.f_code.co_filename, frame.f_lineno)


class UserCode:
    """Everything but the standard library and installed packages. An editable install is the user's."""

    def __init__(self, folders: Iterable[str]) -> None:
        """`folders` are the user's wherever they lie."""
        # For each folder, whether what lies in it is the user's.
        self._owners = dict.fromkeys(map(_as_prefix, _library_folders()), False)
        self._owners |= dict.fromkeys(map(_as_prefix, folders), True)
        # The longest prefix decides: a virtualenv may lie in the project, and Dags in a package.
        self._prefixes = sorted(self._owners, key=len, reverse=True)
        self._known: dict[str, bool] = {}

    def __contains__(self, path: str) -> bool:
        if path not in self._known:
            self._known[path] = self._is_the_users(path)
        return self._known[path]

    def _is_the_users(self, path: str) -> bool:
        as_folder = f"{path}/"
        for prefix in self._prefixes:
            if as_folder.startswith(prefix):
                return self._owners[prefix]
        # Code that comes from no file has a name such as "<string>".
        return os.path.isabs(path)

    def modules(self, names: Iterable[str]) -> dict[str, str]:
        """The files of those loaded modules that are the user's, by module name."""
        files = {name: module_variables(sys.modules[name]).get("__file__") for name in names}
        return {name: file for name, file in files.items() if isinstance(file, str) and file in self}


def module_variables(module: object) -> dict[str, Any]:
    """A module's variables. Reading them this way does not make a lazy module load."""
    if issubclass(type(module), ModuleType):
        return ModuleType.__getattribute__(module, "__dict__")
    return {}


def read_source(path: str) -> bytes:
    """A file, or a member of a zip. One that cannot be read is empty: its import reports the cause."""
    try:
        archive = _archive_around(path)
        if archive:
            return zipfile.Path(archive, os.path.relpath(path, archive)).read_bytes()
        return Path(path).read_bytes()
    except (OSError, KeyError, zipfile.BadZipFile):
        return b""


def _archive_around(path: str) -> Path | None:
    """The file that a path leads into, as `dags.zip/orders.py` does."""
    if os.path.exists(path):
        return None
    return next(filter(Path.is_file, Path(path).parents), None)


def parse_source(source: bytes | str) -> ast.Module:
    """The syntax tree. Source that does not compile gives an empty one, since its import reports the cause."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])


# Children inherit what the fork server has parsed. Nobody changes a tree.
shared_tree = functools.lru_cache(maxsize=512)(parse_source)


def forget_module(name: str) -> ModuleType:
    """Removes a module from the import system, so that the next import runs it again."""
    module = sys.modules.pop(name)
    parent, _, child = name.rpartition(".")
    if getattr(sys.modules.get(parent), "__dict__", {}).get(child) is module:
        delattr(sys.modules[parent], child)
    return module


def modules_after(newest: str) -> list[str]:
    """The modules that finished loading after `newest`, in that order."""
    # Copying sys.modules beforehand would touch, and so copy, a thousand of the fork server's pages.
    later = list(takewhile(lambda name: name != newest, reversed(sys.modules)))
    later.reverse()
    return later


def _library_folders() -> set[str]:
    """The folders of the standard library, of installed packages and of this package."""
    paths = sysconfig.get_paths()
    folders = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    folders.update(site.getsitepackages())
    folders.add(site.getusersitepackages())
    folders.update(path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    folders.add(os.path.dirname(os.path.dirname(__file__)))
    return folders


def _as_prefix(folder: str) -> str:
    return os.path.join(folder, "")


class Locator:
    """Finds the line of the Dag file that is being parsed to which a call, an object or an error belongs."""

    def __init__(self, path: str, user_code: UserCode) -> None:
        self.path = path
        self.user_code = user_code
        self._members = path + os.sep

    def in_file(self, path: str) -> bool:
        """Whether the path is the Dag file, or a member of it if that is a zip."""
        return path == self.path or path.startswith(self._members)

    def stack(self) -> list[FrameType]:
        """The caller's frames, innermost first, up to the outermost one in the Dag file."""
        frames = list(_walk(sys._getframe(1)))
        if not any(self.in_file(frame.f_code.co_filename) for frame in frames):
            # A worker thread acts for whichever line the main thread is waiting on.
            frames += _walk(sys._current_frames().get(threading.main_thread().ident or 0))
        while frames and not self.in_file(frames[-1].f_code.co_filename):
            frames.pop()
        return frames

    def here(self, *, outermost: bool = False) -> Location:
        """The line that is running now."""
        return self.locate([CodeLine.of(frame) for frame in self.stack()], outermost=outermost)

    def maker_of(self, made: object) -> Location:
        """The line that is making `made`, outside its own constructors."""
        places = []
        for frame in _walk(sys._getframe(1)):
            path = frame.f_code.co_filename
            if path not in self.user_code or _is_constructing(frame, made):
                continue
            places.append(CodeLine.of(frame))
            if self.in_file(path):
                return self.locate(places)
        return Location(self.path)

    def function(self, code: CodeType) -> Location:
        """Where a function is defined. One from a helper is placed at the line that is calling it."""
        defined = Location(code.co_filename, code.co_firstlineno)
        if self.in_file(code.co_filename):
            return defined
        if code.co_filename in self.user_code:
            return replace(self.here(), via=defined)
        return self.here()

    def locate(self, stack: Sequence[tuple[str, int]], *, outermost: bool = False) -> Location:
        """The Dag file's line in a stack, innermost first, and the line of a helper that it leads to.

        `outermost` looks past the functions of the Dag file itself, to the line that called them.
        """
        in_file = self._line_in_file(stack, outermost)
        innermost = next((CodeLine(path, line) for path, line in stack if path in self.user_code), None)
        via = None
        if innermost and innermost != in_file:
            via = Location(innermost.path, innermost.line)
        if not in_file:
            return Location(self.path, None, via)
        return Location(in_file.path, in_file.line, via)

    def _line_in_file(self, stack: Sequence[tuple[str, int]], outermost: bool) -> CodeLine | None:
        found = None
        for path, line in stack:
            if self.in_file(path):
                found = CodeLine(path, line)
                if not outermost:
                    break
            elif found:
                break
        return found

    def failure(self, error: BaseException, at: Location | None = None, dag_id: str | None = None) -> Failure:
        """The record of an error. `at` is the place to give when no frame lies in the Dag file."""
        chain = error_text.chain_of(error)
        cause = chain[-1]
        frames = self._first_frames(chain)
        location = self.locate([CodeLine(frame.path, frame.line) for frame in reversed(frames)])
        if at and location.line is None:
            location = Location(at.path, at.line, location.via or at.via)
        missing = error_text.missing_module(error, cause, is_cause_the_users=bool(self._frames(cause)))
        return Failure(
            location=location,
            kind=type(error).__name__,
            message=error_text.message_with_cause(error, cause),
            frames=tuple(frames[-_MOST_FRAMES:]),
            dag_id=dag_id,
            missing_module=missing,
            may_be_the_machines=any(map(error_text.may_be_the_machines, chain)),
        )

    def _first_frames(self, chain: Iterable[BaseException]) -> list[Frame]:
        """The user's frames of the first error that has any."""
        for error in chain:
            frames = self._frames(error)
            if frames:
                return frames
        return []

    def _frames(self, error: BaseException) -> list[Frame]:
        frames = []
        for frame, line in traceback.walk_tb(error.__traceback__):
            path = frame.f_code.co_filename
            if path in self.user_code:
                source = linecache.getline(path, line, frame.f_globals)
                frames.append(Frame(path, line, frame.f_code.co_name, source.strip()))
        if isinstance(error, SyntaxError) and error.filename and error.filename in self.user_code:
            frames.append(Frame(error.filename, error.lineno or 1, "<module>", (error.text or "").strip()))
        return frames


def _is_constructing(frame: FrameType, made: object) -> bool:
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is made


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
