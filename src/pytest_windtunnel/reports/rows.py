"""Findings as rows of plain text, from which the annotations, the Markdown and the SARIF are written."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_windtunnel.checks.catalog import INTEGRITY, POOLS, is_habit
from pytest_windtunnel.checks.dag_bag_integrity import SLOW
from pytest_windtunnel.checks.pool_references_exist import UNKNOWN_POOL
from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.parsing.records import Finding
from pytest_windtunnel.reports import terminal
from pytest_windtunnel.reports.baseline import entry_for
from pytest_windtunnel.reports.grouping import by_cause
from pytest_windtunnel.settings import Settings


@dataclass(frozen=True, order=True)
class Row:
    """One finding, with every path in it relative and every character printable."""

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
    cause: str = ""
    echoes: str = ""
    graph: str = ""
    # As the baseline would hold it.
    subject: str = ""

    @property
    def warning(self) -> bool:
        return self.level == "warning"

    @property
    def unknown_pool(self) -> str:
        """The name of the pool, if this is about one that is not known."""
        if self.check == POOLS:
            return self.cause.removeprefix(UNKNOWN_POOL)
        return ""


def row_for(finding: Finding, settings: Settings) -> Row:
    """The row that stands for the finding in the reports."""

    def clean(text: str) -> str:
        return terminal.printable(terminal.relative(text, settings))

    level = "error"
    if finding.warning:
        level = "warning"
    return Row(
        level=level,
        path=_path_in_checkout(finding.location.path, settings.root),
        line=finding.location.line or 0,
        check=finding.check,
        message=clean(terminal.sentence(finding, settings)),
        fix=clean(finding.fix),
        detail=clean("\n".join(terminal.detail_lines(finding, settings))),
        is_habit=is_habit(finding.check) or finding.category == SLOW,
        cause=clean(finding.cause or ""),
        echoes=finding.echoes,
        graph=finding.graph,
        subject=entry_for(finding, settings).text,
    )


def _path_in_checkout(path: str, root: Path) -> str:
    # GitHub shows nothing for a path that is a link.
    real = Path(path or root).resolve()
    real_root = root.resolve()
    if real.is_relative_to(real_root):
        relative = str(real.relative_to(real_root))
    else:
        relative = os.path.relpath(path, root)
    # A file's name need not be UTF-8, and a report must be.
    return relative.encode(errors="replace").decode()


class Tally:
    """The checks that a whole run has made, and its findings that fail or warn."""

    def __init__(self) -> None:
        self.checks: set[str] = set()
        self._rows: set[Row] = set()

    def add(self, checks: Iterable[str], rows: Iterable[Row]) -> None:
        self.checks.update(checks)
        self._rows.update(rows)

    @property
    def rows(self) -> list[Row]:
        """The rows, gravest first. One that another check tells in full is left out."""
        told = {(row.check, row.path) for row in self._rows}
        distinct = [row for row in self._rows if (row.echoes, row.path) not in told]
        return sorted(distinct, key=_gravity)


def _gravity(row: Row) -> tuple[bool, bool, bool, Row]:
    """A sort key: breaks before habits, errors before warnings, and import errors first."""
    return row.is_habit, row.warning, row.check != INTEGRITY, row


def one_for_each_cause(rows: Iterable[Row]) -> list[Row]:
    """The first row of each cause, whose message then counts the others."""
    firsts = []
    for group in by_cause(rows):
        first = group[0]
        if len(group) > 1:
            files = count(len({row.path for row in group}), "file")
            first = replace(first, message=f"{first.message} ({len(group):,} times in {files})")
        firsts.append(first)
    return firsts


def counts(rows: Sequence[Row]) -> str:
    """The rows in a few words, as in `2 breaks (1 warning), 5 habits`."""
    placed = [row for row in rows if row.path]
    breaks = [row for row in placed if not row.is_habit and not row.unknown_pool]
    # One line of the ini file cures all the tasks of a pool.
    breaks += one_for_each_cause(row for row in placed if row.unknown_pool)
    habits = [row for row in placed if row.is_habit]
    parts = [_count_with_warnings(breaks, "break"), _count_with_warnings(habits, "habit")]
    idle_checks = len(rows) - len(placed)
    if idle_checks:
        parts.append(f"{count(idle_checks, 'check')} could not run")
    return ", ".join(parts)


def _count_with_warnings(rows: Sequence[Row], noun: str) -> str:
    text = count(len(rows), noun)
    warnings = [row for row in rows if row.warning]
    if warnings:
        text += f" ({count(len(warnings), 'warning')})"
    return text
