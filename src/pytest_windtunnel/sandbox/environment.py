"""The Airflow options of the sandbox: the team's own, less those that reach their real services."""

from __future__ import annotations

import base64
import configparser
import fnmatch
import functools
import getpass
import json
import os
import re
from pathlib import Path
from typing import Any

import pytest

from pytest_windtunnel.compat.processor import BUNDLE
from pytest_windtunnel.settings import Settings

# Left at Airflow's defaults, which are local and lie inside the sandbox's home.
_GUARDED = (
    "database.*",
    "secrets.*",
    "workers.secrets_backend*",
    "workers.state_store_backend",
    "state_store.backend",
    "core.sql_alchemy_*",
    "core.airflow_home",
    "core.dags_folder",
    "core.plugins_folder",
    "core.load_examples",
    "core.unit_test_mode",
    "core.fernet_key",
    "core.auth_manager",
    "core.simple_auth_manager_passwords_file",
    "core.xcom_backend",
    "core.database_access_isolation",
    "core.internal_api_*",
    "core.execution_api_server_url",
    "dag_processor.dag_bundle_*",
    "api_auth.*",
    "*.secret_key",
    "webserver.config_file",
    "logging.remote_*",
    "core.remote_*",
    "*.base_log_folder",
    "*.logging_config_class",
    "*_log_directory",
    "*_log_location",
    # Airflow runs these to fetch an option's value, usually from a vault.
    "*_cmd",
)
# Ignored when they come from the team's environment or file, but `airflow_config` may set them.
_OUTBOUND = ("*.statsd_*", "*.otel_*", "sentry.*", "lineage.backend", "smtp.*", "email.email_backend")
# The options of Airflow for which this plugin has a key of its own.
_OWN_KEYS = {
    ("core", "dags_folder"): "airflow_dags_folder",
    ("core", "plugins_folder"): "airflow_plugins_folder",
    ("core", "xcom_backend"): "airflow_xcom_backend",
    ("secrets", "backend"): "airflow_secrets_backend",
    ("secrets", "backend_kwargs"): "airflow_secrets_backend_kwargs",
    ("database", "sql_alchemy_conn"): "airflow_db_url",
    ("core", "executor"): "airflow_executor",
    ("core", "dagbag_import_timeout"): "airflow_dag_parse_timeout",
}
_LOCAL_BUNDLE = "airflow.dag_processing.bundles.local.LocalDagBundle"
# New on every run, and of no consequence to a verdict.
RANDOM_OPTIONS = (("core", "fernet_key"), ("api_auth", "jwt_secret"))


def variable_name(section: str, key: str) -> str:
    return f"AIRFLOW__{section.replace('.', '_').upper()}__{key.upper()}"


def _matches(section: str, key: str, patterns: tuple[str, ...]) -> bool:
    return _expression(patterns).match(f"{section}.{key}".lower()) is not None


@functools.cache
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


def is_guarded(section: str, key: str) -> bool:
    """Whether the team's value of an option must be hidden from Airflow."""
    return _matches(section, key, _GUARDED + _OUTBOUND)


def reaches_outside(variable: str) -> bool:
    """Whether an inherited environment variable must be hidden from Airflow."""
    if not variable.startswith("AIRFLOW__"):
        return False
    section, _, key = variable.removeprefix("AIRFLOW__").rpartition("__")
    return is_guarded(section, key)


def chosen_options(settings: Settings) -> dict[str, str]:
    """The environment variables for what the pytest options ask of Airflow."""
    by_own_keys = _set_by_own_keys(settings)
    for option in settings.airflow_config:
        name = ".".join(option)
        if _matches(*option, _GUARDED):
            raise pytest.UsageError(f"airflow_config: the sandbox owns {name}; {_advice_on(option)}")
        if option in by_own_keys:
            raise pytest.UsageError(f"airflow_config: {_OWN_KEYS[option]} sets {name} already")
    options = {**settings.airflow_config, **by_own_keys}
    return {variable_name(section, key): value for (section, key), value in options.items()}


def _set_by_own_keys(settings: Settings) -> dict[tuple[str, str], str]:
    values = {
        ("core", "executor"): settings.executor,
        ("core", "xcom_backend"): settings.xcom_backend,
        ("secrets", "backend"): settings.secrets_backend,
        ("secrets", "backend_kwargs"): settings.secrets_backend_kwargs,
    }
    if "parse_timeout" in settings.given:
        values["core", "dagbag_import_timeout"] = str(settings.parse_timeout)
    return {option: value for option, value in values.items() if value}


def _advice_on(guarded: tuple[str, str]) -> str:
    if guarded in _OWN_KEYS:
        return f"use {_OWN_KEYS[guarded]}"
    return "remove the line"


def fixed_options(home: Path, dags: Path, plugins: Path, database_url: str) -> dict[str, str]:
    """The environment variables that point Airflow at the sandbox."""
    return {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW_CONFIG": str(home / "airflow.cfg"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__PLUGINS_FOLDER": str(plugins),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__UNIT_TEST_MODE": "False",
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database_url,
        # A connection to a file cannot go stale.
        "AIRFLOW__DATABASE__SQL_ALCHEMY_POOL_PRE_PING": str(not database_url.startswith("sqlite")),
        "AIRFLOW__OPENLINEAGE__DISABLED": "True",
        # For a provider that has read the option above already.
        "OPENLINEAGE_DISABLED": "true",
    }


def user_name() -> dict[str, str]:
    """A name for a uid that has none, as under `docker run --user 1001`. Airflow stores it with each task instance."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        return {"USER": "airflow"}
    return {}


def bundle_options(configured: str | None, folder: Path) -> dict[str, str]:
    """A local bundle with the team of the one that holds the folder, since a team has executors of its own."""
    team = _bundle_setting(configured, folder, "team_name")
    if not team:
        return {}
    bundle = {"name": BUNDLE, "classpath": _LOCAL_BUNDLE, "kwargs": {}, "team_name": team}
    return {variable_name("dag_processor", "dag_bundle_config_list"): json.dumps([bundle])}


def importer_options(bundles: str | None, importers: str | None, folder: Path) -> dict[str, str]:
    """The Dag importers of the bundle that holds the folder, after those that every bundle has."""
    own = _bundle_setting(bundles, folder, "importers")
    if not own:
        return {}
    try:
        combined = [*json.loads(importers or "[]"), *own]
    except (ValueError, TypeError):
        raise pytest.UsageError(
            "dag_processor.dag_importer_configs is not a JSON list of importers"
        ) from None
    return {variable_name("dag_processor", "dag_importer_configs"): json.dumps(combined)}


def _bundle_setting(configured: str | None, folder: Path, key: str) -> Any:
    """One setting of the team's bundle that holds the folder. None if several may hold it, and they differ."""
    try:
        candidates = _bundles_that_may_hold(json.loads(configured or "[]"), folder)
        values = [bundle.get(key) for bundle in candidates]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise pytest.UsageError(
            "dag_processor.dag_bundle_config_list is not a JSON list of bundles"
        ) from None
    if values and all(value == values[0] for value in values):
        return values[0]
    return None


def _bundles_that_may_hold(bundles: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    # Production's path is another machine's, so the folder is known by its name, or else by its parents'.
    for part in reversed(folder.parts):
        matching = [bundle for bundle in bundles if part in _names_of(bundle)]
        if matching:
            return matching
    return bundles


def _names_of(bundle: dict[str, Any]) -> set[str]:
    """The bundle's own name, and those of the folders that it is told to read."""
    found = {bundle["name"]}
    for key in ("path", "subdir"):
        path = bundle.get("kwargs", {}).get(key)
        if path:
            found.add(Path(path).name)
    return found


def random_options() -> dict[str, str]:
    """A new key for each option that needs one."""
    options = {}
    for section, key in RANDOM_OPTIONS:
        options[variable_name(section, key)] = base64.urlsafe_b64encode(os.urandom(32)).decode()
    return options


def parse_config(path: Path | None) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser(default_section="", strict=False)
    if not path:
        return parser
    try:
        parser.read_string(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise pytest.UsageError(f"{path} cannot be read: {error}") from None
    except configparser.ParsingError as error:
        # The library's own message quotes the line, which may hold a password.
        raise pytest.UsageError(f"{path}:{_line_of(error)}: expected `[section]` or `key = value`") from None
    return parser


def _line_of(error: configparser.ParsingError) -> int:
    if isinstance(error, configparser.MissingSectionHeaderError):
        return error.lineno
    line, _ = error.errors[0]
    return line


def without_guarded(team: configparser.RawConfigParser) -> configparser.RawConfigParser:
    """The team's airflow.cfg, less what the sandbox guards."""
    parser = parse_config(None)
    for section in team.sections():
        parser[section] = {key: value for key, value in team.items(section) if not is_guarded(section, key)}
    return parser
