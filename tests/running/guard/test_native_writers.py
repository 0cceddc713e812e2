import contextlib
import sqlite3
from importlib import import_module

import pytest
from running.guard.guard_kit import Refused, swallowing, task_doing


def table():
    return import_module("pyarrow").table({"id": [1]})


WRITERS = {
    "parquet": ("pyarrow.parquet", lambda parquet, path: parquet.write_table(table(), path)),
    "partitions": ("pyarrow.parquet", lambda parquet, path: parquet.write_to_dataset(table(), path)),
    "csv": ("pyarrow.csv", lambda csv, path: csv.write_csv(table(), output_file=path)),
    "csv writer": ("pyarrow.csv", lambda csv, path: csv.CSVWriter(path, table().schema).close()),
    "feather": ("pyarrow.feather", lambda feather, path: feather.write_feather(table(), path)),
    "ipc": ("pyarrow.ipc", lambda ipc, path: ipc.new_file(path, table().schema).close()),
    "stream": ("pyarrow", lambda pyarrow, path: pyarrow.output_stream(path).close()),
    "folder": ("pyarrow.fs", lambda fs, path: fs.LocalFileSystem().create_dir(path)),
    "pandas": ("pandas", lambda pandas, path: pandas.DataFrame({"id": [1]}).to_csv(path)),
    "polars": ("polars", lambda polars, path: polars.DataFrame({"id": [1]}).write_parquet(path)),
    "lazy polars": ("polars", lambda polars, path: polars.LazyFrame({"id": [1]}).sink_csv(path)),
    "delta": ("deltalake", lambda delta, path: delta.write_deltalake(path, table())),
    "empty delta": ("deltalake", lambda delta, path: delta.DeltaTable.create(path, table().schema)),
    "duckdb": ("duckdb", lambda duckdb, path: duckdb.connect(path).close()),
    "sqlite": ("sqlite3", lambda sqlite, path: sqlite.connect(path).close()),
    "sqlite uri": ("sqlite3.dbapi2", lambda sqlite, path: sqlite.connect(f"file:{path}", uri=True).close()),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_library_writes_outside_the_project_but_not_in_it(run_task, contents, tmp_path, writer):
    module, write = WRITERS[writer]
    library = pytest.importorskip(module)
    before = contents()
    with pytest.raises(Refused, match=r"Task 'work' tried to .* data/out"):
        run_task(task_doing(swallowing(write), library, "data/out"))
    assert contents() == before
    assert run_task(task_doing(write, library, str(tmp_path / "out"))).error is None
    assert (tmp_path / "out").exists()


def execute(statement):
    with contextlib.closing(sqlite3.connect("shop.db")) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize(
    "statement",
    [
        "insert into orders values (1)",
        "update orders set id = 2",
        "delete from orders",
        "create table other (id)",
        "create index by_id on orders (id)",
        "alter table orders add total",
        "drop table orders",
        "pragma journal_mode = wal",
    ],
)
def test_a_statement_that_changes_the_projects_sqlite_database_is_refused(run_task, contents, statement):
    execute("create table orders (id)")
    before = contents()
    with pytest.raises(Refused, match=r"write to shop\.db"):
        run_task(task_doing(swallowing(execute), statement))
    assert contents() == before


@pytest.mark.parametrize(
    "statement",
    ["select * from orders", "select * from pragma_table_info('orders')", "create temp table other (id)"],
)
def test_the_projects_sqlite_database_can_be_read(run_task, checkout, statement):
    execute("create table orders (id)")
    assert run_task(task_doing(execute, statement)).error is None
