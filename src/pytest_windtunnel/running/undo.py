"""Undoing what an attempt did to its operator, its params and the modules of the team's Airflow folders.

Objects are put back in place, so they keep their identity: a module's constant is still the one that the operator
holds. What belongs to a library or to the test is left alone.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names, operators, registries
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.compat.processor import GENERATED
from pytest_windtunnel.parsing.user_code import forget_module
from pytest_windtunnel.running import late_imports, user_modules
from pytest_windtunnel.running.user_modules import real_path, users_file
from pytest_windtunnel.sandbox import lifecycle

_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINERS = (dict, list, set, deque)
_CACHED_FUNCTION = type(functools.cache(len))
_METHODS = (FunctionType, staticmethod, classmethod, _CACHED_FUNCTION)


@contextmanager
def changes_undone(task: Operator) -> Iterator[None]:
    """Put back what the block changes in the task and in the Dag's code."""
    late_imports.forget_outdated()
    _load_plugins()
    dag = None
    if task.has_dag():
        dag = task.dag
    loaded = set(sys.modules)
    files = user_modules.users_files(loaded)
    dag_code = _DagCode(dag, files)

    saved = _SavedObjects(dag_code)
    for name, file in files.items():
        # A task cannot reach another Dag file's module, and its own is found through its functions.
        if dag_code.has_file(file) and not name.startswith(GENERATED):
            saved.save([vars(sys.modules[name])])
    if dag is not None:
        saved.save(saved.save_attributes(dag))
    saved.save([operators.given(task), operators.class_of(task), *operators.expand_inputs(task)])
    # What the test passed in, such as a fake client, has been seen by now. The operator made the rest itself.
    attributes = saved.save_attributes(task)
    saved.save(attributes, made_by_operator=not operators.is_mapped(task))
    try:
        with late_imports.watched(dag_code.has_file, saved.keeping_changes):
            yield
    finally:
        imported = sys.modules.keys() - loaded
        for name in sorted(imported, reverse=True):
            # It was loaded in some way of its own, so we do not know its state from before the task used it.
            if dag_code.has_file(users_file(name)) and not late_imports.is_late(name):
                forget_module(name)
        saved.restore()
        late_imports.bind_to_packages()


def restorer_of(dag_or_task: object) -> Callable[[], None]:
    """A function that puts the object's attributes, and the lists and dicts in them, back as they are now."""
    saved = _SavedObjects(_DagCode(None, {}))
    saved.save(saved.save_attributes(dag_or_task))
    return saved.restore


def _load_plugins() -> None:
    """Have Airflow load the team's plugins now. It would in mid-attempt, and their first state would go unsaved."""
    if user_modules.has_plugins():
        registries.plugins()
        names.macro_integrator.integrate_macros_plugins()


class _DagCode:
    """The code that a worker would load anew: the Dag's file and the team's Airflow folders, less any tests there."""

    def __init__(self, dag: Dag | None, files: dict[str, str]) -> None:
        """`files` are those of the user's loaded modules, by module name."""
        self._folders = user_modules.airflow_folders()
        self._dag_file = _dag_file(dag, files)
        self._tests = _test_files(files)
        self._known_modules: dict[str, bool] = {}

    def has_file(self, file: str) -> bool:
        if not user_modules.is_users(file) or file in self._tests:
            return False
        path = real_path(file)
        if path == self._dag_file:
            return True
        return path.startswith(self._folders)

    def defines(self, definition: object) -> bool:
        """Whether the class or function comes from this code."""
        module = str(definition.__module__)
        if module not in self._known_modules:
            self._known_modules[module] = module.startswith(GENERATED) or self.has_file(users_file(module))
        return self._known_modules[module]


def _dag_file(dag: Dag | None, files: dict[str, str]) -> str | None:
    """The Dag's file, if Airflow loaded it or it keeps the Dag. A test's helper that makes Dags does neither."""
    if dag is None:
        return None
    path = real_path(str(dag.fileloc))
    for name, file in files.items():
        if real_path(file) != path:
            continue
        if name.startswith(GENERATED) or user_modules.has_global(sys.modules[name], dag):
            return path
    return None


def _test_files(files: dict[str, str]) -> set[str]:
    tests = set()
    for name, file in files.items():
        if user_modules.is_test_module(sys.modules[name]):
            tests.add(file)
    if lifecycle.running_test:
        tests.add(str(lifecycle.running_test.path))
    return tests


class _SavedContainer(NamedTuple):
    container: Any
    members: list[object]


class _SavedAttributes(NamedTuple):
    owner: object
    attributes: dict[str, object]


class _SavedCache(NamedTuple):
    function: Any
    size: int


class _SavedObjects:
    """Notes the contents of each object that it reaches, and later puts back those that differ.

    It asks for `type(value)` throughout, since `isinstance` would wake a lazy proxy.
    """

    def __init__(self, dag_code: _DagCode) -> None:
        self._dag_code = dag_code
        # By id. The objects are kept so that their ids are not given to others.
        self._seen: dict[int, object] = {}
        for shared in (vars(builtins), sys.modules, sys.path):
            self._seen[id(shared)] = shared
        self._containers: list[_SavedContainer] = []
        self._owners: list[_SavedAttributes] = []
        self._caches: list[_SavedCache] = []

    def save(self, roots: Iterable[object], *, made_by_operator: bool = False) -> None:
        """Save the objects and all that they lead to.

        With `made_by_operator`, an instance of any class of the user's is saved, and not only of the Dag folder's.
        """
        todo = list(roots)
        while todo:
            value = todo.pop()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            todo += self._save_one(value, made_by_operator)

    def save_attributes(self, owner: object) -> list[object]:
        """Save the object's attributes, and return what they lead to."""
        self._seen[id(owner)] = owner
        attributes = _attributes(owner)
        self._owners.append(_SavedAttributes(owner, attributes))
        reached = list(attributes.values())
        if not isinstance(owner, type | CellType):
            reached.append(getattr(owner, "__dict__", None))
        return reached

    def _save_one(self, value: Any, made_by_operator: bool) -> list[object]:
        """Save one object, and return those that it leads to."""
        kind = type(value)
        if kind is FunctionType:
            return self._parts_of_function(value)
        if kind is ModuleType:
            return self._parts_of_module(value)
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is _CACHED_FUNCTION and self._dag_code.defines(value):
            self._caches.append(_SavedCache(value, value.cache_info().currsize))
            return [value.__wrapped__]
        if kind is CellType:
            return self.save_attributes(value)
        if issubclass(kind, type):
            return self._save_class(value)
        return self._save_instance(value, made_by_operator)

    def _parts_of_module(self, module: ModuleType) -> list[object]:
        """Airflow runs each module of the plugins folder again, so a Dag may hold one that `sys.modules` does not."""
        file = vars(module).get("__file__")
        if type(file) is str and self._dag_code.has_file(file):
            return [vars(module)]
        return []

    def _parts_of_function(self, function: FunctionType) -> list[object]:
        if not self._dag_code.has_file(function.__code__.co_filename):
            return [vars(function).get("__wrapped__")]
        parts: list[object] = [function.__globals__, vars(function)]
        parts += [function.__defaults__, function.__kwdefaults__]
        parts += function.__closure__ or ()
        return parts

    def _save_class(self, cls: type) -> list[object]:
        if not self._dag_code.defines(cls):
            return []
        return [*self.save_attributes(cls), *cls.__bases__]

    def _save_instance(self, value: object, made_by_operator: bool) -> list[object]:
        kind = type(value)
        is_own = self._dag_code.defines(kind)
        if made_by_operator and not is_own:
            is_own = bool(users_file(kind.__module__))
        reached: list[object] = []
        if is_own or kind.__module__ in ("builtins", "collections"):
            reached += self._save_members(value)
        is_plain = kind in (SimpleNamespace, names.Param, names.ParamsDict)
        if is_plain or (is_own and not issubclass(kind, names.BaseOperator)):
            reached += self.save_attributes(value)
            reached.append(kind)
        return reached

    def _save_members(self, value: Any) -> list[object]:
        if issubclass(type(value), _CONTAINERS):
            members = _members(value)
            self._containers.append(_SavedContainer(value, members))
            return list(members)
        if issubclass(type(value), tuple):
            return list(value)
        return []

    @contextmanager
    def keeping_changes(self, imported: list[ModuleType]) -> Iterator[None]:
        """Take what the block changes for the state to restore, and afterwards save the modules in `imported` too."""
        members_before = [_members(saved.container) for saved in self._containers]
        attributes_before = [_attributes(saved.owner) for saved in self._owners]
        try:
            yield
        finally:
            reached: list[object] = list(imported)
            for container, before in zip(self._containers, members_before, strict=True):
                members = _members(container.container)
                if not are_identical(members, before):
                    container.members[:] = members
                    reached += members
            for owner, earlier in zip(self._owners, attributes_before, strict=True):
                for name, value in _attributes(owner.owner).items():
                    if name not in earlier or earlier[name] is not value:
                        owner.attributes[name] = value
                        reached.append(value)
            self.save(reached)

    def restore(self) -> None:
        for container, members in self._containers:
            if not are_identical(_members(container), members):
                _refill(container, members)
        for owner, attributes in self._owners:
            _restore_attributes(owner, attributes)
        for function, size in self._caches:
            if function.cache_info().currsize != size:
                function.cache_clear()


def are_identical(first: list[object], second: list[object]) -> bool:
    """Whether the lists hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _members(container: Iterable[object]) -> list[object]:
    """The container's members. Of a dict, all the keys and then all the values."""
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container)


def _refill(container: Any, members: list[object]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(members) // 2
        keys = members[:half]
        values = members[half:]
        for key, value in zip(keys, values, strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)


def _restore_attributes(owner: object, before: dict[str, object]) -> None:
    # The base's methods pass by any `__setattr__` of the owner's, as of a frozen dataclass.
    base: Any = object
    if isinstance(owner, type):
        base = type
    after = _attributes(owner)
    for name in after.keys() - before.keys():
        base.__delattr__(owner, name)
    for name, value in before.items():
        if name not in after or after[name] is not value:
            base.__setattr__(owner, name, value)


def _attributes(owner: object) -> dict[str, object]:
    """The attributes that are not in an instance's `__dict__`: those of a class, a closure's variable, or slots."""
    if isinstance(owner, type):
        return _class_attributes(owner)
    found = {}
    for name in _slots(type(owner)):  # type: ignore[arg-type]
        with suppress(AttributeError, ValueError):  # It has no value yet.
            found[name] = object.__getattribute__(owner, name)
    return found


def _class_attributes(cls: type) -> dict[str, object]:
    """A class's methods and plain data. Not its descriptors: SQLAlchemy adds some late, and remembers that it did."""
    found = {}
    for name, value in vars(cls).items():
        is_data = not name.startswith("__") and not hasattr(type(value), "__get__")
        if is_data or type(value) in _METHODS:
            found[name] = value
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    if kind is CellType:
        return ["cell_contents"]
    slots = []
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if type(member) is MemberDescriptorType:
                slots.append(name)
    return slots
