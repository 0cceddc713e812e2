"""How Airflow 3 spells what Airflow 2 had. A name that only moved is sought in the installed Airflow's source."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.processes.tries import MISFIT
from pytest_windtunnel.parsing.user_code import parse_source, read_source

# Keys of the context, and attributes of its objects.
_IN_THE_CONTEXT = {
    "execution_date": "logical_date",
    "next_execution_date": "data_interval_end",
    "next_ds": "data_interval_end | ds",
    "next_ds_nodash": "data_interval_end | ds_nodash",
    "prev_execution_date_success": "prev_data_interval_start_success",
    "yesterday_ds": "macros.ds_add(ds, -1)",
    "tomorrow_ds": "macros.ds_add(ds, 1)",
    "yesterday_ds_nodash": "macros.ds_add(ds, -1).replace('-', '')",
    "tomorrow_ds_nodash": "macros.ds_add(ds, 1).replace('-', '')",
    "triggering_dataset_events": "triggering_asset_events",
    "conf": "airflow.configuration.conf",
    "external_trigger": "dag_run.run_type",
    "get_task_instances": "ti.get_task_states(...)",
    "get_task_instance": "ti.get_task_states(...)",
    "schedule_interval": "dag.schedule",
}
# Empty for one that is just dropped.
_ARGUMENTS = {
    "schedule_interval": "schedule",
    "timetable": "schedule",
    "concurrency": "max_active_tasks",
    "fail_stop": "fail_fast",
    "task_concurrency": "max_active_tis_per_dag",
    "execution_date": "logical_date",
    "skip_exit_code": "skip_on_exit_code",
    "use_dill": 'serializer="dill"',
    "use_task_execution_date": "use_task_logical_date",
    "use_task_execution_day": "use_task_logical_date",
    **dict.fromkeys(("default_view", "orientation", "full_filepath", "provide_context"), ""),
}
_SQL = (
    "Postgres",
    "MySql",
    "MsSql",
    "Oracle",
    "Sqlite",
    "Snowflake",
    "Jdbc",
    "Trino",
    "Vertica",
    "RedshiftSQL",
)
_RENAMED = {
    "SubDagOperator": "TaskGroup",
    "DummyOperator": "EmptyOperator",
    "Dataset": "Asset",
    "DatasetAlias": "AssetAlias",
    "DatasetAll": "AssetAll",
    "DatasetAny": "AssetAny",
    "DatasetOrTimeSchedule": "AssetOrTimeSchedule",
    "SimpleHttpOperator": "HttpOperator",
    "BigQueryExecuteQueryOperator": "BigQueryInsertJobOperator",
    **{f"{database}Operator": "SQLExecuteQueryOperator" for database in _SQL},
}
# The method of `ti` that answers what a query of the database did.
_QUERIES = {
    "DagRun.find": "get_dr_count",
    "DagRun.get_previous_dagrun": "get_previous_dagrun",
    "DagRun.get_task_instances": "get_task_states",
    "DagRun.get_task_instance": "get_task_states",
    "DagModel.get_dagmodel": "get_dag",
    "DagModel.get_current": "get_dag",
}
_GONE = {
    "days_ago": "In place of days_ago, give a fixed date such as `pendulum.datetime(2025, 1, 1)`.",
    "apply_defaults": "Drop apply_defaults, which every operator has by itself.",
}


def replacement(name: str, absence: Absence = Absence.REMOVED) -> str:
    """What to write for a name that the context lacks."""
    if absence is Absence.UNDATED:
        return "Use `dag_run.run_after`, which every run has."
    if name in _IN_THE_CONTEXT:
        return f"Use `{_IN_THE_CONTEXT[name]}`."
    return "Subtract the schedule's period from `logical_date`, or use `prev_data_interval_start_success`."


def lack(name: str, class_name: str, members: list[str]) -> tuple[str, str]:
    """For an attribute that an object of the context does not have: the end of the message, and the fix."""
    if name in _IN_THE_CONTEXT and AIRFLOW >= (3, 0):
        return "which Airflow 3 removed", replacement(name)
    fix = wording.suggestion(name, (member for member in members if not member.startswith("_")))
    return f"which {class_name} does not have", fix or "Read it from another object of the context."


def for_query(name: str, instance: type) -> str:
    """`instance` is the class of the context's `ti`."""
    if hasattr(instance, method := _QUERIES.get(name, "")):
        return f"Use `ti.{method}(...)`, or the REST API."
    return "Use the methods of `ti`, such as get_dr_count and get_task_states, or the REST API."


def for_error(message: str, path: str) -> str:
    """The fix for an exception that a line of the file at `path` raised, or nothing."""
    if AIRFLOW < (3, 0):
        return ""
    if module := re.search(r"No module named '(airflow\.[\w.]+)'", message):
        return " ".join(filter(None, map(for_name, _imported_from(module[1], path))))
    if name := re.search(
        r"cannot import name '(\w+)' from 'airflow|'airflow[\w.]*' has no attribute '(\w+)'", message
    ):
        return for_name(name[1] or name[2])
    if MISFIT.search(message):
        keywords = dict.fromkeys(re.findall(r"(?:argument |[{,] ?)'(\w+)'", message))
        return " ".join(filter(None, map(for_argument, keywords)))
    return ""


def for_argument(keyword: str) -> str:
    if AIRFLOW < (3, 0) or (new := _ARGUMENTS.get(keyword)) is None:
        return ""
    return (
        f"Write `{new}` in place of `{keyword}`."
        if new
        else f"Drop `{keyword}`, which Airflow 3 has no use for."
    )


def for_name(name: str) -> str:
    """For a class or a function that was imported from a place where Airflow no longer has it."""
    if AIRFLOW < (3, 0):
        return ""
    if name in _GONE:
        return _GONE[name]
    new = _RENAMED.get(name, name)
    advice = f"`from {module} import {new}`" if (module := _module_of(new)) else ""
    if new != name:
        return f"In place of {name}, use {advice or f'{new} from its provider'}."
    return advice and f"Write {advice}."


def _imported_from(module: str, path: str) -> Iterator[str]:
    for node in ast.walk(parse_source(read_source(path))):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith(f"{module}."):
            yield from (alias.name for alias in node.names)


@functools.cache
def _module_of(name: str) -> str | None:
    """The task SDK if it offers the name, or else the one module of Airflow and its providers that defines it."""
    roots = [
        Path(folder, "airflow") for folder in dict.fromkeys(sys.path) if Path(folder, "airflow").is_dir()
    ]
    if any(f'"{name}",'.encode() in read_source(str(root / "sdk" / "__init__.py")) for root in roots):
        return "airflow.sdk"
    definition = re.compile(rb"(?m)^(class|def) %s\b" % re.escape(name).encode())
    found = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for root in roots
        for path in root.rglob("*.py")
        if name.encode() in (source := read_source(str(path))) and definition.search(source)
    }
    public = [module for module in found if not re.search(r"\._|example_dags|\.compat\.|migrations", module)]
    return public[0] if len(public) == 1 else None
