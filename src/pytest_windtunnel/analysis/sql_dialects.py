"""Which dialect a task's SQL is in: by the user's setting, the operator, its hook or its Connection."""

from __future__ import annotations

import fnmatch
import json
import os
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from pytest_windtunnel.analysis import own_methods
from pytest_windtunnel.analysis.sent_values import SentValues
from pytest_windtunnel.compat import library, operators, rendering, sql_tasks
from pytest_windtunnel.compat.dag_protocols import Operator
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.sandbox.seeds import variable_for

# The value of `airflow_sql_dialects` for a Connection whose SQL is to be left alone.
NO_DIALECT = "none"
_BY_CONNECTION_TYPE = {
    "athena": "athena",
    "clickhouse": "clickhouse",
    "databricks": "databricks",
    "duckdb": "duckdb",
    "gcpbigquery": "bigquery",
    "hive_cli": "hive",
    "hiveserver2": "hive",
    "mssql": "tsql",
    "mysql": "mysql",
    "oracle": "oracle",
    "postgres": "postgres",
    "postgresql": "postgres",
    "presto": "presto",
    "redshift": "redshift",
    "snowflake": "snowflake",
    "spark_sql": "spark",
    "sqlite": "sqlite",
    "trino": "trino",
}
# By how the name of one of Airflow's operators starts. A transfer is named after its source, which runs the query.
_BY_OPERATOR = {
    "Athena": "athena",
    "BigQuery": "bigquery",
    "Databricks": "databricks",
    "MsSql": "tsql",
    "MSSQL": "tsql",
    "MySql": "mysql",
    "MySQL": "mysql",
    "Oracle": "oracle",
    "Postgres": "postgres",
    "Presto": "presto",
    "Redshift": "redshift",
    "Snowflake": "snowflake",
    "SparkSql": "spark",
    "Sqlite": "sqlite",
    "Trino": "trino",
}
# An operator that has one of these beside another Connection runs its SQL on the other.
_OF_STORES = ("aws_conn_id", "gcp_conn_id", "slack_conn_id", "slack_webhook_conn_id")
_OF_TRANSFER = {"sql": "source_conn_id", "preoperator": "destination_conn_id"}
# By the language in which the UI shows a field. People also choose "postgresql" for other databases.
_BY_RENDERER = {"hql": "hive", "mysql": "mysql", "tsql": "tsql"}
# The types of Connection that do not say which database is behind them.
_TYPES_OF_ANY = ("", "generic", "jdbc", "odbc")
_REDSHIFTS_PORT = "5439"


class _Connection(NamedTuple):
    """What tells the dialect of a Connection. Both are empty if it is not known."""

    conn_type: str = ""
    # Its `host:port`.
    address: str = ""

    @property
    def dialect(self) -> str:
        dialect = _BY_CONNECTION_TYPE.get(self.conn_type, "")
        # Redshift speaks Postgres's protocol, and has a grammar of its own.
        is_redshifts = ".redshift" in self.address or self.address.endswith(f":{_REDSHIFTS_PORT}")
        if dialect == "postgres" and is_redshifts:
            return "redshift"
        return dialect


@dataclass(frozen=True)
class Target:
    """The database that a query is sent to."""

    # Each is empty if it is not known.
    conn_id: str
    dialect: str
    # Whether the user's setting gave the dialect.
    is_set: bool = False


def target_of(file: ParsedFile, task: Operator, argument: str) -> Target:
    """Where the task sends the SQL of this field."""
    conn_id = _conn_id(file, task, argument)
    setting = file.settings.sql_dialects
    if conn_id in setting:
        return Target(conn_id, setting[conn_id], is_set=True)
    connection = _connection_of(file, conn_id)
    dialect = _dialect_of_hook(task) or _dialect_of_field(task, argument) or _dialect_of_operator(task)
    # Postgres's operators and hook also serve its relatives.
    if dialect in ("", "postgres"):
        dialect = connection.dialect or dialect
    knows_database = bool(dialect) or connection.conn_type not in _TYPES_OF_ANY or _is_for_one_database(task)
    for pattern, of_pattern in setting.items():
        if pattern == "*" and knows_database:
            continue
        if fnmatch.fnmatchcase(conn_id, pattern):
            return Target(conn_id, of_pattern, is_set=True)
    return Target(conn_id, dialect)


def _connection_argument(task: Operator, argument: str) -> str | None:
    """The argument that names the Connection on which the SQL of this field is run."""
    if operators.is_a(task, "GenericTransfer"):
        return _OF_TRANSFER.get(argument)
    if operators.is_a(task, "BaseSQLOperator", "SqlSensor"):
        return sql_tasks.connection_field(task)
    candidates = _connection_arguments(task)
    if len(candidates) == 1:
        return candidates[0]
    return None


def _connection_arguments(task: Operator) -> list[str]:
    attributes = operators.given(task)
    if not operators.is_mapped(task):
        attributes = vars(task)
    candidates = [name for name in attributes if name.endswith("conn_id") and not name.startswith("_")]
    if len(candidates) > 1:
        return [name for name in candidates if name not in _OF_STORES]
    return candidates


def _conn_id(file: ParsedFile, task: Operator, argument: str) -> str:
    """It is empty unless the task has one Connection, whose id is known before the run."""
    name = _connection_argument(task, argument)
    if name is None:
        return ""
    values = operators.values_of(task, name)
    if name in task.template_fields:
        values = [field.value for field in file.shared(SentValues).of(task).field(name)]
    if len(values) == 1 and isinstance(values[0], str) and not holds_placeholder(values[0]):
        return str(values[0])
    return ""


def _dialect_of_field(task: Operator, argument: str) -> str:
    renderer = rendering.renderers(operators.class_of(task)).get(argument, "")
    return _BY_RENDERER.get(renderer, "")


def _is_for_one_database(task: Operator) -> bool:
    """Whether its operator is a provider's such as `Neo4jOperator`, and not one such as `SqlToS3Operator`."""
    for base in operators.class_of(task).__mro__:
        if base.__module__.startswith(("airflow.providers.common.", "airflow.providers.standard.")):
            return False
        if base.__module__.startswith("airflow.providers."):
            return not base.__name__.upper().startswith("SQL")
    return False


def _dialect_of_operator(task: Operator) -> str:
    for base in operators.class_of(task).__mro__:
        if base.__module__.startswith("airflow.providers."):
            for start, dialect in _BY_OPERATOR.items():
                if base.__name__.startswith(start):
                    return dialect
    return ""


def _dialect_of_hook(task: Operator) -> str:
    """That of the one database hook that an operator of the user's makes."""
    # With two Connections, the hook may be that of the database which the rows are copied to.
    if len(_connection_arguments(task)) > 1:
        return ""
    types = set()
    for cls in own_methods.classes_named_by(operators.class_of(task)):
        if "DbApiHook" in operators.lineage(cls):
            types.add(getattr(cls, "conn_type", ""))
    if len(types) == 1:
        return _BY_CONNECTION_TYPE.get(types.pop(), "")
    return ""


def _connection_of(file: ParsedFile, conn_id: str) -> _Connection:
    if not conn_id:
        return _Connection()
    text = os.environ.get(variable_for("connection", conn_id)) or file.seeds.connections.get(conn_id, "")
    try:
        return _read_connection(text)
    except ValueError:
        return _Connection()


def _read_connection(text: str) -> _Connection:
    """Reads a Connection that is given as JSON or as a URI."""
    if text.lstrip().startswith("{"):
        fields = json.loads(text)
        return _Connection(str(fields.get("conn_type") or ""), f"{fields.get('host')}:{fields.get('port')}")
    uri = urlsplit(text)
    return _Connection(library.type_of_scheme(uri.scheme), uri.netloc.rpartition("@")[2])
