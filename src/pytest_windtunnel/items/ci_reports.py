"""Findings for GitHub Actions and for SARIF readers. Under xdist they are made from the workers' reports."""

from __future__ import annotations

import hashlib
import html
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pytest

from pytest_windtunnel import __version__
from pytest_windtunnel.items import terminal
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.settings import Settings


class Row(NamedTuple):
    """A finding as plain text and numbers, which can travel in a test report."""

    # "error" or "warning", which is also the order in which they are reported.
    level: str
    # From pytest's root. Empty when the check itself could not run.
    path: str
    # 0 for the whole file.
    line: int
    check: str
    message: str
    fix: str = ""
    detail: str = ""


def row_for(finding: Finding, settings: Settings) -> Row:
    def clean(words: str) -> str:
        return terminal.printable(terminal.relative(words, settings))

    return Row(
        "warning" if finding.warning else "error",
        os.path.relpath(finding.location.path or settings.root, settings.root)
        .encode(errors="replace")
        .decode(),
        finding.location.line or 0,
        finding.check,
        clean(terminal.sentence(finding, settings)),
        clean(finding.fix),
        clean("\n".join(terminal.detail_lines(finding, settings))),
    )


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
            log = sarif_log(rows, self._checks, finished=finished and bool(self._checks))
            if not self._write(path, json.dumps(log, indent=2) + "\n", "w"):
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        if self._summary_file and self._checks:
            self._write(Path(self._summary_file), markdown_table(rows), "a")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for error in self._errors:
            terminalreporter.line(terminal.for_terminal(error), red=True)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        # Here, and not in the summary, so that --no-summary does not take them away.
        if self._on_github and (reporter := config.pluginmanager.get_plugin("terminalreporter")):
            for command in github_commands(sorted(self._rows)):
                reporter.write_line(command)

    def _write(self, path: Path, content: str, mode: str) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as file:
                file.write(content)
        except OSError as error:
            self._errors.append(f"The report {path} cannot be written: {error.strerror}")
            return False
        return True


# GitHub shows far fewer annotations than this, and drops a whole summary that is over 1 MiB.
_MOST_ANNOTATIONS = 100
_MOST_ROWS = 200
_LONGEST_CELL = 300
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")


def github_commands(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows[:_MOST_ANNOTATIONS]:
        place = {"file": terminal.printable(row.path), "line": row.line or 1} if row.path else {}
        properties = ",".join(
            f"{name}={_escaped(str(value), ':,')}" for name, value in {**place, "title": row.check}.items()
        )
        message = "\n".join(filter(None, (row.message, row.detail, row.fix)))
        yield f"::{row.level} {properties}::{_escaped(message)}"
    if len(rows) > _MOST_ANNOTATIONS:
        more = terminal.count(len(rows) - _MOST_ANNOTATIONS, "more finding")
        yield f"::notice::{more} had no room; pytest -v lists all."


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: quote(match[0]), text)


def markdown_table(rows: Sequence[Row]) -> str:
    errors = sum(row.level == "error" for row in rows)
    lines = [
        "",
        f"### Airflow Dags: {terminal.count(errors, 'error')}, {terminal.count(len(rows) - errors, 'warning')}",
        "",
    ]
    if rows:
        lines += ["| Level | Place | Check | Finding | Fix |", "|---|---|---|---|---|"]
    for row in rows[:_MOST_ROWS]:
        place = f"{row.path}:{row.line}" if row.line else row.path
        lines.append(f"| {' | '.join(map(_cell, (row.level, place, row.check, row.message, row.fix)))} |")
    if len(rows) > _MOST_ROWS:
        lines += [
            "",
            f"{terminal.count(len(rows) - _MOST_ROWS, 'more finding')} had no room; `pytest -v` lists all.",
        ]
    return "\n".join(lines) + "\n"


def _cell(text: str) -> str:
    text = terminal.printable(" ".join(text.split()))
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"
    return html.escape(_MARKUP.sub(r"\\\g<0>", text), quote=False)


def sarif_log(rows: Sequence[Row], checks: Iterable[str], *, finished: bool) -> dict[str, Any]:
    rules = sorted({*checks, *(row.check for row in rows)})
    # Code scanning refuses a result without a place.
    placeless = [row for row in rows if not row.path]
    seen: Counter[str] = Counter()
    results = []
    for row in (row for row in rows if row.path):
        # Without line numbers, so that a reader follows the finding when its line moves.
        identity = "\n".join((row.path, row.check, re.sub(r":\d+\)$", ")", row.message)))
        seen[identity] += 1
        place = {"artifactLocation": {"uri": quote(row.path)}, "region": {"startLine": row.line or 1}}
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        results.append(
            {
                "ruleId": row.check,
                "ruleIndex": rules.index(row.check),
                "level": row.level,
                "message": _sarif_message(row),
                "locations": [{"physicalLocation": place}],
                "partialFingerprints": {"windtunnel/v1": f"{digest}:{seen[identity]}"},
            }
        )
    driver = {"name": "pytest-windtunnel", "version": __version__, "rules": [{"id": name} for name in rules]}
    invocation = {
        "executionSuccessful": finished and not placeless,
        "toolExecutionNotifications": [
            {"level": row.level, "message": _sarif_message(row)} for row in placeless
        ],
    }
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "invocations": [invocation], "results": results}],
    }


def _sarif_message(row: Row) -> dict[str, str]:
    text = "\n".join(filter(None, (row.message, row.detail, row.fix)))
    # In SARIF's plain text, [words](target) is a link.
    return {"text": re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)}
