"""Find what a dotted name means in the installed libraries, importing as little as it takes.

Importing pandas for every task that names it would cost more than the rest of a run. So a library's source is read
first, and it is imported only to confirm what the source leaves in doubt.
"""

from __future__ import annotations

import ast
import importlib
import pkgutil
import sys
import warnings
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from pytest_windtunnel.analysis.program import Program, bound_names
from pytest_windtunnel.analysis.values import Deferred, Named, Scope
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.user_code import read_source


@dataclass(frozen=True)
class Absent:
    """The first part of a dotted name that is not there."""

    # The module that lacks it, or nothing for a package that is not installed.
    owner: str
    name: str
    known: tuple[str, ...]
    # Another distribution could bring it, and a worker may have that.
    may_be_installed: bool = False


class Libraries:
    """Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._user_code = file.user_code
        self._source = Program(file.user_code, sys.path, reads_libraries=True)
        self._absences: dict[tuple[str, bool], Absent | None] = {}

    def absence(self, dotted: str, *, is_module: bool = False) -> Absent | None:
        """None if it is there, or if that cannot be told. With `is_module` an attribute will not do."""
        if (dotted, is_module) not in self._absences:
            parent, _, name = dotted.rpartition(".")
            above = self.absence(parent, is_module=is_module) if parent else None
            self._absences[dotted, is_module] = above or self._lacks(parent, name, is_module)
        return self._absences[dotted, is_module]

    def definition(self, dotted: str) -> ast.stmt | None:
        """The `def` or `class` in a library's source."""
        found = self._source.resolve(dotted)
        return found.node if type(found) is Deferred else None

    def load(self, dotted: str) -> Any:
        """The live object, or None. A module of the user's is never run."""
        spec = PathFinder.find_spec(top := dotted.partition(".")[0])
        places = [spec.origin] if spec and spec.origin else (spec and spec.submodule_search_locations) or []
        if (top != "airflow" and any(place in self._user_code for place in places)) or top in (
            "antigravity",
            "this",
        ):
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return pkgutil.resolve_name(dotted)
            except (Exception, SystemExit):
                return None

    def _lacks(self, parent: str, name: str, is_module: bool) -> Absent | None:
        dotted = f"{parent}.{name}" if parent else name
        if dotted in sys.modules or self._search_path(dotted) is not None:
            return None
        if not parent:
            is_there = any(
                finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
            )
            return None if is_there else Absent("", name, _modules_in(sys.path), may_be_installed=True)
        if parent not in sys.modules and self._search_path(parent) is None:
            return None  # It is no module, and of other objects nothing is known.
        if not is_module and parent not in sys.modules and type(self._source.resolve(dotted)) is not Named:
            return None
        module = sys.modules.get(parent) or self.load(parent)
        folders = self._search_path(parent) or []
        if not isinstance(module, ModuleType) or (vars(module).get("__file__") or "") in self._user_code:
            members = self._own_members(parent, module)
            if members is None or (name in members and not is_module):
                return None
        elif _has(module, name, is_module):
            return None
        else:
            members = set(dir(module))
        init = read_source(getattr(module, "__dict__", {}).get("__file__") or "")
        is_shared = bool(module and folders) and (
            not init or b"extend_path" in init or b"declare_namespace" in init
        )
        known = {*_modules_in(folders), *(() if is_module else members)}
        is_optional = parent == "airflow.providers" or (
            is_shared and folders[0] not in self._user_code and name.islower()
        )
        return Absent(parent, name, tuple(sorted(known)), is_optional)

    def _own_members(self, dotted: str, module: Any) -> set[str] | None:
        """The names that a module of the user's may have, or None if they may be any."""
        scope, path = self._source.resolve(dotted), getattr(module, "__dict__", {}).get("__file__")
        path = path or (scope.path if type(scope) is Scope else None)
        if not path:
            folders = self._search_path(dotted)
            return set() if folders and folders[0] in self._user_code else None
        bound = (
            bound_names(self._source.tree(path)) if path in self._user_code and path.endswith(".py") else None
        )
        is_open = bound is None or "__getattr__" in bound or ("*" in bound and not module)
        return (
            None
            if is_open or bound is None
            else {*bound, *getattr(module, "__dict__", ()), *dir(ModuleType("")), "__file__", "__path__"}
        )

    def _search_path(self, dotted: str) -> list[str] | None:
        """Where a module's submodules lie, found without importing it. None if there is no such module on disk."""
        if module := sys.modules.get(dotted):
            return list(getattr(module, "__dict__", {}).get("__path__", ()))
        parent, _, name = dotted.rpartition(".")
        folders = self._search_path(parent) if parent else sys.path
        # By its last name alone, since a namespace package would look its parent up in `sys.modules`.
        spec = PathFinder.find_spec(name, folders) if folders else None
        if not spec:
            return None
        found = spec.submodule_search_locations
        return list(getattr(found, "_path", found) or ())


def _has(module: ModuleType, name: str, is_module: bool) -> bool:
    """Asks the library itself, which may make names up, or keep a moved module behind an import hook."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if is_module or not hasattr(module, name):
                importlib.import_module(f"{module.__name__}.{name}")
        except ModuleNotFoundError as error:
            return error.name != f"{module.__name__}.{name}"
        except Exception:
            pass
    return True


def _modules_in(folders: list[str]) -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(folders))
