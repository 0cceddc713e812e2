"""The project as it was at the merge base: which files differ, its copy, and the process that parses there."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path

import pytest

from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.plan.base_process import BaseAnswer, BaseProcess, BaseRequest
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.notes import Viewpoint
from pytest_windtunnel.plan.reach import only_reworded
from pytest_windtunnel.plan.repository import ChangedPaths, Repository
from pytest_windtunnel.sandbox import directory
from pytest_windtunnel.sandbox.layout import bundle_root


class BaseCheckout:
    """`open` makes the copy. `ask` names the files to parse, and `answer` waits for them. `close` removes all."""

    def __init__(self, config: pytest.Config, repository: Repository) -> None:
        self._config = config
        self._repository = repository
        self._provider = provider_of(config)
        self._settings = self._provider.settings
        self._scratch = Path(tempfile.mkdtemp(prefix="base-", dir=self._provider.sandbox.run_root))
        self._process: BaseProcess | None = None
        self.tree = BaseTree(repository, self._scratch, self._settings.root, self._provider.folder)
        # Less the files that serve both sides, and those in which only comments changed.
        self.changed = ChangedPaths()
        self.moment = datetime.now(timezone.utc).replace(second=0, microsecond=0)

    def open(self) -> None:
        changed = self._repository.changed_paths(self._scratch)
        self.changed = changed.without(self._test_setup(changed))
        if not self.changed.files:
            return
        self.tree.make(self.changed, [self._settings.root, self._config.invocation_params.dir])
        # A comment in the Dag folder counts too, since Airflow lists only files with the words "airflow" and "dag".
        root = bundle_root(self._provider.folder).resolve()
        is_needed = any(Path(path).is_relative_to(root) for path in self.changed.files)
        self.changed = self.changed.without(only_reworded(self.changed, self.tree))
        if is_needed or any(path.endswith(".py") for path in self.changed.files):
            # A changed Dag file is reached for certain, so the base need not wait for the catalog.
            self._send(BaseRequest(tuple(os.path.relpath(path, root) for path in self.changed.modified)))

    def ask(self, reached: frozenset[str], listing: frozenset[str]) -> None:
        """Both are paths in the working tree's Dag folder."""
        if reached or self._process:
            self._send(BaseRequest(tuple(reached), listing))

    def answer(self) -> BaseAnswer | None:
        """None if the base has nothing that differs."""
        if self._process:
            return self._process.answer()
        return None

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None
        directory.remove(self._scratch)

    def in_working_tree(self, text: str) -> str:
        """The text, with each path into the copy leading into the checkout."""
        return text.replace(str(self.tree.copy), str(self.tree.original))

    @cached_property
    def viewpoint_of_head(self) -> Viewpoint:
        labels = {str(self.tree.top): "<checkout>"}
        for folder, label in ((self._settings.root, "<project>"), (self._provider.folder, "<Dag folder>")):
            labels[str(bundle_root(folder))] = label
            labels[str(bundle_root(folder).resolve())] = label
        return Viewpoint(self.moment, tuple(sorted(labels.items(), key=lambda item: -len(item[0]))))

    def _send(self, request: BaseRequest) -> None:
        if not self._process:
            dag_folder = self.tree.path_of(self._old_dag_folder())
            # The copy's paths become the checkout's before they get labels, since a Dag may spell the latter out.
            moves = (
                (str(dag_folder), str(self._provider.folder)),
                (str(self.tree.copy), str(self.tree.original)),
            )
            labels = moves + self.viewpoint_of_head.labels
            viewpoint = Viewpoint(self.moment, labels, str(self.tree.top), str(self.tree.copy))
            self._process = BaseProcess(self._config, self.tree, dag_folder, viewpoint)
        self._process.send(request)

    def _test_setup(self, changed: ChangedPaths) -> Iterator[str]:
        """The files that stand in for production, and so serve both sides as they are now.

        A conftest that the base has stays the base's, since it may patch code that has changed.
        """
        settings = self._settings
        exports = (*settings.variables_files, *settings.connections_files, *settings.pools_files)
        for file in (self._config.inipath, *exports, *settings.astro_files):
            if file:
                yield os.path.realpath(file)
        for name in self._provider.conftest_inputs():
            path = os.path.realpath(name.removeprefix("file:"))
            is_for_dags = Path(path).is_relative_to(self._provider.folder.resolve())
            if path in changed.added and (path.endswith("/conftest.py") or not is_for_dags):
                yield path

    def _old_dag_folder(self) -> Path:
        """The Dag folder, or if the base has none there, the folder that its files were moved from."""
        folder = self._provider.folder
        if self.tree.path_of(folder).exists():
            return folder
        for added in sorted(self.changed.added):
            ending = added.removeprefix(str(folder.resolve()))
            for deleted in sorted(self.changed.deleted):
                if ending != added and ending.endswith(".py") and deleted.endswith(ending):
                    return Path(deleted.removesuffix(ending))
        return folder
