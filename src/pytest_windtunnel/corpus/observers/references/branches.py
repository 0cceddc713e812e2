"""The tasks that a branch may choose."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from pytest_windtunnel.compat.probing import operators
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.observers.tasks.walker.base import rendered
from pytest_windtunnel.corpus.records import Observation
from pytest_windtunnel.corpus.sealing import sealed
from pytest_windtunnel.corpus.source.flow.values import (
    Many,
    Vague,
    Value,
    either,
    flattened,
    is_text,
    members,
)

_ARMS = ("follow_task_ids_if_true", "follow_task_ids_if_false")
_LISTS = (Many, list, tuple, set, frozenset)
_MOST_OUTCOMES = 64


def observe(scene: Scene, dag: Any, task: Any) -> Iterator[Observation]:
    if not operators.is_a(task, "BranchMixIn", "BaseBranchOperator", "BranchSQLOperator"):
        return
    bodies = scene.shared(Bodies)
    body = bodies.of(task)
    if arms := [value for name in _ARMS for value in operators.values_of(task, name)]:
        here = anywhere = either(rendered(each, task) for each in arms)
    else:
        here, anywhere = body.returns, bodies.on_every_side(task).returns
    if any(function.__annotations__.get("return") in (str, "str") for function in _functions(task)):
        anywhere = tuple(Vague.TEXT if each is Vague.ANYTHING else each for each in anywhere)
    named = {str(each) for each in flattened(here) if is_text(each)}
    groups = {
        name: sorted(root.task_id for root in group.roots) for name, group in dag.task_group_dict.items()
    }
    is_repeated = operators.is_mapped(task) or any(task.iter_mapped_task_groups())
    outcomes = None if is_repeated else _outcomes(anywhere, sorted(task.downstream_task_ids), groups)
    data = {"named": sorted(filter(None, named)), "groups": groups, "outcomes": outcomes}
    observation = Fact("branch", body.definition, data).observation("references", scene, dag, task)
    yield sealed(observation, "named", "outcomes")


def _functions(task: Any) -> list[Any]:
    return [each for each in operators.values_of(task, "python_callable") if hasattr(each, "__annotations__")]


def _outcomes(returns: Value, children: list[str], groups: dict[str, list[str]]) -> list[list[str]] | None:
    """For each way in which it can end, at least the ids that it then follows. None if they are not known."""
    outcomes: list[list[str]] = []
    for each in returns:
        if each is None:
            outcomes.append([])
        elif each is Vague.TEXT:
            # Any one name will do, and a group's name stands for several tasks.
            outcomes += [[name] for name in (*children, *groups)]
        elif is_text(each):
            outcomes.append([each])
        elif type(each) is Many and each.is_exact:
            outcomes += map(list, islice(product(*each.items), _MOST_OUTCOMES))
        elif type(each) in _LISTS:
            outcomes.append(list(members((each,))))
        else:
            return None
    is_known = len(outcomes) < _MOST_OUTCOMES and all(is_text(name) for each in outcomes for name in each)
    return [[str(name) for name in each] for each in outcomes] if is_known else None
