"""Walk a task's function with the context that Airflow will give it."""

from __future__ import annotations

import ast
import enum
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from pytest_windtunnel.compat.probing import context, library, operators, timetables
from pytest_windtunnel.corpus.observers.tasks.facts import Fact, absence, airflow_template_in
from pytest_windtunnel.corpus.source.flow.program import Program
from pytest_windtunnel.corpus.source.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    Function,
    Made,
    Many,
    Method,
    Named,
    Table,
    Value,
    is_scalar,
    members,
    only,
    texts,
)
from pytest_windtunnel.corpus.source.flow.walker import Walker

RETURN_VALUE = "return_value"
_CHAINING = {"expand", "expand_kwargs", "set_upstream", "set_downstream", "partial", "override"}
_ADDING = ("append", "add", "extend")
_RENDERING = ("render", "template", "from_string", "format", "replace", "sub")


class Runtime(enum.Enum):
    TI = "ti"
    RUN = "dag_run"


@dataclass(eq=False)
class Missing:
    """The None that a function gets in place of a context key that is not there."""

    key: str


def rendered(value: Any, task: Any, depth: int = 0) -> Value:
    """What is known of a templated argument once Airflow has rendered it."""
    if type(value) is str:
        return UNKNOWN if "{" in value or value.endswith(tuple(task.template_ext)) else (value,)
    if type(value) in (list, tuple) and depth < 4:
        return (Many([rendered(each, task, depth + 1) for each in value]),)
    if type(value) is dict and depth < 4:
        return (Table({key: rendered(each, task, depth + 1) for key, each in value.items()}),)
    return (value,) if is_scalar(value) or type(value) is FunctionType else UNKNOWN


class TaskWalker(Walker):
    def __init__(self, program: Program, dag: Any, task: Any, table: Table) -> None:
        """`task` is None for code that serves many."""
        super().__init__(program)
        self.dag, self.task, self.context = dag, task, table
        self.facts: list[Fact] = []
        # The XCom keys that it may push. None stands for any.
        self.pushes: set[str | None] = set()
        self.params_read: set[str] = set()
        self.renders = False
        self._idle: dict[Made, Fact] = {}
        self._escaped: set[object] = set()
        self._builds_dag = False

    def finish(self) -> None:
        if not self.is_complete:
            self.pushes.add(None)
        self.facts += self._idle.values()
        dropped = {"jinja": self.renders, "operator": self._builds_dag}
        self.facts = [fact for fact in self.facts if not dropped.get(fact.kind)]

    def note(self, kind: str, *quotes: str, **data: Any) -> None:
        if not self.doubt.muted and not (self.doubt.caught and kind not in ("pull", "operator", "asset")):
            self.facts.append(
                Fact(kind, self.places, {**data, "conditional": self.doubt.conditional}, quotes)
            )

    def _value_Constant(self, node: ast.Constant) -> Value:
        if type(node.value) is str and "{{" in node.value and (text := airflow_template_in(node.value)):
            self.note("jinja", text)
        return (node.value,)

    def truth(self, value: Value) -> bool | None:
        return super().truth(_as_none(value))

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        return super().compare(kind, _as_none(left), right)

    def use(self, value: Value, *, needed: bool) -> None:
        if type(missing := only(value)) is Missing:
            self.note("key", missing.key, why=absence(missing.key), raises=needed)

    def item(self, owner: Any, key: Value) -> Value:
        if type(owner) is Table and owner.role and type(name := only(key)) is str:
            if owner.role == "params":
                self.params_read.add(name)
            if name not in owner.items and not owner.is_open:
                if owner.role == "params":
                    self.note("param", name, declared=sorted(map(str, owner.items)))
                else:
                    self.note("key", name, why=absence(name), raises=True)
        return super().item(owner, key)

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        if given.named.role != "context":
            return default or UNKNOWN
        if default is None:
            self.note("unbound", f"missing a required argument: {name!r}", why=absence(name), key=name)
        is_lost = (
            default and default[0] is None and absence(name) != "unknown" and name not in self.context.items
        )
        return (Missing(name),) if is_lost else default or UNKNOWN

    def attribute(self, owner: Any, name: str) -> Value:
        if type(owner) is Missing:
            self.use((owner,), needed=True)
            return UNKNOWN
        if type(owner) is Runtime or owner is self.dag:
            role = owner.value if type(owner) is Runtime else "dag"
            if context.lacks(role, name, self.dag):
                self.note("attribute", owner=role, name=name)
        if type(owner) is Runtime:
            return self._runtime_attribute(owner, name)
        if owner is self.task and name in ("xcom_pull", "xcom_push"):
            return (Method(owner, name),)
        if owner is self.task and owner is not None and name in owner.template_fields:
            return (
                UNKNOWN
                if (id(owner), name) in self.stored
                else rendered(only(super().attribute(owner, name)), owner)
            )
        if name in _CHAINING and (library.is_task_function(owner) or self._is_idle(owner)):
            return (
                (owner,)
                if name.startswith("expand") and type(owner) is not Made
                else (Method(owner, "chain"),)
            )
        if name == "partial" and _operator_name(owner):
            return (owner,)
        if self._is_idle(owner) and name != "task_id":
            del self._idle[owner]
        if library.ORM_IS_BLOCKED and library.is_engine(owner, name):
            self.note("orm", name="settings.engine")
        self.renders |= any(word in name.lower() for word in _RENDERING[:3]) or name in _RENDERING
        return super().attribute(owner, name)

    def _runtime_attribute(self, owner: Runtime, name: str) -> Value:
        if name in ("xcom_pull", "xcom_push") and owner is Runtime.TI:
            return (Method(owner, name),)
        if name == "dag_id":
            return (self.dag.dag_id,)
        if name == "task_id" and self.task:
            return (self.task.task_id,)
        if name == "logical_date" and owner is Runtime.RUN and timetables.undated_runs(self.dag) == "all":
            return (Missing(name),)
        return UNKNOWN

    def _is_idle(self, thing: Any) -> bool:
        return type(thing) is Made and thing in self._idle

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if type(callee) is Method:
            return self._method(callee, arguments)
        name = library.name_of(callee)
        if name == "get_current_context":
            return (self.context,)
        self._builds_dag |= operators.is_dag_class(callee)
        if name in ("chain", "chain_linear", "cross_downstream"):
            return NONE
        if name in ("Asset", "Dataset") and (
            names := texts(arguments.get(0, "uri", arguments.get(0, "name", UNKNOWN)))
        ):
            self.note("asset", *names)
        if operator := _operator_name(callee):
            self.renders = True
            self.note("operator", name=operator, is_function=False)
            made = Made(callee, arguments)
            if not self.doubt.muted:
                self._idle[made] = self.facts.pop()
            return (made,)
        if library.is_task_function(callee) or _is_inner_task(callee):
            function = callee.node.name if type(callee) is Function else callee.function.__name__  # type: ignore[union-attr]
            self.note("operator", name=function, is_function=True)
            return UNKNOWN
        if library.ORM_IS_BLOCKED and not arguments.is_open:
            named = {*arguments.named.items, *(["session"] if arguments.named.is_open else [])}
            if access := library.database_access(callee, len(arguments.positional), named):
                self.note("orm", name=access)
        return super().call(callee, arguments)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        spec, named = function.node.args, arguments.named
        if named.role == "context" and not spec.kwarg and {"macros", "conn", "outlets"} <= named.items.keys():
            name = getattr(function.node, "name", "lambda")
            self.note("unbound", f"the whole context is passed on to {name}(), which has no **kwargs")
        if library.ORM_IS_BLOCKED and "provide_session" in map(library.name_of, function.decorators):
            self.note("orm", name=getattr(function.node, "name", ""))
        return super().enter(function, arguments, live)

    def _method(self, method: Method, arguments: Arguments) -> Value:
        owner, name = method.owner, method.name
        if name == "chain":
            return (owner,)
        if name in ("xcom_pull", "xcom_push"):
            if owner is not Runtime.TI:
                # An operator's own methods take the context first.
                arguments = Arguments(arguments.positional[1:], arguments.named, arguments.is_open)
            if name == "xcom_push":
                self.pushes.update(texts(arguments.get(0, "key", UNKNOWN)) or [None])
            else:
                self._pull(arguments)
            return UNKNOWN
        key = only(arguments.get(0, "", UNKNOWN))
        if type(owner) is Table and owner.role and name in ("get", "pop") and type(key) is str:
            if owner.role == "params":
                self.params_read.add(key)
                return UNKNOWN
            if key not in owner.items and not owner.is_open and len(arguments.positional) == 1:
                return (
                    self.item(owner, (key,))
                    if name == "pop"
                    else (Missing(key),)
                    if absence(key) != "unknown"
                    else NONE
                )
        if type(owner) is Table and name in ("values", "items", "copy"):
            self.escape((owner,))
        if type(owner) is Many and name not in _ADDING:
            self.escape((owner,))
        if type(owner) is not str and name != "get" and not (type(owner) is Many and name in _ADDING):
            self.escape(arguments.everything())
        return super().call(method, arguments)

    def _pull(self, arguments: Arguments) -> None:
        ids, dag_id = arguments.get(0, "task_ids", NONE), only(arguments.get(1, "dag_id", NONE))
        key = only(arguments.get(2, "key", (RETURN_VALUE,)))
        if dag_id is not None and type(dag_id) is not str:
            return
        choices = [
            each for one in ids for each in (members((one,)) if type(one) in (Many, list, tuple) else [one])
        ]
        is_lenient = arguments.get(3, "include_prior_dates", (False,))[0] is not False
        is_lenient |= "run_id" in arguments.named.items
        for task_id in (
            [None] if only(ids) is None else [each for each in choices if type(each) is str and each]
        ):
            self.note(
                "pull",
                source=task_id,
                dag=dag_id,
                key=key if type(key) is str else None,
                other_runs=is_lenient,
                optional=self.doubt.caught or "default" in arguments.named.items,
            )

    def pass_out(self, callee: Any, arguments: Arguments) -> Value:
        is_function = type(callee) is FunctionType or issubclass(type(callee), type)
        self.renders |= is_function and "template" in callee.__name__.lower()
        # Printing or logging the context neither changes it nor pushes anything.
        if callee is print or (is_function and str(callee.__module__).startswith(("logging", "pprint"))):
            for value in arguments.positional:
                self.use(value, needed=False)
            return NONE
        for value in (
            *arguments.positional,
            *([] if arguments.named.role else arguments.named.items.values()),
        ):
            if callee is not isinstance:
                self.use(value, needed=False)
        return super().pass_out(callee, arguments)

    def escape(self, value: Value) -> None:
        for each in value:
            kind = type(each)
            if each is Runtime.TI or (each is self.task and each is not None):
                self.pushes.add(None)
            elif kind is FunctionType and each.__code__.co_filename in self.program.user_code:
                self.is_complete = False
            elif kind in (Made, Many, Table, Function, Bound, Method) and each not in self._escaped:
                self._escaped.add(each)
                self._escape_within(each)
                if kind is not Function:
                    self._escaped.discard(each)

    def _escape_within(self, thing: Any) -> None:
        kind = type(thing)
        if kind is Made:
            self._idle.pop(thing, None)
        elif kind is Function:
            # It may be called, and then run an operator or push a value.
            with self.doubting(muted=True):
                self.enter(thing, Arguments(is_open=True), None)
        elif kind in (Bound, Method):
            self.is_complete = False
            self.escape((thing.owner,))
        else:
            if kind is Table and thing.role:
                thing.is_open = True
            for value in thing.items if kind is Many else list(thing.items.values()):
                self.escape(value)


def _as_none(value: Value) -> Value:
    return tuple(None if type(each) is Missing else each for each in value)


def _operator_name(thing: Any) -> str | None:
    if type(thing) is Named:
        is_operator = thing.name.startswith("airflow.") and thing.name.endswith(("Operator", "Sensor"))
        return thing.name.rpartition(".")[2] if is_operator else None
    return thing.__name__ if operators.is_operator_class(thing) else None


def _is_inner_task(thing: Any) -> bool:
    decorators = thing.decorators if type(thing) is Function else ()
    return any(library.is_task_decorator(each.maker if type(each) is Made else each) for each in decorators)
