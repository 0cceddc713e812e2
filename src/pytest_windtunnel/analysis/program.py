"""The modules that a Dag file can reach, and what a dotted name means in them.

A module that is loaded gives its real objects. One that only a task would import is read from its file, and never run.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

from pytest_windtunnel.analysis.module_names import ModuleNames, module_names
from pytest_windtunnel.analysis.syntax import (
    DEFINITIONS,
    definitions_around,
    definitions_in,
    first_line,
    statements,
    targets_of,
)
from pytest_windtunnel.analysis.values import (
    UNKNOWN,
    Deferred,
    Function,
    FunctionNode,
    Named,
    Place,
    Scope,
    Value,
    only,
)
from pytest_windtunnel.parsing.user_code import UserCode, module_variables, read_source, shared_tree


class Program:
    """Resolves names for the interpreter, and keeps what it has read."""

    def __init__(
        self,
        user_code: UserCode,
        search_path: Sequence[str],
        *,
        load: Callable[[str], object] | None = None,
        reads_libraries: bool = False,
    ) -> None:
        """`load` gives a library's object for its dotted name, or None.

        Without `load`, loaded modules are not looked at, and every library stays `Named`. Only the user's own folders
        of `search_path` are searched, unless `reads_libraries` is set.
        """
        self.user_code = user_code
        self._folders = [folder for folder in search_path if reads_libraries or folder in user_code]
        self._load = load
        self._trees: dict[str, ast.Module] = {}
        self._names: dict[str, ModuleNames] = {}
        # For each file, its functions by first line and name.
        self._definitions: dict[str, dict[tuple[int, str], FunctionNode]] = {}
        self._functions: dict[FunctionType, Function | None] = {}
        self._users_packages: dict[str, bool] = {}
        self._on_disk: dict[str, Scope | None] = {}
        self._resolved: dict[str, object] = {}

    def tree(self, path: str) -> ast.Module:
        if path not in self._trees:
            self._trees[path] = shared_tree(read_source(path))
        return self._trees[path]

    def names(self, path: str) -> ModuleNames:
        if path not in self._names:
            self._names[path] = module_names(read_source(path))
        return self._names[path]

    def users_module(self, dotted: str) -> Scope | None:
        """A module of the user's, whether it is loaded or only on disk."""
        module = self._loaded(dotted)
        if module is None and self.may_be_users(dotted):
            return self._module_on_disk(dotted)
        module_globals = module_variables(module)
        path = module_globals.get("__file__")
        if type(path) is str and path.endswith(".py") and path in self.user_code:
            return live_scope(path, module_globals)
        return None

    def may_be_users(self, dotted: str) -> bool:
        """Whether one of the user's folders has a package or module of the name's first part."""
        package = dotted.partition(".")[0]
        if package not in self._users_packages:
            stems = [os.path.join(folder, package) for folder in self._folders]
            self._users_packages[package] = any(
                os.path.isdir(stem) or os.path.isfile(f"{stem}.py") for stem in stems
            )
        return self._users_packages[package]

    def name_at(self, place: Place) -> str:
        """The name of the function that a line stands in, such as `Client.fetch`. It is empty outside any."""
        around = definitions_around(self.tree(place.path).body, place.line)
        return ".".join(definition.name for definition in around)

    def add_module(self, dotted: str, scope: Scope) -> None:
        """Lets later imports of a module find the names that a walk of its body has bound."""
        self._resolved[dotted] = scope

    def function(self, live: FunctionType) -> Function | None:
        """The source of a live function, with its real globals and closure. None if it is not the user's."""
        if live not in self._functions:
            self._functions[live] = self._read_function(live)
        return self._functions[live]

    def _read_function(self, live: FunctionType) -> Function | None:
        code = live.__code__
        if code.co_filename not in self.user_code:
            return None
        node = self._definition(code)
        if node is None:
            return None
        module = live_scope(code.co_filename, live.__globals__)
        return Function(node, module.child(live=_closure_of(live)))

    def _definition(self, code: CodeType) -> FunctionNode | None:
        path = code.co_filename
        if code.co_name == "<lambda>":
            return _lambda_at(self.tree(path), code.co_firstlineno)
        if path not in self._definitions:
            self._definitions[path] = _functions_in(self.tree(path))
        return self._definitions[path].get((code.co_firstlineno, code.co_name))

    def resolve(self, dotted: str) -> object:
        """What a dotted name means: a live object, a module's `Scope`, a `Deferred`, or still only a `Named`."""
        if dotted not in self._resolved:
            # Two modules may import the name from each other.
            self._resolved[dotted] = Named(dotted)
            self._resolved[dotted] = self._find(dotted)
        return self._resolved[dotted]

    def _find(self, dotted: str) -> object:
        parent, _, name = dotted.rpartition(".")
        module = self._loaded(dotted)
        if module:
            # A package may bind a submodule's name to the class within it.
            return module_variables(self._loaded(parent)).get(name, module)
        owner: object = None
        if parent:
            owner = self._loaded(parent) or self._module_on_disk(parent) or self.resolve(parent)
        if type(owner) is Scope:
            return self._find_in_source(owner, dotted)
        variables = module_variables(owner)
        if name in variables:
            return variables[name]
        return self._module_on_disk(dotted) or self._from_library(dotted)

    def _find_in_source(self, module: Scope, dotted: str) -> object:
        """What the last part of a dotted name means in a module that was read from its file."""
        name = dotted.rpartition(".")[2]
        if name in module.names:
            member = only(module.names[name])
            if type(member) is not Named:
                return member
            # `from . import submodule` binds the very name that is sought.
            if member.name != dotted:
                return self.resolve(member.name)
        submodule = self._module_on_disk(dotted)
        if submodule:
            return submodule
        for star in module.stars:
            found = self.resolve(f"{star}.{name}")
            if type(found) is not Named:
                return found
        return self._from_library(dotted)

    def _loaded(self, dotted: str) -> ModuleType | None:
        if self._load is None:
            return None
        return sys.modules.get(dotted)

    def _from_library(self, dotted: str) -> object:
        if self._load is not None:
            found = self._load(dotted)
            if found is not None:
                return found
        return Named(dotted)

    def _module_on_disk(self, dotted: str) -> Scope | None:
        if dotted not in self._on_disk:
            self._on_disk[dotted] = self._search_folders(dotted)
        return self._on_disk[dotted]

    def _search_folders(self, dotted: str) -> Scope | None:
        for folder in self._folders:
            stem = os.path.join(folder, *dotted.split("."))
            if os.path.isfile(f"{stem}/__init__.py"):
                return self._read_module(f"{stem}/__init__.py", package=dotted)
            if os.path.isfile(f"{stem}.py"):
                return self._read_module(f"{stem}.py", package=dotted.rpartition(".")[0])
        return None

    def _read_module(self, path: str, package: str) -> Scope:
        """The names that a module binds, each with the statement to read once the name is used."""
        scope = Scope(path, package=package)
        for node in statements(self.tree(path).body, into_definitions=False):
            if isinstance(node, ast.Import | ast.ImportFrom):
                # The first wins, since a second is usually the fallback for an older version.
                scope.names = imported_names(node, scope) | scope.names
            elif isinstance(node, DEFINITIONS):
                scope.names[node.name] = (Deferred(node, scope),)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                _defer_assignment(node, scope)
        return scope


def _defer_assignment(node: ast.stmt, scope: Scope) -> None:
    for target in targets_of(node):
        if not isinstance(target, ast.Name):
            continue
        # One that is set twice, or in a block, has a value that only running the module can tell.
        if node.col_offset == 0 and target.id not in scope.names:
            scope.names[target.id] = (Deferred(node, scope),)
        else:
            scope.names[target.id] = UNKNOWN


def _closure_of(function: FunctionType) -> dict[str, object]:
    closure = {}
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        # An empty cell raises.
        with suppress(ValueError):
            closure[name] = cell.cell_contents
    return closure


def _functions_in(tree: ast.Module) -> dict[tuple[int, str], FunctionNode]:
    functions: dict[tuple[int, str], FunctionNode] = {}
    for node in definitions_in(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            functions[first_line(node), node.name] = node
    return functions


def _lambda_at(tree: ast.Module, line: int) -> ast.Lambda | None:
    found = []
    for statement in tree.body:
        if first_line(statement) <= line <= (statement.end_lineno or 0):
            for node in ast.walk(statement):
                if type(node) is ast.Lambda and node.lineno == line:
                    found.append(node)
    # Two on one line cannot be told apart.
    if len(found) == 1:
        return found[0]
    return None


def file_of_module(module: object) -> str:
    """The path of a loaded module. Anything else has none."""
    return str(module_variables(module).get("__file__") or "")


def live_scope(path: str, module_globals: dict[str, object]) -> Scope:
    """The scope of a module that has run."""
    package = module_globals.get("__package__") or ""
    return Scope(path, live=module_globals, package=str(package))


def module_name(scope: Scope) -> str:
    """The dotted name of a module that was read from its file."""
    stem = os.path.basename(scope.path).removesuffix(".py")
    if stem == "__init__":
        return scope.package
    if scope.package:
        return f"{scope.package}.{stem}"
    return stem


def imported_module(node: ast.ImportFrom, scope: Scope) -> str:
    """The full name of the module in `from module import ...`, which may be written relative to the scope's."""
    parts = []
    if node.level and scope.package:
        package = scope.package.split(".")
        parts = package[: len(package) + 1 - node.level]
    if node.module:
        parts.append(node.module)
    return ".".join(parts)


def imported_names(node: ast.Import | ast.ImportFrom, scope: Scope) -> dict[str, Value]:
    """The names that an import binds. A star import is also added to the scope's `stars`."""
    names: dict[str, Value] = {}
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = imported_module(node, scope)
            dotted = f"{module}.{alias.name}".lstrip(".")
            names[alias.asname or alias.name] = (Named(dotted),)
            if alias.name == "*":
                scope.stars.append(module)
        elif alias.asname:
            names[alias.asname] = (Named(alias.name),)
        else:
            package = alias.name.partition(".")[0]
            names[package] = (Named(package),)
    return names
