"""Making `mock.patch("team.orders.Client")` reach a Dag that Airflow loaded.

Airflow runs `team/orders.py` under a generated name, so the patch lands on a second copy of
the module. While a task runs, the first copy borrows what differs in the second.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from pytest_windtunnel.compat.patching import replaced

_GENERATED = "unusual_prefix_"
_MISSING = object()
_real_path = functools.cache(os.path.realpath)


@contextmanager
def borrowed(task: Any) -> Iterator[None]:
    with ExitStack() as stack:
        copies = _copies_of(task.dag.fileloc)
        running = [names for names in copies if _is_generated(names)]
        for names in _globals_used_by(task):
            if _is_from(names, task.dag.fileloc) and not any(names is n for n in running):
                running.append(names)
        lenders = [n for n in copies if not any(n is other for other in running)]
        # Compare first, then change: a second lender must not undo the first one's patch.
        loans = [loan for own in running for lender in lenders for loan in _loans(own, lender)]
        for owner, name, value in sorted(loans, key=lambda loan: _is_mock(loan[2])):
            stack.enter_context(_lent(owner, name, value))
        yield


def _copies_of(path: str) -> list[dict[str, Any]]:
    stem = os.path.splitext(os.path.basename(path))[0]
    endings: tuple[str, ...] = (stem, stem.replace("-", "_").replace(".", "_"))
    if stem == "__init__":
        endings += (os.path.basename(os.path.dirname(path)),)
    modules = [sys.modules.get(name) for name in list(sys.modules) if name.endswith(endings)]
    return [vars(m) for m in modules if inspect.ismodule(m) and _is_from(vars(m), path)]


def _is_from(names: Mapping[str, Any], path: str) -> bool:
    file = names.get("__file__")
    return isinstance(file, str) and _real_path(file) == _real_path(path)


def _is_generated(names: Mapping[str, Any]) -> bool:
    return str(names.get("__name__")).startswith(_GENERATED)


def _globals_used_by(task: Any) -> Iterator[dict[str, Any]]:
    """`sys.modules` has only the latest parse of a file; the task knows its own."""
    kind = getattr(task, "operator_class", None)
    kind = kind if isinstance(kind, type) else type(task)
    arguments = {**getattr(task, "__dict__", {}), **getattr(task, "partial_kwargs", {})}
    for code in (getattr(task, "python_callable", None), *arguments.values(), *vars(kind).values()):
        if inspect.isfunction(code):
            yield getattr(inspect.unwrap(code), "__globals__", {})


def _loans(own: dict[str, Any], lender: dict[str, Any]) -> Iterator[tuple[Any, str, Any]]:
    # A module that the test imported may itself be the patched one: give it mocks only.
    only_mocks = not _is_generated(own)
    module = lender["__name__"]
    for name, theirs in list(lender.items()):
        ours = own.get(name, _MISSING)
        if name.startswith("__") or not _differs(ours, theirs, module, only_mocks=False):
            if _is_twin(ours, theirs, module) and inspect.isclass(theirs):
                yield from _class_loans(ours, theirs, module, only_mocks)
        elif _is_mock(theirs) or not only_mocks:
            yield own, name, theirs


def _class_loans(ours: Any, theirs: Any, module: str, only_mocks: bool) -> Iterator[Any]:
    """Operators already made from the first copy's class must see a patched method too."""
    for name, value in vars(theirs).items():
        patched = _is_mock(value) or (
            not name.startswith("_") and isinstance(value, str | int | float | tuple)
        )
        foreign = inspect.isfunction(value) and value.__module__ != module
        if (patched or foreign) and _differs(vars(ours).get(name, _MISSING), value, module, only_mocks):
            yield ours, name, value


def _differs(ours: Any, theirs: Any, module: str, only_mocks: bool) -> bool:
    if ours is theirs or _is_mock(ours):
        return False
    if _is_mock(theirs) or only_mocks:
        return _is_mock(theirs)
    if isinstance(theirs, str | bytes | int | float) and type(ours) is type(theirs):
        return bool(ours != theirs)
    return not _is_twin(ours, theirs, module)


def _is_twin(ours: Any, theirs: Any, module: str) -> bool:
    """The same definition, executed once by each copy."""
    if inspect.isfunction(ours) and inspect.isfunction(theirs):
        return ours.__code__ == theirs.__code__
    if inspect.isclass(ours) and inspect.isclass(theirs):
        return theirs.__module__ == module and ours.__qualname__ == theirs.__qualname__
    # Dags, operators and decorated tasks belong to the copy that is running.
    return type(ours) is type(theirs) and hasattr(type(theirs), "dag_id")


def _is_mock(value: Any) -> bool:
    # An autospecced function is a real function that keeps its mock in `mock`.
    inner = getattr(value, "mock", None) if inspect.isfunction(value) else value
    return issubclass(type(inner), mock.NonCallableMock)


@contextmanager
def _lent(owner: Any, name: str, value: Any) -> Iterator[None]:
    if not isinstance(owner, dict):
        with replaced(owner, name, value):
            yield
        return
    before = owner.get(name, _MISSING)
    owner[name] = value
    try:
        yield
    finally:
        if before is _MISSING:
            del owner[name]
        else:
            owner[name] = before
