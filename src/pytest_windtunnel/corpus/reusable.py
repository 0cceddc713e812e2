"""Decide whether a parse in pytest's own process is as good as an isolated one."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator
from typing import Any

from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.observers.scene import Scene
from pytest_windtunnel.corpus.usercode import UserCode

_MEDDLING = {
    "setattr",
    "delattr",
    "exec",
    "eval",
    "globals",
    "__import__",
    "import_module",
    "patch",
    "modules",
}
_MUTATING = {"add", "append", "clear", "extend", "insert", "pop", "remove", "set", "setdefault", "update"}
_MUTATING |= {"register", "seed", "simplefilter", "filterwarnings", "setlocale", "tzset", "setrecursionlimit"}


def starts_from(setup: Setup) -> bool:
    """Whether this process still has the environment that the children start with."""
    changed = {name for name, _ in dict(os.environ).items() ^ setup.environ.items()}
    return os.getcwd() == setup.cwd and all(name.startswith("PYTEST_") for name in changed)


def keeps_to_itself(scene: Scene) -> bool:
    """Whether the file imported none of the user's modules and changed nothing that another file could see."""
    user_code = scene.locator.user_code
    if list(scene.trees) != [scene.job.path] or set(scene.modules.values()) - {scene.job.path}:
        return False
    nodes = list(ast.walk(scene.trees[scene.job.path]))
    modules: set[str] = set()
    imported: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules.update(f"{package}{alias.name}".partition(".")[0] for alias in node.names)
            imported.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
    # A helper that a test module imported earlier does not show up among the new modules.
    if user_code.modules(modules & sys.modules.keys()):
        return False
    return not any(_meddles(node, imported) for node in nodes)


def _meddles(node: ast.AST, imported: set[str]) -> bool:
    if (getattr(node, "id", None) or getattr(node, "attr", None)) in _MEDDLING:
        return True
    stores = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    if not stores and not (isinstance(node, ast.Attribute) and node.attr in _MUTATING):
        return False
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    # An attribute set on any other name may still reach a class through an alias, unless it is `self`.
    return not isinstance(node, ast.Name) or node.id in imported or (stores and node.id != "self")


def uses_patched_classes(scene: Scene) -> bool:
    """Whether a test module has replaced a method of a library class that the file's Dags are made of."""
    classes = {base for dag in scene.dags for each in (dag, *dag.tasks) for base in type(each).__mro__}
    return any(_patches(cls, scene.locator.user_code) for cls in classes)


def _patches(cls: type, user_code: UserCode) -> bool:
    if user_code.modules({cls.__module__} & sys.modules.keys()):
        return False
    return any(file in user_code or "unittest/mock" in file for file in _method_files(cls))


def _method_files(cls: type) -> Iterator[str]:
    for member in vars(cls).values():
        function: Any = member.__func__ if isinstance(member, classmethod | staticmethod) else member
        if type(function).__module__ == "unittest.mock":
            yield "unittest/mock"
        elif type(function) is type(_method_files):
            yield function.__code__.co_filename
