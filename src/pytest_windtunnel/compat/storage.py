"""What Airflow writes to its database for a Dag, and what Postgres would say to it. No database is made."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_windtunnel.compat import names, timetables
from pytest_windtunnel.compat.version import AIRFLOW

# A table's model, and its values by column.
Row = tuple[Any, Mapping[str, Any]]


def as_sent(data: Any) -> Any:
    """The serialized Dag as the processor's manager gets it from the parsing process."""
    if AIRFLOW < (3, 0):
        return data
    import msgspec

    return msgspec.msgpack.decode(names.new_encoder().encode(data))


def dag_rows(dag: Any, scheduler_dag: Any) -> Iterator[Row]:
    timetable = scheduler_dag.timetable
    # Most columns are named after the Dag's attribute. The paths are those of another machine.
    same = (name for name in _columns(names.DagModel) if "loc" not in name and name != "deadline")
    values = {name: value for name in same if (value := vars(scheduler_dag).get(name)) is not None}
    values |= {"dag_id": dag.dag_id, "owners": dag.owner, "dag_display_name": dag.dag_display_name}
    yield (
        names.DagModel,
        values | {"timetable_summary": timetable.summary, "timetable_description": timetable.description},
    )
    yield from ((names.DagTag, {"name": tag}) for tag in dag.tags or ())
    yield from (
        (names.DagOwnerAttributes, {"owner": owner, "link": link}) for owner, link in dag.owner_links.items()
    )


def task_row(task: Any) -> Row:
    """`task` is the scheduler's."""
    values = {name: getattr(task, name, None) for name in _SAME_AS_THE_TASK}
    return names.TaskInstance, values | {"max_tries": task.retries, "operator": task.task_type}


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


def asset_row(asset: Any) -> Row:
    """Raises what the model's own validators raise."""
    model = names.AssetModel if hasattr(asset, "uri") else names.AssetAliasModel
    keys = {key: getattr(asset, key) for key in ("name", "uri") if key in _columns(model)}
    model(**keys)
    return model, keys | ({"group": asset.group} if "group" in _columns(model) else {})


def stored_assets(dag: Any) -> Iterator[tuple[Any, Any]]:
    """Each asset and alias that gets a row, with the task that names it, or None for the schedule."""
    for task in (None, *dag.tasks):
        named = (*task.inlets, *task.outlets) if task else timetables.asset_conditions(dag)
        yield from ((task, asset) for asset in timetables.assets(named) if not timetables.is_reference(asset))


def refusals(row: Row) -> Iterator[tuple[str, str]]:
    """Each column that would not take its value, and why."""
    model, values = row
    columns = _columns(model)
    for name, value in values.items():
        if name in columns and (problem := columns[name](value)):
            yield name, problem


def document_refusal(value: Any) -> str | None:
    """Why the serialized Dag, or a value within it, cannot be written to its column."""
    is_compressed = names.conf.getboolean("core", "compress_serialized_dags")
    return None if is_compressed else _columns(names.SerializedDagModel)["data"](value)


def workload_refusals(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each value of a task instance that the scheduler cannot put in the workload that queues it."""
    for name, validate in _workload_fields().items():
        # The database has turned numbers into what its column holds.
        if name in values and not isinstance(values[name], int | float):
            try:
                validate(values[name])
            except ValueError as error:
                yield name, error.errors()[0]["msg"]  # type: ignore[attr-defined]


@functools.cache
def _workload_fields() -> dict[str, Callable[[Any], Any]]:
    if AIRFLOW < (3, 0):
        return {}
    from pydantic import TypeAdapter

    fields = names.ExecuteTask.model_fields["ti"].annotation.model_fields
    return {
        name: TypeAdapter(fields[name].annotation).validate_python
        for name in _SAME_AS_THE_TASK
        if name in fields
    }


@functools.cache
def _columns(model: Any) -> dict[str, Callable[[Any], str | None]]:
    return {column.name: _judge_of(column) for column in model.__table__.columns}


def _judge_of(column: Any) -> Callable[[Any], str | None]:
    from sqlalchemy import types
    from sqlalchemy.dialects.postgresql.base import PGDialect

    dialect = PGDialect()
    kind = column.type.dialect_impl(dialect)
    convert, sql = kind.bind_processor(dialect), kind.compile(dialect)
    length = getattr(kind, "length", None) if sql.startswith("VARCHAR") else None
    bits = {"SMALLINT": 15, "INTEGER": 31, "BIGINT": 63}.get(sql)
    is_text = isinstance(column.type, types.String)

    def judge(value: Any) -> str | None:
        if value is None:
            return None if column.nullable or column.default is not None else "the column takes no None"
        try:
            written = convert(value) if convert else value
            if sql.startswith("JSON"):
                return _json_refusal(written, takes_nul=sql == "JSON")
            if bits:
                is_within = math.isfinite(number := float(written)) and -(2**bits) <= number < 2**bits
                return None if is_within else f"it is out of range for type {sql.lower()}"
            text = str(written) if is_text else ""
            text.encode()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        if length and len(text.rstrip(" ")) > length:
            return f"it has {len(text):,} characters, and the column takes {length:,}"
        return "Postgres takes no NUL character" if "\0" in text else None

    return judge


def _json_refusal(text: Any, *, takes_nul: bool) -> str | None:
    def refuse(constant: str) -> None:
        raise ValueError(f"Postgres takes no {constant} in JSON")

    if isinstance(text, str) and ("NaN" in text or "Infinity" in text):
        try:
            json.loads(text, parse_constant=refuse)
        except ValueError as error:
            return str(error)
    has_nul = isinstance(text, str) and "\\u0000" in text.replace("\\\\", "")
    return "Postgres takes no NUL character in JSONB" if has_nul and not takes_nul else None
