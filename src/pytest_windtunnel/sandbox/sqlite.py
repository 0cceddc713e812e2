"""The default database: a copy of a migrated SQLite file from the user's cache."""

from __future__ import annotations

import hashlib
import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from pytest_windtunnel.compat import running as airflow
from pytest_windtunnel.errors import WindtunnelError
from pytest_windtunnel.sandbox.migration import create_tables


class Sqlite:
    def __init__(self, path: Path, run_root: Path) -> None:
        self._path = path
        self._run_root = run_root

    def create(self) -> None:
        try:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
            self._copy_template(cache / "pytest-windtunnel" / "databases")
        except (OSError, RuntimeError):  # No home to write to, as in many containers.
            self._copy_template(self._run_root / "databases")

    def _copy_template(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ingredients = "\n".join([sqlite3.sqlite_version, *airflow.schema.ingredients()])
        template = folder / f"{_digest(ingredients.encode())[:24]}.db"
        with FileLock(template.with_suffix(".lock")):
            if not _is_sound(template):
                _build(template, self._run_root)
            with closing(sqlite3.connect(f"{template.as_uri()}?immutable=1", uri=True)) as source:
                self._overwrite_with(source)

    def snapshot(self) -> sqlite3.Connection:
        copy = sqlite3.connect(":memory:")
        with closing(sqlite3.connect(self._path)) as live:
            live.backup(copy)
        return copy

    def restore(self, snapshot: sqlite3.Connection) -> None:
        with closing(snapshot):
            self._overwrite_with(snapshot)

    def _overwrite_with(self, source: sqlite3.Connection) -> None:
        """Through SQLite, so that connections which are open stay valid."""
        with closing(sqlite3.connect(self._path)) as live:
            live.execute("PRAGMA synchronous=OFF")
            source.backup(live, progress=_refuse_to_wait)

    def close(self) -> None:
        """The file goes with the sandbox's home."""


def _refuse_to_wait(status: int, remaining: int, total: int) -> None:
    if status in (5, 6):  # Busy or locked after five seconds; Python would try for ever.
        raise WindtunnelError("The test left a database connection with uncommitted writes: close it.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_sound(template: Path) -> bool:
    try:
        return template.with_suffix(".sha256").read_bytes() == _digest(template.read_bytes()).encode()
    except FileNotFoundError:
        return False


def _build(template: Path, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        built = Path(folder, "airflow.db")
        create_tables(f"sqlite:///{built}", scratch)
        with closing(sqlite3.connect(built)) as connection:
            connection.execute("PRAGMA journal_mode=DELETE")  # Leaves everything in the one file.
        content = built.read_bytes()
    # The checksum comes last, so a half-written template counts as damaged.
    template.write_bytes(content)
    template.with_suffix(".sha256").write_text(_digest(content))
