"""Move an Airflow that was imported with the team's home to the home that the environment now names.

Airflow reads its options once and keeps what it builds from them. Test modules hold references to those
objects, so each is changed in place.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.sandbox import database

_LOGGING_TEMPLATE = "airflow.config_templates.airflow_local_settings"
_XCOM = "airflow.sdk.execution_time.xcom" if AIRFLOW >= (3, 0) else "airflow.models.xcom"


def locations() -> dict[str, str]:
    """Where the imported Airflow found its parts, as the variables that would name them."""
    return {
        "AIRFLOW_HOME": names.configuration.AIRFLOW_HOME,
        "AIRFLOW_CONFIG": names.configuration.AIRFLOW_CONFIG,
        "AIRFLOW__CORE__DAGS_FOLDER": str(names.settings.DAGS_FOLDER),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(names.settings.PLUGINS_FOLDER),
    }


def log_handlers() -> set[str]:
    """The names of the handlers that Airflow's present options gave to loggers."""
    own = names.configuration.conf.getimport("logging", "logging_config_class", fallback=None)
    config = own or importlib.import_module(_LOGGING_TEMPLATE).DEFAULT_LOGGING_CONFIG
    return {"default", *config.get("handlers", ())}


def move(is_guarded: Callable[[str, str], bool], old_handlers: set[str]) -> None:
    old_home, old_dags = names.configuration.AIRFLOW_HOME, names.settings.DAGS_FOLDER
    _rebind("AIRFLOW_HOME", old_home, os.environ["AIRFLOW_HOME"], within="airflow.")
    names.configuration.AIRFLOW_CONFIG = os.environ["AIRFLOW_CONFIG"]
    # From 3.2 the task SDK has a parser of its own.
    for module in ("airflow.configuration", "airflow.sdk.configuration"):
        if (conf := _loaded(module, "conf")) is not None:
            _reread(conf, sys.modules[module], is_guarded)
    names.settings.configure_vars()
    _rebind("DAGS_FOLDER", old_dags, names.settings.DAGS_FOLDER, within="airflow.")
    _swap_database()
    names.configuration.secrets_backend_list[:] = names.configuration.initialize_secrets_backends()
    for module in ("airflow.models.crypto", "airflow.sdk.crypto") if AIRFLOW >= (3, 2) else ():
        if get_fernet := _loaded(module, "get_fernet"):
            get_fernet.cache_clear()
    if backend := _loaded(_XCOM, "XCom"):
        _rebind("XCom", backend, sys.modules[_XCOM].resolve_xcom_backend())
    _swap_logging(old_handlers)
    _silence_telemetry()


def _loaded(module: str, name: str) -> Any:
    """A module that is imported later reads the new options by itself."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _rebind(name: str, old: object, new: object, within: str = "") -> None:
    """Follow `from ... import name` into every module that did it."""
    for module in list(sys.modules) if old is not new else ():
        if module.startswith(within) and _loaded(module, name) is old:
            setattr(sys.modules[module], name, new)


def _reread(conf: Any, module: Any, is_guarded: Callable[[str, str], bool]) -> None:
    """What a conftest set with `conf.set` stays, unless it is guarded."""
    options = conf._sections
    # Unit test mode has put Airflow's own test options in place of the team's.
    if str(options.get("core", {}).get("unit_test_mode")).lower() == "true":
        for values in options.values():
            values.clear()
        conf.read(os.environ["AIRFLOW_CONFIG"])
    for section, values in options.items():
        for key in [key for key in values if is_guarded(section, key)]:
            del values[key]
    # Defaults such as the log folder have the home written into them.
    description = conf._configuration_description if AIRFLOW >= (3, 2) else conf.configuration_description
    conf._default_values = module.create_default_config_parser(description)


def _swap_database() -> None:
    def connectors() -> list[Any]:
        kept = ("engine", "Session", "NonScopedSession", "AsyncSession")
        asynchronous = getattr(_loaded("airflow.settings", "async_engine"), "sync_engine", None)
        factory = getattr(names.settings.Session, "session_factory", None)
        return [*(_loaded("airflow.settings", name) for name in kept), asynchronous, factory]

    stale = connectors()
    if names.settings.engine is not None:
        database.close_sessions()
        names.settings.engine.dispose()
    names.settings.configure_adapters()
    names.settings.configure_orm()
    for old, new in zip(stale, connectors(), strict=True):
        if old is not None and new is not None and old is not new:
            old.__dict__ = new.__dict__  # `from airflow.settings import Session` now gives ours too.
    # The models took the team's schema when they were imported, and our database has none.
    if schema := _loaded("airflow.models.base", "SQL_ALCHEMY_SCHEMA"):
        names.settings.engine.update_execution_options(schema_translate_map={schema: None})


def _swap_logging(old_handlers: set[str]) -> None:
    root = logging.getLogger()
    named = root.manager.loggerDict.values()
    loggers = [root, *(logger for logger in named if isinstance(logger, logging.Logger))]
    for logger in loggers:
        logger.handlers = [handler for handler in logger.handlers if handler.name not in old_handlers]
    others, level = list(root.handlers), root.level
    # The template is a script that reads the options, and sets a remote store only if they name one.
    template = importlib.import_module(_LOGGING_TEMPLATE)
    for module in (template, names.logging_config):
        vars(module).update(REMOTE_TASK_LOG=None, DEFAULT_REMOTE_CONN_ID=None)
    importlib.reload(template)
    for name in ("airflow.logging_config", "airflow.sdk.log"):
        if active := _loaded(name, "_ActiveLoggingConfig"):
            active.set(None, None)
    names.logging_config.configure_logging()
    # Configuring has removed pytest's handlers, and those of a conftest.
    root.handlers += others
    root.setLevel(level)


def _silence_telemetry() -> None:
    for name in [name for name in sys.modules if name.startswith("airflow.") and name.endswith(".stats")]:
        if _loaded(name, "_factory"):
            vars(sys.modules[name]).update(_factory=None, _backend=None)
        elif _loaded(name, "_Stats"):
            sys.modules[name].Stats.instance = sys.modules[name].NoStatsLogger()
    if any(
        _loaded(name, "ConfiguredSentry") for name in ("airflow.sentry", "airflow.sdk.execution_time.sentry")
    ):
        sys.modules["sentry_sdk"].init(dsn="", default_integrations=False)
