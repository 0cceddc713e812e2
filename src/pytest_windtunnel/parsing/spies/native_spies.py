"""Notice native code, which opens files and reads variables where no spy can hear.

A parse that loads any depends on all that such code might read: the project's data files, the machine's libraries,
and whatever its source, its variables and the files that it read may name.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from pytest_windtunnel.compat.audit_events import listening
from pytest_windtunnel.compat.library_patches import libraries_wrapped
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.spies.callers import module_of, outer_caller
from pytest_windtunnel.parsing.spies.fingerprints import DATA, Input
from pytest_windtunnel.parsing.spies.input_log import InputLog
from pytest_windtunnel.parsing.user_code import read_source

# Native code counts where it is loaded for the user. These open files, and so count whoever has loaded them.
_FILE_READERS = ("pyarrow", "duckdb", "polars", "lxml", "_dbm", "_gdbm")
# Where the system's loader looks for a shared library.
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH")
_LOADER_CACHE = "/etc/ld.so.cache"
_LOADER_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")

_QUOTED_PATH = re.compile(rb"""["'](\.{0,2}/[^"'\n\0]+)(?=["'])""")
_QUOTED_NAME = re.compile(rb"""["']([A-Z][A-Z0-9_]+)(?=["'])""")
# In YAML, ini and `.env` files a path needs no quotes.
_BARE_PATH = re.compile(rb"""(?<![^\s"'=])/[^\s"',\0]+""")
# Where a path's computed part begins.
_COMPUTED = re.compile(r"[{%*]")
_LARGEST_SETTINGS_FILE = 1 << 20


@contextmanager
def watch_native_code(log: InputLog) -> Iterator[None]:
    spy = _NativeSpy(log)
    opened = log.listeners({"ctypes.dlopen": spy.opened_library, "sqlite3.connect": spy.opened_sqlite})
    certificates = {
        "SSLContext.load_verify_locations": spy.load_certificates,
        "SSLContext.load_cert_chain": spy.load_certificates,
        "SSLContext.load_dh_params": spy.load_certificates,
        "SSLContext.set_default_verify_paths": spy.load_default_certificates,
    }
    with ExitStack() as patches:
        patches.enter_context(listening({**opened, "import": spy.on_import}))
        patches.enter_context(wrapped(os.path, "expanduser", spy.expanduser))
        patches.enter_context(libraries_wrapped({"ssl": certificates}))
        yield


class _NativeSpy:
    def __init__(self, log: InputLog) -> None:
        self._log = log

    def on_import(self, module: str, library: str | None, *others: object) -> None:
        # Only the import of native code names a file.
        if library and module.partition(".")[0] not in sys.stdlib_module_names:
            self._log.notice(self.opened_library, library)

    def opened_library(self, library: str | bytes | None) -> None:
        name = os.fsdecode(library or "")
        if os.sep in name:
            self._log.note_path("file", name)
        if self._log.callers.is_for_airflow():
            return
        self._log.note(DATA)
        note_system_libraries(self._log)
        if name and os.sep not in name:
            for folder in (*_loader_path(self._log), *_LOADER_FOLDERS):
                self._log.note_path("size", os.path.join(folder, name))

    def opened_sqlite(self, database: object) -> None:
        # Python 3.10 passes the name on as bytes.
        if database not in (":memory:", b":memory:"):
            if self._log.subject_of(database):
                self._log.give_up("opens a SQLite file")
        elif self._log.callers.is_asked_by_user():
            # One in memory can attach any file.
            self._log.give_up("opens a SQLite database")

    def expanduser(self, real: Callable[[object], object], path: object) -> object:
        __tracebackhide__ = True
        expanded = real(path)
        # They do this to each path on its way to native code.
        if module_of(outer_caller().frame).startswith(("pyarrow.", "polars.")):
            self._log.notice(self._log.note_path, "file", expanded)
        return expanded

    def load_certificates(
        self, real: Callable[..., object], context: object, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        given = dict(zip(("file", "other file", "password"), args, strict=False), **kwargs)
        for name, path in given.items():
            if name not in ("password", "cadata"):
                self._log.notice(self._log.note_path, "file", path)
        return real(context, *args, **kwargs)

    def load_default_certificates(self, real: Callable[[object], object], context: object) -> object:
        __tracebackhide__ = True
        self._log.notice(self._note_default_certificates)
        return real(context)

    def _note_default_certificates(self) -> None:
        if not self._log.callers.is_asked_by_user():
            return
        paths = sys.modules["ssl"].get_default_verify_paths()
        self._log.note(f"env:{paths.openssl_cafile_env}")
        self._log.note(f"env:{paths.openssl_capath_env}")
        self._log.note_path("file", os.environ.get(paths.openssl_cafile_env, paths.openssl_cafile))


def note_system_libraries(log: InputLog) -> None:
    """Notes what changes when a shared library is installed on the machine, or removed."""
    log.note_path("file", _LOADER_CACHE)
    for folder in _loader_path(log):
        log.note_path("members", folder)


def _loader_path(log: InputLog) -> list[str]:
    folders: list[str] = []
    for name in _LOADER_VARIABLES:
        folders += log.prints.environ.get(name, "").split(os.pathsep)
    return [folder for folder in folders if folder]


def has_native_code(*traced: Collection[str]) -> bool:
    """Whether this process has native code that may read files, given the inputs of what it has imported."""
    return any(DATA in inputs for inputs in traced) or any(name in sys.modules for name in _FILE_READERS)


def note_all_that_is_named(log: InputLog, sources: Iterable[str], own_values: Iterable[str]) -> None:
    """Notes the files, folders and variables that native code may have been told to read.

    `own_values` are those of the variables and Variables that the user's code has read itself.
    """
    log.note(DATA)
    in_settings = _paths_in_settings_files(log)
    own_paths = list(own_values)
    for source in map(read_source, sources):
        own_paths += map(os.fsdecode, _QUOTED_PATH.findall(source))
        for name in _QUOTED_NAME.findall(source):
            log.note(f"env:{name.decode()}")
    for path in (*_values_of_variables(log), *own_paths, *in_settings):
        if os.path.isfile(path):
            log.note_path("file", path)
    # A library's own variables name no folder of data.
    for path in own_paths:
        folder = _folder_named_by(path)
        if os.path.isdir(folder) and _is_data_outside_project(folder, log.prints.home):
            log.note_path("tree", folder)


def _values_of_variables(log: InputLog) -> list[str]:
    values = []
    for kind, subject in map(Input.named, log.inputs):
        if kind == "env" and subject in log.prints.environ:
            values.append(log.prints.environ[subject])
    return values


def _paths_in_settings_files(log: InputLog) -> list[str]:
    paths: list[str] = []
    for kind, subject in map(Input.named, log.inputs):
        if kind != "file" or subject.endswith(".py") or not os.path.isfile(subject):
            continue
        if os.path.getsize(subject) <= _LARGEST_SETTINGS_FILE:
            content = read_source(subject)
            if b"\0" not in content:
                paths += map(os.fsdecode, _BARE_PATH.findall(content))
    return paths


def _folder_named_by(path: str) -> str:
    """The path, or the folder that it starts with if the rest of it is computed."""
    computed = _COMPUTED.search(path)
    if computed:
        return os.path.dirname(path[: computed.start()])
    return path


def _is_data_outside_project(folder: str, home: str) -> bool:
    """A folder that holds so much else that it never stays the same, such as /tmp, does not count."""
    if not os.path.isabs(folder):
        return False
    real = _as_prefix(folder)
    for busy in (home, os.getcwd(), sys.prefix, os.path.expanduser("~"), "/tmp", "/dev", "/proc"):
        if _as_prefix(busy).startswith(real):
            return False
    return not real.startswith((_as_prefix(os.getcwd()), _as_prefix(home)))


def _as_prefix(folder: str) -> str:
    return os.path.join(os.path.realpath(folder), "")
