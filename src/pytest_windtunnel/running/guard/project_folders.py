"""Which folders are the team's, which are for scratch, and whether a Dag is the team's or the test's own."""

from __future__ import annotations

import os
import sys
from os.path import commonpath, dirname, realpath

import pytest

from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.running import user_modules
from pytest_windtunnel.sandbox.layout import bundle_root
from pytest_windtunnel.sandbox.lifecycle import lifecycle_of


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class ProjectFolders:
    """The folders of one test's project. Every path is absolute and without links."""

    def __init__(self, test: pytest.Item, temporary: str) -> None:
        self._test_file = realpath(test.path)
        self._sandbox = lifecycle_of(test.config).opened
        self.root = realpath(test.config.rootpath)
        self.temporary = realpath(temporary)
        self._protected = {self.root}
        self._dag_folders: list[str] = []
        self._scratch = {self.temporary, "/dev", "/proc"}
        self._add_tool_folders(test.config)
        self._add_airflow_folders()

    def _add_tool_folders(self, config: pytest.Config) -> None:
        # Where the virtualenv lies must not decide a test, and libraries keep caches in it.
        folders = [sys.prefix, sys.pycache_prefix, os.environ.get("PYTEST_DEBUG_TEMPROOT")]
        if config.option.basetemp:
            folders.append(str(config.invocation_params.dir / config.option.basetemp))
        self._scratch.update(realpath(folder) for folder in folders if folder)

    def _add_airflow_folders(self) -> None:
        if self._sandbox is None:
            return
        self._scratch.add(realpath(self._sandbox.run_root))
        self._scratch.add(realpath(self._sandbox.home))
        self._dag_folders.append(realpath(self._sandbox.home / "dags"))
        layout = self._sandbox.layout
        if layout.dags:
            self._dag_folders.append(realpath(bundle_root(layout.dags)))
        for folder in (layout.dags, layout.plugins, layout.config, layout.include):
            if folder:
                self._protected.add(realpath(folder))

    def add_scratch(self, path: str) -> None:
        self._scratch.add(path)

    def is_protected(self, path: str) -> bool:
        """Whether the path is the team's. The nearest folder decides, since either kind may lie in the other."""
        protected = _depth_of_nearest(path, self._protected)
        return protected > 0 and protected >= _depth_of_nearest(path, self._scratch)

    def is_scratch(self, path: str) -> bool:
        return _depth_of_nearest(path, self._scratch) > _depth_of_nearest(path, self._protected)

    def holds_protected(self, path: str) -> bool:
        """Whether moving or deleting this folder would take one of the team's with it."""
        return any(is_within(folder, path) for folder in self._protected)

    def is_teams_dag(self, dag: Dag) -> bool:
        """Whether the Dag comes from the Dag folder, as opposed to being written by the test."""
        file = realpath(dag.fileloc)
        tests = {self._test_file}
        holders = set()
        for name, module_file in user_modules.users_files(set(sys.modules)).items():
            if user_modules.is_test_module(sys.modules[name]):
                tests.add(realpath(module_file))
            if user_modules.has_global(sys.modules[name], dag):
                holders.add(realpath(module_file))
        if file in tests:
            return False
        if self._is_in_dag_folder(file):
            return True
        # A factory elsewhere may have made it for a Dag file, which the test then imported.
        holders -= tests
        if self._sandbox and self._sandbox.settings.dag_folder:
            return any(map(self._is_in_dag_folder, holders))
        # No Dag folder is named, so any of the project's folders but that of the tests may be one.
        if not self.is_protected(file) or not user_modules.is_users(file):
            return False
        return bool(holders) or not self._lies_with_tests(file)

    def _is_in_dag_folder(self, file: str) -> bool:
        return any(is_within(file, folder) for folder in self._dag_folders)

    def _lies_with_tests(self, file: str) -> bool:
        if dirname(file) == dirname(self._test_file):
            return True
        return commonpath([file, self._test_file]) != self.root


def _depth_of_nearest(path: str, folders: set[str]) -> int:
    """The length of the longest of the folders that hold the path, or 0 if none does."""
    lengths = [len(folder) for folder in list(folders) if is_within(path, folder)]
    return max(lengths, default=0)
