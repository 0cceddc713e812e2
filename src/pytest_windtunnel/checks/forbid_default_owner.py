"""No task has the stock owner."""

from collections.abc import Iterator

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.described.values():
        for task in dag.tasks:
            if task.owner == "airflow":
                yield Finding(
                    task.location,
                    f"{wording.subject(dag.dag_id, task.task_id)} has the stock owner 'airflow'",
                    "Set owner on the task, or in the Dag's default_args.",
                    cause=f"owner of {dag.dag_id}",
                    subject=(dag.dag_id, task.task_id),
                    rests_on=Basis(absence=True),
                )
