"""Wrap one of Airflow's functions for a while."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_Wrappers = list[Callable[..., Any]]
# With `keep_installed`: the stand-in and its active wrappers, by owner and name.
_kept: dict[tuple[Any, str], tuple[Any, _Wrappers]] | None = None


def keep_installed() -> None:
    """Leave idle stand-ins in place. Changing a class makes each forked child rebuild Python's caches for it."""
    global _kept
    _kept = {}


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper(real, *args, **kwargs)` in place of a function, method, classmethod or staticmethod."""
    own = vars(owner).get(name)
    stand_in, wrappers = (_kept or {}).get((owner, name), (None, []))
    if own is None or own is not stand_in:
        wrappers = []
        stand_in = _stand_in(inspect.getattr_static(owner, name), wrappers)
        setattr(owner, name, stand_in)
        if _kept is not None:
            _kept[owner, name] = stand_in, wrappers
    wrappers.append(wrapper)
    try:
        yield
    finally:
        wrappers.pop()
        if _kept is None:
            delattr(owner, name) if own is None else setattr(owner, name, own)


def _stand_in(original: Any, wrappers: _Wrappers) -> Any:
    bound = isinstance(original, classmethod | staticmethod)
    real = original.__func__ if bound else original

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return functools.reduce(lambda inner, wrapper: functools.partial(wrapper, inner), wrappers, real)(
            *args, **kwargs
        )

    return type(original)(call) if bound else call
