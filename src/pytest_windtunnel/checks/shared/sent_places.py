"""Where a fault in a template, a rendered query or a command was written."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from pytest_windtunnel.analysis.sent_values import SentField, SentText, SentValues
from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location
from pytest_windtunnel.parsing.user_code import read_source

# A shorter line, such as `)`, says too little about where it was written.
_SHORTEST_TO_SEEK = 8


def location_of(file: ParsedFile, task: Operator, field: SentField, text: SentText, offset: int) -> Location:
    """The task's line, by way of the line that gave the character at this offset of its text, if that is known."""
    # What follows the last word, such as an empty line, is no place for a fault.
    offset = min(offset, len(text.rstrip()) - 1)
    places = file.shared(SentValues).of(task).places_at(text, offset)
    if places:
        return file.place(task, places)
    origin = file.origin(task)
    written_at = _line_in_python(file, origin, _line_around(text, offset))
    if written_at:
        return by_way_of(file, task, written_at)
    if field.returned_at:
        return by_way_of(file, task, field.returned_at[0])
    return origin


def by_way_of(file: ParsedFile, task: Operator, place: Place) -> Location:
    """The task's line comes first, since a comment that accepts the finding cannot stand within a string."""
    origin = file.origin(task)
    if place == (origin.path, origin.line):
        return origin
    return Location(origin.path, origin.line, Location(*place))


def with_line_of_constant(file: ParsedFile, finding: Finding, words: str) -> Finding:
    """The finding, with a note of the only line that has the words, if that is above its task or in another file."""
    pattern = re.compile(rf"(?<!\w){re.escape(words)}(?!\w)")
    found = [place for place, line in _python_lines(file) if pattern.search(line)]
    if len(found) != 1:
        return finding
    (place,) = found
    location = finding.location
    if place.path == location.path and place.line >= (location.line or 0):
        return finding
    if location.via and place == (location.via.path, location.via.line):
        return finding
    written_at = f"{place.path}:{place.line}"
    # One change there mends every task that uses the constant.
    return replace(finding, detail=f"The text is at {written_at}", cause=f"{written_at} {words}")


def _python_lines(file: ParsedFile) -> Iterator[tuple[Place, str]]:
    """Each line of the Dag file and of the helpers that it imports."""
    for path in file.sources:
        if path.endswith(".py"):
            lines = read_source(path).decode(errors="replace").split("\n")
            for number, line in enumerate(lines, 1):
                yield Place(path, number), line


def _line_around(text: str, offset: int) -> str:
    start = text.rfind("\n", 0, offset) + 1
    return text[start:].partition("\n")[0].strip()


def _line_in_python(file: ParsedFile, origin: Location, sought: str) -> Place | None:
    """The one line of the user's modules that holds the text, or else the first such line below the task."""
    if len(sought) < _SHORTEST_TO_SEEK:
        return None
    found = [place for place, line in _python_lines(file) if sought in line]
    if len(found) > 1:
        found = [place for place in found if place.path == origin.path and place.line >= (origin.line or 0)]
    return next(iter(found), None)
