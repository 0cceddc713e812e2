"""The last layer of a task's walk: what a function does with its context and with Airflow."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType

from pytest_windtunnel.analysis.branch_walker import full_name
from pytest_windtunnel.analysis.callees import is_live_task_function
from pytest_windtunnel.analysis.program import imported_module
from pytest_windtunnel.analysis.real_values import is_pure_class
from pytest_windtunnel.analysis.task_events import (
    AbsentKey,
    AbsentKeyword,
    AbsentParam,
    AttributeRead,
    Body,
    Braces,
    Call,
    IdleOperator,
    Import,
    Pull,
    Runtime,
    Site,
    Unbound,
)
from pytest_windtunnel.analysis.users_modules import UsersModules
from pytest_windtunnel.analysis.value_walker import class_of
from pytest_windtunnel.analysis.values import (
    NONE,
    RETURNS_OWNER,
    TEXT,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    Doubt,
    Function,
    FunctionNode,
    KnownDict,
    KnownList,
    Made,
    Method,
    Named,
    Role,
    Scope,
    Vague,
    Value,
    VersionValue,
    flattened,
    is_class,
    is_scalar,
    marked,
    only,
    texts,
)
from pytest_windtunnel.analysis.variable_walker import VariableWalker
from pytest_windtunnel.compat import context, library, operators, rendering, timetables
from pytest_windtunnel.compat.context import RETURN_KEY, Absence
from pytest_windtunnel.compat.dag_protocols import Dag, Operator

_XCOM_METHODS = ("xcom_pull", "xcom_push")
# The methods of an operator, or of a function under `@task`, that do not run it.
_SETTING_UP = ("partial", "override", "set_upstream", "set_downstream")
_EXPANDING = ("expand", "expand_kwargs")
# A dict that has these keys is the whole context, and not a part that was picked for a function.
_KEYS_OF_WHOLE_CONTEXT = {"macros", "conn", "outlets"}
_FORMAT_FIELD = re.compile(r"\{\{|\{([A-Za-z_]\w*)")
# The name of an attribute or a function that may render a template.
_RENDERS = re.compile(r"(?i).*(render|template(?!s_dict)).*|from_string|format|replace|sub")
_DEEPEST_ARGUMENT = 4


@dataclass
class Invocation:
    """What Airflow calls a function with, and the body that gathers what the function does."""

    body: Body
    dag: Dag
    # None for a callback, which may serve many tasks.
    task: Operator | None
    context: KnownDict
    # The text of each Variable that the export files hold.
    exports: Mapping[str, str]
    trusts_conditions: bool = True


@dataclass(eq=False)
class _NoneForKey:
    """The None that the code gets in place of a key that the context lacks. Only a use of it is an event."""

    key: str


class TaskWalker(VariableWalker):
    """Walks one function of a task or a callback, and adds its events to the invocation's body.

    Start it with `call`. Then `finish` adds what can be told only at the end.
    """

    def __init__(self, modules: UsersModules, invocation: Invocation, start: Site) -> None:
        super().__init__(modules, start, invocation.body, invocation.exports)
        self.trusts_conditions = invocation.trusts_conditions
        self._dag = invocation.dag
        self._task = invocation.task
        self._context = invocation.context
        # The operators that were built, and that nothing has touched yet.
        self._idle: dict[object, IdleOperator] = {}
        self._may_run_any_operator = False
        # For each helper's `**kwargs`, the keys that are still unread.
        self._unread_keywords: dict[KnownDict, set[str]] = {}
        self._escaped_functions: set[Function] = set()
        # The containers whose members are escaping just now. One may hold itself.
        self._escaping_containers: set[KnownList | KnownDict] = set()
        self._is_call_indirect = False

    def finish(self) -> None:
        super().finish()
        if not self._may_run_any_operator:
            self.body.events += self._idle.values()
        # If no call was followed, the function was a library's.
        if not self.is_complete or not self.calls:
            self.body.pushes.is_open = True

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        self.body.give_up(reason)

    def _is_task(self, thing: object) -> bool:
        return thing is self._task and thing is not None

    # Text and imports.

    def value(self, node: ast.expr) -> Value:
        value = super().value(node)
        text = value[0]
        if type(text) is str and "{{" in text:
            self.note(Braces(self.site, text))
        return value

    def run_Import(self, node: ast.Import | ast.ImportFrom) -> bool:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                self.note(Import(self.site, imported_module(node, self.scope), alias.name))
            else:
                self.note(Import(self.site, alias.name))
        return super().run_Import(node)

    run_ImportFrom = run_Import

    # The None that stands for an absent key.

    def plain_truth(self, value: Value) -> bool | None:
        return super().plain_truth(_with_plain_none(value))

    def compare(self, kind: ast.cmpop, left: Value, right: Value) -> Value:
        return super().compare(kind, _with_plain_none(left), right)

    def use(self, value: Value, *, needed: bool) -> None:
        thing = only(value)
        if type(thing) is _NoneForKey:
            self.note(AbsentKey(self.site, thing.key, raises=needed))

    # Keys of the context, of the params and of a helper's `**kwargs`.

    def item(self, owner: object, key: Value) -> Value:
        name = only(key)
        if type(owner) is KnownDict and type(name) is str:
            self._read_keyword(owner, name, raises=True)
            if owner.role is Role.CONTEXT:
                self._read_context_key(owner, name)
            elif owner.role is Role.PARAMS:
                self._read_param(owner, name)
        return super().item(owner, key)

    def check_key(self, owner: dict[object, object] | KnownDict, key: object) -> None:
        # A helper's `**kwargs` has an event of its own.
        if not isinstance(owner, KnownDict) or owner not in self._unread_keywords:
            super().check_key(owner, key)

    def _read_keyword(self, kwargs: KnownDict, key: str, *, raises: bool) -> None:
        unread = self._unread_keywords.get(kwargs)
        if unread is None:
            return
        unread.discard(key)
        if _lacks(kwargs, key):
            self.note(AbsentKeyword(self.site, key, raises, unread))

    def _read_context_key(self, given: KnownDict, key: str) -> None:
        self.body.keys_read.add(key)
        if not _lacks(given, key):
            return
        # A callback gets the context after the task, which may have added any name of its own.
        if self._task or context.absence(key) is not Absence.UNKNOWN:
            self.note(AbsentKey(self.site, key, raises=True))

    def _read_param(self, params: KnownDict, name: str) -> None:
        self.body.params_read.add(name)
        if _lacks(params, name):
            declared = sorted(map(str, params.items))
            self.note(AbsentParam(self.site, name, declared))

    def _get_or_pop(self, owner: KnownDict, method: Method, arguments: Arguments) -> Value:
        key = only(arguments.first)
        has_default = len(arguments.positional) > 1
        if type(key) is str:
            self._read_keyword(owner, key, raises=method.name == "pop" and not has_default)
        if owner.role is Role.PARAMS:
            if type(key) is str:
                self.body.params_read.add(key)
            # A run's conf may give any param.
            return UNKNOWN
        if owner.role is Role.CONTEXT and type(key) is str:
            self.body.keys_read.add(key)
            if _lacks(owner, key) and not has_default:
                if method.name == "pop":
                    return self.item(owner, (key,))
                return self._get_absent_key(key)
        return super().call(method, arguments)

    def _get_absent_key(self, key: str) -> Value:
        """The result of `context.get(key)` for a key that is not there."""
        if context.absence(key) is not Absence.UNKNOWN:
            return (_NoneForKey(key),)
        if self._task:
            return NONE
        return UNKNOWN

    # Attributes.

    def attribute(self, owner: object, name: str) -> Value:
        self._note_attribute_name(name)
        if owner is Vague.ANYTHING:
            # The walk may have lost track of which operator, or which task instance, this is.
            if name in ("execute", "poke"):
                self._may_run_any_operator = True
            if name == "xcom_push":
                self.body.pushes.is_open = True
            return UNKNOWN
        if type(owner) is _NoneForKey:
            self.use((owner,), needed=True)
            return UNKNOWN
        if self._has_known_attributes(owner) and not self.has_set(owner, name):
            self.note(AttributeRead(self.site, owner, name))
        if name in _XCOM_METHODS and (owner is Runtime.TI or self._is_task(owner)):
            return (Method(owner, name),)
        if name == "xcom_push":
            self.body.pushes.is_open = True
        if type(owner) is KnownDict and owner.role and self._is_no_method_of_context(name):
            error = AttributeError(f"'dict' object has no attribute {name!r}")
            self.refuse(error, (owner,))
        if type(owner) is Runtime:
            return self._runtime_attribute(owner, name)
        return self._setup_method(owner, name) or self._other_attribute(owner, name)

    def _note_attribute_name(self, name: str) -> None:
        if not self.body.renders and name.islower() and _sounds_like_rendering(name):
            self.body.renders = True
        # Code that reaches for the task's arguments may change them.
        if name in ("op_args", "op_kwargs"):
            self._context.is_open = True

    def _is_no_method_of_context(self, name: str) -> bool:
        """Whether neither the context nor its params have it. Only a template reads their keys with a dot."""
        is_there = hasattr(dict, name) or hasattr(type(self._dag.params), name)
        return not is_there and not name.startswith("_") and not self.was_asked_for(name)

    def _has_known_attributes(self, owner: object) -> bool:
        kind = type(owner)
        return kind in (Runtime, Named, Scope) or issubclass(kind, (ModuleType, type)) or owner is self._dag

    def _runtime_attribute(self, owner: Runtime, name: str) -> Value:
        if owner is Runtime.RUN and name in context.DATE_KEYS and timetables.undated_runs(self._dag) == "all":
            return (_NoneForKey(name),)
        if name == "dag_id":
            return (self._dag.dag_id,)
        if name == "task_id" and self._task:
            return (self._task.task_id,)
        return UNKNOWN

    def _is_idle(self, thing: object) -> bool:
        return type(thing) is Made and thing in self._idle

    def _setup_method(self, owner: object, name: str) -> Value | None:
        """The attribute, if it is a method that only sets an operator up and so leaves it idle."""
        if name not in _SETTING_UP and name not in _EXPANDING:
            return None
        if self._is_idle(owner):
            return (Method(owner, RETURNS_OWNER),)
        if is_live_task_function(owner):
            # Expanding a function under `@task` is as good as calling it.
            if name in _EXPANDING:
                return (owner,)
            return (Method(owner, RETURNS_OWNER),)
        if name == "partial" and _operator_name(owner):
            return (owner,)
        return None

    def _other_attribute(self, owner: object, name: str) -> Value:
        if self._is_idle(owner) and name != "task_id":
            del self._idle[owner]
        value = super().attribute(owner, name)
        task = self._task
        if task and owner is task and name in task.template_fields and not self.has_set(task, name):
            return marked(rendered(only(value), task), type(value))
        return value

    # Calls.

    def eval_Call(self, node: ast.Call) -> Value:
        self.modules.walked_calls.add(node)
        was_indirect = self._is_call_indirect
        self._is_call_indirect = self.doubt.conditional and self._may_be_chosen_to_fit(node)
        result = super().eval_Call(node)
        self._is_call_indirect = was_indirect
        return result

    def arguments_of(self, call: ast.Call, callees: Value) -> Arguments:
        arguments = super().arguments_of(call, callees)
        # An attribute that some path has set to a function may hold another by now.
        if len(callees) > 1 and any(type(callee) is Vague for callee in callees):
            self._is_call_indirect = True
        return arguments

    def _may_be_chosen_to_fit(self, call: ast.Call) -> bool:
        """Whether the call spreads its arguments, or its callee is in a variable or in a closure."""
        for argument in call.args:
            if type(argument) is ast.Starred:
                return True
        for keyword in call.keywords:
            if keyword.arg is None:
                return True
        if type(call.func) is not ast.Name:
            return False
        name = call.func.id
        closure = self.scope.parent
        if closure and closure.parent and name in closure.live:
            return True
        variable = self.scope.names.get(name)
        return variable is not None and type(variable[0]) is not Named

    def call(self, callee: object, arguments: Arguments) -> Value:
        if type(callee) is Method:
            return self._call_method(callee, arguments)
        if callee is Vague.ANYTHING:
            return self.pass_out(callee, arguments)
        self.note(Call(self.site, callee, arguments, self._is_call_indirect))
        if callee is isinstance:
            return self._call_isinstance(arguments)
        # The call is the fault, and not each use of what it gives.
        if is_class(callee) and library.is_session(callee):
            return UNKNOWN
        name = library.name_of(callee)
        if name == "get_current_context":
            return (self._context,)
        if name in ("chain", "chain_linear", "cross_downstream"):
            # They only order their operators, which so stay idle.
            return NONE
        # A Dag that is built here may be run here, with all its operators.
        if operators.is_dag_class(callee) or library.dag_function(callee):
            self._may_run_any_operator = True
        result = self._build_operator(callee, arguments) or super().call(callee, arguments)
        if self.is_complete and type(result[0]) is Made and self._has_unseen_methods(result[0]):
            self.is_complete = False
        return result

    def _call_isinstance(self, arguments: Arguments) -> Value:
        thing = only(arguments.first)
        if type(thing) is Runtime:
            # Code for both Airflow 2 and 3 tells them apart in this way.
            classes = flattened(arguments.get(1, "", UNKNOWN))
            if all(map(is_class, classes)):
                bases = context.object_class(thing.value).__mro__
                return (any(cls in bases for cls in classes),)
            return VersionValue(UNKNOWN)
        return super().call(isinstance, arguments)

    def _build_operator(self, callee: object, arguments: Arguments) -> Value | None:
        """The result of a call that builds an operator, which is idle until the code touches it."""
        operator = _operator_name(callee)
        if operator:
            made = Made(callee, arguments)
            self._idle[made] = IdleOperator(self.site, operator, is_function=False)
            self.body.renders = True
            return (made,)
        function = _task_function_name(callee)
        if function:
            # The call gives only a reference to the output, so nothing can touch this operator.
            self._idle[object()] = IdleOperator(self.site, function, is_function=True)
            return UNKNOWN
        return None

    def _call_method(self, method: Method, arguments: Arguments) -> Value:
        owner = method.owner
        if method.name in _XCOM_METHODS:
            self._call_xcom_method(method, arguments)
            return UNKNOWN
        if type(owner) is KnownDict and method.name in ("get", "pop"):
            return self._get_or_pop(owner, method, arguments)
        # `text.format(**context)` reads each key that the text names.
        if type(owner) is str and method.name == "format" and arguments.named.role:
            for key in _FORMAT_FIELD.findall(owner):
                if key:
                    self.item(arguments.named, (key,))
        return super().call(method, arguments)

    def _call_xcom_method(self, method: Method, arguments: Arguments) -> None:
        if method.owner is Runtime.TI:
            real = context.instance_method(method.name)
            self.note(Call(self.site, real, arguments.after((Runtime.TI,))))
        else:
            # An operator's own methods take the context first.
            arguments = replace(arguments, positional=arguments.positional[1:])
        if method.name == "xcom_push":
            self._push(arguments)
        else:
            self._pull(arguments)

    def _push(self, arguments: Arguments) -> None:
        keys = texts(arguments.get(0, "key", UNKNOWN))
        self.body.pushes.keys.update(keys)
        if not keys:
            self.body.pushes.is_open = True

    def _pull(self, arguments: Arguments) -> None:
        dag_id = only(arguments.get(1, "dag_id", NONE))
        if dag_id is not None and type(dag_id) is not str:
            return
        key = only(arguments.get(2, "key", (RETURN_KEY,)))
        if type(key) is not str:
            key = None
        keywords = arguments.named.items
        prior_dates = only(arguments.get(3, "include_prior_dates", (False,)))
        is_of_other_runs = prior_dates is not False or "run_id" in keywords
        has_default = "default" in keywords
        for source in _sources_of_pull(arguments.get(0, "task_ids", NONE)):
            self.note(Pull(self.site, source, dag_id, key, is_of_other_runs, has_default))

    def pass_out(self, callee: object, arguments: Arguments) -> Value:
        if self._may_render(callee, arguments):
            self.body.renders = True
        for value in (*arguments.positional, *arguments.named.items.values()):
            if value is not UNKNOWN:
                self.use(value, needed=False)
        if _may_fetch_context(callee):
            self.is_complete = False
        # Printing or logging a thing neither changes nor runs it.
        if callee is print or (type(callee) is FunctionType and callee.__module__ in ("logging", "pprint")):
            return NONE
        return super().pass_out(callee, arguments)

    def _may_render(self, callee: object, arguments: Arguments) -> bool:
        for value in arguments.positional:
            # Whatever gets the context can render, as a notifier does.
            if value[0] is self._context and callee is not print:
                return True
        if type(callee) is FunctionType or is_class(callee):
            return _sounds_like_rendering(callee.__name__)
        return False

    # The parameters of the user's functions.

    def enter(self, function: Function, arguments: Arguments, live: FunctionType | None) -> Value:
        named = arguments.named
        gets_whole_context = named.role is Role.CONTEXT and named.items.keys() >= _KEYS_OF_WHOLE_CONTEXT
        if gets_whole_context and not function.node.args.kwarg:
            self._note_unbound(f"the whole context is passed on to {function.name}(), which has no **kwargs")
        return super().enter(function, arguments, live)

    def bind_parameters(
        self, node: FunctionNode, given: Arguments, live: FunctionType | None
    ) -> dict[str, Value]:
        bound = super().bind_parameters(node, given, live)
        is_helper = bool(self.callers)
        if is_helper and node.args.kwarg and not given.named.role:
            kwargs = only(bound[node.args.kwarg.arg])
            assert type(kwargs) is KnownDict
            self._unread_keywords[kwargs] = set(kwargs.items)
        return bound

    def omitted(self, name: str, default: Value | None, given: Arguments, live: FunctionType | None) -> Value:
        if default:
            default = super().omitted(name, default, given, live)
        if given.named.role is not Role.CONTEXT:
            return default or UNKNOWN
        absence = context.absence(name)
        if default is None:
            problem = f"missing a required argument: {name!r}"
            if live:
                problem = f"{live.__name__}() is {problem}"
            self._note_unbound(problem, name, absence)
            return UNKNOWN
        # A parameter such as `execution_date=None` was written for the context to fill.
        if default[0] is None and absence is not Absence.UNKNOWN:
            if name in self._context.items:
                return NONE
            return (_NoneForKey(name),)
        return default

    def _note_unbound(self, problem: str, key: str = "", absence: Absence = Absence.UNKNOWN) -> None:
        # A wrapper often looks at its function, and then chooses how to call it.
        if not self.doubt.conditional:
            self.note(Unbound(self.site, problem, key, absence))

    # Values that go where they cannot be followed.

    def entered(self, manager: Value, node: ast.expr) -> Value:
        # Its `__exit__` may push, if it is not followed or is followed only in part.
        if not all(map(_is_of_standard_library, manager)):
            self.is_complete = False
        return super().entered(manager, node)

    def _has_unseen_methods(self, thing: object) -> bool:
        """Whether it is of a class of the user's whose methods Python may call by itself, as it does `__iter__`."""
        cls: object = class_of(thing)
        if type(thing) is Made:
            cls = thing.maker
        if type(cls) is Class:
            return True
        if not is_class(cls) or not self.is_users_class(cls):
            return False
        for base in cls.__mro__:
            for name, member in vars(base).items():
                if name.startswith("__") and name != "__init__" and self.is_users_function(member):
                    return True
        return False

    def _is_users_code(self, thing: object) -> bool:
        """Whether it is one of the user's modules or classes, or an instance, whose functions others can call."""
        if type(thing) is Scope:
            return True
        if issubclass(type(thing), ModuleType):
            return self.program.users_module(vars(thing).get("__name__", "")) is not None
        if type(thing) is Made:
            return self.is_users_class(thing.maker)
        return self.is_users_class(thing) or self.is_users_class(type(thing))

    def escape(self, value: Value) -> None:
        super().escape(value)
        for thing in value:
            if type(thing) is Vague or is_scalar(thing):
                continue
            if thing is Runtime.TI or self._is_task(thing):
                self.body.pushes.is_open = True
            elif type(thing) is Made:
                self._idle.pop(thing, None)
                if self._is_users_code(thing):
                    self.is_complete = False
            elif type(thing) is Function:
                self._escape_function(thing)
            elif type(thing) is KnownList or type(thing) is KnownDict:
                self._escape_container(thing)
            elif type(thing) is Bound or type(thing) is Method:
                self.is_complete = False
                self.escape((thing.owner,))
            elif type(thing) is FunctionType and thing.__code__.co_filename in self.program.user_code:
                self.is_complete = False
            elif self.is_complete:
                self.is_complete = not self._is_users_code(thing)

    def _escape_function(self, function: Function) -> None:
        """Walks a function that was handed on, since it may be called and then run an operator or push a value."""
        if function in self._escaped_functions:
            return
        self._escaped_functions.add(function)
        with self.doubting(Doubt(handed_on=True)):
            self.enter(function, Arguments(is_open=True), None)

    def _escape_container(self, container: KnownList | KnownDict) -> None:
        if container in self._escaping_containers:
            return
        self._escaping_containers.add(container)
        if isinstance(container, KnownList):
            values = container.items
        else:
            values = list(container.items.values())
            if container.role or container in self._unread_keywords:
                container.is_open = True
        for value in values:
            self.escape(value)
        # It may be filled anew, and then escape again.
        self._escaping_containers.discard(container)


def rendered(value: object, task: Operator, depth: int = 0) -> Value:
    """What is known of a task's templated argument once Airflow has rendered it."""
    if type(value) is str:
        if "{" not in value and not value.endswith(tuple(task.template_ext)):
            return (value,)
        if rendering.is_native(task):
            return UNKNOWN
        return TEXT
    if is_scalar(value) or type(value) is FunctionType or is_pure_class(type(value)):
        return (value,)
    if depth >= _DEEPEST_ARGUMENT:
        return UNKNOWN
    if type(value) is list or type(value) is tuple:
        return (KnownList([rendered(member, task, depth + 1) for member in value], kind=type(value)),)
    if type(value) is dict:
        return (KnownDict({key: rendered(member, task, depth + 1) for key, member in value.items()}),)
    return UNKNOWN


@functools.cache
def _sounds_like_rendering(name: str) -> bool:
    return bool(_RENDERS.fullmatch(name))


def _is_of_standard_library(manager: object) -> bool:
    """Whether a context manager is known to be Python's own. An open file is."""
    if type(manager) is Made:
        manager = manager.maker
    return full_name(manager).partition(".")[0] in sys.stdlib_module_names


def _may_fetch_context(callee: object) -> bool:
    """Whether it is a function of a library, other than Airflow, that can get at the context by itself."""
    if type(callee) is not FunctionType or library.name_of(callee):
        return False
    return "get_current_context" in callee.__globals__ or "get_current_context" in callee.__code__.co_names


def _lacks(known: KnownDict, key: str) -> bool:
    return key not in known.items and not known.is_open


def _with_plain_none(value: Value) -> Value:
    if value is UNKNOWN:
        return value
    choices = []
    for choice in value:
        if type(choice) is _NoneForKey:
            choice = None
        choices.append(choice)
    return marked(tuple(choices), type(value))


def _sources_of_pull(task_ids: Value) -> list[str | None]:
    """The known ids among a pull's `task_ids`, or one None if it is given none."""
    if only(task_ids) is None:
        return [None]
    return [name for name in flattened(task_ids) if type(name) is str and name]


def _operator_name(thing: object) -> str | None:
    """The name of an operator's class. None for anything else."""
    if type(thing) is Named:
        if thing.name.startswith("airflow.") and thing.name.endswith(("Operator", "Sensor")):
            return thing.name.rpartition(".")[2]
    elif is_class(thing) and operators.is_operator_class(thing):
        return thing.__name__
    return None


def _task_function_name(thing: object) -> str | None:
    """The name of a function under `@task`. None for anything else."""
    if is_live_task_function(thing):
        return getattr(thing.function, "__name__", "task")  # type: ignore[attr-defined]
    if type(thing) is Function:
        for decorator in thing.decorators:
            if type(decorator) is Made:
                decorator = decorator.maker
            if library.is_task_decorator(decorator):
                return thing.name
    return None
