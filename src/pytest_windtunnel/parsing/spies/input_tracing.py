"""Notice what running code reads from outside, and take a fingerprint of each such input."""

from __future__ import annotations

import os
import pathlib
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.parsing.records import Location, Miss
from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.spies.fingerprints import DATA, SITE, Fingerprints, Unknowable
from pytest_windtunnel.parsing.user_code import UserCode, is_library_loading, outer_caller, read_source

_PROGRAMS = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.forkpty",
}
# Whether each of these succeeds rests on the paths among its first two arguments.
_CHANGES = {
    f"os.{name}"
    for name in (
        "mkdir",
        "rmdir",
        "remove",
        "rename",
        "link",
        "symlink",
        "chdir",
        "chmod",
        "truncate",
        "utime",
    )
}
_LISTINGS = {"os.listdir", "os.scandir"}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_EVENTS = {
    "open",
    "import",
    "ctypes.dlopen",
    "sqlite3.connect",
    "socket.connect",
    *_LISTINGS,
    *_TEMPORARY,
    *_CHANGES,
    *_PROGRAMS,
}
# They list whole folders, but only the names that they seek matter.
_IMPORTERS = ("_frozen_importlib", "importlib._bootstrap", "importlib.metadata", "importlib_metadata")
_READS_TIMES = {"stat", "lstat", "getmtime", "getctime", "getatime"}
_SYSTEM = ("/proc/", "/sys/", "/dev/fd", "/dev/null", "/dev/tty", "/dev/stdout", "/dev/stderr")
_PATHS = re.compile(rb"""["'](\.{0,2}/[^"'\n\0]+)(?=["'])""")
# Native code counts where it is loaded for the user. These open files, and so count whoever has loaded them.
_FILE_READERS = ("pyarrow", "duckdb", "polars", "lxml")


class InputTrace:
    """The inputs that code reads within `watching()`, each with a fingerprint that is taken before the read."""

    def __init__(self, user_code: UserCode, environ: Mapping[str, str], *, only_user: bool = False) -> None:
        """`environ` is the environment that the parse starts with. `only_user` leaves out pytest's own reads."""
        self._user_code, self._prints, self._only_user = user_code, Fingerprints(environ), only_user
        self.inputs: dict[str, str] = {}
        # The file and line of the user's that first read each input.
        self.read_at: dict[str, tuple[str, int]] = {}
        # The first thing that the code did whose answer the next run cannot check.
        self.unrepeatable: Miss | None = None
        self._appended: set[str] = set()
        # The variables that the user's code has read itself.
        self._own_variables: set[str] = set()
        self._temporary: tuple[str, ...] = ()
        self._busy = threading.local()

    @property
    def checkable(self) -> dict[str, str] | None:
        return None if self.unrepeatable else self.inputs

    @contextmanager
    def watching(self) -> Iterator[InputTrace]:
        if not _audited:
            # An audit hook cannot be removed, so one serves every trace.
            _audited.append(None)
            sys.addaudithook(_audit)
        with ExitStack() as patches:
            for name in ("stat", "lstat", "access", "readlink"):
                real = getattr(os, name)
                patches.enter_context(wrapped(os, name, self._probe))
                for abilities in (
                    os.supports_dir_fd,
                    os.supports_fd,
                    os.supports_follow_symlinks,
                    os.supports_effective_ids,
                ):
                    abilities.update([getattr(os, name)] if real in abilities else [])
            patches.enter_context(wrapped(os.DirEntry, "stat", self._probe))
            patches.enter_context(wrapped(os.path, "expanduser", self._expand))
            if sys.version_info < (3, 11):
                patches.enter_context(replaced(pathlib._NormalAccessor, "stat", staticmethod(os.stat)))
            patches.enter_context(watch_environment(self._user_code, self._variable_read, self._walked))
            sys.meta_path.insert(0, self)
            patches.callback(lambda: sys.meta_path.remove(self) if self in sys.meta_path else None)
            _audited.append(self)
            patches.callback(_audited.remove, self)
            yield self

    def note_today(self) -> None:
        self.notice(self._note, "day:")

    def note_native_reads(
        self, sources: Iterable[str], values: Collection[str], preloaded: Mapping[str, str]
    ) -> None:
        """Native code opens files unseen: the project's, or those that the source, a variable or a Variable names."""
        if DATA in self.inputs or DATA in preloaded or any(name in sys.modules for name in _FILE_READERS):
            self.notice(self._named, sources, values)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self.notice(self._sought, name, path)

    def notice(self, handler: Callable[..., None], *args: Any) -> None:
        # Taking a fingerprint reads too.
        if not getattr(self._busy, "now", False):
            self._busy.now = True
            try:
                if not self._only_user or self._place():
                    handler(*args)
            finally:
                self._busy.now = False

    def happened(self, event: str, args: tuple[Any, ...]) -> None:
        frame = outer_caller()[0]
        module = _module(frame)
        if event in _TEMPORARY:
            # Its name is new each time, and all that it holds comes from the traced code.
            self._temporary += (os.fsdecode(args[0]),)
            self._path("write", os.path.join(os.path.dirname(self._temporary[-1]), "tmp"))
        elif module == "tempfile":
            pass
        elif event == "open" and args[1] and os.path.isdir(args[0]):
            # Only `os.open`, which names no mode, can open a folder. Libraries try those of `sys.path` as zip files.
            self._path("probe", args[0])
        elif event == "open":
            self._opened(args[0], args[2])
        elif event in _LISTINGS:
            if not module.startswith(_IMPORTERS):
                # The order of a listing differs between checkouts, and means nothing to Airflow.
                self._path("members" if _is_airflow(module) else "names", "." if args[0] is None else args[0])
        elif event in _CHANGES:
            # The first argument of symlink is only the link's text.
            for path in args[event == "os.symlink" : 2]:
                self._path("probe", path)
                self._path("write", path)
        elif event in ("import", "ctypes.dlopen"):
            self._loaded(args[0] if event == "import" else "", args[event == "import"])
        elif event in _PROGRAMS:
            # A library that is loading asks what machine this is, as croniter does with `file`.
            if not is_library_loading(frame, self._user_code):
                self._give_up("runs a program")
        elif event == "socket.connect":
            # A Dag file's connections have spies of their own, which hear C drivers too.
            if self._only_user:
                self._give_up("uses the network")
        elif args[0] != ":memory:" and self._subject(args[0]):
            self._give_up("opens a SQLite file")

    def _opened(self, path: Any, flags: int) -> None:
        mode = flags & os.O_ACCMODE
        if flags & os.O_EXCL:
            self._path("probe", path)
        if mode != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
            if self._subject(path) in self._appended:
                self._give_up("reads a file that it adds to")
            self._path("file", path)
        if mode != os.O_RDONLY and (subject := self._subject(path)):
            self._note(f"write:{subject}")
            self._appended.update([subject] if flags & os.O_APPEND else [])

    def _loaded(self, module: str, library: Any) -> None:
        if module.partition(".")[0] in sys.stdlib_module_names:
            return
        if library and os.sep in os.fsdecode(library):
            self._path("file", library)
        if not self._is_for_airflow():
            self._note(DATA)

    def _named(self, sources: Iterable[str], values: Collection[str]) -> None:
        self._note(DATA)
        variables = [self._variable(name[4:]) for name in self.inputs if name.startswith("env:")]
        texts = [os.fsdecode(text) for source in sources for text in _PATHS.findall(read_source(source))]
        for path in filter(os.path.isfile, (*variables, *texts)):
            self._path("file", path)
        # A library's own variables name no folder of data.
        for text in (*map(self._variable, self._own_variables), *texts):
            # The rest of the name may be computed.
            start, *rest = re.split(r"[{%*]", text)
            if os.path.isdir(folder := os.path.dirname(start) if rest else start) and self._is_outside(
                folder
            ):
                self._path("tree", folder)
        if any(os.path.exists(value) and self._is_outside(value) for value in values):
            # An entry would have to name it.
            self._give_up("uses native code, and a Variable that names a path outside the project")

    def _variable(self, name: str) -> str:
        return self._prints.environ.get(name, "")

    def _is_outside(self, path: str) -> bool:
        """Of the project. A folder that holds so much else that it never stays the same does not count."""
        real, project = (os.path.join(os.path.realpath(name), "") for name in (path, os.getcwd()))
        shared = (self._prints.home, project, sys.prefix, os.path.expanduser("~"), "/tmp", "/dev", "/proc")
        is_above = any(os.path.join(os.path.realpath(name), "").startswith(real) for name in shared)
        return (
            os.path.isabs(path) and not is_above and not real.startswith((project, f"{self._prints.home}/"))
        )

    def _sought(self, name: str, path: Any) -> None:
        for folder in sys.path if path is None else list(path):
            self._path("module", stem := os.path.join(folder, name.rpartition(".")[2]))
            if SITE.match(stem) and not self._is_for_airflow():
                self._note(f"edits:{stem if os.path.isdir(stem) else folder}")
            elif SITE.match(stem):
                # These are over a thousand, so only the module itself counts.
                for file in filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py")):
                    self._note(f"edits:{file}")

    def _expand(self, real: Callable[..., Any], path: Any) -> Any:
        __tracebackhide__ = True
        expanded = real(path)
        # pyarrow does this to each path on its way to native code.
        if _module(outer_caller()[0]).startswith("pyarrow."):
            self.notice(self._path, "file", expanded)
        return expanded

    def _probe(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs.get("dir_fd") is None:
            self.notice(
                self._probed, getattr(real, "__name__", "stat"), args[0] if args else kwargs.get("path")
            )
        return real(*args, **kwargs)

    def _probed(self, function: str, path: Any) -> None:
        frame, called = outer_caller(function)
        if called in _READS_TIMES and frame.f_code.co_filename in self._user_code:
            self._path("stat", path)
        else:
            self._path("size" if called in ("stat", "getsize") else "probe", path)

    def _variable_read(self, name: str) -> None:
        # Airflow's options are many, and all of them are part of the cache's key.
        if not name.startswith("AIRFLOW__"):
            self.notice(self._note, f"env:{name}")
            self._own_variables.update(
                [name] if outer_caller()[0].f_code.co_filename in self._user_code else []
            )

    def _walked(self, part: str) -> None:
        self.notice(self._note, f"environ:{part}")

    def _path(self, kind: str, path: Any) -> None:
        if subject := self._subject(path):
            self._note(f"{kind}:{subject}")

    def _subject(self, path: Any) -> str | None:
        """The path as an input names it, unless what lies there cannot differ between runs."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        given, home = os.fsdecode(path), self._prints.home
        path = plain = os.path.abspath(given)
        if os.pardir in given.split(os.sep):
            # After a link, `..` leads to the parent of its target.
            path = given if os.path.isabs(given) else os.path.join(os.getcwd(), given)
            plain = os.path.realpath(path)
        # The sandbox's logs and each child's own database start empty.
        ours = f"{home}/logs", f"{home}/parse-"
        if "__pycache__" in plain or plain.startswith((*_SYSTEM, *self._temporary, *ours)):
            return None
        if path.startswith(f"{home}/"):
            # The sandbox is new on every run, and so are its copies of the user's folders.
            return f"<home>{path.removeprefix(home)}"
        return path if plain != home and plain in self._user_code else None

    def _note(self, name: str) -> None:
        if name not in self.inputs:
            try:
                self.inputs[name] = "" if name == DATA else self._prints.of(name)
            except Unknowable:
                self._give_up("reads something too large to compare, or no regular file")
            if place := self._place():
                self.read_at[name] = place
            elif name.startswith("env"):
                # A library that is imported ahead has no line of the user's above it.
                frame = outer_caller()[0]
                self.read_at[name] = frame.f_code.co_filename, frame.f_lineno

    def _give_up(self, reason: str) -> None:
        place = self._place()
        self.unrepeatable = self.unrepeatable or Miss(reason, location=Location(*place) if place else None)

    def _is_for_airflow(self) -> bool:
        """Whether Airflow's core does this for itself, and not the user's code or a library of theirs."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename not in self._user_code:
            if _is_airflow(_module(frame)):
                return True
            frame = frame.f_back
        return False

    def _place(self) -> tuple[str, int] | None:
        """The line of the user's on whose behalf this runs."""
        frame: FrameType | None = sys._getframe()
        while frame and not _module(frame).startswith(("_pytest", "pluggy")):
            if frame.f_code.co_filename in self._user_code:
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return None


# The traces that are watching, after a None that marks the audit hook as installed.
_audited: list[InputTrace | None] = []


@contextmanager
def untraced() -> Iterator[None]:
    """For this package's own work in the middle of a parse."""
    with ExitStack() as patches:
        for trace in filter(None, _audited):
            patches.enter_context(replaced(trace, "notice", lambda *args: None))
        yield


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # Only the import of native code names a file.
    if event in _EVENTS and (event != "import" or args[1]):
        for trace in filter(None, _audited):
            trace.notice(trace.happened, event, args)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_airflow(module: str) -> bool:
    return module.partition(".")[0] == "airflow" and not module.startswith("airflow.providers.")


def joined(*traced: dict[str, str] | None) -> dict[str, str] | None:
    """The inputs of several steps together. The fingerprint that was taken first counts."""
    known = [inputs for inputs in traced if inputs is not None]
    return (
        {name: was for inputs in known[::-1] for name, was in inputs.items()}
        if len(known) == len(traced)
        else None
    )
