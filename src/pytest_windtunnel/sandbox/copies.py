"""Copies of the team's folders in the sandbox's home.

Dag files often reach their data through $AIRFLOW_HOME/dags or $AIRFLOW_HOME/include, and tests take the same paths for
scratch space. So the folders are the sandbox's own. Source and small files are copied, and the rest are `linked_files`.
"""

from __future__ import annotations

import errno
import os
import posix
import re
import shutil
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_windtunnel.sandbox import linked_files
from pytest_windtunnel.sandbox.directory import is_run_directory

FOLDERS = ("dags", "plugins", "config", "include")
# What tools keep beside the team's files. It can be far larger than they are.
TOOL_FOLDERS = ("__pycache__", ".cache", ".git", "node_modules")
TOOL_MARKS = {"pyvenv.cfg", "CACHEDIR.TAG"}
_SANDBOXES_OWN = (*FOLDERS, "airflow.cfg", "airflow.db", "logs", "local-settings")

# Python source is always copied. Any other file is linked if it is larger, or once so much has been copied.
_LARGEST_COPY = 256 << 10
_BUDGET = 8 << 20
# The least room that a file takes.
_BLOCK = 4096
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_GOES_UP = re.compile(rb"""["'/]\.\.["'/]|\bpardir\b""")
_NAME_IN_A_PATH = re.compile(rb"""(?<=["'/])\.?\w[\w.-]*(?=["'/])""")


class _FileState(NamedTuple):
    """What any write to a file changes, also one that puts its size and date back."""

    inode: int
    changed_at: int
    size: int

    @classmethod
    def of(cls, status: os.stat_result) -> _FileState:
        return cls(status.st_ino, status.st_ctime_ns, status.st_size)


class _Placed(NamedTuple):
    """A file of the home, and its original, as they were when it was put there."""

    original: _FileState
    copy: _FileState


class Copies:
    """Made before any of the team's code runs, and mended before Dag files are parsed after a test."""

    def __init__(self, home: Path) -> None:
        self.exposed_to_tests = False
        self._home = home
        self._asked_for: Mapping[str, Path | None] = {}
        # By the name in the home. The Dag folder's neighbours are among them.
        self._originals: dict[str, Path | None] = {}
        self._mirror = _Mirror(home)

    @property
    def originals(self) -> list[Path]:
        return [original for original in self._originals.values() if original]

    def make(self, originals: Mapping[str, Path | None]) -> None:
        """A folder with no original is empty. With the same originals as before, nothing is done."""
        if originals == self._asked_for:
            return
        self._asked_for = originals
        self._replace(originals)
        self._add_neighbours()

    def mend(self) -> None:
        """Puts back the files that tests removed or changed. Those that they added stay."""
        if self.exposed_to_tests:
            self.exposed_to_tests = False
            for name in self._originals:
                self._copy(name)

    def refresh(self) -> None:
        """Follows the edits to the originals, removals too."""
        before = self._mirror.made
        self._mirror.made = set()
        for name in self._originals:
            try:
                self._copy(name)
            except pytest.UsageError:
                # A folder has gone meanwhile, or has taken the name of a file.
                _remove(self._home / name)
                self._copy(name)
        for path in before - self._mirror.made:
            _remove(path)
        self._add_neighbours()

    def stop_linking(self) -> None:
        """Replaces every link with a copy, and makes no more links."""
        self._mirror.stop_linking()

    def close(self) -> None:
        self._mirror.protection.close()

    def _add_neighbours(self) -> None:
        """Adds those neighbours of the Dag folder that code may name, as in $AIRFLOW_HOME/dags/../dbt."""
        dags = self._asked_for.get("dags")
        if not dags:
            return
        project = dags.resolve().parent
        names = _names_reached_from_below(list(self._mirror.sources.values()))
        self._replace({name: project / name for name in names if os.path.exists(project / name)})

    def _replace(self, originals: Mapping[str, Path | None]) -> None:
        for name, original in originals.items():
            if name not in self._originals or self._originals[name] != original:
                _remove(self._home / name)
                self._originals[name] = original
                self._copy(name)

    def _copy(self, name: str) -> None:
        original = self._originals[name]
        place = str(self._home / name)
        try:
            if original and original.is_file():
                self._mirror.place_file(os.path.realpath(original), place)
            elif original:
                self._mirror.place_folder(os.path.realpath(original), place, keeps_sources=name in FOLDERS)
            if not os.path.lexists(place):
                os.mkdir(place)
        except OSError as error:
            raise pytest.UsageError(
                f"Cannot copy {original} into the sandbox: {error}. airflow_home chooses another place for it."
            ) from None


class _Mirror:
    """Puts files in the home, as copies or as links. One that is there already, unchanged, is left alone."""

    def __init__(self, home: Path) -> None:
        # Every path that was placed, and the text of the Python files among them.
        self.made: set[str] = set()
        self.sources: dict[str, bytes] = {}
        # Holds the protection of links, from the first one on.
        self.protection = ExitStack()
        self._home = home
        self._placed: dict[str, _Placed] = {}
        self._budget = _BUDGET
        self._has_linked = False
        self._may_link = True

    def stop_linking(self) -> None:
        self._may_link = False
        for place in list(filter(linked_files.is_link, self._placed)):
            linked_files.copy_or_leave_out(place)
            self._note_placed(place, self._placed[place].original)

    def place_folder(
        self, original: str, place: str, parents: tuple[str, ...] = (), *, keeps_sources: bool
    ) -> None:
        """Links among the originals are followed. A link that a test put in the home is never written through."""
        leads_back = any(Path(parent).is_relative_to(original) for parent in parents)
        if leads_back or os.path.islink(place) or not os.access(original, os.R_OK | os.X_OK):
            return
        entries = list(os.scandir(original))
        if parents and any(entry.name in TOOL_MARKS for entry in entries):
            return
        os.makedirs(place, exist_ok=True)
        for entry in entries:
            target = os.path.join(place, entry.name)
            self.made.add(target)
            # Unlike the entry's own methods, these are false for a link that leads in a circle.
            if os.path.isfile(entry):
                # No Dag file could read such a file either.
                with suppress(PermissionError, FileNotFoundError):
                    self.place_file(entry.path, target, keeps_source=keeps_sources)
            elif os.path.isdir(entry) and entry.name not in TOOL_FOLDERS and not is_run_directory(entry.name):
                inner = os.path.realpath(entry)
                self.place_folder(inner, target, (*parents, original), keeps_sources=keeps_sources)

    def place_file(self, original: str, place: str, *, keeps_source: bool = False) -> None:
        status = os.stat(original)
        with suppress(FileNotFoundError):
            # `os.lstat` would show a link as its original.
            if self._placed.get(place) == _Placed(_FileState.of(status), _FileState.of(posix.lstat(place))):
                return
            os.unlink(place)
        if original.endswith(".py"):
            content = _copy_file(original, place, status)
            if keeps_source:
                self.sources[place] = content
        elif not self._copy_if_small(original, place, status):
            self._link(original, place, status)
        self._note_placed(place, _FileState.of(status))

    def _note_placed(self, place: str, original: _FileState) -> None:
        # It is missing if there was no room for it.
        with suppress(FileNotFoundError):
            self._placed[place] = _Placed(original, _FileState.of(posix.lstat(place)))

    def _copy_if_small(self, original: str, place: str, status: os.stat_result) -> bool:
        room = max(status.st_size, _BLOCK)
        if place not in self._placed:
            if room > min(self._budget, _LARGEST_COPY):
                return False
            self._budget -= room
        elif room > _LARGEST_COPY:
            return False
        try:
            _copy_file(original, place, status)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            _remove(place)
            return False
        return True

    def _link(self, original: str, place: str, status: os.stat_result) -> None:
        if not self._has_linked:
            self._has_linked = True
            linked_files.announce_links(self._home)
            self.protection.enter_context(linked_files.links_protected(self._home))
        linked_files.link(original, place)
        linked_files.watch(original, status, place)
        if not self._may_link:
            linked_files.copy_or_leave_out(place)


def _copy_file(original: str, place: str, status: os.stat_result) -> bytes:
    """Returns the content. `shutil.copy2` makes three times the system calls, on each file of each run."""
    with open(original, "rb", buffering=0) as source:
        content = source.readall()
    descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(status.st_mode))
    with open(descriptor, "wb") as copy:
        copy.write(content)
    os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))
    return content


def _remove(path: str | Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


def _names_reached_from_below(sources: list[bytes]) -> list[str]:
    """The names in the paths of those files that use `..`. The project's other folders may be vast."""
    if not any(b"AIRFLOW_HOME" in source or b"DAGS_FOLDER" in source for source in sources):
        return []
    names: set[str] = set()
    for source in filter(_GOES_UP.search, sources):
        names.update(map(os.fsdecode, _NAME_IN_A_PATH.findall(source)))
    return sorted(names.difference(_SANDBOXES_OWN, TOOL_FOLDERS))
