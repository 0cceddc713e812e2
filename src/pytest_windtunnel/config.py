"""Changing Airflow's options within a test."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from pytest_windtunnel.compat import names
from pytest_windtunnel.sandbox.environment import variable_name
from pytest_windtunnel.sandbox.home import set_environment

__all__ = ["airflow_config", "env_var_name"]


Overrides = Mapping[tuple[str, str], str | None]

# Changing these would aim the fixtures, which delete rows, at a real Airflow.
_SANDBOX_OWNS = ("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "AIRFLOW__CORE__SQL_ALCHEMY_CONN")


def env_var_name(section: str, key: str) -> str:
    """The environment variable that sets an Airflow option."""
    __tracebackhide__ = True
    if not (isinstance(section, str) and isinstance(key, str) and section and key):
        raise ValueError(f"An option is a section and a key, not {(section, key)!r}.")
    return variable_name(section, key)


@contextmanager
def airflow_config(
    overrides: Overrides | None = None,
    *,
    env: Mapping[str, str | None] | None = None,
    refresh_settings: bool = False,
) -> Iterator[None]:
    """Set options by `(section, key)`, and plain variables by name; None unsets either.

    `refresh_settings` also recomputes the globals of `airflow.settings`.
    """
    __tracebackhide__ = True
    changes = _variables(overrides or {}, env or {})
    before = {name: os.environ.get(name) for name in changes}
    set_environment(changes)
    try:
        if refresh_settings:
            names.settings.configure_vars()
        yield
    finally:
        set_environment(before)
        if refresh_settings:
            names.settings.configure_vars()


def _variables(overrides: Overrides, env: Mapping[str, str | None]) -> dict[str, str | None]:
    """The environment variables for these options and names, each checked."""
    __tracebackhide__ = True
    changes = {}
    for option, value in overrides.items():
        if not (isinstance(option, tuple) and len(option) == 2):
            raise TypeError(f"Name an option as (section, key), not {option!r}.")
        changes[env_var_name(*option)] = value
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name:
            raise ValueError(f"{name!r} cannot name an environment variable.")
        if name.upper().startswith("AIRFLOW__"):
            raise ValueError(f"{name} is an Airflow option: pass it as (section, key) in overrides.")
        changes[name] = value
    for name, value in changes.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string or None, not {type(value).__name__}.")
        if name.startswith(_SANDBOX_OWNS):
            raise ValueError(f"The sandbox owns {name}: choose the server with --airflow-db-url.")
    return changes


class AirflowConfigure:
    """What the `airflow_configure` fixture gives."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def __call__(
        self,
        overrides: Overrides | None = None,
        *,
        env: Mapping[str, str | None] | None = None,
        refresh_settings: bool = False,
    ) -> None:
        """As `airflow_config`, until the end of the session."""
        __tracebackhide__ = True
        self._stack.enter_context(airflow_config(overrides, env=env, refresh_settings=refresh_settings))
