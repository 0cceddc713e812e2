"""What came of an attempt, a task and a Dag run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.running.outbox import Outbox

if TYPE_CHECKING:
    from email.message import EmailMessage

_GOOD_ENDS = ("success", "skipped")


@dataclass
class TaskAttempt:
    """One execution of a task."""

    state: str | None
    error: BaseException | None
    # What the task saw as `ti`. Its `task` is the rendered operator.
    ti: AirflowObject
    context: AirflowObject = None
    # On Airflow 3, the message with which the task reported its end.
    msg: AirflowObject = None
    rendered: dict[str, object] = field(default_factory=dict)
    # What a branching task chose.
    choice: object = None
    callback_errors: list[BaseException] = field(default_factory=list)
    # For a pod operator: its pod, or the error of building that.
    pod: object = None


class Describable(Protocol):
    """The result of one task, under `run_task` or in a whole run."""

    @property
    def state(self) -> object: ...

    @property
    def xcom(self) -> object: ...

    @property
    def error(self) -> BaseException | None: ...


def task_key(task_id: str, map_index: int = -1, iteration: int | None = None) -> str:
    """The name of an instance in a result: `load`, `load[0]` if it is mapped, and `load@2` in a loop."""
    key = task_id
    if iteration is not None:
        key += f"@{iteration}"
    if map_index >= 0:
        key += f"[{map_index}]"
    return key


def key_of(key: Any) -> Any:
    """The key as a result has it. A test may also write `("load", 0)` for `"load[0]"`."""
    if isinstance(key, tuple):
        return task_key(*key)
    return key


def state_name(state: object) -> str:
    if state is None:
        return "not run"
    return str(getattr(state, "value", state))


@dataclass(frozen=True, repr=False)
class TaskResult:
    """How one task instance of a run ended. It is true if it succeeded or was skipped."""

    task_id: str
    map_index: int
    state: AirflowObject
    xcom: Any
    error: BaseException | None
    ti: AirflowObject = field(compare=False)
    # The templated fields as the last attempt got them, and all that it pushed, by key.
    rendered: dict[str, Any] = field(default_factory=dict, compare=False)
    xcoms: dict[str, Any] = field(default_factory=dict, compare=False)
    tries: int = 0
    # Counted from 1, for a task in a loop.
    iteration: int | None = None
    _pod: object = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.state in _GOOD_ENDS

    @property
    def pod(self) -> AirflowObject:
        """The `V1Pod` that a pod operator asks for. None for any other task, and for one that did not start."""
        __tracebackhide__ = True
        if isinstance(self._pod, Exception):
            raise self._pod
        return self._pod

    @property
    def key(self) -> str:
        return task_key(self.task_id, self.map_index, self.iteration)

    def __repr__(self) -> str:
        return f"<TaskResult {self.key}: {describe(self)}>"


def describe(outcome: Describable) -> str:
    """A task's state, and what it returned or raised."""
    if outcome.error is not None:
        return f"{state_name(outcome.state)}, {outcome.error!r}"
    if outcome.xcom is not None:
        return f"{state_name(outcome.state)}, xcom={outcome.xcom!r}"
    return state_name(outcome.state)


class DagRunResult:
    """A run as it ended. Equal to a dict that has a fitting matcher for each of its tasks."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        dag_run: AirflowObject,
        tasks: tuple[TaskResult, ...],
        executed: tuple[str, ...],
        *,
        callback_errors: list[BaseException],
        outbox: Outbox,
        asset_events: list[AirflowObject],
        rerun: Callable[[tuple[str | type, ...], Mapping[Any, object] | None], DagRunResult],
    ) -> None:
        self.dag_run = dag_run
        self.dag_id: str = dag_run.dag_id
        self.run_id: str = dag_run.run_id
        self.state = dag_run.state
        self.tasks = tasks
        self.executed = executed
        self.callback_errors = callback_errors
        self.emails = outbox.emails
        self.notifications = outbox.notifications
        # Airflow's rows for the events that the run's tasks sent.
        self.asset_events = asset_events
        self._rerun = rerun
        # The runs that `follow` added: by Dag id, and `id[1]` for a Dag's second.
        self.runs: dict[str, DagRunResult] = {}
        self._by_key = {task.key: task for task in tasks}

    @property
    def success(self) -> bool:
        return bool(self.state == "success")

    @property
    def tis(self) -> tuple[AirflowObject, ...]:
        return tuple(task.ti for task in self.tasks)

    @property
    def order(self) -> list[str]:
        """The keys of the instances that ran, in the order of their first attempts."""
        return list(self.executed)

    @property
    def states(self) -> dict[str, AirflowObject]:
        return {task.key: task.state for task in self.tasks}

    @property
    def errors(self) -> dict[str, BaseException]:
        return {task.key: task.error for task in self.tasks if task.error is not None}

    @property
    def xcoms(self) -> dict[str, Any]:
        """Return values by task id, without the Nones; a list for a task that is mapped or in a loop."""
        returned = {task.task_id for task in self.tasks if task.xcom is not None}
        values: dict[str, Any] = {}
        for task in self.tasks:
            if task.task_id not in returned:
                continue
            if task.key == task.task_id:
                values[task.task_id] = task.xcom
            else:
                values.setdefault(task.task_id, []).append(task.xcom)
        return values

    def rerun(self, *tasks: str | type, stub: Mapping[Any, object] | None = None) -> DagRunResult:
        """Clear these tasks and all downstream of them, or with none given every task, and take the run to its end.

        `stub` takes the place of the stubs that the run had.
        """
        __tracebackhide__ = True
        return self._rerun(tasks, stub)

    def __bool__(self) -> bool:
        """True only if this run and each that was followed succeeded, with no task that failed."""
        if any(task.state == "failed" for task in self.tasks):
            return False
        return self.success and all(self.runs.values())

    def __getitem__(self, key: str | tuple[str, int]) -> TaskResult:
        __tracebackhide__ = True
        if key_of(key) in self._by_key:
            return self._by_key[key_of(key)]
        if any(task.task_id == key and task.iteration for task in self.tasks):
            raise KeyError(f"{key!r} is in a loop: give an iteration, as in result['{key}@1']")
        if any(task.task_id == key for task in self.tasks):
            raise KeyError(f"{key!r} is mapped: give an index, as in result[{key!r}, 0]")
        raise KeyError(f"No task {key_of(key)!r}; the run has {', '.join(self._by_key)}")

    def __contains__(self, key: object) -> bool:
        return key_of(key) in self._by_key

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def __eq__(self, expected: object) -> bool:
        if not isinstance(expected, Mapping):
            return NotImplemented
        keys = [key_of(key) for key in expected]
        if sorted(keys, key=str) != sorted(self._by_key):
            return False
        return all(matcher == self[key] for key, matcher in expected.items())

    def __repr__(self) -> str:
        # Failures first: pytest cuts a long repr short.
        tasks = sorted(self.tasks, key=lambda task: task.error is None)
        listed = "; ".join(f"{task.key}: {describe(task)}" for task in tasks)
        failures = "".join(f"{key}: {run!r}; " for key, run in self.runs.items() if not run)
        return f"<DagRunResult {state_name(self.state)}: {failures}{listed}>"


class BackfillResult(list[DagRunResult]):
    """The results of a backfill's runs, in order. Unlike a plain list, it is true only if each of them is."""

    def __bool__(self) -> bool:
        return all(self)


@dataclass(frozen=True, repr=False)
class TaskRunResult:
    """What came of `run_task`. It unpacks as `state, msg, error`."""

    state: AirflowObject
    msg: AirflowObject
    error: BaseException | None
    xcom: Any
    xcoms: dict[str, Any]
    sent: tuple[AirflowObject, ...]
    ti: AirflowObject = field(compare=False)
    context: AirflowObject = field(compare=False)
    rendered: dict[str, Any] = field(compare=False)
    callback_errors: list[BaseException] = field(compare=False)
    emails: list[EmailMessage] = field(compare=False)
    notifications: list[AirflowObject] = field(compare=False)

    def __bool__(self) -> bool:
        return self.state in _GOOD_ENDS

    def __iter__(self) -> Iterator[Any]:
        return iter((self.state, self.msg, self.error))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return f"<TaskRunResult {describe(self)}>"
