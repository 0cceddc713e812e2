"""What each task pulls, and what the task that it pulls from can push."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_windtunnel.compat.probing import operators
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies
from pytest_windtunnel.corpus.observers.tasks.facts import RETURN_VALUE, Fact
from pytest_windtunnel.corpus.observers.tasks.rendering import Rendering
from pytest_windtunnel.corpus.records import Observation
from pytest_windtunnel.corpus.sealing import sealed
from pytest_windtunnel.corpus.source.flow.values import Table

# These push nothing but what they return.
_PLAIN = {"PythonOperator", "_PythonDecoratedOperator", "BashOperator", "EmptyOperator"}


def observe(scene: Scene, dag: Any, task: Any) -> Iterator[Observation]:
    for fact, moment in _pulls(scene, task or dag):
        if name := fact.data["source"]:
            keys = _all_keys(scene, dag.task_dict[name]) if name in dag.task_dict else None
        else:
            keys = _pushed(scene, task, scene.shared(Bodies).of(task).effects.pushes) if task else None
        observation = fact.observation("references", scene, dag, task, moment=moment, keys=keys)
        yield sealed(observation, "source", "dag", "key", "keys")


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
    for xcom in fields.xcoms if (fields := rendering.fields.get(id(owner))) else ():
        # Passing on a result that is None is a common way to order tasks.
        if type(xcom).__name__ == "PlainXComArg" and xcom.key != RETURN_VALUE:
            data = {"source": xcom.operator.task_id, "dag": xcom.operator.dag_id, "key": xcom.key}
            yield Fact("pull", (), data | dict.fromkeys(("other_runs", "optional", "conditional"))), "before"


def _pushed(scene: Scene, task: Any, pushes: set[str | None]) -> list[str] | None:
    texts = (fact.quotes[0] for _, fact in scene.shared(Rendering).facts[id(task)] if fact.kind == "text")
    return None if None in pushes or any("xcom_push" in text for text in texts) else sorted(map(str, pushes))


def _all_keys(scene: Scene, task: Any) -> list[str] | None:
    """Every key that the task can push, or None if they are not known."""
    cls, bodies = operators.class_of(task), scene.shared(Bodies)
    here, body = bodies.of(task), bodies.on_every_side(task)
    keys = _pushed(scene, task, body.effects.pushes | here.effects.pushes | here.late_pushes)
    if keys is None or cls.__name__ not in _PLAIN or not cls.__module__.startswith("airflow."):
        return None
    returns = [each for each in body.returns if each is not None]
    if not returns or cls.__name__ == "EmptyOperator" or operators.values_of(task, "do_xcom_push") == [False]:
        return keys
    if not (getattr(task, "multiple_outputs", False) or any(operators.values_of(task, "multiple_outputs"))):
        return [*keys, RETURN_VALUE]
    if all(type(each) is Table and not each.is_open for each in returns):
        return sorted({*keys, RETURN_VALUE, *(str(key) for each in returns for key in each.items)})
    return None
