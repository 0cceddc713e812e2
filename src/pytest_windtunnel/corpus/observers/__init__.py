"""Observers note plain facts in the process that parses a file. Only the wanted ones are imported or run."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_windtunnel.corpus.observers.scene import Observer

# Each topic is a module of this package with an `OBSERVER`.
TOPICS: tuple[str, ...] = ("source", "params", "twins", "variance", "stability", "network")
TOPICS += ("templates", "references", "crossdag", "callables", "lost", "schedule", "pools")
# Joins the parts of a path within one quote.
SEPARATOR = "\x1f"


def observers(wants: Iterable[str]) -> dict[str, Observer]:
    return {
        topic: importlib.import_module(f"{__name__}.{topic}").OBSERVER for topic in TOPICS if topic in wants
    }
