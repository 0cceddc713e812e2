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
from pytest_windtunnel.checks.dag_bag_integrity import SLOW
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.records import DagCorpus, Finding
from pytest_windtunnel.reports import acceptance, terminal
from pytest_windtunnel.reports.baseline import Entry, baseline_of
from pytest_windtunnel.reports.checked_entries import checked_entries
from pytest_windtunnel.reports.comments import Comments
from pytest_windtunnel.reports.grouping import by_cause, in_order, merged_at_helpers
from pytest_windtunnel.reports.item_results import BaselineUse, ItemResults, unseeded_keys
from pytest_windtunnel.reports.rows import Row, row_for

# pytest spends four lines on each warning, so more than this many share one.
_OWN_WARNINGS = 3


class FindingsItem(pytest.Item):
    """A subclass runs checks, and gives their findings to `conclude`, which warns, fails or passes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.provider = provider_of(self.config)
        self.settings = self.provider.settings
        # The checks that it runs, and whether each sees only the sampled Dags.
        self.checks = {self.name: False}
        self.results = ItemResults()

    def conclude(self, findings: Iterable[Finding], corpus: DagCorpus) -> None:
        """Drop the findings that comments or the baseline accept. Warn of the others, or fail with them."""
        __tracebackhide__ = True
        self.results.unseeded = unseeded_keys(corpus.folder.files)
        named = [replace(finding, check=finding.check or self.name) for finding in findings]
        singles = [single for finding in named for single in _singles_of(finding)]
        new = self._not_accepted(in_order(singles), corpus)
        self.results.checks = tuple(self.checks)
        self.results.rows = tuple(row_for(self._as_judged(finding), self.settings) for finding in new)
        shown = [self._as_judged(finding) for finding in _summed_up(new, named)]
        self._warn([finding for finding in shown if finding.warning])
        failures = [finding for finding in shown if not finding.warning]
        if failures:
            self.results.shortened = terminal.render(failures, self.settings)
            raise errors.SmokeCheckFailure(terminal.render(failures, self.settings, cut=False))

    def _as_judged(self, finding: Finding) -> Finding:
        """The finding, made a failure if `airflow_smoke_strict` asks for that."""
        if self.settings.strict and finding.category != SLOW:
            return replace(finding, warning=False)
        return finding

    def _not_accepted(self, findings: list[Finding], corpus: DagCorpus) -> list[Finding]:
        """The findings that are new. What became of the others goes into the item's results."""
        comments = Comments()
        excepted = []
        remaining = []
        for finding in findings:
            if not acceptance.is_import_error(finding) and comments.cover(finding):
                excepted.append(finding)
            else:
                remaining.append(finding)
        entries = baseline_of(self.config, self.settings).entries
        match = acceptance.match(merged_at_helpers(remaining), entries, self.settings)
        checked: Counter[Entry] = Counter()
        if entries:
            checked = checked_entries(entries, self.checks, corpus, self.settings)
        self.results.baseline = BaselineUse(
            accepted=tuple(match.accepted),
            checked=tuple(checked.elements()),
            excepted=tuple(_identity(finding) for finding in merged_at_helpers(excepted)),
            has_acceptable_failure=any(self._is_acceptable_failure(finding) for finding in match.new),
        )
        return match.new

    def _is_acceptable_failure(self, finding: Finding) -> bool:
        return acceptance.is_acceptable(finding) and not self._as_judged(finding).warning

    def _warn(self, findings: list[Finding]) -> None:
        __tracebackhide__ = True
        by_category: dict[str, list[Finding]] = {}
        for finding in findings:
            by_category.setdefault(finding.category, []).append(finding)
        for of_category in by_category.values():
            ordered = in_order(of_category)
            groups = by_cause(ordered)
            if len(groups) > _OWN_WARNINGS and not self.settings.verbose:
                groups = [ordered]
            for group in groups:
                self._warn_once(group)

    def _warn_once(self, findings: list[Finding]) -> None:
        """Issue one warning for these findings, at the place of the first."""
        __tracebackhide__ = True
        first = findings[0]
        # pytest prints the place itself, and would add the source line if it could read the file.
        place = terminal.for_terminal(f"{terminal.place(first.location, self.settings)}: ")
        message = terminal.render(findings, self.settings).removeprefix(place)
        path = terminal.for_terminal(terminal.relative(first.location.path, self.settings))
        warnings.warn_explicit(message, getattr(errors, first.category), path, first.location.line or 0)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: object = None) -> Any:
        if not self.results.checks:
            self._note_that_it_could_not_run(excinfo)
        if not isinstance(
            excinfo.value, errors.SmokeCheckFailure | errors.WindtunnelError | errors.SmokeWarning
        ):
            # A house rule raised.
            _drop_our_frames(excinfo)
            return excinfo.getrepr(style="short", tbfilter=False)
        report = excinfo.getrepr(style="value", chain=False)
        if report.reprcrash:
            # The short summary and JUnit's `message` get the first line; the body has them all.
            report.reprcrash.message, _, _ = str(excinfo.value).partition("\n")
        return report

    def _note_that_it_could_not_run(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        reason = terminal.printable(terminal.relative(excinfo.exconly(), self.settings))
        if isinstance(excinfo.value, errors.WindtunnelError):
            # The name of our own class tells the reader nothing.
            _, _, reason = reason.partition(": ")
        self.results.checks = tuple(self.checks)
        self.results.rows = (Row(level="error", path="", line=0, check=self.name, message=reason),)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name


def _singles_of(finding: Finding) -> list[Finding]:
    """The findings that this one sums up, or else itself. Each is accepted, and annotated, on its own."""
    if not finding.parts:
        return [finding]
    return [replace(part, check=finding.check) for part in finding.parts]


def _summed_up(singles: list[Finding], findings: list[Finding]) -> list[Finding]:
    """The singles, with each finding whose parts are all among them in place of those parts."""
    for finding in findings:
        if not finding.parts:
            continue
        parts = set(_singles_of(finding))
        if parts.issubset(singles):
            singles = [single for single in singles if single not in parts]
            singles.append(finding)
    return singles


def _identity(finding: Finding) -> str:
    return ascii((finding.check, finding.location, finding.message))


def _drop_our_frames(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    """Start the traceback after the last frame of this package, unless that is where it ends."""
    ours = Path(errors.__file__).parent
    last = 0
    for index, entry in enumerate(excinfo.traceback):
        if Path(entry.path).is_relative_to(ours):
            last = index
    excinfo.traceback = excinfo.traceback[last + 1 :] or excinfo.traceback[last:]
