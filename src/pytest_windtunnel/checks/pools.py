"""Every task names a pool that exists, and fits in it."""

from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.settings import Settings


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    sizes = {each.kind: each.data["slots"] for each in corpus.observations("pools")} | {**settings.pools}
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
            # A size of -1 means no limit, and one of 0 a pool that was closed on purpose.
            elif isinstance(task.pool_slots, int) and 0 < (size := sizes.get(task.pool, 0)) < task.pool_slots:
                yield Finding(
                    task.location,
                    f"task {task.task_id!r} of Dag {dag.dag_id!r} needs {task.pool_slots} slots, "
                    f"but the pool {task.pool!r} has {size:g}",
                    "It would never be scheduled. Lower pool_slots, or give the pool's true size in airflow_pools.",
                )
