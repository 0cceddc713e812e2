"""The functions of tasks, and callbacks, can be called and can do their work."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from pytest_windtunnel.analysis import task_code
from pytest_windtunnel.analysis.task_code import Runtime, Site, TaskCode, live_program
from pytest_windtunnel.analysis.values import Function, Named
from pytest_windtunnel.checks import wording
from pytest_windtunnel.compat import context, library, operators
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding

_ISOLATED = ("_BasePythonVirtualenvOperator", "_DockerDecoratedOperator", "_KubernetesDecoratedOperator")
_PASSED = {1: "the context", 2: "the context and the result", 5: "five arguments"}
_NO_ORM = "Use the methods of `ti`, such as get_dr_count and get_task_states, or the REST API."


class _Fault(NamedTuple):
    # What follows the names of the function and the task.
    problem: str
    fix: str
    is_warning: bool = False
    # The key or the param that is missing, which a placeholder may have kept out.
    absent: str = ""


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Any, task: Any) -> Iterator[Finding]:
    is_isolated = bool(task) and operators.is_a(task, *_ISOLATED)
    if is_isolated:
        yield from (_finding(file, dag, task, *outer) for outer in _outer_names(file, task))
    for event in file.shared(TaskCode).of(task or dag).events:
        # Another interpreter may have another Airflow, or none.
        is_elsewhere = is_isolated and event.site.argument == "python_callable"
        if is_elsewhere and not isinstance(event, task_code.Unbound):
            continue
        if (fault := _judge(event, dag)) and not file.is_placeholder(fault.absent):
            finding = _finding(file, dag, task, event.site, fault)
            yield file.unless_guessed(finding, "members") if fault.absent else finding


def _finding(file: ParsedFile, dag: Any, task: Any, site: Site, fault: _Fault) -> Finding:
    place = file.place(task or dag, site.places)
    role = f"as {site.argument} of" if site.is_callback else "in"
    message = f"{site.function}() {role} {wording.subject_of(dag, task)} {fault.problem}"
    return Finding(place, message, fault.fix, fault.is_warning, cause=f"{place.via or place} {fault.problem}")


def _judge(event: task_code.Event, dag: Any) -> _Fault | None:
    site = event.site
    # An operator that never runs raises nothing, so a handler does not make it right.
    if isinstance(event, task_code.IdleOperator) and not site.doubt.muted:
        return _idle_operator(event)
    if not site.would_raise:
        return None
    match event:
        case task_code.Unbound():
            return _unbound(event)
        case task_code.AbsentKey():
            return _absent_key(event)
        case task_code.AbsentParam(name=name) if not site.doubt.conditional:
            fix = wording.suggestion(name, event.declared) + "Declare it in params, or read it with .get()."
            return _Fault(f"reads the param {name!r}, which is not declared", fix, absent=name)
        case task_code.AttributeRead():
            return _attribute(event, dag)
        case task_code.Call() if library.ORM_IS_BLOCKED and (access := _database_access(event)):
            return _no_database(access)
    return None


def _idle_operator(idle: task_code.IdleOperator) -> _Fault:
    if idle.is_function:
        fix = f"Call it in the Dag's body, or call {idle.name}.function(...) to run its code here."
        return _Fault(f"calls the task {idle.name}(), which builds an operator and runs nothing", fix)
    fix = "Make it a task of the Dag, use its hook, or call .execute(context) on it."
    return _Fault(f"builds {idle.name}, and never executes it", fix)


def _unbound(call: task_code.Unbound) -> _Fault:
    problem = f"cannot be called: {call.problem}"
    if call.count:
        return _Fault(
            problem,
            f"Airflow passes it only {_PASSED[call.count]}. Bind anything else with functools.partial.",
        )
    if call.absence is not Absence.UNKNOWN:
        return _Fault(f"{problem}, {call.absence.value}", wording.replacement(call.key, call.absence))
    fix = f"It takes no {', '.join(map(repr, call.unused))}. " if call.unused else ""
    return _Fault(
        problem, f"{fix}Make the function's parameters agree with op_args and op_kwargs.", absent=call.key
    )


def _absent_key(read: task_code.AbsentKey) -> _Fault | None:
    absence, is_conditional = context.absence(read.key), read.site.doubt.conditional
    # A condition may ask what kind of run this is, and a None may be expected.
    if absence is Absence.UNDATED and (is_conditional or not read.raises):
        return None
    problem = f"{'reads' if read.raises else 'gets None for'} {read.key!r}, {absence.value}"
    if absence is Absence.UNKNOWN:
        fix = "Pass it in op_kwargs, or read it from params."
        return _Fault(problem, fix, is_conditional or not read.raises, absent=read.key)
    return _Fault(problem, wording.replacement(read.key, absence), not read.raises)


def _attribute(read: task_code.AttributeRead, dag: Any) -> _Fault | None:
    owner, name = read.owner, read.name
    role = owner.value if type(owner) is Runtime else "dag" if owner is dag else None
    if role and context.lacks(role, name, dag):
        return _Fault(f"reads {role}.{name}, which Airflow 3 removed", wording.replacement(name))
    is_engine = library.is_engine(owner, name) or (type(owner) is Named and owner.name == library.ENGINE)
    return _no_database("settings.engine") if is_engine and library.ORM_IS_BLOCKED else None


def _database_access(call: task_code.Call) -> str | None:
    callee, arguments = call.callee, call.arguments
    if type(callee) is Function:
        is_wrapped = "provide_session" in map(library.name_of, callee.decorators)
        return getattr(callee.node, "name", None) if is_wrapped else None
    if arguments.is_open or arguments.named.is_open:
        return None
    return library.database_access(callee, len(arguments.positional), arguments.named.items)


def _no_database(name: str) -> _Fault:
    return _Fault(f"uses {name}, but Airflow 3 gives it no access to the metadata database", _NO_ORM)


def _outer_names(file: ParsedFile, task: Any) -> Iterator[tuple[Site, _Fault]]:
    """Only the function's own source is sent, so compiling that alone shows which names it will lack."""
    if operators.overrides(operators.class_of(task), "get_python_source"):
        return
    for live in operators.values_of(task, "python_callable"):
        function = (
            file.shared(live_program).function(inspect.unwrap(live)) if type(live) is FunctionType else None
        )
        if not function or isinstance(function.node, ast.Lambda):
            continue
        node = copy.copy(function.node)
        node.decorator_list = []
        try:
            code = compile(
                ast.Module([node], []), "<isolated>", "exec", __future__.annotations.compiler_flag, True
            )
        except SyntaxError:
            continue
        steps = list(_steps(code))
        known = {*vars(builtins), *library.script_globals(), "__file__", "__annotations__"}
        known |= {step.argval for step, _ in steps if step.opname in ("STORE_GLOBAL", "STORE_NAME")}
        for step, line in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval not in known:
                known.add(step.argval)
                yield (
                    Site(live.__name__, "python_callable", ((function.scope.path, line),)),
                    _Fault(
                        f"uses {step.argval!r} from outside, but only its own source goes to the other interpreter",
                        "Import or define it inside the function, or pass it as an argument.",
                    ),
                )


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    """Each instruction of the code and of the functions within it, and its line."""
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for step in dis.get_instructions(code):
        yield step, (line := starts.get(step.offset) or line)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _steps(constant)
