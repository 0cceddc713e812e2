"""The lines at the end of a run. Under xdist they are made from the workers' reports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pytest

from pytest_windtunnel.collect.text import count, for_terminal, printable, relative
from pytest_windtunnel.corpus.records import FileRecord
from pytest_windtunnel.settings import Settings


def unseeded_keys(records: Iterable[FileRecord]) -> dict[str, list[str]]:
    """By the path of each file that ran on placeholders."""
    return {
        printable(record.path): [printable(f"{each.kind.capitalize()} {each.key}") for each in lookups]
        for record in records
        if record.lookups and (lookups := record.placeholders)
    }


def register_records(config: pytest.Config, settings: Settings) -> None:
    """The plugins that write files, of which a run must have one each."""
    if settings.smoke or settings.collect_folder:
        from pytest_windtunnel.collect.accepting.ledger import LedgerPlugin
        from pytest_windtunnel.collect.reports import ReportsPlugin

        config.pluginmanager.register(LedgerPlugin(config, settings))
        config.pluginmanager.register(ReportsPlugin(settings))


class SummaryPlugin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._failures: list[Any] = []
        self._summary: dict[str, Any] | None = None
        self._placeholders: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = getattr(report, "windtunnel", {})
        self._summary = results.get("summary", self._summary)
        self._placeholders.update(results.get("placeholders", {}))
        if "shortened" in results:
            self._failures.append(report)

    def pytest_sessionfinish(self) -> None:
        # By now JUnit has taken every finding, and the terminal has yet to print them.
        for report in self._failures:
            if traceback := getattr(report.longrepr, "reprtraceback", None):
                traceback.reprentries[-1].lines = report.windtunnel["shortened"].splitlines()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._placeholders:
            for line in self._placeholder_lines():
                terminalreporter.line(for_terminal(line), yellow=True)
        if summary := self._summary:
            sizes = ", ".join(
                count(summary[key], noun)
                for key, noun in (("files", "file"), ("dags", "Dag"), ("tasks", "task"))
            )
            reused = f" ({summary['reused']:,} reused from the cache)" if self._settings.cache else ""
            terminalreporter.line(f"Dag folder: {sizes} in {summary['seconds']:.1f} s{reused}")

    def _placeholder_lines(self) -> list[str]:
        files = {relative(path, self._settings): keys for path, keys in sorted(self._placeholders.items())}
        heading = f"{count(len(files), 'file')} ran on placeholders:"
        if self._settings.verbose:
            lines = [heading, *(f"    {path}: {', '.join(keys)}" for path, keys in files.items())]
        else:
            lines = [f"{heading} {', '.join(files)}"]
        keys = ", ".join(sorted({key for keys in files.values() for key in keys}))
        advice = "Seed them with airflow_variables_files, airflow_connections_files or the environment."
        return [*lines, f"    Not seeded: {keys}", f"    {advice}"]
