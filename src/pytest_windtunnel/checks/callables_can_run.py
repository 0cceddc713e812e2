"""The functions of tasks, and callbacks, can be called and can do their work."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import datetime
import dis
import inspect
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import CodeType, FunctionType
from typing import Any

from pytest_windtunnel.analysis import task_code
from pytest_windtunnel.analysis.sample_run import sample_runs
from pytest_windtunnel.analysis.task_code import Runtime, Site, TaskCode, live_program
from pytest_windtunnel.analysis.values import Function, Named
from pytest_windtunnel.checks.resolution import Fault, is_about_imports, resolve
from pytest_windtunnel.checks.shared import upgrade_advice, wording
from pytest_windtunnel.compat import context, library, operators
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding

_ISOLATED = ("_BasePythonVirtualenvOperator", "_DockerDecoratedOperator", "_KubernetesDecoratedOperator")
_PASSED = {1: "the context", 2: "the context and the result", 5: "five arguments"}


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Any, task: Any) -> Iterator[Finding]:
    is_isolated = bool(task) and operators.is_a(task, *_ISOLATED)
    if is_isolated:
        yield from (_finding(file, dag, task, *outer) for outer in _outer_names(file, task))
    if task:
        yield from _environment(file, dag, task)
    events = file.shared(TaskCode).of(task or dag).events
    # Code that changes where imports look may find anything there.
    moves_path = any(
        type(at) is task_code.AttributeRead and at.owner is sys and at.name == "path" for at in events
    )
    told = set()
    for event in events:
        site = event.site
        # Another interpreter may have another Airflow, or none.
        if is_isolated and site.argument == "python_callable" and not isinstance(event, task_code.Unbound):
            continue
        if not (fault := _judge(file, event, dag)) and not (moves_path and is_about_imports(event)):
            fault = resolve(file, event)
            # An executor's settings may give the task another image, with other libraries.
            if fault and (
                site.doubt.handed_on or (task and task.executor_config and is_about_imports(event))
            ):
                fault = fault._replace(is_warning=True)
        # One wrong word makes each use of it fail.
        if (
            fault
            and (key := (site.function, fault.word or fault)) not in told
            and not file.is_placeholder(fault.absent)
        ):
            told.add(key)
            finding = _finding(file, dag, task, site, fault)
            yield file.unless_guessed(finding, "members") if fault.absent else finding


def _finding(file: ParsedFile, dag: Any, task: Any, site: Site, fault: Fault) -> Finding:
    place = file.place(task or dag, site.places)
    role = f"as {site.argument} of" if site.is_callback else "in"
    message = f"{site.function}() {role} {wording.subject_of(dag, task)} {fault.problem}"
    return Finding(
        place,
        message,
        fault.fix,
        fault.is_warning,
        cause=f"{place.via or place} {fault.problem}",
        subject=wording.names_of(dag, task, site.function, fault.word or fault.absent),
    )


def _judge(file: ParsedFile, event: task_code.Event, dag: Any) -> Fault | None:
    """What Airflow does not give a task, or does not let it do."""
    site = event.site
    # An operator that never runs raises nothing, so a handler does not make it right.
    if isinstance(event, task_code.IdleOperator) and site.is_reached:
        return _idle_operator(event)
    if not site.is_reached or site.doubt.caught:
        return None
    match event:
        case task_code.Unbound():
            return _unbound(event)
        case task_code.AbsentKey():
            return _absent_key(event)
        case task_code.AbsentParam(name=name) if not site.doubt.conditional:
            fix = wording.suggestion(name, event.declared) + "Declare it in params, or read it with .get()."
            return Fault(f"reads the param {name!r}, which is not declared", fix, absent=name)
        case task_code.AttributeRead():
            return _attribute(file, event, dag)
        case task_code.Call() if library.ORM_IS_BLOCKED and (access := _database_access(event)):
            return _no_database(access)
        case task_code.Call() if AIRFLOW >= (3, 0):
            return _trigger(file, event.callee)
    return None


def _idle_operator(idle: task_code.IdleOperator) -> Fault:
    if idle.is_function:
        fix = f"Call it in the Dag's body, or call {idle.name}.function(...) to run its code here."
        return Fault(f"calls the task {idle.name}(), which builds an operator and runs nothing", fix)
    fix = "Make it a task of the Dag, use its hook, or call .execute(context) on it."
    return Fault(f"builds {idle.name}, and never executes it", fix)


def _unbound(call: task_code.Unbound) -> Fault:
    problem = f"cannot be called: {call.problem}"
    if call.count:
        return Fault(
            problem,
            f"Airflow passes it only {_PASSED[call.count]}. Bind anything else with functools.partial.",
        )
    if call.absence is not Absence.UNKNOWN:
        return Fault(f"{problem}, {call.absence.value}", upgrade_advice.replacement(call.key, call.absence))
    fix = f"It takes no {', '.join(map(repr, call.unused))}. " if call.unused else ""
    return Fault(
        problem, f"{fix}Make the function's parameters agree with op_args and op_kwargs.", absent=call.key
    )


def _absent_key(read: task_code.AbsentKey) -> Fault | None:
    absence, is_conditional = context.absence(read.key), read.site.doubt.conditional
    # A condition may ask what kind of run this is, and a None may be expected.
    if absence is Absence.UNDATED and (is_conditional or not read.raises):
        return None
    problem = f"{'reads' if read.raises else 'gets None for'} {read.key!r}, {absence.value}"
    if absence is Absence.UNKNOWN:
        fix = wording.suggestion(read.key, context.keys()) + "Pass it in op_kwargs, or read it from params."
        return Fault(problem, fix, is_conditional or not read.raises, absent=read.key)
    return Fault(problem, upgrade_advice.replacement(read.key, absence), not read.raises, word=read.key)


def _attribute(file: ParsedFile, read: task_code.AttributeRead, dag: Any) -> Fault | None:
    owner, name = read.owner, read.name
    role = owner.value if type(owner) is Runtime else "dag" if owner is dag else None
    run = file.shared(sample_runs)[dag.dag_id]
    if role and (members := run.members_lacking(role, name)):
        problem, fix = upgrade_advice.lack(name, run.class_name(role), members)
        return Fault(f"reads {role}.{name}, {problem}", fix, word=name)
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


def _no_database(name: str) -> Fault:
    fix = upgrade_advice.for_query(name, context.object_class("ti"))
    return Fault(f"uses {name}, but Airflow 3 gives it no access to the metadata database", fix)


def _trigger(file: ParsedFile, cls: Any) -> Fault | None:
    """Airflow 3's triggerer does not have the Dag folder on its path."""
    if not issubclass(type(cls), type) or "BaseTrigger" not in operators.lineage(cls):
        return None
    package = cls.__module__.partition(".")[0]
    is_own = (getattr(sys.modules.get(cls.__module__), "__file__", None) or "") in file.user_code
    if not is_own or package == "airflow" or PathFinder.find_spec(package, list(file.import_path)):
        return None
    fix = "Move the class to the plugins folder or to an installed package."
    return Fault(
        f"defers to {cls.__name__}, which the triggerer cannot import from the Dag folder",
        fix,
        True,
        word=cls.__name__,
    )


def _environment(file: ParsedFile, dag: Any, task: Any) -> Iterator[Finding]:
    """A process or a pod can be given only text."""
    if operators.overrides(operators.class_of(task), "get_env", "pre_execute"):
        return
    field = "env" if operators.is_a(task, "BashOperator") else "env_vars"
    is_pod = operators.is_a(task, "KubernetesPodOperator")
    for given in (
        operators.values_of(task, field)
        if is_pod or field == "env" or operators.is_a(task, _ISOLATED[0])
        else ()
    ):
        pairs = (
            [(getattr(at, "name", ""), getattr(at, "value", "")) for at in given]
            if type(given) is list
            else []
        )
        for name, value in given.items() if type(given) is dict else pairs:
            is_data = type(value) in (int, float, bool, list, dict, tuple) or isinstance(value, datetime.date)
            if (is_data or (value is None and not is_pod)) and not file.is_placeholder(name):
                kind = "None" if value is None else f"of type {type(value).__name__}"
                finding = Finding(
                    file.origin(task),
                    f"{field}[{name!r}] of {wording.subject_of(dag, task)} is {kind}, not text",
                    "An environment holds only text. Quote it, or pass it through str().",
                    # None may come from a variable that only production sets.
                    warning=value is None,
                    subject=wording.names_of(dag, task, str(name)),
                )
                yield file.unless_guessed(finding, "value")


def _outer_names(file: ParsedFile, task: Any) -> Iterator[tuple[Site, Fault]]:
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
                    Fault(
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
