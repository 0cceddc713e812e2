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
from typing import Annotated, Any, get_args, get_origin, get_type_hints
from uuid import UUID

from fastapi import HTTPException, Response, params, routing
from fastapi.encoders import jsonable_encoder
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from starlette.routing import compile_path

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.names import httpx
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.running import logs

_PACKAGE = str(names.place_of("api_routes"))
# The task instance whose supervisor is making requests. A real server reads it from the request's token.
_caller: ContextVar[UUID] = ContextVar("caller")

# Most tasks need no others, and assembling the whole API takes a third of a second.
_COMMON = ("task-instances", "xcoms", "variables", "connections")

_Table = list[tuple[re.Pattern[str], Any]]


def _find_route(method: str, path: str) -> tuple[Any, dict[str, str]] | None:
    """The route, and the parameters in the path."""
    for pattern, route in _common_routes() if path.split("/")[1] in _COMMON else _all_routes():
        if method in route.methods and (found := pattern.match(path)):
            return route, found.groupdict()
    return None


def _load_routes() -> None:
    _common_routes()
    if "freezegun" in sys.modules:  # Pydantic cannot define a model while it fakes `datetime`.
        _all_routes()


def _table(router: Any, prefix: str = "") -> _Table:
    # Since 0.137, FastAPI no longer flattens the routers that a router includes.
    routes = getattr(routing, "iter_route_contexts", iter)(router.routes)
    return [(compile_path(prefix + route.path)[0], route) for route in routes]


@functools.cache
def _all_routes() -> _Table:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Airflow's, and not the running task's.
        return _table(names.api_routes.execution_api_router)


@functools.cache
def _common_routes() -> _Table:
    """From their own modules, behind a package whose `__init__` has not run."""
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None:
        raise names.missing("api_routes")
    unrun = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(_PACKAGE, unrun)
    try:
        modules = {name: importlib.import_module(f"{_PACKAGE}.{name.replace('-', '_')}") for name in _COMMON}
    finally:
        if sys.modules[_PACKAGE] is unrun:
            del sys.modules[_PACKAGE]
    return [entry for name, module in modules.items() for entry in _table(module.router, f"/{name}")]


_REQUIRED = inspect.Parameter.empty


class _InvalidRequest(Exception):
    pass


@dataclass
class _Call:
    """What the arguments of a route function are taken from."""

    request: httpx.Request
    path: dict[str, str]
    session: Any
    response: Response
    # Closes, after the route, what its dependencies have opened.
    closing: ExitStack


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _call(function: Any, given: _Call) -> Any:
    result = function(**{name: find(given) for name, find in _plan(function).items()})
    if inspect.isgenerator(result):
        return given.closing.enter_context(contextmanager(lambda: result)())
    if not inspect.iscoroutine(result):
        return result
    try:  # Declared async only to spare the server a thread.
        result.send(None)
    except StopIteration as finished:
        return finished.value
    raise NotImplementedError(f"{function.__name__} waits for the API server's event loop.")


@functools.cache
def _plan(function: Any) -> dict[str, Callable[[_Call], Any]]:
    hints = get_type_hints(inspect.unwrap(function), include_extras=True)
    parameters = inspect.signature(function).parameters
    return {name: _finder(name, hints.get(name, Any), found.default) for name, found in parameters.items()}


def _finder(name: str, hint: Any, default: Any) -> Callable[[_Call], Any]:
    kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    marks.append(default)
    if kind is Response:
        return lambda given: given.response
    if depends := next((mark for mark in marks if isinstance(mark, params.Depends)), None):
        return _dependency(name, depends.dependency)
    if isinstance(default, FieldInfo):
        default = _REQUIRED if default.is_required() else default.get_default(call_default_factory=True)
    # As in FastAPI, only the last field counts; Airflow has an earlier one that pydantic rejects.
    fields = [mark for mark in marks[:-1] if isinstance(mark, FieldInfo)]
    kept = [mark for mark in marks[:-1] if not any(mark is field for field in fields[:-1])]
    check = TypeAdapter(Annotated[(kind, *kept)] if kept else kind).validate_python
    is_model = inspect.isclass(kind) and get_origin(kind) is None and issubclass(kind, BaseModel)
    in_query = any(isinstance(mark, params.Query) for mark in marks)
    in_body = any(isinstance(mark, params.Body) for mark in marks) or (is_model and not in_query)
    is_list = any(get_origin(option) is list for option in (kind, *get_args(kind)))
    key = next((mark.alias for mark in marks if isinstance(mark, FieldInfo) and mark.alias), name)

    def find(given: _Call) -> Any:
        query = given.request.url.params
        raw: Any
        if in_body:
            raw = json.loads(given.request.read() or b"null")
        elif key in given.path:
            raw = given.path[key]
        elif is_model:
            raw = {field: value for field, value in query.items() if value}
        elif is_list:
            raw = query.get_list(key) or None
        else:
            raw = query.get(key) or None  # The client sends None as an empty value.
        if raw is None and default is not _REQUIRED:
            return default
        try:
            return check(raw)
        except ValidationError as error:
            reasons = "; ".join(problem["msg"] for problem in error.errors())
            raise _InvalidRequest(f"{name}: {reasons}") from None

    return find


def _dependency(name: str, function: Any) -> Callable[[_Call], Any]:
    if function is get_args(names.SessionDep)[1].dependency:
        return lambda given: given.session
    if function is get_args(names.AsyncSessionDep)[1].dependency:
        return lambda given: _AwaitedSession(given.session)
    if function is names.dag_bag_from_app:
        return lambda given: _new_dag_bag()
    if name == "token":
        return _token
    if name in ("services", "team_name"):  # The one issues tokens; a test's Dags have no team.
        return lambda given: None
    return functools.partial(_call, function)


def _token(given: _Call) -> Any:
    owner = _caller.get(UUID(int=0))
    if "task_instance_id" in given.path:
        owner = UUID(given.path["task_instance_id"])
    return SimpleNamespace(id=owner, claims=SimpleNamespace(scope="execution"))


@contextmanager
def called_by(ti_id: UUID) -> Iterator[None]:
    """Let the routes know which task instance makes the requests of this block."""
    token = _caller.set(ti_id)
    try:
        yield
    finally:
        _caller.reset(token)


class _AwaitedSession:
    """An ordinary session, for a route that awaits the methods of an asynchronous one."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._session, name)
        if not inspect.iscoroutinefunction(getattr(AsyncSession, name, None)):
            return member

        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            return member(*args, **kwargs)

        return awaitable


def _new_dag_bag() -> Any:
    """One for each request: a cache would serve the Dag of an earlier test."""
    if AIRFLOW >= (3, 1):
        return names.DBDagBag()
    return names.DagBag(read_dags_from_db=True, collect_dags=False)


class _TaskRunnerModule(ModuleType):
    """Hides the task's supervisor from the routes, which would ask it in place of the database.

    Airflow deletes the name during each request, and that breaks a task's other threads.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "SUPERVISOR_COMMS" and logs.serving.get():
            raise AttributeError(name)
        return super().__getattribute__(name)


@contextmanager
def _own_scoped_session() -> Iterator[None]:
    """Routes commit and close the thread's session, which is also the test's."""
    registry = names.settings.Session.registry
    tests_own = registry()
    registry.clear()
    try:
        yield
    finally:
        names.settings.Session.remove()
        registry.set(tests_own)


def _respond(request: httpx.Request, route: Any, path: dict[str, str]) -> httpx.Response:
    response = Response(status_code=route.status_code or 200)
    try:
        with (
            logs.on_servers_side(),
            _own_scoped_session(),
            names.create_session(scoped=False) as session,
            ExitStack() as closing,
        ):
            value = _call(route.endpoint, _Call(request, path, session, response, closing))
            if isinstance(value, Response):
                return httpx.Response(value.status_code, headers=value.headers.raw, content=bytes(value.body))
            content = _encode(route, value)
    except HTTPException as refusal:
        return httpx.Response(refusal.status_code, json={"detail": jsonable_encoder(refusal.detail)})
    except IntegrityError:
        return httpx.Response(409, json={"detail": {"reason": "Unique constraint violation"}})
    except _InvalidRequest as invalid:
        return httpx.Response(422, json={"detail": str(invalid)})
    headers = {"content-type": "application/json", **response.headers, "content-length": str(len(content))}
    return httpx.Response(response.status_code, headers=headers, content=content)


def _encode(route: Any, value: Any) -> bytes:
    if route.response_model is None:
        return json.dumps(jsonable_encoder(value)).encode()
    model = _adapter(route.response_model)
    checked = model.validate_python(value, from_attributes=True)
    return model.dump_json(checked, by_alias=True, exclude_unset=route.response_model_exclude_unset)


class _Client(names.ApiClient):
    def request(self, method: str, url: str, **options: Any) -> httpx.Response:
        """Past the SDK's retries, since nothing here gets better by waiting, and httpx's cookies and redirects."""
        parts = {name: options.get(name) for name in ("content", "json", "params", "headers")}
        request = httpx.Request(method, f"http://in-process.invalid./{url.lstrip('/')}", **parts)
        if found := _find_route(request.method, request.url.path):
            # In a copy, or the log fields that a route binds would stay on the task's lines.
            response = copy_context().run(_respond, request, *found)
        else:
            response = httpx.Response(404, json={"detail": "Not Found"})
        response.request = request
        for hook in self.event_hooks["response"]:
            hook(response)
        return response


@functools.cache
def client() -> Any:
    _load_routes()
    names.task_runner.__class__ = _TaskRunnerModule
    return _Client(base_url=None, token="", dry_run=True)
