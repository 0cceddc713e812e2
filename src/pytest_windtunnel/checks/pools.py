"""Every task names a pool that exists."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for dag in corpus.dags.values():
        for task in dag.tasks:
            if task.pool != "default_pool" and task.pool not in settings.pools:
                yield Finding(
                    task.location,
                    f"task {task.task_id!r} of Dag {dag.dag_id!r} uses the unknown pool {task.pool!r}",
                    f"It would never be scheduled. If production has the pool, add `{task.pool} = <slots>` "
                    "to airflow_pools.",
                    cause=f"pool {task.pool}",
                )
