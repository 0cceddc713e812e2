"""The functions of tasks, and callbacks, can be called and can do their work."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import datetime
import dis
import functools
import inspect
import sys
from abc import ABCMeta
from collections.abc import Iterator
from dataclasses import replace
from importlib.machinery import PathFinder
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_windtunnel.analysis import task_code
from pytest_windtunnel.analysis.libraries import Absent, Libraries
from pytest_windtunnel.analysis.program import module_name
from pytest_windtunnel.analysis.sample_run import sample_runs
from pytest_windtunnel.analysis.task_code import Runtime, Site, TaskCode, live_program
from pytest_windtunnel.analysis.values import Arguments, Function, Named, Scope
from pytest_windtunnel.checks import wording
from pytest_windtunnel.compat import context, library, operators, patching
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.version import AIRFLOW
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
    # The wrong word, if `absent` does not hold it.
    word: str = ""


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
        if not (fault := _judge(file, event, dag)) and not (moves_path and _is_about_imports(event)):
            fault = _resolve(file, event)
            # An executor's settings may give the task another image, with other libraries.
            if fault and (
                site.doubt.handed_on or (task and task.executor_config and _is_about_imports(event))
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


def _finding(file: ParsedFile, dag: Any, task: Any, site: Site, fault: _Fault) -> Finding:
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


def _judge(file: ParsedFile, event: task_code.Event, dag: Any) -> _Fault | None:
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
            return _Fault(f"reads the param {name!r}, which is not declared", fix, absent=name)
        case task_code.AttributeRead():
            return _attribute(file, event, dag)
        case task_code.Call() if library.ORM_IS_BLOCKED and (access := _database_access(event)):
            return _no_database(access)
        case task_code.Call() if AIRFLOW >= (3, 0):
            return _trigger(file, event.callee)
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
        fix = wording.suggestion(read.key, context.keys()) + "Pass it in op_kwargs, or read it from params."
        return _Fault(problem, fix, is_conditional or not read.raises, absent=read.key)
    return _Fault(problem, wording.replacement(read.key, absence), not read.raises, word=read.key)


def _attribute(file: ParsedFile, read: task_code.AttributeRead, dag: Any) -> _Fault | None:
    owner, name = read.owner, read.name
    role = owner.value if type(owner) is Runtime else "dag" if owner is dag else None
    run = file.shared(sample_runs)[dag.dag_id]
    if role and (members := run.members_lacking(role, name)):
        problem, fix = wording.lack(name, run.class_name(role), members)
        return _Fault(f"reads {role}.{name}, {problem}", fix, word=name)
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


def _trigger(file: ParsedFile, cls: Any) -> _Fault | None:
    """Airflow 3's triggerer does not have the Dag folder on its path."""
    if not issubclass(type(cls), type) or "BaseTrigger" not in operators.lineage(cls):
        return None
    package = cls.__module__.partition(".")[0]
    is_own = (getattr(sys.modules.get(cls.__module__), "__file__", None) or "") in file.user_code
    if not is_own or package == "airflow" or PathFinder.find_spec(package, list(file.import_path)):
        return None
    fix = "Move the class to the plugins folder or to an installed package."
    return _Fault(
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


def _is_about_imports(event: task_code.Event) -> bool:
    owner = getattr(event, "owner", None) or getattr(event, "callee", None)
    return isinstance(event, task_code.Import) or type(owner) is Named


def _resolve(file: ParsedFile, event: task_code.Event) -> _Fault | None:
    """What Python itself will refuse: a name, an import, an attribute or a call."""
    site, libraries = event.site, file.shared(Libraries)
    match event:
        case task_code.UndefinedName(name=name) if site.lets_through(NameError):
            near = "" if name in sys.stdlib_module_names else wording.suggestion(name, event.known)
            return _Fault(f"uses {name!r}, which is not defined", f"{near}Import or define it.", word=name)
        case task_code.Import(module=module, name=name) if module and site.lets_through(ImportError):
            absent = libraries.absence(module, is_module=True)
            absent = absent or (libraries.absence(f"{module}.{name}") if name not in ("", "*") else None)
            return _absent("imports", absent) if absent else None
        case task_code.AttributeRead(owner=owner, name=name) if site.lets_through(AttributeError):
            return _missing_attribute(file, owner, name)
        case task_code.AbsentKeyword() if site.lets_through(KeyError):
            return _absent_keyword(event)
        case task_code.Call() if site.places and site.lets_through(TypeError) and not event.is_indirect:
            return _misfit(file, event.callee, event.arguments)
    return None


def _absent_keyword(read: task_code.AbsentKeyword) -> _Fault | None:
    problem = f"has a helper read {read.key!r} from its **kwargs"
    if near := wording.nearest(read.key, read.unread, 0.65):
        fix = f"Did you mean {read.key!r}?"
        return _Fault(f"{problem}, but passes it {near!r}", fix, not read.raises, word=near)
    is_sure = read.raises and not (read.site.doubt.branched or read.site.doubt.caught)
    return (
        _Fault(f"{problem}, but does not pass it", "Add it to the call.", word=read.key) if is_sure else None
    )


def _absent(verb: str, absent: Absent) -> _Fault:
    near = wording.suggestion(absent.name, (name for name in absent.known if not name.startswith("__")))
    dotted = f"{absent.owner}.{absent.name}".lstrip(".")
    if absent.may_be_installed:
        fix = f"{near}If the workers have it, install it here too, so that its use can be checked."
        return _Fault(f"{verb} {dotted}, which is not installed", fix, True, word=absent.name)
    fix = f"{near}Use a name that the installed version has."
    return _Fault(f"{verb} {dotted}, but {absent.owner} has no {absent.name!r}", fix, word=absent.name)


def _missing_attribute(file: ParsedFile, owner: Any, name: str) -> _Fault | None:
    if issubclass(type(owner), type):
        # Other classes may gain attributes as the task runs, and a metaclass may make them up.
        package = owner.__module__.partition(".")[0]
        is_fixed = type(owner) in (type, ABCMeta) and (
            package == "airflow" or package in sys.stdlib_module_names
        )
        absent = (
            Absent(owner.__name__, name, tuple(dir(owner))) if is_fixed and not hasattr(owner, name) else None
        )
    elif isinstance(owner, ModuleType):
        is_there = name in vars(owner) or sys.modules.get(owner.__name__) is not owner
        absent = None if is_there else file.shared(Libraries).absence(f"{owner.__name__}.{name}")
    else:
        module = owner.name if type(owner) is Named else module_name(owner) if type(owner) is Scope else ""
        # A module that is not there is the import's finding.
        libraries = file.shared(Libraries)
        absent = libraries.absence(f"{module}.{name}") if module and not libraries.absence(module) else None
    return _absent("reads", absent) if absent else None


def _misfit(file: ParsedFile, callee: Any, arguments: Arguments) -> _Fault | None:
    """A call whose arguments do not fit its callee's real signature."""
    if type(callee) is Named:
        libraries = file.shared(Libraries)
        node = libraries.definition(callee.name)
        if isinstance(node, ast.ClassDef):
            init = (inner for inner in node.body if getattr(inner, "name", "") == "__init__")
            node, given = next(init, None), arguments.after(())
        else:
            given = arguments
        # The source says which calls are worth importing the library for.
        is_stdlib = callee.name.partition(".")[0] in sys.stdlib_module_names
        if not is_stdlib and not (
            isinstance(node, ast.FunctionDef) and _bind_problem(_signature_of(node), given)
        ):
            return None
        callee = libraries.load(callee.name)
    name, is_sure = getattr(callee, "__name__", ""), True
    if type(callee) is Function:
        name = getattr(callee.node, "name", "lambda")
        signature = None if callee.decorators else _signature_of(callee.node)
    elif issubclass(type(callee), type):
        return _misfit_of_class(file, callee, arguments)
    else:
        signature, is_sure = _live_signature(file, callee)
    if not is_sure:
        # A library's decorator may add arguments or take some for itself.
        arguments = replace(arguments, is_open=True)
    if not signature or not (problem := _bind_problem(signature, arguments)):
        return None
    word = problem.rpartition(" ")[2].strip("'") if problem.endswith("'") else name
    near = wording.suggestion(word, signature.parameters) if "unexpected" in problem else ""
    name = (
        callee.__qualname__.removesuffix(".__init__").rpartition(".")[2]
        if name == "__init__" and type(callee) is FunctionType
        else name
    )
    return _Fault(
        f"cannot call {name}(): {problem}",
        f"{near}It takes ({', '.join(signature.parameters)}).",
        not is_sure,
        word=word,
    )


def _misfit_of_class(file: ParsedFile, cls: type, arguments: Arguments) -> _Fault | None:
    init = inspect.getattr_static(cls, "__init__")
    if operators.definer(type(cls), "__call__") is type and type(init) is FunctionType:
        # The walk enters the constructor of the user's own class, and that call is judged.
        return (
            None if init.__code__.co_filename in file.user_code else _misfit(file, init, arguments.after(()))
        )
    if (
        cls.__module__ == "datetime"
        and arguments.named.items
        and not (arguments.is_open or arguments.named.is_open)
    ):
        # These have no signature, and making one does no harm.
        try:
            cls(*[1] * len(arguments.positional), **dict.fromkeys(arguments.named.items, 1))
        except (TypeError, ValueError) as error:
            if word := next(
                (
                    key
                    for key in arguments.named.items
                    if f"'{key}'" in str(error) and "keyword" in str(error)
                ),
                None,
            ):
                return _Fault(
                    f"cannot call {cls.__name__}(): it takes no {word!r}", "Correct the keyword.", word=word
                )
    return None


def _live_signature(file: ParsedFile, callee: Any) -> tuple[inspect.Signature | None, bool]:
    """With False if it is only that of the function within a library's decorator."""
    while type(callee).__module__ == patching.__name__ or getattr(callee, "__globals__", None) is vars(
        patching
    ):
        callee = callee.__wrapped__
    if type(callee) not in (FunctionType, BuiltinFunctionType) or "__signature__" in getattr(
        callee, "__dict__", ()
    ):
        return None, True
    if type(callee) is BuiltinFunctionType:
        return _builtin_signature(callee), True
    # The user's own decorator is followed into its function.
    is_hidden = hasattr(callee, "__wrapped__") and callee.__code__.co_filename not in file.user_code
    try:
        return inspect.signature(callee, follow_wrapped=is_hidden), not is_hidden
    except (TypeError, ValueError):
        return None, True


@functools.cache
def _builtin_signature(function: Any) -> inspect.Signature | None:
    """Each takes a millisecond, so the fork server's sample calls the commonest."""
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def _signature_of(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> inspect.Signature:
    spec, kinds = node.args, inspect.Parameter
    ordered = [
        *((arg, kinds.POSITIONAL_ONLY) for arg in spec.posonlyargs),
        *((arg, kinds.POSITIONAL_OR_KEYWORD) for arg in spec.args),
    ]
    required = len(ordered) - len(spec.defaults)
    parameters = [
        kinds(arg.arg, kind, default=kinds.empty if index < required else None)
        for index, (arg, kind) in enumerate(ordered)
    ]
    parameters += [kinds(spec.vararg.arg, kinds.VAR_POSITIONAL)] if spec.vararg else []
    for arg, default in zip(spec.kwonlyargs, spec.kw_defaults, strict=True):
        parameters.append(kinds(arg.arg, kinds.KEYWORD_ONLY, default=None if default else kinds.empty))
    parameters += [kinds(spec.kwarg.arg, kinds.VAR_KEYWORD)] if spec.kwarg else []
    return inspect.Signature(parameters)


def _bind_problem(signature: inspect.Signature, arguments: Arguments) -> str | None:
    if arguments.named.role:
        return None  # The walk judges where the context is passed on.
    keys = [key for key in arguments.named.items if isinstance(key, str)]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    # A wrong keyword also leaves its parameter without an argument, and says more.
    if not takes_any and (wrong := next((key for key in keys if key not in signature.parameters), None)):
        return f"got an unexpected keyword argument {wrong!r}"
    is_open = arguments.is_open or arguments.named.is_open
    return None if is_open else task_code.bind_error(signature, len(arguments.positional), keys)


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
