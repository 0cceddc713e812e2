"""What belongs in a Dag's body or in the scheduler, and not in a running task: operators, and the ORM."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import library, operators
from pytest_windtunnel.corpus.observers.tasks.facts import Fact
from pytest_windtunnel.corpus.observers.tasks.walker.base import BaseWalker, Effects
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Function,
    Made,
    Method,
    Named,
    Vague,
    Value,
    texts,
)

_SETTING_UP = {"partial", "override", "set_upstream", "set_downstream"}
_EXPANDING = {"expand", "expand_kwargs"}


class MisuseWalker(BaseWalker):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The operators that were built, and that nothing has touched since.
        self._idle: dict[Made, Fact] = {}
        self._may_run_any = False

    def finish(self) -> Effects:
        facts = (*self.effects.facts, *self._idle.values())
        self.effects.facts = [each for each in facts if not (self._may_run_any and each.kind == "operator")]
        return super().finish()

    def escape_one(self, thing: Any) -> None:
        if type(thing) is Made:
            self._idle.pop(thing, None)
        super().escape_one(thing)

    def attribute(self, owner: Any, name: str) -> Value:
        is_idle = type(owner) is Made and owner in self._idle
        if name in _SETTING_UP | _EXPANDING and (is_idle or library.is_task_function(owner)):
            return (owner,) if name in _EXPANDING and not is_idle else (Method(owner, "same"),)
        if name == "partial" and _operator_name(owner):
            return (owner,)
        if is_idle and name != "task_id":
            del self._idle[owner]
        # The walk may have lost track of which object this is.
        self._may_run_any |= type(owner) is Vague and name in ("execute", "poke")
        if library.ORM_IS_BLOCKED and (
            library.is_engine(owner, name) or (type(owner) is Named and owner.name == library.ENGINE)
        ):
            self.note("orm", name="settings.engine")
        return super().attribute(owner, name)

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if type(callee) is Method and callee.name == "same":
            return (callee.owner,)
        name = library.name_of(callee)
        if name in ("chain", "chain_linear", "cross_downstream"):
            return NONE
        if name in ("Asset", "Dataset"):
            self.note(
                "asset",
                *(each for key in ("name", "uri") for each in texts(arguments.get(0, key, UNKNOWN)) or ()),
            )
        self._may_run_any |= operators.is_dag_class(callee) or bool(library.dag_function(callee))
        if operator := _operator_name(callee):
            return self._build(operator, Made(callee, arguments))
        if function := _task_name(callee):
            self.note("operator", name=function, is_function=True)
            return UNKNOWN
        if library.ORM_IS_BLOCKED and not (arguments.is_open or arguments.named.is_open):
            access = library.database_access(callee, len(arguments.positional), arguments.named.items)
            if access:
                self.note("orm", name=access)
        return super().call(callee, arguments)

    def _build(self, name: str, operator: Made) -> Value:
        self.effects.renders = True
        if not self.doubt.muted:
            self._idle[operator] = Fact("operator", self.places, {"name": name, "is_function": False})
        return (operator,)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        if library.ORM_IS_BLOCKED and "provide_session" in map(library.name_of, function.decorators):
            self.note("orm", name=getattr(function.node, "name", ""))
        return super().enter(function, arguments, live)


def _operator_name(thing: Any) -> str | None:
    if type(thing) is Named:
        is_operator = thing.name.startswith("airflow.") and thing.name.endswith(("Operator", "Sensor"))
        return thing.name.rpartition(".")[2] if is_operator else None
    return thing.__name__ if operators.is_operator_class(thing) else None


def _task_name(thing: Any) -> str | None:
    """The name of a function under `@task`."""
    if type(thing) is not Function:
        return getattr(thing.function, "__name__", "task") if library.is_task_function(thing) else None
    decorators = (each.maker if type(each) is Made else each for each in thing.decorators)
    return getattr(thing.node, "name", None) if any(map(library.is_task_decorator, decorators)) else None
