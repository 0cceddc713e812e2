"""`run_task`, `render_task` and `task_context`: one task, with no Dag run around it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.compat.run_protocols import AirflowObject, Arguments, RunningInstance
from pytest_windtunnel.running import alerts, attempts, task_arguments
from pytest_windtunnel.running.clock import skipping_waits
from pytest_windtunnel.running.dags import StoredDags
from pytest_windtunnel.running.guard.exits import task_code
from pytest_windtunnel.running.isolation import inside_task, pass_on_interruption
from pytest_windtunnel.running.outbox import Outbox
from pytest_windtunnel.running.outcomes import TaskRunResult
from pytest_windtunnel.running.runs import UNSET
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.running.undo import changes_undone
from pytest_windtunnel.running.workers import prepare_models, render_operator, worker
from pytest_windtunnel.sandbox import database
from pytest_windtunnel.sandbox.home import Sandbox
from pytest_windtunnel.sandbox.seeds import variable_for


class PreparedTask(NamedTuple):
    ti: RunningInstance
    inputs: TaskInputs


class SingleTaskRunner:
    """Gives each task its inputs, and keeps one test's XComs from call to call."""

    def __init__(self, stored_dags: StoredDags, sandbox: Sandbox) -> None:
        self.xcoms: dict[XComKey, object] = {}
        self._dag_id = stored_dags.new_dag_id()
        self._sandbox = sandbox

    @contextmanager
    def prepared(self, given: object, arguments: Arguments, fixture: str) -> Iterator[PreparedTask]:
        """Enter a task's isolation, with an instance of it that its inputs answer. `fixture` names the caller."""
        __tracebackhide__ = True
        task_arguments.check_names(arguments, fixture)
        original = task_arguments.operator_in(given)
        task = task_arguments.bound_copy(original, arguments.get("dag_id") or self._dag_id)
        inputs = task_arguments.inputs_for(task, **arguments)
        self._sandbox.lookups.note_all("variable", inputs.variables)
        self._sandbox.lookups.note_all("connection", inputs.connections)
        seeds = inputs.xcoms
        inputs.xcoms = self._earlier_xcoms(seeds) | seeds
        with ExitStack() as stack:
            stack.enter_context(inside_task(task, f"Task {task.task_id!r}"))
            if fixture == "run_task":  # The others hand the operator to the test.
                stack.enter_context(changes_undone(original))
            _hide_environment_values(inputs)
            if worker().NEEDS_DATABASE:
                prepare_models()
                database.session().commit()
                stack.enter_context(database.undone_afterwards(self._sandbox))
            ti = stack.enter_context(worker().instance_with(task, inputs))
            yield PreparedTask(ti, inputs)
        self._keep_xcoms(task.task_id, inputs, seeds)

    def _earlier_xcoms(self, seeds: dict[XComKey, object]) -> dict[XComKey, object]:
        """The XComs of earlier calls. A seed replaces all that the same task left under that key."""
        seeded = {key.unmapped() for key in seeds}
        return {key: value for key, value in self.xcoms.items() if key.unmapped() not in seeded}

    def _keep_xcoms(self, task_id: str, inputs: TaskInputs, seeds: dict[XComKey, object]) -> None:
        """Keep what the task pushed for the rest of the test. Seeds last for one call."""
        _drop_pushed(self.xcoms, inputs, task_id)
        for key, value in inputs.xcoms.items():
            if key not in seeds or inputs.is_pushed_by(task_id, key):
                self.xcoms[key] = value


def _hide_environment_values(inputs: TaskInputs) -> None:
    """Unset the environment variables that Airflow would prefer to the call's own Variables and Connections."""
    for name in inputs.variables:
        os.environ.pop(variable_for("variable", name), None)
    for name in inputs.connections:
        os.environ.pop(variable_for("connection", name), None)


def _drop_pushed(xcoms: dict[XComKey, object], inputs: TaskInputs, task_id: str) -> None:
    for key in list(xcoms):
        if inputs.is_pushed_by(task_id, key):
            del xcoms[key]


def _pushed(inputs: TaskInputs, task_id: str) -> dict[str, object]:
    """What the task has pushed, decoded and by key."""
    pushed = {}
    for place, stored in inputs.xcoms.items():
        if inputs.is_pushed_by(task_id, place):
            pushed[place.key] = worker().decode(stored)
    return pushed


def _visible(inputs: TaskInputs, task_id: str) -> dict[str, object]:
    """What the task has pushed, over what was seeded by key alone."""
    seeded = {key: worker().decode(stored) for key, stored in inputs.xcoms_of_any_task.items()}
    return seeded | _pushed(inputs, task_id)


class _FinishedCall(NamedTuple):
    result: TaskRunResult
    inputs: TaskInputs


class RunTask:
    """Call it to run a task. Its attributes are those of the latest call."""

    def __init__(self, runner: SingleTaskRunner) -> None:
        self._runner = runner
        self._latest: _FinishedCall | None = None
        self.xcom = _XComs(self)

    def __call__(
        self, task: AirflowObject, *, run_callbacks: bool = False, **arguments: object
    ) -> TaskRunResult:
        """Make one attempt. The task's exception ends up in the result."""
        __tracebackhide__ = True
        with self._runner.prepared(task, arguments, "run_task") as (ti, inputs):
            task_id = ti.task_id
            _drop_pushed(inputs.xcoms, inputs, task_id)  # As at the start of any try.
            execute = functools.partial(worker().execute_alone, ti, callbacks=run_callbacks)
            outbox = Outbox()
            with skipping_waits() as clock, alerts.collected(outbox):
                clock.begin(task_id, ti.task.execution_timeout)
                attempt = attempts.observed(execute)
            pass_on_interruption(attempt.error)
        attempts.warn_of(attempt.callback_errors, f"task {task_id!r}")
        result = TaskRunResult(
            state=attempt.state,
            msg=attempt.msg,
            error=attempt.error,
            xcom=_pushed(inputs, task_id).get(RETURN_KEY, attempt.choice),
            xcoms=_visible(inputs, task_id),
            sent=tuple(inputs.sent),
            ti=attempt.ti,
            context=attempt.context,
            rendered=attempt.rendered,
            callback_errors=attempt.callback_errors,
            emails=outbox.emails,
            notifications=outbox.notifications,
        )
        self._latest = _FinishedCall(result, inputs)
        return result

    @property
    def _last(self) -> _FinishedCall:
        __tracebackhide__ = True
        if self._latest is None:
            raise RuntimeError("No task has run yet: call run_task(task) first.")
        return self._latest

    @property
    def state(self) -> AirflowObject:
        return self._last.result.state

    @property
    def msg(self) -> AirflowObject:
        return self._last.result.msg

    @property
    def error(self) -> BaseException | None:
        return self._last.result.error

    @property
    def ti(self) -> AirflowObject:
        return self._last.result.ti

    @property
    def context(self) -> AirflowObject:
        return self._last.result.context

    @property
    def dagrun(self) -> AirflowObject:
        return self.context["dag_run"]


class _XComs:
    """`run_task.xcom`. An XCom's owner is the latest task unless the arguments say otherwise."""

    def __init__(self, run_task: RunTask) -> None:
        self._run_task = run_task

    def _find(self, key: str, task_id: str | None, owner: Arguments) -> object:
        """The XCom's value, or UNSET if there is none."""
        __tracebackhide__ = True
        result, inputs = self._run_task._last
        place = XComKey(inputs.dag_id, inputs.run_id, result.ti.task_id, inputs.map_index, key)
        if task_id is not None and task_id != place.task_id:
            place = place._replace(task_id=task_id, map_index=-1)
        stated = {name: value for name, value in owner.items() if value is not None}
        place = place._replace(**stated)
        xcoms = self._run_task._runner.xcoms | inputs.xcoms
        if place not in xcoms:
            return UNSET
        return worker().decode(xcoms[place])

    def get(self, key: str = RETURN_KEY, task_id: str | None = None, **owner: object) -> Any:
        """The value, or None. `dag_id`, `run_id` and `map_index` narrow it further."""
        __tracebackhide__ = True
        found = self._find(key, task_id, owner)
        if found is UNSET:
            return None
        return found

    def assert_pushed(
        self, key: str, value: object = UNSET, task_id: str | None = None, **owner: object
    ) -> None:
        __tracebackhide__ = True
        found = self._find(key, task_id, owner)
        if found is UNSET:
            raise AssertionError(f"No XCom was pushed under {key!r}.")
        if value is not UNSET and value != found:
            raise AssertionError(f"XCom {key!r} is {found!r}, not {value!r}.")

    def clear(self) -> None:
        self._run_task._runner.xcoms.clear()
        self._run_task._last.inputs.xcoms.clear()


class TaskContextHandle:
    """A task as it stands just before `execute`."""

    def __init__(self, ti: AirflowObject, context: AirflowObject, inputs: TaskInputs) -> None:
        self.ti = ti
        self.context = context
        self.task = ti.task
        self._inputs = inputs
        self._is_open = True

    @property
    def xcoms(self) -> dict[str, Any]:
        if self._is_open:
            worker().collect(self._inputs)
        return _visible(self._inputs, self.task.task_id)

    @property
    def sent(self) -> tuple[AirflowObject, ...]:
        return tuple(self._inputs.sent)


class TaskContext:
    def __init__(self, runner: SingleTaskRunner, fixture: str = "task_context") -> None:
        self._fixture = fixture
        self._runner = runner

    @contextmanager
    def __call__(
        self,
        task: AirflowObject,
        *,
        context_overrides: Mapping[str, object] | None = None,
        render: bool = True,
        **arguments: object,
    ) -> Iterator[TaskContextHandle]:
        """Enter the task's context, in which the test may call `execute` or anything else."""
        __tracebackhide__ = True
        if not render and operators.is_mapped(task_arguments.operator_in(task)):
            raise ValueError("A mapped task becomes an operator by rendering: drop render=False.")
        with self._runner.prepared(task, arguments, self._fixture) as (ti, inputs):
            context = ti.get_template_context()
            context.update(context_overrides or {})
            if render:
                render_operator(ti, context)
            else:
                ti.task = ti.task.prepare_for_execution()
                context["task"] = ti.task
            handle = TaskContextHandle(ti, context, inputs)
            try:
                with worker().current_context(context), task_code():
                    yield handle
            finally:
                handle._is_open = False


class RenderTask:
    def __init__(self, runner: SingleTaskRunner) -> None:
        self._enter = TaskContext(runner, "render_task")

    def __call__(
        self, task: AirflowObject, *, context_overrides: Mapping[str, object] | None = None, **arguments: Any
    ) -> AirflowObject:
        """Return a rendered copy of the operator, unmapped if it is mapped. Nothing executes."""
        __tracebackhide__ = True
        with self._enter(task, context_overrides=context_overrides, **arguments) as handle:
            return handle.task
