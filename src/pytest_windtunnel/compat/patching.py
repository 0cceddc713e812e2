"""The one way to patch: `wrapped` for what is called, and `replaced` for any other attribute."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, ClassMethodDescriptorType, FrameType
from typing import Any

_ABSENT: Any = object()
_IMMUTABLE_TYPE = 1 << 8
_Wrappers = list[Callable[..., Any]]
# With `keep_installed`: the stand-in and its active wrappers, by owner and name.
_kept: dict[tuple[Any, str], tuple[Any, _Wrappers]] | None = None


def keep_installed() -> None:
    """Leave idle stand-ins in place. Changing a class makes each forked child rebuild Python's caches for it."""
    global _kept
    _kept = {}


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    _assign(owner, name, value)
    try:
        yield
    finally:
        _assign(owner, name, own)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper(real, *args, **kwargs)` in place of a function or of any kind of method."""
    own = vars(owner).get(name, _ABSENT)
    stand_in, wrappers = (_kept or {}).get((owner, name), (None, []))
    if own is not stand_in:
        wrappers = []
        stand_in = _stand_in(inspect.getattr_static(owner, name), wrappers)
        _assign(owner, name, stand_in)
        if _kept is not None:
            _kept[owner, name] = stand_in, wrappers
    wrappers.append(wrapper)
    try:
        yield
    finally:
        wrappers.remove(wrapper)
        # A patch that somebody else has made meanwhile, as a conftest may, is to stay.
        if _kept is None and vars(owner).get(name) is stand_in:
            _assign(owner, name, own)


def caller() -> FrameType:
    """For a wrapper: the frame that called the patched function."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is not globals():
        frame = frame.f_back
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        # A subclass in place of `datetime` would change what Airflow serializes.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _stand_in(original: Any, wrappers: _Wrappers) -> Any:
    is_decorated = isinstance(original, classmethod | staticmethod)
    real = original.__func__ if is_decorated else original

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        outermost = real
        for wrapper in wrappers:
            outermost = functools.partial(wrapper, outermost)
        return outermost(*args, **kwargs)

    if type(original) in (BuiltinFunctionType, _BuiltinStandIn):
        return _BuiltinStandIn(original, call)
    if type(original) is ClassMethodDescriptorType:
        return classmethod(call)
    return type(original)(call) if is_decorated else call


class _BuiltinStandIn:
    """Takes a built-in function's place. Unlike a Python function, it does not become a method in a class."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._real, self._call = real, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._call(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules[self._real.__module__], self._real.__name__)

    def __deepcopy__(self, memo: object) -> _BuiltinStandIn:
        return self
