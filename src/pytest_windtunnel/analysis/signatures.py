"""Whether the arguments of a call fit the signature of its callee."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from types import BuiltinFunctionType, FunctionType
from typing import Any

from pytest_windtunnel.analysis.attributes import class_member, is_named_tuple, member_of_class
from pytest_windtunnel.analysis.libraries import Libraries
from pytest_windtunnel.analysis.syntax import constructor_in, defaults_of
from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Arguments,
    Bound,
    Function,
    FunctionNode,
    Made,
    Named,
    is_class,
)
from pytest_windtunnel.compat import operators, patching
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.user_code import parse_source


@dataclass(frozen=True)
class Misfit:
    """A call that Python will refuse."""

    # The name of the function or the class.
    callee: str
    problem: str
    # The keyword or the parameter that the problem is about, or else the name of the function.
    word: str
    # The callee's parameters, or None if it has no signature.
    parameters: tuple[str, ...] | None
    # False behind a library's decorator, which may take some arguments for itself.
    is_sure: bool = True


def bind_error(signature: Signature, positional: int, keywords: Iterable[str]) -> str | None:
    """Python's complaint about a call with so many positional arguments and these keywords, if it has one."""
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        # Newer Pythons are more specific, and the message is a finding's identity.
        return str(error).replace("keyword-only ", "")
    return None


def takes_any_keyword(signature: Signature) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def find_misfit(file: ParsedFile, callee: object, arguments: Arguments) -> Misfit | None:
    """What is wrong with the arguments of a call. None if they fit, or if that cannot be told."""
    if type(callee) is Named and callee.is_of_instance:
        arguments = arguments.after(UNKNOWN)
        callee = _load_method_if_suspect(file.shared(Libraries), callee.name, arguments)
    elif type(callee) is Named:
        callee = _load_if_suspect(file.shared(Libraries), callee.name, arguments)
    if type(callee) is Function:
        if callee.decorators:
            return None
        return _misfit_of_signature(callee.name, _signature_in_source(callee.node), arguments)
    if is_class(callee):
        return _misfit_of_class(file, callee, arguments)
    return _misfit_of_live_function(file, callee, arguments)


def _load_if_suspect(libraries: Libraries, dotted: str, arguments: Arguments) -> object:
    """A library's live callee, if its source suggests that the call is wrong. Otherwise it is not worth importing."""
    if dotted.partition(".")[0] in sys.stdlib_module_names:
        return libraries.load(dotted)
    node = libraries.definition(dotted)
    if isinstance(node, ast.ClassDef):
        node = constructor_in(node)
        arguments = arguments.after(UNKNOWN)
    if isinstance(node, ast.FunctionDef) and _problem(_signature_in_source(node), arguments):
        return libraries.load(dotted)
    return None


def _load_method_if_suspect(libraries: Libraries, dotted: str, arguments: Arguments) -> object:
    """The same for a plain method that is called on a new instance of a library's class."""
    class_name, _, name = dotted.rpartition(".")
    cls = libraries.class_in_source(class_name)
    if cls is None:
        return None
    method = class_member(cls, name, Made(cls, arguments))
    if type(method) is not Bound or type(method.owner) is not Made or type(method.function) is not Function:
        return None
    if not _problem(_signature_in_source(method.function.node), arguments):
        return None
    live = libraries.load(class_name)
    if is_class(live) and type(member_of_class(live, name)) is FunctionType:
        return member_of_class(live, name)
    return None


def _misfit_of_class(file: ParsedFile, cls: type, arguments: Arguments) -> Misfit | None:
    if cls.__module__ == "datetime":
        return _misfit_of_date_class(cls, arguments)
    # A metaclass may do anything with the arguments.
    if operators.definer(type(cls), "__call__") is not type:
        return None
    constructor = member_of_class(cls, "__init__")
    allocator = operators.definer(cls, "__new__")
    if allocator is object and inspect.isabstract(cls):
        missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
        return Misfit(cls.__name__, f"it does not implement {missing}", cls.__name__, parameters=None)
    if allocator is object and constructor is object.__init__:
        return _misfit_of_signature(cls.__name__, Signature(), arguments)
    if allocator and is_named_tuple(allocator):
        return _misfit_of_signature(cls.__name__, inspect.signature(cls), arguments)
    # The walk enters the constructor of the user's own class, and that call is judged.
    if type(constructor) is not FunctionType or constructor.__code__.co_filename in file.user_code:
        return None
    return _misfit_of_live_function(file, constructor, arguments.after(UNKNOWN))


def _misfit_of_date_class(cls: type, arguments: Arguments) -> Misfit | None:
    """`timedelta` and its like have no signature, but making one does no harm."""
    keywords = arguments.named.items
    if not keywords or not arguments.is_exact:
        return None
    try:
        cls(*[1] * len(arguments.positional), **dict.fromkeys(keywords, 1))
    except (TypeError, ValueError) as error:
        for keyword in keywords:
            if f"'{keyword}'" in str(error) and "keyword" in str(error):
                return Misfit(cls.__name__, f"it takes no {keyword!r}", keyword, parameters=None)
    return None


def _misfit_of_live_function(file: ParsedFile, callee: object, arguments: Arguments) -> Misfit | None:
    function = _without_our_patches(callee)
    if type(function) is BuiltinFunctionType:
        return _misfit_of_signature(function.__name__, _builtin_signature(function), arguments)
    if type(function) is not FunctionType or "__signature__" in vars(function):
        return None
    # The user's own decorator is judged as it stands, and the walk follows it into its function.
    is_in_librarys_decorator = (
        hasattr(function, "__wrapped__") and function.__code__.co_filename not in file.user_code
    )
    try:
        signature = _live_signature(function, follow_wrapped=is_in_librarys_decorator)
    except (TypeError, ValueError):
        return None
    if is_in_librarys_decorator:
        # It may add arguments.
        arguments = replace(arguments, is_open=True)
    misfit = _misfit_of_signature(function.__name__, signature, arguments)
    if misfit is None:
        return None
    return replace(misfit, callee=_name_in_code(function), is_sure=not is_in_librarys_decorator)


def _name_in_code(function: FunctionType) -> str:
    """The name by which code calls a function, which for a constructor is that of its class."""
    if function.__name__ == "__init__":
        return function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
    return function.__name__


def _without_our_patches(callee: Any) -> object:
    while _is_our_patch(callee):
        callee = callee.__wrapped__
    return callee


def _is_our_patch(callee: object) -> bool:
    if type(callee) is FunctionType:
        return callee.__globals__ is vars(patching)
    return type(callee).__module__ == patching.__name__


def _misfit_of_signature(name: str, signature: Signature | None, arguments: Arguments) -> Misfit | None:
    if signature is None:
        return None
    problem = _problem(signature, arguments)
    if not problem:
        return None
    word = name
    if problem.endswith("'"):
        word = problem.rpartition(" ")[2].strip("'")
    return Misfit(name, problem, word, tuple(signature.parameters))


def _problem(signature: Signature, arguments: Arguments) -> str | None:
    # Where the context is passed on with `**`, the walk itself judges the call.
    if arguments.named.role:
        return None
    keywords = [key for key in arguments.named.items if isinstance(key, str)]
    # A wrong keyword also leaves its parameter without an argument, and says more than that.
    if not takes_any_keyword(signature):
        for keyword in keywords:
            if keyword not in signature.parameters:
                return f"got an unexpected keyword argument {keyword!r}"
    if not arguments.is_exact:
        return None
    return bind_error(signature, len(arguments.positional), keywords)


_live_signature = functools.cache(inspect.signature)


@functools.cache
def _builtin_signature(function: BuiltinFunctionType) -> Signature | None:
    """`inspect.signature` would copy `sys.modules` to evaluate the defaults, which is slow after a fork."""
    text = getattr(function, "__text_signature__", None) or ""
    # A first parameter such as `$module` is bound already.
    is_bound = text.startswith("($") and function.__self__ is not None
    match parse_source(f"def function{text.replace('($', '(')}: pass").body:
        case [ast.FunctionDef() as definition]:
            parameters = list(_signature_in_source(definition).parameters.values())
            if is_bound:
                del parameters[0]
            return Signature(parameters)
    return None


def _signature_in_source(node: FunctionNode) -> Signature:
    """The signature of a function that was never run. Each default is given as None."""
    spec = node.args
    with_default = defaults_of(node)
    groups: dict[Any, Iterable[ast.arg]] = {
        Parameter.POSITIONAL_ONLY: spec.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: spec.args,
        Parameter.VAR_POSITIONAL: filter(None, [spec.vararg]),
        Parameter.KEYWORD_ONLY: spec.kwonlyargs,
        Parameter.VAR_KEYWORD: filter(None, [spec.kwarg]),
    }
    parameters = []
    for kind, group in groups.items():
        for written in group:
            parameter = Parameter(written.arg, kind)
            if written.arg in with_default:
                parameter = parameter.replace(default=None)
            parameters.append(parameter)
    return Signature(parameters)
