"""An item whose outcome is a list of findings."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel import errors
from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.collect import text
from pytest_windtunnel.corpus.placeholders import MARK
from pytest_windtunnel.corpus.provider import provider_of
from pytest_windtunnel.corpus.records import DagCorpus


class FindingsItem(pytest.Item):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.provider = provider_of(self.config)
        # JSON-like values that travel with the test report, and so reach xdist's controller.
        self.results: dict[str, Any] = {}

    def conclude(self, findings: Iterable[Finding], corpus: DagCorpus) -> None:
        __tracebackhide__ = True
        settings = self.provider.settings
        self.results["placeholders"] = {
            text.printable(record.path): [
                text.printable(f"{each.kind.capitalize()} {each.key}") for each in lookups
            ]
            for record in corpus.survey.files
            if record.lookups and (lookups := record.placeholders)
        }
        # What quotes a placeholder is our doing, unless it stopped the import.
        kept = [finding for finding in findings if MARK not in finding.message or finding.frames]
        for group in text.by_cause(finding for finding in kept if finding.warning):
            location = group[0].location
            # pytest prints the place itself, and would add the source line if it could read the file.
            message = text.render(group, settings).removeprefix(f"{text.place(location, settings)}: ")
            path = text.printable(text.relative(location.path, settings))
            warnings.warn_explicit(message, getattr(errors, group[0].category), path, location.line or 0)
        if failures := [finding for finding in kept if not finding.warning]:
            raise errors.SmokeCheckFailure(text.render(failures, settings))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if not isinstance(excinfo.value, errors.SmokeCheckFailure | errors.WindtunnelError):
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
