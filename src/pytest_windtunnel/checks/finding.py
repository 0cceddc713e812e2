"""What a check says, and what a check is."""

from __future__ import annotations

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


@dataclass(frozen=True)
class Check:
    name: str
    find: Callable[[DagCorpus, Settings], Iterable[Finding]]
    # The facts that the parse must gather for it.
    wants: tuple[str, ...] = ()
    enabled: Callable[[Settings], object] = lambda settings: True
    db_test: bool = False
