"""The lines at the end of a run. Under xdist they are made from the workers' reports."""

from __future__ import annotations

from typing import Any

import pytest

from pytest_windtunnel.collect.text import count, printable, relative
from pytest_windtunnel.settings import Settings


class SummaryPlugin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._summary: dict[str, Any] | None = None
        self._placeholders: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = getattr(report, "windtunnel", {})
        self._summary = results.get("summary", self._summary)
        self._placeholders.update(results.get("placeholders", {}))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._placeholders:
            files = sorted(relative(path, self._settings) for path in self._placeholders)
            keys = sorted({key for keys in self._placeholders.values() for key in keys})
            terminalreporter.line(
                printable(f"{count(len(files), 'file')} ran on placeholders: {', '.join(files)}"), yellow=True
            )
            terminalreporter.line(printable(f"    Not seeded: {', '.join(keys)}"), yellow=True)
        if summary := self._summary:
            sizes = ", ".join(
                count(summary[key], noun)
                for key, noun in (("files", "file"), ("dags", "Dag"), ("tasks", "task"))
            )
            reused = f" ({summary['reused']:,} reused from the cache)" if self._settings.cache else ""
            terminalreporter.line(f"Dag folder: {sizes} in {summary['seconds']:.1f} s{reused}")
