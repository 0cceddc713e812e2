"""What a task hands to another process arrives: the arguments of an isolated function, triggers and deadlines."""

from __future__ import annotations

import ast
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FunctionType
from typing import NamedTuple

from pytest_windtunnel.analysis.libraries import Libraries
from pytest_windtunnel.analysis.signatures import bind_error, takes_any_keyword
from pytest_windtunnel.analysis.syntax import statements, words_in
from pytest_windtunnel.analysis.task_code import TaskCode
from pytest_windtunnel.analysis.task_events import Call
from pytest_windtunnel.analysis.users_modules import live_program
from pytest_windtunnel.analysis.values import is_class
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import operators, pickling, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding, Gap

_MOVE_IT = "Define it at the top of a module in the plugins folder, or in an installed package."


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Finding]:
    if task and pickling.pickles_arguments(task):
        yield from _check_pickling(file, dag, task)
    for import_path in _import_paths(file, dag, task):
        finding = _cannot_be_imported(file, dag, task, import_path)
        finding = finding or _cannot_be_called(file, dag, task, import_path)
        if finding:
            yield finding


# What is pickled for another interpreter.


def _check_pickling(file: ParsedFile, dag: Dag, task: Operator) -> Iterator[Finding]:
    serializer = pickling.serializer_of(task)
    try:
        yield from _unsent_arguments(file, dag, task, serializer)
        yield from _unsent_context(file, dag, task, serializer)
    except ImportError:
        reason = f"{serializer} is not installed"
        gap = Gap(
            "with arguments that were not pickled", wording.subject_of(dag, task), reason, file.origin(task)
        )
        file.gaps.append(gap)


def _unsent_arguments(file: ParsedFile, dag: Dag, task: Operator, serializer: str) -> Iterator[Finding]:
    own_names = [function.__name__ for function in operators.values_of(task, "python_callable")]
    for name, given in _arguments_of(task):
        if file.is_placeholder(given):
            continue
        value = pickling.with_known_values(given)
        error = pickling.pickling_error(serializer, value)
        if error:
            problem = f"cannot be sent to the other interpreter by {serializer}: {error}"
            fix = "Pass plain data, and make the object inside the function."
        else:
            stranger = pickling.name_from_dag_file(value)
            # The script around the function stands in for the Dag file, with that one name.
            if not stranger or stranger in own_names:
                continue
            problem = f"needs {stranger} from the Dag file, which the other interpreter cannot import"
            fix = f"Pass plain data, or move {stranger} to a package that is installed there too."
        yield Finding(
            file.origin(task),
            f"{name} of {wording.subject_of(dag, task)} {problem}",
            fix,
            subject=wording.names_of(dag, task, name),
        )


def _arguments_of(task: Operator) -> Iterator[tuple[str, object]]:
    """Each value that the task's function is given, with the name by which a message calls it."""
    for op_args in operators.values_of(task, "op_args"):
        if isinstance(op_args, list | tuple):
            for position, value in enumerate(op_args):
                yield f"op_args[{position}]", value
    keywords = operators.values_of(task, "op_kwargs")
    if operators.expands_callable(task):
        keywords += operators.expansions(task) or ()
    for op_kwargs in keywords:
        if isinstance(op_kwargs, dict):
            for key, value in op_kwargs.items():
                yield f"op_kwargs[{key!r}]", value


def _unsent_context(file: ParsedFile, dag: Dag, task: Operator, serializer: str) -> Iterator[Finding]:
    given = {name for name, _ in _arguments_of(task)}
    for function in operators.values_of(task, "python_callable"):
        signature = inspect.signature(function)
        by_position = len([name for name in given if name.startswith("op_args")])
        named = list(signature.parameters)[by_position:]
        takes_all = takes_any_keyword(signature)
        if not takes_all and pickling.OBJECT_KEYS.isdisjoint(named):
            continue
        for key, objects in sorted(pickling.context_sent(task).items()):
            if f"op_kwargs[{key!r}]" in given or not (takes_all or key in named):
                continue
            error = pickling.pickling_error(serializer, objects)
            if not error:
                continue
            what = f"{key!r} from the context, which"
            if key not in named:
                what = f"the whole context, whose {key!r}"
            yield Finding(
                file.origin(task),
                f"{function.__name__}() in {wording.subject_of(dag, task)} takes {what} "
                f"{serializer} cannot send to the other interpreter",
                "Name only the plain keys that it needs, such as run_id or ds, or pass them as templates.",
                detail=error,
                subject=wording.names_of(dag, task, "context"),
            )
            break


# What the triggerer, or an executor, imports by its dotted name.


class _ImportPath(NamedTuple):
    """The dotted name under which Airflow stores a trigger or a deadline's callback."""

    # What it is, such as "the trigger".
    role: str
    dotted: str
    # The keywords that it will be called with, if they are known.
    keywords: tuple[str, ...] | None = None
    # The class or function, if it is at hand.
    live: object = None
    # Whether the process that imports it may read the Dag file, and the Dag folder.
    has_dag_file: bool = False
    has_dag_folder: bool = AIRFLOW < (3, 0)


def _import_paths(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[_ImportPath]:
    if task is None:
        yield from _deadline_callbacks(dag)
        yield from _watching_triggers(file, dag)
        return
    yield from _deferred_triggers(file, task)
    first_trigger = getattr(task, "start_trigger_args", None)
    if first_trigger and getattr(task, "start_from_trigger", False):
        yield _ImportPath("the trigger", first_trigger.trigger_cls)


def _deadline_callbacks(dag: Dag) -> Iterator[_ImportPath]:
    for callback in operators.deadline_callbacks(dag):
        live = _if_loaded(callback.path)
        keywords = tuple(callback.kwargs)
        if live is not None and "context" in inspect.signature(live).parameters:
            keywords += ("context",)
        on_worker = not callback.runs_in_triggerer
        yield _ImportPath(
            "the deadline's callback", callback.path, keywords, live, on_worker, has_dag_folder=on_worker
        )


def _if_loaded(dotted: str) -> FunctionType | None:
    """The plain function of that name, if the Dag file has imported its module."""
    if dotted.rpartition(".")[0] not in sys.modules:
        return None
    try:
        function = pkgutil.resolve_name(":".join(dotted.rsplit(".", 1)))
    except (AttributeError, ValueError):
        return None
    if type(function) is FunctionType:
        return function
    return None


def _watching_triggers(file: ParsedFile, dag: Dag) -> Iterator[_ImportPath]:
    for asset in timetables.assets(timetables.asset_conditions(dag)):
        for watcher in getattr(asset, "watchers", ()):
            # A Dag whose trigger cannot be serialized is reported for that.
            if _is_users_trigger(file, type(watcher.trigger)) and not file.round_trip(dag).failure:
                dotted, arguments = watcher.trigger.serialize()
                yield _ImportPath("the watcher's trigger", dotted, tuple(arguments), type(watcher.trigger))


def _deferred_triggers(file: ParsedFile, task: Operator) -> Iterator[_ImportPath]:
    classes: list[type] = []
    for call in file.shared(TaskCode).of(task).all(Call):
        if is_class(call.callee) and call.site.is_reached and _is_users_trigger(file, call.callee):
            classes.append(call.callee)
    for cls in dict.fromkeys(classes):
        yield from _path_in_serialize(file, cls)


def _is_users_trigger(file: ParsedFile, cls: type) -> bool:
    if "BaseTrigger" not in operators.lineage(cls):
        return False
    code = getattr(getattr(cls, "serialize", None), "__code__", None)
    return code is not None and code.co_filename in file.user_code


def _path_in_serialize(file: ParsedFile, cls: type) -> Iterator[_ImportPath]:
    """What the trigger's `serialize` returns, where its source spells that out. It is task code, so it is not run."""
    method = file.shared(live_program).function(inspect.getattr_static(cls, "serialize"))
    if method is None or isinstance(method.node, ast.Lambda):
        return
    for statement in statements(method.node.body, into_definitions=False):
        match statement:
            case ast.Return(value=ast.Tuple(elts=[path, arguments])):
                dotted = _dotted_name_in(path, cls)
                if dotted:
                    # The check of task code tells of a class in the Dag folder.
                    keywords = _keys_of(arguments)
                    yield _ImportPath("the trigger", dotted, keywords, cls, has_dag_folder=True)


def _dotted_name_in(node: ast.expr, cls: type) -> str | None:
    if isinstance(node, ast.Constant):
        return str(node.value)
    words = words_in(node)
    if "__module__" in words and not words.isdisjoint(("__name__", "__qualname__")):
        return f"{cls.__module__}.{cls.__name__}"
    return None


def _keys_of(node: ast.expr) -> tuple[str, ...] | None:
    if not isinstance(node, ast.Dict):
        return None
    keys = [str(key.value) for key in node.keys if isinstance(key, ast.Constant)]
    if len(keys) < len(node.keys):
        return None
    return tuple(keys)


def _cannot_be_imported(
    file: ParsedFile, dag: Dag, task: Operator | None, path: _ImportPath
) -> Finding | None:
    module, _, _ = path.dotted.rpartition(".")
    if "<" in path.dotted or not module:
        return _import_finding(file, dag, task, path, "cannot be imported by that name", _MOVE_IT)
    if module.startswith(GENERATED):
        if path.has_dag_file:
            return None
        problem = "is defined in the Dag file, which the triggerer cannot import"
        return _import_finding(file, dag, task, path, problem, _MOVE_IT)
    libraries = file.shared(Libraries)
    missing = libraries.missing(module, is_module=True) or libraries.missing(path.dotted)
    if missing:
        problem = f"cannot be imported: {missing.owner or 'this environment'} has no {missing.name!r}"
        fix = (
            wording.suggestion(missing.name, missing.known)
            + "Give the path of its module, and then its name."
        )
        if is_class(path.live) and not path.live.__module__.startswith(GENERATED):
            fix = f"Have serialize() return '{path.live.__module__}.{path.live.__name__}'."
        return _import_finding(file, dag, task, path, problem, fix, warning=missing.may_be_installed)
    if not path.has_dag_folder and _is_only_in_dag_folder(file, module):
        problem = "is in the Dag folder, which the triggerer does not import from"
        return _import_finding(file, dag, task, path, problem, _MOVE_IT, warning=True)
    return None


def _is_only_in_dag_folder(file: ParsedFile, module: str) -> bool:
    package = module.partition(".")[0]
    if package == "airflow" or PathFinder.find_spec(package, list(file.import_path)):
        return False
    return PathFinder.find_spec(package, [file.job.root]) is not None


def _cannot_be_called(file: ParsedFile, dag: Dag, task: Operator | None, path: _ImportPath) -> Finding | None:
    # The path may name another class, which takes other arguments.
    is_named = getattr(path.live, "__name__", None) == path.dotted.rpartition(".")[2]
    if path.keywords is None or not is_named or not callable(path.live):
        return None
    error = bind_error(inspect.signature(path.live), 0, path.keywords)
    if not error:
        return None
    fix = "Make its parameters agree with the callback's kwargs."
    if is_class(path.live):
        fix = "Have serialize() return the arguments of __init__, from which the triggerer makes it again."
    return _import_finding(
        file, dag, task, path, f"cannot be called with what is stored for it: {error}", fix
    )


def _import_finding(
    file: ParsedFile,
    dag: Dag,
    task: Operator | None,
    path: _ImportPath,
    problem: str,
    fix: str,
    *,
    warning: bool = False,
) -> Finding:
    shown = path.dotted
    # The name of a Dag file's module differs from one checkout to the next.
    if shown.startswith(GENERATED):
        shown = shown.partition(".")[2]
    return Finding(
        file.origin(task or dag),
        f"{path.role} {shown!r} of {wording.subject_of(dag, task)} {problem}",
        fix,
        warning=warning,
        cause=f"{path.dotted} {problem}",
        subject=wording.names_of(dag, task, shown),
        rests_on=Basis(about=path.dotted),
    )
