"""The hooks of every run. The others are registered by `items.setup` when an option calls for them."""

from __future__ import annotations

import importlib
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_windtunnel import fixtures, hooks, settings
from pytest_windtunnel.fixtures import markers, precedence
from pytest_windtunnel.items import setup
from pytest_windtunnel.sandbox import lifecycle

if TYPE_CHECKING:
    from pytest_windtunnel.sandbox.home import Sandbox


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    setup.refuse_rival(pluginmanager)
    pluginmanager.add_hookspecs(hooks)
    taken = precedence.fixture_names(pluginmanager.get_plugins())
    for name in fixtures.MODULES:
        # Naming them in `pytest_plugins` would have their asserts rewritten.
        module = importlib.import_module(name)
        pluginmanager.register(precedence.without_fixtures(module, taken), name)


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    chosen = settings.read_settings(early_config, early_config.known_args_namespace)
    setup.before_sandbox(early_config, chosen)
    lifecycle.begin(early_config, chosen, partial(_on_open, early_config))
    setup.before_conftests(early_config, chosen)


def pytest_configure(config: pytest.Config) -> None:
    # A conftest's `pytest_plugins` loads us too late for the hook above.
    if not lifecycle.has_begun(config):
        lifecycle.begin(config, settings.read_settings(config, config.option), partial(_on_open, config))
    markers.declare(config)
    setup.register(config, lifecycle.lifecycle_of(config).settings)


def _on_open(config: pytest.Config, sandbox: Sandbox) -> None:
    from pytest_windtunnel.fixtures.explanation import ExplanationPlugin
    from pytest_windtunnel.fixtures.output import OutputPlugin
    from pytest_windtunnel.fixtures.overwrites import OverwritesPlugin
    from pytest_windtunnel.items.timeouts import TimeoutPlugin

    plugins = (
        TimeoutPlugin(),
        ExplanationPlugin(config, sandbox),
        OutputPlugin(config, sandbox),
        OverwritesPlugin(sandbox.copies),
    )
    for plugin in plugins:
        config.pluginmanager.register(plugin)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    clean = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    lifecycle.lifecycle_of(session.config).failed = exitstatus not in clean


def pytest_report_header(config: pytest.Config) -> list[str]:
    return _version_notes(config)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    # Again, since `-q` hides the header, and a run may first use Airflow long after it.
    for note in _version_notes(config):
        terminalreporter.line(note, yellow=True)
    kept = lifecycle.lifecycle_of(config).kept_directory
    if kept:
        terminalreporter.line(f"The run's Airflow home is kept: {kept}")


def _version_notes(config: pytest.Config) -> list[str]:
    """The line that names an Airflow newer than we know, if this run uses the plugin."""
    if not lifecycle.lifecycle_of(config).opened:
        return []
    from pytest_windtunnel.compat.version import IS_UNTESTED, UNTESTED_NOTE

    if IS_UNTESTED:
        return [UNTESTED_NOTE]
    return []
