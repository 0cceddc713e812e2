"""No task is left with Airflow's stock owner."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        for task in dag.tasks:
            if task.owner == "airflow":
                yield Finding(
                    task.location,
                    f"task {task.task_id!r} of Dag {dag.dag_id!r} has the stock owner 'airflow'",
                    "Set owner on the task, or in the Dag's default_args.",
                    cause=f"owner of {dag.dag_id}",
                )
