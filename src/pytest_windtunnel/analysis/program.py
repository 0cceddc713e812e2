"""Resolve names to the user's functions and constants: in loaded modules, and in files that were never imported."""

from __future__ import annotations

import ast
import enum
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Bound,
    Deferred,
    Function,
    FunctionNode,
    Named,
    Scope,
    Vague,
    Value,
    only,
)
from pytest_windtunnel.parsing.user_code import UserCode, read_source, shared_tree

_ABSENT = object()


class Program:
    """The modules that one Dag file can reach. Libraries stay `Named` unless `load` gives them."""

    def __init__(
        self,
        user_code: UserCode,
        search_path: Sequence[str],
        *,
        load: Callable[[str], Any] | None = None,
        reads_libraries: bool = False,
    ) -> None:
        """With `load`, which gives a library's object by its dotted name or None, loaded modules count too."""
        self.user_code = user_code
        self._folders = [folder for folder in search_path if reads_libraries or folder in user_code]
        self._load = load
        self._trees: dict[str, ast.Module] = {}
        self._definitions: dict[str, dict[tuple[int, str], FunctionNode]] = {}
        self._outlines: dict[str, Scope | None] = {}
        self._modules: dict[str, Any] = {}
        self._functions: dict[FunctionType, Function | None] = {}

    def tree(self, path: str) -> ast.Module:
        if path not in self._trees:
            self._trees[path] = shared_tree(read_source(path))
        return self._trees[path]

    def add_module(self, dotted: str, scope: Scope) -> None:
        """For a module whose body has been walked."""
        self._modules[dotted] = scope

    def function(self, live: FunctionType) -> Function | None:
        """The source of one of the user's functions."""
        if live not in self._functions:
            code, scope = live.__code__, live.__globals__
            self._functions[live] = None
            if code.co_filename in self.user_code and (node := self._definition(live)):
                closure = {}
                for name, cell in zip(code.co_freevars, live.__closure__ or (), strict=True):
                    with suppress(ValueError):
                        closure[name] = cell.cell_contents
                module = Scope(code.co_filename, live=scope, package=scope.get("__package__") or "")
                self._functions[live] = Function(node, module.child(live=closure))
        return self._functions[live]

    def _definition(self, live: FunctionType) -> FunctionNode | None:
        code = live.__code__
        tree = self.tree(code.co_filename)
        if code.co_name == "<lambda>":
            found: list[FunctionNode] = [
                node
                for top in tree.body
                if first_line(top) <= code.co_firstlineno <= (top.end_lineno or 0)
                for node in ast.walk(top)
                if type(node) is ast.Lambda and node.lineno == code.co_firstlineno
            ]
            # Two on one line cannot be told apart.
            return found[0] if len(found) == 1 else None
        if code.co_filename not in self._definitions:
            self._definitions[code.co_filename] = {
                (first_line(node), node.name): node
                for node in statements(tree.body)
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            }
        return self._definitions[code.co_filename].get((code.co_firstlineno, code.co_name))

    def resolve(self, dotted: str) -> Any:
        """A live object, the Scope of a module that was never imported, a Deferred, or still only a name."""
        if dotted not in self._modules:
            self._modules[dotted] = Named(dotted)
            self._modules[dotted] = self._find(dotted)
        return self._modules[dotted]

    def _find(self, dotted: str) -> Any:
        parent, _, name = dotted.rpartition(".")
        live = sys.modules if self._load else {}
        if module := live.get(dotted):
            # A package may bind a submodule's name to the class within it.
            return getattr(live.get(parent), "__dict__", {}).get(name, module)
        owner = (live.get(parent) or self._on_disk(parent) or self.resolve(parent)) if parent else None
        if (
            type(owner) is Scope
            and name in owner.names
            and (member := only(owner.names[name])) != Named(dotted)
        ):
            return self.resolve(member.name) if type(member) is Named else member
        if isinstance(owner, ModuleType) and name in vars(owner):
            return vars(owner)[name]
        if scope := self._on_disk(dotted):
            return scope
        for star in owner.stars if type(owner) is Scope else ():
            if type(found := self.resolve(f"{star}.{name}")) is not Named:
                return found
        loaded = self._load(dotted) if self._load else None
        return Named(dotted) if loaded is None else loaded

    def _on_disk(self, dotted: str) -> Scope | None:
        if dotted not in self._outlines:
            bases = (os.path.join(folder, *dotted.split(".")) for folder in self._folders)
            parent = dotted.rpartition(".")[0]
            files = (
                one for base in bases for one in ((f"{base}/__init__.py", dotted), (f"{base}.py", parent))
            )
            found = (self.outline(path, package) for path, package in files if os.path.isfile(path))
            self._outlines[dotted] = next(found, None)
        return self._outlines[dotted]

    def outline(self, path: str, package: str) -> Scope:
        scope = Scope(path, package=package)
        for node in statements(self.tree(path).body, into_definitions=False):
            if isinstance(node, ast.Import | ast.ImportFrom):
                # The first wins, since a second is usually the fallback for an older version.
                scope.names = {**imported(node, scope), **scope.names}
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                scope.names[node.name] = (Deferred(node, scope),)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        is_constant = node.col_offset == 0 and target.id not in scope.names
                        scope.names[target.id] = (Deferred(node, scope),) if is_constant else UNKNOWN
        return scope


def imported(node: ast.Import | ast.ImportFrom, scope: Scope) -> dict[str, Value]:
    if isinstance(node, ast.Import):
        pairs = [(a.asname, a.name) if a.asname else (a.name.partition(".")[0],) * 2 for a in node.names]
        return {name: (Named(dotted),) for name, dotted in pairs}
    module = imported_module(node, scope)
    scope.stars += [module for alias in node.names if alias.name == "*"]
    return {a.asname or a.name: (Named(f"{module}.{a.name}".lstrip(".")),) for a in node.names}


def module_name(scope: Scope) -> str:
    """The dotted name of a module that was read from its file."""
    stem = os.path.basename(scope.path).removesuffix(".py")
    return ".".join(filter(None, [scope.package, stem if stem != "__init__" else ""]))


def imported_module(node: ast.ImportFrom, scope: Scope) -> str:
    package = scope.package.split(".") if node.level and scope.package else []
    return ".".join([*package[: len(package) + 1 - node.level], *filter(None, [node.module])])


def statements(body: Iterable[Any], *, into_definitions: bool = True) -> Iterator[Any]:
    """Every statement at any depth. This is much quicker than a walk over the expressions too."""
    for node in body:
        yield node
        if into_definitions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for part in ("body", "handlers", "cases", "orelse", "finalbody"):
                if inner := getattr(node, part, None):
                    yield from statements(inner, into_definitions=into_definitions)


@functools.cache
def bound_names(tree: ast.Module) -> frozenset[str] | None:
    """Every name that the module may give itself, with `*` for a star import. None if it may give itself any."""
    names: set[str] = set()
    waiting: list[tuple[ast.AST, bool]] = [(tree, True)]
    while waiting:
        node, is_global = waiting.pop()
        if (
            type(node) is ast.Name
            and node.id in ("globals", "exec", "vars", "locals")
            and (is_global or node.id == "globals")
        ):
            return None
        if type(node) is ast.Global or (is_global and (own := names_bound_by(node))):
            names.update(node.names if type(node) is ast.Global else own)
        is_for_types = type(node) is ast.If and ast.unparse(node.test).endswith("TYPE_CHECKING")
        stays_global = is_global and not isinstance(
            node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
        )
        children = node.orelse if isinstance(node, ast.If) and is_for_types else ast.iter_child_nodes(node)
        waiting += ((child, stays_global) for child in children)
    return frozenset(names)


def names_bound_by(node: ast.AST) -> list[str]:
    if type(node) is ast.Name:
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if type(node) is ast.alias:
        return [node.asname or node.name.partition(".")[0]]
    name = node.arg if type(node) is ast.arg else getattr(node, "name", None) or getattr(node, "rest", None)
    return [name] if isinstance(name, str) else []


def first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def live_attribute(owner: Any, name: str, instance: Any = _ABSENT) -> Any:
    """An attribute, read so that no property or `__getattr__` runs. `instance` stands for one of class `owner`."""
    is_class = issubclass(type(owner), type)
    if issubclass(type(owner), enum.Enum) and name == "value":
        return owner._value_
    found = inspect.getattr_static(owner, name, Vague.ANYTHING)
    kind = type(found)
    if not is_class and kind is MemberDescriptorType:
        with suppress(AttributeError):
            return found.__get__(owner)
    if kind is staticmethod:
        return found.__func__
    if kind is classmethod:
        return Bound(found.__func__, owner if is_class else type(owner))
    if not is_class and found is not inspect.getattr_static(type(owner), name, _ABSENT):
        return found
    if kind is FunctionType:
        return found if is_class and instance is _ABSENT else Bound(found, instance if is_class else owner)
    # A constructor may have replaced a class's attribute.
    return Vague.ANYTHING if hasattr(kind, "__get__") or instance is not _ABSENT else found
