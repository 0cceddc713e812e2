"""Hooks for a project's root conftest.py."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any


def pytest_airflow_wrap_parse(path: Path) -> AbstractContextManager[Any] | Iterator[None] | None:
    """Wrap the import of each Dag file, in the process that imports it.

    Return a context manager, or yield once as a fixture does.
    """


def pytest_airflow_rules() -> Iterable[Callable[..., Iterable[Any]]] | None:
    """Return house rules: functions that take the corpus and yield findings. Each gets a `::smoke::` item."""
