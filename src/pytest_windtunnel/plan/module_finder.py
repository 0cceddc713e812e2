"""The user's modules, whether they are loaded or only a task would import them. None is run."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_windtunnel.analysis.syntax import statements
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.user_code import read_source, shared_tree

ImportNode = ast.Import | ast.ImportFrom


class UserModule(NamedTuple):
    """A module or a package of the user's."""

    # Empty for a package without `__init__.py`.
    path: str
    # Where its submodules lie.
    folders: tuple[str, ...] = ()


class ModuleFinder:
    """Finds modules as an import would. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._user_code = file.user_code
        self._found: dict[str, UserModule | None] = {}
        self._trees: dict[str, ast.Module] = {}

    def tree(self, path: str) -> ast.Module:
        if path not in self._trees:
            self._trees[path] = shared_tree(read_source(path))
        return self._trees[path]

    def find(self, dotted: str) -> UserModule | None:
        """None for a library, and for a name that no module has."""
        if dotted not in self._found:
            self._found[dotted] = self._search(dotted)
        return self._found[dotted]

    def source_of(self, node: ast.ImportFrom, path: str) -> UserModule | None:
        """The module after the `from` of an import in this file."""
        if not node.level:
            return self.find(node.module or "")
        folder = path
        for _ in range(node.level):
            folder = os.path.dirname(folder)
        module = _module_at(folder)
        for name in filter(None, (node.module or "").split(".")):
            module = module and submodule(module, name)
        return module

    def imports_in(self, path: str) -> Iterator[ImportNode]:
        """The file's imports, also those in functions. Those for the type checker never run."""
        never_run: set[ast.AST] = set()
        for node in statements(self.tree(path).body):
            if type(node) is ast.If and _is_for_type_checker(node.test):
                never_run.update(statements(node.body))
            elif isinstance(node, ImportNode) and node not in never_run:
                yield node

    def files_reached_from(self, paths: Iterable[str]) -> list[str]:
        """These files, and all the user's that they may import, at any distance."""
        reached = list(dict.fromkeys(paths))
        for path in reached:
            for node in self.imports_in(path):
                for module in self._modules_run_by(node, path):
                    if module and module.path.endswith(".py") and module.path not in reached:
                        reached.append(module.path)
        return reached

    def _modules_run_by(self, node: ImportNode, path: str) -> Iterator[UserModule | None]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from self._with_packages(alias.name)
            return
        if not node.level:
            yield from self._with_packages(node.module or "")
        source = self.source_of(node, path)
        if source:
            yield source
            for alias in node.names:
                yield submodule(source, alias.name)

    def _with_packages(self, dotted: str) -> Iterator[UserModule | None]:
        while dotted:
            yield self.find(dotted)
            dotted = dotted.rpartition(".")[0]

    def _search(self, dotted: str) -> UserModule | None:
        if dotted in sys.modules:
            members = getattr(sys.modules[dotted], "__dict__", {})
            return self._if_the_users(members.get("__file__"), members.get("__path__"))
        parent, _, name = dotted.rpartition(".")
        if parent:
            package = self.find(parent)
            return package and submodule(package, name)
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        if spec is None:
            return None
        return self._if_the_users(spec.origin, spec.submodule_search_locations)

    def _if_the_users(self, path: object, folders: Iterable[str] | None) -> UserModule | None:
        if isinstance(path, str) and path not in self._user_code:
            return None
        own_folders = tuple(folder for folder in folders or () if folder in self._user_code)
        if isinstance(path, str):
            return UserModule(path, own_folders)
        if own_folders:
            return UserModule("", own_folders)
        return None


def submodule(package: UserModule, name: str) -> UserModule | None:
    for folder in package.folders:
        module = _module_at(os.path.join(folder, name))
        if module:
            return module
    return None


def _module_at(stem: str) -> UserModule | None:
    # A file in a zip is seen only by reading it.
    for path, folders in ((os.path.join(stem, "__init__.py"), (stem,)), (f"{stem}.py", ())):
        if os.path.isfile(path) or (".zip/" in path and read_source(path)):
            return UserModule(path, folders)
    if os.path.isdir(stem):
        return UserModule("", (stem,))
    return None


def _is_for_type_checker(test: ast.expr) -> bool:
    return getattr(test, "id", None) == "TYPE_CHECKING" or getattr(test, "attr", None) == "TYPE_CHECKING"
