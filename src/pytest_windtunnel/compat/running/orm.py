"""Airflow's sessions and the rows that are not about one run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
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
        if open_session.bind is settings.engine:
            open_session.close()


def watch_connections(before: Callable[[str], None]) -> None:
    """Call `before(database)` as any engine connects.

    Listening on the class covers the engines that `settings.reconfigure_orm()` makes later.
    """

    def connecting(dialect: Any, record: Any, args: list[Any], params: dict[str, Any]) -> None:
        __tracebackhide__ = True
        before(str(params.get("dbname") or params.get("database") or (args[0] if args else "")))

    def skip_disk_syncs(connection: Any, record: Any) -> None:
        connection.execute("PRAGMA synchronous=OFF")  # The file is thrown away.

    event.listen(Engine, "do_connect", connecting)
    if settings.engine is not None and settings.engine.name == "sqlite":
        event.listen(settings.engine, "connect", skip_disk_syncs)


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
