"""No task is mapped over runtime data without a limit."""

from collections.abc import Iterator

from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding


def check_file(file: ParsedFile) -> Iterator[Finding]:
    for dag in file.described.values():
        for task in dag.tasks:
            if task.mapped_over_runtime_data and task.max_active_tis_per_dag is None:
                yield Finding(
                    task.location,
                    f"{wording.subject(dag.dag_id, task.task_id)} is mapped over runtime data without a limit",
                    "Set max_active_tis_per_dag on the task.",
                    subject=(dag.dag_id, task.task_id),
                    rests_on=Basis(absence=True),
                )
