"""The sandbox's metadata database. It appears when something first needs it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

import pytest

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.encryption import load_encryption_key
from pytest_windtunnel.compat.patching import replaced
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.sandbox import secret_lookups
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    import sqlite3

    from pytest_windtunnel.sandbox.home import Sandbox

_SET_POOL = (
    "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES (:name, :slots, false) "
    "ON CONFLICT (pool) DO UPDATE SET slots = excluded.slots"
)


class Backend(Protocol):
    """A database of this process's own, on SQLite or Postgres."""

    def create(self) -> None:
        """Makes it, with Airflow's tables."""

    def snapshot(self) -> Any:
        """Its rows, in a form that only `restore` reads."""

    def restore(self, snapshot: Any) -> None:
        """Puts every table back as it was."""

    def close(self) -> None:
        """Ends its use, and drops it if it is on a server."""


class _Progress:
    """How far one sandbox's database has been made."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.begun = False
        self.backend: Backend | None = None
        self.failure: str | None = None
        # A process that parses a Dag file must see no rows, and a real worker must see them all.
        self.is_open_to_children = False


_progress: WeakKeyDictionary[Sandbox, _Progress] = WeakKeyDictionary()


def database_url(settings: Settings, home: Path) -> str:
    if settings.db_url:
        from pytest_windtunnel.sandbox import postgres

        return postgres.own_url(settings.db_url, home)
    return f"sqlite:///{home / 'airflow.db'}"


def on_airflow_import(sandbox: Sandbox) -> None:
    """Has the database made at the first connection, and has lookups logged and answered from the export files."""
    from sqlalchemy.engine import make_url

    progress = _progress.setdefault(sandbox, _Progress())
    name = str(make_url(sandbox.database_url).database)

    def before_connecting(database: str) -> None:
        # psycopg 3 is given the name within a string of settings.
        if name in database and os.getpid() == progress.pid:
            ensure_database(sandbox)

    seeds = sandbox.seeds
    lookups = sandbox.lookups
    sandbox.until_closed(_listening(before_connecting, lookups.statements.add))
    load_encryption_key()
    answering = secret_lookups.answering_from(seeds.variables, seeds.connections, lambda: _exists(sandbox))
    sandbox.until_closed(answering)
    sandbox.until_closed(secret_lookups.noting_lookups(lookups.note))


def session() -> Any:
    """The thread's scoped session, which Airflow's own `create_session()` also hands out."""
    return names.settings.Session()


def close_sessions() -> None:
    """Closes the sessions on Airflow's database. A test may have others, on databases of its own."""
    from sqlalchemy.orm.session import _sessions

    for open_session in list(_sessions.values()):
        engine = names.settings.engine
        # An engine from before the sandbox opened is another object, with the same pool.
        if engine is not None and getattr(open_session.bind, "pool", None) is engine.pool:
            open_session.close()


@contextmanager
def _listening(before: Callable[[str], None], on_statement: Callable[[str], None]) -> Iterator[None]:
    """Call `before(database)` as any engine connects, and `on_statement(sql)` as Airflow's runs one.

    Listening on the class covers the engines that `settings.reconfigure_orm()` makes later.
    """
    from sqlalchemy import event
    from sqlalchemy.engine import Engine

    def connecting(dialect: object, record: object, args: list[object], params: dict[str, object]) -> None:
        __tracebackhide__ = True
        first_argument = next(iter(args), "")
        before(str(params.get("dbname") or params.get("database") or first_argument))

    def skip_disk_syncs(connection: sqlite3.Connection, record: object) -> None:
        connection.execute("PRAGMA synchronous=OFF")  # The file is thrown away.

    def executing(cursor: object, statement: str, *rest: object) -> None:
        on_statement(statement)

    with ExitStack() as stack:

        def listen(target: object, name: str, listener: Callable[..., None]) -> None:
            event.listen(target, name, listener)
            stack.callback(event.remove, target, name, listener)

        listen(Engine, "do_connect", connecting)
        engine = names.settings.engine
        if engine is not None:
            # An event of the dialect. Any event of the engine's would slow down each of its transactions.
            listen(engine, "do_execute", executing)
            if engine.name == "sqlite":
                listen(engine, "connect", skip_disk_syncs)
        yield


def _exists(sandbox: Sandbox) -> bool:
    progress = _progress.get(sandbox)
    if progress is None or progress.backend is None:
        return False
    return progress.is_open_to_children or progress.pid == os.getpid()


def open_to_children(sandbox: Sandbox) -> AbstractContextManager[None]:
    """Let the processes that are forked within the block look Variables and Connections up in the database."""
    return replaced(_progress[sandbox], "is_open_to_children", True)


def ensure_database(sandbox: Sandbox) -> None:
    __tracebackhide__ = True
    progress = _progress.setdefault(sandbox, _Progress())
    with progress.lock:
        if not progress.begun:  # Our own connections come back here while it is being made.
            progress.begun = True
            try:
                progress.backend = _create(sandbox)
            except WindtunnelError as error:
                progress.failure = str(error)
            except BaseException:
                progress.begun = False
                raise
    if progress.failure:
        # With no traceback, since the frames of a connection show its password.
        pytest.fail(progress.failure, pytrace=False)


def _create(sandbox: Sandbox) -> Backend:
    backend = _backend_for(sandbox)
    sandbox.on_close(backend.close)
    backend.create()
    pools = {**sandbox.seeds.pools, **sandbox.settings.pools}
    if pools:
        execute(sandbox, _SET_POOL, [{"name": name, "slots": slots} for name, slots in pools.items()])
    return backend


def _backend_for(sandbox: Sandbox) -> Backend:
    settings = sandbox.settings
    if settings.db_url:
        from pytest_windtunnel.sandbox.postgres import Postgres

        return Postgres(settings.db_url, sandbox.database_url, sandbox.home)
    from pytest_windtunnel.sandbox.sqlite import Sqlite

    return Sqlite(sandbox.home / "airflow.db", sandbox.run_root, kept=settings.retention != "none")


def execute(sandbox: Sandbox, statement: str, values: Any = None) -> list[Any]:
    """Runs SQL on a connection of our own, which leaves the test's session alone. Returns any rows."""
    from sqlalchemy import create_engine, pool, text

    with create_engine(sandbox.database_url, poolclass=pool.NullPool).begin() as connection:
        result = connection.execute(text(statement), values or {})
        if result.returns_rows:
            return result.all()
    return []


def stored_pools(sandbox: Sandbox) -> dict[str, int]:
    if not _exists(sandbox):
        return {}
    return dict(execute(sandbox, "SELECT pool, slots FROM slot_pool"))


@contextmanager
def undone_afterwards(sandbox: Sandbox) -> Iterator[None]:
    """Put every table back as it was, whoever wrote to it meanwhile: fixture, test or task."""
    __tracebackhide__ = True
    ensure_database(sandbox)
    backend = _progress[sandbox].backend
    assert backend is not None
    snapshot = backend.snapshot()
    try:
        yield
    finally:
        close_sessions()
        backend.restore(snapshot)
