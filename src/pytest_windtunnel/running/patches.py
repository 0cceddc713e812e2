"""Making `mock.patch("team.orders.Client")` reach a Dag that Airflow loaded.

Airflow runs `team/orders.py` under a generated name, so the patch lands on a second copy of the module. While a
task runs, the first copy borrows what has changed in the second since its import.
"""

from __future__ import annotations

import enum
import functools
import inspect
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from pytest_windtunnel.compat.onimport import FileImportWatch
from pytest_windtunnel.compat.operators import definer
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.running.memory import are_identical, real_path, users_file
from pytest_windtunnel.sandbox.home import Sandbox

# As far as `patch("orders.s3.meta.client")` reaches.
_DEPTH = 3
_SLOTS = (GetSetDescriptorType, MemberDescriptorType)
_PYTHONS_OWN = {"__builtins__", "__spec__", "__warningregistry__", "__slotnames__", "__annotations__"}
# For each module of the user's, and each class that it defines: what its names held after the import.
_as_imported: WeakKeyDictionary[Any, dict[str, list[Any]]] = WeakKeyDictionary()


@functools.cache
def note_imports(sandbox: Sandbox) -> None:
    """Until the sandbox closes. Must begin before any patch. Of an earlier one, only mocks are found."""
    for name in filter(users_file, list(sys.modules)):
        _note(sys.modules[name])
    sandbox.on_close(FileImportWatch(UserCode(()).__contains__, after=_note).cancel)


def _note(module: ModuleType) -> None:
    if type(module) is ModuleType and "@py_builtins" not in vars(module):  # A test module holds no Dag file.
        for owner in (module, *_own_classes(module).values()):
            _as_imported[owner] = {name: _outline(value) for name, value in _names(owner).items()}


def _names(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in list(vars(owner).items()) if name not in _PYTHONS_OWN}


def _own_classes(module: ModuleType) -> dict[str, type]:
    classes = {name: value for name, value in _names(module).items() if issubclass(type(value), type)}
    return {name: value for name, value in classes.items() if value.__module__ == module.__name__}


def _outline(value: Any, depth: int = _DEPTH) -> list[Any]:
    """The value and the objects within it, which `patch.dict` and `patch.object` change in place."""
    kind = type(value)
    # Dags and operators belong to the copy that is running.
    if not depth or issubclass(kind, type | ModuleType | logging.Logger) or hasattr(kind, "dag_id"):
        return [value]
    if issubclass(kind, dict):
        members = [*dict.keys(value), *dict.values(value)]
    elif kind in (list, tuple, set):
        members = list(value)
    else:
        members = []
        # A lazy proxy has a property there, which would do the work that it puts off.
        if (owner := definer(kind, "__dict__")) and type(slot := vars(owner)["__dict__"]) in _SLOTS:
            with suppress(Exception):
                members = list(slot.__get__(value).values())
    return [value, *(inner for member in members for inner in _outline(member, depth - 1))]


@contextmanager
def borrowed(task: Any) -> Iterator[None]:
    copies = _copies_of(task.dag.fileloc)
    running = {id(vars(copy)): vars(copy) for copy in copies if copy.__name__.startswith(GENERATED)}
    running |= {id(own): own for own in _globals_used_by(task) if _is_from(own, task.dag.fileloc)}
    lenders = [copy for copy in copies if id(vars(copy)) not in running]
    with ExitStack() as stack:
        for own in running.values():
            for lender in lenders:
                _borrow(own, lender, stack)
        yield


def _borrow(own: dict[str, Any], lender: ModuleType, stack: ExitStack) -> None:
    def translated(value: Any) -> Any:
        """A member of the lender's enum is not equal to the same member of the running copy's."""
        if issubclass(type(value), enum.Enum) and type(value).__module__ == lender.__name__:
            return getattr(own.get(type(value).__name__), value.name, value)
        return value

    # Operators that were made from the first copy's class must see a patched method too.
    for class_name, theirs in _own_classes(lender).items():
        if issubclass(type(ours := own.get(class_name)), type):
            for name, value in _patched(theirs).items():
                stack.enter_context(replaced(ours, name, translated(value)))
    for name, value in _patched(lender).items():
        if name in own:
            stack.callback(own.__setitem__, name, own[name])
        else:
            stack.callback(own.pop, name, None)
        own[name] = translated(value)


def _patched(owner: Any) -> dict[str, Any]:
    before = _as_imported.get(owner)
    return {
        name: value
        for name, value in _names(owner).items()
        if _is_mock(value)
        or (before is not None and not are_identical(before.get(name, []), _outline(value)))
    }


def _is_mock(value: Any) -> bool:
    # An autospecced function is a real function that keeps its mock in `mock`.
    inner = getattr(value, "mock", None) if type(value) is FunctionType else value
    return issubclass(type(inner), mock.NonCallableMock)


def _copies_of(path: str) -> list[ModuleType]:
    stem = os.path.splitext(os.path.basename(path))[0]
    endings: tuple[str, ...] = (stem, stem.replace("-", "_").replace(".", "_"))
    if stem == "__init__":
        endings += (os.path.basename(os.path.dirname(path)),)
    modules = [sys.modules.get(name) for name in list(sys.modules) if name.endswith(endings)]
    return [module for module in modules if inspect.ismodule(module) and _is_from(vars(module), path)]


def _is_from(module_globals: Mapping[str, Any], path: str) -> bool:
    file = module_globals.get("__file__")
    return isinstance(file, str) and real_path(file) == real_path(path)


def _globals_used_by(task: Any) -> Iterator[dict[str, Any]]:
    """`sys.modules` has only the latest parse of a file; the task knows its own."""
    kind = getattr(task, "operator_class", None)
    kind = kind if isinstance(kind, type) else type(task)
    arguments = {**getattr(task, "__dict__", {}), **getattr(task, "partial_kwargs", {})}
    for code in (getattr(task, "python_callable", None), *arguments.values(), *vars(kind).values()):
        if inspect.isfunction(code):
            yield getattr(inspect.unwrap(code), "__globals__", {})
