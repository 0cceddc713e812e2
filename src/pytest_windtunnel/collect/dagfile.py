"""The items of one Dag file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.checks import integrity, roundtrip
from pytest_windtunnel.checks.catalog import INTEGRITY, ROUNDTRIP
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.collect import text
from pytest_windtunnel.collect.cases import MalformedCases, read_cases
from pytest_windtunnel.collect.verdict import FindingsItem
from pytest_windtunnel.corpus.assemble import assemble
from pytest_windtunnel.corpus.jobs import SERIALIZE, Job
from pytest_windtunnel.corpus.provider import provider_of
from pytest_windtunnel.corpus.records import DagCorpus, Listing, Location, Survey


class DagFile(pytest.File):
    def __init__(self, *, root: Path, skipped: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root, self.skipped = root, skipped

    def collect(self) -> Iterator[DagFileItem]:
        try:
            cases = read_cases(self.path.read_bytes())
        except MalformedCases as error:
            path = text.relative(str(self.path), provider_of(self.config).settings)
            raise self.CollectError(f"{path}:{error}") from None
        for name, params in {
            "dag-import": None,
            **{f"dag-params[{name}]": cases[name] for name in cases},
        }.items():
            item = DagFileItem.from_parent(self, name=text.printable(name), file=self, params=params)
            item.add_marker("db_test")
            yield item


class DagFileItem(FindingsItem):
    def __init__(self, *, file: DagFile, params: dict[str, Any] | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._file, self._params = file, params
        self.checks |= {ROUNDTRIP: True} if params is None else {}

    def runtest(self) -> None:
        __tracebackhide__ = True
        corpus = self._parse()
        self.conclude(self._findings(corpus), corpus)

    def _parse(self) -> DagCorpus:
        wants = frozenset({SERIALIZE, "twins"} if self._params is None else {"params"})
        job = Job(str(self.path), str(self._file.root), wants, arguments={"params": self._params})
        # A file that production would not import is never run.
        records = () if self._file.skipped else (self.provider.parse_file(job),)
        return assemble(Survey(job.root, Listing(), records))

    def _findings(self, corpus: DagCorpus) -> Iterator[Finding]:
        settings = self.provider.settings
        # Under the catalog's names, so that one comment or baseline entry serves both.
        yield from (replace(each, check=INTEGRITY) for each in integrity.find(corpus, settings))
        yield from (replace(each, check=ROUNDTRIP) for each in roundtrip.find(corpus, settings))
        for problem in corpus.observations("params"):
            fix = "Correct the case in PYTEST_DAG_CASES, or the Dag's params."
            yield Finding(problem.location, f"Dag {problem.dag_id!r} {problem.quotes[0]}", fix)
        if not corpus.dags and not corpus.import_errors:
            why = ": safe mode skips a file without the words airflow and dag" if self._file.skipped else ""
            fix = "If it is a helper, list it in .airflowignore or start its name with an underscore."
            yield Finding(Location(str(self.path)), f"declares no Dag{why}", fix)

    def reportinfo(self) -> tuple[Path, None, str]:
        # xdist can send only UTF-8, which a file's name need not be.
        return Path(text.printable(str(self.path))), None, self.nodeid
