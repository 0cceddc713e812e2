"""Airflow's sessions and the rows that are not about one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from airflow import settings
from sqlalchemy import delete, event, inspect, select
from sqlalchemy.engine import Engine
from sqlalchemy.orm import configure_mappers
from sqlalchemy.orm.attributes import set_committed_value
from sqlalchemy.orm.session import _sessions

from pytest_windtunnel.compat.version import AIRFLOW


def session() -> Any:
    """The thread's scoped session, which Airflow's own `create_session()` also hands out."""
    return settings.Session()


def close_sessions() -> None:
    """Airflow's only: the test may have sessions on databases of its own."""
    for open_session in list(_sessions.values()):
        # An engine from before the sandbox opened is another object, with the same pool.
        if settings.engine is not None and getattr(open_session.bind, "pool", None) is settings.engine.pool:
            open_session.close()


@contextmanager
def watched(before: Callable[[str], None], on_statement: Callable[[str], None]) -> Iterator[None]:
    """Call `before(database)` as any engine connects, and `on_statement(sql)` as Airflow's runs one.

    Listening on the class covers the engines that `settings.reconfigure_orm()` makes later.
    """

    def connecting(dialect: Any, record: Any, args: list[Any], params: dict[str, Any]) -> None:
        __tracebackhide__ = True
        before(str(params.get("dbname") or params.get("database") or (args[0] if args else "")))

    def skip_disk_syncs(connection: Any, record: Any) -> None:
        connection.execute("PRAGMA synchronous=OFF")  # The file is thrown away.

    def executing(connection: Any, cursor: Any, statement: str, *rest: Any) -> None:
        on_statement(statement)

    listeners: list[tuple[Any, str, Any]] = [(Engine, "do_connect", connecting)]
    if settings.engine is not None:
        listeners.append((settings.engine, "before_cursor_execute", executing))
        if settings.engine.name == "sqlite":
            listeners.append((settings.engine, "connect", skip_disk_syncs))
    with ExitStack() as stack:
        for listener in listeners:
            event.listen(*listener)
            stack.callback(event.remove, *listener)
        yield


def copy_columns(source: Any, target: Any) -> None:
    """Bring a test's own object up to date, whether or not a session still holds it."""
    if source is not target:
        for column in inspect(type(source)).column_attrs:
            set_committed_value(target, column.key, getattr(source, column.key))


def forget_dags(dag_ids: Iterable[str], session: Any) -> None:
    """Delete every row that names one of the Dags."""
    from airflow.models import import_all_models
    from airflow.models.base import Base

    import_all_models()
    dag_ids = list(dag_ids)
    for table in reversed(Base.metadata.sorted_tables):
        for name in ("dag_id", "source_dag_id", "target_dag_id"):
            if name in table.c:
                session.execute(delete(table).where(table.c[name].in_(dag_ids)))
    session.commit()
    session.expunge_all()


def pool_slots(session: Any) -> Mapping[str, int]:
    from airflow.models.pool import Pool

    return dict(session.execute(select(Pool.pool, Pool.slots)).all())


def refresh_settings() -> None:
    settings.configure_vars()


def prepare() -> None:
    if AIRFLOW < (3, 0):
        # Notes have a foreign key to its user table, and only Airflow's CLI imports it.
        import airflow.providers.fab.auth_manager.models  # noqa: F401
    configure_mappers()
