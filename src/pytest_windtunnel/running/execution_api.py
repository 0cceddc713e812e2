"""Airflow 3's execution API, as plain function calls in the caller's thread.

The client and the route functions are Airflow's. Left out is the server between them: its layer
for older clients takes seconds to generate, and its threads double the cost of every request.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints
from uuid import UUID

from fastapi import APIRouter, HTTPException, Response, params, routing
from fastapi.encoders import jsonable_encoder
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from starlette.routing import compile_path

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.names import httpx
from pytest_windtunnel.compat.run_protocols import AirflowObject
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import logs

_PACKAGE = str(names.place_of("api_routes"))
# The first parts of the paths that most tasks use. Assembling the whole API takes a third of a second.
_COMMON = ("task-instances", "xcoms", "variables", "connections")
_REQUIRED = inspect.Parameter.empty

# The task instance whose supervisor is making requests. A real server reads it from the request's token.
_caller: ContextVar[UUID] = ContextVar("caller")
_cached_adapter = functools.cache(TypeAdapter)


class _RouteEntry(NamedTuple):
    pattern: re.Pattern[str]
    route: routing.APIRoute


class _RouteMatch(NamedTuple):
    route: routing.APIRoute
    path_parameters: dict[str, str]


@dataclass
class _RouteCall:
    """What the arguments of a route function are taken from."""

    request: httpx.Request
    path_parameters: dict[str, str]
    session: Session
    response: Response
    # Closes, after the route, what its dependencies have opened.
    closing: ExitStack


# Gives one argument of a route function its value.
_ArgumentSource = Callable[[_RouteCall], object]


class _InvalidRequest(Exception):
    """An argument does not fit its declared type."""


@functools.cache
def client() -> AirflowObject:
    """The task SDK's client of the execution API, wired to the route functions."""
    _common_routes()
    if "freezegun" in sys.modules:  # Pydantic cannot define a model while it fakes `datetime`.
        _all_routes()
    names.task_runner.__class__ = _TaskRunnerModule
    return _DirectClient(base_url=None, token="", dry_run=True)


@contextmanager
def called_by(ti_id: UUID) -> Iterator[None]:
    """Let the routes know which task instance makes the requests of this block."""
    token = _caller.set(ti_id)
    try:
        yield
    finally:
        _caller.reset(token)


class _DirectClient(names.ApiClient):
    def request(self, method: str, url: str, **options: object) -> httpx.Response:
        """Call the route. The SDK's retries are left out, since nothing here gets better by waiting."""
        request = httpx.Request(
            method,
            f"http://in-process.invalid./{url.lstrip('/')}",
            content=options.get("content"),
            json=options.get("json"),
            params=options.get("params"),
            headers=options.get("headers"),
        )
        match = _find_route(request.method, request.url.path)
        if match is None:
            response = httpx.Response(404, json={"detail": "Not Found"})
        else:
            # In a copy, or the log fields that a route binds would stay on the task's lines.
            response = copy_context().run(_respond, request, match)
        response.request = request
        for hook in self.event_hooks["response"]:
            hook(response)
        return response


class _TaskRunnerModule(ModuleType):
    """Hides the task's supervisor from the routes, which would ask it in place of the database.

    Airflow deletes the name during each request, and that breaks a task's other threads.
    """

    def __getattribute__(self, name: str) -> object:
        if name == "SUPERVISOR_COMMS" and logs.serving.get():
            raise AttributeError(name)
        return super().__getattribute__(name)


def _find_route(method: str, path: str) -> _RouteMatch | None:
    first_part, _, _ = path.removeprefix("/").partition("/")
    load_routes = _all_routes
    if first_part in _COMMON:
        load_routes = _common_routes
    for pattern, route in load_routes():
        if method not in route.methods:
            continue
        found = pattern.match(path)
        if found:
            return _RouteMatch(route, found.groupdict())
    return None


@functools.cache
def _all_routes() -> list[_RouteEntry]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are Airflow's, and not the running task's.
        return _entries_of(names.api_routes.execution_api_router)


@functools.cache
def _common_routes() -> list[_RouteEntry]:
    entries = []
    with _package_left_unrun():
        for prefix in _COMMON:
            module = importlib.import_module(f"{_PACKAGE}.{prefix.replace('-', '_')}")
            entries += _entries_of(module.router, f"/{prefix}")
    return entries


@contextmanager
def _package_left_unrun() -> Iterator[None]:
    """Let the routes' modules be imported without their package's `__init__`, which assembles the whole API."""
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None:
        raise names.missing("api_routes")
    unrun = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(_PACKAGE, unrun)
    try:
        yield
    finally:
        if sys.modules[_PACKAGE] is unrun:
            del sys.modules[_PACKAGE]


def _entries_of(router: APIRouter, prefix: str = "") -> list[_RouteEntry]:
    # Since 0.137, FastAPI no longer flattens the routers that a router includes.
    flatten: Callable[..., Iterator[routing.APIRoute]] = getattr(routing, "iter_route_contexts", iter)
    entries = []
    for route in flatten(router.routes):
        pattern, _, _ = compile_path(prefix + route.path)
        entries.append(_RouteEntry(pattern, route))
    return entries


def _respond(request: httpx.Request, match: _RouteMatch) -> httpx.Response:
    """Call the route, and turn its errors into responses as the server would."""
    try:
        with (
            logs.on_servers_side(),
            _own_scoped_session(),
            names.create_session(scoped=False) as session,
            ExitStack() as closing,
        ):
            response = Response(status_code=match.route.status_code or 200)
            call = _RouteCall(request, match.path_parameters, session, response, closing)
            value = _call(match.route.endpoint, call)
            return _response_with(value, match.route, response)
    except HTTPException as refusal:
        return httpx.Response(refusal.status_code, json={"detail": jsonable_encoder(refusal.detail)})
    except IntegrityError:
        return httpx.Response(409, json={"detail": {"reason": "Unique constraint violation"}})
    except _InvalidRequest as invalid:
        return httpx.Response(422, json={"detail": str(invalid)})


@contextmanager
def _own_scoped_session() -> Iterator[None]:
    """Give the route a scoped session of its own. It commits and closes the thread's, which is also the test's."""
    registry = names.settings.Session.registry
    tests_own = registry()
    registry.clear()
    try:
        yield
    finally:
        names.settings.Session.remove()
        registry.set(tests_own)


def _response_with(value: object, route: routing.APIRoute, response: Response) -> httpx.Response:
    """What the client gets for a route's return value. `response` has the status and headers that the route set."""
    if isinstance(value, Response):
        return httpx.Response(value.status_code, headers=value.headers.raw, content=bytes(value.body))
    content = _encode(route, value)
    headers = {"content-type": "application/json"}
    headers.update(response.headers)
    headers["content-length"] = str(len(content))
    return httpx.Response(response.status_code, headers=headers, content=content)


def _encode(route: routing.APIRoute, value: object) -> bytes:
    if route.response_model is None:
        return json.dumps(jsonable_encoder(value)).encode()
    model = _cached_adapter(route.response_model)
    checked = model.validate_python(value, from_attributes=True)
    return model.dump_json(checked, by_alias=True, exclude_unset=route.response_model_exclude_unset)


def _call(function: Callable[..., object], call: _RouteCall) -> object:
    """Call a route function, or one of its dependencies, with the arguments that it declares."""
    arguments = {name: source(call) for name, source in _plan(function).items()}
    result = function(**arguments)
    if inspect.isgenerator(result):
        # A dependency yields its value, and tidies up after the route.
        dependency = contextmanager(lambda: result)
        return call.closing.enter_context(dependency())
    if not inspect.iscoroutine(result):
        return result
    try:
        # It is declared async only to spare the server a thread, so its first step is its last.
        result.send(None)
    except StopIteration as finished:
        return finished.value
    raise NotImplementedError(f"{function.__name__} waits for the API server's event loop.")


@functools.cache
def _plan(function: Callable[..., object]) -> dict[str, _ArgumentSource]:
    """Where each of the function's arguments comes from."""
    hints = get_type_hints(inspect.unwrap(function), include_extras=True)
    plan = {}
    for name, parameter in inspect.signature(function).parameters.items():
        plan[name] = _source_of(name, hints.get(name, Any), parameter.default)
    return plan


def _source_of(name: str, hint: object, default: object) -> _ArgumentSource:
    kind = hint
    annotations: list[object] = []
    if get_origin(hint) is Annotated:
        kind, *annotations = get_args(hint)
    if kind is Response:
        return lambda call: call.response
    for mark in (*annotations, default):
        if isinstance(mark, params.Depends):
            return _dependency(name, mark.dependency)
    return _RequestArgument(name, kind, annotations, default).value_in


class _RequestArgument:
    """An argument of a route function that is read from the request's body, path or query, as FastAPI reads it."""

    def __init__(self, name: str, kind: object, annotations: list[object], default: object) -> None:
        # FastAPI takes `Query(...)` and its kin either as an annotation or as the default.
        fields = [mark for mark in (*annotations, default) if isinstance(mark, FieldInfo)]
        aliases = [field.alias for field in fields if field.alias]
        self._name = name
        self._key = next(iter(aliases), name)
        self._default = _plain_default(default)
        self._adapter = _adapter_for(kind, annotations)
        self._is_model = _is_model(kind)
        self._is_list = _is_list(kind)
        is_marked_query = any(isinstance(field, params.Query) for field in fields)
        is_marked_body = any(isinstance(field, params.Body) for field in fields)
        self._is_in_body = is_marked_body or (self._is_model and not is_marked_query)

    def value_in(self, call: _RouteCall) -> object:
        raw = self._raw_value_in(call)
        if raw is None and self._default is not _REQUIRED:
            return self._default
        try:
            return self._adapter.validate_python(raw)
        except ValidationError as error:
            reasons = "; ".join(problem["msg"] for problem in error.errors())
            raise _InvalidRequest(f"{self._name}: {reasons}") from None

    def _raw_value_in(self, call: _RouteCall) -> object:
        if self._is_in_body:
            return json.loads(call.request.read() or b"null")
        if self._key in call.path_parameters:
            return call.path_parameters[self._key]
        # In a query, the client sends None as an empty value.
        query = call.request.url.params
        if self._is_model:
            return {field: value for field, value in query.items() if value}
        if self._is_list:
            return query.get_list(self._key) or None
        return query.get(self._key) or None


def _plain_default(default: object) -> object:
    if not isinstance(default, FieldInfo):
        return default
    if default.is_required():
        return _REQUIRED
    return default.get_default(call_default_factory=True)


def _adapter_for(kind: Any, annotations: list[object]) -> TypeAdapter[object]:
    # As in FastAPI, only the last field counts. Airflow has an earlier one that pydantic rejects.
    fields = [mark for mark in annotations if isinstance(mark, FieldInfo)]
    overridden = {id(field) for field in fields[:-1]}
    kept = [mark for mark in annotations if id(mark) not in overridden]
    if kept:
        kind = Annotated[(kind, *kept)]
    return TypeAdapter(kind)


def _is_model(kind: object) -> bool:
    return inspect.isclass(kind) and get_origin(kind) is None and issubclass(kind, BaseModel)


def _is_list(kind: object) -> bool:
    """Whether the type is a list, or a union with one."""
    options = (kind, *get_args(kind))
    return any(get_origin(option) is list for option in options)


def _dependency(name: str, function: Any) -> _ArgumentSource:
    """The source of an argument that is declared with `Depends(function)`."""
    if function is _function_behind(names.SessionDep):
        return lambda call: call.session
    if function is _function_behind(names.AsyncSessionDep):
        return lambda call: _AwaitedSession(call.session)
    if function is names.dag_bag_from_app:
        return lambda call: _new_dag_bag()
    if name == "token":
        return _token
    # `services` issues tokens, which nobody checks here. A test's Dags have no team.
    if name in ("services", "team_name"):
        return lambda call: None
    return functools.partial(_call, function)


def _function_behind(annotated: object) -> object:
    """The function in `Annotated[kind, Depends(function)]`."""
    _, depends, *_ = get_args(annotated)
    return depends.dependency


def _token(call: _RouteCall) -> SimpleNamespace:
    owner = _caller.get(UUID(int=0))
    if "task_instance_id" in call.path_parameters:
        owner = UUID(call.path_parameters["task_instance_id"])
    return SimpleNamespace(id=owner, claims=SimpleNamespace(scope="execution"))


class _AwaitedSession:
    """An ordinary session, for a route that awaits the methods of an asynchronous one."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __getattr__(self, name: str) -> object:
        member = getattr(self._session, name)
        if not inspect.iscoroutinefunction(getattr(AsyncSession, name, None)):
            return member

        async def awaitable(*args: object, **kwargs: object) -> object:
            return member(*args, **kwargs)

        return awaitable


def _new_dag_bag() -> AirflowObject:
    """A bag of the stored Dags for one request. One that lasted would serve the Dag of an earlier test."""
    if AIRFLOW >= (3, 1):
        return names.DBDagBag()
    return names.DagBag(read_dags_from_db=True, collect_dags=False)
