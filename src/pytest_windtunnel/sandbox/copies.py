"""Copies of the team's folders in the sandbox's home.

Dag files often reach their data through $AIRFLOW_HOME/dags or $AIRFLOW_HOME/include, and tests take
the same paths for scratch space. Through a link, hard or soft, a test would change the team's files.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_windtunnel.sandbox.directory import PREFIX

FOLDERS = ("dags", "plugins", "config", "include")
# What tools keep beside the team's files. It can be far larger than they are.
TOOL_FOLDERS = ("__pycache__", ".cache", ".git", "node_modules")
TOOL_MARKS = {"pyvenv.cfg", "CACHEDIR.TAG"}
_SANDBOXES_OWN = (*FOLDERS, "airflow.cfg", "airflow.db", "logs", "local-settings")
_GOES_UP = re.compile(rb"""["'/]\.\.["'/]|\bpardir\b""")


class Copies:
    """Made before any of the team's code runs, and mended before Dag files are parsed after a test."""

    def __init__(self, home: Path) -> None:
        self.exposed_to_tests = False
        self._home = home
        self._asked_for: Mapping[str, Path | None] = {}
        self._originals: dict[str, Path | None] = {}
        self._made: set[str] = set()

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

    def refresh(self) -> None:
        """Follow the edits to the originals, removals too."""
        before, self._made = self._made, set()
        for name in self._originals:
            try:
                self._copy(name)
            except pytest.UsageError:
                # A folder has gone meanwhile, or has taken the name of a file.
                shutil.rmtree(self._home / name, ignore_errors=True)
                self._copy(name)
        for path in before - self._made:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.unlink(path)
        self._add_neighbours()

    def _add_neighbours(self) -> None:
        if dags := self._asked_for.get("dags"):
            copies = [self._home / name for name in self._asked_for]
            self._replace(_reached_from_below(dags.resolve().parent, copies))

    def _replace(self, originals: Mapping[str, Path | None]) -> None:
        for name, original in originals.items():
            if name not in self._originals or self._originals[name] != original:
                shutil.rmtree(self._home / name, ignore_errors=True)
                self._originals[name] = original
                self._copy(name)

    def mend(self) -> None:
        """Put back the files that tests removed or changed. Those that they added stay."""
        if self.exposed_to_tests:
            self.exposed_to_tests = False
            for name in self._originals:
                self._copy(name)

    def _copy(self, name: str) -> None:
        try:
            if (original := self._originals[name]) and original.is_file():
                _copy_file(original, str(self._home / name))
            elif original:
                _mirror(os.path.realpath(original), str(self._home / name), (), self._made)
            if not os.path.lexists(self._home / name):
                (self._home / name).mkdir()
        except OSError as error:
            raise pytest.UsageError(
                f"Cannot copy {self._originals[name]} into the sandbox: {error}. "
                "airflow_home chooses another place for it."
            ) from None


def _reached_from_below(project: Path, copies: list[Path]) -> dict[str, Path]:
    """The Dag folder's neighbours that code may name, as in $AIRFLOW_HOME/dags/../dbt. The rest may be vast."""
    sources = [
        Path(folder, name).read_bytes()
        for copy in copies
        for folder, _, names in os.walk(copy)
        for name in names
        if name.endswith(".py")
    ]
    if not any(b"AIRFLOW_HOME" in source or b"DAGS_FOLDER" in source for source in sources):
        return {}
    climbing = b"\n".join(filter(_GOES_UP.search, sources))
    names = set(map(os.fsdecode, re.findall(rb"""(?<=["'/])\.?\w[\w.-]*(?=["'/])""", climbing)))
    names -= {*_SANDBOXES_OWN, *TOOL_FOLDERS}
    return {name: project / name for name in sorted(names) if os.path.exists(project / name)}


def _mirror(original: str, copy: str, parents: tuple[str, ...], made: set[str]) -> None:
    """Links among the originals are followed. A link that a test put in the copy is never written through."""
    leads_back = any(os.path.join(parent, "").startswith(os.path.join(original, "")) for parent in parents)
    if leads_back or os.path.islink(copy) or not os.access(original, os.R_OK | os.X_OK):
        return
    entries = list(os.scandir(original)) if os.path.isdir(original) else []
    if parents and any(entry.name in TOOL_MARKS for entry in entries):
        return
    os.makedirs(copy, exist_ok=True)
    for entry in entries:
        made.add(target := os.path.join(copy, entry.name))
        # Unlike the entry's own methods, these are false for a link that leads in a circle.
        if os.path.isfile(entry):
            with suppress(PermissionError, FileNotFoundError):  # No Dag file could read it either.
                _copy_file(entry, target)
        elif os.path.isdir(entry) and entry.name not in TOOL_FOLDERS and not _is_run_directory(entry):
            _mirror(os.path.realpath(entry), target, (*parents, original), made)


def _is_run_directory(entry: os.DirEntry[str]) -> bool:
    # tempfile adds eight characters.
    return entry.name.startswith(PREFIX) and len(entry.name) == len(PREFIX) + 8


def _copy_file(original: os.DirEntry[str] | Path, copy: str) -> None:
    with suppress(FileNotFoundError):
        had, wanted = os.lstat(copy), original.stat()
        if (had.st_size, had.st_mtime_ns) == (wanted.st_size, wanted.st_mtime_ns):
            return
        os.unlink(copy)
    shutil.copy2(original, copy)
