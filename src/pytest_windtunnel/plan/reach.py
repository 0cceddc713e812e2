"""Which Dag files a changed path can reach. Only those are parsed for the base."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.spies.fingerprints import HOME
from pytest_windtunnel.parsing.user_code import parse_source, read_source
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.notes import USAGE, usage_of
from pytest_windtunnel.plan.repository import ChangedPaths
from pytest_windtunnel.sandbox.layout import Layout

_FILE_NAME = re.compile(rb"[\w-]+(?:\.[\w-]+)*")
_WORD = re.compile(rb"\w+")
# A larger file is data, which names no other.
_LARGEST_TEXT = 1 << 20


def only_reworded(changed: ChangedPaths, tree: BaseTree) -> Iterator[str]:
    """The Python files in which nothing but comments and layout changed."""
    for path in changed.modified:
        if path.endswith(".py"):
            before = parse_source(read_source(str(tree.path_of(path))))
            after = parse_source(read_source(path))
            # A file that does not compile has an empty tree.
            if after.body and ast.dump(before) == ast.dump(after):
                yield path


class ChangeReach:
    """Judges each file by what its parse in the working tree read."""

    def __init__(self, changed: ChangedPaths, tree: BaseTree, layout: Layout) -> None:
        self._layout = layout
        self._files = changed.files
        came_or_went = _with_their_folders(changed.added, tree) | _with_their_folders(changed.deleted, tree)
        self._paths = came_or_went | changed.files
        self._listings = {os.path.dirname(path) for path in came_or_went}
        self._names = {os.fsencode(os.path.basename(path)) for path in changed.files}
        self._lost_modules = {
            os.fsencode(_module_name(path)) for path in changed.deleted if path.endswith(".py")
        }
        # By the path of a source: the names of changed files that stand in its text.
        self._mentions: dict[str, set[bytes]] = {}
        self._real_paths: dict[str, str] = {}
        self._read: set[str] = set()

    def reaches(self, record: FileRecord) -> bool:
        usage = usage_of(record)
        read = self.files_read_by(record)
        listed = set(map(self._real, usage.listed))
        self._read |= read
        if not self._files:
            return False
        if self._layout.airflow_cfg and self._real(str(self._layout.airflow_cfg)) in self._files:
            return True
        # What a parse that crashed has read is not known.
        if USAGE.name not in record.facts:
            return True
        if usage.starts_programs or not self._paths.isdisjoint(read) or not self._listings.isdisjoint(listed):
            return True
        return any(map(self._mentions_in, read))

    def files_read_by(self, record: FileRecord) -> set[str]:
        """Also as they are spelt, since what changed may be a link."""
        paths = {record.path, *record.sources, *usage_of(record).read}
        return paths | set(map(self._real, paths))

    def stray_reads(self, base_record: FileRecord) -> list[str]:
        """The changed files of the working tree that a parse for the base read."""
        usage = usage_of(base_record)
        # A link in the copy leads only to an unchanged file, so following links gives no false alarm.
        read = {os.path.realpath(path) for path in (*base_record.sources, *usage.read)}
        stray = read & self._files
        stray |= {os.path.realpath(path) for path in usage.listed} & self._listings
        return sorted(stray)

    def was_read(self, path: str) -> bool:
        """Whether any of the files that were judged reads it."""
        return path in self._read

    def _mentions_in(self, path: str) -> set[bytes]:
        """A task may run or read a file that its source names, and an import may have lost its module."""
        if path not in self._mentions:
            self._mentions[path] = set()
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_TEXT:
                text = read_source(path)
                self._mentions[path] = self._names.intersection(_FILE_NAME.findall(text))
                if self._lost_modules:
                    self._mentions[path] |= self._lost_modules.intersection(_WORD.findall(text))
        return self._mentions[path]

    def _real(self, path: str) -> str:
        """The path without links. One in the sandbox's home stands for the original of that copy."""
        if path not in self._real_paths:
            original = path
            if path.startswith(f"{HOME}/") and self._layout.dags:
                name, *rest = Path(path).parts[1:] or ("",)
                folders = {"dags": self._layout.dags, "plugins": self._layout.plugins}
                original = os.path.join(folders.get(name) or self._layout.dags.parent / name, *rest)
            self._real_paths[path] = os.path.realpath(original)
        return self._real_paths[path]


def _with_their_folders(paths: Iterable[str], tree: BaseTree) -> set[str]:
    """The paths, and the folders around them that only one side has."""
    found = set()
    for path in paths:
        found.add(path)
        for folder in Path(path).parents:
            if folder.exists() and tree.path_of(folder).exists():
                break
            found.add(str(folder))
    return found


def _module_name(path: str) -> str:
    if Path(path).stem == "__init__":
        return Path(path).parent.name
    return Path(path).stem
