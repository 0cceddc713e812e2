"""Intercept Variable and Connection lookups.

Every version asks the environment backend on every lookup, so that is the one place to listen and answer.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from airflow.configuration import conf
from airflow.models import Variable
from airflow.secrets.environment_variables import EnvironmentVariablesBackend
from airflow.secrets.metastore import MetastoreBackend

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.sdk import Variable as ParseVariable
else:
    ParseVariable = Variable

_GET = inspect.signature(ParseVariable.get)
_DEFAULT = _GET.parameters["default" if AIRFLOW >= (3, 0) else "default_var"]
# Of the `Variable.get` in progress, which the backend is not told.
_HAS_DEFAULT = ContextVar("has_default", default=False)
_SET = inspect.signature(ParseVariable.set)


class Listener(Protocol):
    def answer(self, kind: str, key: str, found: str | None, *, optional: bool) -> str | None:
        """The value to give, when Airflow's backend has `found`."""

    def decoded(self, text: str) -> Any:
        """What a placeholder decodes to as JSON; None for any other text."""

    def write(self, key: str, value: str) -> None: ...

    def keys(self, prefix: str) -> list[str]: ...


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    """Record and answer lookups. The database stays in reach."""

    def variable(real: Callable[..., Any], self: Any, key: str, *args: Any, **kwargs: Any) -> str | None:
        return listener.answer("variable", key, real(self, key, *args, **kwargs), optional=_HAS_DEFAULT.get())

    def connection(
        real: Callable[..., Any], self: Any, conn_id: str, *args: Any, **kwargs: Any
    ) -> str | None:
        return listener.answer("connection", conn_id, real(self, conn_id, *args, **kwargs), optional=False)

    def get(real: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = dict(zip(_GET.parameters, args, strict=False)) | kwargs
        token = _HAS_DEFAULT.set(given.get(_DEFAULT.name, _DEFAULT.default) is not _DEFAULT.default)
        try:
            return real(cls, *args, **kwargs)
        finally:
            _HAS_DEFAULT.reset(token)

    def decode(real: Callable[..., Any], self: Any, s: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        stand_in = listener.decoded(s)
        return real(self, s, *args, **kwargs) if stand_in is None else stand_in

    def chosen(kind: str, real: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        found = real(self, *args, **kwargs)
        if found is not None:
            key = args[0] if args else kwargs.get("key") or kwargs["conn_id"]
            listener.answer(kind, key, found if kind == "variable" else found.as_json(), optional=False)
        return found

    with ExitStack() as patches:
        patches.enter_context(wrapped(EnvironmentVariablesBackend, "get_variable", variable))
        patches.enter_context(wrapped(EnvironmentVariablesBackend, "get_conn_value", connection))
        patches.enter_context(wrapped(ParseVariable, "get", get))
        patches.enter_context(wrapped(json.JSONDecoder, "decode", decode))
        if AIRFLOW == (3, 0):
            from airflow.sdk.execution_time import context

            for name, error in (("_get_variable", "VARIABLE"), ("_get_connection", "CONNECTION")):
                patches.enter_context(wrapped(context, name, functools.partial(_unsupervised, error)))
        # A backend named by airflow_secrets_backend is asked first, and its hits go no further.
        if backend := conf.getimport("secrets", "backend", fallback=None):
            patches.enter_context(wrapped(backend, "get_variable", functools.partial(chosen, "variable")))
            patches.enter_context(wrapped(backend, "get_connection", functools.partial(chosen, "connection")))
        yield


def _unsupervised(kind: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In pytest's own process, 3.0 answers an unknown key with an ImportError, and ignores the default."""
    __tracebackhide__ = True
    from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
    from airflow.sdk.execution_time.comms import ErrorResponse

    try:
        return real(*args, **kwargs)
    except ImportError as error:
        if "SUPERVISOR_COMMS" not in str(error):
            raise
    key = next(iter((*args, *kwargs.values())))
    raise AirflowRuntimeError(ErrorResponse(error=ErrorType[f"{kind}_NOT_FOUND"], detail={"key": key}))


@contextmanager
def without_database(listener: Listener) -> Iterator[None]:
    """Keep what a file writes in its own process, where no other file can read it."""

    def write(real: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        given = _SET.bind(*(args[1:] if AIRFLOW >= (3, 0) else args), **kwargs).arguments
        value = given["value"]
        listener.write(given["key"], json.dumps(value) if given.get("serialize_json") else str(value))

    with ExitStack() as patches:
        for name in ("get_variable", "get_connection"):
            patches.enter_context(wrapped(MetastoreBackend, name, lambda *args, **kwargs: None))
        patches.enter_context(wrapped(ParseVariable, "set", write))
        if AIRFLOW >= (3, 3):
            from airflow.sdk.execution_time import context

            patches.enter_context(
                wrapped(context, "_get_variable_keys", lambda real, prefix=None: listener.keys(prefix or ""))
            )
        yield
