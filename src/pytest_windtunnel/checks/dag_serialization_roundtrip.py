"""Every Dag reaches the scheduler: it is serialized, sent to the manager, stored, read back, and its tasks queued."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.checks.shared.stable_form import untagged
from pytest_windtunnel.compat import processor, storage
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile, RoundTrip
from pytest_windtunnel.parsing.records import Basis, Failure, Finding

# Postgres refuses JSON only if it holds one of these.
_SUSPECT_JSON = ("NaN", "Infinity", "\\u0000")
# Tells why one step on the way to the scheduler refuses a value, or gives None.
_Refuses = Callable[[object], str | None]


class _RefusedPart(NamedTuple):
    """A value within a serialized Dag or task, and why a step refuses it."""

    # The name of its field, and the keys within that.
    path: tuple[str, ...]
    problem: str


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.sampled:
        with file.guarded():
            for finding in _check_dag(file, dag):
                yield replace(finding, sampled_dag=dag.dag_id)


def _check_dag(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    trip = file.round_trip(dag)
    if trip.failure:
        # Airflow's error quotes the value that it refused, and the Dag's id whatever the cause.
        basis = Basis(about=trip.failure.message.replace(dag.dag_id, ""))
        for finding in _explain_failure(file, dag, trip, trip.failure):
            yield replace(finding, rests_on=basis)
        return
    assert trip.text
    # Decoding the text again takes time.
    if any(word in trip.text for word in _SUSPECT_JSON):
        yield from _refused_values(file, dag, json.loads(trip.text), "stored", storage.document_refusal)
    for row in storage.dag_rows(dag, trip.scheduler_dag):
        yield from _refused_columns(file, dag, None, row)
    yield from _refused_assets(file, dag)
    yield from _refused_tasks(file, dag, trip.scheduler_dag)


# Serializing, sending and reading back.


def _explain_failure(file: ParsedFile, dag: Dag, trip: RoundTrip, failure: Failure) -> list[Finding]:
    if trip.text:
        return [_step_failed(dag, failure, "deserialized")]
    return _unsent_values(file, dag) or [_step_failed(dag, failure, "serialized")]


def _step_failed(dag: Dag, failure: Failure, step: str) -> Finding:
    error, _, detail = failure.message.partition("\n")
    fix = "Give the argument a plain value of the type that Airflow documents for it."
    if "not registered" in failure.message or "Unknown priority strategy" in failure.message:
        fix = (
            "Register the class in an Airflow plugin, in `plugins` or the folder named by airflow_plugins_folder. "
            "The plugin and the Dag must import it under the same module name."
        )
    return Finding(
        failure.location,
        f"Dag {dag.dag_id!r} cannot be {step}: {error}",
        fix,
        frames=failure.frames,
        detail=detail,
        subject=(dag.dag_id,),
    )


def _unsent_values(file: ParsedFile, dag: Dag) -> list[Finding]:
    """A finding for each value that Airflow serializes, and then cannot send or write as JSON."""
    findings: list[Finding] = []
    # If it cannot even be serialized, Airflow's own error is reported.
    with suppress(Exception):
        serialized = processor.as_dict(dag)
        findings += _refused_values(
            file, dag, serialized, "sent to the Dag processor's manager", _sending_refusal
        )
    return findings


def _sending_refusal(value: object) -> str | None:
    try:
        json.dumps(storage.as_sent(value), sort_keys=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _refused_values(
    file: ParsedFile, dag: Dag, serialized: dict[str, Any], step: str, refuses: _Refuses
) -> Iterator[Finding]:
    """A finding for each value of a serialized Dag that one step refuses."""
    dag_fields = dict(serialized["dag"])
    owners: list[tuple[Operator | None, object]] = [(None, dag_fields)]
    for task_fields in map(untagged, dag_fields.pop("tasks")):
        owners.append((dag.task_dict.get(task_fields["task_id"]), task_fields))
    # A task repeats its Dag's params and default_args.
    told_of_dag = set()
    for task, fields in owners:
        for path, problem in _innermost_refused(fields, (), refuses):
            last_key = path[-1:]
            if (last_key, problem) in told_of_dag:
                continue
            if task is None:
                told_of_dag.add((last_key, problem))
            yield _finding(file, dag, task, ".".join(path), f"cannot be {step}: {problem}")


def _innermost_refused(value: object, path: tuple[str, ...], refuses: _Refuses) -> list[_RefusedPart]:
    """The smallest parts of a value that are refused, one for each path."""
    problem = refuses(value)
    if not problem:
        return []
    by_path = {}
    for member_path, member in _members(value, path):
        for refused in _innermost_refused(member, member_path, refuses):
            by_path[refused.path] = refused
    return list(by_path.values()) or [_RefusedPart(path, problem)]


def _members(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    """Each member of a serialized value, with its path as the user wrote it."""
    if path[-1:] == ("params",) and isinstance(value, list):
        value = {name: param.get("default", param) for name, param in value}
    if isinstance(value, list | tuple):
        for member in value:
            yield path, member
    elif isinstance(value, dict):
        for key, member in value.items():
            if key in ("__var", "partial_kwargs"):
                yield path, member
            else:
                yield (*path, str(key)), member


# Storing rows and queueing tasks.


def _refused_columns(
    file: ParsedFile, dag: Dag, task: Operator | None, row: storage.TableRow
) -> Iterator[Finding]:
    for column, problem in storage.refusals(row):
        # Left out here, since a finding about a column keeps the task's workload from being judged.
        if not file.is_placeholder(row.values[column]):
            yield _finding(
                file, dag, task, column, f"cannot be stored in the table {row.model.__tablename__}: {problem}"
            )


def _refused_assets(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    for task, asset in storage.stored_assets(dag):
        try:
            row = storage.asset_row(asset)
        except ValueError as error:
            yield _finding(file, dag, task, f"the asset {asset.uri!r}", f"cannot be stored: {error}")
        else:
            yield from _refused_columns(file, dag, task, row)


def _refused_tasks(file: ParsedFile, dag: Dag, scheduler_dag: Dag) -> Iterator[Finding]:
    # Most tasks differ only in their names, so a value that one task got through with is not tried again.
    accepted: set[tuple[str, str]] = set()
    for task in dag.tasks:
        model, values = storage.task_row(scheduler_dag.task_dict[task.task_id])
        untried = {name: value for name, value in values.items() if (name, repr(value)) not in accepted}
        findings = list(_refused_columns(file, dag, task, storage.TableRow(model, untried)))
        if not findings:
            for name, problem in storage.workload_refusals(untried):
                problem = f"cannot be put in the workload that queues it: {problem}"
                findings.append(_finding(file, dag, task, name, problem))
        if not findings:
            accepted.update((name, repr(value)) for name, value in untried.items())
        yield from findings


def _finding(file: ParsedFile, dag: Dag, task: Operator | None, field: str, problem: str) -> Finding:
    return Finding(
        file.origin(task or dag),
        f"{field} of {wording.subject_of(dag, task)} {problem}",
        "Change the value. Production shows no import error for this, and the Dag is missing or never runs.",
        cause=f"{dag.dag_id} {field} {problem}",
        subject=wording.names_of(dag, task, field),
    )
