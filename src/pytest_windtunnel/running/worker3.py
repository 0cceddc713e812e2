"""Running a task on Airflow 3, in Airflow's own task runner."""

from __future__ import annotations

import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any
from unittest import mock
from uuid import UUID

import psutil
import structlog
from pydantic import TypeAdapter
from sqlalchemy import select
from sqlalchemy.engine import Engine
from sqlalchemy.orm import scoped_session, sessionmaker

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.coordinates import coordinates_of
from pytest_windtunnel.compat.names import comms, sdk_models, set_supervisor_comms, task_runner
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import TaskExitError
from pytest_windtunnel.running import logs, runs, scheduler, wire
from pytest_windtunnel.running.clock import aware
from pytest_windtunnel.running.guard.exits import call_task_code
from pytest_windtunnel.running.memory_comms import MemoryComms
from pytest_windtunnel.running.outcomes import Attempt
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey

NEEDS_DATABASE = False

current_context = task_runner.set_current_context
as_received = wire.as_received


_adapter = functools.cache(TypeAdapter)


def _runtime_instance(task: Any, from_server: Any, **columns: Any) -> Any:
    started = getattr(from_server, "start_date", None) or datetime.now(timezone.utc)
    ti = task_runner.RuntimeTaskInstance.model_construct(
        **{"start_date": started, **columns},
        task=task,
        max_tries=from_server.max_tries,
        state=sdk_models.TaskInstanceState.RUNNING,
    )
    names.write(ti, "context_from_server", from_server)
    return ti


def _run(ti: Any, *, callbacks: bool = True) -> Attempt:
    log = structlog.get_logger(logger_name="task")
    if AIRFLOW >= (3, 3):
        names.allow_deserialization(ti.task.dag, log)
    if AIRFLOW >= (3, 4):
        names.check_backend_supports_loops(ti.task.dag)
    context = ti.get_template_context()
    # The runner compiles the same validator anew for every templated field.
    with _without_orm(), _relayed(ti), replaced(task_runner, "TypeAdapter", _adapter):
        try:
            with wrapped(task_runner, names.spelling("call_operator"), call_task_code):
                state, msg, error = task_runner.run(ti, context, log)
        except Exception as crash:
            state, msg, error = _report_crash(ti, crash)
    if AIRFLOW >= (3, 1):
        context["exception"] = error
    if callbacks:
        # A test's failure must not mail the people on call.
        with (
            _without_orm(),
            wrapped(task_runner, names.spelling("send_failure_email"), lambda *args, **kwargs: None),
        ):
            task_runner.finalize(ti, state, context, log, error)
    return Attempt(state, error, ti, context, msg)


def _report_crash(ti: Any, crash: Exception) -> tuple[Any, Any, BaseException]:
    """Before 3.3, an error in deferring or in triggering a run ends the worker, and so the try."""
    ti.end_date = datetime.now(timezone.utc)
    if names.read(ti, "context_from_server").should_retry:
        ti.state, msg = sdk_models.TaskInstanceState.UP_FOR_RETRY, comms.RetryTask(end_date=ti.end_date)
    else:
        ti.state, msg = (
            sdk_models.TaskInstanceState.FAILED,
            comms.TaskState(state="failed", end_date=ti.end_date),
        )
    task_runner.SUPERVISOR_COMMS.send(msg)
    # On its way out the runner trips over the state that it never set.
    return ti.state, msg, (isinstance(crash, UnboundLocalError) and crash.__context__) or crash


def render(ti: Any, context: Any) -> Any:
    ti.task = context["task"] = ti.task.prepare_for_execution()
    with task_runner.set_current_context(context):
        ti.render_templates(context=context)
    return ti.task


class _Relay(names.InProcessSupervisor):
    """Passes what comes over the socket to whoever answers the task itself."""

    send_msg = names.ActivitySubprocess.send_msg

    def pass_on(self, msg: Any, log: Any, req_id: int) -> None:
        if type(msg).__name__ == "ResendLoggingFD":
            names.handle_request(self, msg, log, req_id)
            return
        try:
            reply = task_runner.SUPERVISOR_COMMS.send(msg)
        except Exception as error:  # With no reply the child would wait for ever.
            failure = comms.ErrorResponse(
                error=names.ErrorType.API_SERVER_ERROR, detail={"message": str(error)}
            )
            self.send_msg(None, request_id=req_id, error=failure)
        else:
            self.send_msg(reply, request_id=req_id, by_alias=True)


setattr(_Relay, names.spelling("handle_request"), _Relay.pass_on)


@contextmanager
def _relayed(ti: Any) -> Iterator[None]:
    """A line to the supervisor for a task that starts another Python, such as `@task.virtualenv`."""
    kind = ti.task.operator_class if ti.task.is_mapped else type(ti.task)
    if AIRFLOW < (3, 1) or not hasattr(kind, names.spelling("run_in_other_python")):
        yield
        return
    log = structlog.get_logger(logger_name="task").bind()
    relay = _Relay(id=ti.id, pid=os.getpid(), process=psutil.Process(), process_log=log, client=None)
    with names.open_subprocess_socket(relay):
        yield


def prepare_dag_runs() -> None:
    from pytest_windtunnel.running import execution_api, supervisor  # noqa: F401

    execution_api.client()


def _supervising(ti_id: Any) -> Any:
    # Loaded on use: a task that runs on its own needs no execution API, which takes half a second to import.
    from pytest_windtunnel.running.supervisor import supervising

    return supervising(ti_id)


def _columns(ti: Any, session: Any) -> dict[str, Any]:
    """What the scheduler tells a worker of the instance."""
    fields = set(sdk_models.TaskInstance.model_fields) - {"hostname"}
    columns = {name: getattr(ti, name) for name in fields}
    columns["id"] = UUID(str(ti.id))
    columns["map_index"] = coordinates_of(ti, session).map_index
    return columns


def execute(ti: Any, task: Any, session: Any) -> Attempt:
    """Make one attempt, and refresh `ti`."""
    scheduler.update(ti, session, state=names.TaskInstanceState.QUEUED)
    columns = _columns(ti, session)
    session.commit()
    with _supervising(columns["id"]) as supervisor:
        from_server = supervisor.client.task_instances.start(
            columns["id"], os.getpid(), datetime.now(timezone.utc)
        )
        supervisor.ti = _runtime_instance(task, from_server, **columns)
        attempt = _run(supervisor.ti)
        if refusal := supervisor.refused.get(id(attempt.msg)):
            # The runner only logs that it could not report the task's end, and the try is lost.
            attempt.state, attempt.msg, attempt.error = _report_crash(supervisor.ti, refusal[1])
        supervisor.update_task_state_if_needed()
    scheduler.refresh(ti, session)
    return attempt


@contextmanager
def context_of(ti: Any, task: Any, session: Any, process: str | None = None) -> Iterator[Any]:
    """The instance's template context, with lookups answered, and no change of state.

    The block can do only what the `process` can, which is "dag_processor" or "triggerer".
    """
    run = session.scalar(select(names.DagRun).filter_by(dag_id=ti.dag_id, run_id=ti.run_id))
    run.consumed_asset_events  # noqa: B018  # The model takes only what is loaded.
    fields = names.ServerDagRun.model_validate(run, from_attributes=True).model_dump()
    from_server = sdk_models.TIRunContext(dag_run=fields, max_tries=ti.max_tries)
    if operators.loop_of(task) is not None:
        loop = names.CoordinateResolver.for_dag(None, session).get_loop_context(ti)
        from_server.loop = sdk_models.LoopContext(**loop.model_dump())
    runtime = _runtime_instance(task, from_server, **_columns(ti, session))
    runtime.state, runtime.end_date = ti.state, ti.end_date
    runtime.start_date = ti.start_date or runtime.start_date
    session.commit()
    with _supervising(runtime.id) as supervisor, _without_orm() if process else nullcontext():
        context = runtime.get_template_context()
        supervisor.act_for(process)
        yield context


def lasting_context(ti: Any, task: Any, session: Any) -> Any:
    """A context for the test to keep, whose `ti` can still pull and push."""
    with context_of(ti, task, session) as context:
        runtime = context["ti"]
    for name in ("xcom_pull", "xcom_push"):
        vars(runtime)[name] = _supervising(runtime.id)(getattr(runtime, name))
    return context


@contextmanager
def noting_callback_errors(note: Callable[[BaseException], None]) -> Iterator[None]:
    class NotingLog:
        """Takes the place of the logger that the runner tells of each exception that it catches."""

        def __init__(self, log: Any) -> None:
            self._log = log

        def exception(self, *args: Any, **kwargs: Any) -> None:
            if error := sys.exc_info()[1]:
                note(error)
            self._log.exception(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._log, name)

    def run_callbacks(real: Callable[..., None], task: Any, kind: str, context: Any, log: Any) -> None:
        try:
            call_task_code(real, task, kind, context, NotingLog(log))
        except TaskExitError as error:
            note(error)

    with wrapped(task_runner, names.spelling("run_callbacks"), run_callbacks):
        yield


@contextmanager
def _without_orm() -> Iterator[None]:
    """`block_orm_access` cannot be undone, and the API server's routes run in this process too."""
    settings = names.settings
    # The sandbox has moved an Airflow that was imported early by giving its old objects the new ones' contents.
    factories = [vars(settings.Session), vars(settings.NonScopedSession)]

    def make_session(real: Callable[..., Any], factory: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if not logs.serving.get() and any(vars(factory) is own for own in factories):
            names.BlockedDBSession()
        return real(factory, **options)

    def connect(real: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not logs.serving.get() and engine.url.database == settings.engine.url.database:
            names.BlockedDBSession()
        return real(engine, *args, **kwargs)

    with (
        wrapped(scoped_session, "__call__", make_session),
        wrapped(sessionmaker, "__call__", make_session),
        wrapped(Engine, "raw_connection", connect),
    ):
        yield


@contextmanager
def mocked_comms() -> Iterator[Any]:
    double = mock.create_autospec(comms.CommsDecoder, instance=True)
    with set_supervisor_comms(double):
        yield double


def instance(task: Any, inputs: TaskInputs) -> Any:
    """A `RuntimeTaskInstance` as the supervisor would start it."""
    start = end = None
    if inputs.logical_date is not None:
        start, end = runs.infer_interval(
            task.dag, aware(inputs.logical_date), manual=inputs.run_type == "manual"
        )
    required = [name for name, field in names.RuntimeDagRun.model_fields.items() if field.is_required()]
    run: dict[str, Any] = dict.fromkeys(required) | {
        "dag_id": inputs.dag_id,
        "run_id": inputs.run_id,
        "logical_date": inputs.logical_date,
        "data_interval_start": start,
        "data_interval_end": end,
        "run_after": inputs.logical_date or inputs.start_date,
        "start_date": inputs.start_date,
        "run_type": inputs.run_type,
        "state": "running",
        "conf": inputs.conf or {},
        "consumed_asset_events": [],
    }
    max_tries = (task.retries or 0) if inputs.max_tries is None else inputs.max_tries
    tries_left = inputs.try_number <= max_tries
    from_server = sdk_models.TIRunContext(
        dag_run=names.RuntimeDagRun(**run),
        task_reschedule_count=inputs.task_reschedule_count,
        max_tries=max_tries,
        should_retry=tries_left if inputs.should_retry is None else inputs.should_retry,
    )
    if AIRFLOW < (3, 2):
        from_server.upstream_map_indexes = _upstream_map_indexes(task, inputs)
    if operators.loop_of(task) is not None:
        from_server.loop = _loop_context(task, inputs.iteration)
    return _runtime_instance(
        task,
        from_server,
        id=inputs.ti_id or uuid.uuid4(),
        dag_id=inputs.dag_id,
        task_id=task.task_id,
        run_id=inputs.run_id,
        try_number=inputs.try_number,
        map_index=inputs.map_index,
        start_date=inputs.start_date,
        **({"dag_version_id": uuid.uuid4()} if AIRFLOW >= (3, 1) else {}),
    )


def _loop_context(task: Any, iteration: int) -> Any:
    """What the server tells a task about the loop around it."""
    loop = operators.loop_of(task)
    terminal = task.dag.get_task(loop.terminal_task_id)
    return sdk_models.LoopContext(
        node_id=loop.node_id,
        index=iteration,
        max_iterations=loop.max_iterations,
        terminal_task_id=terminal.task_id,
        terminal_is_mapped=bool(operators.expand_inputs(terminal)),
        region_id=uuid.uuid4(),
        trajectory=1,
    )


def _upstream_map_indexes(task: Any, inputs: TaskInputs) -> dict[str, Any]:
    """Before 3.2 the server tells a task which instances of a mapped group feed it."""
    indexes: dict[str, Any] = {}
    for upstream in task.upstream_list:
        group = upstream.get_closest_mapped_task_group()
        if group is not None and group is task.get_closest_mapped_task_group():
            indexes[upstream.task_id] = inputs.map_index
        elif group is not None:
            own = {key.map_index for key in inputs.xcoms if key.task_id == upstream.task_id}
            indexes[upstream.task_id] = sorted(own)
    return indexes


@contextmanager
def instance_with(task: Any, inputs: TaskInputs) -> Iterator[Any]:
    """Yield the task's instance, while its inputs answer what it asks."""
    ambient = getattr(task_runner, "SUPERVISOR_COMMS", None)
    double = ambient if isinstance(ambient, mock.NonCallableMock) else None
    with set_supervisor_comms(MemoryComms(inputs, task, double)):
        yield instance(task, inputs)


def collect(inputs: TaskInputs) -> None:
    """Bring `inputs.xcoms` up to date. Here it always is."""


def execute_alone(ti: Any, *, callbacks: bool) -> Attempt:
    return _run(ti, callbacks=callbacks)


def encode(key: XComKey, value: Any) -> Any:
    backend = names.xcom_backends.XCom
    if AIRFLOW < (3, 4):
        return backend.serialize_value(value, **key._asdict())
    place = names.XComCoordinate(key.dag_id, key.run_id, key.task_id)
    return names.read(backend, "store_xcom")(place, key.map_index, key.key, value)


def decode(stored: Any) -> Any:
    backend = names.xcom_backends.XCom
    row = SimpleNamespace(value=stored)
    try:
        if AIRFLOW < (3, 4):
            return backend.deserialize_value(row)
        return names.read(backend, "load_xcom")(row)
    except ImportError:  # Not in allowed_deserialization_classes; only a puller minds.
        return stored
