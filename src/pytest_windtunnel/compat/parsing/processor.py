"""Put this process in the state that the Dag processor forks from, and list files as it does."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow import plugins_manager, settings
from airflow.configuration import conf
from airflow.utils import file as file_utils

from pytest_windtunnel.compat.version import AIRFLOW

_SECTION = "dag_processor" if AIRFLOW >= (3, 0) else "scheduler"


def parsing_processes() -> int:
    return max(1, conf.getint(_SECTION, "parsing_processes"))


def safe_mode() -> bool:
    return conf.getboolean("core", "dag_discovery_safe_mode")


def import_timeout(path: str) -> float:
    """0 or less means none. Local settings may answer differently for each file."""
    return float(settings.get_dagbag_import_timeout(path))


def processor_timeout() -> float:
    return conf.getfloat("dag_processor" if AIRFLOW >= (3, 0) else "core", "dag_file_processor_timeout")


def list_files(folder: Path) -> tuple[list[str], list[str]]:
    """The files that production imports, and those that it passes over only because of safe mode."""
    extra: dict[str, Any] = {} if AIRFLOW >= (3, 0) else {"include_examples": False}
    candidates = sorted(file_utils.list_py_file_paths(str(folder), safe_mode=False, **extra))
    safe = safe_mode()
    wanted = {path for path in candidates if _might_hold_dag(path, safe)}
    return sorted(wanted), [path for path in candidates if path not in wanted]


def _might_hold_dag(path: str, safe: bool) -> bool:
    try:
        return file_utils.might_contain_dag(path, safe)
    except OSError:
        # Production only logs an unreadable file. Parsing it reports the cause.
        return True


def load_plugins() -> dict[str, str]:
    """The processor loads plugins before it forks, to find listeners. Returns the errors by source."""
    settings.configure_vars()  # A conftest may have imported Airflow with the tests' folders.
    plugins_manager.ensure_plugins_loaded()
    return dict(plugins_manager.get_import_errors() if AIRFLOW >= (3, 2) else plugins_manager.import_errors)


def use_private_database(fill: Callable[[Path], None]) -> None:
    """On Airflow 2 a Dag file may query the database. Each process that does gets a SQLite file of its own."""
    if AIRFLOW >= (3, 0):
        return
    from sqlalchemy import event

    home = Path(settings.AIRFLOW_HOME)
    os.environ["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{home / 'parse.db'}"
    settings.configure_vars()
    settings.configure_orm(disable_connection_pool=True)

    @event.listens_for(settings.engine, "do_connect")
    def connect(dialect: Any, record: Any, args: list[str], params: Any) -> None:
        path = home / f"parse-{os.getpid()}.db"
        if not path.exists():
            fill(path)
        args[0] = str(path)


def mend_encryption() -> None:
    """Before 3.2 a Connection cannot even be built from the environment without it."""
    if AIRFLOW < (3, 2):
        from pytest_windtunnel.compat.running.secrets import load_encryption_key

        load_encryption_key()


def become_parser() -> None:
    """On Airflow 3 a Dag file has no database, and asks its supervisor instead."""
    if AIRFLOW >= (3, 0):
        from airflow.sdk.execution_time import supervisor, task_runner

        from pytest_windtunnel.compat.parsing.comms import EmptyDeployment

        os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "client"
        task_runner.SUPERVISOR_COMMS = EmptyDeployment()
        supervisor.block_orm_access()
