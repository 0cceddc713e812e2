"""The sandbox's metadata database. It appears when something first needs it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

import pytest

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.encryption import load_encryption_key
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.sandbox import secret_lookups
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.sandbox.home import Sandbox

_SET_POOL = (
    "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES (:name, :slots, false) "
    "ON CONFLICT (pool) DO UPDATE SET slots = excluded.slots"
)


class Backend(Protocol):
    def create(self) -> None: ...
    def snapshot(self) -> Any: ...
    def restore(self, snapshot: Any) -> None: ...
    def close(self) -> None: ...


class _State:
    """How far one sandbox's database has been made."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.begun = False
        self.backend: Backend | None = None
        self.failure: str | None = None


_states: WeakKeyDictionary[Sandbox, _State] = WeakKeyDictionary()


def database_url(settings: Settings, home: Path) -> str:
    if settings.db_url:
        from pytest_windtunnel.sandbox import postgres

        return postgres.own_url(settings.db_url, home)
    return f"sqlite:///{home / 'airflow.db'}"


def on_airflow_import(sandbox: Sandbox) -> None:
    """Serve tests that use Airflow with none of our fixtures, and the export files' secrets."""
    from sqlalchemy.engine import make_url

    state = _states.setdefault(sandbox, _State())
    name = str(make_url(sandbox.database_url).database)

    def before_connecting(database: str) -> None:
        # psycopg 3 is given the name within a string of settings.
        if name in database and os.getpid() == state.pid:
            ensure_database(sandbox)

    seeds, lookups = sandbox.seeds, sandbox.lookups
    sandbox.until_closed(_listening(before_connecting, lookups.statements.add))
    load_encryption_key()
    sandbox.until_closed(
        secret_lookups.answering_from(seeds.variables, seeds.connections, lambda: _exists(sandbox))
    )
    sandbox.until_closed(secret_lookups.noting_lookups(lookups.note))


def session() -> Any:
    """The thread's scoped session, which Airflow's own `create_session()` also hands out."""
    return names.settings.Session()


def close_sessions() -> None:
    """Airflow's only: the test may have sessions on databases of its own."""
    from sqlalchemy.orm.session import _sessions

    for open_session in list(_sessions.values()):
        # An engine from before the sandbox opened is another object, with the same pool.
        if (
            names.settings.engine is not None
            and getattr(open_session.bind, "pool", None) is names.settings.engine.pool
        ):
            open_session.close()


@contextmanager
def _listening(before: Callable[[str], None], on_statement: Callable[[str], None]) -> Iterator[None]:
    """Call `before(database)` as any engine connects, and `on_statement(sql)` as Airflow's runs one.

    Listening on the class covers the engines that `settings.reconfigure_orm()` makes later.
    """
    from sqlalchemy import event
    from sqlalchemy.engine import Engine

    def connecting(dialect: Any, record: Any, args: list[Any], params: dict[str, Any]) -> None:
        __tracebackhide__ = True
        before(str(params.get("dbname") or params.get("database") or (args[0] if args else "")))

    def skip_disk_syncs(connection: Any, record: Any) -> None:
        connection.execute("PRAGMA synchronous=OFF")  # The file is thrown away.

    def executing(connection: Any, cursor: Any, statement: str, *rest: Any) -> None:
        on_statement(statement)

    listeners: list[tuple[Any, str, Any]] = [(Engine, "do_connect", connecting)]
    if names.settings.engine is not None:
        listeners.append((names.settings.engine, "before_cursor_execute", executing))
        if names.settings.engine.name == "sqlite":
            listeners.append((names.settings.engine, "connect", skip_disk_syncs))
    with ExitStack() as stack:
        for listener in listeners:
            event.listen(*listener)
            stack.callback(event.remove, *listener)
        yield


def _exists(sandbox: Sandbox) -> bool:
    state = _states.get(sandbox)
    return state is not None and state.backend is not None and state.pid == os.getpid()


def ensure_database(sandbox: Sandbox) -> None:
    __tracebackhide__ = True
    state = _states.setdefault(sandbox, _State())
    with state.lock:
        if not state.begun:  # Our own connections come back here while it is being made.
            state.begun = True
            try:
                state.backend = _create(sandbox)
            except WindtunnelError as error:
                state.failure = str(error)
            except BaseException:
                state.begun = False
                raise
    if state.failure:
        # With no traceback, since the frames of a connection show its password.
        pytest.fail(state.failure, pytrace=False)


def _create(sandbox: Sandbox) -> Backend:
    backend: Backend
    if sandbox.settings.db_url:
        from pytest_windtunnel.sandbox.postgres import Postgres

        backend = Postgres(sandbox.settings.db_url, sandbox.database_url, sandbox.home)
    else:
        from pytest_windtunnel.sandbox.sqlite import Sqlite

        backend = Sqlite(
            sandbox.home / "airflow.db", sandbox.run_root, kept=sandbox.settings.retention != "none"
        )
    sandbox.on_close(backend.close)
    backend.create()
    if pools := {**sandbox.seeds.pools, **sandbox.settings.pools}:
        _execute(sandbox, _SET_POOL, [{"name": name, "slots": slots} for name, slots in pools.items()])
    return backend


def _execute(sandbox: Sandbox, statement: str, values: Any = None) -> list[Any]:
    """On a connection of our own, which leaves the test's session alone."""
    from sqlalchemy import create_engine, pool, text

    with create_engine(sandbox.database_url, poolclass=pool.NullPool).begin() as connection:
        result = connection.execute(text(statement), values or {})
        return result.all() if result.returns_rows else []


def stored_pools(sandbox: Sandbox) -> dict[str, int]:
    return dict(_execute(sandbox, "SELECT pool, slots FROM slot_pool")) if _exists(sandbox) else {}


@contextmanager
def undone_afterwards(sandbox: Sandbox) -> Iterator[None]:
    """Put every table back as it was, whoever wrote to it meanwhile: fixture, test or task."""
    __tracebackhide__ = True
    ensure_database(sandbox)
    backend = _states[sandbox].backend
    assert backend is not None
    snapshot = backend.snapshot()
    try:
        yield
    finally:
        close_sessions()
        backend.restore(snapshot)
