"""What a callee is to Airflow, told from its dotted name: a Dag's class, an operator, or a decorator."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from types import FunctionType

from pytest_windtunnel.analysis.values import Class, Function, Made, Named, Value, is_class
from pytest_windtunnel.compat import library, operators

_BUILDS_DAG = re.compile(
    r"airflow\..*\bDAG|cosmos\..*DbtDag|dagfactory\..*(load_yaml_dags|generate_dags)|gusty\..*create_dag"
)
_SOUNDS_LIKE_DAG = re.compile(
    r"(?!airflow\.).*\.(\w*(DAG|Dag)|(build|create|generate|load|make)_(\w+_)?dags?)"
)
_BUILDS_TASK = re.compile(r"airflow\..*(Operator|Sensor)")


@dataclass(eq=False)
class Member:
    """An attribute of what a library returned."""

    owner: object
    name: str


@dataclass(eq=False)
class Computed:
    """The unknown result of arithmetic or of formatting, with the things that went into it."""

    operands: Value


class FunctionKind(enum.Enum):
    """What calling a function does, as its decorators decide. Of several, the first in this order counts."""

    # It builds a task, and its body does not run.
    TASK = enum.auto()
    # Its body runs within a new Dag, or within a new task group.
    DAG = enum.auto()
    GROUP = enum.auto()
    # It has a decorator that may do anything.
    UNKNOWN = enum.auto()
    PLAIN = enum.auto()


class Built(enum.Enum):
    """What a call builds."""

    DAG = enum.auto()
    TASK = enum.auto()
    # The callee is a library's, and only its name suggests a Dag.
    MAYBE_DAG = enum.auto()


def dotted_name(thing: object) -> str:
    """The name of a thing through its imports, or else nothing. `a.B().c` is the member `c` of an instance of `a.B`."""
    if type(thing) is Named:
        return thing.name
    if type(thing) is Made:
        maker = dotted_name(thing.maker)
        if maker:
            return f"{maker}()"
    if type(thing) is Member:
        owner = dotted_name(thing.owner)
        if owner:
            return f"{owner}.{thing.name}"
    return ""


def _all_dotted_names(thing: object) -> list[str]:
    """The name of a function, or the names of a class and its bases. Live objects have names here too."""
    if type(thing) is Class:
        names = []
        for base in thing.bases:
            names += _all_dotted_names(base)
        return names
    name = dotted_name(thing)
    if name:
        return [name]
    if type(thing) is FunctionType:
        return [_live_name(thing)]
    if is_class(thing):
        return [_live_name(base) for base in thing.__mro__]
    return []


def _live_name(function_or_class: FunctionType | type) -> str:
    return f"{function_or_class.__module__}.{function_or_class.__name__}"


def is_decorator(thing: object, name: str) -> bool:
    """Whether it is Airflow's decorator of that name, called or not."""
    while type(thing) is Made:
        thing = thing.maker
    for dotted in _all_dotted_names(thing):
        if dotted.startswith("airflow.") and dotted.endswith(f".{name}"):
            return True
    return False


def is_dag(thing: object) -> bool:
    """Whether it is a Dag, or a class or a known factory of Dags."""
    if type(thing) is Made:
        thing = thing.maker
    return any(map(_BUILDS_DAG.fullmatch, _all_dotted_names(thing)))


def kind_of(function: object) -> FunctionKind:
    """What calling the function does. Anything that is no function counts as plain."""
    if type(function) is FunctionType:
        code = function.__code__
        # The wrapper that `@dag` returns.
        if code.co_name == "factory" and code.co_filename.endswith("/dag.py"):
            return FunctionKind.DAG
    elif type(function) is Function and function.decorators:
        kinds = map(_kind_given_by, function.decorators)
        return min(kinds, key=lambda kind: kind.value)
    return FunctionKind.PLAIN


def _kind_given_by(decorator: object) -> FunctionKind:
    if is_decorator(decorator, "dag"):
        return FunctionKind.DAG
    if is_decorator(decorator, "task_group"):
        return FunctionKind.GROUP
    name = dotted_name(decorator)
    if name.startswith("functools.") or decorator is staticmethod or decorator is classmethod:
        return FunctionKind.PLAIN
    if name.startswith("airflow.") and "provide_session" not in name:
        return FunctionKind.TASK
    return FunctionKind.UNKNOWN


def built_by(callee: object, *, has_positional: bool) -> Built | None:
    """What a call of the callee builds, if anything. `has_positional` says whether it has such arguments."""
    # `dag(...)` gives a decorator, that gives a function when it is passed one, and calling that builds the Dag.
    if type(callee) is Made and not has_positional and is_decorator(callee, "dag"):
        return Built.DAG
    names = _all_dotted_names(callee)
    kind = kind_of(callee)
    if kind is FunctionKind.DAG or any(map(_BUILDS_DAG.fullmatch, names)):
        return Built.DAG
    if kind is FunctionKind.TASK or any(map(_BUILDS_TASK.fullmatch, names)) or is_live_task_function(callee):
        return Built.TASK
    if type(callee) is Named and _SOUNDS_LIKE_DAG.fullmatch(callee.name):
        return Built.MAYBE_DAG
    return None


def is_live_task_function(thing: object) -> bool:
    # Only an object of Airflow's is asked about, so that a walk of source alone never imports Airflow.
    return bool(operators.lineage(type(thing))) and library.is_task_function(thing)
