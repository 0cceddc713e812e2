"""How the providers' SQL operators come by their hook, and what they do with their query."""

from __future__ import annotations

import sys

from pytest_windtunnel.compat import names, operators
from pytest_windtunnel.compat.dag_protocols import Operator


def has_loaded_operators() -> bool:
    """Whether this process has imported the common SQL operators, on which those of the databases are built."""
    return "airflow.providers.common.sql.operators.sql" in sys.modules


def takes_hook_from_connection(task: Operator) -> bool:
    """Whether it is a SQL task whose hook is the one of its Connection's type. A subclass may bring its own."""
    if not operators.is_a(task, "BaseSQLOperator", "SqlSensor"):
        return False
    private = (names.spelling("sql_operators_hook"), names.spelling("sql_sensors_hook"))
    for name in ("get_db_hook", "get_hook", *private):
        definer = operators.definer(operators.class_of(task), name)
        if definer and not definer.__module__.startswith("airflow.providers.common.sql."):
            return False
    return True


def connection_field(task: Operator) -> str:
    """The attribute in which a task of the common SQL provider keeps the id of its Connection."""
    return getattr(operators.class_of(task), "conn_id_field", "conn_id")


def has_own_execute(cls: type) -> bool:
    """Whether the operator's work is done by a method from outside Airflow and its providers."""
    definer = operators.definer(cls, "execute")
    return definer is None or not definer.__module__.startswith("airflow.")


def has_parameters(task: Operator) -> bool:
    """Whether the task gives its driver values for bind parameters."""
    for name in ("parameters", "bindings"):
        for value in operators.values_of(task, name):
            if value is not None:
                return True
    return operators.expansions(task) is None


def reads_no_file(task: Operator) -> bool:
    """Whether the operator is known to send its text as it is. Some, such as Spark's, also take a file's name."""
    return operators.is_a(task, "BaseSQLOperator", "SqlSensor", "BigQueryInsertJobOperator")


def rewrites_query(task: Operator) -> bool:
    """Whether the provider's operator changes its query, or puts it within another, before it sends it."""
    if operators.is_a(task, "GenericTransfer"):
        return any(operators.values_of(task, "page_size"))
    return operators.is_a(task, "RedshiftToS3Operator")


def is_legacy_bigquery(task: Operator, field_value: object) -> bool:
    """Whether the query of this field is sent as BigQuery's legacy SQL, which is what BigQuery takes by default."""
    if isinstance(field_value, dict) and operators.is_a(task, "BigQueryInsertJobOperator"):
        query = field_value["query"]
        return str(query.get("useLegacySql", query.get("use_legacy_sql"))).lower() != "false"
    return any(value is True for value in operators.values_of(task, "use_legacy_sql"))
