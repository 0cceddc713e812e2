"""What the functions of tasks, and callbacks, will do when they run.

Each is walked once, with the context and the arguments that Airflow will give it. The walk notes events, and the
checks judge them.
"""

from __future__ import annotations

import ast
import builtins
import enum
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, product
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.program import Program, bound_names, imported_module, names_bound_by
from pytest_windtunnel.analysis.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    Doubt,
    Function,
    FunctionNode,
    Made,
    Many,
    Method,
    Named,
    Places,
    Scope,
    Table,
    Vague,
    Value,
    either,
    flattened,
    is_scalar,
    only,
    texts,
)
from pytest_windtunnel.compat import context, library, operators, timetables
from pytest_windtunnel.compat.context import RETURN_KEY, Absence
from pytest_windtunnel.parsing.parsed_file import ParsedFile

_PYTHON = ("PythonOperator", "PythonSensor", "_BashDecoratedOperator")
_CALLING = ("execute", "execute_callable", "determine_kwargs", "poke", "choose_branch")
_BEFORE = ("pre_execute", "on_execute_callback")
_XCOM_METHODS = ("xcom_pull", "xcom_push")
_SETTING_UP = {"partial", "override", "set_upstream", "set_downstream"}
_EXPANDING = {"expand", "expand_kwargs"}
_FORMAT_FIELD = re.compile(r"\{\{|\{([A-Za-z_]\w*)")
_RENDERS = re.compile(r"(?i).*(render|template(?!s_dict)).*|from_string|format|replace|sub")
_DEEPEST_ARGUMENT = 4
_MOST_VARIANTS = 8
# Keeps a file of thousands of tasks with deep helpers within the parse timeout.
_MOST_CALLS = 20_000


class Runtime(enum.Enum):
    """The objects of the context that exist only in a run."""

    TI = "ti"
    RUN = "dag_run"


class Site(NamedTuple):
    """Where an event happens."""

    # The function that Airflow calls, and the argument that names it: "operator" for an operator's own method.
    function: str
    argument: str
    places: Places = ()
    doubt: Doubt = Doubt()

    @property
    def is_reached(self) -> bool:
        """Whether some run of this version is sure to get here."""
        return not (self.doubt.muted or self.doubt.handed_on)

    def lets_through(self, error: type[BaseException]) -> bool:
        """Whether this exception would end the task."""
        return not (self.doubt.muted or issubclass(error, self.doubt.swallowed))

    @property
    def is_callback(self) -> bool:
        return self.argument not in ("python_callable", "operator")


@dataclass
class Event:
    site: Site


@dataclass
class Call(Event):
    callee: Any
    arguments: Arguments
    # The code may have chosen the callee or its arguments to fit, as a wrapper does that looks at its function.
    is_indirect: bool = False


@dataclass
class UndefinedName(Event):
    name: str
    known: list[str]


@dataclass
class Import(Event):
    module: str
    # Empty for `import module`.
    name: str = ""


@dataclass
class AttributeRead(Event):
    """Of a `Runtime` object, the Dag, a module or a class."""

    owner: Any
    name: str


@dataclass
class Unbound(Event):
    """A call whose arguments do not fit its function."""

    problem: str
    # The parameter that got no argument, and whether the context would have been the one to give it.
    key: str = ""
    absence: Absence = Absence.UNKNOWN
    # The arguments that the function does not take, and for a callback the number that Airflow passes.
    unused: tuple[str, ...] = ()
    count: int = 0


@dataclass
class AbsentKey(Event):
    key: str
    # Otherwise the code goes on with None.
    raises: bool


@dataclass
class AbsentKeyword(Event):
    """A helper looks in its `**kwargs` for a key that its caller did not pass."""

    key: str
    raises: bool
    # The caller's keywords that nothing has read by the end of the walk.
    unread: set[str]


@dataclass
class AbsentParam(Event):
    name: str
    declared: list[str]


@dataclass
class IdleOperator(Event):
    """An operator that was built, and that nothing touched afterwards; or a call of a function under `@task`."""

    name: str
    is_function: bool


@dataclass
class Braces(Event):
    """Text in the code that holds `{{`."""

    text: str


@dataclass
class Pull(Event):
    # None for no `task_ids`, for the Dag's own id, and for a key that is not known.
    source: str | None
    dag_id: str | None
    key: str | None
    is_of_other_runs: bool = False
    has_default: bool = False


E = TypeVar("E", bound=Event)


@dataclass
class Body:
    """What is known of the code of one task, or of a Dag's own callbacks."""

    events: list[Event] = field(default_factory=list)
    returns: Value = UNKNOWN
    # Where the function that returns them starts.
    definition: Places = ()
    # The XCom keys that it may push, and those that the callbacks after it may. None stands for any.
    pushes: set[str | None] = field(default_factory=set)
    late_pushes: set[str | None] = field(default_factory=set)
    keys_read: set[str] = field(default_factory=set)
    params_read: set[str] = field(default_factory=set)
    # It may render templates for itself.
    renders: bool = False
    # The keys that its arguments add to the context, or None if they may be any.
    extra_keys: set[str] | None = field(default_factory=set)

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]


def live_program(file: ParsedFile) -> Program:
    """The user's code as a task finds it: with the real globals, closures and libraries."""
    return Program(file.user_code, sys.path, load=library.load)


class TaskCode:
    """The `Body` of each task and Dag of a file. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._program = file.shared(live_program)
        self._bodies: dict[int, Body | Exception] = {}
        self._untrusting: dict[int, Body] = {}
        self._callback_pushes: dict[tuple[int, int], set[str | None]] = {}
        self._signatures: dict[int, tuple[inspect.Signature, inspect.Signature]] = {}
        self._calls = 0
        # In a fixed order, so that a shared callback is reported for the same task whichever check asks first.
        for dag in file.dags:
            for task in (None, *sorted(dag.tasks, key=lambda task: task.task_id)):
                try:
                    self._bodies[id(task or dag)] = self._read(dag, task)
                except Exception as error:
                    self._bodies[id(task or dag)] = error

    def of(self, dag_or_task: Any) -> Body:
        """Raises what the walk raised, so that each check that needs this body says so."""
        if isinstance(body := self._bodies[id(dag_or_task)], Exception):
            raise body
        return body

    def on_every_side(self, task: Any) -> Body:
        """Its own code with no condition taken as known, since production's settings may decide otherwise."""
        if id(task) not in self._untrusting:
            self._untrusting[id(task)] = self._read(task.dag, task, trusting=False)
        return self._untrusting[id(task)]

    def _read(self, dag: Any, task: Any, *, trusting: bool = True) -> Body:
        body, callbacks = Body(), list(operators.callbacks(task or dag))
        for argument, callback, count in callbacks if trusting else ():
            self._read_callback(body, dag, argument, callback, count)
        if task is None:
            return body
        functions = operators.values_of(task, "python_callable")
        is_plain = not operators.overrides(operators.class_of(task), *_CALLING, "pre_execute", "post_execute")
        if not functions and is_plain:
            return body
        run = _Run(body, dag, task, _context_of(dag, task), trusting)
        # These get the very context that the task will, and may add to it.
        for argument, callback, _ in callbacks:
            if argument in _BEFORE:
                walker = _TaskWalker(self._program, replace(run, body=Body()), Site("", argument))
                walker.call(callback, Arguments([(run.context,)]))
        if not is_plain:
            self._read_methods(run)
        if functions and operators.is_a(task, *_PYTHON):
            run.context.is_open |= not is_plain or operators.is_a(task, "_AssetMainOperator")
            calls = product(functions, _arguments_of(task))
            results = [self._read_callable(run, *call) for call in islice(calls, _MOST_VARIANTS)]
            if next(calls, None):
                results.append(UNKNOWN)
                body.pushes.add(None)
            body.returns = either(results) if is_plain else body.returns
        return body

    def _walk(self, run: _Run, site: Site, callee: Any, arguments: Arguments) -> Value:
        if self._calls > _MOST_CALLS:
            run.body.pushes.add(None)
            return UNKNOWN
        walker = _TaskWalker(self._program, run, site)
        result = walker.call(callee, arguments)
        walker.finish()
        self._calls += walker.calls
        return result

    def _read_callback(self, body: Body, dag: Any, argument: str, callback: Any, count: int) -> None:
        if (key := (id(dag), id(callback))) not in self._callback_pushes:
            run = _Run(Body(), dag, None, _context_of(dag, None))
            site = Site(_name_of(callback), argument)
            if problem := self._callback_problem(callback, count):
                run.body.events.append(
                    Unbound(site._replace(places=self._place(callback)), problem, count=count)
                )
            elif count < 3:
                self._walk(run, site, callback, Arguments([(run.context,), UNKNOWN][:count]))
            body.events += (
                event for event in run.body.events if not (run.body.renders and type(event) is Braces)
            )
            self._callback_pushes[key] = run.body.pushes
        (body.pushes if argument in _BEFORE else body.late_pushes).update(self._callback_pushes[key])

    def _callback_problem(self, callback: Any, count: int) -> str | None:
        if not callable(callback):
            return f"it is a {type(callback).__name__}, not a function"
        if inspect.iscoroutinefunction(callback):
            return "it is async, and Airflow does not await it"
        signatures = self._signature(callback)
        return bind_error(signatures[1], count, ()) if signatures else None

    def _read_methods(self, run: _Run) -> None:
        cls = operators.class_of(run.task)
        owner = Made(cls, Arguments(is_open=True)) if operators.is_mapped(run.task) else run.task
        for name in ("pre_execute", "execute", "poke", "choose_branch"):
            method = vars(operators.definer(cls, name) or object).get(name)
            if type(method) is not FunctionType or type(method := inspect.unwrap(method)) is not FunctionType:
                continue
            if self._program.function(method):
                site = Site(f"{cls.__name__}.{name}", "operator")
                # Airflow passes the context to the first two by keyword.
                count, keys = (1, ["context"]) if name.endswith("execute") else (2, [])
                if problem := bind_error(inspect.signature(method), count, keys):
                    problem += f" (Airflow calls {name}({'context=' * len(keys)}context))"
                    run.body.events.append(Unbound(site._replace(places=self._place(method)), problem))
                    continue
                arguments = Arguments(
                    [(run.context,)][: count - 1], Table(dict.fromkeys(keys, (run.context,)))
                )
                result = self._walk(run, site, Bound(method, owner), arguments)
                if name == "choose_branch" and not operators.overrides(cls, "execute"):
                    run.body.returns, run.body.definition = result, self._place(method)
            elif operators.overrides(cls, name):
                run.context.is_open = True
                run.body.pushes.add(None)

    def _read_callable(self, run: _Run, function: Any, given: Arguments) -> Value:
        body, items = run.body, run.context.items
        if not (signatures := self._signature(function)):
            body.pushes.add(None)
            return UNKNOWN
        declared, real = signatures
        site, body.definition = Site(_name_of(function), "python_callable"), self._place(function)
        certain = items.keys() - {"templates_dict", "asset_state_store"}
        if operators.is_a(run.task, "_BasePythonVirtualenvOperator"):
            always, possible = context.isolated_keys(operators.class_of(run.task))
            certain, items = certain & always, {key: value for key, value in items.items() if key in possible}
        full = named = Table(items | given.named.items, run.context.is_open or given.named.is_open, "context")
        if body.extra_keys is not None:
            body.extra_keys = None if full.is_open else body.extra_keys | given.named.items.keys()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.parameters.values()):
            named = replace(
                full, items={key: full.items[key] for key in declared.parameters if key in full.items}
            )
        body.keys_read |= declared.parameters.keys() & (items.keys() - given.named.items.keys())
        count = len(given.positional)
        if not (full.is_open or given.is_open):
            taken = [
                p.name for p in islice(declared.parameters.values(), count) if p.kind <= p.VAR_POSITIONAL
            ]
            problem = bind_error(real, count, [key for key in named.items if key not in taken])
            if clashes := [key for key in taken if key in certain or key in given.named.items]:
                problem = (
                    f"{clashes[0]!r} is given by position, but the context or op_kwargs has that name too"
                )
            if problem:
                key = problem.rpartition(": ")[2].strip("'")
                unused = sorted(map(str, given.named.items.keys() - declared.parameters.keys()))
                body.events.append(Unbound(site, problem, key, context.absence(key), tuple(unused)))
                return UNKNOWN
        return self._walk(
            replace(run, context=full), site, function, Arguments(given.positional, named, given.is_open)
        )

    def _signature(self, function: Any) -> tuple[inspect.Signature, inspect.Signature] | None:
        """The one that Airflow reads, and the one of the outermost wrapper, which is what it calls."""
        if id(function) not in self._signatures:
            try:
                declared = inspect.signature(function)
                is_wrapped = hasattr(function, "__wrapped__") or type(function) is not FunctionType
                real = inspect.signature(function, follow_wrapped=False) if is_wrapped else declared
            except (TypeError, ValueError):
                return None
            self._signatures[id(function)] = declared, real
        return self._signatures[id(function)]

    def _place(self, function: Any) -> Places:
        code = getattr(inspect.unwrap(function), "__code__", None) if type(function) is FunctionType else None
        is_own = code and code.co_filename in self._program.user_code
        return ((code.co_filename, code.co_firstlineno),) if code and is_own else ()


def bind_error(signature: inspect.Signature, count: int, keys: Iterable[str]) -> str | None:
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keys))
    except TypeError as error:
        # Newer Pythons are more specific, and the message is a finding's identity.
        return str(error).replace("keyword-only ", "")
    return None


def declared_params(dag: Any, task: Any) -> set[str] | None:
    """None if the task is mapped over its params."""
    sets = [{}] if operators.expands_callable(task) else operators.expansions(task)
    if sets is None or any("params" in arguments for arguments in sets):
        return None
    return {*dag.params, *(task.params or ())}


def rendered(value: Any, task: Any, depth: int = 0) -> Value:
    """What is known of a templated argument once Airflow has rendered it."""
    if type(value) is str:
        return UNKNOWN if "{" in value or value.endswith(tuple(task.template_ext)) else (value,)
    if type(value) in (list, tuple) and depth < _DEEPEST_ARGUMENT:
        return (Many([rendered(member, task, depth + 1) for member in value]),)
    if type(value) is dict and depth < _DEEPEST_ARGUMENT:
        return (Table({key: rendered(member, task, depth + 1) for key, member in value.items()}),)
    return (value,) if is_scalar(value) or type(value) is FunctionType else UNKNOWN


def _context_of(dag: Any, task: Any) -> Table:
    in_loop = task is not None and operators.loop_of(task) is not None
    keys = context.keys(dated=timetables.undated_runs(dag) != "all", callback=task is None, in_loop=in_loop)
    items: dict[str, Value] = dict.fromkeys(keys, UNKNOWN)
    items |= dict.fromkeys(keys & {"logical_date", "ds", "ts"}, (Vague.SOMETHING,))
    items |= {"ti": (Runtime.TI,), "task_instance": (Runtime.TI,), "dag_run": (Runtime.RUN,), "dag": (dag,)}
    if task is not None:
        names = declared_params(dag, task)
        is_open = names is None or not timetables.runs_unasked(dag)
        items["params"] = (Table(dict.fromkeys(names or (), UNKNOWN), is_open, "params"),)
    return Table(items, role="context")


def _arguments_of(task: Any) -> Iterator[Arguments]:
    sets, by_function = operators.expansions(task), operators.expands_callable(task)
    for args, kwargs in product(
        *(operators.values_of(task, name) or [None] for name in ("op_args", "op_kwargs"))
    ):
        many = only(rendered([] if args is None else args, task))
        table = only(rendered({} if kwargs is None else kwargs, task))
        positional = many.items if type(many) is Many else []
        for extra in sets if sets and by_function else [{}]:
            items = dict(table.items) if type(table) is Table else {}
            items |= {
                name: either(rendered(value, task) for value in values) for name, values in extra.items()
            }
            named = Table(items, type(table) is not Table or sets is None)
            yield Arguments(positional, named, type(many) is not Many or (sets is None and not by_function))


def _name_of(function: Any) -> str:
    inner = getattr(function, "func", function) if type(function).__name__ == "partial" else function
    return inner.__name__ if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner).__name__


@dataclass
class _Run:
    """What one function of a task runs with, and the body that gathers what it does."""

    body: Body
    dag: Any
    # None for code that serves many tasks.
    task: Any
    context: Table
    trusts_conditions: bool = True


@dataclass(eq=False)
class _Missing:
    """The None that a function gets in place of a context key that is not there."""

    key: str


class _TaskWalker(Interpreter):
    """Walks one function. `finish` adds what can be told only at its end."""

    def __init__(self, program: Program, run: _Run, site: Site) -> None:
        super().__init__(program)
        self.trusts_conditions = run.trusts_conditions
        self._body, self._dag, self._task, self._context, self._start = (
            run.body,
            run.dag,
            run.task,
            run.context,
            site,
        )
        self._note = run.body.events.append
        self._escaping: set[object] = set()
        self._idle: dict[object, IdleOperator] = {}
        # Each helper's `**kwargs`, and its keys that are still unread.
        self._keywords: dict[Table, set[str]] = {}
        self._may_run_any_operator = False
        self._is_indirect = False

    def finish(self) -> None:
        self._body.events += () if self._may_run_any_operator else self._idle.values()
        # With no call followed, it was a library's function.
        if not self.is_complete or not self.calls:
            self._body.pushes.add(None)

    @property
    def _site(self) -> Site:
        return Site(self._start.function, self._start.argument, self.places if self.line else (), self.doubt)

    def _is_task(self, thing: Any) -> bool:
        return thing is self._task and thing is not None

    def value(self, node: ast.expr) -> Value:
        value = super().value(node)
        if type(text := value[0]) is str and "{{" in text:
            self._note(Braces(self._site, text))
        return value

    def undefined(self, name: str) -> Value:
        bound, known = bound_names(self.program.tree(self.scope.path)), {*vars(builtins)}
        # A name that a function binds anywhere is its own, whichever branch the walk took.
        local = (
            own for function in self._running for node in ast.walk(function) for own in names_bound_by(node)
        )
        scope: Scope | None = self.scope
        is_open = bound is None
        while scope:
            known |= {*scope.names, *scope.live}
            is_open |= bool(scope.stars)
            scope = scope.parent
        if not (is_open or name in (bound or ()) or name.startswith("__") or name in local):
            self._note(UndefinedName(self._site, name, sorted(known)))
        return UNKNOWN

    def _run_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            names = (
                (imported_module(node, self.scope), alias.name)
                if isinstance(node, ast.ImportFrom)
                else (alias.name,)
            )
            self._note(Import(self._site, *names))
        super()._run_Import(node)

    _run_ImportFrom = _run_Import

    def _value_Call(self, node: ast.Call) -> Value:
        is_spread = any(type(arg) is ast.Starred for arg in node.args) or any(
            not word.arg for word in node.keywords
        )
        name, enclosing = getattr(node.func, "id", ""), self.scope.parent
        variable = self.scope.names.get(name)
        is_from_closure = enclosing and enclosing.parent and name in enclosing.live
        is_chosen = is_spread or is_from_closure or (variable and type(variable[0]) is not Named)
        outer, self._is_indirect = self._is_indirect, bool(is_chosen and self.doubt.conditional)
        result = super()._value_Call(node)
        self._is_indirect = outer
        return result

    def truth(self, value: Value) -> bool | None:
        return super().truth(_as_none(value))

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        return super().compare(kind, _as_none(left), right)

    def use(self, value: Value, *, needed: bool) -> None:
        if type(missing := only(value)) is _Missing:
            self._note(AbsentKey(self._site, missing.key, raises=needed))

    def _parameters(
        self, node: FunctionNode, given: Arguments, live: FunctionType | None
    ) -> dict[str, Value]:
        bound = super()._parameters(node, given, live)
        if node.args.kwarg and self.callers and not given.named.role:
            (table,) = bound[node.args.kwarg.arg]
            self._keywords[table] = set(table.items)
        return bound

    def _read_keyword(self, owner: Any, key: Any, *, raises: bool) -> None:
        if type(owner) is Table and owner in self._keywords and type(key) is str:
            self._keywords[owner].discard(key)
            if key not in owner.items and not owner.is_open:
                self._note(AbsentKeyword(self._site, key, raises, self._keywords[owner]))

    def item(self, owner: Any, key: Value) -> Value:
        self._read_keyword(owner, only(key), raises=True)
        if type(owner) is Table and owner.role and type(name := only(key)) is str:
            is_absent = name not in owner.items and not owner.is_open
            self._body.keys_read.update([name] if owner.role == "context" else [])
            if owner.role == "params":
                self._body.params_read.add(name)
                if is_absent:
                    self._note(AbsentParam(self._site, name, sorted(map(str, owner.items))))
            # A callback gets the context after the task, which may have added any name of its own.
            elif is_absent and (self._task or context.absence(name) is not Absence.UNKNOWN):
                self._note(AbsentKey(self._site, name, raises=True))
        return super().item(owner, key)

    def attribute(self, owner: Any, name: str) -> Value:
        self._body.renders |= name.islower() and bool(_RENDERS.fullmatch(name))
        if type(owner) is _Missing:
            self.use((owner,), needed=True)
            return UNKNOWN
        is_known = type(owner) in (Runtime, Named, Scope) or issubclass(type(owner), ModuleType | type)
        if (is_known or owner is self._dag) and (id(owner), name) not in self.stored:
            self._note(AttributeRead(self._site, owner, name))
        if name in _XCOM_METHODS and (owner is Runtime.TI or self._is_task(owner)):
            return (Method(owner, name),)
        if name == "xcom_push":
            self._body.pushes.add(None)
        if type(owner) is Runtime:
            return self._runtime_attribute(owner, name)
        if set_up := self._operator_attribute(owner, name):
            return set_up
        # Code that reaches for the task's arguments may change them.
        self._context.is_open |= name in ("op_args", "op_kwargs")
        if self._is_task(owner) and name in owner.template_fields and (id(owner), name) not in self.stored:
            return rendered(only(super().attribute(owner, name)), owner)
        return super().attribute(owner, name)

    def _runtime_attribute(self, owner: Runtime, name: str) -> Value:
        if owner is Runtime.RUN and name in context.DATE_KEYS and timetables.undated_runs(self._dag) == "all":
            return (_Missing(name),)
        holder = self._dag if name == "dag_id" else self._task if name == "task_id" else None
        return (getattr(holder, name),) if holder else UNKNOWN

    def _operator_attribute(self, owner: Any, name: str) -> Value | None:
        """Setting an operator up leaves it idle. Anything else may run it."""
        is_idle = type(owner) is Made and owner in self._idle
        if name in _SETTING_UP | _EXPANDING and (is_idle or library.is_task_function(owner)):
            return (owner,) if name in _EXPANDING and not is_idle else (Method(owner, "same"),)
        if name == "partial" and _operator_name(owner):
            return (owner,)
        if is_idle and name != "task_id":
            del self._idle[owner]
        # The walk may have lost track of which object this is.
        self._may_run_any_operator |= type(owner) is Vague and name in ("execute", "poke")
        return None

    def call(self, callee: Any, arguments: Arguments) -> Value:
        if type(callee) is Method:
            return self._call_method(callee, arguments)
        if type(callee) is not Vague:
            self._note(Call(self._site, callee, arguments, self._is_indirect))
        if callee is isinstance and type(thing := only(arguments.get(0, "", UNKNOWN))) is Runtime:
            # Code for both Airflow 2 and 3 tells them apart in this way.
            classes = flattened(arguments.get(1, "", UNKNOWN))
            if all(issubclass(type(cls), type) for cls in classes):
                return (any(cls in context.object_class(thing.value).__mro__ for cls in classes),)
            self.doubt = self.doubt.adding({"muted": True})
        name = library.name_of(callee)
        if name == "get_current_context":
            return (self._context,)
        if name in ("chain", "chain_linear", "cross_downstream"):
            return NONE
        self._may_run_any_operator |= operators.is_dag_class(callee) or bool(library.dag_function(callee))
        if operator := _operator_name(callee):
            self._body.renders = True
            self._idle[made := Made(callee, arguments)] = IdleOperator(
                self._site, operator, is_function=False
            )
            return (made,)
        if function := _task_function_name(callee):
            self._idle[object()] = IdleOperator(self._site, function, is_function=True)
            return UNKNOWN
        return super().call(callee, arguments)

    def _call_method(self, method: Method, arguments: Arguments) -> Value:
        owner, key = method.owner, only(arguments.get(0, "", UNKNOWN))
        if method.name == "same":
            return (owner,)
        if method.name in _XCOM_METHODS:
            # An operator's own methods take the context first.
            own = (
                arguments if owner is Runtime.TI else replace(arguments, positional=arguments.positional[1:])
            )
            if owner is Runtime.TI:
                self._note(Call(self._site, context.instance_method(method.name), own.after((owner,))))
            if method.name == "xcom_push":
                self._body.pushes.update(texts(own.get(0, "key", UNKNOWN)) or [None])
            else:
                self._pull(own)
            return UNKNOWN
        if type(owner) is str and method.name == "format" and arguments.named.role:
            for name in filter(None, _FORMAT_FIELD.findall(owner)):
                self.item(arguments.named, (name,))
        if method.name in ("get", "pop"):
            self._read_keyword(owner, key, raises=method.name == "pop" and len(arguments.positional) == 1)
        if type(owner) is not Table or not owner.role or method.name not in ("get", "pop"):
            return super().call(method, arguments)
        if owner.role == "params":
            # A run's conf may give any param.
            self._body.params_read.update([key] if type(key) is str else [])
            return UNKNOWN
        self._body.keys_read.update([key] if type(key) is str else [])
        if type(key) is not str or key in owner.items or owner.is_open or len(arguments.positional) > 1:
            return super().call(method, arguments)
        if method.name == "pop":
            return self.item(owner, (key,))
        if context.absence(key) is Absence.UNKNOWN:
            return NONE if self._task else UNKNOWN
        return (_Missing(key),)

    def _pull(self, arguments: Arguments) -> None:
        ids, dag_id = arguments.get(0, "task_ids", NONE), only(arguments.get(1, "dag_id", NONE))
        key = only(arguments.get(2, "key", (RETURN_KEY,)))
        if dag_id is not None and type(dag_id) is not str:
            return
        named = arguments.named.items
        is_of_other_runs = (
            only(arguments.get(3, "include_prior_dates", (False,))) is not False or "run_id" in named
        )
        sources = (
            [None] if only(ids) is None else [name for name in flattened(ids) if type(name) is str and name]
        )
        for source in sources:
            self._note(
                Pull(
                    self._site,
                    source,
                    dag_id,
                    key if type(key) is str else None,
                    is_of_other_runs,
                    "default" in named,
                )
            )

    def pass_out(self, callee: Any, arguments: Arguments) -> Value:
        is_named = type(callee) is FunctionType or issubclass(type(callee), type)
        # Whatever gets the context can render, as a notifier does.
        gets_context = callee is not print and any(
            value[0] is self._context for value in arguments.positional
        )
        self._body.renders |= gets_context or (is_named and bool(_RENDERS.fullmatch(callee.__name__)))
        for value in () if callee is isinstance else (*arguments.positional, *arguments.named.items.values()):
            self.use(value, needed=False)
        # Printing or logging a thing neither changes nor runs it.
        if callee is print or (type(callee) is FunctionType and callee.__module__ in ("logging", "pprint")):
            return NONE
        return super().pass_out(callee, arguments)

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        spec, named, name = function.node.args, arguments.named, getattr(function.node, "name", "lambda")
        if named.role == "context" and not spec.kwarg and {"macros", "conn", "outlets"} <= named.items.keys():
            self._note_unbound(f"the whole context is passed on to {name}(), which has no **kwargs")
        return super().enter(function, arguments, live)

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        is_from_context = given.named.role == "context"
        absence = context.absence(name) if is_from_context else Absence.UNKNOWN
        if default is None and is_from_context:
            problem = f"{live.__name__ + '() is ' if live else ''}missing a required argument: {name!r}"
            self._note_unbound(problem, name, absence)
        if default and default[0] is None and absence is not Absence.UNKNOWN:
            return NONE if name in self._context.items else (_Missing(name),)
        return default or UNKNOWN

    def _note_unbound(self, problem: str, key: str = "", absence: Absence = Absence.UNKNOWN) -> None:
        # A wrapper often looks at its function, and then chooses how to call it.
        if not self.doubt.conditional:
            self._note(Unbound(self._site, problem, key, absence))

    def escape(self, value: Value) -> None:
        for thing in value:
            if type(thing) not in (Many, Table, Function):
                self._escape_one(thing)
            elif thing not in self._escaping:
                self._escaping.add(thing)
                self._escape_one(thing)
                # A container may be filled again, but a function need be walked only once.
                if type(thing) is not Function:
                    self._escaping.discard(thing)

    def _escape_one(self, thing: Any) -> None:
        kind = type(thing)
        if thing is Runtime.TI or self._is_task(thing):
            self._body.pushes.add(None)
        elif kind is Made:
            self._idle.pop(thing, None)
        elif kind is Function:
            # It may be called, and then run an operator or push a value.
            with self.doubting(handed_on=True):
                self.enter(thing, Arguments(is_open=True), None)
        elif kind in (Bound, Method):
            self.is_complete = False
            self.escape((thing.owner,))
        elif kind is FunctionType:
            self.is_complete &= thing.__code__.co_filename not in self.program.user_code
        elif kind in (Many, Table):
            if kind is Table and (thing.role or thing in self._keywords):
                thing.is_open = True
            for value in thing.items if kind is Many else list(thing.items.values()):
                self.escape(value)


def _as_none(value: Value) -> Value:
    return tuple(None if type(choice) is _Missing else choice for choice in value)


def _operator_name(thing: Any) -> str | None:
    if type(thing) is Named:
        is_operator = thing.name.startswith("airflow.") and thing.name.endswith(("Operator", "Sensor"))
        return thing.name.rpartition(".")[2] if is_operator else None
    return thing.__name__ if operators.is_operator_class(thing) else None


def _task_function_name(thing: Any) -> str | None:
    if type(thing) is not Function:
        return getattr(thing.function, "__name__", "task") if library.is_task_function(thing) else None
    decorators = (decorator.maker if type(decorator) is Made else decorator for decorator in thing.decorators)
    return getattr(thing.node, "name", None) if any(map(library.is_task_decorator, decorators)) else None
