"""A task mapped over runtime data has a limit on how many of it run at once."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        for task in dag.tasks:
            if task.mapped_over_runtime_data and task.max_active_tis_per_dag is None:
                yield Finding(
                    task.location,
                    f"task {task.task_id!r} of Dag {dag.dag_id!r} is mapped over runtime data without a limit",
                    "Set max_active_tis_per_dag on the task.",
                )
