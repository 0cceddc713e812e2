"""The hooks that write the run's reports: GitHub's annotations and step summary, and `--airflow-smoke-report`."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_windtunnel.reports import markdown, plan_text, sarif, terminal
from pytest_windtunnel.reports.annotations import github_commands
from pytest_windtunnel.reports.item_results import results_of
from pytest_windtunnel.reports.rows import Row, Tally
from pytest_windtunnel.settings import Settings


class ReportsPlugin:
    """Gathers the findings from each item's test report, and writes the reports when the session ends."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        # These two are read now, since a test may change them.
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
        self._top = _top_of_checkout(settings.root)
        self._tally = Tally()
        self._descriptions: dict[str, str] = {}
        self._accepted_breaks: set[str] = set()
        self._foreign_files: tuple[str, ...] = ()
        self._errors: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = results_of(report)
        self._tally.add(results.checks, results.rows)
        self._descriptions.update(results.descriptions)
        if results.summary:
            self._foreign_files = results.summary.foreign
        if results.baseline:
            for accepted in results.baseline.accepted:
                if accepted.entry.is_break:
                    self._accepted_breaks.add(accepted.headline)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._settings.report:
            content = self._report(self._settings.report, session)
            is_written = self._write(self._settings.report, content, "w")
            if not is_written and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if self._is_on_github and self._step_summary and (self._tally.checks or self._settings.plan):
            self._write(Path(self._step_summary), f"\n{self._markdown(session)}", "a")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for error in self._errors:
            terminalreporter.line(terminal.for_terminal(error), red=True)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        # Here, and not in the summary, so that --no-summary does not take them away.
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if self._is_on_github and reporter:
            for command in github_commands(self._rows()):
                reporter.write_line(command)

    def _report(self, path: Path, session: pytest.Session) -> str:
        """The text of the report's file, in the format that its name asks for."""
        if path.suffix.lower() == ".md":
            return self._markdown(session)
        descriptions = {name: self._descriptions.get(name, "") for name in self._tally.checks}
        finished = self._has_finished(session)
        log = sarif.log(self._rows(), descriptions, self._left_out(), self._top, finished=finished)
        return json.dumps(log, indent=2) + "\n"

    def _markdown(self, session: pytest.Session) -> str:
        finished = self._has_finished(session)
        plan = session.config.stash.get(plan_text.PLAN, None)
        return markdown.page(
            self._rows(), self._left_out(), len(self._accepted_breaks), plan, finished=finished
        )

    def _has_finished(self, session: pytest.Session) -> bool:
        """Whether checks ran, and nothing cut the run short."""
        usual_ends = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        return bool(self._tally.checks) and session.exitstatus in usual_ends

    def _left_out(self) -> list[str]:
        """A line for each file that was not checked, with the reason."""
        lines = [f"{name}: {reason}" for name, reason in self._settings.skip_files.items()]
        for path in self._foreign_files:
            name = terminal.printable(terminal.relative(path, self._settings))
            lines.append(f"{name}: its Dags are in another language")
        return lines

    def _rows(self) -> list[Row]:
        """The run's rows, with paths that start at the top of the checkout."""
        prefix = self._settings.root.resolve().relative_to(self._top)
        rows = []
        for row in self._tally.rows:
            if row.path:
                row = replace(row, path=os.path.normpath(prefix / row.path))
            rows.append(row)
        return rows

    def _write(self, path: Path, content: str, mode: str) -> bool:
        """Write the file and say whether that worked. An error is kept for the summary."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as file:
                file.write(content)
        except OSError as error:
            self._errors.append(f"The report {path} cannot be written: {error.strerror}")
            return False
        return True


def _top_of_checkout(root: Path) -> Path:
    """The folder from which GitHub takes paths, which may lie above pytest's root."""
    root = root.resolve()
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
    if root.is_relative_to(workspace):
        return workspace
    return root
