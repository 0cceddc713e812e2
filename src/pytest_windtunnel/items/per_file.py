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
from pytest_windtunnel.checks.dag_params import MalformedCases, read_cases
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.items import scope
from pytest_windtunnel.items.verdict import FindingsItem
from pytest_windtunnel.parsing.corpus import assemble, provider_of
from pytest_windtunnel.parsing.jobs import Job
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Listing, Location, ParsedFolder
from pytest_windtunnel.reports import terminal


class PerFilePlugin:
    """Collects each Dag file below the folder of `--collect-dag-folder`, without importing it into pytest."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._provider = provider_of(config)
        self._root = folder
        if folder.is_relative_to(self._provider.folder):
            # A part of the Dag folder imports, and is ignored, as that part would be in production.
            self._root = self._provider.folder
        self._why_no_files = (
            f"No Dag file was found in {folder}. "
            "Set --collect-dag-folder or airflow_collect_dags_folder to the folder that holds your Dags."
        )
        self._collected: set[Path] = set()

    @cached_property
    def _files(self) -> dict[Path, bool]:
        """Each file that gets items, and whether safe mode skips it."""
        try:
            listing = self._provider.list_folder(self._root)
        except WindtunnelError as error:
            self._why_no_files = str(error)
            return {}
        skipped = set(listing.skipped)
        files = {}
        for name in sorted((*listing.files, *skipped)):
            if self._gets_items(Path(name)):
                files[Path(name)] = name in skipped
        return files

    def _gets_items(self, path: Path) -> bool:
        if path.suffix != ".py" or not path.is_relative_to(self._folder):
            return False
        return not path.name.startswith("_") and path.name != "conftest.py"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any]:
        outcome = yield
        if file_path.is_relative_to(self._folder) and file_path in self._files:
            # In place of pytest's own collector, which would import the file into this process.
            others = [node for node in outcome.get_result() if not isinstance(node, pytest.Module)]
            outcome.force_result([self._collector(parent, file_path), *others])

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, DagFile):
            self._collected.add(collector.path)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        if not scope.names_files(self._config):
            for collector in self._collectors_that_pytest_missed(session):
                items.extend(session.genitems(collector))
        yield

    def _collectors_that_pytest_missed(self, session: pytest.Session) -> Iterator[pytest.Collector]:
        """A collector for each file that pytest's own walk did not reach, as when `testpaths` leads elsewhere."""
        if not self._files:
            name = self._folder.name
            yield _UnusableFolder.from_parent(session, name=name, nodeid=name, reason=self._why_no_files)
        is_narrowed = any(path.is_relative_to(self._folder) for path in scope.positional_paths(self._config))
        if is_narrowed or not self._config.args:
            return
        for path in self._files:
            if path not in self._collected and not self._is_ignored(path):
                yield self._collector(session, path)

    def _collector(self, parent: pytest.Collector, path: Path) -> DagFile:
        # pytest gives a file outside its root no usable id.
        from_root = Location(os.path.relpath(path, self._config.rootpath))
        return DagFile.from_parent(
            parent,
            path=path,
            name=terminal.printable(path.name),
            nodeid=terminal.place(from_root, self._provider.settings),
            root=self._root,
            is_skipped=self._files[path],
        )

    def _is_ignored(self, path: Path) -> bool:
        """Whether `--ignore` or `--ignore-glob` covers the file."""
        start = self._config.invocation_params.dir
        ignored = self._config.getoption("ignore") or ()
        if any(path.is_relative_to(start / name) for name in ignored):
            return True
        globs = self._config.getoption("ignore_glob") or ()
        return any(fnmatch(str(path), str(start / glob)) for glob in globs)


class _UnusableFolder(pytest.Collector):
    """Reports a fault of the whole folder as one collection error, which also works on xdist's workers."""

    def __init__(self, *, reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._reason = reason

    def collect(self) -> list[pytest.Item]:
        raise self.CollectError(self._reason)


class DagFile(pytest.File):
    """One Dag file. It has an item for its import, and one for each of its `PYTEST_DAG_CASES`."""

    def __init__(self, *, root: Path, is_skipped: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = root
        # By safe mode, so that production does not import it.
        self.is_skipped = is_skipped

    def collect(self) -> Iterator[DagFileItem]:
        try:
            cases = read_cases(self.path.read_bytes())
        except MalformedCases as error:
            path = terminal.relative(str(self.path), provider_of(self.config).settings)
            raise self.CollectError(f"{path}:{error}") from None
        yield self._item("dag-import", params=None)
        for name, params in cases.items():
            yield self._item(f"dag-params[{name}]", params=params)

    def _item(self, name: str, *, params: dict[str, Any] | None) -> DagFileItem:
        item = DagFileItem.from_parent(self, name=terminal.printable(name), file=self, params=params)
        item.add_marker("db_test")
        return item


class DagFileItem(FindingsItem):
    """Imports one file. Without params it also serializes the Dags, and with params it has them validate those."""

    def __init__(self, *, file: DagFile, params: dict[str, Any] | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._file = file
        self._params = params
        # Under the catalog's names, so that one comment or baseline entry serves both.
        self._to_run = [BUILT_IN[INTEGRITY]]
        if params is None:
            self._to_run.append(BUILT_IN[ROUNDTRIP])
            self.checks[ROUNDTRIP] = True
        else:
            self._to_run.append(Check(self.name, module="dag_params"))

    def runtest(self) -> None:
        __tracebackhide__ = True
        reason = self.settings.reason_to_skip(self.path)
        if reason:
            pytest.skip(f"not checked: {reason}")
        corpus = self._parse()
        self.conclude(self._findings(corpus), corpus)

    def _parse(self) -> DagCorpus:
        """A corpus of this one file. It is empty if production would not import the file, which is then never run."""
        root = str(self._file.root)
        if self._file.is_skipped:
            return assemble(ParsedFolder(root, Listing(), files=()))
        checks = tuple(file_check for check in self._to_run for file_check in check.file_checks)
        job = Job(str(self.path), root, checks, serialize=self._params is None, argument=self._params)
        record = self.provider.parse_file(job)
        return assemble(ParsedFolder(root, Listing(), files=(record,)))

    def _findings(self, corpus: DagCorpus) -> Iterator[Finding]:
        for check in self._to_run:
            for finding in check.findings(corpus, self.settings):
                yield replace(finding, check=check.name)
        if not corpus.dags and not corpus.import_errors:
            yield self._declares_no_dag()

    def _declares_no_dag(self) -> Finding:
        message = "declares no Dag"
        if self._file.is_skipped:
            message += ": safe mode skips a file without the words airflow and dag"
        fix = "If it is a helper, list it in .airflowignore or start its name with an underscore."
        return Finding(Location(str(self.path)), message, fix, subject=("no", "Dag"))

    def reportinfo(self) -> tuple[Path, None, str]:
        # xdist can send only UTF-8, which a file's name need not be.
        return Path(terminal.printable(str(self.path))), None, self.nodeid
