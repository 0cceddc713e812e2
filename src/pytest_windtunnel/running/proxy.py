"""What `with dag_maker(serialized=True)` yields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class SerializedDagProxy:
    """The author's Dag inside the block and the scheduler's after it."""

    __slots__ = ("_authored", "_current")

    def __init__(self, authored: Any, current: Callable[[], Any]) -> None:
        object.__setattr__(self, "_authored", authored)
        object.__setattr__(self, "_current", current)

    @property
    def task(self) -> Any:
        return self._authored.task

    def add_task(self, task: Any) -> None:
        self._authored.add_task(task)
        self._current()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._current())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._current(), name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._current() or bool(self._current() == other)

    def __hash__(self) -> int:
        return hash(self._authored.dag_id)

    def __repr__(self) -> str:
        return repr(self._current())
