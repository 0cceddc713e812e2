"""Which waits can never end, because they lead round to themselves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

# For each wait, the waits that must end before it can, and by how many seconds their runs are older than its own.
Needs = Mapping[int, Mapping[int, float]]
# Makes a circle that comes back to the very same run count like one that leads to a later run.
_INSTANT = 1e-4


def endless_circles(needs: Needs) -> Iterator[list[int]]:
    """Circles of waits with no wait in common, each in the order of waiting and led by its lowest number.

    A circle that leads to an older run does end, with the first run of all.
    """
    remaining = dict(needs)
    while True:
        circle = _find_circle(remaining)
        if not circle:
            return
        first = circle.index(min(circle))
        yield circle[first:] + circle[:first]
        for wait in circle:
            del remaining[wait]


def _find_circle(needs: Needs) -> list[int]:
    """Bellman and Ford's search for a circle of negative length."""
    age = dict.fromkeys(needs, 0.0)
    needed_by: dict[int, list[int]] = {}
    has_changed = True
    while has_changed:
        has_changed = False
        for wait, needed in needs.items():
            for other, seconds in needed.items():
                reached = age[wait] + seconds - _INSTANT
                if other in age and reached < age[other]:
                    age[other] = reached
                    needed_by[other] = [wait]
                    has_changed = True
        try:
            TopologicalSorter(needed_by).prepare()
        except CycleError as error:
            # Its last member repeats the first.
            return error.args[1][:-1]
    return []
