"""`executor=`: an attempt in a real worker's process, which one of Airflow's executors starts.

Each attempt gets a new executor, forked from the test. Its processes therefore have the attempt's guard, and on
Airflow 3 the supervisor calls the execution API's routes as ours does, with no server.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple
from uuid import UUID

import psutil
from sqlalchemy.orm import Session

from pytest_windtunnel.compat import names, registries
from pytest_windtunnel.compat.alarm import real_seconds
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.patching import replaced, wrapped
from pytest_windtunnel.compat.run_protocols import AirflowObject, TaskInstance
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import DagRunDriveError, TaskExitError
from pytest_windtunnel.running import attempts, instances, scheduler, user_modules
from pytest_windtunnel.running.isolation import inside_task
from pytest_windtunnel.running.outcomes import TaskAttempt
from pytest_windtunnel.running.worker_reports import reporting
from pytest_windtunnel.sandbox import database
from pytest_windtunnel.sandbox.home import Sandbox

_POLL_SECONDS = 0.01
# Every program that a worker starts inherits this variable, and can be found by it after its parent has gone.
_MARK = "WINDTUNNEL_ATTEMPT"
_OPTIONS = {
    # A new interpreter would not have the guard.
    "AIRFLOW__CORE__EXECUTE_TASKS_NEW_PYTHON_INTERPRETER": "False",
    # Airflow 2's worker would otherwise do some of the scheduler's work.
    "AIRFLOW__SCHEDULER__SCHEDULE_AFTER_TASK_EXECUTION": "False",
}


class ChosenExecutor(NamedTuple):
    cls: type
    # The seconds that one attempt may take.
    timeout: float
    sandbox: Sandbox


def chosen(given: str | type, sandbox: Sandbox) -> ChosenExecutor:
    """The executor that a test names, or gives as a class."""
    __tracebackhide__ = True
    if isinstance(given, str):
        try:
            given = registries.executor_class(given)
        except (names.UnknownExecutorException, ImportError, AttributeError) as error:
            raise ValueError(
                f"executor: {given!r} cannot be loaded: {error}. Name one such as 'LocalExecutor', "
                "or register yours with airflow_components.executor."
            ) from None
    if not isinstance(given, type) or not issubclass(given, names.BaseExecutor):
        raise TypeError(
            f"executor takes a name such as 'LocalExecutor', or an executor's class, not {given!r}."
        )
    return ChosenExecutor(given, sandbox.settings.executor_timeout, sandbox)


def attempt(
    ti: TaskInstance,
    task: Operator,
    session: Session,
    executor: ChosenExecutor,
    adjust: attempts.Adjustment | None,
) -> TaskAttempt:
    """Have a worker make one attempt at the instance, and wait for it."""
    __tracebackhide__ = True
    key = instances.key_of(ti, session)
    scheduler.update(ti, session, state=names.TaskInstanceState.QUEUED)
    with inside_task(task, f"Task {key!r}"), reporting(executor.sandbox.lookups, adjust) as made:
        os.environ.update(_OPTIONS)
        with _ready_for_workers(ti, task.dag, executor.sandbox), _processes_ended():
            has_ended = _execute(ti, session, executor)
        if not has_ended:
            raise DagRunDriveError(
                f"Task {key!r} was still running after {executor.timeout:g} s, and its worker was killed. "
                "If it needs longer, raise airflow_executor_timeout."
            )
        scheduler.refresh(ti, session)
        if ti.state in ("queued", "running"):
            scheduler.fail_lost_try(ti, session)
    made.state = scheduler.state_of(ti)
    made.ti = ti
    if made.error is None and ti.state in ("failed", "up_for_retry"):
        made.error = TaskExitError(f"The worker of task {key!r} reported no result. Its output says why.")
    attempts.warn_of(made.callback_errors, f"task {key!r}")
    return made


def _execute(ti: AirflowObject, session: Session, chosen_executor: ChosenExecutor) -> bool:
    """Queue the instance and wait for the executor to report its end. False if the time runs out first."""
    executor = chosen_executor.cls()
    executor.parallelism = 1
    if AIRFLOW >= (3, 0):
        work = names.ExecuteTask.make(ti)
    else:
        work = ti.command_as_list(local=True)
    session.commit()
    # A forked process must not share a connection with this one.
    names.settings.engine.dispose()
    executor.start()
    if AIRFLOW >= (3, 0):
        executor.queue_workload(work, session=session)
    else:
        executor.queue_command(ti, work, priority=ti.priority_weight, queue=ti.queue)
    deadline = real_seconds() + chosen_executor.timeout
    # Its `wait` is out of reach of a test's mock of `time.sleep`.
    pause = threading.Event()
    while real_seconds() < deadline:
        executor.heartbeat()
        if any(state in ("success", "failed") for state, _ in executor.get_event_buffer().values()):
            executor.end()
            return True
        pause.wait(_POLL_SECONDS)
    return False


@contextmanager
def _ready_for_workers(ti: TaskInstance, dag: Dag, sandbox: Sandbox) -> Iterator[None]:
    """Set up what the processes that are forked within the block will need."""
    with ExitStack() as stack:
        stack.enter_context(database.open_to_children(sandbox))
        start_method = multiprocessing.get_start_method(allow_none=True)
        multiprocessing.set_start_method("fork", force=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        if user_modules.folder_holding(dag) is None:
            stack.enter_context(_handed_over(dag))
        if AIRFLOW >= (3, 0):
            stack.enter_context(_supervisor_without_server(UUID(str(ti.id))))
        yield


@contextmanager
def _handed_over(dag: Dag) -> Iterator[None]:
    """Give a worker the Dag that the test wrote, in place of importing a file."""

    def collect(real: Callable[..., None], bag: AirflowObject, *args: object, **kwargs: object) -> None:
        bag.dags[dag.dag_id] = dag

    with wrapped(names.DagBag, "collect_dags", collect):
        yield


@contextmanager
def _supervisor_without_server(ti_id: UUID) -> Iterator[None]:
    from pytest_windtunnel.running import execution_api

    with ExitStack() as stack:
        client = execution_api.client()
        stack.enter_context(replaced(names.supervisor, "Client", lambda **options: client))
        stack.enter_context(execution_api.called_by(ti_id))
        stack.enter_context(
            wrapped(names.ActivitySubprocess, names.spelling("wait_for_worker"), _wait_briefly)
        )
        # A program that the task has left running holds its sockets open, for which the supervisor would wait a minute.
        stack.enter_context(replaced(names.supervisor, names.spelling("socket_patience"), 1))
        if names.platforms_with_exec is not None:
            stack.enter_context(replaced(names.supervisor, names.spelling("platforms_with_exec"), set()))
        yield


def _wait_briefly(
    real: Callable[..., object], supervisor: object, max_wait_time: float, **options: object
) -> object:
    """A task's sockets close just before its process ends, and the supervisor would then wait five seconds."""
    return real(supervisor, min(max_wait_time, _POLL_SECONDS), **options)


@contextmanager
def _processes_ended() -> Iterator[None]:
    """Kill every process that was started within the block and is still there at its end."""
    own = psutil.Process()
    earlier = set(own.children(recursive=True))
    mark = uuid.uuid4().hex
    os.environ[_MARK] = mark
    try:
        yield
    finally:
        del os.environ[_MARK]
        left = set(own.children(recursive=True)) - earlier
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process != own and process.environ().get(_MARK) == mark:
                    left.add(process)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([process for process in left if _is_child(process, own)], timeout=5)


def _is_child(process: psutil.Process, parent: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.ppid() == parent.pid
    return False
