"""Telling the user's loaded modules from those of libraries, and test modules from the rest."""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType

from pytest_windtunnel.compat.dag_protocols import Dag
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.sandbox import lifecycle
from pytest_windtunnel.sandbox.home import Sandbox
from pytest_windtunnel.sandbox.layout import bundle_root

real_path = functools.cache(os.path.realpath)
_user_code = UserCode(())
# Airflow alone has two thousand modules, so each that is a library's is looked at only once.
_library_modules: set[str] = set()


def open_sandbox() -> Sandbox | None:
    """The sandbox of the running test, if it has opened."""
    test = lifecycle.running_test
    if test is None:
        return None
    return lifecycle.lifecycle_of(test.config).opened


def dag_folder() -> str | None:
    """The Dag folder's path, without links and with a separator at its end. None if the sandbox is not open."""
    return next(iter(airflow_folders()), None)


def folder_holding(dag: Dag) -> str | None:
    """The Dag folder if the Dag's file lies in it, so that a worker could import the file for itself."""
    folder = dag_folder()
    if folder is not None and real_path(str(dag.fileloc)).startswith(folder):
        return folder
    return None


def airflow_folders() -> tuple[str, ...]:
    """The team's folders of Dags, plugins and `include`, and their copies. Each path ends in a separator."""
    sandbox = open_sandbox()
    if sandbox is None:
        return ()
    folders = [bundle_root(sandbox.dag_folder), sandbox.layout.plugins, sandbox.layout.include]
    folders += [sandbox.home / "plugins", sandbox.home / "include"]
    return tuple(os.path.join(real_path(str(folder)), "") for folder in folders if folder)


def has_plugins() -> bool:
    sandbox = open_sandbox()
    return sandbox is not None and sandbox.layout.plugins is not None


def is_users(file: str) -> bool:
    return file in _user_code


def users_file(module: str) -> str:
    """The file of a loaded module of the user's. It is empty for any other module."""
    try:
        # Not getattr, which would make a lazy module load.
        file = object.__getattribute__(sys.modules[module], "__dict__")["__file__"]
    except (AttributeError, KeyError):
        return ""
    if type(file) is str and is_users(file):
        return file
    return ""


def users_files(modules: set[str]) -> dict[str, str]:
    """The files of those of the modules that are the user's, by module name."""
    files = {}
    for name in modules - _library_modules:
        file = users_file(name)
        if file:
            files[name] = file
        elif _has_file(name):
            _library_modules.add(name)
    return files


def _has_file(name: str) -> bool:
    module = sys.modules.get(name)
    return type(module) is ModuleType and "__file__" in vars(module)


def is_test_module(module: ModuleType) -> bool:
    """Whether this is a test module or a conftest. pytest leaves a mark in each when it rewrites the asserts."""
    return "@py_builtins" in vars(module)


def is_running_test(file: str) -> bool:
    """Whether the running test is in this file."""
    test = lifecycle.running_test
    return test is not None and file == str(test.path)


def has_global(module: ModuleType, value: object) -> bool:
    """Whether one of the module's names stands for this very object."""
    return any(own is value for own in list(vars(module).values()))
