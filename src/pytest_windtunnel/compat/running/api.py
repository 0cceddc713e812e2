"""Airflow 3's execution API in this process.

The routes are Airflow's. Left out is the layer that serves older clients, which takes seconds
to generate: the client here is always of the server's own version.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from unittest import mock

import httpx
from a2wsgi import ASGIMiddleware
from airflow.api_fastapi.common.dagbag import dag_bag_from_app
from airflow.api_fastapi.execution_api import app as app_module
from airflow.api_fastapi.execution_api.deps import DepContainer
from airflow.api_fastapi.execution_api.routes import execution_api_router
from airflow.models import dagbag
from airflow.sdk.api.client import Client
from airflow.sdk.execution_time import task_runner
from fastapi import FastAPI

from pytest_windtunnel.compat.version import AIRFLOW

_serving = ContextVar("serving", default=False)


class _TaskRunnerModule(ModuleType):
    """Hides the task's supervisor from the routes, which would ask it in place of the database.

    Airflow deletes the name during each request, and that breaks a task's other threads.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "SUPERVISOR_COMMS" and _serving.get():
            raise AttributeError(name)
        return super().__getattribute__(name)


@contextmanager
def serving() -> Iterator[None]:
    """Within it, this thread is on the server's side."""
    token = _serving.set(True)
    try:
        yield
    finally:
        _serving.reset(token)


class _Client(Client):
    def request(self, *args: Any, **kwargs: Any) -> Any:
        # Past the SDK's retries: nothing here gets better by waiting.
        kwargs["headers"] = {"content-type": "application/json", **(kwargs.get("headers") or {})}
        return httpx.Client.request(self, *args, **kwargs)


def _plain_app(**_: Any) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(execution_api_router)
    if AIRFLOW >= (3, 3):
        from airflow.api_fastapi.common.exceptions import init_error_handlers

        init_error_handlers(app)
    return app


async def _no_services() -> None:
    """They only issue tokens."""


async def _new_dag_bag() -> Any:
    """One for each request: a cache would serve the Dag of an earlier test."""
    if AIRFLOW >= (3, 1):
        return dagbag.DBDagBag()
    return dagbag.DagBag(read_dags_from_db=True, collect_dags=False)


@functools.cache
def client() -> Any:
    with mock.patch.object(app_module, "create_task_execution_api_app", _plain_app):
        app = app_module.InProcessExecutionAPI().app  # It turns authentication off.
    app.dependency_overrides[DepContainer.dependency] = _no_services
    app.dependency_overrides[dag_bag_from_app] = _new_dag_bag
    task_runner.__class__ = _TaskRunnerModule

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        with serving():
            await app(scope, receive, send)

    transport = httpx.WSGITransport(app=ASGIMiddleware(serve))  # type: ignore[arg-type]
    made = _Client(base_url=None, token="", dry_run=True, transport=transport)
    made.base_url = "http://in-process.invalid./"
    return made
