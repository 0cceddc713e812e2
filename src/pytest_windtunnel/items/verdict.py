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
from pytest_windtunnel.items import baseline, terminal
from pytest_windtunnel.items.ci_reports import Row, row_for
from pytest_windtunnel.items.comments import Comments
from pytest_windtunnel.items.terminal import unseeded_keys
from pytest_windtunnel.parsing.corpus import provider_of
from pytest_windtunnel.parsing.records import DagCorpus, Finding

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
        self.results["findings"] = [list(row_for(finding, settings)) for finding in new]
        for whole in (finding for finding in findings if finding.parts):
            if (parts := {replace(part, check=whole.check) for part in whole.parts}) <= set(new):
                new = [*(finding for finding in new if finding not in parts), whole]
        self._warn([finding for finding in new if finding.warning])
        if failures := [finding for finding in new if not finding.warning]:
            self.results["shortened"] = terminal.render(failures, settings)
            raise errors.SmokeCheckFailure(terminal.render(failures, settings, cut=False))

    def _not_accepted(self, findings: list[Finding], corpus: DagCorpus) -> list[Finding]:
        settings, comments = self.provider.settings, Comments()
        excepted = {
            found for found in findings if not baseline.is_import_error(found) and comments.cover(found)
        }
        entries = baseline.baseline_of(self.config, settings).entries
        match = baseline.match((found for found in findings if found not in excepted), entries, settings)
        checked = baseline.checked_entries(entries, self.checks, corpus, settings) if entries else Counter()
        self.results["baseline"] = {
            "accepted": [list(entry) for entry in match.accepted.elements()],
            "checked": [list(entry) for entry in checked.elements()],
            "excepted": [ascii((found.check, found.location, found.message)) for found in excepted],
            "acceptable": any(not (found.warning or baseline.is_import_error(found)) for found in match.new),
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
