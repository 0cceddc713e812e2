"""Every Dag reaches the scheduler: it is serialized, sent to the manager, stored, read back, and its tasks queued."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.checks.shared.stable_form import untagged
from pytest_windtunnel.compat import operators, processor, storage, timetables
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile, RoundTrip
from pytest_windtunnel.parsing.records import Basis, Failure, Finding

# Postgres refuses JSON only if it holds one of these.
_SUSPECT_JSON = ("NaN", "Infinity", "\\u0000")
_WHAT_PRODUCTION_SHOWS = "Production shows no import error for this, and the Dag is missing or never runs."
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
    try:
        for row in storage.dag_rows(dag, trip.scheduler_dag):
            yield from _refused_columns(file, dag, None, row)
        yield from _refused_assets(file, dag)
    except storage.UnreadableArgument as error:
        yield _unreadable_argument(file, dag, error)
    yield from _tags_that_differ_by_case(file, dag)
    yield from _refused_permissions(file, dag)
    yield from _refused_params(file, dag, trip.scheduler_dag)
    yield from _refused_run_id(file, dag, trip.scheduler_dag)
    yield from _refused_tasks(file, dag, trip.scheduler_dag)


# Serializing, sending and reading back.


def _explain_failure(file: ParsedFile, dag: Dag, trip: RoundTrip, failure: Failure) -> list[Finding]:
    if trip.text:
        finding = _step_failed(dag, failure, "deserialized")
        argument = _argument_not_read_back(dag, trip.text)
        if argument:
            finding = replace(finding, fix=f"The cause is in `{argument}`. {finding.fix}")
        return [finding]
    return _unsent_values(file, dag) or [_step_failed(dag, failure, "serialized")]


def _argument_not_read_back(dag: Dag, text: str) -> str | None:
    """The argument of the Dag's tasks without which it can be deserialized, since Airflow's error names none."""
    arguments: set[str] = set()
    for task in dag.tasks:
        arguments.update(operators.given(task))
    for argument in sorted(arguments):
        data = json.loads(text)
        for fields in map(untagged, data["dag"]["tasks"]):
            for holder in (fields, fields.get("partial_kwargs", {})):
                holder.pop(argument, None)
        with suppress(Exception):
            processor.deserialize(json.dumps(data))
            return argument
    return None


def _step_failed(dag: Dag, failure: Failure, step: str) -> Finding:
    error, _, detail = failure.message.partition("\n")
    # Airflow 2's schema has some of the Dag's arguments under private names.
    error = error.replace(": dag._", ": dag.")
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


# Storing rows.


def _unreadable_argument(file: ParsedFile, dag: Dag, error: storage.UnreadableArgument) -> Finding:
    failure = file.locator.failure(error.__cause__ or error, file.origin(dag))
    if error.argument == "owner":
        for task in dag.tasks:
            owner: object = task.owner
            if not isinstance(owner, str):
                problem = f"cannot be stored: it is of type {type(owner).__name__}, not text"
                finding = _finding(file, dag, task, "owner", problem)
                fix = f'Give one text, such as "finance, data". {_WHAT_PRODUCTION_SHOWS}'
                return replace(finding, fix=fix, rests_on=Basis(about=owner))
    finding = _finding(file, dag, None, error.argument, f"cannot be stored: {failure.message}")
    return replace(finding, location=failure.location, frames=failure.frames)


def _tags_that_differ_by_case(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    first_spellings: dict[str, str] = {}
    for tag in sorted(map(str, dag.tags or ())):
        first = first_spellings.setdefault(tag.lower(), tag)
        if first != tag:
            yield Finding(
                file.origin(dag),
                f"Dag {dag.dag_id!r} has both the tags {first!r} and {tag!r}, which MySQL cannot store",
                "Keep one. Postgres stores both, but MySQL's key ignores case.",
                warning=True,
                subject=(dag.dag_id, "tags", tag),
            )


def _refused_permissions(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    for kind, name, known in storage.refused_permissions(dag):
        yield Finding(
            file.origin(dag),
            f"access_control of Dag {dag.dag_id!r} has {name!r}, which is no {kind} that a Dag can be given",
            f"Choose from {', '.join(map(repr, known))}. With FAB's auth manager this is an import error.",
            cause=f"access_control {name}",
            subject=(dag.dag_id, "access_control", name),
            rests_on=Basis(about=name),
        )


def _refused_columns(
    file: ParsedFile, dag: Dag, task: Operator | None, row: storage.TableRow
) -> Iterator[Finding]:
    for column, problem in storage.refusals(row):
        # Left out here, since a finding about a column keeps the task's workload from being judged.
        if not file.is_placeholder(row.values[column]):
            problem = f"cannot be stored in the table {row.model.__tablename__}: {problem}"
            finding = _finding(file, dag, task, row.argument_for(column), problem)
            # Baselines know it by its column.
            yield replace(finding, subject=wording.names_of(dag, task, column))


def _refused_assets(file: ParsedFile, dag: Dag) -> Iterator[Finding]:
    for task, asset in storage.stored_assets(dag):
        try:
            row = storage.asset_row(asset)
        except ValueError as error:
            yield _finding(file, dag, task, f"the asset {asset.uri!r}", f"cannot be stored: {error}")
            continue
        findings = list(_refused_columns(file, dag, task, row))
        yield from findings
        too_long = storage.index_refusal(row)
        if too_long and not findings:
            yield _finding(file, dag, task, "an asset", f"cannot be stored: {too_long}")


# Creating a run and queueing its tasks.


def _refused_params(file: ParsedFile, dag: Dag, scheduler_dag: Dag) -> Iterator[Finding]:
    for name, error in storage.refused_params(dag, scheduler_dag):
        yield Finding(
            file.origin(dag),
            f"the param {name!r} of Dag {dag.dag_id!r} is not valid once it is stored, "
            f"so no run can be created: {error}",
            "Use only what JSON can hold. Airflow stores infinity, NaN and a Decimal as text.",
            subject=(dag.dag_id, "params", name),
            rests_on=Basis(about=dag.params.get_param(name).value),
        )


def _refused_run_id(file: ParsedFile, dag: Dag, scheduler_dag: Dag) -> Iterator[Finding]:
    if not timetables.names_its_own_runs(dag):
        return
    run = file.next_run(dag)
    if not run:
        return
    try:
        storage.check_run_id(scheduler_dag, run)
    except Exception as error:
        failure = file.locator.failure(error, file.origin(dag))
        yield Finding(
            failure.location,
            f"the schedule of Dag {dag.dag_id!r} gives no run id that Airflow takes, so no run can be created",
            "Correct the timetable's generate_run_id, or widen [scheduler] allowed_run_id_pattern.",
            frames=failure.frames,
            detail=failure.message,
            subject=(dag.dag_id, "generate_run_id"),
        )


def _refused_tasks(file: ParsedFile, dag: Dag, scheduler_dag: Dag) -> Iterator[Finding]:
    # Most tasks differ only in their names, so a value that one task got through with is not tried again.
    accepted: set[tuple[str, str]] = set()
    for task in dag.tasks:
        stored = scheduler_dag.task_dict[task.task_id]
        model, values = storage.task_row(stored)
        untried = {name: value for name, value in values.items() if (name, repr(value)) not in accepted}
        findings = list(_refused_columns(file, dag, task, storage.TableRow(model, untried)))
        if not findings:
            for name, problem in storage.workload_refusals(untried):
                problem = f"cannot be put in the workload that queues it: {problem}"
                findings.append(_finding(file, dag, task, name, problem))
        if not isinstance(stored.priority_weight, int | float):
            problem = "is not a number, so no run can be created"
            findings.append(_finding(file, dag, task, "priority_weight", problem))
        if not findings:
            accepted.update((name, repr(value)) for name, value in untried.items())
        yield from findings


def _finding(file: ParsedFile, dag: Dag, task: Operator | None, field: str, problem: str) -> Finding:
    return Finding(
        file.origin(task or dag),
        f"{field} of {wording.subject_of(dag, task)} {problem}",
        f"Change the value. {_WHAT_PRODUCTION_SHOWS}",
        cause=f"{dag.dag_id} {field} {problem}",
        subject=wording.names_of(dag, task, field),
    )
