"""One process's throwaway Airflow home, and the environment that points Airflow at it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from pytest_windtunnel.sandbox import environment
from pytest_windtunnel.sandbox.copies import FOLDERS, Copies
from pytest_windtunnel.sandbox.layout import find_layout
from pytest_windtunnel.sandbox.secret_lookups import LookupLog
from pytest_windtunnel.sandbox.seeds import read_seeds
from pytest_windtunnel.settings import Settings

_LOCAL_SETTINGS = """\
import importlib
import sys

sys.modules[__name__] = importlib.import_module({module!r})
"""


class Sandbox:
    """Opens by exporting its options, is furnished with copies of the team's folders, and undoes both on closing."""

    def __init__(
        self, settings: Settings, home: Path, run_root: Path, database_url: str, imported: Mapping[str, str]
    ) -> None:
        """`imported` says where an Airflow that is already imported found its home and folders."""
        self.settings = settings
        self.home = home
        self.run_root = run_root
        self.database_url = database_url
        self.lookups = LookupLog()
        self.seeds = read_seeds(settings, self.lookups)
        self.copies = Copies(home)
        self._imported = imported
        # The environment as the team and its conftests have set it.
        self._theirs = dict(os.environ)
        # The value that each variable had before we changed it; None if it had none.
        self.replaced: dict[str, str | None] = {}
        self._chosen = environment.chosen_options(settings)
        self._random = environment.random_options()
        self._exported: dict[str, str] = {}
        self._closing = ExitStack()

    @property
    def dag_folder(self) -> Path:
        """The folder whose Dag files are parsed."""
        return self.settings.dag_folder or self._dags or self.home / "dags"

    @property
    def _dags(self) -> Path | None:
        # The catalog checks the folder that it is given, never whatever this machine's home holds.
        return None if self.settings.smoke and not self.settings.dag_folder else self.layout.dags

    def open(self) -> None:
        self.on_close(lambda: set_environment(self.replaced))
        self.on_close(self.copies.close)
        self._export(self._chosen)
        self.guard()

    def on_close(self, callback: Callable[[], object]) -> None:
        self._closing.callback(callback)

    def until_closed(self, patch: AbstractContextManager[object]) -> None:
        self._closing.enter_context(patch)

    def close(self) -> None:
        self._closing.close()

    def guard(self) -> None:
        """Point Airflow here. Runs again before Airflow loads, since a conftest may have pointed it away."""
        self._theirs |= {
            name: value for name, value in os.environ.items() if value != self._exported.get(name)
        }
        self.layout = find_layout(self.settings, {**self._theirs, **self._imported})
        self._team_config = environment.parse_config(self.layout.airflow_cfg)
        self._config = environment.without_guarded(self._team_config)
        self._furnish()
        self.export_options()

    def export_options(self) -> None:
        # A test that takes Airflow's folder for the one that its own settings name may empty it.
        dags, plugins = self._folders(copied=self.layout.displaced)
        self._export(
            {name: self._chosen.get(name) for name in os.environ if environment.reaches_outside(name)}
            | self._random
            | environment.fixed_options(self.home, dags, plugins, self.database_url)
            | environment.user_name()
            | environment.importer_options(
                self._teams_option("dag_processor", "dag_bundle_config_list"),
                self._teams_option("dag_processor", "dag_importer_configs"),
                self.dag_folder,
            )
        )

    def _teams_option(self, section: str, key: str) -> str | None:
        """An Airflow option as the team set it, also where the sandbox hides it from Airflow."""
        name = environment.variable_name(section, key)
        return (
            self._chosen.get(name)
            or self._theirs.get(name)
            or self._team_config.get(section, key, fallback=None)
        )

    def parsing_options(self) -> dict[str, str]:
        """What differs for a process that runs no test: it reads the team's folders, which findings name."""
        dags, plugins = self._folders(copied=frozenset())
        return {
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(plugins),
            # No task runs there, so its listener sends nothing. It still changes which Dags Airflow accepts.
            "AIRFLOW__OPENLINEAGE__DISABLED": self._teams_option("openlineage", "disabled") or "False",
            "OPENLINEAGE_DISABLED": self._theirs.get("OPENLINEAGE_DISABLED", "false"),
        } | environment.bundle_options(
            self._teams_option("dag_processor", "dag_bundle_config_list"), self.dag_folder
        )

    def _folders(self, copied: frozenset[str]) -> list[Path]:
        found = {"dags": self.layout.dags, "plugins": self.layout.plugins}
        return [path if path and name not in copied else self.home / name for name, path in found.items()]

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
        copy = str(self.home / "dags")
        path = dict.fromkeys([*self.import_path(sys.path), str(self.layout.dags or copy)])
        # Airflow 2 has appended its Dag folder, and an import should find the team's file before a copy.
        sys.path[:] = sorted(path, key=lambda folder: folder == copy)

    def _export(self, values: dict[str, str] | dict[str, str | None]) -> None:
        for name, value in values.items():
            self.replaced.setdefault(name, os.environ.get(name))
            if value is not None:
                self._exported[name] = value
        set_environment(values)

    def _furnish(self) -> None:
        self.copies.make({name: getattr(self.layout, name) for name in FOLDERS} | {"dags": self._dags})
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
