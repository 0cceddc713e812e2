"""What a dotted name means in the installed libraries, found with as few imports as it takes.

Importing pandas for every task that names it would cost more than the rest of a run. So a library's source is read
first, and the library is imported only to confirm what its source leaves in doubt.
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

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.program import Program, file_of_module, module_name
from pytest_windtunnel.analysis.values import Class, Deferred, Named, Scope, only
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.user_code import module_variables, read_source

# Importing one opens a browser, and the other prints a poem.
_NEVER_IMPORTED = ("antigravity", "this")
_NAMES_OF_EVERY_MODULE = {*dir(ModuleType("")), "__file__", "__path__"}


@dataclass(frozen=True)
class MissingName:
    """The first part of a dotted name that is not there."""

    # The module or class that lacks it. It is empty for a package that is not installed.
    owner: str
    name: str
    # The names that the owner does have.
    known: tuple[str, ...]
    # Whether another distribution could bring it, which a worker may have.
    may_be_installed: bool = False


class Libraries:
    """Tells which modules and members exist, in libraries and in the user's code. Use it through `file.shared`.

    Each answer of None means that the name is there, or that this cannot be told.
    """

    def __init__(self, file: ParsedFile) -> None:
        self._user_code = file.user_code
        self._source = Program(file.user_code, sys.path, reads_libraries=True)
        self._missing: dict[tuple[str, bool], MissingName | None] = {}

    def missing(self, dotted: str, *, is_module: bool = False) -> MissingName | None:
        """The first part of the name that is not there. With `is_module`, each part must be a module."""
        key = (dotted, is_module)
        if key not in self._missing:
            parent, _, name = dotted.rpartition(".")
            if parent:
                above = self.missing(parent, is_module=is_module)
                self._missing[key] = above or self._missing_member(parent, name, is_module=is_module)
            else:
                self._missing[key] = _missing_package(name)
        return self._missing[key]

    def missing_attribute(self, owner: object, name: str) -> MissingName | None:
        """The attribute, if a module that the code reads it from is sure to lack it."""
        if isinstance(owner, ModuleType):
            if name in vars(owner) or sys.modules.get(owner.__name__) is not owner:
                return None
            return self.missing(f"{owner.__name__}.{name}")
        module = ""
        if type(owner) is Named:
            module = owner.name
        elif type(owner) is Scope:
            module = module_name(owner)
        # A module that is not there is reported where it is imported.
        if not module or self.missing(module):
            return None
        return self.missing(f"{module}.{name}")

    def definition(self, dotted: str) -> ast.stmt | None:
        """The statement that defines the name in a library's source."""
        found = self._source.resolve(dotted)
        if type(found) is Deferred:
            return found.node
        return None

    def class_in_source(self, dotted: str) -> Class | None:
        """The class of that name with its bases, as the library's source has them."""
        if not isinstance(self.definition(dotted), ast.ClassDef):
            return None
        found = only(Interpreter(self._source).resolved((Named(dotted),)))
        if type(found) is Class:
            return found
        return None

    def load(self, dotted: str) -> object:
        """The live object of that name, or None. A module of the user's is never run."""
        package = dotted.partition(".")[0]
        if package in _NEVER_IMPORTED or self._is_users_package(package):
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return pkgutil.resolve_name(dotted)
            except (Exception, SystemExit):
                return None

    def _is_users_package(self, package: str) -> bool:
        spec = PathFinder.find_spec(package)
        # A project may well have a folder of its own that is called `airflow`.
        if spec is None or package == "airflow":
            return False
        if spec.origin:
            return spec.origin in self._user_code
        return any(folder in self._user_code for folder in spec.submodule_search_locations or ())

    def _missing_member(self, parent: str, name: str, *, is_module: bool) -> MissingName | None:
        dotted = f"{parent}.{name}"
        # Of a parent that is no module nothing is known.
        if _is_module(dotted) or not _is_module(parent):
            return None
        if not is_module and parent not in sys.modules and self._is_in_source(dotted):
            return None
        module = sys.modules.get(parent) or self.load(parent)
        folders = _submodule_folders(parent) or []
        members = self._members_without(name, parent, module, is_module=is_module)
        if members is None:
            return None
        known = set(_modules_in(folders))
        if not is_module:
            known |= members
        may_be_installed = parent == "airflow.providers" or (
            name.islower() and self._is_shared_package(module, folders)
        )
        return MissingName(parent, name, tuple(sorted(known)), may_be_installed)

    def _is_in_source(self, dotted: str) -> bool:
        return type(self._source.resolve(dotted)) is not Named

    def _members_without(self, name: str, dotted: str, module: object, *, is_module: bool) -> set[str] | None:
        """The members of a module that is sure to lack the name, or else None."""
        if isinstance(module, ModuleType) and file_of_module(module) not in self._user_code:
            if _library_has(module, name, is_module=is_module):
                return None
            return set(dir(module))
        members = self._members_of_users_module(dotted, module)
        if members and name in members and not is_module:
            return None
        return members

    def _members_of_users_module(self, dotted: str, module: object) -> set[str] | None:
        """The names that a module of the user's may have, or None if they may be any."""
        scope = self._source.resolve(dotted)
        path = file_of_module(module)
        if not path and type(scope) is Scope:
            path = scope.path
        if not path:
            # A folder without an `__init__.py` has nothing but its modules.
            folders = _submodule_folders(dotted)
            if folders and folders[0] in self._user_code:
                return set()
            return None
        if path not in self._user_code or not path.endswith(".py"):
            return None
        names = self._source.names(path)
        if names.may_bind_any or "__getattr__" in names.bound:
            return None
        # Only a module that has run shows what its star import gave it.
        if names.has_star_import and not module:
            return None
        return {*names.bound, *module_variables(module), *_NAMES_OF_EVERY_MODULE}

    def _is_shared_package(self, module: object, folders: list[str]) -> bool:
        """Whether it is a namespace that several distributions fill, as `google.cloud` is."""
        if not module or not folders or folders[0] in self._user_code:
            return False
        source = read_source(file_of_module(module))
        return not source or b"extend_path" in source or b"declare_namespace" in source


def _missing_package(name: str) -> MissingName | None:
    if _is_module(name):
        return None
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and finder.find_spec(name, None):
            return None
    return MissingName("", name, _modules_in(sys.path), may_be_installed=True)


def _is_module(dotted: str) -> bool:
    return dotted in sys.modules or _submodule_folders(dotted) is not None


def _submodule_folders(dotted: str) -> list[str] | None:
    """The folders of a module's submodules, found without importing it. None if there is no such module on disk."""
    module = sys.modules.get(dotted)
    if module:
        return list(module_variables(module).get("__path__", ()))
    parent, _, name = dotted.rpartition(".")
    folders: list[str] | None = sys.path
    if parent:
        folders = _submodule_folders(parent)
    if not folders:
        return None
    # By its last name alone, since a namespace package would look its parent up in `sys.modules`.
    spec = PathFinder.find_spec(name, folders)
    if not spec:
        return None
    found = spec.submodule_search_locations
    return list(getattr(found, "_path", found) or ())


def _library_has(module: ModuleType, name: str, *, is_module: bool) -> bool:
    """Whether the library gives the name when asked. It may make names up, or keep a module behind an import hook."""
    dotted = f"{module.__name__}.{name}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if is_module or not hasattr(module, name):
                importlib.import_module(dotted)
        except ModuleNotFoundError as error:
            return error.name != dotted
        except Exception:
            # It is there, or it could not have failed.
            return True
    return True


def _modules_in(folders: list[str]) -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(folders))
