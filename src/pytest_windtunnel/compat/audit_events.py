"""Listen to Python's audit events for a while. An audit hook cannot be removed, so one serves every listener."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

# It is called with the event's own arguments.
Listener = Callable[..., object]

_listeners: dict[str, list[Listener]] = {}


@contextmanager
def listening(listeners: Mapping[str, Listener]) -> Iterator[None]:
    """Calls each listener before the act that its event stands for."""
    _install_hook()
    for event, listener in listeners.items():
        _listeners.setdefault(event, []).append(listener)
    try:
        yield
    finally:
        for event, listener in listeners.items():
            _listeners[event].remove(listener)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_dispatch)


def _dispatch(event: str, arguments: tuple[object, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(*arguments)
