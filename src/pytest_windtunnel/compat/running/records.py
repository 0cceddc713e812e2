"""The plain data and errors that cross this package's border. Imports no Airflow."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

RETURN_KEY = "return_value"


class DagRunDriveError(RuntimeError):
    """A run cannot be taken any further."""


class TaskResolutionError(DagRunDriveError):
    """The operator behind a task instance is not known."""


class TriggerExecutionError(DagRunDriveError):
    """A trigger gave no event in time."""


@dataclass
class Attempt:
    """One execution of a task."""

    state: Any
    error: BaseException | None
    ti: Any  # What the task saw as `ti`; its `task` is the rendered operator.
    context: Any = None
    msg: Any = None


class XComKey(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    key: str


@dataclass
class Scene:
    """All that a task run on its own can see, and what it leaves behind."""

    dag_id: str
    run_id: str
    logical_date: datetime | None
    start_date: datetime
    run_type: str = "manual"
    conf: dict[str, Any] | None = None
    map_index: int = -1
    try_number: int = 1
    max_tries: int | None = None
    should_retry: bool | None = None
    task_reschedule_count: int = 0
    ti_id: Any = None
    xcoms: dict[XComKey, Any] = field(default_factory=dict)
    xcoms_of_any_task: dict[str, Any] = field(default_factory=dict)
    stood_in: set[XComKey] = field(default_factory=set)  # Where those were written, on Airflow 2.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    connections: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    sent: list[Any] = field(default_factory=list, repr=False)

    def stands_in(self, puller: Any, dag_id: str, task_id: str, key: str) -> bool:
        """Whether a value seeded by key alone answers for this task.

        A misspelt task id gets nothing, unless the puller has no upstream to spell.
        """
        exists = task_id in puller.dag.task_dict or not puller.upstream_task_ids
        return key in self.xcoms_of_any_task and dag_id == self.dag_id and exists
