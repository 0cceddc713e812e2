"""Notice where running code looks for modules, so that one that comes, goes or is edited counts as a change."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from importlib.machinery import PathFinder

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.spies.fingerprints import SITE
from pytest_windtunnel.parsing.spies.input_log import InputLog


def watch_imports(log: InputLog) -> AbstractContextManager[None]:
    """Hears imports, and also code that only asks whether a module is there, as our checks do."""

    def find_spec(
        real: Callable[..., object], cls: type, fullname: str, path: object = None, target: object = None
    ) -> object:
        __tracebackhide__ = True
        log.notice(_sought, log, fullname, path)
        return real(cls, fullname, path, target)

    return wrapped(PathFinder, "find_spec", find_spec)


def _sought(log: InputLog, module: str, folders: Iterable[str] | None) -> None:
    if folders is None:
        folders = sys.path
    for folder in list(folders):
        if not isinstance(folder, str):
            continue
        stem = os.path.join(folder, module.rpartition(".")[2])
        log.note_path("module", stem)
        if SITE.match(stem):
            _note_installed(log, folder, stem)
        elif os.path.isfile(folder):
            # A zip file, whose list of members the import system may have read long ago.
            log.note_path("file", folder)


def _note_installed(log: InputLog, folder: str, stem: str) -> None:
    if log.callers.is_for_airflow():
        # These are over a thousand, so only the module itself counts.
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if os.path.isfile(file):
                log.note(f"edits:{file}")
    elif os.path.isdir(stem):
        log.note(f"edits:{stem}")
    else:
        log.note(f"edits:{folder}")
