"""What a check says, and what a check is."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pytest_windtunnel.corpus.records import DagCorpus, Frame, Location
from pytest_windtunnel.settings import Settings


@dataclass(frozen=True)
class Finding:
    location: Location
    # One line. It holds no line number or timing, so that it stays the same while the fault does.
    message: str
    fix: str = ""
    # Likely, not certain, to misbehave. It does not fail the run.
    warning: bool = False
    # Findings with the same cause are shown as one, with a count.
    cause: str | None = None
    # Shown below the message: the user's frames, and then text such as a diff.
    frames: tuple[Frame, ...] = ()
    detail: str = ""
    # The name of the warning's class in `errors`.
    category: str = "SmokeWarning"
    # The name by which comments and the baseline know it. Left empty, it is that of the item.
    check: str = ""
    # The findings that this one sums up in the terminal. Each is accepted, and annotated, on its own.
    parts: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        # A house rule may well pass the Dag, the task or a path.
        place = getattr(self.location, "location", self.location)
        if isinstance(place, str | os.PathLike):
            place = Location(os.fspath(place))
        if not isinstance(place, Location) or not isinstance(self.message, str):
            raise TypeError(
                "Finding takes a place, such as dag.location or task.location, and then a message"
            )
        object.__setattr__(self, "location", place)


@dataclass(frozen=True)
class Check:
    name: str
    find: Callable[[DagCorpus, Settings], Iterable[Finding]]
    # The facts that the parse must gather for it.
    wants: tuple[str, ...] = ()
    enabled: Callable[[Settings], object] = lambda settings: True
    db_test: bool = False
