"""Find the parts of the team's Airflow project."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_windtunnel.settings import Settings


@dataclass(frozen=True)
class Layout:
    dags: Path | None
    plugins: Path | None
    config: Path | None
    include: Path | None
    airflow_cfg: Path | None


def bundle_root(folder: Path) -> Path:
    """The folder that production puts on `sys.path`, when `folder` may be a single file."""
    return folder.parent if folder.is_file() else folder


def find_layout(settings: Settings, environ: Mapping[str, str]) -> Layout:
    def named(variable: str) -> Path | None:
        return Path(environ[variable]).expanduser().absolute() if environ.get(variable) else None

    home = named("AIRFLOW_HOME")
    if folder := settings.dag_folder or settings.collect_folder:
        dags: Path | None = bundle_root(folder)
        project: Path | None = bundle_root(folder).parent
    else:
        # A team's own `DagBag()` test must go on seeing their Dags, or it would pass on nothing.
        dags = _first(named("AIRFLOW__CORE__DAGS_FOLDER"), home and home / "dags")
        project = home

    def beside(name: str) -> Path | None:
        return project / name if project and (project / name).is_dir() else None

    airflow_cfg = named("AIRFLOW_CONFIG")
    if airflow_cfg and not airflow_cfg.is_file() and settings.given:
        raise pytest.UsageError(f"AIRFLOW_CONFIG names {airflow_cfg}, which is not a file")
    return Layout(
        dags=dags,
        plugins=settings.plugins_folder or _first(beside("plugins"), named("AIRFLOW__CORE__PLUGINS_FOLDER")),
        config=beside("config"),
        include=beside("include"),
        airflow_cfg=_first(airflow_cfg, *(at / "airflow.cfg" for at in (project, home) if at)),
    )


def _first(*candidates: Path | None) -> Path | None:
    return next((path for path in candidates if path and path.exists()), None)
