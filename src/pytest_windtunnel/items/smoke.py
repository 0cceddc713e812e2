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

from pytest_windtunnel.checks.catalog import CATALOG, INTEGRITY, Check, choose_checks
from pytest_windtunnel.checks.house_rules import house_rules
from pytest_windtunnel.errors import SmokeColocationWarning, WindtunnelError
from pytest_windtunnel.items import scope
from pytest_windtunnel.items.verdict import FindingsItem
from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.corpus import NoDagsError, provider_of
from pytest_windtunnel.parsing.records import DagCorpus
from pytest_windtunnel.sandbox.database import stored_pools

NODE_ID = "::smoke"
_NO_DAGS = "there are no Dags to check"
_MAKES_DAG = re.compile(rb"\bDAG\(|@dag\b")
_HOLDS_TESTS = re.compile(rb"\bdef test|\bclass \w*Test|\b(import|from) (pytest|unittest)\b")


class SmokePlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._provider = provider_of(config)
        self._settings = self._provider.settings
        # pytest cannot resolve a node id that has no path, so those are taken out of its arguments.
        self._named = [arg for arg in config.args if arg == NODE_ID or arg.startswith(f"{NODE_ID}::")]
        config.args[:] = [arg for arg in config.args if arg not in self._named]

    def checks(self) -> list[Check]:
        """Those that this run's arguments leave in scope."""
        checks = choose_checks(self._settings, house_rules(self._config))
        if self._named and NODE_ID not in self._named:
            nodes = {f"{NODE_ID}::{check.name}": check for check in checks}
            if unknown := [arg for arg in self._named if arg not in nodes]:
                raise pytest.UsageError(
                    f"not found: {unknown[0]} is not an enabled item of the smoke catalog"
                )
            return [check for node, check in nodes.items() if node in self._named]
        asked_for = any(scope.markers_ask_for(self._config, "smoke", marker_names(check)) for check in checks)
        return checks if self._named or asked_for or not scope.names_files(self._config) else []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        # Airflow then loads while pytest collects. Of several workers, only one will need it.
        alone = not hasattr(self._config, "workerinput") and not scope.is_controller(self._config)
        if self.checks() and alone and not self._config.option.collectonly and not self._settings.cache:
            self._provider.pool.start()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if scope.names_files(self._config) and not self.checks():
            terminalreporter.line(
                "The smoke catalog was left out, because a file was named. -m smoke runs it."
            )

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A Dag file called test_x.py is no test module, and must not be imported into pytest."""
        path = collection_path
        if "test" in path.name and path.suffix == ".py" and not self._settings.collect_folder:
            source = (
                path.read_bytes() if path.is_relative_to(self._provider.folder) and path.is_file() else b""
            )
            return True if _MAKES_DAG.search(source) and not _HOLDS_TESTS.search(source) else None
        return None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        # Before the yield, so that -k, -m and --deselect see the items.
        if checks := self.checks():
            catalog = Catalog.from_parent(
                session, name="smoke", nodeid=NODE_ID, checks=checks, seconds=self._seconds()
            )
            items.extend(session.genitems(catalog))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        surviving = {item.name: item for item in session.items if isinstance(item, CatalogItem)}
        for item in surviving.values():
            self._provider.want(item.check.file_checks, serialize=item.check.serializes)
        for check in [check for check in self.checks() if check.name in surviving][:1]:
            surviving[check.name].leads = True

    def _seconds(self) -> float:
        """Enough for every file to use its whole timeout, and as much again."""
        option = self._provider.sandbox.option("core", "dagbag_import_timeout") or ""
        per_file = (
            float(option)
            if re.fullmatch(r"\d+\.?\d*", option) and float(option)
            else self._settings.parse_timeout
        )
        total = per_file * max(1, _count_python_files(self._provider.folder))
        return total + max(30, total)


def _count_python_files(folder: Path) -> int:
    seen, total = set(), 0
    for path, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(path)) in seen:
            folders.clear()
        else:
            seen.add(real)
            total += sum(name.endswith(".py") for name in files)
    return total


class Catalog(pytest.Collector):
    def __init__(self, *, checks: list[Check], seconds: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._checks, self._seconds = checks, seconds

    def collect(self) -> Iterator[CatalogItem]:
        for check in self._checks:
            item = CatalogItem.from_parent(self, name=check.name, check=check)
            for marker in marker_names(check):
                item.add_marker(pytest.mark.timeout(self._seconds) if marker == "timeout" else marker)
            yield item


def marker_names(check: Check) -> tuple[str, ...]:
    return ("smoke", "timeout", "db_test") if check.db_test else ("smoke", "timeout")


class CatalogItem(FindingsItem):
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
        sandbox = self.provider.sandbox
        pools = {**sandbox.seeds.pools, **stored_pools(sandbox), **sandbox.settings.pools}
        is_idle = not corpus.dags and self.name != INTEGRITY
        # What a file did before it failed may say why it did.
        check = replace(self.check, in_folder=False) if is_idle else self.check
        findings = list(check.findings(corpus, replace(sandbox.settings, pools=pools)))
        if self.colocation_advice:
            warnings.warn_explicit(self.colocation_advice, SmokeColocationWarning, self.nodeid, 0)
        self.results["known"] = [check.name for check in (*CATALOG, *house_rules(self.config))]
        if sandbox.settings.report:
            self.results["summaries"] = {self.name: self.check.summary}
        if findings or not is_idle:
            self.conclude(findings, corpus)
        if is_idle:
            pytest.skip(_NO_DAGS)

    def _corpus(self) -> DagCorpus:
        __tracebackhide__ = True
        try:
            corpus = self.provider.nonempty_corpus()
            self.results["summary"] = _summary(corpus)
            if not corpus.dags and self.leads and self.name != INTEGRITY:
                raise WindtunnelError(
                    f"No Dag was found in {self.provider.folder}, because its files do not import. "
                    f"{INTEGRITY} says why; check --dag-folder or airflow_dags_folder too."
                )
        except WindtunnelError as error:
            self.results["no_dags"] = isinstance(error, NoDagsError)
            if self.leads:
                raise
            pytest.skip(_NO_DAGS)
        return corpus


def _summary(corpus: DagCorpus) -> dict[str, Any]:
    folder = corpus.folder
    return {
        "files": len(corpus.dagbag_stats),
        "dags": len(corpus.dags),
        "tasks": sum(len(dag.tasks) for dag in corpus.dags.values()),
        "seconds": folder.seconds,
        "reused": folder.reused,
        "misses": codec.dumps(folder.misses),
        "foreign": list(folder.listing.foreign),
    }
