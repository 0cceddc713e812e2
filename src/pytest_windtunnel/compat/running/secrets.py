"""Variables and Connections: rows for one test, and the export files' values behind them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from airflow.configuration import conf, secrets_backend_list
from airflow.models import crypto
from airflow.models.connection import Connection
from airflow.models.variable import Variable
from airflow.secrets.metastore import MetastoreBackend
from sqlalchemy import delete, select

from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 1):
    _MASKERS = ["airflow._shared.secrets_masker", "airflow.sdk._shared.secrets_masker"]
elif AIRFLOW >= (3, 0):
    _MASKERS = ["airflow.sdk.execution_time.secrets_masker"]
else:
    _MASKERS = ["airflow.utils.log.secrets_masker"]

CONNECTION_FIELDS = ("conn_type", "host", "schema", "login", "password", "port", "extra")


@contextmanager
def answering_from(
    variables: Mapping[str, str], connections: Mapping[str, str], has_rows: Callable[[], bool]
) -> Iterator[None]:
    """Make the metastore, the last place that Airflow looks, fall back on these values.

    `has_rows` saves creating a database only to find it empty.
    """

    def get_variable(stored: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> str | None:
        __tracebackhide__ = True
        value = stored(self, key, *args, **kwargs) if has_rows() else None
        return variables.get(key) if value is None else value

    def get_connection(stored: Any, self: Any, conn_id: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = stored(self, conn_id, *args, **kwargs) if has_rows() else None
        if found is not None or conn_id not in connections:
            return found
        if connections[conn_id].lstrip().startswith("{"):
            return Connection.from_json(connections[conn_id], conn_id=conn_id)
        return Connection(conn_id=conn_id, uri=connections[conn_id])

    with ExitStack() as stack:
        stack.enter_context(wrapped(MetastoreBackend, "get_variable", get_variable))
        stack.enter_context(wrapped(MetastoreBackend, "get_connection", get_connection))
        if AIRFLOW >= (3, 0):
            stack.enter_context(_answering_outside_tasks())
        yield


@contextmanager
def noting_lookups(note: Callable[[str, str, Any], None]) -> Iterator[None]:
    """Call `note(kind, key, value)` with each backend's answers, and with None when the last has none."""

    def get_variable(real: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        value = real(self, key, *args, **kwargs)
        if value is not None or isinstance(self, MetastoreBackend):
            note("variable", key, value)
        return value

    def get_connection(real: Any, self: Any, conn_id: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = real(self, conn_id, *args, **kwargs)
        if found is not None or isinstance(self, MetastoreBackend):
            note("connection", conn_id, found and {"password": found.password, "extra": found.extra})
        return found

    with ExitStack() as stack:
        for backend in dict.fromkeys(map(type, secrets_backend_list)):
            stack.enter_context(wrapped(backend, "get_variable", get_variable))
            stack.enter_context(wrapped(backend, "get_connection", get_connection))
        yield


def load_encryption_key() -> None:
    """Before 3.2 Airflow sets an attribute on a `MultiFernet`, which newer cryptography refuses."""
    if AIRFLOW < (3, 2) and (keys := conf.get("core", "fernet_key")):
        from cryptography.fernet import Fernet, MultiFernet

        fernet = MultiFernet([Fernet(key) for key in keys.split(",")])
        methods = {name: getattr(fernet, name) for name in ("encrypt", "decrypt", "rotate")}
        crypto._fernet = SimpleNamespace(is_encrypted=True, **methods)


def _answering_outside_tasks() -> AbstractContextManager[None]:
    """With no supervisor to ask, Airflow 3's SDK would look no further than the environment."""
    from airflow.sdk import Connection as SdkConnection
    from airflow.sdk.execution_time import supervisor

    class SandboxBackend:
        def get_variable(self, key: str, **_: Any) -> str | None:
            return variable(key)

        def get_connection(self, conn_id: str, **_: Any) -> Any:
            fields = connection(conn_id)
            return fields and SdkConnection(conn_id=conn_id, **fields)

    def with_sandbox(configured: Callable[[], list[Any]]) -> list[Any]:
        runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
        supervised = getattr(runner, "SUPERVISOR_COMMS", None) is not None
        return configured() if supervised else [*configured(), SandboxBackend()]

    return wrapped(supervisor, "ensure_secrets_backend_loaded", with_sandbox)


def variable(key: str) -> str | None:
    return MetastoreBackend().get_variable(key)


def connection(conn_id: str) -> dict[str, Any] | None:
    found = MetastoreBackend().get_connection(conn_id)
    return found and {name: getattr(found, name) for name in CONNECTION_FIELDS}


def stored_variables(session: Any) -> set[str]:
    return set(session.scalars(select(Variable.key)))


def stored_connections(session: Any) -> set[str]:
    return set(session.scalars(select(Connection.conn_id)))


def store_variables(values: Mapping[str, str], session: Any) -> None:
    __tracebackhide__ = True
    session.execute(delete(Variable).where(Variable.key.in_(list(values))))
    session.add_all(Variable(key=key, val=value) for key, value in values.items())
    session.commit()


def store_connections(values: Mapping[str, Mapping[str, Any]], session: Any) -> None:
    __tracebackhide__ = True
    session.execute(delete(Connection).where(Connection.conn_id.in_(list(values))))
    session.add_all(Connection(conn_id=conn_id, **fields) for conn_id, fields in values.items())
    session.commit()


@functools.cache
def _masker_getters() -> list[Any]:
    return [import_module(name)._secrets_masker for name in _MASKERS]


def maskers() -> list[Any]:
    return [get() for get in _masker_getters()]


@contextmanager
def masks_forgotten() -> Iterator[None]:
    """One test's password, say "test", would otherwise turn into *** in every later test."""
    before = [(masker, set(masker.patterns), masker.replacer) for masker in maskers()]
    try:
        yield
    finally:
        for masker, patterns, replacer in before:
            masker.patterns, masker.replacer = patterns, replacer
