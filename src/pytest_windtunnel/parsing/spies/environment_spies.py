"""Notice which environment variables running code reads, by name or by walking them all."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.user_code import (
    UserCode,
    is_library_loading,
    outer_caller,
    read_source,
    shared_tree,
)

_EVERY_NAME = ("",)
# Walks whose purpose does not show in their loop, by module.
_SOUGHT = {
    # Its options are all part of the cache's key.
    "airflow": (),
    "pytest_windtunnel": (),
    # They copy the environment for a program that tells them about this machine, or to put it back later.
    "platform": (),
    "ctypes.util": (),
    "git.cmd": (),
    "unittest.mock": (),
    "fsspec.config": ("FSSPEC_",),
    "urllib.request": ("_PROXY",),
}


@contextmanager
def watch_environment(
    user_code: UserCode, on_read: Callable[[str], object], on_walk: Callable[[str], object] | None = None
) -> Iterator[None]:
    """`on_read` gets the name of each variable that is read, and `on_walk` a part of the names that a walk seeks.

    That part is in upper case, and empty where any name may matter. What a walk passes over does not count as read.
    """
    walking: dict[tuple[CodeType, int], tuple[str, ...]] = {}

    def read(real: Callable[..., Any], environ: object, name: Any) -> Any:
        __tracebackhide__ = True
        if isinstance(name, str) and not walking:
            on_read(name)
            return real(environ, name)
        frame = outer_caller()[0]
        # This package reads by bytes what is not to count.
        if isinstance(name, str) or (isinstance(name, bytes) and _package(frame) != "pytest_windtunnel"):
            text = os.fsdecode(name)
            if any(part in text.upper() for part in walking.get((frame.f_code, frame.f_lineno), _EVERY_NAME)):
                on_read(text)
        return real(environ, name)

    def walk(real: Callable[..., Any], environ: object) -> Any:
        frame = outer_caller()[0]
        parts = tuple(part.upper() for part in _sought(frame))
        # A library that copies the environment as it loads looks up no Variable by that.
        is_idle = parts == _EVERY_NAME and is_library_loading(frame, user_code)
        walking[frame.f_code, frame.f_lineno] = () if is_idle else parts
        if on_walk:
            for part in parts:
                on_walk(part)
        return real(environ)

    with wrapped(type(os.environ), "__getitem__", read), wrapped(type(os.environ), "__iter__", walk):
        yield


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _sought(frame: FrameType) -> tuple[str, ...]:
    """Parts of the names that can matter to the walk in this frame."""
    module, package = str(frame.f_globals.get("__name__")), _package(frame)
    for known in (module, package):
        if known in _SOUGHT and not module.startswith("airflow.providers."):
            return _SOUGHT[known]
    if package == "pydantic_settings":
        return _settings_fields(frame)
    if package == "dotenv" and isinstance(value := frame.f_locals.get("value"), str):
        return tuple(re.findall(r"\$\{([^}:]*)", value))
    return _prefixes(frame) or _EVERY_NAME


def _settings_fields(frame: FrameType | None) -> tuple[str, ...]:
    while frame and _package(frame) == "pydantic_settings":
        source = frame.f_locals.get("self")
        if type(source).__name__ == "EnvSettingsSource" and hasattr(source, "env_prefix"):
            prefix, fields = vars(source)["env_prefix"], vars(source)["settings_cls"].model_fields
            aliases = [field.validation_alias or field.alias for field in fields.values()]
            return (*(prefix + name for name in fields), *re.findall(r"'([^']*)'", repr(aliases)))
        frame = frame.f_back
    return _EVERY_NAME


def _prefixes(frame: FrameType) -> tuple[str, ...]:
    """Those of a loop over the environment that does nothing unless `name.startswith(...)`."""
    for node in ast.walk(shared_tree(read_source(frame.f_code.co_filename))):
        match node:
            case (
                ast.For(target, walked, [ast.If(test, _, [])])
                | ast.DictComp(generators=[ast.comprehension(target, walked, [test, *_])])
                | ast.ListComp(generators=[ast.comprehension(target, walked, [test, *_])])
                | ast.SetComp(generators=[ast.comprehension(target, walked, [test, *_])])
                | ast.GeneratorExp(generators=[ast.comprehension(target, walked, [test, *_])])
            ) if node.lineno <= frame.f_lineno <= (walked.end_lineno or 0):
                name = ast.unparse(target.elts[0] if isinstance(target, ast.Tuple) else target)
                is_plain = re.fullmatch(r"(os\.)?environ(\.(items|keys)\(\))?", ast.unparse(walked))
                match test:
                    case ast.Call(ast.Attribute(ast.Name(tested), "startswith"), [given]) if (
                        is_plain and tested == name
                    ):
                        return _texts(given, frame)
    return ()


def _texts(node: ast.expr, frame: FrameType) -> tuple[str, ...]:
    match node:
        case ast.Constant(value):
            found: object = value
        case ast.Name(name):
            found = frame.f_locals.get(name, frame.f_globals.get(name))
        case ast.Tuple(members):
            found = tuple(getattr(member, "value", None) for member in members)
        case _:
            return ()
    texts = found if isinstance(found, tuple) else (found,)
    return texts if all(isinstance(text, str) for text in texts) else ()
