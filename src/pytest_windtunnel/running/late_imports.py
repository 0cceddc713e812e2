"""The modules of the Dag's code that a task imports for itself.

Each worker would run such a module once. Running it twice in one process can fail, as when it defines a table on
a base class from another module. So it stays loaded, and what its import did is not undone with the attempt.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from unittest import mock

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.onimport import FileImportWatch
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.user_code import forget_module
from pytest_windtunnel.running.user_modules import users_file

# Keeps what its block changes. It is given a list, which has the newly imported modules when the block ends.
_Keeping = Callable[[list[ModuleType]], AbstractContextManager[None]]


@dataclass
class _LateModules:
    """The late modules of this process, and what their imports took that may differ in the next attempt."""

    names: set[str] = field(default_factory=set)
    variables: dict[str, str | None] = field(default_factory=dict)
    # Whether one has looked up a Variable or a Connection, or holds a mock.
    is_for_one_attempt: bool = False


_late = _LateModules()


def is_late(module: str) -> bool:
    return module in _late.names


def forget_outdated() -> None:
    """Have the late modules run again if their imports could now give something else. One may hold another's values."""
    has_changed = any(os.environ.get(name) != value for name, value in _late.variables.items())
    if not has_changed and not _late.is_for_one_attempt:
        return
    for name in sorted(_late.names & sys.modules.keys(), reverse=True):
        forget_module(name)
    _late.names.clear()
    _late.variables.clear()
    _late.is_for_one_attempt = False


def bind_to_packages() -> None:
    """Make each late module an attribute of its package again. Python does so only after the module has run."""
    for name in _late.names & sys.modules.keys():
        package, _, child = name.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).setdefault(child, sys.modules[name])


@contextmanager
def watched(is_dag_code: Callable[[str], bool], keeping: _Keeping) -> Iterator[None]:
    """Note each import of the Dag's code within the block, and run it within `keeping`."""
    importer = _LateImporter(is_dag_code, keeping)
    watch = FileImportWatch(is_dag_code, importer.around)
    try:
        yield
    finally:
        watch.cancel()


class _LateImporter:
    """Takes an import statement of the task as one step, with all the imports that it leads to."""

    def __init__(self, is_dag_code: Callable[[str], bool], keeping: _Keeping) -> None:
        self._is_dag_code = is_dag_code
        self._keeping = keeping
        self._is_importing = False

    @contextmanager
    def around(self, module: ModuleType) -> Iterator[None]:
        if self._is_importing:
            yield
            return
        self._is_importing = True
        known = sys.modules.keys() - {module.__name__}
        imported: list[ModuleType] = []
        with self._keeping(imported), _reads_noted():
            try:
                yield
            finally:
                self._is_importing = False
                imported += self._note_new_modules(known)

    def _note_new_modules(self, known: set[str]) -> list[ModuleType]:
        modules = []
        for name in sys.modules.keys() - known:
            if not self._is_dag_code(users_file(name)):
                continue
            _late.names.add(name)
            modules.append(sys.modules[name])
            if any(issubclass(type(value), mock.NonCallableMock) for value in vars(modules[-1]).values()):
                _late.is_for_one_attempt = True
        return modules


@contextmanager
def _reads_noted() -> Iterator[None]:
    def read(real: Callable[..., str], environ: object, name: str) -> str:
        if environ is not os.environ:
            return real(environ, name)
        _late.variables.setdefault(name, None)
        value = real(environ, name)
        _late.variables[name] = value
        return value

    def look_up(real: Callable[..., object], *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        _late.is_for_one_attempt = True
        return real(*args, **kwargs)

    with ExitStack() as patches:
        patches.enter_context(wrapped(type(os.environ), "__getitem__", read))
        # Airflow asks this backend on every lookup.
        for method in ("get_variable", "get_conn_value"):
            patches.enter_context(wrapped(names.EnvironmentBackend, method, look_up))
        yield
