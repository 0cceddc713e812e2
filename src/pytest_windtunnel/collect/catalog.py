"""The `::smoke::` items."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest

from pytest_windtunnel.checks.catalog import CATALOG, INTEGRITY
from pytest_windtunnel.checks.finding import Check, Finding
from pytest_windtunnel.checks.rules import house_rules
from pytest_windtunnel.collect.verdict import FindingsItem
from pytest_windtunnel.corpus.jobs import SERIALIZE
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.errors import SmokeColocationWarning, WindtunnelError
from pytest_windtunnel.sandbox.database import stored_pools

NODE_ID = "::smoke"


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
        self.checks = {check.name: SERIALIZE in check.wants}
        # One surviving item speaks for the whole catalog, so that a fault of the folder is told once.
        self.leads = False
        self.colocation_advice: str | None = None

    def runtest(self) -> None:
        __tracebackhide__ = True
        corpus = self._corpus()
        sandbox = self.provider.sandbox
        pools = {**sandbox.seeds.pools, **stored_pools(sandbox), **sandbox.settings.pools}
        findings = list(self.check.find(corpus, replace(sandbox.settings, pools=pools)))
        if odd := [finding for finding in findings if not isinstance(finding, Finding)]:
            raise WindtunnelError(f"{self.name} must yield pytest_windtunnel.Finding objects, not {odd[0]!r}")
        if self.colocation_advice:
            warnings.warn_explicit(self.colocation_advice, SmokeColocationWarning, self.nodeid, 0)
        self.results["known"] = [check.name for check in (*CATALOG, *house_rules(self.config))]
        self.conclude(findings, corpus)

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
        except WindtunnelError:
            if self.leads:
                raise
            pytest.skip("there are no Dags to check")
        return corpus


def _summary(corpus: DagCorpus) -> dict[str, Any]:
    survey = corpus.survey
    return {
        "files": len(survey.files),
        "dags": len(corpus.dags),
        "tasks": sum(len(dag.tasks) for dag in corpus.dags.values()),
        "seconds": survey.seconds,
        "reused": survey.reused,
    }
