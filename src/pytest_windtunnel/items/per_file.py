"""The items of each Dag file, and the hooks that collect them."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.checks.catalog import BUILT_IN, INTEGRITY, ROUNDTRIP, Check
from pytest_windtunnel.checks.param_cases import MalformedCases, read_cases
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.items import scope
from pytest_windtunnel.items.verdict import FindingsItem
from pytest_windtunnel.parsing.corpus import assemble, provider_of
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Listing, Location, ParsedFolder
from pytest_windtunnel.reports import terminal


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
        nodeid = terminal.place(
            Location(os.path.relpath(path, self._config.rootpath)), self._provider.settings
        )
        return DagFile.from_parent(
            parent,
            path=path,
            name=terminal.printable(path.name),
            nodeid=nodeid,
            root=self._root,
            skipped=self._files[path],
        )

    def _is_ignored(self, path: Path) -> bool:
        start = self._config.invocation_params.dir
        ignored = [start / name for name in self._config.getoption("ignore") or ()]
        globs = [start / name for name in self._config.getoption("ignore_glob") or ()]
        return any(map(path.is_relative_to, ignored)) or any(fnmatch(str(path), str(glob)) for glob in globs)


class DagFile(pytest.File):
    def __init__(self, *, root: Path, skipped: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.skipped = root, skipped

    def collect(self) -> Iterator[DagFileItem]:
        try:
            cases = read_cases(self.path.read_bytes())
        except MalformedCases as error:
            path = terminal.relative(str(self.path), provider_of(self.config).settings)
            raise self.CollectError(f"{path}:{error}") from None
        for name, params in {
            "dag-import": None,
            **{f"dag-params[{name}]": cases[name] for name in cases},
        }.items():
            item = DagFileItem.from_parent(self, name=terminal.printable(name), file=self, params=params)
            item.add_marker("db_test")
            yield item


class DagFileItem(FindingsItem):
    def __init__(self, *, file: DagFile, params: dict[str, Any] | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._file, self._params = file, params
        self.checks |= {ROUNDTRIP: True} if params is None else {}
        # Under the catalog's names, so that one comment or baseline entry serves both.
        self._run = [
            BUILT_IN[INTEGRITY],
            BUILT_IN[ROUNDTRIP] if params is None else Check(self.name, "param_cases"),
        ]

    def runtest(self) -> None:
        __tracebackhide__ = True
        if reason := self.provider.settings.reason_to_skip(self.path):
            pytest.skip(f"not checked: {reason}")
        corpus = self._parse()
        self.conclude(self._findings(corpus), corpus)

    def _parse(self) -> DagCorpus:
        checks = tuple(file_check for check in self._run for file_check in check.file_checks)
        job = Job(str(self.path), str(self._file.root), checks, self._params is None, argument=self._params)
        # A file that production would not import is never run.
        records = () if self._file.skipped else (self.provider.parse_file(job),)
        return assemble(ParsedFolder(job.root, Listing(), records))

    def _findings(self, corpus: DagCorpus) -> Iterator[Finding]:
        settings = self.provider.settings
        for check in self._run:
            yield from (replace(finding, check=check.name) for finding in check.findings(corpus, settings))
        if not corpus.dags and not corpus.import_errors:
            why = ": safe mode skips a file without the words airflow and dag" if self._file.skipped else ""
            fix = "If it is a helper, list it in .airflowignore or start its name with an underscore."
            yield Finding(Location(str(self.path)), f"declares no Dag{why}", fix, subject=("no", "Dag"))

    def reportinfo(self) -> tuple[Path, None, str]:
        # xdist can send only UTF-8, which a file's name need not be.
        return Path(terminal.printable(str(self.path))), None, self.nodeid
