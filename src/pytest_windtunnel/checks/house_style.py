"""The five rules of style that an option switches on. Each function is the `check_file` of one."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_windtunnel.analysis.at_import import walk_import
from pytest_windtunnel.analysis.values import is_scalar, only
from pytest_windtunnel.checks.shared.wording import subject
from pytest_windtunnel.parsing.lookups.placeholders import in_doubt
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding


def catchup(file: ParsedFile) -> Iterator[Finding]:
    """No scheduled Dag enables catchup."""
    for dag in file.dags:
        if dag.catchup and dag.timetable.can_be_scheduled:
            fix = "Pass catchup=False, or unpausing it starts a run for every interval since start_date."
            finding = Finding(
                file.origin(dag), f"Dag {dag.dag_id!r} enables catchup", fix, subject=(dag.dag_id,)
            )
            # Only the source tells a placeholder's True from the user's own.
            guesses = () if _is_catchup_written_out(file) else ("value",)
            is_made_up = file.is_placeholder(dag.catchup)
            yield (
                in_doubt(finding, file.lookups.seen) if is_made_up else file.unless_guessed(finding, *guesses)
            )


def _is_catchup_written_out(file: ParsedFile) -> bool:
    given = (argument for call in file.shared(walk_import).seen_calls.values() for argument in call.arguments)
    return all(is_scalar(only(value)) for label, _, value in given if label == "catchup")


def unbounded_expand(file: ParsedFile) -> Iterator[Finding]:
    """No task is mapped over runtime data without a limit."""
    for dag in file.described.values():
        for task in dag.tasks:
            if task.mapped_over_runtime_data and task.max_active_tis_per_dag is None:
                message = f"{subject(dag.dag_id, task.task_id)} is mapped over runtime data without a limit"
                finding = Finding(
                    task.location,
                    message,
                    "Set max_active_tis_per_dag on the task.",
                    subject=(dag.dag_id, task.task_id),
                )
                yield file.unless_guessed(finding, "members")


def dag_id_pattern(file: ParsedFile) -> Iterator[Finding]:
    """Every Dag id matches airflow_dag_id_pattern."""
    pattern = file.settings.dag_id_pattern
    for dag in file.dags:
        if pattern and not pattern.search(dag.dag_id) and not file.is_placeholder(dag.dag_id):
            message = f"Dag id {dag.dag_id!r} does not match {pattern.pattern}"
            fix = "Rename the Dag, or widen airflow_dag_id_pattern."
            yield file.unless_guessed(Finding(file.origin(dag), message, fix, subject=(dag.dag_id,)))


def required_tags(file: ParsedFile) -> Iterator[Finding]:
    """Every Dag carries the tags of airflow_required_dag_tags."""
    for dag in file.described.values():
        for tag in dict.fromkeys(file.settings.required_tags):
            if tag not in dag.tags:
                finding = Finding(
                    dag.location,
                    f"Dag {dag.dag_id!r} lacks the tag {tag!r}",
                    "Add it to the Dag's tags.",
                    subject=(dag.dag_id, tag),
                )
                yield (
                    in_doubt(finding, file.lookups.seen)
                    if file.is_placeholder(dag.tags)
                    else file.unless_guessed(finding)
                )


def default_owner(file: ParsedFile) -> Iterator[Finding]:
    """No task has the stock owner."""
    for dag in file.described.values():
        for task in dag.tasks:
            if task.owner == "airflow":
                message = f"{subject(dag.dag_id, task.task_id)} has the stock owner 'airflow'"
                fix = "Set owner on the task, or in the Dag's default_args."
                finding = Finding(
                    task.location,
                    message,
                    fix,
                    cause=f"owner of {dag.dag_id}",
                    subject=(dag.dag_id, task.task_id),
                )
                yield file.unless_guessed(finding, "members")
