"""One process's throwaway Airflow home, and the environment that points Airflow at it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pytest_windtunnel.sandbox import environment
from pytest_windtunnel.sandbox.layout import find_layout
from pytest_windtunnel.sandbox.seeds import read_seeds
from pytest_windtunnel.settings import Settings

_LOCAL_SETTINGS = """\
import importlib
import sys

sys.modules[__name__] = importlib.import_module({module!r})
"""


class Sandbox:
    def __init__(self, settings: Settings, home: Path, run_root: Path, database_url: str) -> None:
        self.settings = settings
        self.home = home
        self.run_root = run_root
        self.database_url = database_url
        self.dag_folder = settings.dag_folder or home / "dags"
        self.seeds = read_seeds(settings)
        self.layout = find_layout(settings, os.environ)
        # The value that each variable had before we changed it; None if it had none.
        self.replaced: dict[str, str | None] = {}
        self._chosen = environment.chosen_options(settings)
        self._random = environment.random_options()
        self._exported: dict[str, str] = {}
        self._closing = ExitStack()

    def open(self) -> None:
        self.on_close(lambda: set_environment(self.replaced))
        self._export(self._chosen)
        self.guard()

    def on_close(self, callback: Callable[[], object]) -> None:
        self._closing.callback(callback)

    def close(self) -> None:
        self._closing.close()

    def guard(self) -> None:
        """Point Airflow here. Runs again before Airflow loads, since a conftest may have pointed it away."""
        theirs = {name: value for name, value in self.replaced.items() if value is not None}
        theirs |= {name: value for name, value in os.environ.items() if value != self._exported.get(name)}
        self.layout = find_layout(self.settings, theirs)
        self._config = environment.read_config(self.layout.airflow_cfg)
        self._furnish()
        dags, plugins = self.layout.dags or self.home / "dags", self.layout.plugins or self.home / "plugins"
        self._export(
            {name: self._chosen.get(name) for name in os.environ if environment.reaches_outside(name)}
            | self._random
            | environment.fixed_options(self.home, dags, plugins, self.database_url)
        )

    def option(self, section: str, key: str) -> str | None:
        """What the team set an Airflow option to, for callers that must not import Airflow."""
        return os.environ.get(environment.variable_name(section, key)) or self._config.get(
            section, key, fallback=None
        )

    def project_paths(self) -> list[str]:
        """What production appends to `sys.path` before it reads the local settings."""
        return [str(path) for path in (self.layout.config, self.layout.plugins) if path]

    def import_path(self, path: list[str]) -> list[str]:
        """`path` as it must be when Airflow loads."""
        shim = [str(self.home / "local-settings")] if self.settings.local_settings else []
        return list(dict.fromkeys([*shim, *path, *self.project_paths()]))

    def extend_import_path(self) -> None:
        """Let this process import what a Dag file can."""
        sys.path[:] = dict.fromkeys(
            [*self.import_path(sys.path), str(self.layout.dags or self.home / "dags")]
        )

    def _export(self, values: dict[str, str] | dict[str, str | None]) -> None:
        for name, value in values.items():
            self.replaced.setdefault(name, os.environ.get(name))
            if value is not None:
                self._exported[name] = value
        set_environment(values)

    def _furnish(self) -> None:
        # Dag files often reach their data through $AIRFLOW_HOME/dags or $AIRFLOW_HOME/include.
        linked = {
            "dags": self.layout.dags if self.settings.dag_folder else None,
            "plugins": self.layout.plugins,
            "config": self.layout.config,
            "include": self.layout.include,
        }
        for name, target in linked.items():
            if os.path.lexists(self.home / name):
                continue
            if target:
                (self.home / name).symlink_to(target)
            else:
                (self.home / name).mkdir()
        # With a file in place, Airflow does not spend a second on writing its default one.
        with (self.home / "airflow.cfg").open("w") as file:
            self._config.write(file)
        if self.settings.local_settings not in (None, "airflow_local_settings"):
            (self.home / "local-settings").mkdir(exist_ok=True)
            shim = _LOCAL_SETTINGS.format(module=self.settings.local_settings)
            (self.home / "local-settings" / "airflow_local_settings.py").write_text(shim, encoding="utf-8")


def set_environment(values: dict[str, str] | dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
