"""The one way to patch: `wrapped` for what is called, and `replaced` for any other attribute."""

from __future__ import annotations

import ctypes
import functools
import gc
import inspect
import io
import os
import pathlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, ClassMethodDescriptorType, FrameType
from typing import Any, NamedTuple

_ABSENT: Any = object()
_IMMUTABLE_TYPE = 1 << 8
_Wrappers = list[Callable[..., Any]]


class _Patch(NamedTuple):
    """What stands in a function's place, and the wrappers that it calls at present."""

    stand_in: object
    wrappers: _Wrappers


# Set by `keep_installed`: the patches that stay, by owner and name.
_kept: dict[tuple[object, str], _Patch] | None = None


def keep_installed() -> None:
    """Leave idle stand-ins in place. Changing a class makes each forked child rebuild Python's caches for it."""
    global _kept
    _kept = {}


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give the attribute another value for the length of the block."""
    own = vars(owner).get(name, _ABSENT)
    _assign(owner, name, value)
    try:
        yield
    finally:
        _assign(owner, name, own)


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Call `wrapper(real, *args, **kwargs)` in place of a function or of any kind of method."""
    own = vars(owner).get(name, _ABSENT)
    patch = _installed(owner, name)
    patch.wrappers.append(wrapper)
    try:
        yield
    finally:
        patch.wrappers.remove(wrapper)
        # A patch that somebody else has made meanwhile, as a conftest may, is to stay.
        if _kept is None and vars(owner).get(name) is patch.stand_in:
            _assign(owner, name, own)


@contextmanager
def pathlib_patched_too() -> Iterator[None]:
    """Give pathlib the present patches of `os` and `io`. In Python 3.10 it holds on to the functions themselves."""
    with ExitStack() as patches:
        if sys.version_info < (3, 11):
            patches.enter_context(replaced(pathlib._NormalAccessor, "open", staticmethod(io.open)))
            for name in ("listdir", "mkdir", "scandir", "stat"):
                patches.enter_context(
                    replaced(pathlib._NormalAccessor, name, staticmethod(getattr(os, name)))
                )
        yield


def _installed(owner: object, name: str) -> _Patch:
    """The kept patch of the function if it is still in place, and else a new one."""
    if _kept is not None:
        kept = _kept.get((owner, name))
        if kept is not None and vars(owner).get(name) is kept.stand_in:
            return kept
    wrappers: _Wrappers = []
    patch = _Patch(_stand_in(inspect.getattr_static(owner, name), wrappers), wrappers)
    _assign(owner, name, patch.stand_in)
    if _kept is not None:
        _kept[owner, name] = patch
    return patch


def caller() -> FrameType:
    """The frame that called the patched function. Call it from within a wrapper."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is not globals():
        frame = frame.f_back
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


def _assign(owner: object, name: str, value: object) -> None:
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
    real = original
    if is_decorated:
        real = original.__func__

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
    if is_decorated:
        return type(original)(call)
    return call


class _BuiltinStandIn:
    """A stand-in for a built-in function. Unlike a Python function, it does not become a method in a class."""

    def __init__(self, real: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self._real = real
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._call(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules[self._real.__module__], self._real.__name__)

    def __deepcopy__(self, memo: object) -> _BuiltinStandIn:
        return self
