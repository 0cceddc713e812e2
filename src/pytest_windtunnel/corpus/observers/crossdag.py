"""What each Dag asks of other Dags, and what it offers them."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from pytest_windtunnel.compat.probing import operators, timetables
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies
from pytest_windtunnel.corpus.placeholders import MARK
from pytest_windtunnel.corpus.records import Observation

_KINDS = {"ExternalTaskSensor": "sensor", "ExternalTaskMarker": "marker", "TriggerDagRunOperator": "trigger"}


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags:

        def note(kind: str, owner: Any, data: dict[str, Any], dag: Any = dag) -> Observation:
            task_id = None if owner is dag else owner.task_id
            place = scene.origin(owner) if scene.origin(owner).line else scene.origin(dag)
            # An asset's URI may hold a Variable's value.
            names = (
                tuple(str(data.pop(key, "")) for key in ("name", "uri"))
                if kind in ("awaits", "updates")
                else ()
            )
            return Observation("crossdag", kind, place, dag.dag_id, task_id, data, names)

        offers = {
            "groups": sorted(dag.task_group_dict),
            "dates": timetables.logical_dates(dag),
            "undated": timetables.undated_runs(dag) == "all",
        }
        yield note("dag", dag, offers)
        yield from (note("awaits", dag, asset) for asset in timetables.awaited_assets(dag))
        for task in dag.tasks:
            yield from (note("updates", task, asset) for asset in _updates(scene, task))
            for name in operators.lineage(operators.class_of(task)) & _KINDS.keys():
                yield from (note(_KINDS[name], task, each) for each in _references(task, _KINDS[name]))


def _updates(scene: Scene, task: Any) -> Iterator[dict[str, Any]]:
    outlets = list(timetables.assets(task.outlets))
    yield from outlets
    if any("alias" in each for each in outlets):
        # Through an alias a task may update any asset. Those that its code names are known.
        names = [
            name
            for fact, _, _ in scene.shared(Bodies).of(task).facts
            if fact.kind == "asset"
            for name in fact.quotes
        ]
        yield from ({key: name} for name in names for key in ("name", "uri"))


def _literals(values: list[Any]) -> list[str]:
    flat = [each for value in values for each in (value if type(value) in (list, tuple, set) else [value])]
    return sorted({each for each in flat if isinstance(each, str) and "{" not in each and MARK not in each})


def _references(task: Any, kind: str) -> Iterator[dict[str, Any]]:
    sets = operators.expansions(task) or [{}]
    if sets == [{}] and operators.is_mapped(task):
        sets = [{"execution_date_fn": [True]}]
    # The user's subclass may look for something else than its arguments say.
    is_plain = not operators.overrides(
        operators.class_of(task), "execute", "poke", "_get_dttm_filter", "pre_execute"
    )
    for mapped in sets:

        def values(name: str, mapped: dict[str, list[Any]] = mapped) -> list[Any]:
            own = operators.given(task).get(name) if operators.is_mapped(task) else getattr(task, name, None)
            return [each for each in mapped.get(name, [own]) if each is not None]

        deltas = values("execution_delta") or [timedelta()]
        is_fixed = (
            is_plain
            and not values("execution_date_fn")
            and all(isinstance(each, timedelta) for each in deltas)
        )
        for target in _literals(values("trigger_dag_id" if kind == "trigger" else "external_dag_id")):
            yield {
                "target": target,
                "tasks": _literals([*values("external_task_id"), *values("external_task_ids")]),
                "groups": _literals(values("external_task_group_id")),
                "deltas": [each.total_seconds() for each in deltas] if is_fixed and kind == "sensor" else [],
            }


OBSERVER = Observer(inspect=inspect)
