"""Everything that is rendered for each task: its fields, its notifiers, and what `@task.bash` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_windtunnel.compat.probing import context, operators
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.observers.tasks.fields import RENDERING, Fields, fields_of
from pytest_windtunnel.corpus.observers.tasks.inputs import declared_params
from pytest_windtunnel.corpus.observers.tasks.templates import Names, Templates
from pytest_windtunnel.corpus.placeholders import MARK


class Rendering:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._notifiers: set[tuple[int, int]] = set()
        # By the id of the task or Dag. A task that renders in its own way has no fields here.
        self.fields: dict[int, Fields] = {}
        self.facts: dict[int, list[tuple[str, Fact]]] = {}
        for dag in scene.dags:
            templates = Templates(scene, dag)
            self.facts[id(dag)] = list(self._notified(dag, dag, templates))
            for task in sorted(dag.tasks, key=lambda each: each.task_id):
                self.facts[id(task)] = [
                    *self._task(dag, task, templates),
                    *self._notified(dag, task, templates),
                ]

    def _task(self, dag: Any, task: Any, templates: Templates) -> Iterator[tuple[str, Fact]]:
        if operators.overrides(operators.class_of(task), *RENDERING):
            return
        fields = self.fields[id(task)] = fields_of(task)
        params = declared_params(dag, task)
        names = Names(context.keys(), None if params is None else frozenset(params))
        yield from _read(fields, task.template_ext, names, templates)
        if isinstance(label := operators.given(task).get("map_index_template"), str):
            # The task may put any name in the context before this one is rendered.
            yield from (("map_index_template", fact) for fact in templates.read(label, (), Names(None, None)))
        if operators.is_a(task, "_BashDecoratedOperator"):
            body = self._scene.shared(Bodies).of(task)
            keys = None if body.extra_keys is None else context.keys() | body.extra_keys
            commands = Fields([("the returned command", each) for each in body.returns if type(each) is str])
            yield from _read(commands, task.template_ext, Names(keys, names.params), templates)

    def _notified(self, dag: Any, owner: Any, templates: Templates) -> Iterator[tuple[str, Fact]]:
        for argument, notifier, count in operators.callbacks(owner):
            cls: Any = type(notifier)
            if "BaseNotifier" not in operators.lineage(cls) or count > 1:
                continue
            is_new = (id(dag), id(notifier)) not in self._notifiers
            if is_new and not operators.overrides(cls, *RENDERING, "__call__", "_update_context"):
                self._notifiers.add((id(dag), id(notifier)))
                (fields := Fields()).add_fields(notifier, f"{argument}.")
                names = Names(context.keys(callback=True).union(notifier.template_fields), None)
                yield from _read(fields, notifier.template_ext, names, templates)


def _read(fields: Fields, extensions: Any, names: Names, templates: Templates) -> Iterator[tuple[str, Fact]]:
    yield from ((path, Fact("absent", (), {"class": cls})) for path, cls in fields.absent)
    for path, text in fields.texts:
        if MARK not in text:
            yield from ((path, fact) for fact in templates.read(text, extensions or (), names))
