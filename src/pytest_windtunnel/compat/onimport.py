"""Act when a module is imported, without importing it."""

from __future__ import annotations

import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Set the objects that the block makes aside from the garbage collector, as for the import of Airflow.

    They never die. Collecting among them would cost a quarter of the time, and as much again when pytest ends.
    """
    with _without_collecting():
        yield
        gc.freeze()


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, for code that makes many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class ImportWatch:
    """Calls `before` just before the module's code runs and `after` once it has run."""

    def __init__(
        self, name: str, *, before: Callable[[], None] | None = None, after: Callable[[], None] | None = None
    ) -> None:
        self.name = name
        self._before = before
        self._after = after
        self._finding = False
        sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        # Acting in the loader lets `importlib.util.find_spec` probe for the module harmlessly.
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._load)  # type: ignore[assignment]
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        __tracebackhide__ = True
        if self._before:
            self._before()
        module.__loader__ = module.__spec__.loader = loader  # type: ignore[union-attr]
        with _without_collecting():
            loader.exec_module(module)
        self.cancel()
        if self._after:
            self._after()


class FileImportWatch:
    """Runs the code of each module whose file `is_wanted` within the context manager `around(module)`."""

    def __init__(
        self, is_wanted: Callable[[str], bool], around: Callable[[ModuleType], AbstractContextManager[None]]
    ) -> None:
        self._is_wanted = is_wanted
        self._around = around
        self._pid = os.getpid()
        # Behind pytest's own finder, which must go on rewriting asserts.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # That is the finder of files, or another watch.
        following = sys.meta_path[sys.meta_path.index(self) + 1]
        spec = following.find_spec(name, path, target)
        if spec and spec.origin and self._is_wanted(spec.origin) and os.getpid() == self._pid:
            spec.loader = _Loader(spec.loader, self._load)  # type: ignore[assignment]
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        __tracebackhide__ = True
        module.__loader__ = module.__spec__.loader = loader  # type: ignore[union-attr]
        with self._around(module):
            loader.exec_module(module)


class _Loader:
    """Stands in for a module's loader, and hands the running of its code to `load`."""

    def __init__(self, real: Any, load: Callable[[Any, ModuleType], None]) -> None:
        self._real = real
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        self._load(self._real, module)
