"""The tasks that pulls and branches name, and what those tasks can give."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from pytest_windtunnel.corpus.observers.references import branches, pulls
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.records import Location, Observation
from pytest_windtunnel.corpus.source.flow.program import statements


def inspect(scene: Scene) -> Iterator[Observation]:
    found: list[Observation] = []
    for dag in scene.dags:
        found += pulls.observe(scene, dag, None)
        for task in dag.tasks:
            found += [*pulls.observe(scene, dag, task), *branches.observe(scene, dag, task)]
    yield from found
    if found and (names := _not_made_here(scene)):
        yield Observation("references", "optional", Location(scene.job.path), data={"names": names})


def _not_made_here(scene: Scene) -> list[str]:
    """The ids of tasks that stand behind a condition, which production may decide the other way."""
    conditions = [
        node for tree in scene.trees.values() for node in statements(tree.body) if type(node) is ast.If
    ]
    written = {
        node.value.value
        for condition in conditions
        for node in ast.walk(condition)
        if type(node) is ast.keyword and node.arg == "task_id" and type(node.value) is ast.Constant
    }
    made = {task_id.rpartition(".")[2] for dag in scene.dags for task_id in dag.task_dict}
    return sorted(map(str, written - made))


OBSERVER = Observer(inspect=inspect)
