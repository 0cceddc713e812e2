"""The order of findings, and which of them are shown as one. The terminal and every report use these."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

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
        if finding.subject_at_helper:
            key = (finding.check, _innermost(finding), finding.subject_at_helper)
        groups.setdefault(key, []).append(finding)
    return in_order(_merged(group) for group in groups.values())


def _merged(group: list[Finding]) -> Finding:
    # One task may be sure to reach a line that others only load.
    first = min(group, key=lambda finding: finding.warning)
    if not first.subject_at_helper:
        return first
    place = _innermost(first)
    at_helper = replace(first, location=place, subject=first.subject_at_helper)
    if len(group) == 1 and place.path == first.location.path:
        return replace(first, aliases=(at_helper,))
    # A Dag file that only imports the helper has no line that leads there.
    reaching = [finding for finding in group if finding.location.line] or group
    origins = dict.fromkeys(Location(finding.location.path, finding.location.line) for finding in reaching)
    return replace(at_helper, origins=tuple(origins), aliases=tuple(group))


def _innermost(finding: Finding) -> Location:
    return finding.location.via or finding.location
