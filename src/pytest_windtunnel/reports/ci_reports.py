"""Writes the run's reports: GitHub's annotations and step summary, and the file of --airflow-smoke-report."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import pytest

from pytest_windtunnel.reports import markdown, sarif, terminal
from pytest_windtunnel.reports.baseline import Entry
from pytest_windtunnel.reports.rows import Row, Tally, by_cause
from pytest_windtunnel.settings import Settings

# GitHub shows this many of each level in a step.
_MOST_ANNOTATIONS = 10


class ReportsPlugin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self._summary_file = os.environ.get("GITHUB_STEP_SUMMARY") if self._on_github else None
        # GitHub takes paths from the top of the checkout, which may lie above pytest's root.
        root = settings.root.resolve()
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
        self._top = workspace if root.is_relative_to(workspace) else root
        self._prefix = root.relative_to(self._top)
        self._tally = Tally()
        self._summaries: dict[str, str] = {}
        self._accepted_breaks: set[str] = set()
        self._errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = getattr(report, "windtunnel", {})
        self._tally.add(results)
        self._summaries.update(results.get("summaries", {}))
        accepted = results.get("baseline", {}).get("accepted", ())
        self._accepted_breaks.update(headline for parts, _, headline, _ in accepted if Entry(*parts).is_break)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        checks = self._tally.checks
        left_out = [f"{name}: {reason}" for name, reason in self._settings.skip_files.items()]
        if path := self._settings.report:
            finished = bool(checks) and session.exitstatus in (
                pytest.ExitCode.OK,
                pytest.ExitCode.TESTS_FAILED,
            )
            if path.suffix.lower() == ".md":
                content = markdown.page(self._rows(), left_out, len(self._accepted_breaks), finished=finished)
            else:
                rules = {name: self._summaries.get(name, "") for name in checks}
                log = sarif.log(self._rows(), rules, left_out, self._top, finished=finished)
                content = json.dumps(log, indent=2) + "\n"
            if not self._write(path, content, "w"):
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        if self._summary_file and checks:
            finished = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            page = markdown.page(self._rows(), left_out, len(self._accepted_breaks), finished=finished)
            self._write(Path(self._summary_file), f"\n{page}", "a")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for error in self._errors:
            terminalreporter.line(terminal.for_terminal(error), red=True)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        # Here, and not in the summary, so that --no-summary does not take them away.
        if self._on_github and (reporter := config.pluginmanager.get_plugin("terminalreporter")):
            for command in github_commands(self._rows()):
                reporter.write_line(command)

    def _rows(self) -> list[Row]:
        return [
            row._replace(path=row.path and os.path.normpath(self._prefix / row.path))
            for row in self._tally.rows
        ]

    def _write(self, path: Path, content: str, mode: str) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as file:
                file.write(content)
        except OSError as error:
            self._errors.append(f"The report {path} cannot be written: {error.strerror}")
            return False
        return True


def github_commands(rows: Sequence[Row]) -> Iterator[str]:
    causes = by_cause(rows)
    room = dict.fromkeys(("error", "warning"), _MOST_ANNOTATIONS)
    for row in causes:
        room[row.level] -= 1
        if room[row.level] < 0:
            continue
        place = {"file": terminal.printable(row.path), "line": row.line or 1} if row.path else {}
        properties = ",".join(
            f"{name}={_escaped(str(value), ':,')}" for name, value in {**place, "title": row.check}.items()
        )
        message = "\n".join(filter(None, (row.message, row.detail, row.fix)))
        yield f"::{row.level} {properties}::{_escaped(message)}"
    if more := -sum(min(0, left) for left in room.values()):
        yield f"::notice::{terminal.count(more, 'more finding')} had no room; see the step's summary."


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: quote(match[0]), text)
