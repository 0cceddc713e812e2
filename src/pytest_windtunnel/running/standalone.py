"""`run_task`, `render_task` and `task_context`: one task, with no Dag run around it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.compat.running.records import RETURN_KEY, Scene, XComKey
from pytest_windtunnel.running import scenes, warmup
from pytest_windtunnel.running.containment import contained, pass_on_interruption
from pytest_windtunnel.running.results import describe
from pytest_windtunnel.running.unset import UNSET
from pytest_windtunnel.running.workspace import Workspace
from pytest_windtunnel.sandbox.database import undone_afterwards
from pytest_windtunnel.sandbox.home import Sandbox


class Stage:
    """Sets tasks in their scenes, and keeps one test's XComs from call to call."""

    def __init__(self, workspace: Workspace, sandbox: Sandbox) -> None:
        warmup.load("standalone", "runs")
        self.xcoms: dict[XComKey, Any] = {}
        self._dag_id = workspace.new_dag_id()
        self._sandbox = sandbox

    @contextmanager
    def set(self, task: Any, arguments: dict[str, Any]) -> Iterator[tuple[Any, Scene]]:
        __tracebackhide__ = True
        task = scenes.bound_copy(task, arguments.get("dag_id") or self._dag_id)
        scene = scenes.scene_for(task, **arguments)
        self._sandbox.lookups.note_all("variable", scene.variables)
        self._sandbox.lookups.note_all("connection", scene.connections)
        # New seeds replace all that the same task left under that key.
        seeded = {key._replace(map_index=-1) for key in scene.xcoms}
        kept = {k: v for k, v in self.xcoms.items() if k._replace(map_index=-1) not in seeded}
        given = scene.xcoms
        scene.xcoms = kept | given
        with ExitStack() as stack:
            stack.enter_context(contained(task))
            # The call's own values come first, even before the environment's.
            for name in scene.variables:
                os.environ.pop(f"AIRFLOW_VAR_{name.upper()}", None)
            for name in scene.connections:
                os.environ.pop(f"AIRFLOW_CONN_{name.upper()}", None)
            if airflow.standalone.NEEDS_DATABASE:
                warmup.load("orm")
                airflow.orm.session().commit()
                stack.enter_context(undone_afterwards(self._sandbox))
            ti = stack.enter_context(airflow.standalone.staged(task, scene))
            yield ti, scene
        # Seeds last for one call; what the task pushed lasts for the test.
        self.xcoms = {k: v for k, v in self.xcoms.items() if not _is_own(k, scene, task.task_id)}
        self.xcoms |= {
            key: value
            for key, value in scene.xcoms.items()
            if key not in given or _is_own(key, scene, task.task_id)
        }


def _is_own(key: XComKey, scene: Scene, task_id: str) -> bool:
    return key[:4] == (scene.dag_id, scene.run_id, task_id, scene.map_index)


def _pushed(scene: Scene, task_id: str) -> dict[str, Any]:
    own = {key.key: value for key, value in scene.xcoms.items() if _is_own(key, scene, task_id)}
    return {key: airflow.standalone.decode(value) for key, value in own.items()}


def _visible(scene: Scene, task_id: str) -> dict[str, Any]:
    seeded = {key: airflow.standalone.decode(v) for key, v in scene.xcoms_of_any_task.items()}
    return seeded | _pushed(scene, task_id)


@dataclass(frozen=True, repr=False)
class TaskRunResult:
    """What came of `run_task`. It unpacks as `state, msg, error`."""

    state: Any
    msg: Any
    error: BaseException | None
    xcom: Any
    xcoms: dict[str, Any]
    sent: tuple[Any, ...]
    ti: Any = field(compare=False)
    context: Any = field(compare=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.state, self.msg, self.error))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return f"<TaskRunResult {describe(self)}>"


class RunTask:
    """Call it to run a task. Its attributes are those of the latest call."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._latest: tuple[TaskRunResult, Scene] | None = None
        self.xcom = _XComs(self)

    def __call__(self, task: Any, *, run_callbacks: bool = False, **arguments: Any) -> TaskRunResult:
        """Make one attempt. The task's exception ends up in the result."""
        __tracebackhide__ = True
        with self._stage.set(task, arguments) as (ti, scene):
            task_id = ti.task_id
            for key in [key for key in scene.xcoms if _is_own(key, scene, task_id)]:
                del scene.xcoms[key]  # As at the start of any try.
            with airflow.clock.skipping_waits() as clock:
                clock.begin(task_id, ti.task.execution_timeout)
                attempt = airflow.standalone.execute(ti, callbacks=run_callbacks)
            pass_on_interruption(attempt.error)
        result = TaskRunResult(
            state=attempt.state,
            msg=attempt.msg,
            error=attempt.error,
            xcom=_pushed(scene, task_id).get(RETURN_KEY),
            xcoms=_visible(scene, task_id),
            sent=tuple(scene.sent),
            ti=attempt.ti,
            context=attempt.context,
        )
        self._latest = result, scene
        return result

    @property
    def _last(self) -> tuple[TaskRunResult, Scene]:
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

    def __init__(self, runner: RunTask) -> None:
        self._runner = runner

    def _find(self, key: str, owner: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        result, scene = self._runner._last
        latest = XComKey(scene.dag_id, scene.run_id, result.ti.task_id, scene.map_index, key)
        if owner.get("task_id") not in (None, latest.task_id):
            latest = latest._replace(map_index=-1)
        place = latest._replace(**{k: v for k, v in owner.items() if v is not None})
        stored = (self._runner._stage.xcoms | scene.xcoms).get(place, UNSET)
        return stored if stored is UNSET else airflow.standalone.decode(stored)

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
        self._runner._stage.xcoms.clear()
        self._runner._last[1].xcoms.clear()


class TaskContextHandle:
    """A task as it stands just before `execute`."""

    def __init__(self, ti: Any, context: Any, scene: Scene) -> None:
        self.ti = ti
        self.context = context
        self.task = ti.task
        self._scene = scene
        self._is_open = True

    @property
    def xcoms(self) -> dict[str, Any]:
        if self._is_open:
            airflow.standalone.collect(self._scene)
        return _visible(self._scene, self.task.task_id)

    @property
    def sent(self) -> tuple[Any, ...]:
        return tuple(self._scene.sent)


class TaskContext:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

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
        if not render and airflow.dags.is_mapped(scenes.operator_in(task)):
            raise ValueError("A mapped task becomes an operator by rendering: drop render=False.")
        with self._stage.set(task, arguments) as (ti, scene):
            context = ti.get_template_context()
            context.update(context_overrides or {})
            if render:
                airflow.standalone.render(ti, context)
            else:
                ti.task = context["task"] = ti.task.prepare_for_execution()
            handle = TaskContextHandle(ti, context, scene)
            try:
                with airflow.standalone.current_context(context):
                    yield handle
            finally:
                handle._is_open = False


class RenderTask:
    def __init__(self, stage: Stage) -> None:
        self._enter = TaskContext(stage)

    def __call__(
        self, task: Any, *, context_overrides: Mapping[str, Any] | None = None, **arguments: Any
    ) -> Any:
        """Return a rendered copy of the operator, unmapped if it is mapped. Nothing executes."""
        __tracebackhide__ = True
        with self._enter(task, context_overrides=context_overrides, **arguments) as handle:
            return handle.task
