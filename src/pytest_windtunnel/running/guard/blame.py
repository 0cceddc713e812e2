"""Finding whose code is acting, and the line of the user's that a refusal should name."""

from __future__ import annotations

import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import pytest

from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.parsing.user_code import UserCode

# A frame of this package has called the task, so the frames beyond it are the test's.
_RUNNER = "pytest_windtunnel.running"
user_code = UserCode(())


class SourceLine(NamedTuple):
    path: str
    number: int | None = None


def _frames_of_task(frame: FrameType | None) -> Iterator[FrameType]:
    while frame and frame.f_globals.get("__package__") != _RUNNER:
        yield frame
        frame = frame.f_back


def library_frames() -> Iterator[FrameType]:
    """The caller's frames, innermost first, up to the user's code."""
    for frame in _frames_of_task(sys._getframe()):
        if frame.f_code.co_filename in user_code:
            return
        yield frame


def library_modules() -> set[str]:
    """The names of the modules through which the user's code has come to the caller."""
    return {str(frame.f_globals.get("__name__")) for frame in library_frames()}


def running_line(thread_id: int | None = None) -> SourceLine | None:
    """The innermost line of the user's that a thread is running for a task. The default is the calling thread."""
    start: FrameType | None = sys._getframe()
    if thread_id is not None:
        start = sys._current_frames().get(thread_id)
    for frame in _frames_of_task(start):
        if frame.f_code.co_filename in user_code:
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
    return None


def defining_line(task: Operator, test: pytest.Item | None) -> SourceLine:
    """Where a task is defined, for when only a library's code is running, as in a BashOperator."""
    dag_file = str(task.dag.fileloc)
    name = task.task_id.rpartition(".")[2]
    dag_line = _line_quoting(task.dag.dag_id, dag_file)
    searches = []
    if test and str(test.path) == dag_file:
        searches.append(_start_of(test))
    # Several Dags of one file may each have a task of this name.
    searches += [dag_line or SourceLine(dag_file), SourceLine(dag_file)]
    if test:
        searches.append(_start_of(test))
    for start in searches:
        found = _line_quoting(name, start.path, start.number or 1)
        if found:
            return found
    return _line_of_callable(task) or dag_line or SourceLine(dag_file)


def _start_of(test: pytest.Item) -> SourceLine:
    _, index, _ = test.location
    return SourceLine(str(test.path), (index or 0) + 1)


def _line_quoting(text: str, path: str, first: int = 1) -> SourceLine | None:
    if path not in user_code:
        return None
    lines = linecache.getlines(path)
    for number, line in enumerate(lines[first - 1 :], first):
        if f'"{text}"' in line or f"'{text}'" in line:
            return SourceLine(path, number)
    return None


def _line_of_callable(task: Operator) -> SourceLine | None:
    function = getattr(task, "python_callable", None)
    if not inspect.isfunction(function):
        return None
    code = function.__code__
    if code.co_filename not in user_code:
        return None
    return SourceLine(code.co_filename, code.co_firstlineno)
