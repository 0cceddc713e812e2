"""One task on Airflow 3, with no database."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from airflow.sdk.api.datamodels._generated import DagRun, TIRunContext
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CommsDecoder
from airflow.sdk.execution_time.supervisor import set_supervisor_comms

from pytest_windtunnel.compat.running import runner3
from pytest_windtunnel.compat.running.clock import aware
from pytest_windtunnel.compat.running.memory import MemoryComms, decode, encode
from pytest_windtunnel.compat.running.records import Attempt, Scene
from pytest_windtunnel.compat.version import AIRFLOW

__all__ = ["NEEDS_DATABASE", "decode", "encode"]

NEEDS_DATABASE = False

current_context = task_runner.set_current_context
render = runner3.render


@contextmanager
def mocked_comms() -> Iterator[Any]:
    double = mock.create_autospec(CommsDecoder, instance=True)
    with set_supervisor_comms(double):
        yield double


def instance(task: Any, scene: Scene) -> Any:
    """A `RuntimeTaskInstance` as the supervisor would start it."""
    start = end = None
    if scene.logical_date is not None:
        timetable = task.dag.timetable
        if AIRFLOW >= (3, 2):
            from airflow.serialization.encoders import coerce_to_core_timetable

            timetable = coerce_to_core_timetable(timetable)
        start, end = timetable.infer_manual_data_interval(run_after=aware(scene.logical_date))
    required = [name for name, field in DagRun.model_fields.items() if field.is_required()]
    run: dict[str, Any] = dict.fromkeys(required) | {
        "dag_id": scene.dag_id,
        "run_id": scene.run_id,
        "logical_date": scene.logical_date,
        "data_interval_start": start,
        "data_interval_end": end,
        "run_after": scene.logical_date or scene.start_date,
        "start_date": scene.start_date,
        "run_type": scene.run_type,
        "state": "running",
        "conf": scene.conf or {},
        "consumed_asset_events": [],
    }
    max_tries = (task.retries or 0) if scene.max_tries is None else scene.max_tries
    tries_left = scene.try_number <= max_tries
    from_server = TIRunContext(
        dag_run=DagRun(**run),
        task_reschedule_count=scene.task_reschedule_count,
        max_tries=max_tries,
        should_retry=tries_left if scene.should_retry is None else scene.should_retry,
    )
    if AIRFLOW < (3, 2):
        from_server.upstream_map_indexes = _upstream_map_indexes(task, scene)
    return runner3.runtime_instance(
        task,
        from_server,
        id=scene.ti_id or uuid.uuid4(),
        dag_id=scene.dag_id,
        task_id=task.task_id,
        run_id=scene.run_id,
        try_number=scene.try_number,
        map_index=scene.map_index,
        start_date=scene.start_date,
        **({"dag_version_id": uuid.uuid4()} if AIRFLOW >= (3, 1) else {}),
    )


def _upstream_map_indexes(task: Any, scene: Scene) -> dict[str, Any]:
    """Before 3.2 the server tells a task which instances of a mapped group feed it."""
    indexes: dict[str, Any] = {}
    for upstream in task.upstream_list:
        group = upstream.get_closest_mapped_task_group()
        if group is not None and group is task.get_closest_mapped_task_group():
            indexes[upstream.task_id] = scene.map_index
        elif group is not None:
            own = {key.map_index for key in scene.xcoms if key.task_id == upstream.task_id}
            indexes[upstream.task_id] = sorted(own)
    return indexes


@contextmanager
def staged(task: Any, scene: Scene) -> Iterator[Any]:
    """Yield the task's instance, while the scene answers what it asks."""
    ambient = getattr(task_runner, "SUPERVISOR_COMMS", None)
    double = ambient if isinstance(ambient, mock.NonCallableMock) else None
    with set_supervisor_comms(MemoryComms(scene, task, double)):
        yield instance(task, scene)


def collect(scene: Scene) -> None:
    """Bring `scene.xcoms` up to date. Here it always is."""


def execute(ti: Any, *, callbacks: bool) -> Attempt:
    return runner3.run(ti, callbacks=callbacks)
