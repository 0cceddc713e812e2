"""The finished plan, as text that is yet to be laid out. It is masked, and survives JSON."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_windtunnel.checks.shared import dag_diff
from pytest_windtunnel.parsing.records import Location
from pytest_windtunnel.settings import Settings

# Without -v, a list names so many Dags or tasks.
_MOST_NAMES = 12


@dataclass(frozen=True)
class PlanItem:
    """One thing that the plan says."""

    sentence: str
    # Further sentences, and then a diff by lines.
    notes: tuple[str, ...] = ()
    diff: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlanSection:
    """A heading and its items: the consequences, or what changed in one Dag."""

    title: str
    items: tuple[PlanItem, ...]
    # A Mermaid flowchart.
    graph: str = ""
    # Whether it gets room before the others: the consequences, and what was not compared.
    is_essential: bool = False


@dataclass(frozen=True)
class Plan:
    """All that a change does, the gravest first."""

    ref: str
    # The merge base.
    commit: str
    sections: tuple[PlanSection, ...] = ()
    # These count Dags.
    added: int = 0
    changed: int = 0
    removed: int = 0
    # Why there is no plan.
    error: str = ""

    @property
    def last_line(self) -> str:
        if self.error:
            return f"No plan: {self.error}"
        return f"Plan: {self.added:,} added, {self.changed:,} changed, {self.removed:,} removed"


class Phrases:
    """Names places and lists as this run's options ask."""

    def __init__(self, settings: Settings, top: Path) -> None:
        """`top` is that of the checkout."""
        self.is_verbose = settings.verbose
        root = settings.root.resolve()
        self._prefixes = {f"{settings.root}/": "", f"{root}/": ""}
        if top in root.parents:
            self._prefixes[f"{top}/"] = f"{os.path.relpath(top, root)}/"

    def path(self, text: str) -> str:
        """The text, with each path of the project starting at pytest's root."""
        for prefix, start in self._prefixes.items():
            text = re.sub(rf"(?<![\w./-]){re.escape(prefix)}", start, text)
        return text

    def place(self, location: Location) -> str:
        if location.line:
            return f"{self.path(location.path)}:{location.line}"
        return self.path(location.path)

    def tasks(self, task_ids: list[str]) -> str:
        return dag_diff.tasks_in_words(task_ids, self._most(task_ids))

    def dags(self, dag_ids: list[str]) -> str:
        if len(dag_ids) == 1:
            return f"Dag {dag_ids[0]!r}"
        return f"Dags {self.names(dag_ids)}"

    def names(self, names: list[str]) -> str:
        return dag_diff.listed(names, self._most(names))

    def _most(self, names: list[str]) -> int:
        if self.is_verbose:
            return len(names)
        return _MOST_NAMES
