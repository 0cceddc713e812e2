"""The order of findings, and which of them are shown as one. The terminal and every report use these."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from pytest_windtunnel.checks.catalog import is_by_helper
from pytest_windtunnel.parsing.records import Finding, Location


class HasCause(Protocol):
    """A finding, or the row that stands for one in a report."""

    @property
    def check(self) -> str: ...

    @property
    def warning(self) -> bool: ...

    @property
    def cause(self) -> str | None: ...


Caused = TypeVar("Caused", bound=HasCause)


def by_cause(findings: Iterable[Caused]) -> list[list[Caused]]:
    """Groups of the findings that one check gives for one cause, in the order given. Any other stands alone."""
    groups: dict[object, list[Caused]] = {}
    for finding in findings:
        key: object = finding
        if finding.cause:
            key = (finding.check, finding.warning, finding.cause)
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The distinct findings, by file, line and message."""
    return sorted(set(findings), key=_sort_key)


def _sort_key(finding: Finding) -> tuple[str, int, str, _Tiebreak]:
    location = finding.location
    return location.path, location.line or 0, finding.message, _Tiebreak(finding)


@dataclass
class _Tiebreak:
    """Orders two findings by their whole text, which is only built for those that agree in all else."""

    finding: Finding

    def __lt__(self, other: _Tiebreak) -> bool:
        return repr(self.finding) < repr(other.finding)


def merged_at_helpers(findings: Iterable[Finding]) -> list[Finding]:
    """The findings in order, with those that lead to one thing on one line of a helper made into one there."""
    groups: dict[object, list[Finding]] = {}
    for finding in in_order(findings):
        key: object = finding
        if is_by_helper(finding.check):
            key = (finding.check, _innermost(finding), finding.subject)
        groups.setdefault(key, []).append(finding)
    return in_order(_merged(group) for group in groups.values())


def _merged(group: list[Finding]) -> Finding:
    first = group[0]
    place = _innermost(first)
    is_in_helper = is_by_helper(first.check) and place.path != first.location.path
    if len(group) == 1 and not is_in_helper:
        return first
    origins = tuple(Location(finding.location.path, finding.location.line) for finding in group)
    return replace(first, location=place, origins=origins)


def _innermost(finding: Finding) -> Location:
    return finding.location.via or finding.location
