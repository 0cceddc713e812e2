"""The run's directory: where it is made, and whether it is kept."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from pytest_windtunnel.settings import Settings

PREFIX = "windtunnel-"
_KEPT = ".kept"
_NETWORK = ("nfs", "cifs", "smb", "afp", "afs", "9p", "ceph", "glusterfs", "lustre", "fuse.sshfs")


def make_run_directory(settings: Settings) -> Path:
    parent = settings.home_parent
    if parent and not settings.allow_network_home and _file_system(parent).startswith(_NETWORK):
        raise pytest.UsageError(
            f"airflow_home: {parent} is on a network file system, where SQLite and file locks are unsafe. "
            "Choose a local folder, or pass --allow-network-airflow-home."
        )
    try:
        return Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    except OSError as error:
        raise pytest.UsageError(f"airflow_home: cannot make the run's directory: {error}") from None


def is_run_directory(name: str) -> bool:
    # tempfile adds eight characters.
    return name.startswith(PREFIX) and len(name) == len(PREFIX) + 8


def _file_system(path: Path) -> str:
    import psutil

    mounts = [m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""


def remove(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def keep(directory: Path, count: int) -> None:
    """Only marked directories are ever pruned, so a run still in progress is safe."""
    (directory / _KEPT).touch()
    marks = [
        mark for mark in directory.parent.glob(f"{PREFIX}*/{_KEPT}") if mark.stat().st_uid == os.getuid()
    ]
    for mark in sorted(marks, key=lambda mark: mark.stat().st_mtime_ns, reverse=True)[count:]:
        remove(mark.parent)
