"""Notice each Dag and task as it is made, while the line that makes it is on the stack."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.sdk import DAG, TaskGroup
else:
    from airflow.models.dag import DAG
    from airflow.utils.task_group import TaskGroup


@contextmanager
def watch(on_dag: Callable[[Any, CodeType | None], None], on_task: Callable[[Any], None]) -> Iterator[None]:
    """`on_dag` also gets the code of the `@dag` function, if there is one."""

    # DAG.__init__ reads its caller's frame, so it cannot be wrapped. It always makes a root group.
    def create_root(real: Callable[..., Any], cls: type, dag: Any) -> Any:
        on_dag(dag, _decorated_function())
        return real(cls, dag)

    def add_task(real: Callable[..., Any], dag: Any, task: Any) -> Any:
        __tracebackhide__ = True
        on_task(task)
        return real(dag, task)

    with wrapped(TaskGroup, "create_root", create_root), wrapped(DAG, "add_task", add_task):
        yield


def _decorated_function() -> CodeType | None:
    frame = sys._getframe(1)
    for _ in range(8):
        if frame.f_code.co_name == "factory" and frame.f_globals["__name__"] == DAG.__module__:
            return getattr(frame.f_locals.get("f"), "__code__", None)
        frame = frame.f_back or frame
    return None
