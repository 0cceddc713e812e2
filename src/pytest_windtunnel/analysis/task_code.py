"""What the functions and callbacks of a file's tasks will do when they run.

This module knows which functions Airflow calls, and with which context and arguments. It has each walked once by a
`TaskWalker`, and keeps the events for the checks to judge.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from inspect import Parameter, Signature
from itertools import islice, product
from types import FunctionType
from typing import Any, NamedTuple

import pendulum

from pytest_windtunnel.analysis.deep_calls import with_room
from pytest_windtunnel.analysis.real_values import MOMENT, is_data
from pytest_windtunnel.analysis.signatures import bind_error, takes_any_keyword
from pytest_windtunnel.analysis.task_events import (
    OPERATOR_METHOD,
    PYTHON_CALLABLE,
    Body,
    Braces,
    Pushes,
    ReplacedDefault,
    Runtime,
    Site,
    Unbound,
)
from pytest_windtunnel.analysis.task_walker import Invocation, TaskWalker, rendered
from pytest_windtunnel.analysis.users_modules import UsersModules, place_of_task
from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Arguments,
    Bound,
    KnownDict,
    KnownList,
    Made,
    Place,
    Places,
    Role,
    Sample,
    UnsureValue,
    Value,
    either,
    marked,
    only,
)
from pytest_windtunnel.compat import context, names, operators, rendering, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile

# An operator that overrides one of these may do more than Airflow's own does, or call its function in another way.
_RUNNING_METHODS = (
    "execute",
    "execute_callable",
    "determine_kwargs",
    "poke",
    "choose_branch",
    "pre_execute",
    "post_execute",
)
# The methods that Airflow calls with the context.
_WALKED_METHODS = ("pre_execute", "execute", "poke", "choose_branch")
_CALLBACKS_BEFORE_TASK = ("pre_execute", "on_execute_callback")
# Airflow declares these keys of the context, but gives them only to some tasks.
_OPTIONAL_KEYS = {"templates_dict", "asset_state_store"}
# How many sets of arguments of one mapped task are walked.
_MOST_VARIANTS = 32
# How many expressions one file's walks may read in functions that were walked before, for other tasks. It keeps the
# file within the parse timeout.
_MOST_REPEATED_STEPS = 1_000_000
_MOMENT = pendulum.instance(MOMENT)
# The keys of the context whose type is the same in every run. A manual run's times have a fraction of a second.
_SAMPLES = {
    "ds": Sample(f"{MOMENT:%Y-%m-%d}", is_true=True, has_fixed_form=True),
    "ds_nodash": Sample(f"{MOMENT:%Y%m%d}", is_true=True, has_fixed_form=True),
    "ts": Sample(_MOMENT.isoformat(), is_true=True),
    "ts_nodash": Sample(f"{MOMENT:%Y%m%dT%H%M%S}", is_true=True, has_fixed_form=True),
    "run_id": Sample("manual"),
    "logical_date": Sample(_MOMENT, is_true=True),
    "data_interval_start": Sample(_MOMENT),
    "data_interval_end": Sample(_MOMENT),
}


class _Signatures(NamedTuple):
    """The two signatures of a function that may have decorators."""

    # That of the innermost function, by which Airflow picks the keys of the context to pass.
    declared: Signature
    # That of the outermost wrapper, which is what it calls.
    real: Signature


class TaskCode:
    """The `Body` of each task and Dag of a file. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._file = file
        self._modules = file.shared(UsersModules)
        self._program = self._modules.program
        self._exports = file.seeds.variables
        # Both by the id of the task or Dag.
        self._bodies: dict[int, Body | Exception] = {}
        self._bodies_on_every_side: dict[int, Body] = {}
        # By the ids of a Dag and of a callback that has been walked for it.
        self._pushes_of_callbacks: dict[tuple[int, int], Pushes] = {}
        # By the id of the function.
        self._signatures: dict[int, _Signatures] = {}
        # The names of the functions that have been walked.
        self._walked: set[str] = set()
        self._repeated_steps = 0
        with_room(self._read_all)

    def _read_all(self) -> None:
        # In a fixed order, so that a shared callback is reported for the same task whichever check asks first.
        for dag in self._file.dags:
            for task in (None, *sorted(dag.tasks, key=lambda task: task.task_id)):
                try:
                    self._bodies[id(task or dag)] = self._read(dag, task)
                except Exception as error:
                    self._bodies[id(task or dag)] = error

    def of(self, dag_or_task: Dag | Operator) -> Body:
        """The body of a task or a Dag. If its walk crashed, this raises, so that each check that needs it says so."""
        body = self._bodies[id(dag_or_task)]
        if isinstance(body, Exception):
            raise body
        return body

    def on_every_side(self, task: Operator) -> Body:
        """The body of a task's own code with no condition taken as known, since production may decide otherwise."""
        if id(task) not in self._bodies_on_every_side:
            body = Body()
            self._read_task(body, task.dag, task, trusts_conditions=False)
            self._bodies_on_every_side[id(task)] = body
        return self._bodies_on_every_side[id(task)]

    def _read(self, dag: Dag, task: Operator | None) -> Body:
        body = Body()
        for argument, callback, count in operators.callbacks(task or dag):
            self._read_callback(body, dag, argument, callback, count)
        if task is not None:
            self._read_task(body, dag, task, trusts_conditions=True)
        return body

    def _walk(self, invocation: Invocation, site: Site, callee: object, arguments: Arguments) -> Value:
        is_repeated = site.function in self._walked
        if is_repeated and self._repeated_steps > _MOST_REPEATED_STEPS:
            invocation.body.give_up(f"{site.function}() was followed only with the arguments of other tasks")
            return UNKNOWN
        self._walked.add(site.function)
        walker = TaskWalker(self._modules, invocation, site)
        result = walker.call(callee, arguments)
        walker.finish()
        if is_repeated:
            self._repeated_steps += walker.steps
        return result

    # Callbacks.

    def _read_callback(self, body: Body, dag: Dag, argument: str, callback: object, count: int) -> None:
        """Adds a callback's pushes to the body, and its events too if no earlier task of the Dag has it."""
        key = (id(dag), id(callback))
        if key not in self._pushes_of_callbacks:
            own = self._body_of_callback(dag, argument, callback, count)
            self._pushes_of_callbacks[key] = own.pushes
            body.limits.update(own.limits)
            for event in own.events:
                # Braces are no mistake in a callback that renders them.
                if not (own.renders and type(event) is Braces):
                    body.events.append(event)
        if argument in _CALLBACKS_BEFORE_TASK:
            body.pushes.add(self._pushes_of_callbacks[key])
        else:
            body.late_pushes.add(self._pushes_of_callbacks[key])

    def _body_of_callback(self, dag: Dag, argument: str, callback: object, count: int) -> Body:
        body = Body()
        invocation = Invocation(body, dag, None, _context_of(dag, None), self._exports)
        site = Site(_name_of(callback), argument)
        problem = self._callback_problem(callback, count)
        if problem:
            site = site._replace(places=self._definition_of(callback))
            body.events.append(Unbound(site, problem, callback_arguments=count))
        elif count == 1:
            self._walk(invocation, site, callback, Arguments([(invocation.context,)]))
        elif count == 2:
            # The second is the task's result.
            self._walk(invocation, site, callback, Arguments([(invocation.context,), UNKNOWN]))
        return body

    def _callback_problem(self, callback: object, count: int) -> str | None:
        if not callable(callback):
            return f"it is a {type(callback).__name__}, not a function"
        if inspect.iscoroutinefunction(callback):
            return "it is async, and Airflow does not await it"
        signatures = self._signatures_of(callback)
        if signatures is None:
            return None
        return bind_error(signatures.real, count, ())

    # The task's own work.

    def _read_task(self, body: Body, dag: Dag, task: Operator, *, trusts_conditions: bool) -> None:
        functions = operators.values_of(task, "python_callable")
        has_own_methods = operators.overrides(operators.class_of(task), *_RUNNING_METHODS)
        if rendering.only_sends_result(task):
            has_own_methods = False
        if not functions and not has_own_methods:
            return
        invocation = Invocation(body, dag, task, _context_of(dag, task), self._exports, trusts_conditions)
        self._let_callbacks_change_context(invocation, task)
        if has_own_methods:
            for name in _WALKED_METHODS:
                self._read_method(invocation, task, name)
        if functions and _calls_function_with_context(task):
            if has_own_methods or operators.is_a(task, names.spelling("AssetTask")):
                invocation.context.is_open = True
            returns = self._read_functions(invocation, task, functions)
            if not has_own_methods:
                body.returns = returns

    def _let_callbacks_change_context(self, invocation: Invocation, task: Operator) -> None:
        """Walks the callbacks that get the very context that the task will get, since they may add keys to it."""
        for argument, callback, _ in operators.callbacks(task):
            if argument in _CALLBACKS_BEFORE_TASK:
                # Their events are noted already.
                unheard = replace(invocation, body=Body())
                walker = TaskWalker(self._modules, unheard, Site("", argument))
                walker.call(callback, Arguments([(invocation.context,)]))

    def _read_method(self, invocation: Invocation, task: Operator, name: str) -> None:
        cls = operators.class_of(task)
        method = _unwrapped_method(cls, name)
        if method is None:
            return
        if self._program.function(method):
            self._read_users_method(invocation, task, name, method)
        elif operators.overrides(cls, name):
            # A provider's method is not followed, and may do anything with the context.
            invocation.context.is_open = True
            invocation.body.pushes.is_open = True

    def _read_users_method(
        self, invocation: Invocation, task: Operator, name: str, method: FunctionType
    ) -> None:
        cls = operators.class_of(task)
        body = invocation.body
        site = Site(f"{cls.__name__}.{name}", OPERATOR_METHOD)
        if name in ("pre_execute", "execute"):
            spelling = f"{name}(context=context)"
            arguments = Arguments(named=KnownDict({"context": (invocation.context,)}))
        else:
            spelling = f"{name}(context)"
            arguments = Arguments([(invocation.context,)])
        # One more for `self`.
        problem = bind_error(inspect.signature(method), len(arguments.positional) + 1, arguments.named.items)
        if problem:
            site = site._replace(places=self._definition_of(method))
            body.events.append(Unbound(site, f"{problem} (Airflow calls {spelling})"))
            return
        function = self._program.function(method)
        # A decorator may add arguments, as `provide_session` does.
        arguments.is_open = bool(function and getattr(function.node, "decorator_list", None))
        instance: object = task
        if operators.is_mapped(task):
            instance = Made(cls, Arguments(is_open=True))
        result = self._walk(invocation, site, Bound(method, instance), arguments)
        if name == "choose_branch" and not operators.overrides(cls, "execute"):
            body.returns = result
            body.definition = self._definition_of(method)

    def _read_functions(self, invocation: Invocation, task: Operator, functions: list[object]) -> Value:
        """Walks each function that the task may call with each set of its arguments, and gives what they return."""
        variants = product(functions, _arguments_of(task))
        results = []
        for function, arguments in islice(variants, _MOST_VARIANTS):
            results.append(self._read_function(invocation, task, function, arguments))
        if next(variants, None):
            results.append(UNKNOWN)
            invocation.body.give_up(f"it has more than {_MOST_VARIANTS} sets of arguments")
        return either(results)

    def _read_function(
        self, invocation: Invocation, task: Operator, function: object, given: Arguments
    ) -> Value:
        """Walks the task's function with `given` as its `op_args` and `op_kwargs`, and gives what it returns."""
        body = invocation.body
        signatures = self._signatures_of(function)
        if signatures is None:
            body.give_up(f"{_name_of(function)}() has no signature")
            return UNKNOWN
        if type(function) is FunctionType and _was_made_from_text(function):
            body.give_up(f"the source of {function.__name__}() cannot be read")
        body.definition = self._definition_of(function)
        given = self._with_marks(task, given, invocation.context)
        op_kwargs = given.named.items
        offered = _context_offered(invocation.context, task)
        # Airflow adds `op_kwargs` to the context, and then passes the keys that the function asks for.
        is_open = invocation.context.is_open or given.named.is_open
        whole = KnownDict(offered | op_kwargs, is_open, Role.CONTEXT)
        arguments = Arguments(given.positional, _keys_asked_for(whole, signatures.declared), given.is_open)
        if is_open:
            body.extra_keys = None
        elif body.extra_keys is not None:
            body.extra_keys.update(op_kwargs)
        for name in signatures.declared.parameters:
            if name in offered and name not in op_kwargs:
                body.keys_read.add(name)
        site = Site(_name_of(function), PYTHON_CALLABLE)
        for parameter in islice(signatures.declared.parameters.values(), len(given.positional), None):
            if parameter.name in offered and parameter.name not in op_kwargs and _is_own_default(parameter):
                body.events.append(ReplacedDefault(site._replace(places=body.definition), parameter.name))
        if arguments.is_exact:
            sure_keys = _keys_always_given(invocation.context, task) | op_kwargs.keys()
            problem = _call_problem(signatures, arguments, sure_keys)
            if problem:
                body.events.append(_unbound(site, problem, given, signatures.declared))
                return UNKNOWN
        return self._walk(replace(invocation, context=whole), site, function, arguments)

    def _with_marks(self, task: Operator, given: Arguments, whole: KnownDict) -> Arguments:
        """The task's `op_args` and `op_kwargs`, each marked with where it came from."""
        place = place_of_task(self._file, task)

        def with_mark(key: str | int, value: Value) -> Value:
            if value is UNKNOWN:
                return value
            # The operator or a callback may change its arguments.
            if whole.is_open or not isinstance(key, str | int):
                return marked(value, UnsureValue)
            return marked(value, self._modules.origins.of_argument(place, key))

        positional = [with_mark(index, value) for index, value in enumerate(given.positional)]
        named = {key: with_mark(key, value) for key, value in given.named.items.items()}
        return Arguments(positional, replace(given.named, items=named), given.is_open)

    def _signatures_of(self, function: Any) -> _Signatures | None:
        if id(function) not in self._signatures:
            try:
                declared = real = inspect.signature(function)
                if hasattr(function, "__wrapped__") or type(function) is not FunctionType:
                    real = inspect.signature(function, follow_wrapped=False)
            except (TypeError, ValueError):
                return None
            self._signatures[id(function)] = _Signatures(declared, real)
        return self._signatures[id(function)]

    def _definition_of(self, function: object) -> Places:
        """The first line of a function, if it is the user's."""
        if type(function) is FunctionType:
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code and code.co_filename in self._program.user_code:
                return (Place(code.co_filename, code.co_firstlineno),)
        return ()


def declared_params(dag: Dag, task: Operator) -> set[str] | None:
    """The names of the params that a task has, or None if it may be mapped over its params."""
    if not operators.expands_callable(task):
        expansions = operators.expansions(task)
        if expansions is None or any("params" in arguments for arguments in expansions):
            return None
    return {*dag.params, *(task.params or ())}


def _calls_function_with_context(task: Operator) -> bool:
    """Whether its operator calls `python_callable` with the context, `op_args` and `op_kwargs`."""
    return operators.is_a(task, "PythonOperator", "PythonSensor") or bool(rendering.returned_field(task))


def _context_of(dag: Dag, task: Operator | None) -> KnownDict:
    """The context that a task gets. With no task, the one that a callback gets."""
    is_dated = timetables.undated_runs(dag) != "all"
    in_loop = task is not None and operators.loop_of(task) is not None
    keys = context.keys(dated=is_dated, callback=task is None, in_loop=in_loop)
    items: dict[str, Value] = dict.fromkeys(keys, UNKNOWN)
    for key in keys & _SAMPLES.keys():
        items[key] = (_SAMPLES[key],)
    items["ti"] = items["task_instance"] = (Runtime.TI,)
    items["dag_run"] = (Runtime.RUN,)
    items["dag"] = (dag,)
    if task is not None:
        declared = declared_params(dag, task)
        # Whoever starts a run by hand may add any param.
        is_open = declared is None or not timetables.runs_unasked(dag)
        params = KnownDict(dict.fromkeys(declared or (), UNKNOWN), is_open, Role.PARAMS)
        items["params"] = (params,)
    return KnownDict(items, role=Role.CONTEXT)


def _context_offered(whole: KnownDict, task: Operator) -> dict[str, Value]:
    """The part of the context that may reach the task's function. Another interpreter gets only some of it."""
    if not operators.is_a(task, names.spelling("OtherPythonOperator")):
        return whole.items
    possible = context.isolated_keys(operators.class_of(task)).at_most
    return {key: value for key, value in whole.items.items() if key in possible}


def _keys_always_given(whole: KnownDict, task: Operator) -> set[str]:
    """The keys of the context that reach the task's function in every run."""
    keys = whole.items.keys() - _OPTIONAL_KEYS
    if operators.is_a(task, names.spelling("OtherPythonOperator")):
        keys &= context.isolated_keys(operators.class_of(task)).always
    return keys


def _keys_asked_for(whole: KnownDict, signature: Signature) -> KnownDict:
    if takes_any_keyword(signature):
        return whole
    asked = {key: whole.items[key] for key in signature.parameters if key in whole.items}
    return replace(whole, items=asked)


def _is_own_default(parameter: Parameter) -> bool:
    """Whether a parameter that is named like a key of the context has a default that means something else.

    An empty default waits for the context to fill it, and a date for a date is there for a call by hand.
    """
    default = parameter.default
    if not is_data(default) or not default or parameter.name in ("params", "run_id", "templates_dict"):
        return False
    return parameter.name not in context.DATE_KEYS or not re.match(r"\d{4}", str(default))


def _call_problem(signatures: _Signatures, arguments: Arguments, sure_keys: set[str]) -> str | None:
    """Why Airflow cannot call a task's function, if it cannot. `sure_keys` are those that the context always has."""
    count = len(arguments.positional)
    by_position = []
    for parameter in islice(signatures.declared.parameters.values(), count):
        if parameter.kind <= Parameter.VAR_POSITIONAL:
            by_position.append(parameter.name)
    for name in by_position:
        if name in sure_keys:
            return f"{name!r} is given by position, but the context or op_kwargs has that name too"
    keywords = [key for key in arguments.named.items if key not in by_position]
    return bind_error(signatures.real, count, keywords)


def _unbound(site: Site, problem: str, given: Arguments, declared: Signature) -> Unbound:
    # Python's message ends in the name of the parameter that got no argument.
    key = problem.rpartition(": ")[2].strip("'")
    unused = sorted(str(name) for name in given.named.items if name not in declared.parameters)
    return Unbound(site, problem, key, context.absence(key), tuple(unused))


def _arguments_of(task: Operator) -> Iterator[Arguments]:
    """Each set of `op_args` and `op_kwargs` that the task's function may get."""
    expansions = operators.expansions(task)
    expands_callable = operators.expands_callable(task)
    mapped_keywords: list[dict[str, list[object]]] = [{}]
    if expansions and expands_callable:
        mapped_keywords = expansions
    all_op_args = operators.values_of(task, "op_args") or [None]
    all_op_kwargs = operators.values_of(task, "op_kwargs") or [None]
    for op_args, op_kwargs, mapped in product(all_op_args, all_op_kwargs, mapped_keywords):
        arguments = _rendered_arguments(task, op_args, op_kwargs)
        for name, values in mapped.items():
            arguments.named.items[name] = either([rendered(value, task) for value in values])
            # A task that is mapped over a dict gets its items, which cannot be told from a list of one dict.
            if len(values) == 1 and type(values[0]) is dict:
                arguments.named.items[name] = UnsureValue(arguments.named.items[name])
        # Only a run knows which arguments it is mapped over.
        if expansions is None:
            arguments.named.is_open = True
            if not expands_callable:
                arguments.is_open = True
        yield arguments


def _rendered_arguments(task: Operator, op_args: object, op_kwargs: object) -> Arguments:
    arguments = Arguments()
    if op_args is not None:
        positional = only(rendered(op_args, task))
        if type(positional) is KnownList:
            arguments.positional = positional.items
        else:
            arguments.is_open = True
    if op_kwargs is not None:
        named = only(rendered(op_kwargs, task))
        if type(named) is KnownDict:
            arguments.named = named
        else:
            arguments.named.is_open = True
    return arguments


def _unwrapped_method(cls: type, name: str) -> FunctionType | None:
    """The class's method of that name without its decorators, if it is a plain function."""
    definer = operators.definer(cls, name)
    if definer is None or type(vars(definer)[name]) is not FunctionType:
        return None
    method = inspect.unwrap(vars(definer)[name])
    if type(method) is FunctionType:
        return method
    return None


def _was_made_from_text(function: FunctionType) -> bool:
    """Whether `exec` or `eval` made it, and it wraps no other function."""
    return function.__code__.co_filename == "<string>" and not hasattr(function, "__wrapped__")


def _name_of(function: object) -> str:
    """The name by which a finding calls a function, a partial or a callable object."""
    if type(function) is functools.partial:
        function = function.func
    if inspect.isroutine(function) or inspect.isclass(function):
        return function.__name__
    return type(function).__name__
