"""Move an Airflow that was imported with the team's home to the home that the environment now names.

Airflow reads its options once and keeps what it builds from them. Test modules hold references to those
objects, so each is changed in place. `leftovers` then checks that none was missed.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_windtunnel.compat import names
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.sandbox import database

# Says of a section and a key whether the team's value must be hidden from Airflow.
IsGuarded = Callable[[str, str], bool]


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
    config = names.conf.getimport("logging", "logging_config_class", fallback=None)
    if not config:
        config = names.logging_template.DEFAULT_LOGGING_CONFIG
    return {"default", *config.get("handlers", ())}


def move(is_guarded: IsGuarded, old_handlers: set[str]) -> None:
    """Make the imported Airflow read its options again, and rebuild all that it had made from them."""
    _move_options(is_guarded)
    _swap_database()
    _swap_secrets()
    _swap_xcom_backend()
    _swap_logging(old_handlers)
    _silence_metrics()
    _silence_sentry()


def _move_options(is_guarded: IsGuarded) -> None:
    old_home = names.configuration.AIRFLOW_HOME
    old_dags = names.settings.DAGS_FOLDER
    _rebind("AIRFLOW_HOME", old_home, os.environ["AIRFLOW_HOME"], within="airflow.")
    names.configuration.AIRFLOW_CONFIG = os.environ["AIRFLOW_CONFIG"]
    _reread(names.configuration, is_guarded)
    # From 3.2 the task SDK has a parser of its own, which it makes on first use.
    sdk_configuration = names.if_loaded("sdk_configuration")
    if sdk_configuration and "conf" in vars(sdk_configuration):
        _reread(sdk_configuration, is_guarded)
    names.settings.configure_vars()
    _rebind("DAGS_FOLDER", old_dags, names.settings.DAGS_FOLDER, within="airflow.")


def _rebind(name: str, old: object, new: object, within: str = "") -> None:
    """Follow `from ... import name` into every module that did it."""
    if old is new:
        return
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(within) and getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)


def _reread(module: ModuleType, is_guarded: IsGuarded) -> None:
    """Drop the guarded options from the module's parser. What else a conftest set with `conf.set` stays."""
    conf = module.conf
    options = conf._sections
    # Unit test mode has put Airflow's own test options in place of the team's.
    if str(options.get("core", {}).get("unit_test_mode")).lower() == "true":
        for values in options.values():
            values.clear()
        conf.read(os.environ["AIRFLOW_CONFIG"])
    for section, values in options.items():
        for key in list(values):
            if is_guarded(section, key):
                del values[key]
    # Defaults such as the log folder have the home written into them.
    defaults = module.create_default_config_parser(names.read(conf, "option_descriptions"))
    names.write(conf, "default_options", defaults)


def _swap_database() -> None:
    settings = names.settings
    stale = _connectors()
    if settings.engine is not None:
        database.close_sessions()
        settings.engine.dispose()
    settings.configure_adapters()
    settings.configure_orm()
    for old, new in zip(stale, _connectors(), strict=True):
        if old is not None and new is not None and old is not new:
            old.__dict__ = new.__dict__  # `from airflow.settings import Session` now gives ours too.
    # The models took the team's schema when they were imported, and our database has none.
    schema = names.if_loaded("models_schema")
    if schema:
        settings.engine.update_execution_options(schema_translate_map={schema: None})


def _connectors() -> list[Any]:
    """Airflow's engines and makers of sessions, with None for each that this version lacks."""
    settings = vars(names.settings)
    found = [settings.get(name) for name in ("engine", "Session", "NonScopedSession", "AsyncSession")]
    found.append(getattr(settings.get("async_engine"), "sync_engine", None))
    found.append(getattr(names.settings.Session, "session_factory", None))
    return found


def _swap_secrets() -> None:
    names.configuration.secrets_backend_list[:] = names.configuration.initialize_secrets_backends()
    for name in ("get_fernet", "sdk_get_fernet"):
        get_fernet = names.if_loaded(name)
        if get_fernet:
            get_fernet.cache_clear()


def _swap_xcom_backend() -> None:
    # A module that is imported later reads the new options by itself.
    backends = names.if_loaded("xcom_backends")
    if backends:
        _rebind("XCom", backends.XCom, backends.resolve_xcom_backend())


def _swap_logging(old_handlers: set[str]) -> None:
    root = logging.getLogger()
    for logger in all_loggers():
        logger.handlers = [handler for handler in logger.handlers if handler.name not in old_handlers]
    other_handlers = list(root.handlers)
    level = root.level
    # The template is a script that reads the options, and sets a remote store only if they name one.
    for module in (names.logging_template, names.logging_config):
        vars(module).update(REMOTE_TASK_LOG=None, DEFAULT_REMOTE_CONN_ID=None)
    importlib.reload(names.logging_template)
    for name in ("remote_logging", "sdk_remote_logging"):
        remote_logging = names.if_loaded(name)
        if remote_logging:
            remote_logging.set(None, None)
    names.logging_config.configure_logging()
    # Configuring has removed pytest's handlers, and those of a conftest.
    root.handlers += other_handlers
    root.setLevel(level)


def all_loggers() -> list[logging.Logger]:
    """The root logger, and every other that has been made."""
    root = logging.getLogger()
    named = root.manager.loggerDict.values()
    return [root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _silence_metrics() -> None:
    for name in ("metrics", "sdk_metrics"):
        metrics = names.if_loaded(name)
        if not metrics:
            continue
        if AIRFLOW >= (3, 3):
            names.write(metrics, "metrics_factory", None)
            names.write(metrics, "metrics_backend", None)
        else:
            metrics.Stats.instance = metrics.NoStatsLogger()


def _silence_sentry() -> None:
    sentry = names.if_loaded("Sentry")
    if sentry and type(sentry) is not names.IdleSentry:
        sys.modules["sentry_sdk"].init(dsn="", default_integrations=False)
