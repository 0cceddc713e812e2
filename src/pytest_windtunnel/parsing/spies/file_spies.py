"""Notice the files and folders that running code opens, lists, probes or changes."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pytest_windtunnel.compat.audit_events import Listener, listening
from pytest_windtunnel.compat.patching import pathlib_patched_too, wrapped
from pytest_windtunnel.parsing.spies.callers import is_airflows_core, module_of, outer_caller
from pytest_windtunnel.parsing.spies.fingerprints import SITE
from pytest_windtunnel.parsing.spies.input_log import KERNEL_FOLDERS, InputLog

# These raise no audit event.
_PROBES = ("stat", "lstat", "access", "readlink")
# Whether each of these succeeds rests on the paths among its first two arguments.
_CHANGES = ("mkdir", "rmdir", "remove", "rename", "link", "chdir", "chmod", "chown", "truncate", "utime")
# They list whole folders, but only the names that they seek matter.
_IMPORTERS = ("_frozen_importlib", "importlib._bootstrap", "importlib.metadata", "importlib_metadata")
# The functions of `os` and `pathlib` that tell more of a file than a fresh checkout keeps.
_READS_STATUS = {"stat", "lstat", "getmtime", "getctime", "getatime", "owner", "group", "samefile"}
_READS_SIZE = {"stat", "getsize"}
# Libraries ask these sets whether a function takes `dir_fd` and the like.
_ABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


@contextmanager
def watch_files(log: InputLog) -> Iterator[None]:
    spy = _FileSpy(log)
    with ExitStack() as patches:
        for name in _PROBES:
            real = getattr(os, name)
            patches.enter_context(wrapped(os, name, spy.probe))
            for able in _ABILITIES:
                if real in able:
                    able.add(getattr(os, name))
        patches.enter_context(wrapped(os.DirEntry, "stat", spy.probe))
        patches.enter_context(pathlib_patched_too())
        patches.enter_context(listening(log.listeners(spy.handlers())))
        yield


class _FileSpy:
    def __init__(self, log: InputLog) -> None:
        self._log = log
        self._appended: set[str] = set()

    def handlers(self) -> dict[str, Listener]:
        handlers: dict[str, Listener] = {
            "open": self._opened,
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "os.symlink": self._linked,
            "tempfile.mkstemp": self._made_temporary,
            "tempfile.mkdtemp": self._made_temporary,
        }
        for name in _CHANGES:
            handlers[f"os.{name}"] = self._changed
        return handlers

    def probe(self, real: Callable[..., object], *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if kwargs.get("dir_fd") is None:
            path = next(iter(args), kwargs.get("path"))
            self._log.notice(self._probed, getattr(real, "__name__", "stat"), path)
        return real(*args, **kwargs)

    def _probed(self, function: str, path: object) -> None:
        caller = outer_caller()
        called = caller.called or function
        is_users = caller.frame.f_code.co_filename in self._log.user_code
        if is_users:
            self._refuse_kernel_files(path)
        if is_users and called in _READS_STATUS:
            self._log.note_path("stat", path)
        elif called in _READS_SIZE:
            self._log.note_path("size", path)
        else:
            self._log.note_path("probe", path)

    def _opened(self, path: Any, mode: str | None, flags: int) -> None:
        if _is_tempfile_at_work():
            return
        if mode and os.path.isdir(path):
            # Only `os.open`, which names no mode, can open a folder. Libraries try those of `sys.path` as zip files.
            self._log.note_path("probe", path)
            return
        access = flags & os.O_ACCMODE
        if flags & os.O_EXCL:
            self._log.note_path("probe", path)
        if access != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
            self._read(path)
        if access != os.O_RDONLY:
            self._written(path, is_appended=bool(flags & os.O_APPEND))

    def _read(self, path: object) -> None:
        if _text_of(path).endswith(".pyc"):
            # Only a module's first import reads its source. Later ones must rest on the same input.
            with suppress(ValueError):
                path = importlib.util.source_from_cache(_text_of(path))
        subject = self._log.subject_of(path)
        if not subject:
            self._refuse_kernel_files(path)
            self._note_installed(path)
            return
        if subject in self._appended:
            self._log.give_up("reads a file that it adds to")
        self._log.note(f"file:{subject}")

    def _written(self, path: object, *, is_appended: bool) -> None:
        subject = self._log.subject_of(path)
        if not subject:
            return
        self._log.note(f"write:{subject}")
        if is_appended:
            self._appended.add(subject)

    def _listed(self, path: object) -> None:
        module = module_of(outer_caller().frame)
        if module == "tempfile" or module.startswith(_IMPORTERS):
            return
        if path is None:
            path = "."
        self._refuse_kernel_files(path)
        self._note_installed(path)
        if is_airflows_core(module):
            # The order of a listing differs between checkouts, and means nothing to Airflow.
            self._log.note_path("members", path)
        else:
            self._log.note_path("names", path)

    def _changed(self, first: object, second: object = None, *others: object) -> None:
        if _is_tempfile_at_work():
            return
        for path in (first, second):
            self._log.note_path("probe", path)
            self._log.note_path("write", path)

    def _linked(self, text: object, link: object, *others: object) -> None:
        self._changed(link)

    def _made_temporary(self, path: str | bytes) -> None:
        # Its name is new each time, and all that it holds comes from the traced code.
        self._log.ignore_below(os.fsdecode(path))
        self._log.note_path("write", os.path.join(os.path.dirname(os.fsdecode(path)), "tmp"))

    def _refuse_kernel_files(self, path: object) -> None:
        if _text_of(path).startswith(KERNEL_FOLDERS) and self._log.callers.is_asked_by_user():
            self._log.give_up("asks about the state of the machine")

    def _note_installed(self, path: object) -> None:
        """Notes a data file or a folder of an installed package. The import spy notes its modules."""
        text = _text_of(path)
        if not SITE.match(text) or text.endswith((".py", ".pyc")) or ".dist-info" in text:
            return
        if "__pycache__" not in text and not self._log.callers.is_for_airflow():
            self._log.note(f"edits:{os.path.abspath(text)}")


def _text_of(path: object) -> str:
    """Empty for a file descriptor."""
    if isinstance(path, str | bytes | os.PathLike):
        return os.fsdecode(path)
    return ""


def _is_tempfile_at_work() -> bool:
    return module_of(outer_caller().frame) == "tempfile"
