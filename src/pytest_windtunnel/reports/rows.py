"""Findings as plain values, which travel in test reports to the one process that writes the run's reports."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_windtunnel.checks.catalog import INTEGRITY, is_habit
from pytest_windtunnel.checks.dag_bag_integrity import SLOW
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.reports.baseline import entry_for
from pytest_windtunnel.settings import Settings


class Row(NamedTuple):
    # "error" or "warning".
    level: str
    # From pytest's root. Empty when the check itself could not run.
    path: str
    # 0 for the whole file.
    line: int
    check: str
    message: str
    fix: str = ""
    detail: str = ""
    is_habit: bool = False
    # The rest are the finding's own, and the subject as the baseline would hold it.
    cause: str = ""
    echoes: str = ""
    graph: str = ""
    subject: str = ""


def rows_for(findings: Iterable[Finding], settings: Settings) -> Iterable[Row]:
    def clean(words: str) -> str:
        return terminal.printable(terminal.relative(words, settings))

    for finding in findings:
        # GitHub shows nothing for a path that is a link.
        real, root = Path(finding.location.path or settings.root).resolve(), settings.root.resolve()
        path = (
            real.relative_to(root)
            if real.is_relative_to(root)
            else os.path.relpath(finding.location.path, settings.root)
        )
        yield Row(
            "warning" if finding.warning else "error",
            str(path).encode(errors="replace").decode(),
            finding.location.line or 0,
            finding.check,
            clean(terminal.sentence(finding, settings)),
            clean(finding.fix),
            clean("\n".join(terminal.detail_lines(finding, settings))),
            is_habit(finding.check) or finding.category == SLOW,
            clean(finding.cause or ""),
            finding.echoes,
            finding.graph,
            entry_for(finding, settings).text,
        )


class Tally:
    """The findings of a whole run that fail or warn."""

    def __init__(self) -> None:
        self.checks: set[str] = set()
        self._rows: set[Row] = set()

    def add(self, results: dict[str, Any]) -> None:
        self.checks.update(results.get("checks", ()))
        self._rows.update(Row(*values) for values in results.get("findings", ()))

    @property
    def rows(self) -> list[Row]:
        """Breaks first, and of those the import errors. One that another check tells in full is left out."""
        told = {(row.check, row.path) for row in self._rows}
        return sorted(
            (row for row in self._rows if (row.echoes, row.path) not in told),
            key=lambda row: (row.is_habit, row.level, row.check != INTEGRITY, row),
        )


def by_cause(rows: Iterable[Row]) -> list[Row]:
    """The first row of each cause, whose message then counts the others."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault((row.check, row.level, row.cause) if row.cause else row, []).append(row)
    return [
        first._replace(message=f"{first.message} ({len(others) + 1:,} times in {_files([first, *others])})")
        if others
        else first
        for first, *others in groups.values()
    ]


def _files(rows: Sequence[Row]) -> str:
    return terminal.count(len({row.path for row in rows}), "file")


def counts(rows: Sequence[Row]) -> str:
    parts = []
    for noun, wants_habits in (("break", False), ("habit", True)):
        levels = [row.level for row in rows if row.path and row.is_habit is wants_habits]
        warnings = levels.count("warning")
        parts.append(
            terminal.count(len(levels), noun)
            + (f" ({terminal.count(warnings, 'warning')})" if warnings else "")
        )
    if idle := sum(not row.path for row in rows):
        parts.append(f"{terminal.count(idle, 'check')} could not run")
    return ", ".join(parts)
