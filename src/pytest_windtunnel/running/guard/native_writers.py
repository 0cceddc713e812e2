"""Libraries that write from C or Rust, with no audit event. Each is stopped at the call that names the file."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from os.path import lexists, realpath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from pytest_windtunnel.compat.library_patches import LibraryWrappers, Wrapper
from pytest_windtunnel.running.guard.guards import current_guard
from pytest_windtunnel.running.guard.writes import is_guarded_file, judge_entry, judge_write

__tracebackhide__ = True

# The pragmas that change a database's file when they are given a value.
_WRITING_PRAGMAS = ("application_id", "auto_vacuum", "journal_mode", "user_version")


def _local_path(value: object) -> str | None:
    """The path that an argument names. None for an open file, a buffer or a remote URL."""
    if not isinstance(value, str | os.PathLike):
        return None
    path = os.fsdecode(value).removeprefix("file://")
    if not path or "://" in path:
        return None
    return os.path.expanduser(path)


def _writes(position: int, keyword: str, judge: Callable[[str], None] = judge_write) -> Wrapper:
    """A wrapper for a function that changes the file named by one argument. `self` counts as a position."""

    def wrapper(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get(keyword)
        if position < len(args):
            given = args[position]
        path = _local_path(given)
        if path and _is_local_filesystem(kwargs.get("filesystem")):
            judge(path)
        return real(*args, **kwargs)

    return wrapper


def _is_local_filesystem(filesystem: object) -> bool:
    # Both pyarrow and fsspec give theirs this name.
    return filesystem is None or type(filesystem).__name__ == "LocalFileSystem"


def _on_arrow_move(real: Callable[..., None], filesystem: object, src: str, dest: str) -> None:
    judge_entry("move", src)
    judge_entry("write to", dest)
    real(filesystem, src, dest)


def _on_duckdb_connect(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DuckDB does not tell of each statement, so opening a file for writing counts as a write."""
    given = dict(zip(("database", "read_only"), args, strict=False), **kwargs)
    path = _local_path(given.get("database"))
    if path and not given.get("read_only") and not path.startswith((":", "md:")):
        judge_write(path)
    return real(*args, **kwargs)


def _on_sqlite_connect(real: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
    """A database in the project may be read. Creating it, or a statement that changes it, is refused."""
    path = current_guard() and _sqlite_file(database)
    if not path or not is_guarded_file(path):
        return real(database, *args, **kwargs)
    if not lexists(path):
        judge_write(path)
    connection = real(database, *args, **kwargs)
    connection.set_authorizer(functools.partial(_authorize, realpath(path)))
    return connection


def _sqlite_file(database: Any) -> str | None:
    """The file that a connection can change. None for one that is in memory or read-only."""
    name = os.fsdecode(database)
    if name.startswith("file:"):
        uri = urlsplit(name)
        if parse_qs(uri.query).get("mode") in (["ro"], ["memory"]):
            return None
        name = unquote(uri.path)
    if name in ("", ":memory:"):
        return None
    return name


def _authorize(
    path: str, action: int, first: str | None, second: str | None, schema: str | None, _: object
) -> int:
    import sqlite3

    if _changes_database(action, first, second, schema):
        try:
            judge_write(path)
        except (pytest.fail.Exception, RuntimeError):
            # SQLite would drop the exception. The guard has noted the refusal.
            return sqlite3.SQLITE_DENY
    return sqlite3.SQLITE_OK


def _changes_database(action: int, first: str | None, second: str | None, schema: str | None) -> bool:
    """CREATE and DROP show as an insert into the table of the schema, and as a deletion from it."""
    import sqlite3

    if action == sqlite3.SQLITE_PRAGMA:
        return str(first).lower() in _WRITING_PRAGMAS and second is not None
    if action == sqlite3.SQLITE_ALTER_TABLE:
        return first == "main"
    if action == sqlite3.SQLITE_UPDATE:
        # A query of `json_each` or the like seems to update that table.
        return schema == "main" and first != "sqlite_master"
    return schema == "main" and action in (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_DELETE)


_create = functools.partial(judge_entry, "create")
_delete = functools.partial(judge_entry, "delete")

_SQLITE_WRAPPERS: dict[str, Wrapper] = {"connect": _on_sqlite_connect, "dbapi2.connect": _on_sqlite_connect}
WRAPPERS: LibraryWrappers = {
    "sqlite3": _SQLITE_WRAPPERS,
    "deltalake": {
        "write_deltalake": _writes(0, "table_or_uri"),
        "DeltaTable.create": _writes(1, "table_uri"),
    },
    "duckdb": {"connect": _on_duckdb_connect},
    "pyarrow": {"output_stream": _writes(0, "source"), "create_memory_map": _writes(0, "path")},
    "pyarrow.csv": {"write_csv": _writes(1, "output_file"), "CSVWriter.__init__": _writes(1, "sink")},
    "pyarrow.dataset": {"write_dataset": _writes(1, "base_dir")},
    "pyarrow.feather": {"write_feather": _writes(1, "dest")},
    "pyarrow.orc": {"ORCWriter.__init__": _writes(1, "where")},
    "pyarrow.ipc": {
        "RecordBatchFileWriter.__init__": _writes(1, "sink"),
        "RecordBatchStreamWriter.__init__": _writes(1, "sink"),
    },
    # Parquet is written through these.
    "pyarrow.fs": {
        "LocalFileSystem.open_output_stream": _writes(1, "path"),
        "LocalFileSystem.open_append_stream": _writes(1, "path"),
        "LocalFileSystem.copy_file": _writes(2, "dest"),
        "LocalFileSystem.create_dir": _writes(1, "path", _create),
        "LocalFileSystem.delete_file": _writes(1, "path", _delete),
        "LocalFileSystem.delete_dir": _writes(1, "path", _delete),
        "LocalFileSystem.delete_dir_contents": _writes(1, "path", _delete),
        "LocalFileSystem.move": _on_arrow_move,
    },
    "polars": {
        "DataFrame.write_avro": _writes(1, "file"),
        "DataFrame.write_csv": _writes(1, "file"),
        "DataFrame.write_ipc": _writes(1, "file"),
        "DataFrame.write_ipc_stream": _writes(1, "file"),
        "DataFrame.write_json": _writes(1, "file"),
        "DataFrame.write_ndjson": _writes(1, "file"),
        "DataFrame.write_parquet": _writes(1, "file"),
        "LazyFrame.sink_csv": _writes(1, "path"),
        "LazyFrame.sink_ipc": _writes(1, "path"),
        "LazyFrame.sink_ndjson": _writes(1, "path"),
        "LazyFrame.sink_parquet": _writes(1, "path"),
    },
}
