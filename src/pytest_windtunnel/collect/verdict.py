"""An item whose outcome is a list of findings."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel import errors
from pytest_windtunnel.checks import doubt
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.collect import text
from pytest_windtunnel.collect.accepting import matching
from pytest_windtunnel.collect.accepting.baseline import baseline_of
from pytest_windtunnel.collect.accepting.comments import Comments
from pytest_windtunnel.collect.reports.row import Row, row_for
from pytest_windtunnel.collect.summary import unseeded_keys
from pytest_windtunnel.corpus.provider import provider_of
from pytest_windtunnel.corpus.records import DagCorpus

# pytest spends four lines on each warning, so more than this many share one.
_OWN_WARNINGS = 3


class FindingsItem(pytest.Item):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.provider = provider_of(self.config)
        # The checks that it runs, and whether each sees only the sampled Dags.
        self.checks = {self.name: False}
        # JSON-like values that travel with the test report, and so reach xdist's controller.
        self.results: dict[str, Any] = {}

    def conclude(self, findings: Iterable[Finding], corpus: DagCorpus) -> None:
        __tracebackhide__ = True
        settings = self.provider.settings
        self.results["placeholders"] = unseeded_keys(corpus.survey.files)
        findings = list(findings)
        singles = (part for finding in findings for part in finding.parts or [finding])
        new = self._not_accepted(text.in_order(self._fit_to_show(singles, corpus)), corpus)
        self.results["checks"] = list(self.checks)
        self.results["findings"] = [list(row_for(finding, settings)) for finding in new]
        for whole in self._fit_to_show((finding for finding in findings if finding.parts), corpus):
            if (parts := {replace(part, check=whole.check) for part in whole.parts}) <= set(new):
                new = [*(finding for finding in new if finding not in parts), whole]
        self._warn([finding for finding in new if finding.warning])
        if failures := [finding for finding in new if not finding.warning]:
            self.results["shortened"] = text.render(failures, settings)
            raise errors.SmokeCheckFailure(text.render(failures, settings, cut=False))

    def _fit_to_show(self, findings: Iterable[Finding], corpus: DagCorpus) -> Iterator[Finding]:
        records = {dag.fileloc: record for record in corpus.survey.files for dag in record.dags}
        records |= {record.path: record for record in corpus.survey.files}
        masker = cache(lambda path: doubt.masker_for(records[path], self.provider.sandbox.seeds))
        for finding in findings:
            # A house rule may give a path from the root.
            path = os.path.join(self.provider.settings.root, finding.location.path)
            finding = replace(finding, location=replace(finding.location, path=path))
            finding = replace(finding, check=finding.check or self.name)
            if (record := records.get(path)) and record.lookups:
                words = {
                    name: masker(path).text(getattr(finding, name)) for name in ("message", "fix", "detail")
                }
                finding = replace(finding, **words)  # type: ignore[arg-type]
            if fair := doubt.allow_for_placeholders(finding, record):
                yield fair

    def _not_accepted(self, findings: list[Finding], corpus: DagCorpus) -> list[Finding]:
        settings, comments = self.provider.settings, Comments()
        excepted = {each for each in findings if not matching.is_import_error(each) and comments.cover(each)}
        entries = baseline_of(self.config, settings).entries
        match = matching.match((each for each in findings if each not in excepted), entries, settings)
        checked = matching.checked_entries(entries, self.checks, corpus, settings) if entries else Counter()
        self.results["baseline"] = {
            "accepted": [list(entry) for entry in match.accepted.elements()],
            "checked": [list(entry) for entry in checked.elements()],
            "excepted": [ascii((each.check, each.location, each.message)) for each in excepted],
            "acceptable": any(not (each.warning or matching.is_import_error(each)) for each in match.new),
        }
        return match.new

    def _warn(self, findings: list[Finding]) -> None:
        __tracebackhide__ = True
        settings = self.provider.settings
        for category in dict.fromkeys(finding.category for finding in findings):
            groups = text.by_cause(finding for finding in findings if finding.category == category)
            if not settings.verbose and len(groups) > _OWN_WARNINGS:
                groups = [[finding for group in groups for finding in group]]
            for group in groups:
                location = text.in_order(group)[0].location
                # pytest prints the place itself, and would add the source line if it could read the file.
                place = text.for_terminal(f"{text.place(location, settings)}: ")
                message = text.render(group, settings).removeprefix(place)
                path = text.for_terminal(text.relative(location.path, settings))
                warnings.warn_explicit(message, getattr(errors, category), path, location.line or 0)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if "findings" not in self.results:
            reason = text.printable(text.relative(excinfo.exconly(), self.provider.settings))
            reason = reason.removeprefix(f"{errors.__name__}.WindtunnelError: ")
            self.results["checks"] = list(self.checks)
            self.results["findings"] = [list(Row("error", "", 0, self.name, reason))]
        if not isinstance(
            excinfo.value, errors.SmokeCheckFailure | errors.WindtunnelError | errors.SmokeWarning
        ):
            # A house rule raised, and only its own frames are of interest.
            ours = Path(errors.__file__).parent
            start = max(
                index
                for index, entry in enumerate(excinfo.traceback)
                if Path(entry.path).is_relative_to(ours)
            )
            excinfo.traceback = excinfo.traceback[start + 1 :] or excinfo.traceback[start:]
            return excinfo.getrepr(style="short", tbfilter=False)
        report = excinfo.getrepr(style="value", chain=False)
        if report.reprcrash:
            # The short summary and JUnit's `message` get the first line; the body has them all.
            report.reprcrash.message = str(excinfo.value).partition("\n")[0]
        return report

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name
