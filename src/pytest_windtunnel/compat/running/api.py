"""Airflow 3's execution API, as plain function calls in the caller's thread.

The client and the route functions are Airflow's. Left out is the server between them: its layer
for older clients takes seconds to generate, and its threads double the cost of every request.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from types import ModuleType
from typing import Any

import httpx
from airflow import settings
from airflow.sdk.api.client import Client
from airflow.sdk.execution_time import task_runner
from airflow.utils.session import create_session
from fastapi import HTTPException, Response
from fastapi.encoders import jsonable_encoder
from sqlalchemy.exc import IntegrityError

from pytest_windtunnel.compat.running import endpoints, logs, routes


class _TaskRunnerModule(ModuleType):
    """Hides the task's supervisor from the routes, which would ask it in place of the database.

    Airflow deletes the name during each request, and that breaks a task's other threads.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "SUPERVISOR_COMMS" and logs.serving.get():
            raise AttributeError(name)
        return super().__getattribute__(name)


@contextmanager
def serving() -> Iterator[None]:
    """Within it, this thread is on the server's side."""
    token = logs.serving.set(True)
    try:
        yield
    finally:
        logs.serving.reset(token)


@contextmanager
def _own_scoped_session() -> Iterator[None]:
    """Routes commit and close the thread's session, which is also the test's."""
    registry = settings.Session.registry
    tests_own = registry()
    registry.clear()
    try:
        yield
    finally:
        settings.Session.remove()
        registry.set(tests_own)


class _Transport(httpx.BaseTransport):
    def handle_request(self, request: httpx.Request) -> httpx.Response:
        found = routes.find(request.method, request.url.path)
        if found is None:
            return httpx.Response(404, json={"detail": "Not Found"})
        # In a copy, or the log fields that a route binds would stay on the task's lines.
        return copy_context().run(_respond, request, *found)


def _respond(request: httpx.Request, route: Any, path: dict[str, str]) -> httpx.Response:
    response = Response(status_code=route.status_code or 200)
    try:
        with serving(), _own_scoped_session(), create_session(scoped=False) as session:
            value = endpoints.call(route.endpoint, endpoints.Call(request, path, session, response))
            if isinstance(value, Response):
                return httpx.Response(value.status_code, headers=value.headers.raw, content=bytes(value.body))
            content = _encode(route, value)
    except HTTPException as refusal:
        return httpx.Response(refusal.status_code, json={"detail": jsonable_encoder(refusal.detail)})
    except IntegrityError:
        return httpx.Response(409, json={"detail": {"reason": "Unique constraint violation"}})
    except endpoints.InvalidRequest as invalid:
        return httpx.Response(422, json={"detail": str(invalid)})
    headers = {"content-type": "application/json", **response.headers, "content-length": str(len(content))}
    return httpx.Response(response.status_code, headers=headers, content=content)


def _encode(route: Any, value: Any) -> bytes:
    if route.response_model is None:
        return json.dumps(jsonable_encoder(value)).encode()
    model = endpoints.adapter(route.response_model)
    checked = model.validate_python(value, from_attributes=True)
    return model.dump_json(checked, by_alias=True, exclude_unset=route.response_model_exclude_unset)


class _Client(Client):
    def request(self, *args: Any, **kwargs: Any) -> Any:
        # Past the SDK's retries: nothing here gets better by waiting.
        return httpx.Client.request(self, *args, **kwargs)


@functools.cache
def client() -> Any:
    routes.prepare()
    task_runner.__class__ = _TaskRunnerModule
    made = _Client(base_url=None, token="", dry_run=True, transport=_Transport())
    made.base_url = "http://in-process.invalid./"
    return made
