"""Every Dag reaches the scheduler: it is serialized, sent to the manager, stored, read back, and its tasks queued."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_windtunnel.checks.shared.wording import names_of, subject_of
from pytest_windtunnel.compat import processor, storage
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Failure, Finding

_PLAIN_VALUE = "Give the argument a plain value of the type that Airflow documents for it."
_NOT_STORED = (
    "Change the value. Production shows no import error for this, and the Dag is missing or never runs."
)


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.sampled:
        with file.guarded():
            yield from (replace(finding, sampled_dag=dag.dag_id) for finding in _check(file, dag))


def _check(file: ParsedFile, dag: Any) -> Iterator[Finding]:
    trip = file.round_trip(dag)
    if trip.failure:
        # Airflow's error quotes the value that it refused, and the Dag's id whatever the cause.
        if not file.is_placeholder(trip.failure.message.replace(dag.dag_id, "")):
            unsent = [] if trip.text else list(_unsent(file, dag))
            yield from unsent or [_failed(dag, trip.failure, "deserialized" if trip.text else "serialized")]
        return
    assert trip.text
    # Only text with one of these can be refused, and decoding it again takes time.
    if any(word in trip.text for word in ("NaN", "Infinity", "\\u0000")):
        yield from _refused_values(file, dag, json.loads(trip.text), "stored", storage.document_refusal)
    yield from _refused_rows(file, dag, trip.scheduler_dag)


def _failed(dag: Any, failure: Failure, step: str) -> Finding:
    first, _, rest = failure.message.partition("\n")
    fix = _PLAIN_VALUE
    if "not registered" in failure.message or "Unknown priority strategy" in failure.message:
        fix = (
            "Register the class in an Airflow plugin, in `plugins` or the folder named by airflow_plugins_folder. "
            "The plugin and the Dag must import it under the same module name."
        )
    message = f"Dag {dag.dag_id!r} cannot be {step}: {first}"
    return Finding(failure.location, message, fix, frames=failure.frames, detail=rest, subject=(dag.dag_id,))


def _unsent(file: ParsedFile, dag: Any) -> Iterator[Finding]:
    """The values that Airflow serializes, and then cannot send or write as JSON."""

    def refusal(value: Any) -> str | None:
        try:
            json.dumps(storage.as_sent(value), sort_keys=True)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    with suppress(Exception):
        yield from _refused_values(
            file, dag, processor.as_dict(dag), "sent to the Dag processor's manager", refusal
        )


def _refused_values(
    file: ParsedFile, dag: Any, serialized: dict[str, Any], step: str, refusal: Callable[[Any], str | None]
) -> Iterator[Finding]:
    own = dict(serialized["dag"])
    tasks = [wrapped.get("__var", wrapped) for wrapped in own.pop("tasks")]
    told = set()
    for task, fields in ((None, own), *((dag.task_dict.get(fields["task_id"]), fields) for fields in tasks)):
        for path, problem in _innermost(fields, (), refusal):
            # A task repeats its Dag's params and default_args.
            if (None, path[-1:], problem) not in told:
                told.add((task, path[-1:], problem))
                yield _finding(file, dag, task, ".".join(path), f"cannot be {step}: {problem}")


def _innermost(
    value: Any, path: tuple[str, ...], refusal: Callable[[Any], str | None]
) -> Iterator[tuple[tuple[str, ...], str]]:
    if not (problem := refusal(value)):
        return
    if path[-1:] == ("params",) and isinstance(value, list):
        value = {name: param.get("default", param) for name, param in value}
    if isinstance(value, dict):
        members = [
            (path if key in ("__var", "partial_kwargs") else (*path, str(key)), member)
            for key, member in value.items()
        ]
    else:
        members = [(path, member) for member in value] if isinstance(value, list | tuple) else []
    deeper = dict(found for inner, member in members for found in _innermost(member, inner, refusal))
    yield from deeper.items() or [(path, problem)]


def _refused_rows(file: ParsedFile, dag: Any, scheduler_dag: Any) -> Iterator[Finding]:
    def refused(task: Any, row: storage.TableRow) -> Iterator[Finding]:
        for column, problem in storage.refusals(row):
            if not file.is_placeholder(row[1][column]):
                yield _finding(
                    file,
                    dag,
                    task,
                    column,
                    f"cannot be stored in the table {row[0].__tablename__}: {problem}",
                )

    for row in storage.dag_rows(dag, scheduler_dag):
        yield from refused(None, row)
    for task, asset in storage.stored_assets(dag):
        try:
            yield from refused(task, storage.asset_row(asset))
        except ValueError as error:
            yield _finding(file, dag, task, f"the asset {asset.uri!r}", f"cannot be stored: {error}")
    # Most tasks differ only in their names.
    sound: set[str] = set()
    for task in dag.tasks:
        model, values = storage.task_row(scheduler_dag.task_dict[task.task_id])
        values = {name: value for name, value in values.items() if f"{name} {value!r}" not in sound}
        findings = list(refused(task, storage.TableRow(model, values))) or [
            _finding(file, dag, task, name, f"cannot be put in the workload that queues it: {problem}")
            for name, problem in storage.workload_refusals(values)
        ]
        sound.update(() if findings else (f"{name} {value!r}" for name, value in values.items()))
        yield from findings


def _finding(file: ParsedFile, dag: Any, task: Any, field: str, problem: str) -> Finding:
    message = f"{field} of {subject_of(dag, task)} {problem}"
    return Finding(
        file.origin(task or dag),
        message,
        _NOT_STORED,
        cause=f"{dag.dag_id} {field} {problem}",
        subject=names_of(dag, task, field),
    )
