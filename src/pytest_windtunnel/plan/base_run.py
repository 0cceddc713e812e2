"""The life of the process that parses Dag files in the copy of the base commit."""

from __future__ import annotations

import importlib.util
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection
from types import ModuleType

import pytest

from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.parsing.corpus import CorpusProvider, provider_of
from pytest_windtunnel.parsing.processes.conftest_replay import configure_users_plugins
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.plan.base_process import BaseAnswer, BaseRequest, BaseStart
from pytest_windtunnel.plan.base_tree import BaseTree
from pytest_windtunnel.plan.notes import BEHAVIOUR, USAGE
from pytest_windtunnel.plan.parses import files_by_name, parse_for_plan


def main(descriptor: int) -> None:
    line = Connection(descriptor)
    start: BaseStart = line.recv()
    # So that the sandbox is removed.
    signal.signal(signal.SIGTERM, lambda *args: sys.exit(1))
    sys.path[:0] = start.call.path
    sys.path[:] = dict.fromkeys(map(start.tree.moved, sys.path))
    sys.meta_path.append(_EditableInstalls(start.tree, _take_installed_finders()))
    pytest.main(list(start.call.arguments), plugins=[_BasePlugin(start, line)])


def _take_installed_finders() -> list[object]:
    """Removes the finders that come after Python's own from the import system, and returns them."""
    first = sys.meta_path.index(PathFinder) + 1
    finders: list[object] = list(sys.meta_path[first:])
    del sys.meta_path[first:]
    return finders


class _EditableInstalls:
    """Asks the finders that editable installs add, and takes what they find in the checkout from the copy."""

    def __init__(self, tree: BaseTree, finders: list[object]) -> None:
        self._tree = tree
        self._finders = finders

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in self._finders:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec:
                return self._in_copy(spec)
        return None

    def _in_copy(self, spec: ModuleSpec) -> ModuleSpec | None:
        if not spec.origin or self._tree.moved(spec.origin) == spec.origin:
            return spec
        origin = self._tree.moved(spec.origin)
        if not os.path.exists(origin):
            return None
        return importlib.util.spec_from_file_location(spec.name, origin)


class _BasePlugin:
    """Takes the place of pytest's main loop. Only the project's own plugins are configured."""

    def __init__(self, start: BaseStart, line: Connection) -> None:
        self._start = start
        self._line = line

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        for name, value in self._start.call.options.items():
            setattr(config.option, name, pickle.loads(value))
        configure_users_plugins(config, [str(self._start.tree.copy)])
        try:
            answer = self._serve(provider_of(config))
        except WindtunnelError as error:
            answer = BaseAnswer(frozenset(), {}, str(error))
        self._line.send(answer)
        return 0

    def _serve(self, provider: CorpusProvider) -> BaseAnswer:
        viewpoint = self._start.viewpoint
        listed = {}
        if provider.folder.exists():
            listing = provider.list_folder(provider.folder)
            listed = files_by_name(provider, set(listing.files) - set(listing.foreign))
        records: dict[str, FileRecord] = {}
        while True:
            request: BaseRequest = self._line.recv()
            names = set(request.names) & listed.keys()
            if request.listing is not None:
                names |= listed.keys() - request.listing
            paths = {listed[name]: name for name in names - records.keys()}
            viewpoints = dict.fromkeys(paths, viewpoint)
            for record in parse_for_plan(provider, (BEHAVIOUR, USAGE), viewpoint.moment, viewpoints):
                records[paths[record.path]] = replace(record, secrets={}, output="")
            if request.listing is not None:
                return BaseAnswer(frozenset(listed), records)
