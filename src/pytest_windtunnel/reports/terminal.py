"""What the terminal shows: findings as a compiler would write them."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from pytest_windtunnel.checks.catalog import INTEGRITY
from pytest_windtunnel.checks.shared.wording import count
from pytest_windtunnel.parsing.records import Finding, Location
from pytest_windtunnel.reports.grouping import by_cause, in_order
from pytest_windtunnel.settings import Settings

# Without -v, a longer list of places is cut down to its first few.
_MOST_PLACES = 10
_PLACES_KEPT = 3
# Without -v, a longer detail loses lines from its middle, and keeps its last few.
_DETAIL_LINES = 60
_LAST_DETAIL_LINES = 10
# Without -v, an item shows a few findings whole, more while they are short, and then one line of each.
_ALWAYS_WHOLE = 5
_WHOLE_LINES = 24
_HEADLINES = 15
_IMPORT_ERRORS = 100
# A file name or an exception must not be able to drive the terminal.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# CI runners obey a line that starts with :: or holds ##[ or ##vso[, whoever printed it.
_CI_COMMAND = re.compile(r"(?m)^[^\S\n]*(?=::)|##(?:vso)?(?=\[)")


def printable(text: str) -> str:
    """The text with each control character written as an escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return ascii(match.group()).strip("'")


def for_terminal(text: str) -> str:
    """The text with nothing in it that a terminal or a CI runner would take for a command."""
    return _CI_COMMAND.sub(r"\g<0>\\", printable(text))


def relative(text: str, settings: Settings) -> str:
    """The text with pytest's root taken off each path in it."""
    prefix = f"{settings.root}{os.sep}"
    if prefix not in text or prefix == "//":
        return text
    return re.sub(rf"(?<![\w./-]){re.escape(prefix)}", "", text)


def place(location: Location, settings: Settings) -> str:
    """The location as `dags/orders.py:12`."""
    path = printable(relative(location.path, settings))
    path = path.replace("\n", "\\n")
    if location.line:
        return f"{path}:{location.line}"
    return path


def render(findings: Iterable[Finding], settings: Settings, *, cut: bool = True) -> str:
    """The findings of one item with their fixes. With `cut`, and without -v, the later ones get a line each."""
    groups = by_cause(in_order(findings))
    whole = len(groups)
    if cut and not settings.verbose:
        whole = _how_many_fit_whole(groups, settings)
    lines: list[str] = []
    # Neighbours that need the same fix are told it once.
    for fix, neighbours in groupby(groups[:whole], key=lambda group: group[0].fix):
        for group in neighbours:
            lines.extend(_whole_lines(group, settings))
        if fix:
            lines.append(textwrap.indent(relative(fix, settings), "    "))
    lines.extend(_brief_lines(groups[whole:], settings))
    return for_terminal("\n".join(lines))


def _how_many_fit_whole(groups: Sequence[Sequence[Finding]], settings: Settings) -> int:
    least = _ALWAYS_WHOLE
    room = _WHOLE_LINES
    if groups and groups[0][0].warning:
        # Warnings get less room, so that they do not push the failures off the screen.
        least = 1
        room //= 2
    fitting = 0
    for group in groups:
        text = "\n".join(_whole_lines(group, settings))
        # The fix takes one more line.
        room -= len(text.split("\n")) + 1
        if room < 0:
            break
        fitting += 1
    return max(least, fitting)


def _whole_lines(group: Sequence[Finding], settings: Settings) -> Iterator[str]:
    """All that is said of the findings of one cause, but for their fix."""
    first, *others = group
    yield headline(first, settings)
    if settings.verbose:
        for finding in others:
            yield headline(finding, settings)
    for line in (*_frame_lines(first, settings), *detail_lines(first, settings)):
        yield f"      {line}"
    if others:
        yield f"    {_spread(group, settings)}"


def _frame_lines(finding: Finding, settings: Settings) -> Iterator[str]:
    if len(finding.frames) == 1:
        # The headline has named its place.
        if finding.frames[0].source:
            yield finding.frames[0].source
        return
    for frame in finding.frames:
        where = place(Location(frame.path, frame.line), settings)
        yield f"{where} in {frame.function}: {frame.source}"


def _spread(group: Sequence[Finding], settings: Settings) -> str:
    """The line that says how often, and in which other files, one cause was found."""
    first_in_file: dict[str, Location] = {}
    for finding in group:
        first_in_file.setdefault(finding.location.path, finding.location)
    summary = f"The same cause: {len(group):,} times in {count(len(first_in_file), 'file')}"
    if settings.verbose:
        return f"{summary}."
    del first_in_file[group[0].location.path]
    others = [place(first_in_file[path], settings) for path in sorted(first_in_file)]
    if others:
        summary += f", also {_first_few(others)}"
    return f"{summary} (-v lists each)."


def _first_few(places: list[str]) -> str:
    if len(places) <= _MOST_PLACES:
        return ", ".join(places)
    return f"{', '.join(places[:_PLACES_KEPT])}, and {len(places) - _PLACES_KEPT:,} more"


def _brief_lines(groups: Sequence[Sequence[Finding]], settings: Settings) -> Iterator[str]:
    """A line for each of the first of these causes, and one that counts the rest."""
    if not groups:
        return
    most = _HEADLINES
    if groups[0][0].check == INTEGRITY:
        most = _IMPORT_ERRORS
    for group in groups[:most]:
        line = headline(group[0], settings)
        if len(group) > 1:
            line += f" ({len(group):,} times in all)"
        yield line
    paths = [finding.location.path for group in groups[most:] for finding in group]
    closing = "-v shows each finding with its fix."
    if paths:
        closing = f"And {len(paths):,} more in {count(len(set(paths)), 'file')}. {closing}"
    yield closing


def headline(finding: Finding, settings: Settings) -> str:
    """The finding on one line: its place, and then its sentence."""
    return f"{place(finding.location, settings)}: {sentence(finding, settings)}"


def sentence(finding: Finding, settings: Settings) -> str:
    """The finding's message, with the helper that it leads to or the count of Dag files that lead to it."""
    text = relative(finding.message, settings)
    dag_files = {origin.path for origin in finding.origins}
    dag_files.discard(finding.location.path)
    if dag_files:
        return f"{text} (reached from {count(len(dag_files), 'Dag file')})"
    if finding.location.via:
        return f"{text} (through {place(finding.location.via, settings)})"
    return text


def detail_lines(finding: Finding, settings: Settings) -> list[str]:
    """The finding's detail, and for one in a helper the places that lead there."""
    lines = relative(finding.detail, settings).splitlines()
    hidden = len(lines) - _DETAIL_LINES
    if hidden > 0 and not settings.verbose:
        start = _DETAIL_LINES - _LAST_DETAIL_LINES
        lines[start : start + hidden] = [f"[{hidden} more lines; -v shows them]"]
    origins = [place(origin, settings) for origin in finding.origins if origin != finding.location]
    if len(origins) > _MOST_PLACES and not settings.verbose:
        lines.append(f"From {_first_few(origins)} (-v lists each)")
    elif origins:
        lines.append(f"From {', '.join(origins)}")
    return lines
