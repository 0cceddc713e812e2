"""`run_task`, `render_task` and `task_context`: one task, with no Dag run around it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.context import RETURN_KEY
from pytest_windtunnel.running import attempts, task_inputs
from pytest_windtunnel.running.clock import skipping_waits
from pytest_windtunnel.running.dags import StoredDags
from pytest_windtunnel.running.guard.exits import task_code
from pytest_windtunnel.running.isolation import inside_task, pass_on_interruption
from pytest_windtunnel.running.memory import memory_restored
from pytest_windtunnel.running.outcomes import TaskRunResult
from pytest_windtunnel.running.runs import UNSET
from pytest_windtunnel.running.task_inputs import TaskInputs, XComKey
from pytest_windtunnel.running.workers import prepare_models, worker
from pytest_windtunnel.sandbox import database
from pytest_windtunnel.sandbox.home import Sandbox
from pytest_windtunnel.sandbox.seeds import variable_for


class SingleTaskRunner:
    """Gives each task its inputs, and keeps one test's XComs from call to call."""

    def __init__(self, stored_dags: StoredDags, sandbox: Sandbox) -> None:
        self.xcoms: dict[XComKey, Any] = {}
        self._dag_id = stored_dags.new_dag_id()
        self._sandbox = sandbox

    @contextmanager
    def prepared(
        self, task: Any, arguments: dict[str, Any], fixture: str
    ) -> Iterator[tuple[Any, TaskInputs]]:
        __tracebackhide__ = True
        task_inputs.check_names(arguments, fixture)
        original = task_inputs.operator_in(task)
        task = task_inputs.bound_copy(original, arguments.get("dag_id") or self._dag_id)
        inputs = task_inputs.inputs_for(task, **arguments)
        self._sandbox.lookups.note_all("variable", inputs.variables)
        self._sandbox.lookups.note_all("connection", inputs.connections)
        # New seeds replace all that the same task left under that key.
        seeded = {key._replace(map_index=-1) for key in inputs.xcoms}
        kept = {k: v for k, v in self.xcoms.items() if k._replace(map_index=-1) not in seeded}
        given = inputs.xcoms
        inputs.xcoms = kept | given
        with ExitStack() as stack:
            stack.enter_context(inside_task(task, f"Task {task.task_id!r}"))
            if fixture == "run_task":  # The others hand the operator to the test.
                stack.enter_context(memory_restored(original))
            # The call's own values come first, even before the environment's.
            for name in inputs.variables:
                os.environ.pop(variable_for("variable", name), None)
            for name in inputs.connections:
                os.environ.pop(variable_for("connection", name), None)
            if worker().NEEDS_DATABASE:
                prepare_models()
                database.session().commit()
                stack.enter_context(database.undone_afterwards(self._sandbox))
            ti = stack.enter_context(worker().instance_with(task, inputs))
            yield ti, inputs
        # Seeds last for one call; what the task pushed lasts for the test.
        self.xcoms = {k: v for k, v in self.xcoms.items() if not _is_own(k, inputs, task.task_id)}
        self.xcoms |= {
            key: value
            for key, value in inputs.xcoms.items()
            if key not in given or _is_own(key, inputs, task.task_id)
        }


def _is_own(key: XComKey, inputs: TaskInputs, task_id: str) -> bool:
    return key[:4] == (inputs.dag_id, inputs.run_id, task_id, inputs.map_index)


def _pushed(inputs: TaskInputs, task_id: str) -> dict[str, Any]:
    own = {key.key: value for key, value in inputs.xcoms.items() if _is_own(key, inputs, task_id)}
    return {key: worker().decode(value) for key, value in own.items()}


def _visible(inputs: TaskInputs, task_id: str) -> dict[str, Any]:
    seeded = {key: worker().decode(v) for key, v in inputs.xcoms_of_any_task.items()}
    return seeded | _pushed(inputs, task_id)


class RunTask:
    """Call it to run a task. Its attributes are those of the latest call."""

    def __init__(self, runner: SingleTaskRunner) -> None:
        self._runner = runner
        self._latest: tuple[TaskRunResult, TaskInputs] | None = None
        self.xcom = _XComs(self)

    def __call__(self, task: Any, *, run_callbacks: bool = False, **arguments: Any) -> TaskRunResult:
        """Make one attempt. The task's exception ends up in the result."""
        __tracebackhide__ = True
        with self._runner.prepared(task, arguments, "run_task") as (ti, inputs):
            task_id = ti.task_id
            for key in [key for key in inputs.xcoms if _is_own(key, inputs, task_id)]:
                del inputs.xcoms[key]  # As at the start of any try.
            with skipping_waits() as clock:
                clock.begin(task_id, ti.task.execution_timeout)
                attempt = attempts.observed(lambda: worker().execute_alone(ti, callbacks=run_callbacks))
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
        )
        self._latest = result, inputs
        return result

    @property
    def _last(self) -> tuple[TaskRunResult, TaskInputs]:
        __tracebackhide__ = True
        if self._latest is None:
            raise RuntimeError("No task has run yet: call run_task(task) first.")
        return self._latest

    @property
    def state(self) -> Any:
        return self._last[0].state

    @property
    def msg(self) -> Any:
        return self._last[0].msg

    @property
    def error(self) -> BaseException | None:
        return self._last[0].error

    @property
    def ti(self) -> Any:
        return self._last[0].ti

    @property
    def context(self) -> Any:
        return self._last[0].context

    @property
    def dagrun(self) -> Any:
        return self.context["dag_run"]


class _XComs:
    """`run_task.xcom`. The owner is the latest task unless the arguments say otherwise."""

    def __init__(self, run_task: RunTask) -> None:
        self._run_task = run_task

    def _find(self, key: str, owner: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        result, inputs = self._run_task._last
        latest = XComKey(inputs.dag_id, inputs.run_id, result.ti.task_id, inputs.map_index, key)
        if owner.get("task_id") not in (None, latest.task_id):
            latest = latest._replace(map_index=-1)
        place = latest._replace(**{k: v for k, v in owner.items() if v is not None})
        stored = (self._run_task._runner.xcoms | inputs.xcoms).get(place, UNSET)
        return stored if stored is UNSET else worker().decode(stored)

    def get(self, key: str = RETURN_KEY, task_id: str | None = None, **owner: Any) -> Any:
        """The value, or None. `dag_id`, `run_id` and `map_index` narrow it further."""
        __tracebackhide__ = True
        found = self._find(key, {"task_id": task_id, **owner})
        return None if found is UNSET else found

    def assert_pushed(self, key: str, value: Any = UNSET, task_id: str | None = None, **owner: Any) -> None:
        __tracebackhide__ = True
        found = self._find(key, {"task_id": task_id, **owner})
        if found is UNSET:
            raise AssertionError(f"No XCom was pushed under {key!r}.")
        if value is not UNSET and value != found:
            raise AssertionError(f"XCom {key!r} is {found!r}, not {value!r}.")

    def clear(self) -> None:
        self._run_task._runner.xcoms.clear()
        self._run_task._last[1].xcoms.clear()


class TaskContextHandle:
    """A task as it stands just before `execute`."""

    def __init__(self, ti: Any, context: Any, inputs: TaskInputs) -> None:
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
    def sent(self) -> tuple[Any, ...]:
        return tuple(self._inputs.sent)


class TaskContext:
    def __init__(self, runner: SingleTaskRunner, fixture: str = "task_context") -> None:
        self._fixture = fixture
        self._runner = runner

    @contextmanager
    def __call__(
        self,
        task: Any,
        *,
        context_overrides: Mapping[str, Any] | None = None,
        render: bool = True,
        **arguments: Any,
    ) -> Iterator[TaskContextHandle]:
        """Enter the task's context, in which the test may call `execute` or anything else."""
        __tracebackhide__ = True
        if not render and operators.is_mapped(task_inputs.operator_in(task)):
            raise ValueError("A mapped task becomes an operator by rendering: drop render=False.")
        with self._runner.prepared(task, arguments, self._fixture) as (ti, inputs):
            context = ti.get_template_context()
            context.update(context_overrides or {})
            if render:
                worker().render(ti, context)
            else:
                ti.task = context["task"] = ti.task.prepare_for_execution()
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
        self, task: Any, *, context_overrides: Mapping[str, Any] | None = None, **arguments: Any
    ) -> Any:
        """Return a rendered copy of the operator, unmapped if it is mapped. Nothing executes."""
        __tracebackhide__ = True
        with self._enter(task, context_overrides=context_overrides, **arguments) as handle:
            return handle.task
