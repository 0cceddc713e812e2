"""The context, the task instance and the task, as a walk sees them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import library
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.source.flow.program import Program
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    Function,
    Many,
    Method,
    Table,
    Value,
    is_scalar,
    only,
)
from pytest_windtunnel.corpus.source.flow.walker import Walker

# These go wrong without an exception, so a handler does not make them right.
_SILENT = ("pull", "operator", "asset", "jinja")
_DEEPEST = 4


class Runtime(enum.Enum):
    TI = "ti"
    RUN = "dag_run"


@dataclass
class Effects:
    facts: list[Fact] = field(default_factory=list)
    # The XCom keys that it may push. None stands for any.
    pushes: set[str | None] = field(default_factory=set)
    params_read: set[str] = field(default_factory=set)
    # It may render templates for itself.
    renders: bool = False


def rendered(value: Any, task: Any, depth: int = 0) -> Value:
    """What is known of a templated argument once Airflow has rendered it."""
    if type(value) is str:
        return UNKNOWN if "{" in value or value.endswith(tuple(task.template_ext)) else (value,)
    if type(value) in (list, tuple) and depth < _DEEPEST:
        return (Many([rendered(each, task, depth + 1) for each in value]),)
    if type(value) is dict and depth < _DEEPEST:
        return (Table({key: rendered(each, task, depth + 1) for key, each in value.items()}),)
    return (value,) if is_scalar(value) or type(value) is FunctionType else UNKNOWN


class BaseWalker(Walker):
    def __init__(self, program: Program, dag: Any, task: Any, context: Table) -> None:
        """`task` is None for code that serves many."""
        super().__init__(program)
        self.dag, self.task, self.context = dag, task, context
        self.effects = Effects()
        self._escaping: set[object] = set()

    def finish(self) -> Effects:
        return self.effects

    def note(self, kind: str, *quotes: str, **data: Any) -> None:
        if not self.doubt.muted and (kind in _SILENT or not self.doubt.caught):
            self.effects.facts.append(
                Fact(kind, self.places, {**data, "conditional": self.doubt.conditional}, quotes)
            )

    def is_task(self, thing: Any) -> bool:
        return thing is self.task and thing is not None

    def attribute(self, owner: Any, name: str) -> Value:
        if type(owner) is Runtime:
            holder = self.dag if name == "dag_id" else self.task if name == "task_id" else None
            return (getattr(holder, name),) if holder else UNKNOWN
        # Code that reaches for the task's arguments may change them.
        self.context.is_open |= name in ("op_args", "op_kwargs")
        if self.is_task(owner) and name in owner.template_fields and (id(owner), name) not in self.stored:
            return rendered(only(super().attribute(owner, name)), owner)
        return super().attribute(owner, name)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if library.name_of(callee) == "get_current_context":
            return (self.context,)
        return super().call(callee, arguments)

    def pass_out(self, callee: Any, arguments: Arguments) -> Value:
        # Printing or logging a thing neither changes nor runs it.
        if callee is print or (type(callee) is FunctionType and callee.__module__ in ("logging", "pprint")):
            return NONE
        return super().pass_out(callee, arguments)

    def escape(self, value: Value) -> None:
        for each in value:
            if type(each) not in (Many, Table, Function):
                self.escape_one(each)
            elif each not in self._escaping:
                self._escaping.add(each)
                self.escape_one(each)
                # A container may be filled again, but a function need be walked only once.
                if type(each) is not Function:
                    self._escaping.discard(each)

    def escape_one(self, thing: Any) -> None:
        kind = type(thing)
        if kind is Function:
            # It may be called, and then run an operator or push a value.
            with self.doubting(muted=True):
                self.enter(thing, Arguments(is_open=True), None)
        elif kind in (Bound, Method):
            self.is_complete = False
            self.escape((thing.owner,))
        elif kind is FunctionType:
            self.is_complete &= thing.__code__.co_filename not in self.program.user_code
        elif kind in (Many, Table):
            if kind is Table and thing.role:
                thing.is_open = True
            for value in thing.items if kind is Many else list(thing.items.values()):
                self.escape(value)
