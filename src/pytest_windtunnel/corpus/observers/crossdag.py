"""What each Dag asks of other Dags, and what it offers them."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from pytest_windtunnel.compat.probing import operators, timetables
from pytest_windtunnel.corpus.observers.scene import Observer, Scene
from pytest_windtunnel.corpus.observers.tasks.bodies import Bodies, program_of
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.placeholders import MARK
from pytest_windtunnel.corpus.records import Observation
from pytest_windtunnel.corpus.sealing import sealed
from pytest_windtunnel.corpus.source.flow.offsets import offset_of

_KINDS = {"ExternalTaskSensor": "sensor", "ExternalTaskMarker": "marker", "TriggerDagRunOperator": "trigger"}
_LOOKING = ("execute", "poke", "_get_dttm_filter", "pre_execute")


def inspect(scene: Scene) -> Iterator[Observation]:
    for dag in scene.dags:
        offers = {
            "groups": sorted(dag.task_group_dict),
            "dates": timetables.logical_dates(dag),
            "undated": timetables.undated_runs(dag) == "all",
        }
        for fact in (
            Fact("dag", (), offers),
            *(_asset("awaits", each) for each in timetables.awaited_assets(dag)),
        ):
            yield fact.observation("crossdag", scene, dag, None)
        for task in dag.tasks:
            yield from (fact.observation("crossdag", scene, dag, task) for fact in _updates(scene, task))
            for fact in _references(scene, task):
                yield sealed(fact.observation("crossdag", scene, dag, task), "target", "tasks", "groups")


def _asset(kind: str, asset: dict[str, Any]) -> Fact:
    # Quotes, since a URI may hold a Variable's value.
    names = tuple(str(asset.pop(key, "")) for key in ("name", "uri"))
    return Fact(kind, (), asset, names)


def _updates(scene: Scene, task: Any) -> list[Fact]:
    outlets = list(timetables.assets(task.outlets))
    if any("alias" in each for each in outlets):
        # Through an alias a task may update any asset. Those that its code names are known.
        facts = [fact for fact, _, _ in scene.shared(Bodies).of(task).facts if fact.kind == "asset"]
        outlets += [{key: name} for fact in facts for name in fact.quotes for key in ("name", "uri")]
    return [_asset("updates", each) for each in outlets]


def _references(scene: Scene, task: Any) -> Iterator[Fact]:
    cls = operators.class_of(task)
    for kind in (_KINDS[name] for name in _KINDS.keys() & operators.lineage(cls)):
        sets = operators.expansions(task)
        # A subclass may look for other dates than its arguments say.
        has_dates = kind == "sensor" and sets is not None and not operators.overrides(cls, *_LOOKING)
        for mapped in sets or [{}]:
            shared = operators.given(task) if operators.is_mapped(task) else vars(task)
            values = {name: [value] for name, value in shared.items() if value is not None} | mapped
            data = {
                "tasks": _literals(
                    [*values.get("external_task_id", ()), *values.get("external_task_ids", ())]
                ),
                "groups": _literals(values.get("external_task_group_id", [])),
                "deltas": _deltas(scene, values) if has_dates else [],
            }
            for target in _literals(
                values.get("trigger_dag_id" if kind == "trigger" else "external_dag_id", [])
            ):
                yield Fact(kind, (), {**data, "target": target})


def _deltas(scene: Scene, values: dict[str, list[Any]]) -> list[float]:
    """How far back the sensor looks, in seconds, where that is a fixed time."""
    deltas = values.get("execution_delta", [timedelta()])
    if functions := values.get("execution_date_fn"):
        offsets = (offset_of(each, scene.shared(program_of)) for each in functions)
        deltas = [-each for each in offsets if each is not None]
    return [each.total_seconds() for each in deltas if isinstance(each, timedelta)]


def _literals(values: list[Any]) -> list[str]:
    flat = [each for value in values for each in (value if type(value) in (list, tuple, set) else [value])]
    return sorted({each for each in flat if isinstance(each, str) and "{" not in each and MARK not in each})


OBSERVER = Observer(inspect=inspect)
