"""Calling one of the execution API's route functions with what its signature asks for."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints
from uuid import UUID

import httpx
from airflow.api_fastapi.common.dagbag import dag_bag_from_app
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.models import dagbag
from fastapi import Response, params
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from pytest_windtunnel.compat.version import AIRFLOW

_REQUIRED = inspect.Parameter.empty


class InvalidRequest(Exception):
    pass


@dataclass
class Call:
    request: httpx.Request
    path: dict[str, str]
    session: Any
    response: Response


@functools.cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def call(function: Any, given: Call) -> Any:
    result = function(**{name: find(given) for name, find in _plan(function).items()})
    if not inspect.iscoroutine(result):
        return result
    try:  # Declared async only to spare the server a thread.
        result.send(None)
    except StopIteration as finished:
        return finished.value
    raise NotImplementedError(f"{function.__name__} waits for the API server's event loop.")


@functools.cache
def _plan(function: Any) -> dict[str, Callable[[Call], Any]]:
    hints = get_type_hints(inspect.unwrap(function), include_extras=True)
    parameters = inspect.signature(function).parameters
    return {name: _finder(name, hints.get(name, Any), found.default) for name, found in parameters.items()}


def _finder(name: str, hint: Any, default: Any) -> Callable[[Call], Any]:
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

    def find(given: Call) -> Any:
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
            raise InvalidRequest(f"{name}: {reasons}") from None

    return find


def _dependency(name: str, function: Any) -> Callable[[Call], Any]:
    if function is get_args(SessionDep)[1].dependency:
        return lambda given: given.session
    if function is dag_bag_from_app:
        return lambda given: _new_dag_bag()
    if name == "token":
        return _token
    if name in ("services", "team_name"):  # The one issues tokens; a test's Dags have no team.
        return lambda given: None
    return functools.partial(call, function)


def _token(given: Call) -> Any:
    owner = UUID(given.path.get("task_instance_id", "0" * 32))
    return SimpleNamespace(id=owner, claims=SimpleNamespace(scope="execution"))


def _new_dag_bag() -> Any:
    """One for each request: a cache would serve the Dag of an earlier test."""
    if AIRFLOW >= (3, 1):
        return dagbag.DBDagBag()
    return dagbag.DagBag(read_dags_from_db=True, collect_dags=False)
