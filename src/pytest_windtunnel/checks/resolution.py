"""The part of `callables` that asks what Python itself will refuse in a task: a name, an import or a call."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from abc import ABCMeta
from dataclasses import replace
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_windtunnel.analysis import task_code
from pytest_windtunnel.analysis.libraries import Absent, Libraries
from pytest_windtunnel.analysis.program import module_name
from pytest_windtunnel.analysis.values import Arguments, Function, Named, Scope
from pytest_windtunnel.checks.shared import upgrade_advice, wording
from pytest_windtunnel.compat import operators, patching
from pytest_windtunnel.parsing.parsed_file import ParsedFile


class Fault(NamedTuple):
    # What follows the names of the function and the task.
    problem: str
    fix: str
    is_warning: bool = False
    # The key or the param that is missing, which a placeholder may have kept out.
    absent: str = ""
    # The wrong word, if `absent` does not hold it.
    word: str = ""


def is_about_imports(event: task_code.Event) -> bool:
    owner = getattr(event, "owner", None) or getattr(event, "callee", None)
    return isinstance(event, task_code.Import) or type(owner) is Named


def resolve(file: ParsedFile, event: task_code.Event) -> Fault | None:
    site, libraries = event.site, file.shared(Libraries)
    match event:
        case task_code.UndefinedName(name=name) if site.lets_through(NameError):
            near = "" if name in sys.stdlib_module_names else wording.suggestion(name, event.known)
            return Fault(f"uses {name!r}, which is not defined", f"{near}Import or define it.", word=name)
        case task_code.Import(module=module, name=name) if module and site.lets_through(ImportError):
            absent = libraries.absence(module, is_module=True)
            absent = absent or (libraries.absence(f"{module}.{name}") if name not in ("", "*") else None)
            return _absent("imports", absent, name) if absent else None
        case task_code.AttributeRead(owner=owner, name=name) if site.lets_through(AttributeError):
            return _missing_attribute(file, owner, name)
        case task_code.AbsentKeyword() if site.lets_through(KeyError):
            return _absent_keyword(event)
        case task_code.Call() if site.places and site.lets_through(TypeError) and not event.is_indirect:
            return _misfit(file, event.callee, event.arguments)
    return None


def _absent_keyword(read: task_code.AbsentKeyword) -> Fault | None:
    problem = f"has a helper read {read.key!r} from its **kwargs"
    if near := wording.nearest(read.key, read.unread, 0.65):
        fix = f"Did you mean {read.key!r}?"
        return Fault(f"{problem}, but passes it {near!r}", fix, not read.raises, word=near)
    is_sure = read.raises and not (read.site.doubt.branched or read.site.doubt.caught)
    return (
        Fault(f"{problem}, but does not pass it", "Add it to the call.", word=read.key) if is_sure else None
    )


def _absent(verb: str, absent: Absent, wanted: str = "") -> Fault:
    """`wanted` is the name that the code takes from the module."""
    near = wording.suggestion(absent.name, (name for name in absent.known if not name.startswith("__")))
    dotted = f"{absent.owner}.{absent.name}".lstrip(".")
    if absent.may_be_installed:
        fix = f"{near}If the workers have it, install it here too, so that its use can be checked."
        return Fault(f"{verb} {dotted}, which is not installed", fix, True, word=absent.name)
    spelling = upgrade_advice.for_name(wanted or absent.name) if absent.owner.startswith("airflow") else ""
    fix = spelling or f"{near}Use a name that the installed version has."
    return Fault(f"{verb} {dotted}, but {absent.owner} has no {absent.name!r}", fix, word=absent.name)


def _missing_attribute(file: ParsedFile, owner: Any, name: str) -> Fault | None:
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


def _misfit(file: ParsedFile, callee: Any, arguments: Arguments) -> Fault | None:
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
    return Fault(
        f"cannot call {name}(): {problem}",
        f"{near}It takes ({', '.join(signature.parameters)}).",
        not is_sure,
        word=word,
    )


def _misfit_of_class(file: ParsedFile, cls: type, arguments: Arguments) -> Fault | None:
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
                return Fault(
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
