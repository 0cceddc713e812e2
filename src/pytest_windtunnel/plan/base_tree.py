"""A copy of the checkout in which the changed files are as the base commit has them.

All else is copied from the working tree. So the files that git ignores serve both sides, and git is asked for few.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_windtunnel.plan.repository import ChangedPaths, Repository
from pytest_windtunnel.sandbox import linked_files
from pytest_windtunnel.sandbox.copies import TOOL_FOLDERS, TOOL_MARKS
from pytest_windtunnel.sandbox.directory import is_run_directory

# A larger file is a link that becomes a copy when something writes to it.
_LARGEST_COPY = 256 << 10
# Once so many files are placed, a folder with no Dag and no change in it is linked as a whole.
_MOST_FILES = 5000
_LEFT_OUT = (".git", "__pycache__", ".pytest_cache")


class BaseTree:
    """Knows where each path of the project lies in the copy, and makes the copy."""

    def __init__(self, repository: Repository, scratch: Path, root: Path, dag_folder: Path) -> None:
        """`root` is pytest's."""
        self._repository = repository
        self._scratch = scratch
        self._root = root.resolve()
        self._dag_folder = dag_folder.resolve()
        self.top = repository.top
        # The folder that is mirrored. It lies above the checkout where that is the Dag folder, or a part of it.
        self.original = self.top
        for folder in (self._dag_folder.parent, self._root):
            if self.original.is_relative_to(folder):
                self.original = folder
        self.copy = scratch.resolve() / "tree" / self.original.name
        self._files_left = _MOST_FILES

    def path_of(self, path: str | Path) -> Path:
        """Where a path of the project lies in the copy. Any other stays as it is."""
        for spelling in (Path(path), Path(path).resolve()):
            if spelling.is_relative_to(self.original):
                return self.copy / spelling.relative_to(self.original)
        return Path(path)

    def moved(self, text: str) -> str:
        """The text, with each path into the checkout leading into the copy. A virtualenv in it stays."""
        ends = r"(?![^\s:,;'\"])"
        patterns = [rf"{re.escape(str(self.top))}(?![\w.-])"]
        patterns += [rf"{re.escape(str(folder))}(?=/?{ends})" for folder in self._folders_above_top()]
        virtualenv = ""
        if self.top in Path(sys.prefix).parents:
            virtualenv = rf"(?!{re.escape(sys.prefix)}(?![\w.-]))"
        pattern = rf"(?<![\w.-]){virtualenv}(?:{'|'.join(patterns)})"
        return re.sub(pattern, lambda match: str(self.path_of(match[0])), text)

    def make(self, changed: ChangedPaths, kept: Iterable[Path]) -> None:
        """The `kept` folders are there even if the base has no file in them."""
        for folder in self._folders_above_top():
            self._link_neighbours(folder)
        self._copy_checkout(changed)
        for path in changed.added:
            self._remove_empty_folders(self.path_of(path).parent)
        old_files = changed.modified | changed.deleted
        self._repository.write_as_at_base(old_files, self.path_of(self.top), self._scratch)
        for folder in kept:
            self.path_of(folder).mkdir(parents=True, exist_ok=True)

    def _folders_above_top(self) -> list[Path]:
        return [folder for folder in self.top.parents if folder.is_relative_to(self.original)]

    def _link_neighbours(self, folder: Path) -> None:
        self.path_of(folder).mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if not self.top.is_relative_to(path):
                self.path_of(path).symlink_to(path)

    def _copy_checkout(self, changed: ChangedPaths) -> None:
        """Level by level, so that what lies deep and far from the Dags is the first to be linked."""
        changed_files = changed.files
        needed = {self._root, self._dag_folder, *self._root.parents, *self._dag_folder.parents}
        for name in changed_files:
            needed.update(Path(name).parents)
        waiting = deque([self.top])
        while waiting:
            folder = waiting.popleft()
            entries = _entries_of(folder)
            place = self.path_of(folder)
            if folder not in needed and not self._is_worth_copying(folder, entries):
                place.symlink_to(folder)
                continue
            place.mkdir(parents=True)
            self._files_left -= len(entries)
            for entry in entries:
                if entry.path in changed_files or entry.name in _LEFT_OUT or is_run_directory(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry))
                else:
                    self._place_file(entry, place / entry.name)

    def _is_worth_copying(self, folder: Path, entries: list[os.DirEntry[str]]) -> bool:
        if folder.name in TOOL_FOLDERS or any(entry.name in TOOL_MARKS for entry in entries):
            return False
        return folder.is_relative_to(self._dag_folder) or len(entries) <= self._files_left

    def _place_file(self, entry: os.DirEntry[str], place: Path) -> None:
        # No Dag file could read such a file either.
        with suppress(PermissionError, FileNotFoundError):
            if entry.is_symlink():
                target = Path(entry).parent / os.readlink(entry)
                place.symlink_to(self.path_of(os.path.normpath(target)))
            elif not entry.is_file():
                return
            elif entry.name.endswith(".py") or entry.stat().st_size <= _LARGEST_COPY:
                shutil.copy2(entry, place)
            else:
                linked_files.link(entry.path, str(place))

    def _remove_empty_folders(self, folder: Path) -> None:
        with suppress(OSError):
            while folder != self.path_of(self.top):
                folder.rmdir()
                folder = folder.parent


def _entries_of(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return []
