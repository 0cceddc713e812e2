"""Write findings as a compiler would."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import Location
from pytest_windtunnel.settings import Settings

_PLACES_SHOWN = 10
_DETAIL_LINES = 60
# A file name or an exception must not be able to drive the terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def relative(text: str, settings: Settings) -> str:
    """Paths below the root lose their prefix, wherever they stand in the text."""
    prefix = os.path.join(settings.root, "")
    return text if prefix == os.sep else re.sub(rf"(?<![\w./-]){re.escape(prefix)}", "", text)


def place(location: Location, settings: Settings) -> str:
    path = relative(location.path, settings).replace("\n", "\\n")
    return f"{path}:{location.line}" if location.line else path


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(set(findings), key=lambda f: (f.location.path, f.location.line or 0, f.message, repr(f)))


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for finding in in_order(findings):
        groups.setdefault(finding.cause or finding, []).append(finding)
    return list(groups.values())


def render(findings: Iterable[Finding], settings: Settings) -> str:
    groups = by_cause(findings)
    blocks = []
    # Neighbours that need the same fix are told it once.
    for fix, run in groupby(groups, key=lambda group: group[0].fix):
        blocks += ["\n".join(_lines(group, settings)) for group in run]
        blocks += [textwrap.indent(relative(fix, settings), "    ")] if fix else []
    return printable("\n".join(blocks))


def headline(finding: Finding, settings: Settings) -> str:
    via = finding.location.via
    through = f" (through {place(via, settings)})" if via else ""
    return f"{place(finding.location, settings)}: {relative(finding.message, settings)}{through}"


def _lines(group: Sequence[Finding], settings: Settings) -> Iterator[str]:
    first = group[0]
    yield headline(first, settings)
    if settings.verbose and len(group) > 1:
        yield from (headline(finding, settings) for finding in group[1:])
    for frame in first.frames if len(first.frames) > 1 else ():
        yield f"      {place(Location(frame.path, frame.line), settings)} in {frame.function}: {frame.source}"
    if len(first.frames) == 1 and first.frames[0].source:
        yield f"      {first.frames[0].source}"
    detail = relative(first.detail, settings).splitlines()
    if len(detail) > _DETAIL_LINES and not settings.verbose:
        detail[_DETAIL_LINES - 10 : -10] = [f"[{len(detail) - _DETAIL_LINES} more lines; -v shows them]"]
    yield from (f"      {line}" for line in detail)
    if len(group) > 1:
        yield f"    {_spread(group, settings)}"


def _spread(group: Sequence[Finding], settings: Settings) -> str:
    files = {finding.location.path: finding for finding in reversed(group)}
    summary = f"The same cause: {len(group):,} times in {count(len(files), 'file')}"
    others = [
        place(files[path].location, settings) for path in sorted(files) if path != group[0].location.path
    ]
    if settings.verbose:
        return f"{summary}."
    if len(others) > _PLACES_SHOWN:
        others[3:] = [f"and {len(others) - 3:,} more"]
    return f"{summary}{', also ' if others else ''}{', '.join(others)} (-v lists each)."
