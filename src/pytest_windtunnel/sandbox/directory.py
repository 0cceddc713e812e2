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
    """The type of the innermost mount that holds the path."""
    import psutil

    resolved = path.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)
    ]
    if not mounts:
        return ""
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype


def remove(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def keep(directory: Path, count: int) -> None:
    """Marks the directory as kept, and removes all but the newest `count` that are. A run in progress has no mark."""
    (directory / _KEPT).touch()
    marks = directory.parent.glob(f"{PREFIX}*/{_KEPT}")
    own_marks = [mark for mark in marks if mark.stat().st_uid == os.getuid()]
    own_marks.sort(key=lambda mark: mark.stat().st_mtime_ns, reverse=True)
    for mark in own_marks[count:]:
        remove(mark.parent)
