"""Tell whether some code would build a Dag or a task. This needs no Airflow: names are enough."""

from __future__ import annotations

import ast
import re
from types import FunctionType
from typing import Any

from pytest_windtunnel.corpus.source.flow.program import Program
from pytest_windtunnel.corpus.source.flow.values import (
    UNKNOWN,
    Arguments,
    Class,
    Function,
    Made,
    Named,
    Places,
    Value,
)
from pytest_windtunnel.corpus.source.flow.walker import Walker

_DAG = re.compile(
    r"airflow\..*\bDAG|cosmos\..*DbtDag|dagfactory\..*(load_yaml_dags|generate_dags)|gusty\..*create_dag"
)
_LIKE_DAG = re.compile(r".*\.(\w*(DAG|Dag)|(build|create|generate|load|make)_(\w+_)?dags?)")
_TASK = re.compile(r"airflow\..*(Operator|Sensor|_TaskDecorator)")


class Building(Walker):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # Where the first of each was found: "dag", "task", or "maybe" for a library that seems to build Dags.
        self.found: dict[str, Places] = {}

    def call(self, callee: Any, arguments: Arguments) -> Value:
        names = _names(callee)
        is_wrapped = type(callee) is Made and not arguments.positional and is_decorator(callee, "dag")
        if is_wrapped or _is_dag_function(callee) or any(map(_DAG.fullmatch, names)):
            self.found.setdefault("dag", self.places)
            return UNKNOWN
        if any(map(_TASK.fullmatch, names)):
            self.found.setdefault("task", self.places)
            return UNKNOWN
        if (
            type(callee) is Named
            and _LIKE_DAG.fullmatch(callee.name)
            and not callee.name.startswith("airflow.")
        ):
            self.found.setdefault("maybe", self.places)
        return super().call(callee, arguments)

    def _run_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        super()._run_FunctionDef(node)
        if any(is_decorator(each, "asset") for each in self.scope.names[node.name][0].decorators):
            self.found.setdefault("dag", self.places)


def is_decorator(thing: Any, name: str) -> bool:
    """Whether it is Airflow's decorator of that name, called or not."""
    while type(thing) is Made:
        thing = thing.maker
    return any(each.startswith("airflow.") and each.endswith(f".{name}") for each in _names(thing))


def _is_dag_function(thing: Any) -> bool:
    if type(thing) is FunctionType:
        return thing.__code__.co_name == "factory" and thing.__code__.co_filename.endswith("/dag.py")
    return type(thing) is Function and any(is_decorator(each, "dag") for each in thing.decorators)


def _names(thing: Any) -> list[str]:
    """The dotted names of a function, or of a class and its bases."""
    if type(thing) is Named:
        return [thing.name]
    if type(thing) is Class:
        return [name for base in thing.bases for name in _names(base)]
    kinds = [thing] if type(thing) is FunctionType else thing.__mro__ if issubclass(type(thing), type) else []
    kinds = kinds or [each for each in type(thing).__mro__ if each.__name__ == "_TaskDecorator"]
    return [f"{each.__module__}.{each.__name__}" for each in kinds]
