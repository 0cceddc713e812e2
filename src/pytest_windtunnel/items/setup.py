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
    """What must be in place before the sandbox opens."""
    if settings.watch:
        from pytest_windtunnel.items.restart import RestartPlugin

        config.pluginmanager.register(RestartPlugin(), _RESTART)


def before_conftests(config: pytest.Config, settings: Settings) -> None:
    """What must be in place before the first conftest.py loads."""
    if _parses_dags(settings):
        from pytest_windtunnel.parsing import corpus

        corpus.before_conftests(config, settings)


def register(config: pytest.Config, settings: Settings) -> None:
    """Register the plugins that the options call for. With no option set, there are none."""
    if not settings.given:
        return
    config.addinivalue_line("markers", "smoke: an item of the Airflow smoke catalog")
    timeouts.declare(config)
    xdist.register(config)
    _refuse_flags_without_checks(settings)
    if not _parses_dags(settings) or config.option.help:
        return
    if settings.watch:
        _register_watch(config, settings)
    from pytest_windtunnel.items.folder import FolderPlugin

    config.pluginmanager.register(FolderPlugin(config))
    # A run has one summary, and writes each file once.
    if not hasattr(config, "workerinput"):
        _register_reporters(config, settings)
    _register_collectors(config, settings)
    if settings.plan or settings.render_folder:
        from pytest_windtunnel.items.planning import PlanningPlugin

        config.pluginmanager.register(PlanningPlugin(config))


def _parses_dags(settings: Settings) -> bool:
    return _runs_checks(settings) or settings.dag_folder is not None


def _runs_checks(settings: Settings) -> bool:
    return settings.smoke or settings.collect_folder is not None


def _refuse_flags_without_checks(settings: Settings) -> None:
    if _runs_checks(settings):
        return
    if settings.accept:
        raise pytest.UsageError("--airflow-smoke-accept needs the catalog: add --airflow-smoke")
    if settings.report:
        raise pytest.UsageError("--airflow-smoke-report needs the catalog: add --airflow-smoke")


def _register_reporters(config: pytest.Config, settings: Settings) -> None:
    from pytest_windtunnel.reports.summary import SummaryPlugin

    config.pluginmanager.register(SummaryPlugin(config, settings))
    if _runs_checks(settings):
        from pytest_windtunnel.items.ledger import LedgerPlugin
        from pytest_windtunnel.reports.ci_reports import ReportsPlugin

        config.pluginmanager.register(LedgerPlugin(config, settings))
        config.pluginmanager.register(ReportsPlugin(settings))


def _register_collectors(config: pytest.Config, settings: Settings) -> None:
    if settings.collect_folder and not settings.watch:
        from pytest_windtunnel.items.per_file import PerFilePlugin

        config.pluginmanager.register(PerFilePlugin(config, settings.collect_folder))
    if settings.smoke:
        from pytest_windtunnel.items.catalog_items import SmokePlugin

        config.pluginmanager.register(SmokePlugin(config))


def _register_watch(config: pytest.Config, settings: Settings) -> None:
    from pytest_windtunnel.items import watch

    watch.refuse_misuse(config, settings)
    restart = config.pluginmanager.get_plugin(_RESTART)
    if not restart:
        raise pytest.UsageError(
            "--airflow-watch must load before the conftest files: add -p pytest_windtunnel.plugin"
        )
    config.pluginmanager.register(watch.WatchPlugin(config, restart))


def refuse_rival(plugins: pytest.PytestPluginManager) -> None:
    """Stop if the other Airflow plugin is there. Both define the same flags, which would end in a traceback."""
    will_load = not plugins.is_blocked(_RIVAL) and not os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    if plugins.has_plugin(_RIVAL) or (will_load and importlib.util.find_spec(_RIVAL)):
        raise pytest.UsageError(
            "pytest-windtunnel and pytest-airflow-in-a-box define the same options and fixtures. "
            f"Remove one: `pip uninstall pytest-airflow-in-a-box`, or for one run, `-p no:{_RIVAL}`."
        )
