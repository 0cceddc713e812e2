"""Running a task on Airflow 2.

Its tasks query the metadata database themselves, so the inputs of a task that runs on its own are written there.
The caller puts the database back afterwards.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from sqlalchemy import insert, select

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.running import dags, runs, scheduler, seeding
from pytest_windtunnel.running.clock import aware, now
from pytest_windtunnel.running.guard.exits import call_task_code
from pytest_windtunnel.running.outcomes import Attempt
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.sandbox import database

NEEDS_DATABASE = True

current_context = names.set_current_context

_CALLBACKS = [f"on_{event}_callback" for event in ("success", "failure", "retry", "skipped")]


def prepare_dag_runs() -> None:
    """Load what a run needs, which a test's frozen clock or mocks could keep from loading."""
    names.load("TaskMap", "xcom_backends", "task_sessions", "TaskInstanceState", "DagRunState")


def own_task_session() -> Any:
    """Rendering outside a run leaves a session in this global, and the next run refuses to start."""
    return replaced(names.task_sessions, names.spelling("current_task_session"), None)


def execute(ti: Any, task: Any, session: Any) -> Attempt:
    """Make one attempt, and refresh `ti`."""
    started = ti.start_date if ti.next_method and ti.start_date else now()
    scheduler.update(ti, session, state=names.TaskInstanceState.RUNNING, start_date=started, end_date=None)
    ti.task = task
    error = None
    # A test's failure must not mail the people on call.
    with (
        wrapped(names.TaskInstance, names.spelling("send_failure_email"), lambda *args, **kwargs: None),
        wrapped(names.task_instance_module, names.spelling("store_rendered_fields"), _store_rendered_fields),
        wrapped(names.task_instance_module, names.spelling("call_operator"), _runner_of_task_code),
        own_task_session(),
        names.parsing_context(dag_id=ti.dag_id, task_id=ti.task_id),
    ):
        try:
            names.run_raw_task(ti, session=session)
        except BaseException as raised:  # Airflow has recorded the failure; the caller sorts it.
            error = raised
    session.commit()
    ti.refresh_from_db(session=session)
    if error is not None and ti.state == names.TaskInstanceState.RUNNING:
        raise error  # From before the task began, such as a param that is not valid.
    return Attempt(ti.state and names.TaskInstanceState(ti.state), error, ti)


def _runner_of_task_code(real: Callable[..., Any], *args: Any, **kwargs: Any) -> SimpleNamespace:
    """Airflow calls `execute` through such a runner, and pushes the result after that."""
    runner = real(*args, **kwargs)
    return SimpleNamespace(run=functools.partial(call_task_code, runner.run))


def _store_rendered_fields(real: Callable[..., None], *, ti: Any, rendered_fields: Any) -> None:
    json.dumps(rendered_fields, allow_nan=False, default=str, skipkeys=True)  # Postgres refuses NaN.
    real(ti=ti, rendered_fields=rendered_fields)


@contextmanager
def context_of(ti: Any, task: Any, session: Any, process: str | None = None) -> Iterator[Any]:
    """The instance's template context, with no change of state. Each `process` can do the same here."""
    with own_task_session():
        yield lasting_context(ti, task, session)


def lasting_context(ti: Any, task: Any, session: Any) -> Any:
    ti.task = task
    return ti.get_template_context(session=session)


def render(ti: Any, context: Any) -> Any:
    ti.task = context["task"] = ti.task.prepare_for_execution()
    with names.set_current_context(context):
        ti.render_templates(context=context)
    return ti.task


def as_received(event: Any) -> Any:
    """The triggerer writes an event to the database itself."""
    return event


@contextmanager
def noting_callback_errors(note: Callable[[BaseException], None]) -> Iterator[None]:
    def noting(callbacks: Any) -> list[Any]:
        def call(callback: Any, context: Any) -> None:
            try:
                call_task_code(callback, context)
            except Exception as error:
                note(error)
                raise

        listed = callbacks if isinstance(callbacks, list) else [callbacks]
        return [functools.partial(call, callback) for callback in listed if callback]

    def on_finish(real: Callable[..., None], *, callbacks: Any, context: Any) -> None:
        real(callbacks=noting(callbacks), context=context)

    def on_execute(real: Callable[..., None], ti: Any, context: Any, task: Any) -> None:
        real(ti, context, SimpleNamespace(on_execute_callback=noting(task.on_execute_callback)))

    with (
        wrapped(names.task_instance_module, names.spelling("run_callbacks"), on_finish),
        wrapped(names.TaskInstance, names.spelling("run_execute_callback"), on_execute),
    ):
        yield


def mocked_comms() -> Any:
    raise WindtunnelError("Airflow 2 has no supervisor to mock; use run_task or task_context.")


def instance(task: Any, inputs: TaskInputs) -> Any:
    raise WindtunnelError("Airflow 2 has no runtime task instance; use task_context.")


def encode(key: XComKey, value: Any) -> Any:
    return names.xcom_backends.XCom.serialize_value(value, **key._asdict())


def decode(stored: Any) -> Any:
    return names.xcom_backends.XCom.deserialize_value(SimpleNamespace(value=stored))


@contextmanager
def instance_with(task: Any, inputs: TaskInputs) -> Iterator[Any]:
    """Yield the task's instance, with its inputs in the database."""
    __tracebackhide__ = True
    session = database.session()
    dags.forget({inputs.dag_id} | {key.dag_id for key in inputs.xcoms}, session)
    seeding.store_variables(inputs.variables, session)
    seeding.store_connections(inputs.connections, session)
    date = aware(inputs.logical_date)
    run = names.DagRun(
        dag_id=inputs.dag_id,
        run_id=inputs.run_id,
        execution_date=date,
        start_date=inputs.start_date,
        data_interval=runs.infer_interval(task.dag, date, manual=inputs.run_type == "manual"),
        external_trigger=inputs.run_type == "manual",
        run_type=inputs.run_type,
        conf=inputs.conf,
        state=names.DagRunState.RUNNING,
    )
    run.dag = task.dag
    session.add(run)
    session.flush()
    ti = names.TaskInstance(task, run_id=inputs.run_id, map_index=inputs.map_index)
    ti.dag_id, ti.try_number = inputs.dag_id, inputs.try_number
    if inputs.max_tries is not None:
        ti.max_tries = inputs.max_tries
    session.add(ti)
    session.flush()
    for key, stored in inputs.xcoms.items():
        _seed(key, stored, session)
    for other in task.dag.task_ids:
        _seed_stand_ins(task, inputs, other, session)
    session.commit()

    def xcom_pull(task_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Only now is it known which tasks an operator without a Dag expects upstream.
        for name in [task_ids] if isinstance(task_ids, str | None) else task_ids:
            _seed_stand_ins(task, inputs, name or "", session)
        session.commit()
        return names.TaskInstance.xcom_pull(ti, task_ids, *args, **kwargs)

    ti.xcom_pull = xcom_pull
    try:
        with own_task_session():
            yield ti
    finally:
        collect(inputs)


def _seed_stand_ins(task: Any, inputs: TaskInputs, task_id: str, session: Any) -> None:
    for name, stored in inputs.xcoms_of_any_task.items():
        key = XComKey(inputs.dag_id, inputs.run_id, task_id, -1, name)
        seeded = any(own._replace(map_index=-1) == key for own in inputs.xcoms)
        known = not task_id or inputs.stands_in(task, inputs.dag_id, task_id, name)
        if known and not seeded and task_id != task.task_id and key not in inputs.stood_in:
            inputs.stood_in.add(key)
            _seed(key, stored, session)


def _seed(key: XComKey, stored: Any, session: Any) -> None:
    run = session.scalar(select(names.DagRun).filter_by(dag_id=key.dag_id, run_id=key.run_id))
    if run is None:
        run = names.DagRun(key.dag_id, key.run_id, execution_date=now(), run_type="manual")
        session.add(run)
        session.flush()
    owner = {name: value for name, value in key._asdict().items() if name != "key"}
    if session.scalar(select(names.TaskInstance.task_id).filter_by(**owner)) is None:
        row = {**owner, "state": names.TaskInstanceState.SUCCESS, "pool": "default_pool"}
        session.execute(insert(names.TaskInstance.__table__).values(**row))
    row = {**key._asdict(), "dag_run_id": run.id, "value": stored}
    session.execute(insert(names.xcom_backends.XCom.__table__).values(**row))
    value = decode(stored)
    if key.key == RETURN_KEY and isinstance(value, Sequence | Mapping):
        session.add(names.TaskMap(**owner, length=len(value), keys=None))


def collect(inputs: TaskInputs) -> None:
    """Bring `inputs.xcoms` up to date."""
    columns = [getattr(names.xcom_backends.XCom, name) for name in XComKey._fields]
    dag_ids = {inputs.dag_id} | {key.dag_id for key in inputs.xcoms}
    rows = database.session().execute(
        select(*columns, names.xcom_backends.XCom.value).where(names.xcom_backends.XCom.dag_id.in_(dag_ids))
    )
    found = {XComKey(*row[:-1]): row[-1] for row in rows}
    inputs.xcoms.clear()
    inputs.xcoms.update({key: value for key, value in found.items() if key not in inputs.stood_in})


def execute_alone(ti: Any, *, callbacks: bool) -> Attempt:
    task = ti.task
    if not callbacks:
        arguments = task.partial_kwargs if hasattr(task, "partial_kwargs") else vars(task)
        arguments.update(dict.fromkeys(_CALLBACKS))
    context = ti.get_template_context()
    attempt = execute(ti, task, database.session())
    attempt.context = context
    return attempt
