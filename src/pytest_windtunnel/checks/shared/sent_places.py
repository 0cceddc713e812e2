"""Where a fault in a rendered query or command was written."""

from __future__ import annotations

from pytest_windtunnel.analysis.sent_values import SentField, SentText, SentValues
from pytest_windtunnel.analysis.values import Place
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Location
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


def _line_around(text: str, offset: int) -> str:
    start = text.rfind("\n", 0, offset) + 1
    return text[start:].partition("\n")[0].strip()


def _line_in_python(file: ParsedFile, origin: Location, sought: str) -> Place | None:
    """The one line of the user's modules that holds the text, or else the first such line below the task."""
    if len(sought) < _SHORTEST_TO_SEEK:
        return None
    found = []
    for path in file.sources:
        if path.endswith(".py"):
            lines = read_source(path).decode(errors="replace").split("\n")
            found += [Place(path, number) for number, line in enumerate(lines, 1) if sought in line]
    if len(found) > 1:
        found = [place for place in found if place.path == origin.path and place.line >= (origin.line or 0)]
    return next(iter(found), None)
