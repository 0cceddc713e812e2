"""Register the hooks that this run's options call for, and load no others."""

from __future__ import annotations

import importlib.util
import os

import pytest

from pytest_windtunnel.collect import timeouts, workers
from pytest_windtunnel.settings import Settings

_RIVAL = "pytest_airflow_in_a_box"


def before_conftests(config: pytest.Config, settings: Settings) -> None:
    if settings.cache and (settings.dag_folder or settings.collect_folder):
        from pytest_windtunnel.corpus.cache.opening import watch_conftests

        watch_conftests(config)


def register(config: pytest.Config, settings: Settings) -> None:
    if not settings.given:
        return
    config.addinivalue_line("markers", "smoke: an item of the Airflow smoke catalog")
    timeouts.declare(config)
    workers.register(config)
    if (settings.accept or settings.report) and not (settings.smoke or settings.collect_folder):
        flag = "--airflow-smoke-accept" if settings.accept else "--airflow-smoke-report"
        raise pytest.UsageError(f"{flag} needs the catalog: add --airflow-smoke")
    if not (settings.smoke or settings.dag_folder or settings.collect_folder) or config.option.help:
        return
    from pytest_windtunnel.collect.folder import FolderPlugin
    from pytest_windtunnel.collect.summary import SummaryPlugin, register_records

    config.pluginmanager.register(FolderPlugin(config))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SummaryPlugin(settings))
        register_records(config, settings)
    if settings.collect_folder:
        from pytest_windtunnel.collect.perfile import PerFilePlugin

        config.pluginmanager.register(PerFilePlugin(config, settings.collect_folder))
    if settings.smoke:
        from pytest_windtunnel.collect.smoke import SmokePlugin

        config.pluginmanager.register(SmokePlugin(config))


def refuse_rival(plugins: pytest.PytestPluginManager) -> None:
    """Both define the same flags, and whichever loaded second would end in a traceback."""
    will_load = not plugins.is_blocked(_RIVAL) and not os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    if plugins.has_plugin(_RIVAL) or (will_load and importlib.util.find_spec(_RIVAL)):
        raise pytest.UsageError(
            "pytest-windtunnel and pytest-airflow-in-a-box define the same options and fixtures. "
            f"Remove one: `pip uninstall pytest-airflow-in-a-box`, or for one run, `-p no:{_RIVAL}`."
        )
