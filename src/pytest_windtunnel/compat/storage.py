"""What Airflow writes to its database for a Dag, and what Postgres would say to it. No database is made."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pytest_windtunnel.compat import names, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, DagRunInfo, Operator
from pytest_windtunnel.compat.version import AIRFLOW

# The columns of a task instance that are named after the task's attribute.
_SAME_AS_THE_TASK = (
    "task_id",
    "task_display_name",
    "queue",
    "pool",
    "pool_slots",
    "executor",
    "executor_config",
    "custom_operator_name",
)
# Each type of whole number holds values from minus this to just below it.
_INTEGER_LIMITS = {"SMALLINT": 2**15, "INTEGER": 2**31, "BIGINT": 2**63}
# The most bytes of one entry of a Postgres index, and those of its header.
_INDEX_ENTRY_LIMIT = 2704
_INDEX_ENTRY_HEADER = 8
# The argument that fills each of these columns, by the names of the table and the column.
_ARGUMENTS = {
    ("dag", "owners"): "owner",
    ("dag", "timetable_summary"): "schedule",
    ("dag", "timetable_description"): "schedule",
    ("dag_tag", "name"): "tags",
    ("dag_owner_attributes", "owner"): "owner_links",
    ("dag_owner_attributes", "link"): "owner_links",
    ("task_instance", "max_tries"): "retries",
}


class TableRow(NamedTuple):
    """A row that Airflow would write."""

    # The class of its table.
    model: Any
    values: Mapping[str, Any]

    def argument_for(self, column: str) -> str:
        """The name under which the user gave the column's value."""
        return _ARGUMENTS.get((self.model.__tablename__, column), column)


class UnreadableArgument(Exception):
    """Airflow raises as it makes a column's value from an argument. The cause is its error."""

    def __init__(self, argument: str) -> None:
        super().__init__(argument)
        self.argument = argument


class RefusedValue(NamedTuple):
    """A value that would not be taken, by the name of its column."""

    column: str
    reason: str


class RefusedPermission(NamedTuple):
    """A name in `access_control` that does not exist."""

    # What it was given as, such as "action".
    kind: str
    name: str
    known: list[str]


class NamedAsset(NamedTuple):
    """An asset or an alias, with the task that names it. The task is None for one in the Dag's schedule."""

    task: Operator | None
    asset: Any


def as_sent(data: Any) -> Any:
    """The serialized Dag as the processor's manager gets it from the parsing process."""
    if AIRFLOW < (3, 0):
        return data
    import msgspec

    encoded = msgspec.msgpack.encode(data, enc_hook=_encodable)
    return msgspec.msgpack.decode(encoded)


def _encodable(value: Any) -> object:
    # The encoder refuses subclasses of str, and production has plain text where a placeholder stands.
    if getattr(type(value), "stands_for_text", False):
        return str.__str__(value)
    return names.new_encoder().enc_hook(value)


def dag_rows(dag: Dag, scheduler_dag: Any) -> Iterator[TableRow]:
    """The Dag's own row, and one for each of its tags and owners' links. It may raise `UnreadableArgument`."""
    yield TableRow(names.DagModel, _dag_values(dag, scheduler_dag))
    for tag in dag.tags or ():
        yield TableRow(names.DagTag, {"name": tag})
    for owner, link in dag.owner_links.items():
        yield TableRow(names.DagOwnerAttributes, {"owner": owner, "link": link})


def _dag_values(dag: Dag, scheduler_dag: Any) -> dict[str, Any]:
    values = {}
    # Most columns are named after the Dag's attribute.
    for column in _columns(names.DagModel):
        # The paths are those of another machine, and a deadline is stored in another form.
        if "loc" in column or column == "deadline":
            continue
        value = vars(scheduler_dag).get(column)
        if value is not None:
            values[column] = value
    values["dag_id"] = dag.dag_id
    values["dag_display_name"] = dag.dag_display_name
    values["description"] = dag.description
    values["owners"] = _read(dag, "owner", argument="owner")
    values["timetable_summary"] = _read(scheduler_dag.timetable, "summary", argument="schedule")
    values["timetable_description"] = _read(scheduler_dag.timetable, "description", argument="schedule")
    return values


def _read(owner: object, attribute: str, *, argument: str) -> object:
    try:
        return getattr(owner, attribute)
    except Exception as error:
        raise UnreadableArgument(argument) from error


def refused_permissions(dag: Dag) -> Iterator[RefusedPermission]:
    """The resources and actions in `access_control` that FAB does not have. Only the database knows the roles."""
    if not dag.access_control:
        return
    if AIRFLOW >= (3, 0) and not importlib.util.find_spec("airflow.providers.fab"):
        return
    resources = names.dag_permissions
    for by_resource in dag.access_control.values():
        if not isinstance(by_resource, dict):
            by_resource = {"DAGs": by_resource}
        for resource, actions in by_resource.items():
            if resource not in resources:
                yield RefusedPermission("resource", str(resource), sorted(resources))
                continue
            known = sorted(resources[resource]["actions"])
            if isinstance(actions, str):
                yield RefusedPermission("set of actions", actions, known)
                continue
            for action in sorted(set(actions or ()).difference(known), key=str):
                yield RefusedPermission("action", str(action), known)


def refused_params(dag: Dag, scheduler_dag: Dag) -> Iterator[RefusedValue]:
    """The params that are valid as written, and that no run can be created with once they are stored."""
    for name in dag.params:
        written = dag.params.get_param(name)
        if not written.schema or not written.has_value or name not in scheduler_dag.params:
            continue
        stored = scheduler_dag.params.get_param(name)
        # Validating takes a millisecond, and most come back as they were.
        if stored.schema == written.schema and stored.value == written.value:
            continue
        error = _validation_error(scheduler_dag.params, name)
        if error and not _validation_error(dag.params, name):
            yield RefusedValue(name, error)


def _validation_error(params: Any, name: str) -> str | None:
    try:
        type(params)({name: params.get_param(name)}).validate()
    except Exception as error:
        return str(error).partition("\n")[0].removeprefix(f"Invalid input for param {name}: ")
    return None


def check_run_id(scheduler_dag: Any, run: DagRunInfo) -> None:
    """Raises if the id that the timetable gives a scheduled run cannot be made, or is one that Airflow refuses."""
    run_id = timetables.scheduled_run_id(scheduler_dag, run)
    names.DagRun.validate_run_id(None, "run_id", run_id)


def task_row(scheduler_task: Operator) -> TableRow:
    """The row of an instance of the task."""
    values = {name: getattr(scheduler_task, name, None) for name in _SAME_AS_THE_TASK}
    # Nearly all are empty, and their column pickles them with dill, which is slow.
    if values["executor_config"] == {}:
        del values["executor_config"]
    values["max_tries"] = scheduler_task.retries
    values["operator"] = scheduler_task.task_type
    return TableRow(names.TaskInstance, values)


def asset_row(asset: Any) -> TableRow:
    """The row of an asset or an alias. It raises what the model's own validators raise."""
    model = names.AssetAliasModel
    if hasattr(asset, "uri"):
        model = names.AssetModel
    columns = _columns(model)
    values: dict[str, Any] = {name: getattr(asset, name) for name in ("name", "uri") if name in columns}
    model(**values)
    if "group" in columns:
        values["group"] = asset.group
    return TableRow(model, values)


def stored_assets(dag: Dag) -> Iterator[NamedAsset]:
    """Each asset and alias of the Dag that gets a row. It may raise `UnreadableArgument`."""
    for asset in _with_rows(timetables.asset_conditions(dag)):
        yield NamedAsset(None, asset)
    for task in dag.tasks:
        for argument in ("inlets", "outlets"):
            try:
                things = list(getattr(task, argument) or ())
            except TypeError as error:
                raise UnreadableArgument(argument) from error
            for asset in _with_rows(things):
                yield NamedAsset(task, asset)


def _with_rows(things: list[Any]) -> list[Any]:
    return [asset for asset in timetables.assets(things) if not timetables.is_reference(asset)]


def refusals(row: TableRow) -> Iterator[RefusedValue]:
    """Each value of the row that its column would not take."""
    columns = _columns(row.model)
    for name, value in row.values.items():
        if name not in columns:
            continue
        reason = columns[name].refusal(value)
        if reason:
            yield RefusedValue(name, reason)


def index_refusal(row: TableRow) -> str | None:
    """Why Postgres cannot index the row's texts together, although each fits its column."""
    for index in row.model.__table__.indexes:
        texts = [row.values.get(column.name) for column in index.columns]
        encoded = [text.encode(errors="replace") for text in texts if isinstance(text, str)]
        if _INDEX_ENTRY_HEADER + sum(map(_least_stored_size, encoded)) > _INDEX_ENTRY_LIMIT:
            columns = " and ".join(column.name for column in index.columns)
            return f"Postgres indexes at most {_INDEX_ENTRY_LIMIT:,} bytes of its {columns}"
    return None


def _least_stored_size(text: bytes) -> int:
    """The fewest bytes in which Postgres can keep the text. It compresses one only if that saves a quarter."""
    if len(text) < _INDEX_ENTRY_LIMIT // 8:
        return len(text) + 1
    # With fixed codes, zlib gains only from repeats, as Postgres does, and gains more from each.
    compressor = zlib.compressobj(level=9, wbits=-15, strategy=zlib.Z_FIXED)
    compressed = len(compressor.compress(text) + compressor.flush())
    if compressed < 0.75 * len(text):
        return compressed
    return len(text) + 4


def document_refusal(value: Any) -> str | None:
    """Why the serialized Dag, or a value within it, cannot be written to its column."""
    if names.conf.getboolean("core", "compress_serialized_dags"):
        return None
    return _columns(names.SerializedDagModel)["data"].refusal(value)


def workload_refusals(values: Mapping[str, Any]) -> Iterator[RefusedValue]:
    """Each value of a task instance that the scheduler cannot put in the workload that queues it."""
    for name, validate in _workload_validators().items():
        # The database has turned numbers into what its column holds.
        if name not in values or isinstance(values[name], int | float):
            continue
        try:
            validate(values[name])
        except ValueError as error:
            first_problem = error.errors()[0]  # type: ignore[attr-defined]
            yield RefusedValue(name, first_problem["msg"])


@functools.cache
def _workload_validators() -> dict[str, Callable[[Any], object]]:
    if AIRFLOW < (3, 0):
        return {}
    from pydantic import TypeAdapter

    fields = names.ExecuteTask.model_fields["ti"].annotation.model_fields
    validators: dict[str, Callable[[Any], object]] = {}
    for name in _SAME_AS_THE_TASK:
        if name in fields:
            validators[name] = TypeAdapter(fields[name].annotation).validate_python
    return validators


@functools.cache
def _columns(model: Any) -> dict[str, _PostgresColumn]:
    return {column.name: _PostgresColumn(column) for column in model.__table__.columns}


class _PostgresColumn:
    """A column of one of Airflow's tables, with the type that it has on Postgres."""

    def __init__(self, column: Any) -> None:
        from sqlalchemy import types
        from sqlalchemy.dialects.postgresql.base import PGDialect

        dialect = PGDialect()
        kind = column.type.dialect_impl(dialect)
        self._sql_type: str = kind.compile(dialect)
        self._convert = kind.bind_processor(dialect)
        self._takes_none = column.nullable or column.default is not None
        self._is_text = isinstance(column.type, types.String)
        self._longest: int | None = None
        if self._sql_type.startswith("VARCHAR"):
            self._longest = getattr(kind, "length", None)

    def refusal(self, value: object) -> str | None:
        """Why the value cannot be written to the column, or None if it can."""
        if value is None and self._takes_none:
            return None
        if value is None:
            return "the column takes no None"
        try:
            if self._convert:
                value = self._convert(value)
            return self._refusal_of_converted(value)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def _refusal_of_converted(self, value: Any) -> str | None:
        if self._sql_type.startswith("JSON"):
            return self._json_refusal(value)
        if self._sql_type in _INTEGER_LIMITS:
            return self._integer_refusal(float(value))
        if self._is_text and isinstance(value, dict):
            return "it is a dict, not text"
        if self._is_text:
            return self._text_refusal(str(value))
        return None

    def _integer_refusal(self, number: float) -> str | None:
        limit = _INTEGER_LIMITS[self._sql_type]
        if math.isfinite(number) and -limit <= number < limit:
            return None
        return f"it is out of range for type {self._sql_type.lower()}"

    def _text_refusal(self, text: str) -> str | None:
        # This raises for a lone surrogate, as the driver would.
        text.encode()
        # Postgres drops spaces at the end to make a text fit.
        if self._longest and len(text.rstrip(" ")) > self._longest:
            return f"it has {len(text):,} characters, and the column takes {self._longest:,}"
        if "\0" in text:
            return "Postgres takes no NUL character"
        return None

    def _json_refusal(self, text: object) -> str | None:
        if not isinstance(text, str):
            return None
        if "NaN" in text or "Infinity" in text:
            constants: list[str] = []
            json.loads(text, parse_constant=constants.append)
            if constants:
                return f"Postgres takes no {constants[0]} in JSON"
        has_nul = "\\u0000" in text.replace("\\\\", "")
        if has_nul and self._sql_type == "JSONB":
            return "Postgres takes no NUL character in JSONB"
        return None
