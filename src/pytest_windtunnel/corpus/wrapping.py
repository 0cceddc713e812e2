"""Enter a project's `pytest_airflow_wrap_parse` hook, in whichever style it is written."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any


class WrapParseError(Exception):
    """The hook failed, which says nothing about the Dag file."""


def enter(stack: ExitStack, hook: Callable[..., Any], path: str) -> None:
    try:
        result = hook(**({"path": Path(path)} if "path" in inspect.signature(hook).parameters else {}))
        if isinstance(result, Generator):
            # It may return without yielding, for a file that it has no business with.
            next(result, None)
            stack.callback(_finish, result)
        elif result is not None:
            for manager in result if isinstance(result, list | tuple) else [result]:
                stack.enter_context(manager)
    except Exception as error:
        raise _blamed(error) from error


def _finish(generator: Generator[Any, None, Any]) -> None:
    try:
        next(generator, None)
        generator.close()
    except Exception as error:
        raise _blamed(error) from error


def _blamed(error: Exception) -> WrapParseError:
    return WrapParseError(f"pytest_airflow_wrap_parse raised {type(error).__name__}: {error}")
