"""The tasks that pulls and branches name, and what those tasks can give."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_windtunnel.compat.probing import context, operators
from pytest_windtunnel.corpus.observers.references import branches
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.observers.tasks.rendering import Rendering
from pytest_windtunnel.corpus.observers.tasks.walker import RETURN_VALUE
from pytest_windtunnel.corpus.records import Observation
from pytest_windtunnel.corpus.source.flow.values import Table

_PYTHON = {"PythonOperator", "_PythonDecoratedOperator"}
_ONLY_RETURN = {"BashOperator", "EmptyOperator"}


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags:
        for task in (None, *dag.tasks):
            for fact, moment in _pulls(scene, task or dag):
                name = fact.data["source"] or (
                    task.task_id if task and context.PULL_DEFAULTS_TO_SELF else None
                )
                source = dag.task_dict.get(name)
                keys = _keys(scene.shared(Bodies), source) if source else None
                yield fact.observation("references", scene, dag, task, moment=moment, keys=keys)
            if task:
                yield from branches.observe(scene, dag, task)


def _pulls(scene: Scene, owner: Any) -> Iterator[tuple[Fact, str]]:
    """Each with when it happens: "before" the task's code runs, "during" it, or in a "callback"."""
    rendering = scene.shared(Rendering)
    for path, fact in rendering.facts[id(owner)]:
        if fact.kind == "pull":
            is_late = path.startswith(("map_index", "the returned"))
            yield fact, "callback" if "_callback." in path else "during" if is_late else "before"
    for fact, _, argument in scene.shared(Bodies).of(owner).facts:
        if fact.kind == "pull":
            yield fact, "during" if argument in ("python_callable", "operator") else "callback"
    for _, xcom in fields.xcoms if (fields := rendering.fields.get(id(owner))) else ():
        # Passing on a result that is None is a common way to order tasks.
        if (
            type(xcom).__name__ == "PlainXComArg"
            and xcom.key != RETURN_VALUE
            and xcom.operator.dag is owner.dag
        ):
            data = {"source": xcom.operator.task_id, "dag": None, "key": xcom.key, "is_argument": True}
            yield (
                Fact("pull", (), data | dict.fromkeys(("other_runs", "optional", "conditional"), False)),
                "before",
            )


def _keys(bodies: Bodies, task: Any) -> list[str] | None:
    """Every key that the task can push, or None if they are not known."""
    cls, body = operators.class_of(task), bodies.of(task)
    if (
        not cls.__module__.startswith("airflow.")
        or cls.__name__ not in _PYTHON | _ONLY_RETURN
        or None in body.pushes
    ):
        return None
    keys = {str(key) for key in body.pushes}
    returns = [each for each in body.returns if each is not None] if cls.__name__ != "EmptyOperator" else []
    if returns and operators.values_of(task, "do_xcom_push") != [False]:
        keys.add(RETURN_VALUE)
        if getattr(task, "multiple_outputs", False) or any(operators.values_of(task, "multiple_outputs")):
            if not all(type(each) is Table and not each.is_open for each in returns):
                return None
            keys.update(str(key) for each in returns for key in each.items)
    return sorted(keys)


OBSERVER = Observer(inspect=inspect)
