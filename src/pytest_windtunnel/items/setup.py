"""Register the hooks that this run's options call for, and load no others."""

from __future__ import annotations

import importlib.util
import os

import pytest

from pytest_windtunnel.items import timeouts, xdist
from pytest_windtunnel.settings import Settings

_RIVAL = "pytest_airflow_in_a_box"
_RESTART = "windtunnel-restart"


def before_sandbox(config: pytest.Config, settings: Settings) -> None:
    if settings.watch:
        from pytest_windtunnel.items.restart import RestartPlugin

        config.pluginmanager.register(RestartPlugin(), _RESTART)


def before_conftests(config: pytest.Config, settings: Settings) -> None:
    if settings.smoke or settings.dag_folder or settings.collect_folder:
        from pytest_windtunnel.parsing import corpus

        corpus.before_conftests(config, settings)


def register(config: pytest.Config, settings: Settings) -> None:
    if not settings.given:
        return
    config.addinivalue_line("markers", "smoke: an item of the Airflow smoke catalog")
    timeouts.declare(config)
    xdist.register(config)
    if (settings.accept or settings.report) and not (settings.smoke or settings.collect_folder):
        flag = "--airflow-smoke-accept" if settings.accept else "--airflow-smoke-report"
        raise pytest.UsageError(f"{flag} needs the catalog: add --airflow-smoke")
    if not (settings.smoke or settings.dag_folder or settings.collect_folder) or config.option.help:
        return
    if settings.watch:
        _register_watch(config, settings)
    from pytest_windtunnel.items.folder import FolderPlugin
    from pytest_windtunnel.reports.summary import SummaryPlugin

    config.pluginmanager.register(FolderPlugin(config))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(SummaryPlugin(config, settings))
    # These write files, so that a run must have one of each.
    if (settings.smoke or settings.collect_folder) and not hasattr(config, "workerinput"):
        from pytest_windtunnel.items.ledger import LedgerPlugin
        from pytest_windtunnel.reports.ci_reports import ReportsPlugin

        config.pluginmanager.register(LedgerPlugin(config, settings))
        config.pluginmanager.register(ReportsPlugin(settings))
    if settings.collect_folder and not settings.watch:
        from pytest_windtunnel.items.per_file import PerFilePlugin

        config.pluginmanager.register(PerFilePlugin(config, settings.collect_folder))
    if settings.smoke:
        from pytest_windtunnel.items.smoke import SmokePlugin

        config.pluginmanager.register(SmokePlugin(config))


def _register_watch(config: pytest.Config, settings: Settings) -> None:
    from pytest_windtunnel.items import watch

    watch.refuse_misuse(config, settings)
    if not (restart := config.pluginmanager.get_plugin(_RESTART)):
        raise pytest.UsageError(
            "--airflow-watch must load before the conftest files: add -p pytest_windtunnel.plugin"
        )
    config.pluginmanager.register(watch.WatchPlugin(config, restart))


def refuse_rival(plugins: pytest.PytestPluginManager) -> None:
    """Both define the same flags, and whichever loaded second would end in a traceback."""
    will_load = not plugins.is_blocked(_RIVAL) and not os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    if plugins.has_plugin(_RIVAL) or (will_load and importlib.util.find_spec(_RIVAL)):
        raise pytest.UsageError(
            "pytest-windtunnel and pytest-airflow-in-a-box define the same options and fixtures. "
            f"Remove one: `pip uninstall pytest-airflow-in-a-box`, or for one run, `-p no:{_RIVAL}`."
        )
