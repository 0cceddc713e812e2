"""What an import changed outside its own modules, so that it can be undone and done again."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

_ABSENT: Any = object()


@dataclass
class Effects:
    # The owner, the attribute, its value before and its value after.
    attributes: list[tuple[Any, str, Any, Any]] = field(default_factory=list)
    variables: list[tuple[str, str | None, str | None]] = field(default_factory=list)
    paths: list[tuple[int, str]] = field(default_factory=list)

    def undo(self) -> None:
        for owner, name, before, _ in self.attributes:
            _assign(owner, name, before)
        for name, was, _ in self.variables:
            _export(name, was)
        for _, path in self.paths:
            sys.path.remove(path)

    def redo(self) -> None:
        for owner, name, _, after in self.attributes:
            _assign(owner, name, after)
        for name, _, value in self.variables:
            _export(name, value)
        for index, path in self.paths:
            sys.path.insert(index, path)


class Baseline:
    """The contents of modules and their classes, before an import."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._copies: dict[str, list[tuple[Any, dict[str, Any]]]] = {}
        self._environ, self._path = dict(os.environ), list(sys.path)
        self.remember(modules)

    def remember(self, modules: Mapping[str, Any]) -> None:
        for name, module in modules.items():
            if (
                name not in self._copies
                and type(module) is ModuleType
                and not name.startswith("pytest_windtunnel")
            ):
                members = dict(vars(module))
                # `type(...)`, because isinstance would wake a lazy proxy.
                classes = [each for each in members.values() if issubclass(type(each), type)]
                own = [(cls, dict(vars(cls))) for cls in classes if vars(cls).get("__module__") == name]
                self._copies[name] = [(module, members), *own]

    def changes(self, modules: Iterable[str]) -> Effects:
        effects = Effects()
        for owner, copy in (pair for name in modules for pair in self._copies.get(name, ())):
            try:
                if vars(owner) == copy:
                    continue
            except Exception:
                pass  # A changed value that cannot be compared, such as an array.
            for name, value in list(vars(owner).items()):
                if value is (before := copy.get(name, _ABSENT)):
                    continue
                if _is_patch(owner, name, before, value):
                    effects.attributes.append((owner, name, before, value))
                else:
                    copy[name] = value
        for name in {name for name, _ in dict(os.environ).items() ^ self._environ.items()}:
            effects.variables.append((name, self._environ.get(name), os.environ.get(name)))
        effects.paths = [(index, path) for index, path in enumerate(sys.path) if path not in self._path]
        return effects


def _is_patch(owner: Any, name: str, before: Any, after: Any) -> bool:
    """As opposed to a counter or a cache that a library keeps for itself, which must stay in step."""
    if owner is builtins or callable(after) or type(after) in (classmethod, staticmethod, property):
        return before is not None
    if name.startswith("_"):
        return False
    return before is not None and not (type(after) is int and "count" in name.lower())


def _assign(owner: Any, name: str, value: Any) -> None:
    # Past any metaclass, which may refuse or react.
    base: Any = type if isinstance(owner, type) else ModuleType
    with contextlib.suppress(AttributeError, TypeError):
        base.__delattr__(owner, name) if value is _ABSENT else base.__setattr__(owner, name, value)


def _export(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})
