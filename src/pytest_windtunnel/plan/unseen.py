"""The parts of a change that show in no Dag.

Production may build other tasks than this environment, or take another branch, so silence would be a false comfort.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_windtunnel.parsing.records import FileRecord, Location
from pytest_windtunnel.plan.base_checkout import BaseCheckout
from pytest_windtunnel.plan.dag_changes import DagChanges
from pytest_windtunnel.plan.named_files import NamedFiles
from pytest_windtunnel.plan.reach import ChangeReach
from pytest_windtunnel.plan.sides import Pairing
from pytest_windtunnel.plan.unshown_code import LoadedCode, UnshownChange, unshown_code
from pytest_windtunnel.sandbox.layout import Layout

_DOCUMENTS = (".md", ".rst")
# These are for people and tools, and no task is expected to use them.
_NOT_FOR_TASKS = (*_DOCUMENTS, ".airflowignore", ".gitignore", ".gitkeep", ".pyc", "/conftest.py")


class Unseen:
    """Ask it once all Dags have been compared, since only then is it known which files their tasks name."""

    def __init__(
        self,
        base: BaseCheckout,
        folder: Mapping[str, FileRecord],
        pairing: Pairing,
        reach: ChangeReach,
        files: NamedFiles,
    ) -> None:
        """`folder` has the catalog's records."""
        self._paths = base.changed.files
        self._tree = base.tree
        self._folder = folder
        self._pairing = pairing
        self._reach = reach
        self._files = files
        self._head_reads = {name: reach.files_read_by(folder[name]) for name in pairing.head.records}
        self._base_reads = {
            name: reach.files_read_by(record) for name, record in pairing.base.records.items()
        }

    def in_loaded_files(self, changed: Sequence[DagChanges]) -> Iterator[UnshownChange]:
        """In the code and the data that Dag files load."""
        modules = self._module_names()
        head = LoadedCode(self._pairing.head, self._of_compared_files(self._head_reads), modules)
        base = LoadedCode(self._pairing.base, self._of_compared_files(self._base_reads), modules)
        differing = {dag.pair.after.file for dag in changed}
        differing.update(dag.file for dag in (*self._pairing.added, *self._pairing.removed))
        python_files = {path for path in self._paths if path.endswith(".py")}
        yield from unshown_code(python_files, self._tree, base, head, differing)

        # Templates among these are compared as the tasks' fields.
        sources = {os.path.realpath(path) for record in self._folder.values() for path in record.sources}
        for path in sorted(self._paths - python_files - sources - self._files.named):
            readers = head.readers_of(path) | base.readers_of(str(self._tree.path_of(path)))
            is_unshown = bool(readers) and readers.isdisjoint(differing)
            if is_unshown and not path.endswith(_DOCUMENTS) and self._files.has_new_meaning(path):
                yield UnshownChange(Location(path))

    def unused_files(self, layout: Layout) -> Iterator[str]:
        """The changed files in Airflow's folders that no Dag file reads and no task names."""
        deployed = (layout.dags, layout.plugins, layout.config, layout.include)
        folders = [folder.resolve() for folder in deployed if folder]
        read_at_base: set[str] = set().union(*self._base_reads.values())
        for path in sorted(self._paths - self._files.named):
            if path.endswith(_NOT_FOR_TASKS) or not any(map(Path(path).is_relative_to, folders)):
                continue
            is_read = self._reach.was_read(path) or str(self._tree.path_of(path)) in read_at_base
            if not is_read and self._files.has_new_meaning(path):
                yield path

    def _of_compared_files(self, reads: Mapping[str, set[str]]) -> dict[str, set[str]]:
        """The plan already says of the other Dag files that they are not compared."""
        uncompared = self._pairing.uncompared_files
        return {name: paths for name, paths in reads.items() if name not in uncompared}

    def _module_names(self) -> set[str]:
        """The names of the loaded Python files of both sides, and of their folders in the checkout."""
        names: set[str] = set()
        for top, reads in ((self._tree.copy, self._base_reads), (self._tree.original, self._head_reads)):
            for path in map(Path, set().union(*reads.values())):
                if path.suffix == ".py" and path.is_relative_to(top):
                    names.update(path.relative_to(top).with_suffix("").parts)
        return names
