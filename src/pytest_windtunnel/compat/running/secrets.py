"""Variables and Connections: rows for one test, and the export files' values behind them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from airflow.configuration import conf
from airflow.models import crypto
from airflow.models.connection import Connection
from airflow.models.variable import Variable
from airflow.secrets.metastore import MetastoreBackend
from sqlalchemy import delete, select

from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 1):
    _MASKERS = ["airflow._shared.secrets_masker", "airflow.sdk._shared.secrets_masker"]
elif AIRFLOW >= (3, 0):
    _MASKERS = ["airflow.sdk.execution_time.secrets_masker"]
else:
    _MASKERS = ["airflow.utils.log.secrets_masker"]

_SHORTEST_MASK = 5  # As Airflow 3 has it; a shorter one would blot out ordinary words.
CONNECTION_FIELDS = ("conn_type", "host", "schema", "login", "password", "port", "extra")


def answer_from(
    variables: Mapping[str, str], connections: Mapping[str, str], has_rows: Callable[[], bool]
) -> None:
    """Make the metastore, the last place that Airflow looks, fall back on these values.

    `has_rows` saves creating a database only to find it empty.
    """
    stored_variable = MetastoreBackend.get_variable
    stored_connection = MetastoreBackend.get_connection

    def get_variable(self: Any, key: str, *args: Any, **kwargs: Any) -> str | None:
        value = stored_variable(self, key, *args, **kwargs) if has_rows() else None
        if value is None and (value := variables.get(key)) and len(value) >= _SHORTEST_MASK:
            # An export may hold production's values: keep them out of logs and rendered fields.
            for masker in maskers():
                masker.add_mask(value)
        return value

    def get_connection(self: Any, conn_id: str, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = stored_connection(self, conn_id, *args, **kwargs) if has_rows() else None
        if found is not None or conn_id not in connections:
            return found
        if connections[conn_id].lstrip().startswith("{"):
            return Connection.from_json(connections[conn_id], conn_id=conn_id)
        return Connection(conn_id=conn_id, uri=connections[conn_id])

    MetastoreBackend.get_variable = get_variable
    MetastoreBackend.get_connection = get_connection
    if AIRFLOW >= (3, 0):
        _answer_outside_tasks()


def load_encryption_key() -> None:
    """Before 3.2 Airflow sets an attribute on a `MultiFernet`, which newer cryptography refuses."""
    if AIRFLOW < (3, 2) and (keys := conf.get("core", "fernet_key")):
        from cryptography.fernet import Fernet, MultiFernet

        fernet = MultiFernet([Fernet(key) for key in keys.split(",")])
        methods = {name: getattr(fernet, name) for name in ("encrypt", "decrypt", "rotate")}
        crypto._fernet = SimpleNamespace(is_encrypted=True, **methods)


def _answer_outside_tasks() -> None:
    """With no supervisor to ask, Airflow 3's SDK would look no further than the environment."""
    from airflow.sdk import Connection as SdkConnection
    from airflow.sdk.execution_time import supervisor

    class SandboxBackend:
        def get_variable(self, key: str, **_: Any) -> str | None:
            return variable(key)

        def get_connection(self, conn_id: str, **_: Any) -> Any:
            fields = connection(conn_id)
            return fields and SdkConnection(conn_id=conn_id, **fields)

    configured = supervisor.ensure_secrets_backend_loaded

    def ensure_secrets_backend_loaded() -> list[Any]:
        runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
        supervised = getattr(runner, "SUPERVISOR_COMMS", None) is not None
        return configured() if supervised else [*configured(), SandboxBackend()]

    supervisor.ensure_secrets_backend_loaded = ensure_secrets_backend_loaded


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
