"""Findings for GitHub Actions and for SARIF readers. Under xdist they are made from the workers' reports."""

from __future__ import annotations

import json
import os
from pathlib import Path

import pytest

from pytest_windtunnel.collect.reports import github, sarif
from pytest_windtunnel.collect.reports.row import Row
from pytest_windtunnel.collect.text import for_terminal
from pytest_windtunnel.settings import Settings


class ReportsPlugin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self._summary_file = os.environ.get("GITHUB_STEP_SUMMARY") if self._on_github else None
        # GitHub takes paths from the top of the checkout, which may lie above pytest's root.
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or settings.root).resolve()
        below = settings.root.resolve().is_relative_to(workspace)
        self._prefix = settings.root.resolve().relative_to(workspace) if below else Path()
        self._rows: set[Row] = set()
        self._checks: set[str] = set()
        self._errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = getattr(report, "windtunnel", {})
        self._checks.update(results.get("checks", ()))
        for row in (Row(*values) for values in results.get("findings", ())):
            self._rows.add(row._replace(path=row.path and os.path.normpath(self._prefix / row.path)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        rows = sorted(self._rows)
        if path := self._settings.report:
            finished = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            log = sarif.log(rows, self._checks, finished=finished and bool(self._checks))
            if not self._write(path, json.dumps(log, indent=2) + "\n", "w"):
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        if self._summary_file and self._checks:
            self._write(Path(self._summary_file), github.table(rows), "a")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for error in self._errors:
            terminalreporter.line(for_terminal(error), red=True)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        # Here, and not in the summary, so that --no-summary does not take them away.
        if self._on_github and (terminal := config.pluginmanager.get_plugin("terminalreporter")):
            for command in github.commands(sorted(self._rows)):
                terminal.write_line(command)

    def _write(self, path: Path, content: str, mode: str) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as file:
                file.write(content)
        except OSError as error:
            self._errors.append(f"The report {path} cannot be written: {error.strerror}")
            return False
        return True
