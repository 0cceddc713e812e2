"""The user's modules that a Dag file or its tasks load, and the names that none of their code defines."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterator
from functools import cached_property

from pytest_windtunnel.analysis.module_names import module_names
from pytest_windtunnel.analysis.origins import Origins
from pytest_windtunnel.analysis.program import Program, imported_module
from pytest_windtunnel.analysis.syntax import attributes_set_in, calls_in, definitions_in, import_statements
from pytest_windtunnel.analysis.values import Named, Place, Scope
from pytest_windtunnel.compat import library
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.user_code import read_source, shared_tree


def live_program(file: ParsedFile) -> Program:
    """The user's code as a task finds it, with its real globals and libraries. Use it through `file.shared`."""
    return Program(file.user_code, sys.path, load=library.load)


def place_of_task(file: ParsedFile, task: object) -> Place:
    """The line that made the task, which may be in a helper."""
    origin = file.origin(task)
    innermost = origin.via or origin
    return Place(innermost.path, innermost.line or 0)


def read_ahead(source: bytes) -> None:
    """Works out what follows from a module's source alone, which is then cached."""
    tree = shared_tree(source)
    module_names(source)
    attributes_set_in(tree)
    import_statements(tree)
    calls_in(tree)
    for definition in definitions_in(tree):
        calls_in(definition)


class UsersModules:
    """What the walks of one file's code share. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self.program = file.shared(live_program)
        # The calls that some task's walk has come to.
        self.walked_calls: set[ast.Call] = set()
        self._loaded = list(file.modules)
        self._undefined: dict[str, set[str]] = {}

    @cached_property
    def scopes(self) -> list[Scope]:
        """Each module that the import loaded, and each that an import statement in any of those would load."""
        found: dict[str, Scope] = {}
        asked = set()
        waiting = list(self._loaded)
        while waiting:
            dotted = waiting.pop()
            if dotted in asked:
                continue
            asked.add(dotted)
            module = self.program.users_module(dotted)
            if module and module.path not in found:
                found[module.path] = module
                waiting += self._imports_of(module)
        return [found[path] for path in sorted(found)]

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.program, self.scopes)

    def _imports_of(self, module: Scope) -> Iterator[str]:
        """The dotted names that may be modules, in any import statement of the module."""
        for node in import_statements(self.program.tree(module.path)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _with_parents(alias.name)
            else:
                parent = imported_module(node, module)
                yield from _with_parents(parent)
                # Most are a library's, whose members need not be looked for on disk.
                if parent and self.program.may_be_users(parent):
                    yield from (f"{parent}.{alias.name}" for alias in node.names)

    def undefined_in(self, module: Scope) -> set[str]:
        """The globals that the module's functions read, and that nothing defines."""
        if module.path not in self._undefined:
            names = self.program.names(module.path)
            missing = names.global_reads.difference(module.live, vars(builtins))
            self._undefined[module.path] = {name for name in missing if not self._may_be_set(module, name)}
        return self._undefined[module.path]

    def _may_be_set(self, module: Scope, name: str) -> bool:
        """Whether a name that the module does not have now may be there when one of its functions runs."""
        names = self.program.names(module.path)
        # Python itself gives a module such names, and Airflow gives the last to an isolated task.
        if name.startswith("__") or name in names.bound or name == "virtualenv_string_args":
            return True
        if self.origins.sets_global(name):
            return True
        if names.may_gain_any and _is_quoted(name, read_source(module.path)):
            return True
        if module.live:
            return False
        return names.may_bind_any or any(self._may_give(star, name) for star in module.stars)

    def _may_give(self, star: str, name: str) -> bool:
        """Whether `from star import *` may give the name."""
        if type(self.program.resolve(f"{star}.{name}")) is not Named:
            return True
        module = self.program.users_module(star)
        if module and not module.live:
            return bool(module.stars) or name in self.program.names(module.path).bound
        return star not in sys.modules


def _with_parents(dotted: str) -> Iterator[str]:
    while dotted:
        yield dotted
        dotted, _, _ = dotted.rpartition(".")


def _is_quoted(name: str, source: bytes) -> bool:
    return f'"{name}"'.encode() in source or f"'{name}'".encode() in source
