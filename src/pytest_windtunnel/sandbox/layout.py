"""Find the parts of the team's Airflow project."""

from __future__ import annotations

import os
from collections.abc import Mapping
from configparser import RawConfigParser
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Template

import pytest

from pytest_windtunnel.sandbox.environment import parse_config, variable_name
from pytest_windtunnel.settings import Settings


@dataclass(frozen=True)
class Layout:
    """Where the team's folders and settings are. None stands for one that they do not have."""

    dags: Path | None
    plugins: Path | None
    config: Path | None
    include: Path | None
    airflow_cfg: Path | None
    # Of "dags" and "plugins", those for which the team's own Airflow settings name some other folder.
    displaced: frozenset[str]


def bundle_root(folder: Path) -> Path:
    """The folder that production puts on `sys.path`, when `folder` may be a single file."""
    if folder.is_file():
        return folder.parent
    return folder


def find_layout(settings: Settings, environ: Mapping[str, str]) -> Layout:
    folder = settings.dag_folder or settings.collect_folder
    own = _OwnAirflow(environ, has_dag_folder=bool(folder))
    if own.named_cfg and not own.named_cfg.is_file() and settings.given:
        raise pytest.UsageError(f"AIRFLOW_CONFIG names {own.named_cfg}, which is not a file")

    dags: Path | None
    project: Path | None
    if folder:
        dags = bundle_root(folder)
        project = dags.parent
        plugins = _first_existing(
            _subfolder(project, "plugins"), own.path_in("AIRFLOW__CORE__PLUGINS_FOLDER")
        )
    else:
        # A team's own `DagBag()` test must go on seeing their Dags, or it would pass on nothing.
        dags = _first_existing(own.folder("dags"))
        project = own.home
        plugins = _first_existing(own.folder("plugins"))
    plugins = settings.plugins_folder or plugins

    found = {"dags": dags, "plugins": plugins}
    return Layout(
        dags=dags,
        plugins=plugins,
        config=_subfolder(project, "config"),
        include=_subfolder(project, "include"),
        airflow_cfg=_first_existing(own.named_cfg, _cfg_in(project), _cfg_in(own.home)),
        displaced=frozenset(name for name in found if _are_different(found[name], own.folder(name))),
    )


class _OwnAirflow:
    """Where the team's Airflow would look for its parts without this plugin."""

    def __init__(self, environ: Mapping[str, str], *, has_dag_folder: bool) -> None:
        self._environ = environ
        self.home = self.path_in("AIRFLOW_HOME")
        # With a Dag folder given, a verdict must not depend on a ~/airflow that nobody named.
        if not self.home and not has_dag_folder:
            self.home = self._expanded("~/airflow")
        self.named_cfg = self.path_in("AIRFLOW_CONFIG")

    def path_in(self, variable: str) -> Path | None:
        return self._expanded(self._environ.get(variable))

    def folder(self, name: str) -> Path | None:
        """Its "dags" or "plugins" folder."""
        key = f"{name}_folder"
        named = self.path_in(variable_name("core", key)) or self._expanded(
            self._config.get("core", key, fallback=None)
        )
        if named or not self.home:
            return named
        return self.home / name

    @cached_property
    def _config(self) -> RawConfigParser:
        return parse_config(_first_existing(self.named_cfg, _cfg_in(self.home)))

    def _expanded(self, text: str | None) -> Path | None:
        if not text:
            return None
        text = Template(text).safe_substitute(self._environ)
        return Path(os.path.abspath(os.path.expanduser(text)))


def _cfg_in(folder: Path | None) -> Path | None:
    if not folder:
        return None
    return folder / "airflow.cfg"


def _subfolder(parent: Path | None, name: str) -> Path | None:
    if parent and (parent / name).is_dir():
        return parent / name
    return None


def _first_existing(*candidates: Path | None) -> Path | None:
    for path in candidates:
        if path and os.path.exists(path):
            return path
    return None


def _are_different(first: Path | None, second: Path | None) -> bool:
    if not first or not second:
        return False
    return first.resolve() != second.resolve()
