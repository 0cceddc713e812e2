"""The default database: a copy of a migrated SQLite file from the user's cache."""

from __future__ import annotations

import hashlib
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from itertools import compress
from pathlib import Path

from filelock import FileLock

from pytest_windtunnel.sandbox import schema

# The rows of each table, by its quoted name.
_Rows = dict[str, list[tuple[object, ...]]]

_TABLES = "SELECT printf('\"%w\"', name) FROM sqlite_master WHERE type = 'table'"
_JSON_AS_TEXT = """
    PRAGMA writable_schema = ON;
    UPDATE sqlite_master SET sql = replace(sql, 'value JSON', 'value TEXT') WHERE name IN ('xcom', 'xcom_v2');
    PRAGMA writable_schema = RESET;
"""


class Sqlite:
    """`create` fills the file from a template, which is built once for each set of Airflow's tables."""

    def __init__(self, path: Path, run_root: Path, *, kept: bool = False) -> None:
        """`kept` says that the file may outlast the run."""
        self._connection = sqlite3.connect(path, check_same_thread=False)
        self._connection.execute("PRAGMA synchronous=OFF")
        self._run_root = run_root
        self._kept = kept

    def create(self) -> None:
        try:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
            self._copy_template(cache / "pytest-windtunnel" / "databases")
        except (OSError, RuntimeError):  # No home to write to, as in many containers.
            self._copy_template(self._run_root / "databases")

    def _copy_template(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ingredients = "\n".join([sqlite3.sqlite_version, _JSON_AS_TEXT, *schema.ingredients()])
        template = folder / f"{_digest(ingredients.encode())[:24]}.db"
        with FileLock(template.with_suffix(".lock")):
            if not _is_sound(template):
                _build(template, self._run_root)
            with closing(sqlite3.connect(f"{template.as_uri()}?immutable=1", uri=True)) as source:
                source.backup(self._connection)

    def snapshot(self) -> _Rows:
        """The rows of each table that has any."""
        execute = self._connection.execute
        tables = [table for (table,) in execute(_TABLES)]
        tests = ", ".join(f"EXISTS (SELECT 1 FROM {table})" for table in tables)
        (has_rows,) = execute(f"SELECT {tests}").fetchall()
        return {table: execute(f"SELECT * FROM {table}").fetchall() for table in compress(tables, has_rows)}

    def restore(self, snapshot: _Rows) -> None:
        """Puts the rows back one by one. After a copy of the file, every connection would read the schema again."""
        current = self.snapshot()
        with self._connection:  # It does not check foreign keys, so any order will do.
            for table in current.keys() | snapshot.keys():
                rows = snapshot.get(table, [])
                if rows != current.get(table, []):
                    self._replace_rows(table, rows)

    def _replace_rows(self, table: str, rows: list[tuple[object, ...]]) -> None:
        self._connection.execute(f"DELETE FROM {table}")
        for row in rows:
            marks = ",".join("?" * len(row))
            self._connection.execute(f"INSERT INTO {table} VALUES ({marks})", row)

    def close(self) -> None:
        if self._kept:
            # Deleted rows stay in the file's free pages, and a rendered field or an XCom may hold a secret.
            with suppress(sqlite3.OperationalError):  # A test has left a transaction open.
                self._connection.execute("VACUUM")
        self._connection.close()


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
        schema.create_tables(f"sqlite:///{built}", scratch)
        with closing(sqlite3.connect(built)) as connection:
            # SQLite takes JSON for a numeric type, and would turn an XCom of 2.0 into 2.
            connection.executescript(_JSON_AS_TEXT)
            connection.execute("PRAGMA journal_mode=DELETE")  # Leaves everything in the one file.
        content = built.read_bytes()
    # The checksum comes last, so a half-written template counts as damaged.
    template.write_bytes(content)
    template.with_suffix(".sha256").write_text(_digest(content))
