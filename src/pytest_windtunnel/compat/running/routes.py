"""Finding the execution API's route for a request."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import sys
import warnings
from typing import Any

from fastapi import routing
from starlette.routing import compile_path

_PACKAGE = "airflow.api_fastapi.execution_api.routes"

# Most tasks need no others, and assembling the whole API takes a third of a second.
_COMMON = ("task-instances", "xcoms", "variables", "connections")

_Table = list[tuple[re.Pattern[str], Any]]


def find(method: str, path: str) -> tuple[Any, dict[str, str]] | None:
    """The route, and the parameters in the path."""
    for pattern, route in common() if path.split("/")[1] in _COMMON else _all():
        if method in route.methods and (found := pattern.match(path)):
            return route, found.groupdict()
    return None


def prepare() -> None:
    common()
    if "freezegun" in sys.modules:  # Pydantic cannot define a model while it fakes `datetime`.
        _all()


def _table(router: Any, prefix: str = "") -> _Table:
    # Since 0.137, FastAPI no longer flattens the routers that a router includes.
    routes = getattr(routing, "iter_route_contexts", iter)(router.routes)
    return [(compile_path(prefix + route.path)[0], route) for route in routes]


@functools.cache
def _all() -> _Table:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Airflow's, and not the running task's.
        return _table(importlib.import_module(_PACKAGE).execution_api_router)


@functools.cache
def common() -> _Table:
    """From their own modules, behind a package whose `__init__` has not run."""
    spec = importlib.util.find_spec(_PACKAGE)
    assert spec is not None
    unrun = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(_PACKAGE, unrun)
    try:
        modules = {name: importlib.import_module(f"{_PACKAGE}.{name.replace('-', '_')}") for name in _COMMON}
    finally:
        if sys.modules[_PACKAGE] is unrun:
            del sys.modules[_PACKAGE]
    return [entry for name, module in modules.items() for entry in _table(module.router, f"/{name}")]
