"""Wrap one of Airflow's functions for a while."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper(real, *args, **kwargs)` in place of a function, method, classmethod or staticmethod."""
    own = name in vars(owner)
    original = inspect.getattr_static(owner, name)
    bound = isinstance(original, classmethod | staticmethod)
    real = original.__func__ if bound else original

    @functools.wraps(real)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(real, *args, **kwargs)

    setattr(owner, name, type(original)(replacement) if bound else replacement)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
