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
    """A throwaway Airflow home.

    `open` fills it with copies of the team's folders, and points the environment at it. `guard` does that again
    after a conftest may have changed the environment. `close` undoes all that was done for it.
    """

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
        self._shim_folder = home / "local-settings"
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
        """The team's folder that the home's `dags` is a copy of."""
        if self.settings.smoke and not self.settings.dag_folder:
            # The catalog checks the folder that it is given, never whatever this machine's home holds.
            return None
        return self.layout.dags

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
        for name, value in os.environ.items():
            if value != self._exported.get(name):
                self._theirs[name] = value
        self.layout = find_layout(self.settings, {**self._theirs, **self._imported})
        self._team_config = environment.parse_config(self.layout.airflow_cfg)
        self._config = environment.without_guarded(self._team_config)
        self._furnish()
        self.export_options()

    def export_options(self) -> None:
        """Hides the team's options that reach their services, and sets the sandbox's own."""
        options: dict[str, str | None] = {}
        for name in os.environ:
            if environment.reaches_outside(name):
                options[name] = self._chosen.get(name)
        dags = self._folder_for_tests("dags", self.layout.dags)
        plugins = self._folder_for_tests("plugins", self.layout.plugins)
        bundles = self._teams_option("dag_processor", "dag_bundle_config_list")
        importers = self._teams_option("dag_processor", "dag_importer_configs")
        options.update(self._random)
        options.update(environment.fixed_options(self.home, dags, plugins, self.database_url))
        options.update(environment.user_name())
        options.update(environment.importer_options(bundles, importers, self.dag_folder))
        self._export(options)

    def _folder_for_tests(self, name: str, teams: Path | None) -> Path:
        """The team's folder, or its copy where a test may take it for the scratch folder that its settings name."""
        if teams and name not in self.layout.displaced:
            return teams
        return self.home / name

    def _teams_option(self, section: str, key: str) -> str | None:
        """An Airflow option as the team set it, also where the sandbox hides it from Airflow."""
        name = environment.variable_name(section, key)
        return (
            self._chosen.get(name)
            or self._theirs.get(name)
            or self._team_config.get(section, key, fallback=None)
        )

    def parsing_options(self) -> dict[str, str]:
        """The variables that differ for a parse. It reads the team's own folders, so that findings name those."""
        options = {
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.layout.dags or self.home / "dags"),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(self.layout.plugins or self.home / "plugins"),
            # No task runs there, so its listener sends nothing. It still changes which Dags Airflow accepts.
            "AIRFLOW__OPENLINEAGE__DISABLED": self._teams_option("openlineage", "disabled") or "False",
            "OPENLINEAGE_DISABLED": self._theirs.get("OPENLINEAGE_DISABLED", "false"),
        }
        bundles = self._teams_option("dag_processor", "dag_bundle_config_list")
        return options | environment.bundle_options(bundles, self.dag_folder)

    def option(self, section: str, key: str) -> str | None:
        """What the team set an Airflow option to, for callers that must not import Airflow."""
        name = environment.variable_name(section, key)
        return os.environ.get(name) or self._config.get(section, key, fallback=None)

    def project_paths(self) -> list[str]:
        """What production appends to `sys.path` before it reads the local settings."""
        return [str(path) for path in (self.layout.config, self.layout.plugins) if path]

    def import_path(self, path: list[str]) -> list[str]:
        """`path` as it must be when Airflow loads."""
        folders = [*path, *self.project_paths()]
        if self.settings.local_settings:
            folders.insert(0, str(self._shim_folder))
        return list(dict.fromkeys(folders))

    def extend_import_path(self) -> None:
        """Let this process import what a Dag file can."""
        copy = str(self.home / "dags")
        path = self.import_path(sys.path)
        dags = str(self.layout.dags or copy)
        if dags not in path:
            path.append(dags)
        if copy in path:
            # Airflow 2 has appended its Dag folder, and an import should find the team's file before a copy.
            path.remove(copy)
            path.append(copy)
        sys.path[:] = path

    def _export(self, values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            self.replaced.setdefault(name, os.environ.get(name))
            if value is not None:
                self._exported[name] = value
        set_environment(values)

    def _furnish(self) -> None:
        originals = {name: getattr(self.layout, name) for name in FOLDERS}
        originals["dags"] = self._dags
        self.copies.make(originals)
        # With a file in place, Airflow does not spend a second on writing its default one.
        with (self.home / "airflow.cfg").open("w") as file:
            self._config.write(file)
        if self.settings.local_settings not in (None, "airflow_local_settings"):
            # Airflow knows local settings by one name only, so a module of that name hands on the team's.
            self._shim_folder.mkdir(exist_ok=True)
            shim = _LOCAL_SETTINGS.format(module=self.settings.local_settings)
            (self._shim_folder / "airflow_local_settings.py").write_text(shim, encoding="utf-8")


def set_environment(values: Mapping[str, str | None]) -> None:
    """None removes a variable."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
