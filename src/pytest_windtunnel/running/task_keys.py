"""The keys by which a test names tasks: an id, an instance such as `load[0]`, a glob, or an operator's class."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from pytest_windtunnel.compat import operators
from pytest_windtunnel.compat.coordinates import Coordinates
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.running.outcomes import task_key
from pytest_windtunnel.running.user_modules import real_path

TaskKey = str | type
_INSTANCE_KEY = re.compile(r"(?P<task_id>.*?)(?P<iteration>@\d+)?(?P<map_index>\[\d+\])?", re.DOTALL)


def checked(keys: Iterable[object], argument: str) -> list[TaskKey]:
    """The keys as a list. `argument` is the name under which the test gave them."""
    __tracebackhide__ = True
    found = []
    for key in keys:
        if not isinstance(key, str | type):
            raise TypeError(f"A key of {argument} is a task id, a glob or an operator class, not {key!r}.")
        found.append(key)
    return found


def require_matches(keys: Iterable[TaskKey], tasks: Sequence[Operator], argument: str) -> None:
    """Raise for a key that names none of the tasks. Passing over a misspelt one would run the wrong tasks."""
    __tracebackhide__ = True
    for key in keys:
        if not any(_names_an_instance(key, task) or matches(key, task) for task in tasks):
            raise _unmatched(key, tasks, argument)


def own_keys(place: Coordinates) -> list[str]:
    """The keys that spell out an instance or its task, the most exact first."""
    return [
        task_key(*place),
        task_key(place.task_id, iteration=place.iteration),
        task_key(place.task_id, place.map_index),
        place.task_id,
    ]


def matches(key: TaskKey, task: Operator) -> bool:
    """Whether the key, as a glob or a class, takes in the task."""
    if isinstance(key, str):
        return fnmatchcase(task.task_id, key)
    return is_subclass(operators.class_of(task), key)


def is_subclass(loaded: type, imported: type) -> bool:
    """Like `issubclass`, though a test that imports a class from a Dag file gets a second copy of it."""
    return any(_is_same_class(base, imported) for base in loaded.__mro__)


def _is_same_class(loaded: type, imported: type) -> bool:
    if loaded is imported:
        return True
    if not loaded.__module__.startswith(GENERATED):
        return False
    return loaded.__qualname__ == imported.__qualname__ and _file_of(loaded) == _file_of(imported)


def _file_of(cls: type) -> str:
    module = sys.modules.get(cls.__module__)
    return real_path(str(getattr(module, "__file__", "")))


def _unmatched(key: TaskKey, tasks: Sequence[Operator], argument: str) -> ValueError:
    if not isinstance(key, str):
        key = key.__name__
    ids = sorted({task.task_id for task in tasks})
    nearest = difflib.get_close_matches(key, ids) or ids
    return ValueError(f"{argument}: {key!r} matches no task. The nearest ids: {', '.join(nearest[:10])}.")


def _names_an_instance(key: TaskKey, task: Operator) -> bool:
    """Whether the key is one such as `load[0]` or `load@2`, and the task can have that instance."""
    if not isinstance(key, str):
        return False
    parts = _INSTANCE_KEY.fullmatch(key)
    if parts is None or parts["task_id"] != task.task_id:
        return False
    if parts["iteration"] and operators.loop_of(task) is None:
        return False
    return not parts["map_index"] or bool(operators.expand_inputs(task))
