"""What will go wrong when a task's templates are rendered."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.observers.tasks.rendering import Rendering
from pytest_windtunnel.corpus.observers.tasks.templates import watch_files
from pytest_windtunnel.corpus.observers.templates import braces
from pytest_windtunnel.corpus.records import Observation

_FAULTS = {"syntax", "helper", "file", "name", "param", "conf", "member", "attribute", "absent"}


def inspect(scene: Scene) -> Iterator[Observation]:
    rendering = scene.shared(Rendering)
    for dag in scene.dags:
        for task in (None, *dag.tasks):
            facts = rendering.facts[id(task or dag)]
            faults = [(path, fact) for path, fact in facts if fact.kind in _FAULTS]
            if task and id(task) in rendering.fields:
                faults += braces.suspects(scene, dag, task, rendering.fields[id(task)], facts)
            for path, fact in faults:
                # A key in the field's path may have come from a Variable.
                yield replace(fact, quotes=(path, *fact.quotes)).observation("templates", scene, dag, task)


OBSERVER = Observer(watch=watch_files, inspect=inspect)
