"""An item whose outcome is a list of findings."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel import errors
from pytest_windtunnel.checks.catalog import is_by_helper
from pytest_windtunnel.checks.dag_bag_integrity import SLOW
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location
from pytest_windtunnel.reports import acceptance, terminal
from pytest_windtunnel.reports.baseline import baseline_of, steady
from pytest_windtunnel.reports.comments import Comments
from pytest_windtunnel.reports.rows import Row, rows_for
from pytest_windtunnel.reports.terminal import unseeded_keys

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
        self.results["placeholders"] = unseeded_keys(corpus.folder.files)
        findings = [replace(finding, check=finding.check or self.name) for finding in findings]
        singles = (
            replace(part, check=finding.check) for finding in findings for part in finding.parts or [finding]
        )
        new = self._not_accepted(terminal.in_order(singles), corpus)
        self.results["checks"] = list(self.checks)
        self.results["findings"] = [list(row) for row in rows_for(map(self._as_judged, new), settings)]
        for whole in (finding for finding in findings if finding.parts):
            if (parts := {replace(part, check=whole.check) for part in whole.parts}) <= set(new):
                new = [*(finding for finding in new if finding not in parts), whole]
        new = list(map(self._as_judged, new))
        self._warn([finding for finding in new if finding.warning])
        if failures := [finding for finding in new if not finding.warning]:
            self.results["shortened"] = terminal.render(failures, settings)
            raise errors.SmokeCheckFailure(terminal.render(failures, settings, cut=False))

    def _as_judged(self, finding: Finding) -> Finding:
        is_promoted = self.provider.settings.strict and finding.category != SLOW
        return replace(finding, warning=False) if is_promoted else finding

    def _not_accepted(self, findings: list[Finding], corpus: DagCorpus) -> list[Finding]:
        settings, comments = self.provider.settings, Comments()
        excepted = {
            found for found in findings if not acceptance.is_import_error(found) and comments.cover(found)
        }
        entries = baseline_of(self.config, settings).entries
        match = acceptance.match(
            _merged(found for found in findings if found not in excepted), entries, settings
        )
        checked = acceptance.checked_entries(entries, self.checks, corpus, settings) if entries else Counter()
        self.results["baseline"] = {
            "accepted": [
                [
                    list(entry),
                    steady(found.message, settings) if found.subject else "",
                    terminal.printable(terminal.headline(found, settings)),
                    list(map(list, used)),
                ]
                for found, entry, used in match.accepted
            ],
            "checked": [list(entry) for entry in checked.elements()],
            "excepted": [ascii((found.check, found.location, found.message)) for found in _merged(excepted)],
            "acceptable": any(
                acceptance.is_acceptable(found) and not self._as_judged(found).warning for found in match.new
            ),
        }
        return match.new

    def _warn(self, findings: list[Finding]) -> None:
        __tracebackhide__ = True
        settings = self.provider.settings
        for category in dict.fromkeys(finding.category for finding in findings):
            groups = terminal.by_cause(finding for finding in findings if finding.category == category)
            if not settings.verbose and len(groups) > _OWN_WARNINGS:
                groups = [[finding for group in groups for finding in group]]
            for group in groups:
                location = terminal.in_order(group)[0].location
                # pytest prints the place itself, and would add the source line if it could read the file.
                place = terminal.for_terminal(f"{terminal.place(location, settings)}: ")
                message = terminal.render(group, settings).removeprefix(place)
                path = terminal.for_terminal(terminal.relative(location.path, settings))
                warnings.warn_explicit(message, getattr(errors, category), path, location.line or 0)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if "findings" not in self.results:
            reason = terminal.printable(terminal.relative(excinfo.exconly(), self.provider.settings))
            reason = (
                reason.partition(": ")[2] if isinstance(excinfo.value, errors.WindtunnelError) else reason
            )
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


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """Those that lead to the same thing on one line of a helper become one finding, at that line."""
    groups: dict[object, list[Finding]] = {}
    for found in terminal.in_order(findings):
        key = (found.check, found.location.via or found.location, found.subject)
        groups.setdefault(key if is_by_helper(found.check) else found, []).append(found)
    merged = []
    for first, *others in groups.values():
        inner = first.location.via or first.location
        if others or (is_by_helper(first.check) and inner.path != first.location.path):
            origins = tuple(Location(found.location.path, found.location.line) for found in (first, *others))
            first = replace(first, location=inner, origins=origins)
        merged.append(first)
    return terminal.in_order(merged)
