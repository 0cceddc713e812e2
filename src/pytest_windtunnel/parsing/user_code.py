"""The user's code: which files it is, their source, and its place in a stack or an exception."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import site
import sys
import sysconfig
import threading
import traceback
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from pytest_windtunnel.parsing.records import Failure, Frame, Location

_LONGEST_MESSAGE = 4000
_Place = tuple[str, int]
# Errors about one path, which the cache has seen the file ask for.
_ABOUT_A_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)


class UserCode:
    """Everything but the standard library and installed packages. An editable install is the user's."""

    def __init__(self, folders: Iterable[str]) -> None:
        paths = sysconfig.get_paths()
        libraries = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
        libraries |= {*site.getsitepackages(), site.getusersitepackages()}
        libraries |= {path for path in sys.path if path.endswith(("site-packages", "dist-packages"))}
        libraries.add(os.path.dirname(os.path.dirname(__file__)))
        # The longest prefix decides: a virtualenv may lie in the project, and Dags in a package.
        owners = {os.path.join(path, ""): False for path in libraries}
        owners |= {os.path.join(path, ""): True for path in folders}
        self._owners = sorted(owners.items(), key=lambda pair: -len(pair[0]))
        self._known: dict[str, bool] = {}

    def __contains__(self, path: str) -> bool:
        if path not in self._known:
            owner = next((mine for prefix, mine in self._owners if f"{path}/".startswith(prefix)), None)
            self._known[path] = os.path.isabs(path) if owner is None else owner
        return self._known[path]

    def modules(self, names: Iterable[str]) -> dict[str, str]:
        """The files of those loaded modules that are the user's, by module name."""
        files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names}
        return {name: file for name, file in files.items() if isinstance(file, str) and file in self}


def read_source(path: str) -> bytes:
    """A file, or a member of a zip. One that cannot be read is empty: its import reports the cause."""
    try:
        if archive := not os.path.exists(path) and next(filter(Path.is_file, Path(path).parents), None):
            return zipfile.Path(archive, os.path.relpath(path, archive)).read_bytes()
        return Path(path).read_bytes()
    except (OSError, KeyError, zipfile.BadZipFile):
        return b""


def parse_source(source: bytes | str) -> ast.Module:
    """Source that does not compile gives an empty module: its import reports the cause."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])


# Children inherit what the fork server has parsed. Nobody changes a tree.
shared_tree = functools.lru_cache(maxsize=512)(parse_source)


def forget_module(name: str) -> ModuleType:
    """The next import of it runs it again."""
    module = sys.modules.pop(name)
    parent, _, child = name.rpartition(".")
    if getattr(sys.modules.get(parent), "__dict__", {}).get(child) is module:
        delattr(sys.modules[parent], child)
    return module


def modules_after(newest: str) -> list[str]:
    """Those that finished loading after `newest`, in that order."""
    # Copying sys.modules beforehand would touch, and so copy, a thousand of the fork server's pages.
    return [*takewhile(newest.__ne__, reversed(sys.modules))][::-1]


class Locator:
    """Places things relative to the Dag file that is being parsed."""

    def __init__(self, path: str, user_code: UserCode) -> None:
        self.path = path
        self.user_code = user_code
        self._members = path + os.sep

    def in_file(self, path: str) -> bool:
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
        return self.locate([(f.f_code.co_filename, f.f_lineno) for f in self.stack()], outermost=outermost)

    def maker_of(self, made: object) -> Location:
        """The line that is making `made`, outside its own constructors."""
        places, frame = [], sys._getframe().f_back
        while frame:
            code = frame.f_code
            if code.co_filename in self.user_code and not (
                code.co_name == "__init__" and frame.f_locals.get("self") is made
            ):
                places.append((code.co_filename, frame.f_lineno))
                if self.in_file(code.co_filename):
                    return self.locate(places)
            frame = frame.f_back
        return Location(self.path)

    def function(self, code: CodeType) -> Location:
        """Where a function is defined. One from a helper is placed at the line that is calling it."""
        defined = Location(code.co_filename, code.co_firstlineno)
        if self.in_file(code.co_filename):
            return defined
        here = self.here()
        return Location(here.path, here.line, defined if code.co_filename in self.user_code else here.via)

    def locate(self, places: Sequence[_Place], *, outermost: bool = False) -> Location:
        """From (file, line) pairs, innermost first. `outermost` looks past the file's own helper functions."""
        mine = [place for place in places if place[0] in self.user_code]
        index = next((index for index, place in enumerate(places) if self.in_file(place[0])), None)
        if index is None:
            return Location(self.path, None, Location(*mine[0]) if mine else None)
        while outermost and index + 1 < len(places) and self.in_file(places[index + 1][0]):
            index += 1
        return Location(*places[index], None if not mine or mine[0] == places[index] else Location(*mine[0]))

    def failure(self, error: BaseException, at: Location | None = None, dag_id: str | None = None) -> Failure:
        """`at` is the place to give when no frame lies in the Dag file."""
        chain = list(_chain(error))
        frames = self._frames(error) or next(filter(None, map(self._frames, chain)), [])
        location = self.locate([(frame.path, frame.line) for frame in reversed(frames)])
        if at and location.line is None:
            location = Location(at.path, at.line, location.via or at.via)
        message = _describe(error)
        cause = chain[-1]
        if cause is not error and str(cause) not in message:
            # On the first line, which is all that a summary shows.
            first, newline, rest = message.partition("\n")
            message = f"{first} (caused by {_describe(cause)}){newline}{rest}"
        # A library that looks for an optional module on its way to another error misses nothing.
        missing = cause if isinstance(error, ImportError) or self._frames(cause) else error
        missing = error if isinstance(error, ModuleNotFoundError) and error.name else missing
        return Failure(
            location=location,
            kind=type(error).__name__,
            message=message,
            frames=tuple(frames[-12:]),
            dag_id=dag_id,
            missing_module=missing.name if isinstance(missing, ModuleNotFoundError) else None,
            may_be_the_machines=any(map(_may_be_the_machines, chain)),
        )

    def _frames(self, error: BaseException) -> list[Frame]:
        frames = [
            Frame(path, line, frame.f_code.co_name, linecache.getline(path, line, frame.f_globals).strip())
            for frame, line in traceback.walk_tb(error.__traceback__)
            if (path := frame.f_code.co_filename) in self.user_code
        ]
        if isinstance(error, SyntaxError) and error.filename and error.filename in self.user_code:
            frames.append(Frame(error.filename, error.lineno or 1, "<module>", (error.text or "").strip()))
        return frames


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error:
            yield error
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _may_be_the_machines(error: BaseException) -> bool:
    """Whether the error may come from the machine's state: its memory, disk, limits or system libraries."""
    if isinstance(error, _ABOUT_A_PATH) and error.filename:
        return False
    if isinstance(error, OSError):
        # Libraries derive errors of their own from it, such as Jinja's for a missing template.
        return error.errno is not None or type(error) is OSError
    if isinstance(error, ImportError):
        return (error.path or "").endswith(tuple(EXTENSION_SUFFIXES))
    return isinstance(error, MemoryError | SystemError) or "can't start new thread" in repr(error.args[:1])


def _describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        text = f"{type(error).__name__}: {error.msg}"
    elif type(error).__module__.startswith("jsonschema"):
        # Its full text quotes the whole schema and the whole Dag.
        where = ".".join(map(str, getattr(error, "absolute_path", ())))
        text = f"{type(error).__name__}: {where}: {getattr(error, 'message', '')}"
    elif len(error.args) > 1 and type(error.args[1]).__module__.startswith("attr"):
        # attrs adds the whole definition of the field.
        text = f"{type(error).__name__}: {error.args[0]}"
    else:
        qualified = "".join(traceback.format_exception_only(type(error), error)).strip()
        text = type(error).__name__ + qualified.partition(type(error).__name__)[2]
    text = re.sub(r" at 0x[0-9a-f]{6,}", "", text)
    # Cut between words, since half of a secret would no longer be recognised and masked.
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE].rsplit(None, 1)[0] + " [cut]"
