"""The `::smoke::` items, and the hooks that add them to a run."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.analysis.dag_files import makes_dag
from pytest_windtunnel.checks.catalog import CATALOG, INTEGRITY, Check, choose_checks
from pytest_windtunnel.errors import SmokeColocationWarning, WindtunnelError
from pytest_windtunnel.items import scope
from pytest_windtunnel.items.house_rules import house_rules
from pytest_windtunnel.items.verdict import FindingsItem
from pytest_windtunnel.parsing.corpus import NoDagsError, provider_of
from pytest_windtunnel.parsing.records import DagCorpus, Finding
from pytest_windtunnel.reports.item_results import summary_of
from pytest_windtunnel.sandbox.database import stored_pools

NODE_ID = "::smoke"
_NO_DAGS = "there are no Dags to check"
_HOLDS_TESTS = re.compile(rb"\bdef test|\bclass \w*Test|\b(import|from) (pytest|unittest)\b")
# An item gets at least this many seconds beyond the time that the parse may take.
_LEAST_SPARE_SECONDS = 30


class SmokePlugin:
    """Adds an item for each check after the user's own tests, and tells the parse which checks survived selection."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._provider = provider_of(config)
        self._settings = self._provider.settings
        # pytest cannot resolve a node id that has no path, so those are taken out of its arguments.
        self._named = [arg for arg in config.args if arg == NODE_ID or arg.startswith(f"{NODE_ID}::")]
        config.args[:] = [arg for arg in config.args if arg not in self._named]

    def checks(self) -> list[Check]:
        """The enabled checks that this run's arguments leave in scope."""
        checks = choose_checks(self._settings, house_rules(self._config))
        if NODE_ID in self._named:
            return checks
        if self._named:
            return self._named_checks(checks)
        if not scope.names_files(self._config):
            return checks
        if any(scope.markers_ask_for(self._config, "smoke", marker_names(check)) for check in checks):
            return checks
        return []

    def _named_checks(self, checks: list[Check]) -> list[Check]:
        by_node = {f"{NODE_ID}::{check.name}": check for check in checks}
        for node in self._named:
            if node not in by_node:
                raise pytest.UsageError(f"not found: {node} is not an enabled item of the smoke catalog")
        return [check for node, check in by_node.items() if node in self._named]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Start Airflow now, so that it loads while pytest collects, unless this process may never need it."""
        if not self.checks() or self._config.option.collectonly or self._settings.cache:
            return
        if not scope.is_worker(self._config) and not scope.is_controller(self._config):
            self._provider.pool.start()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if scope.names_files(self._config) and not self.checks():
            terminalreporter.line(
                "The smoke catalog was left out, because a file was named. -m smoke runs it."
            )

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Keep pytest from importing a Dag file that is named like a test module. None leaves the choice to pytest."""
        path = collection_path
        if self._settings.collect_folder or "test" not in path.name or path.suffix != ".py":
            return None
        if not path.is_relative_to(self._provider.folder) or not path.is_file():
            return None
        source = path.read_bytes()
        if makes_dag(source) and not _HOLDS_TESTS.search(source):
            return True
        return None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        # Before the yield, so that -k, -m and --deselect see the items.
        checks = self.checks()
        if checks:
            seconds = self._time_limit()
            catalog = Catalog.from_parent(
                session, name="smoke", nodeid=NODE_ID, checks=checks, seconds=seconds
            )
            items.extend(session.genitems(catalog))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        surviving = {item.name: item for item in session.items if isinstance(item, CatalogItem)}
        for item in surviving.values():
            self._provider.want(item.check.file_checks, serialize=item.check.serializes)
        # By the catalog's order, which a plugin that shuffles the items does not change.
        for check in self.checks():
            if check.name in surviving:
                surviving[check.name].leads = True
                break

    def _time_limit(self) -> float:
        """The seconds that an item may take: enough for every file to use its whole timeout, and as much again."""
        files = max(1, _count_python_files(self._provider.folder))
        total = self._seconds_for_one_file() * files
        return total + max(_LEAST_SPARE_SECONDS, total)

    def _seconds_for_one_file(self) -> float:
        option = self._provider.sandbox.option("core", "dagbag_import_timeout") or ""
        if re.fullmatch(r"\d+\.?\d*", option) and float(option) > 0:
            return float(option)
        return self._settings.parse_timeout


def _count_python_files(folder: Path) -> int:
    seen = set()
    total = 0
    for path, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(path)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        total += len([name for name in files if name.endswith(".py")])
    return total


class Catalog(pytest.Collector):
    """The parent of the `::smoke::` items."""

    def __init__(self, *, checks: list[Check], seconds: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._checks = checks
        self._seconds = seconds

    def collect(self) -> Iterator[CatalogItem]:
        for check in self._checks:
            item = CatalogItem.from_parent(self, name=check.name, check=check)
            for marker in marker_names(check):
                if marker == "timeout":
                    item.add_marker(pytest.mark.timeout(self._seconds))
                else:
                    item.add_marker(marker)
            yield item


def marker_names(check: Check) -> list[str]:
    """The markers that the check's item carries."""
    names = ["smoke", "timeout"]
    if check.db_test:
        names.append("db_test")
    return names


class CatalogItem(FindingsItem):
    """The item of one check or house rule, for the whole Dag folder."""

    def __init__(self, *, check: Check, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.check = check
        self.checks = {check.name: check.serializes}
        # One surviving item speaks for the whole catalog, so that a fault of the folder is told once.
        self.leads = False
        self.colocation_advice: str | None = None

    def runtest(self) -> None:
        __tracebackhide__ = True
        corpus = self._corpus()
        is_idle = not corpus.dags and self.name != INTEGRITY
        findings = self._findings(corpus, is_idle=is_idle)
        if self.colocation_advice:
            warnings.warn_explicit(self.colocation_advice, SmokeColocationWarning, self.nodeid, 0)
        self.results.known_checks = tuple(check.name for check in (*CATALOG, *house_rules(self.config)))
        if self.settings.report:
            self.results.descriptions = {self.name: self.check.summary}
        if findings or not is_idle:
            self.conclude(findings, corpus)
        if is_idle:
            pytest.skip(_NO_DAGS)

    def _findings(self, corpus: DagCorpus, *, is_idle: bool) -> list[Finding]:
        __tracebackhide__ = True
        sandbox = self.provider.sandbox
        pools = {**sandbox.seeds.pools, **stored_pools(sandbox), **self.settings.pools}
        check = self.check
        if is_idle:
            # There is no folder of Dags to judge, but what a file did before it failed may say why it did.
            check = replace(check, in_folder=False)
        return list(check.findings(corpus, replace(self.settings, pools=pools)))

    def _corpus(self) -> DagCorpus:
        """The parsed folder. If there is none to check, the leading item fails and the others are skipped."""
        __tracebackhide__ = True
        try:
            corpus = self.provider.nonempty_corpus()
        except WindtunnelError as error:
            self.results.has_no_dags = isinstance(error, NoDagsError)
            if self.leads:
                raise
            pytest.skip(_NO_DAGS)
        self.results.summary = summary_of(corpus)
        if not corpus.dags and self.leads and self.name != INTEGRITY:
            raise WindtunnelError(
                f"No Dag was found in {self.provider.folder}, because its files do not import. "
                f"{INTEGRITY} says why; check --dag-folder or airflow_dags_folder too."
            )
        return corpus
