"""The hooks that give each Dag file its own items."""

from __future__ import annotations

import os
from collections.abc import Generator
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.collect import scope, text
from pytest_windtunnel.collect.dagfile import DagFile
from pytest_windtunnel.corpus.provider import provider_of
from pytest_windtunnel.corpus.records import Location
from pytest_windtunnel.errors import WindtunnelError


class _Unusable(pytest.Collector):
    """Reports a fault of the whole folder as one collection error, which also works on xdist's workers."""

    reason = ""

    def collect(self) -> list[pytest.Item]:
        raise self.CollectError(self.reason)


class PerFilePlugin:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._provider = provider_of(config)
        # A part of the Dag folder imports, and is ignored, as that part would be in production.
        dags = self._provider.folder
        self._root = dags if folder.is_relative_to(dags) else folder
        self._fault = (
            f"No Dag file was found in {folder}. "
            "Set --collect-dag-folder or airflow_collect_dags_folder to the folder that holds your Dags."
        )
        self._walked: set[Path] = set()

    @cached_property
    def _files(self) -> dict[Path, bool]:
        """Each file that gets items, and whether safe mode skips it."""
        try:
            listing = self._provider.list_folder(self._root)
        except WindtunnelError as error:
            self._fault = str(error)
            return {}
        skipped = set(listing.skipped)
        return {
            path: name in skipped
            for name in sorted((*listing.files, *skipped))
            if (path := Path(name)).suffix == ".py" and path.is_relative_to(self._folder)
            if not path.name.startswith("_") and path.name != "conftest.py"
        }

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any]:
        outcome = yield
        if file_path.is_relative_to(self._folder) and file_path in self._files:
            # In place of pytest's own collector, which would import the file into this process.
            others = [node for node in outcome.get_result() if not isinstance(node, pytest.Module)]
            outcome.force_result([self._collector(parent, file_path), *others])

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, DagFile):
            self._walked.add(collector.path)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        inside = any(path.is_relative_to(self._folder) for path in scope.positional_paths(self._config))
        if self._config.args and not scope.names_files(self._config) and not inside:
            for path in self._files:
                if path not in self._walked and not self._is_ignored(path):
                    items.extend(session.genitems(self._collector(session, path)))
        if not scope.names_files(self._config) and not self._files:
            unusable = _Unusable.from_parent(session, name=self._folder.name, nodeid=self._folder.name)
            unusable.reason = self._fault
            items.extend(session.genitems(unusable))
        yield

    def _collector(self, parent: pytest.Collector, path: Path) -> DagFile:
        # pytest gives a file outside its root no usable id.
        nodeid = text.place(Location(os.path.relpath(path, self._config.rootpath)), self._provider.settings)
        return DagFile.from_parent(
            parent,
            path=path,
            name=text.printable(path.name),
            nodeid=nodeid,
            root=self._root,
            skipped=self._files[path],
        )

    def _is_ignored(self, path: Path) -> bool:
        start = self._config.invocation_params.dir
        ignored = [start / name for name in self._config.getoption("ignore") or ()]
        globs = [start / name for name in self._config.getoption("ignore_glob") or ()]
        return any(map(path.is_relative_to, ignored)) or any(fnmatch(str(path), str(glob)) for glob in globs)
