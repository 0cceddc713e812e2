"""What the terminal shows: findings as a compiler would write them."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from pytest_windtunnel.checks.catalog import INTEGRITY
from pytest_windtunnel.parsing.lookups.placeholders import unseeded_lookups
from pytest_windtunnel.parsing.records import FileRecord, Finding, Location
from pytest_windtunnel.settings import Settings

_PLACES_SHOWN = 10
_DETAIL_LINES = 60
# Without -v, an item shows a few findings whole, more while they are short, and then one line of each.
_ALWAYS_WHOLE = 5
_WHOLE_LINES = 24
_HEADLINES = 15
_IMPORT_ERRORS = 100
# A file name or an exception must not be able to drive the terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def for_terminal(text: str) -> str:
    """CI runners obey a line that starts with :: or holds ##[ or ##vso[, whoever printed it."""
    return re.sub(r"(?m)^[^\S\n]*(?=::)|##(?:vso)?(?=\[)", r"\g<0>\\", printable(text))


def relative(text: str, settings: Settings) -> str:
    """Paths below the root lose their prefix, wherever they stand in the text."""
    prefix = f"{settings.root}{os.sep}"
    return (
        re.sub(rf"(?<![\w./-]){re.escape(prefix)}", "", text) if prefix in text and prefix != "//" else text
    )


def place(location: Location, settings: Settings) -> str:
    path = printable(relative(location.path, settings)).replace("\n", "\\n")
    return f"{path}:{location.line}" if location.line else path


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _Tie(NamedTuple):
    """The last part of a sort key, so that only findings which agree in all else are spelt out."""

    finding: Finding

    def __lt__(self, other: Any) -> bool:
        return repr(self) < repr(other)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(set(findings), key=lambda f: (f.location.path, f.location.line or 0, f.message, _Tie(f)))


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for finding in in_order(findings):
        groups.setdefault(finding.cause or finding, []).append(finding)
    return list(groups.values())


def render(findings: Iterable[Finding], settings: Settings, *, cut: bool = True) -> str:
    groups = by_cause(findings)
    blocks = ["\n".join(_lines(group, settings)) for group in groups]
    heights = accumulate(block.count("\n") + 2 for block in blocks)
    # Warnings get less room, so that they do not push the failures off the screen.
    least, room = (1, _WHOLE_LINES // 2) if groups and groups[0][0].warning else (_ALWAYS_WHOLE, _WHOLE_LINES)
    whole = (
        len(groups) if settings.verbose or not cut else max(least, sum(height <= room for height in heights))
    )
    lines = []
    # Neighbours that need the same fix are told it once.
    for fix, run in groupby(range(min(whole, len(groups))), key=lambda index: groups[index][0].fix):
        lines += [blocks[index] for index in run]
        lines += [textwrap.indent(relative(fix, settings), "    ")] if fix else []
    return for_terminal("\n".join([*lines, *_briefly(groups[whole:], settings)]))


def _briefly(groups: Sequence[Sequence[Finding]], settings: Settings) -> Iterator[str]:
    if not groups:
        return
    most = _IMPORT_ERRORS if groups[0][0].check == INTEGRITY else _HEADLINES
    for group in groups[:most]:
        yield headline(group[0], settings) + (f" ({len(group):,} times in all)" if len(group) > 1 else "")
    rest = [finding for group in groups[most:] for finding in group]
    files = count(len({finding.location.path for finding in rest}), "file")
    yield f"{f'And {len(rest):,} more in {files}. ' if rest else ''}-v shows each finding with its fix."


def sentence(finding: Finding, settings: Settings) -> str:
    text = relative(finding.message, settings)
    if files := {origin.path for origin in finding.origins} - {finding.location.path}:
        return f"{text} (reached from {count(len(files), 'Dag file')})"
    return f"{text} (through {place(via, settings)})" if (via := finding.location.via) else text


def headline(finding: Finding, settings: Settings) -> str:
    return f"{place(finding.location, settings)}: {sentence(finding, settings)}"


def detail_lines(finding: Finding, settings: Settings) -> list[str]:
    detail = relative(finding.detail, settings).splitlines()
    if len(detail) > _DETAIL_LINES and not settings.verbose:
        detail[_DETAIL_LINES - 10 : -10] = [f"[{len(detail) - _DETAIL_LINES} more lines; -v shows them]"]
    if origins := [place(origin, settings) for origin in finding.origins if origin != finding.location]:
        if len(origins) > _PLACES_SHOWN and not settings.verbose:
            origins[3:] = [f"and {len(origins) - 3:,} more (-v lists each)"]
        detail.append(f"From {', '.join(origins)}")
    return detail


def _lines(group: Sequence[Finding], settings: Settings) -> Iterator[str]:
    first = group[0]
    yield headline(first, settings)
    if settings.verbose and len(group) > 1:
        yield from (headline(finding, settings) for finding in group[1:])
    for frame in first.frames if len(first.frames) > 1 else ():
        yield f"      {place(Location(frame.path, frame.line), settings)} in {frame.function}: {frame.source}"
    if len(first.frames) == 1 and first.frames[0].source:
        yield f"      {first.frames[0].source}"
    yield from (f"      {line}" for line in detail_lines(first, settings))
    if len(group) > 1:
        yield f"    {spread(group, settings)}"


def spread(group: Sequence[Finding], settings: Settings) -> str:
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


def unseeded_keys(records: Iterable[FileRecord]) -> dict[str, list[str]]:
    """By the path of each file that ran on placeholders, or failed after a lookup that found nothing."""
    return {
        printable(record.path): [printable(f"{lookup.kind.capitalize()} {lookup.key}") for lookup in lookups]
        for record in records
        if record.lookups and (lookups := unseeded_lookups(record))
    }
