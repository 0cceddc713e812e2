"""Give a new interpreter the patches and hooks of the root conftest files, which a fork of pytest inherits.

A small pytest loads those files, and their `pytest_configure` hooks get the options of the real run.
Installed plugins are loaded and not configured, so none of them reports or measures a second time.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

import pytest

from pytest_windtunnel import hooks, settings
from pytest_windtunnel.parsing.jobs import PytestCall, StartState
from pytest_windtunnel.parsing.user_code import UserCode


def describe_call(config: pytest.Config, conftests: list[str]) -> PytestCall:
    """In the real run: what a new interpreter needs to load the same conftest files."""
    arguments = [
        "-pno:pytest_windtunnel",
        "-pno:pytest_windtunnel.plugin",
        "--override-ini=addopts=",
        "--override-ini=required_plugins=",
        "--capture=no",
        "--assert=plain",
        f"--rootdir={config.rootpath}",
        f"--import-mode={config.option.importmode}",
        "-c",
        str(config.inipath or os.devnull),
        f"--confcutdir={config.known_args_namespace.confcutdir or config.rootpath}",
    ]
    for plugin in config.option.plugins:
        arguments.append(f"-p{plugin}")
    for override in config.option.override_ini or ():
        if not override.startswith("addopts"):
            arguments.append(f"--override-ini={override}")
    if not config.inipath:
        # pytest would take its relative paths from the folder of os.devnull.
        folders = shlex.join(map(str, config.getini("pythonpath")))
        arguments.append(f"--override-ini=pythonpath={folders}")
    # pytest loads the conftest files that lie beside and above the paths it is given.
    arguments += conftests or ["--noconftest"]

    options = {}
    for name, value in vars(config.option).items():
        # An option that holds a live object keeps its default.
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            options[name] = pickle.dumps(value)
    return PytestCall(tuple(arguments), options, tuple(sys.path))


def run_after_conftests(state: StartState, main: Callable[[StartState], object]) -> None:
    """In a new interpreter: loads the conftest files, and calls `main` with a state that holds their hooks."""
    os.chdir(state.cwd)
    os.environ.pop("PYTEST_ADDOPTS", None)
    sys.path[:] = state.pytest_call.path
    pytest.main(list(state.pytest_call.arguments), plugins=[_ReplayPlugin(state, main)])


class _ReplayPlugin:
    """Takes the place of this package's plugin, and then of pytest's main loop."""

    def __init__(self, state: StartState, main: Callable[[StartState], object]) -> None:
        self._state = state
        self._main = main

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        pluginmanager.add_hookspecs(hooks)

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        settings.add_options(parser)

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        self._state = replace(self._state, pytest_modules=frozenset(sys.modules))

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        for name, value in self._state.pytest_call.options.items():
            setattr(config.option, name, pickle.loads(value))
        configure_users_plugins(config, self._state.folders)
        wrappers = config.hook.pytest_airflow_wrap_parse.get_hookimpls()
        self._main(replace(self._state, wrap_hooks=tuple(hook.function for hook in reversed(wrappers))))
        return 0


def configure_users_plugins(config: pytest.Config, folders: Iterable[str]) -> None:
    """Calls `pytest_configure` of the conftest files and local plugins. `folders` are the user's wherever they lie."""
    user_code = UserCode(folders)
    for hook in reversed(config.hook.pytest_configure.get_hookimpls()):
        if hook.function.__code__.co_filename in user_code:
            arguments = [config] * len(hook.argnames)
            hook.function(*arguments)
