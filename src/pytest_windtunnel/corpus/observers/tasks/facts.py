"""One thing that a template or a function will do."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from pytest_windtunnel.compat.probing import context
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.records import Location, Observation
from pytest_windtunnel.corpus.source.flow.values import Places

RETURN_VALUE = "return_value"
_TEMPLATE = re.compile(r"\{\{-?\s*(\w+)[^{}]*\}\}")
_LONGEST = 80


@dataclass(frozen=True)
class Fact:
    kind: str
    places: Places = ()
    data: dict[str, Any] = field(default_factory=dict)
    quotes: tuple[str, ...] = ()

    def location(self, scene: Scene, owner: Any) -> Location:
        """Its own line if that is in the Dag file, and else the line of the task or Dag that leads to it."""
        if any(scene.locator.in_file(path) for path, _ in self.places):
            return scene.locator.locate(self.places)
        origin = scene.origin(owner)
        return Location(origin.path, origin.line, Location(*self.places[0]) if self.places else origin.via)

    def observation(self, topic: str, scene: Scene, dag: Any, task: Any, **more: Any) -> Observation:
        place = self.location(scene, task or dag)
        return Observation(
            topic, self.kind, place, dag.dag_id, task and task.task_id, self.data | more, self.quotes
        )


def airflow_template_in(text: str) -> str | None:
    """The first `{{ ... }}` that is about Airflow's context, and so not meant for dbt, Go or Helm."""
    found = (match[0] for match in _TEMPLATE.finditer(text) if match[1] in context.ANY_KEY)
    return next((each for each in found if len(each) <= _LONGEST and not re.match(r"\W*var\(", each)), None)


def absence(key: str) -> str:
    """Why the context has no such key."""
    return "removed" if key in context.REMOVED_KEYS else "undated" if key in context.DATE_KEYS else "unknown"
