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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.compat.onimport import FileImportWatch
from pytest_windtunnel.compat.operators import definer
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.running.undo import are_identical
from pytest_windtunnel.running.user_modules import (
    is_running_test,
    is_test_module,
    is_users,
    real_path,
    users_file,
)
from pytest_windtunnel.sandbox.home import Sandbox

_Globals = dict[str, object]

# As far as `patch("orders.s3.meta.client")` reaches.
_DEPTH = 3
_SLOTS = (GetSetDescriptorType, MemberDescriptorType)
_PYTHONS_OWN = {"__builtins__", "__spec__", "__warningregistry__", "__slotnames__", "__annotations__"}
# For each module of the user's, and each class that it defines: the outline of each name after the import.
_as_imported: WeakKeyDictionary[ModuleType | type, dict[str, list[object]]] = WeakKeyDictionary()


@functools.cache
def note_imports(sandbox: Sandbox) -> None:
    """Note what each of the user's modules holds once it is imported, from now until the sandbox closes.

    Call it before any patch. An earlier patch is recognised only if its value is a mock.
    """
    for name in list(sys.modules):
        if users_file(name):
            _note(sys.modules[name])
    watch = FileImportWatch(is_users, _noted_afterwards)
    sandbox.on_close(watch.cancel)


@contextmanager
def _noted_afterwards(module: ModuleType) -> Iterator[None]:
    yield
    _note(module)


def _note(module: ModuleType) -> None:
    # A test module is no copy of a Dag file.
    if type(module) is not ModuleType or is_test_module(module):
        return
    owners: list[ModuleType | type] = [module, *_own_classes(module).values()]
    for owner in owners:
        outlines = {}
        for name, value in _names(owner).items():
            outlines[name] = _outline(value)
        _as_imported[owner] = outlines


def _names(owner: ModuleType | type) -> dict[str, object]:
    found = dict(vars(owner))
    for name in _PYTHONS_OWN:
        found.pop(name, None)
    return found


def _own_classes(module: ModuleType) -> dict[str, type]:
    classes: dict[str, Any] = {}
    for name, value in _names(module).items():
        if _is_class(value) and value.__module__ == module.__name__:
            classes[name] = value
    return classes


def _is_class(value: object) -> bool:
    # Not isinstance, which would wake a lazy proxy.
    return issubclass(type(value), type)


def _outline(value: object, depth: int = _DEPTH) -> list[object]:
    """The value and the objects within it, which `patch.dict` and `patch.object` change in place."""
    outline = [value]
    if depth and not _is_opaque(type(value)):
        for member in _members(value):
            outline += _outline(member, depth - 1)
    return outline


def _is_opaque(kind: type) -> bool:
    """Whether changes within such an object are no patch. Dags and operators belong to the copy that is running."""
    return issubclass(kind, type | ModuleType | logging.Logger) or hasattr(kind, "dag_id")


def _members(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    if kind in (list, tuple, set):
        return list(value)
    owner = definer(kind, "__dict__")
    if owner is None:
        return []
    slot = vars(owner)["__dict__"]
    # A lazy proxy has a property there, which would do the work that it puts off.
    if type(slot) in _SLOTS:
        with suppress(Exception):
            return list(slot.__get__(value).values())
    return []


@contextmanager
def borrowed(task: Operator) -> Iterator[None]:
    """Within the block, the task's copy of its Dag file has the patches of every other copy."""
    copies = []
    if not is_running_test(task.dag.fileloc):
        copies = _copies_of(task.dag.fileloc)
    running = _running_globals(task, copies)
    lenders = [copy for copy in copies if id(vars(copy)) not in running]
    with ExitStack() as stack:
        for own in running.values():
            for lender in lenders:
                _borrow_class_attributes(own, lender, stack)
                _borrow_globals(own, lender, stack)
        yield


def _running_globals(task: Operator, copies: list[ModuleType]) -> dict[int, _Globals]:
    """The globals of those copies of the Dag file whose code may run, by their id."""
    running = {}
    for copy in copies:
        if copy.__name__.startswith(GENERATED):
            running[id(vars(copy))] = vars(copy)
    for own in _globals_used_by(task):
        if _is_from(own, task.dag.fileloc):
            running[id(own)] = own
    return running


def _borrow_class_attributes(own: _Globals, lender: ModuleType, stack: ExitStack) -> None:
    """Operators were made from the running copy's classes, and must see a patched method too."""
    for class_name, lenders_class in _own_classes(lender).items():
        own_class = own.get(class_name)
        if not _is_class(own_class):
            continue
        for name, value in _patched(lenders_class).items():
            stack.enter_context(replaced(own_class, name, _translated(value, own, lender)))


def _borrow_globals(own: _Globals, lender: ModuleType, stack: ExitStack) -> None:
    for name, value in _patched(lender).items():
        if name in own:
            stack.callback(own.__setitem__, name, own[name])
        else:
            stack.callback(own.pop, name, None)
        own[name] = _translated(value, own, lender)


def _translated(value: Any, own: _Globals, lender: ModuleType) -> object:
    """The value for the running copy. A member of the lender's enum becomes that of its own, which is not equal."""
    kind = type(value)
    if issubclass(kind, enum.Enum) and kind.__module__ == lender.__name__:
        own_enum = own.get(kind.__name__)
        return getattr(own_enum, value.name, value)
    return value


def _patched(owner: ModuleType | type) -> dict[str, object]:
    """The names that hold a mock, or that have changed since the import."""
    before = _as_imported.get(owner)
    patched = {}
    for name, value in _names(owner).items():
        if _is_mock(value) or _has_changed(name, value, before):
            patched[name] = value
    return patched


def _has_changed(name: str, value: object, before: dict[str, list[object]] | None) -> bool:
    if before is None:
        return False
    return not are_identical(before.get(name, []), _outline(value))


def _is_mock(value: object) -> bool:
    # An autospecced function is a real function that keeps its mock in `mock`.
    if type(value) is FunctionType:
        value = getattr(value, "mock", None)
    return issubclass(type(value), mock.NonCallableMock)


def _copies_of(path: str) -> list[ModuleType]:
    """The loaded modules that came from this file."""
    endings = _module_name_endings(path)
    likely = [name for name in list(sys.modules) if name.endswith(endings)]
    copies = []
    for name in likely:
        module = sys.modules.get(name)
        if inspect.ismodule(module) and _is_from(vars(module), path):
            copies.append(module)
    return copies


def _module_name_endings(path: str) -> tuple[str, ...]:
    folder, file = os.path.split(path)
    stem, _ = os.path.splitext(file)
    identifier = stem.replace("-", "_").replace(".", "_")
    if stem == "__init__":
        return stem, os.path.basename(folder)
    return stem, identifier


def _is_from(module_globals: _Globals, path: str) -> bool:
    file = module_globals.get("__file__")
    return isinstance(file, str) and real_path(file) == real_path(path)


def _globals_used_by(task: Operator) -> Iterator[_Globals]:
    """The globals of the task's functions and methods. `sys.modules` has only those of a file's latest parse."""
    kind = getattr(task, "operator_class", None)
    if not isinstance(kind, type):
        kind = type(task)
    arguments = dict(getattr(task, "__dict__", {}))
    arguments.update(getattr(task, "partial_kwargs", {}))
    candidates = [getattr(task, "python_callable", None)]
    candidates += arguments.values()
    candidates += vars(kind).values()
    for candidate in candidates:
        if inspect.isfunction(candidate):
            yield getattr(inspect.unwrap(candidate), "__globals__", {})
