"""Modules that are imported but out of sight, until a file imports them itself."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from pytest_windtunnel.corpus.preload.effects import Baseline, Effects
from pytest_windtunnel.corpus.tracing import Trace, also_read, tracing
from pytest_windtunnel.corpus.usercode import UserCode


@dataclass(eq=False)
class _Batch:
    """What one import in the template brought in."""

    # In the order in which they finished, so that each module's imports stand before it.
    names: list[str]
    effects: Effects
    trace: Trace
    seconds: float
    # It did something that each file must be seen to do, such as a lookup or a connection.
    unshareable: bool
    environ: dict[str, str | None] = field(default_factory=dict)


class Stash:
    def __init__(self, user_code: UserCode, environ: dict[str, str]) -> None:
        self._user_code, self._environ = user_code, environ
        self._modules: dict[str, tuple[Any, _Batch, int]] = {}
        self._tried: set[str] = set()
        self._baseline: Baseline | None = None
        self._path = list(sys.path)
        self._shown: set[str] = set()
        self._redone: list[_Batch] = []
        # Called in a child whose file would get another result from its own import. It does not return.
        self.give_up: Callable[[], object] = lambda: None
        # The time that the revealed libraries took to import, which production pays on every parse.
        self.seconds = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._modules

    def peek(self, name: str) -> Any:
        """A hidden module, which may come into sight with another and so without an import of its own."""
        return self._modules[name][0] if name in self._modules else None

    def is_new(self, name: str) -> bool:
        if name in self._tried or name in self._modules or name in sys.modules:
            return False
        package, _, child = name.rpartition(".")
        parent = self._modules[package][0] if package in self._modules else sys.modules.get(package)
        # `from package import name` is often of a function.
        return parent is None or ("__path__" in vars(parent) and child not in vars(parent))

    def forget_baseline(self) -> None:
        """For when the template itself has changed modules, which no library is to be blamed for."""
        self._baseline = None

    def load(self, name: str, looked_up: list[object]) -> None:
        """`looked_up` grows with each Variable or Connection lookup."""
        self._tried.add(name)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        with tracing(self._user_code, self._environ) as trace:
            if not self._baseline:
                self._baseline = Baseline(
                    {name: each[0] for name, each in self._modules.items()} | sys.modules
                )
            threads, lookups = threading.active_count(), len(looked_up)
            visible, started = set(sys.modules), time.perf_counter()
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
        seconds = time.perf_counter() - started
        names = [each for each in sys.modules if each not in visible]
        fresh = {each: sys.modules[each] for each in names if each not in self._modules}
        effects = self._baseline.changes(list(sys.modules) if fresh else ())
        # Attaching a module to its package is part of revealing that one module.
        effects.attributes = [each for each in effects.attributes if not _is_child(each[0], each[1], each[3])]
        own = bool(self._user_code.modules(fresh))
        unshareable = (
            own or trace.used_network or len(looked_up) > lookups or threading.active_count() > threads
        )
        unshareable |= any(batch.unshareable for batch in self._redone)
        # Production's processor imports Airflow's own modules ahead too.
        seconds = 0.0 if name.startswith("airflow.") else seconds
        batch = _Batch(names, effects, trace, seconds, unshareable)
        for each in (effects, *(earlier.effects for earlier in reversed(self._redone))):
            each.undo()
        batch.environ = {
            each[4:]: os.environ.get(each[4:]) for each in trace.inputs if each.startswith("env:")
        }
        self._modules |= {
            each: (fresh[each], batch, index) for index, each in enumerate(names) if each in fresh
        }
        self._hide(names)
        self._baseline.remember(fresh)
        self._shown, self._redone, self.seconds = set(), [], 0.0

    def _hide(self, names: list[str]) -> None:
        for name in names:
            package, _, child = name.rpartition(".")
            members = getattr(sys.modules.get(package), "__dict__", {})
            if members.get(child) is sys.modules[name]:
                del members[child]
        for name in names:
            del sys.modules[name]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # A module that was shown once and is asked for again is being reloaded, and must really run.
        if name not in self._modules or name in self._shown:
            return None
        real = getattr(self._modules[name][0], "__dict__", {}).get("__spec__")
        spec = copy.copy(real) if real and real.name == name else ModuleSpec(name, None)
        spec.loader = _Revealer(real and real.loader, self._reveal)
        return spec

    def _reveal(self, name: str) -> None:
        sys.modules.pop(name, None)
        wanted = [name]
        reached: dict[_Batch, int] = {}
        for each in wanted:
            if each in self._modules and each not in self._shown and each not in sys.modules:
                _, batch, index = self._modules[each]
                self._shown.add(each)
                # Also the packages above it, which finished later.
                wanted += [*batch.names[reached.get(batch, 0) : index], each.rpartition(".")[0]]
                reached[batch] = max(reached.get(batch, 0), index)
        names = [each for each in dict.fromkeys(wanted) if each in self._shown and each not in sys.modules]
        batches = [batch for batch in reached if batch not in self._redone]
        if any(map(self._would_differ, batches)) or self._are_shadowed(names):
            self.give_up()
        sys.modules.update({each: self._modules[each][0] for each in reversed(names)})
        for each in names:
            package, _, child = each.rpartition(".")
            if members := getattr(sys.modules.get(package), "__dict__", None):
                members.setdefault(child, sys.modules[each])
        for batch in reversed(batches):
            batch.effects.redo()
            also_read(batch.trace)
            self._redone.append(batch)
            self.seconds += batch.seconds

    def _would_differ(self, batch: _Batch) -> bool:
        ours = {name for earlier in self._redone for name, _, _ in earlier.effects.variables}
        changed = (os.environ.get(name) != value for name, value in batch.environ.items() if name not in ours)
        return batch.unshareable or any(changed)

    def _are_shadowed(self, names: Iterable[str]) -> bool:
        """Whether the file has put a folder or a zip with its own copy ahead of the installed one."""
        ours = {path for batch in self._redone for _, path in batch.effects.paths}
        last = max((index for index, path in enumerate(sys.path) if path in self._path), default=0)
        ahead = [path for path in sys.path[:last] if path not in self._path and path not in ours]
        return bool(ahead) and any(PathFinder.find_spec(name, ahead) for name in names if "." not in name)


def _is_child(owner: Any, name: str, value: Any) -> bool:
    return isinstance(owner, ModuleType) and sys.modules.get(f"{owner.__name__}.{name}") is value


class _Revealer:
    """The import system takes whatever stands in `sys.modules` after `exec_module`."""

    def __init__(self, real: Any, reveal: Callable[[str], None]) -> None:
        self._real, self._reveal = real, reveal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._reveal(module.__name__)
