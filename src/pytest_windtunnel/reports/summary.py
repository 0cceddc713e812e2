"""The lines at the end of a run. Under xdist they are made from the workers' reports."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import pytest

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.records import Miss
from pytest_windtunnel.reports.rows import Tally, counts
from pytest_windtunnel.reports.terminal import count, for_terminal, place, relative
from pytest_windtunnel.settings import Settings

_FILES_NAMED = 10


class SummaryPlugin:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._failures: list[Any] = []
        self._summary: dict[str, Any] | None = None
        self._placeholders: dict[str, list[str]] = {}
        self._has_no_dags = False
        self._tally = Tally()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = getattr(report, "windtunnel", {})
        self._summary = results.get("summary", self._summary)
        if self._settings.parse_secrets != "off":
            self._placeholders.update(results.get("placeholders", {}))
        self._has_no_dags |= results.get("no_dags", False)
        self._tally.add(results)
        if "shortened" in results:
            self._failures.append(report)

    def pytest_sessionfinish(self) -> None:
        # By now JUnit has taken every finding, and the terminal has yet to print them.
        for report in self._failures:
            if traceback := getattr(report.longrepr, "reprtraceback", None):
                traceback.reprentries[-1].lines = report.windtunnel["shortened"].splitlines()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if summary := self._summary:
            sizes = ", ".join(
                count(summary[key], noun)
                for key, noun in (("files", "file"), ("dags", "Dag"), ("tasks", "task"))
            )
            reused = f" ({summary['reused']:,} reused from the cache)" if self._settings.cache else ""
            terminalreporter.line(f"Dag folder: {sizes} in {summary['seconds']:.1f} s{reused}")
            for line in self._miss_lines(summary["misses"]):
                terminalreporter.line(for_terminal(line))
        notes = [f"Not checked: {name}: {reason}" for name, reason in self._settings.skip_files.items()]
        if self._summary and self._summary["foreign"]:
            paths = [relative(path, self._settings) for path in self._summary["foreign"]]
            notes.append(
                f"Not checked: {count(len(paths), 'file')} of Dags in other languages: {', '.join(paths)}"
            )
        notes += self._placeholder_lines() if self._placeholders else []
        if self._placeholders or self._has_no_dags:
            from pytest_windtunnel.reports import ini_advice

            keys = {key for keys in self._placeholders.values() for key in keys}
            notes += ini_advice.lines(
                self._config.inipath, self._settings, keys, lacks_folder=self._has_no_dags
            )
        for line in notes:
            terminalreporter.line(for_terminal(line), yellow=True)
        if self._tally.checks and not self._has_no_dags:
            terminalreporter.line(f"Findings: {counts(self._tally.rows)}", bold=True)

    def _miss_lines(self, encoded: str) -> list[str]:
        misses = [codec.decode(Miss, miss) for miss in json.loads(encoded)]
        reasons = Counter(sorted(miss.reason for miss in misses)).most_common()
        lines = (
            [f"Not reused: {', '.join(f'{reason} ({files:,})' for reason, files in reasons)}"]
            if misses
            else []
        )
        for miss in sorted(misses, key=lambda miss: miss.path) if self._settings.verbose else ():
            subject = f": {miss.subject}" if miss.subject else ""
            at = f" (at {place(miss.location, self._settings)})" if miss.location else ""
            lines.append(relative(f"    {miss.path} - {miss.reason}{subject}{at}", self._settings))
        return lines

    def _placeholder_lines(self) -> list[str]:
        files = {relative(path, self._settings): keys for path, keys in sorted(self._placeholders.items())}
        heading = f"{count(len(files), 'file')} ran on placeholders:"
        if self._settings.verbose:
            lines = [heading, *(f"    {path}: {', '.join(keys)}" for path, keys in files.items())]
        else:
            more = (
                f" and {len(files) - _FILES_NAMED:,} more (-v lists each)"
                if len(files) > _FILES_NAMED
                else ""
            )
            lines = [f"{heading} {', '.join(list(files)[:_FILES_NAMED])}{more}"]
        return [
            *lines,
            f"    Not seeded: {', '.join(sorted({key for keys in files.values() for key in keys}))}",
        ]
