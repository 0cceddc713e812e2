"""Find the parts of the team's Airflow project."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest

from pytest_windtunnel.sandbox.environment import parse_config, variable_name
from pytest_windtunnel.settings import Settings


@dataclass(frozen=True)
class Layout:
    dags: Path | None
    plugins: Path | None
    config: Path | None
    include: Path | None
    airflow_cfg: Path | None
    # Of "dags" and "plugins", those for which the team's own Airflow settings name some other folder.
    displaced: frozenset[str]


def bundle_root(folder: Path) -> Path:
    """The folder that production puts on `sys.path`, when `folder` may be a single file."""
    return folder.parent if folder.is_file() else folder


def find_layout(settings: Settings, environ: Mapping[str, str]) -> Layout:
    def path(text: str | None) -> Path | None:
        expanded = Template(text or "").safe_substitute(environ)
        return Path(os.path.abspath(os.path.expanduser(expanded))) if text else None

    folder = settings.dag_folder or settings.collect_folder
    # With a Dag folder given, a verdict must not depend on a ~/airflow that nobody named.
    home = path(environ.get("AIRFLOW_HOME") or (None if folder else "~/airflow"))
    project = bundle_root(folder).parent if folder else home
    named_cfg = path(environ.get("AIRFLOW_CONFIG"))
    if named_cfg and not named_cfg.is_file() and settings.given:
        raise pytest.UsageError(f"AIRFLOW_CONFIG names {named_cfg}, which is not a file")
    airflow_cfg = _first(named_cfg, *(at / "airflow.cfg" for at in (project, home) if at))
    own_config = parse_config(_first(named_cfg, home and home / "airflow.cfg"))

    def without_us(name: str) -> Path | None:
        option = "core", f"{name}_folder"
        named = environ.get(variable_name(*option)) or own_config.get(*option, fallback=None)
        return path(named) or (home and home / name)

    def beside(name: str) -> Path | None:
        return project / name if project and (project / name).is_dir() else None

    if folder:
        dags: Path | None = bundle_root(folder)
        plugins = _first(beside("plugins"), path(environ.get("AIRFLOW__CORE__PLUGINS_FOLDER")))
    else:
        # A team's own `DagBag()` test must go on seeing their Dags, or it would pass on nothing.
        dags, plugins = _first(without_us("dags")), _first(without_us("plugins"))
    found = {"dags": dags, "plugins": settings.plugins_folder or plugins}
    return Layout(
        dags=dags,
        plugins=found["plugins"],
        config=beside("config"),
        include=beside("include"),
        airflow_cfg=airflow_cfg,
        displaced=frozenset(
            name
            for name, ours in found.items()
            if ours and (theirs := without_us(name)) and theirs.resolve() != ours.resolve()
        ),
    )


def _first(*candidates: Path | None) -> Path | None:
    return next((path for path in candidates if path and os.path.exists(path)), None)
