"""After a late move into the sandbox, find what still leads to the team's own services.

The move goes by names, and a newer Airflow may keep a service under one that we do not know. This search goes by
what an object is, in every module of Airflow's that is loaded.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import pytest
from sqlalchemy.engine import Engine, make_url
from sqlalchemy.orm import scoped_session, sessionmaker

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.operators import lineage
from pytest_windtunnel.compat.version import IS_UNTESTED, UNTESTED_NOTE
from pytest_windtunnel.sandbox.rehoming import all_loggers

# Most of what modules and classes hold.
_NO_SERVICES = {FunctionType, ModuleType, str, int, bool, tuple, list, dict, property, type(None)}


class _Held(NamedTuple):
    """An object that a module or a class of Airflow's holds."""

    owner: str
    name: str
    value: Any


def refuse_leftovers(home: Path, database_url: str) -> None:
    """Raise a usage error if the database, a secrets or XCom backend, or the logs are still the team's."""
    problems = []
    for held in _held_objects():
        if type(held.value) in _NO_SERVICES:
            continue
        service = _teams_service(held, database_url)
        if service:
            problems.append(f"{service} ({held.owner}.{held.name})")
    problems.extend(_teams_log_handlers(home))
    if not problems:
        return
    message = (
        f"Airflow was imported before the sandbox opened, and still uses your own {', '.join(problems)}. "
        "Set airflow_dags_folder in pytest's configuration, which opens the sandbox before anything imports Airflow."
    )
    if IS_UNTESTED:
        message += f" {UNTESTED_NOTE}"
    raise pytest.UsageError(message)


def _held_objects() -> Iterator[_Held]:
    """The globals of Airflow's modules, the members of its lists, and the attributes of its classes."""
    for module_name, module in list(sys.modules.items()):
        if not f"{module_name}.".startswith("airflow."):
            continue
        for name, value in list(getattr(module, "__dict__", {}).items()):
            yield _Held(module_name, name, value)
            # `type`, because `isinstance` would wake a lazy proxy.
            if type(value) is list:
                for member in value:
                    yield _Held(module_name, name, member)
            elif issubclass(type(value), type) and value.__module__ == module_name:
                for attribute, member in vars(value).items():
                    yield _Held(f"{module_name}.{name}", attribute, member)


def _teams_service(held: _Held, database_url: str) -> str | None:
    """What the object is, if it is a service that the sandbox did not set up."""
    kind = type(held.value)
    if issubclass(kind, Engine | sessionmaker | scoped_session) and not _leads_to(held.value, database_url):
        return "database"
    if "BaseSecretsBackend" in lineage(kind) and not _is_built_in(kind):
        return "secrets backend"
    if issubclass(kind, type) and _is_chosen_xcom_backend(held):
        return "XCom backend"
    if _is_remote_log_store(kind):
        return "remote log store"
    return None


def _leads_to(connector: Any, database_url: str) -> bool:
    """Whether an engine or a maker of sessions is for that database, or for none."""
    if isinstance(connector, scoped_session):
        connector = connector.session_factory
    if isinstance(connector, sessionmaker):
        connector = connector.kw.get("bind")
    return connector is None or connector.url.database == make_url(database_url).database


def _is_built_in(kind: type) -> bool:
    """Whether the class is part of Airflow itself, and of no provider."""
    module = kind.__module__
    return module.startswith("airflow.") and not module.startswith("airflow.providers.")


def _is_chosen_xcom_backend(held: _Held) -> bool:
    """Whether the class is a custom backend under another name than its own, which only choosing it gives."""
    backend = held.value
    if "BaseXCom" not in lineage(backend) or _is_built_in(backend):
        return False
    return held.name != backend.__name__


def _is_remote_log_store(kind: type) -> bool:
    """Whether the class has the methods by which Airflow 3 knows such a store."""
    return hasattr(kind, "upload") and hasattr(kind, "read")


def _teams_log_handlers(home: Path) -> Iterator[str]:
    """Each handler of tasks' logs that writes anywhere but into the sandbox."""
    for logger in all_loggers():
        for handler in logger.handlers:
            if not isinstance(handler, names.FileTaskHandler):
                continue
            task_handler: Any = handler
            if not _is_built_in(type(handler)) or not Path(task_handler.local_base).is_relative_to(home):
                yield f"task logs ({type(handler).__name__} of the logger {logger.name})"
