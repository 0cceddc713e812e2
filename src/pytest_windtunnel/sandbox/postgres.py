"""A database of this process's own on the user's Postgres server."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
from sqlalchemy import create_engine, exc, text
from sqlalchemy.engine import URL, Connection, make_url
from sqlalchemy.pool import NullPool

from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.sandbox.schema import create_tables

_CONNECT_SECONDS = 10
_TABLES = (
    "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables "
    "WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
)


def _server_url(given: str) -> URL:
    """The user's URL, with a driver that is installed."""
    __tracebackhide__ = True
    try:
        url = make_url(given)
    except (exc.ArgumentError, ValueError):
        url = None
    # An unescaped @ in the password would end up in the host, which errors quote.
    if url is None or url.get_backend_name() not in ("postgresql", "postgres") or "@" in (url.host or ""):
        raise pytest.UsageError(
            "airflow_db_url: expected postgresql://user:password@host:port/database, "
            "with special characters percent-encoded. Leave it out to use SQLite."
        )
    driver = _installed_driver(url)
    # Airflow 3 also makes an async engine, as it is imported.
    if driver is None or (AIRFLOW >= (3, 0) and not find_spec("asyncpg")):
        raise pytest.UsageError(
            "airflow_db_url: Airflow's Postgres drivers are missing; install apache-airflow-providers-postgres."
        )
    return url.set(drivername=f"postgresql+{driver}")


def _installed_driver(url: URL) -> str | None:
    """The driver that the URL names, or else the first of the usual two."""
    candidates = ["psycopg2", "psycopg"]
    named = url.drivername.partition("+")[2]
    if named:
        candidates = [named]
    return next(filter(find_spec, candidates), None)


def own_url(given: str, home: Path) -> str:
    """The given server, with a database name that no other run or worker has."""
    __tracebackhide__ = True
    name = "windtunnel_" + hashlib.sha256(f"{socket.gethostname()}:{home}".encode()).hexdigest()[:20]
    # A `dbname` in the query would win over the path.
    url = _server_url(given).difference_update_query(["dbname", "database"]).set(database=name)
    return url.render_as_string(hide_password=False)


class Postgres:
    """`create` makes the database, and `close` drops it. The one that the user's URL names is never changed."""

    def __init__(self, given: str, own: str, scratch: Path) -> None:
        self._server = _server_url(given)
        self._own = make_url(own)
        self._scratch = scratch
        self._engine = create_engine(self._own, pool_pre_ping=True)
        self._created = False

    @property
    def _password(self) -> str | None:
        return self._server.password or self._server.query.get("password")

    @contextmanager
    def _on_server(self, doing: str) -> Iterator[Connection]:
        """A connection by the user's URL. An error says what could not be done, and never shows the password."""
        __tracebackhide__ = True
        patience = {}
        if "connect_timeout" not in self._server.query:
            patience["connect_timeout"] = _CONNECT_SECONDS
        engine = create_engine(
            self._server, poolclass=NullPool, isolation_level="AUTOCOMMIT", connect_args=patience
        )
        try:
            with engine.connect() as connection:
                yield connection
        except exc.DBAPIError as error:
            reason = " ".join(str(error.orig).split())
            if self._password:
                reason = reason.replace(self._password, "***")
            place = f"{self._server.host or 'localhost'}:{self._server.port or 5432}"
            message = f"airflow_db_url: cannot {doing} on the Postgres server at {place}: {reason}"
            raise WindtunnelError(message) from None

    def create(self) -> None:
        __tracebackhide__ = True
        with self._on_server("create a test database") as server:
            server.execute(text(f"CREATE DATABASE {self._own.database} TEMPLATE template0 ENCODING 'UTF8'"))
            self._created = True
            server.execute(text(f"ALTER DATABASE {self._own.database} SET synchronous_commit = off"))
        create_tables(self._own.render_as_string(hide_password=False), self._scratch, self._password)

    def snapshot(self) -> dict[str, str]:
        """The rows of each table that has any, in Postgres's own text form."""
        with self._engine.begin() as connection:
            tables = connection.scalars(text(_TABLES)).all()
            columns = ", ".join(f"(SELECT CAST(array_agg(whole) AS text) FROM {t} whole)" for t in tables)
            found = connection.execute(text(f"SELECT {columns}")).one()
        return {table: rows for table, rows in zip(tables, found, strict=True) if rows}

    def restore(self, snapshot: dict[str, str]) -> None:
        deletes = [f"DELETE FROM {table}" for table in self.snapshot()]
        inserts = []
        rows = {}
        for number, table in enumerate(snapshot):
            inserts.append(f"INSERT INTO {table} SELECT * FROM unnest(CAST(:rows{number} AS {table}[]))")
            rows[f"rows{number}"] = snapshot[table]
        with self._engine.begin() as connection:
            connection.execute(text("SET LOCAL lock_timeout = '5s'"))
            for statements in filter(None, (deletes, inserts)):
                # As one statement, since foreign keys are checked at its end and some form circles.
                steps = ", ".join(f"step{number} AS ({sql})" for number, sql in enumerate(statements))
                connection.execute(text(f"WITH {steps} SELECT 1"), rows)

    def close(self) -> None:
        self._engine.dispose()
        if self._created:
            with self._on_server(f"drop the test database {self._own.database}") as server:
                server.execute(text(f"DROP DATABASE IF EXISTS {self._own.database} WITH (FORCE)"))
