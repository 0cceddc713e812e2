"""Patching a library that may be loaded already, may be loaded later, or may never be."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.compat.patching import replaced, wrapped

Wrapper = Callable[..., Any]
# By module, and then by the dotted path within it, such as "Session.request".
LibraryWrappers = Mapping[str, Mapping[str, Wrapper]]

_IMMUTABLE_TYPE = 1 << 8
# In CPython's type object, `tp_flags` follows the object header and 19 pointer-sized fields.
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


@contextmanager
def libraries_wrapped(table: LibraryWrappers) -> Iterator[None]:
    """Apply `wrapped` to each function of the table, as soon as its module is loaded. No module is imported."""
    with ExitStack() as patches:
        for module, wrappers in table.items():
            patch = functools.partial(_wrap_module, module, wrappers, patches)
            if module in sys.modules:
                patch()
            else:
                watch = ImportWatch(module, after=patch)
                patches.callback(watch.cancel)
        yield


def _wrap_module(module: str, wrappers: Mapping[str, Wrapper], patches: ExitStack) -> None:
    for path, wrapper in wrappers.items():
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, sys.modules[module])
            inspect.getattr_static(owner, name)
        except AttributeError:
            # This version of the library lacks it, or a conftest has put a stub in the library's place.
            continue
        is_async = inspect.iscoroutinefunction(getattr(owner, name))
        patches.enter_context(_mutable(owner))
        patches.enter_context(wrapped(owner, name, wrapper))
        if is_async:
            patches.enter_context(replaced(owner, name, _as_async(vars(owner)[name])))


def _as_async(function: Any) -> Any:
    """The function as an `async def`, by which `mock.patch` knows to put an AsyncMock in its place."""
    if isinstance(function, classmethod):
        return classmethod(_as_async(function.__func__))

    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return await function(*args, **kwargs)

    return call


@contextmanager
def _mutable(owner: object) -> Iterator[None]:
    """Let `setattr` change a class that is written in C. Only that way does a new `__init__` take effect."""
    if not isinstance(owner, type) or not owner.__flags__ & _IMMUTABLE_TYPE:
        yield
        return
    flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
    if flags.value != owner.__flags__:
        raise RuntimeError(f"{owner.__name__} cannot be patched: this Python lays out its classes otherwise.")
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        yield
    finally:
        flags.value |= _IMMUTABLE_TYPE
