"""Undoing what an attempt did to its operator, its params and the Dag folder's modules.

Everything is put back in place, not run on a copy, so objects keep their identity: a module's constant is still
the one that the operator holds. What belongs to a library or to the test is left alone.
"""

from __future__ import annotations

import builtins
import functools
import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.parsing.user_code import UserCode, forget_module
from pytest_windtunnel.sandbox import lifecycle
from pytest_windtunnel.sandbox.layout import bundle_root

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (dict, list, set, deque)
_CACHE = type(functools.cache(len))
_user_code = UserCode(())
_library_modules: set[str] = set()
real_path = functools.cache(os.path.realpath)


@contextmanager
def memory_restored(task: Any) -> Iterator[None]:
    dag = task.dag if task.has_dag() else None
    loaded = set(sys.modules)
    files = _users_files(loaded)
    is_dag_code = _dag_code(dag, files)
    snapshot = _Snapshot(is_dag_code)
    # Another Dag file's module cannot be reached, and a task leads to its own.
    snapshot.take(
        vars(sys.modules[name])
        for name, file in files.items()
        if is_dag_code(file) and not name.startswith(GENERATED)
    )
    if dag is not None:
        snapshot.take(snapshot.take_attributes(dag))
    snapshot.take([operators.given(task), operators.class_of(task), *operators.expand_inputs(task)])
    # What the test passed in is now known to be its own, such as a fake client. The rest the operator made.
    snapshot.take(snapshot.take_attributes(task), is_operators=not operators.is_mapped(task))
    try:
        yield
    finally:
        for name in sorted(sys.modules.keys() - loaded, reverse=True):
            if is_dag_code(users_file(name)):
                forget_module(name)
        snapshot.restore()


def dag_folder() -> str | None:
    """With its last separator, and without links."""
    test = lifecycle.running_test
    sandbox = test and lifecycle.lifecycle_of(test.config).opened
    return os.path.join(real_path(str(bundle_root(sandbox.dag_folder))), "") if sandbox else None


def users_file(module: str) -> str:
    """The file of a loaded module, or nothing if it is a library's."""
    try:
        # Not getattr, which would make a lazy module load.
        file = object.__getattribute__(sys.modules[module], "__dict__")["__file__"]
    except (AttributeError, KeyError):
        return ""
    return file if type(file) is str and file in _user_code else ""


def _users_files(modules: set[str]) -> dict[str, str]:
    """By module name. Airflow alone has two thousand modules, so each of a library is looked at once."""
    files = {name: users_file(name) for name in modules - _library_modules}
    _library_modules.update(name for name, file in files.items() if not file and _has_file(name))
    return {name: file for name, file in files.items() if file}


def _has_file(module: str) -> bool:
    return type(sys.modules.get(module)) is ModuleType and "__file__" in vars(sys.modules[module])


def _dag_code(dag: Any, files: dict[str, str]) -> Callable[[str], bool]:
    """Whether a file is the Dag's own or lies in the Dag folder. Tests may lie there too, and are left out."""
    folder, own = dag_folder(), dag and real_path(str(dag.fileloc))
    # A test's helper that makes Dags is their `fileloc` too, but neither is loaded by Airflow nor keeps them.
    if not any(
        name.startswith(GENERATED) or any(value is dag for value in vars(sys.modules[name]).values())
        for name, file in files.items()
        if real_path(file) == own
    ):
        own = None
    # pytest marks each test module and conftest whose asserts it rewrites.
    tests = {file for name, file in files.items() if "@py_builtins" in vars(sys.modules[name])}
    tests.update([str(lifecycle.running_test.path)] if lifecycle.running_test else [])

    def is_dag_code(file: str) -> bool:
        if file not in _user_code or file in tests:
            return False
        return real_path(file) == own or bool(folder and real_path(file).startswith(folder))

    return is_dag_code


class _Snapshot:
    """Notes the contents of each object that it reaches, and later puts back those that differ."""

    def __init__(self, is_dag_code: Callable[[str], bool]) -> None:
        self._is_dag_code = is_dag_code
        self._is_dag_module = functools.cache(
            lambda name: name.startswith(GENERATED) or is_dag_code(users_file(name))
        )
        # The objects are kept so that their ids are not given to others.
        self._seen: dict[int, Any] = {
            id(shared): shared for shared in (vars(builtins), sys.modules, sys.path)
        }
        self._containers: list[tuple[Any, list[Any]]] = []
        self._owners: list[tuple[Any, dict[str, Any]]] = []
        self._caches: list[tuple[Any, int]] = []

    def take(self, roots: Iterable[Any], *, is_operators: bool = False) -> None:
        """With `is_operators`, an instance of any class of the user's counts, not only of the Dag folder's."""
        todo = list(roots)
        while todo:
            value = todo.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                todo += self._note(value, is_operators)

    def take_attributes(self, owner: Any) -> list[Any]:
        self._seen[id(owner)] = owner
        self._owners.append((owner, attributes := _attributes(owner)))
        own = None if isinstance(owner, type | CellType) else getattr(owner, "__dict__", None)
        return [*attributes.values(), own]

    def _note(self, value: Any, is_operators: bool) -> list[Any]:
        """Returns what the value leads to. Its type is asked, since `isinstance` would wake a lazy proxy."""
        kind = type(value)
        if kind is FunctionType:
            if not self._is_dag_code(value.__code__.co_filename):
                return [vars(value).get("__wrapped__")]
            defaults = [value.__defaults__, value.__kwdefaults__]
            return [value.__globals__, vars(value), *defaults, *(value.__closure__ or ())]
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is _CACHE and self._defines(value):
            self._caches.append((value, value.cache_info().currsize))
            return [value.__wrapped__]
        if kind is CellType:
            return self.take_attributes(value)
        if issubclass(kind, type):
            return [*self.take_attributes(value), *value.__bases__] if self._defines(value) else []
        found = []
        is_own = self._defines(kind) or (is_operators and bool(users_file(kind.__module__)))
        if is_own or kind.__module__ in ("builtins", "collections"):
            if issubclass(kind, _CONTAINERS):
                self._containers.append((value, found := _members(value)))
            elif issubclass(kind, tuple):
                found = list(value)
        is_plain = kind in (SimpleNamespace, names.Param, names.ParamsDict)
        if is_plain or (is_own and not issubclass(kind, names.BaseOperator)):
            return [*found, *self.take_attributes(value), kind]
        return found

    def _defines(self, definition: Any) -> bool:
        return self._is_dag_module(str(definition.__module__))

    def restore(self) -> None:
        for container, members in self._containers:
            if not are_identical(_members(container), members):
                _refill(container, members)
        for owner, before in self._owners:
            base: Any = type if isinstance(owner, type) else object
            after = _attributes(owner)
            for name in after.keys() - before.keys():
                base.__delattr__(owner, name)
            for name, value in before.items():
                if name not in after or after[name] is not value:
                    base.__setattr__(owner, name, value)
        for cache, size in self._caches:
            if cache.cache_info().currsize != size:
                cache.cache_clear()


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, members: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(members) // 2
        for key, value in zip(members[:half], members[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)


def _attributes(owner: Any) -> dict[str, Any]:
    """What is not in an instance's `__dict__`: a class's attributes, a closure's variable, or slots."""
    if isinstance(owner, type):
        # Libraries such as SQLAlchemy add descriptors late, and remember that they did.
        return {
            name: value
            for name, value in vars(owner).items()
            if type(value) in (FunctionType, staticmethod, classmethod, _CACHE)
            or not (name.startswith("__") or hasattr(type(value), "__get__"))
        }
    found = {}
    for name in _slots(type(owner)):  # type: ignore[arg-type]
        with suppress(AttributeError, ValueError):  # It has no value yet.
            found[name] = object.__getattribute__(owner, name)
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    if kind is CellType:
        return ["cell_contents"]
    slotted = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for own in slotted for name, member in own.items() if type(member) is MemberDescriptorType]
