"""How Airflow 3 spells what Airflow 2 had. A name that only moved is sought in the installed Airflow's source."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat.context import Absence
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.processes.tries import MISFIT
from pytest_windtunnel.parsing.user_code import parse_source, read_source

# What takes the place of a key of the context, or of an attribute of one of its objects.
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
_RENAMED_ARGUMENTS = {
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
}
_DROPPED_ARGUMENTS = ("default_view", "orientation", "full_filepath", "provide_context")
# Each had an operator of its own.
_DATABASES = (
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
    **{f"{database}Operator": "SQLExecuteQueryOperator" for database in _DATABASES},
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
_MISSING_MODULE = re.compile(r"No module named '(?P<module>airflow\.[\w.]+)'")
_MISSING_NAME = re.compile(
    r"cannot import name '(?P<imported>\w+)' from 'airflow|'airflow[\w.]*' has no attribute '(?P<read>\w+)'"
)
# In Python's "unexpected keyword argument 'x'", or in the dict that an operator's error shows.
_REFUSED_KEYWORD = re.compile(r"(?:argument |[{,] ?)'(\w+)'")
_NOT_PUBLIC = re.compile(r"\._|example_dags|\.compat\.|migrations")


class Complaint(NamedTuple):
    """The end of a message, and the fix that goes with it."""

    problem: str
    fix: str


def for_context_key(key: str, absence: Absence = Absence.REMOVED) -> str:
    """The fix for a key that the context lacks."""
    if absence is Absence.UNDATED:
        return "Use `dag_run.run_after`, which every run has."
    if key in _IN_THE_CONTEXT:
        return f"Use `{_IN_THE_CONTEXT[key]}`."
    # The keys that are left are about the previous run.
    return "Subtract the schedule's period from `logical_date`, or use `prev_data_interval_start_success`."


def for_attribute(owner: object, name: str) -> Complaint:
    """What to say of an attribute that an object of the context does not have."""
    if name in _IN_THE_CONTEXT and AIRFLOW >= (3, 0):
        return Complaint("which Airflow 3 removed", for_context_key(name))
    public = [member for member in dir(owner) if not member.startswith("_")]
    fix = wording.suggestion(name, public) or "Read it from another object of the context."
    return Complaint(f"which {type(owner).__name__} does not have", fix)


def for_query(name: str, ti_class: type) -> str:
    """The fix for a task's query of the metadata database. `ti_class` is the class of the context's `ti`."""
    method = _QUERIES.get(name)
    if method and hasattr(ti_class, method):
        return f"Use `ti.{method}(...)`, or the REST API."
    return "Use the methods of `ti`, such as get_dr_count and get_task_states, or the REST API."


def for_error(message: str, path: str) -> str:
    """The fix for an exception that the file at `path` raised. It is empty unless the cause is an old spelling."""
    if AIRFLOW < (3, 0):
        return ""
    match = _MISSING_MODULE.search(message)
    if match:
        return _sentences(map(for_name, _names_imported_from(match["module"], path)))
    match = _MISSING_NAME.search(message)
    if match:
        return for_name(match["imported"] or match["read"])
    if MISFIT.search(message):
        keywords = dict.fromkeys(_REFUSED_KEYWORD.findall(message))
        return _sentences(map(_for_keyword, keywords))
    return ""


def for_name(name: str) -> str:
    """The fix for a class or a function that Airflow no longer has where it was imported from. It may be empty."""
    if AIRFLOW < (3, 0):
        return ""
    if name in _GONE:
        return _GONE[name]
    new_name = _RENAMED.get(name, name)
    module = _module_of(new_name)
    statement = f"`from {module} import {new_name}`"
    if name in _RENAMED and module:
        return f"In place of {name}, use {statement}."
    if name in _RENAMED:
        return f"In place of {name}, use {new_name} from its provider."
    if module:
        return f"Write {statement}."
    return ""


def _for_keyword(keyword: str) -> str:
    if keyword in _RENAMED_ARGUMENTS:
        return f"Write `{_RENAMED_ARGUMENTS[keyword]}` in place of `{keyword}`."
    if keyword in _DROPPED_ARGUMENTS:
        return f"Drop `{keyword}`, which Airflow 3 has no use for."
    return ""


def _sentences(fixes: Iterable[str]) -> str:
    return " ".join(fix for fix in fixes if fix)


def _names_imported_from(module: str, path: str) -> Iterator[str]:
    """The names that the file imports from the module, or from one within it."""
    for node in ast.walk(parse_source(read_source(path))):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith(f"{module}."):
            for alias in node.names:
                yield alias.name


@functools.cache
def _module_of(name: str) -> str | None:
    """The task SDK if it offers the name, or else the one public module of Airflow or a provider that defines it."""
    folders = [Path(entry, "airflow") for entry in dict.fromkeys(sys.path)]
    for folder in folders:
        sdk = folder / "sdk" / "__init__.py"
        if sdk.is_file() and f'"{name}",'.encode() in read_source(str(sdk)):
            return "airflow.sdk"
    modules: set[str] = set()
    for folder in folders:
        modules.update(_modules_defining(name, folder))
    public = [module for module in modules if not _NOT_PUBLIC.search(module)]
    if len(public) == 1:
        return public[0]
    return None


def _modules_defining(name: str, package: Path) -> Iterator[str]:
    if not package.is_dir():
        return
    definition = re.compile(rb"(?m)^(class|def) %s\b" % re.escape(name).encode())
    for path in package.rglob("*.py"):
        source = read_source(str(path))
        # The plain search is much quicker, and rules out nearly every file.
        if name.encode() in source and definition.search(source):
            parts = path.relative_to(package.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")
