"""Remove the files and folders that a Dag file made from a placeholder, as in `os.makedirs(Variable.get("staging"))`.

The parse that makes one writes its path to a list in the sandbox. They are removed once no file is being parsed, since
another may be using the same folder.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_windtunnel.compat.audit_events import Listener, listening
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.spies.input_log import untraced

_LIST = "made-from-placeholders"


@contextmanager
def noting_made_paths(home: Path) -> Iterator[None]:
    """For a parse on placeholders."""
    noter = _PathNoter(home / _LIST)
    folder = os.getcwd()
    with untraced():
        before = set(os.listdir(folder))
    try:
        with listening(noter.listeners()):
            yield
    finally:
        # A program or native code makes its files unheard. A placeholder alone is a path in the working folder.
        with untraced():
            for name in set(os.listdir(folder)) - before:
                noter.note(os.path.join(folder, name))


def remove_made_paths(home: Path) -> None:
    try:
        lines = (home / _LIST).read_text().splitlines()
    except FileNotFoundError:
        return
    (home / _LIST).unlink()
    # What lies in a folder comes before the folder.
    for path in sorted(map(json.loads, lines), reverse=True):
        with suppress(OSError):
            if not holds_placeholder(os.path.basename(path)):
                os.rmdir(path)
            elif os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)


class _PathNoter:
    def __init__(self, list_file: Path) -> None:
        self._list_file = list_file
        # Any of these may turn out to be the way to a placeholder's path.
        self._new_paths: set[str] = set()

    def listeners(self) -> dict[str, Listener]:
        return {
            "open": self._before_open,
            "os.mkdir": self._before_making,
            "os.link": self._before_naming,
            "os.rename": self._before_naming,
            "os.symlink": self._before_naming,
            "sqlite3.connect": self._before_making,
        }

    def _before_open(self, path: object, mode: str | None, flags: int) -> None:
        if flags & os.O_CREAT:
            self._before_making(path)

    def _before_naming(self, source: object, path: object, *others: object) -> None:
        self._before_making(path)

    def _before_making(self, path: object, *others: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        absolute = os.path.abspath(os.fsdecode(path))
        with untraced():
            if not os.path.lexists(absolute):
                self._new_paths.add(absolute)
                self.note(absolute)

    def note(self, path: str) -> None:
        """Lists a new path that holds a placeholder, and the new folders above it."""
        if not holds_placeholder(os.path.basename(path)):
            return
        above = [str(folder) for folder in Path(path).parents if str(folder) in self._new_paths]
        with open(self._list_file, "a") as file:
            file.write("".join(f"{json.dumps(made)}\n" for made in (path, *above)))
