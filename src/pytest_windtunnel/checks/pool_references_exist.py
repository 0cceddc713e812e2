"""Every task names a pool that exists, and fits in it.

The whole folder is judged in pytest, since the known pools include those that tests have stored in its database.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_windtunnel.checks.catalog import POOLS
from pytest_windtunnel.checks.shared import wording
from pytest_windtunnel.compat import names
from pytest_windtunnel.parsing.records import Basis, CorpusTask, DagCorpus, Finding
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

# The `cause` of the findings about an unknown pool is this and the name of the pool.
UNKNOWN_POOL = "pool "


def describe_file(file: ParsedFile) -> int:
    """The size of the default pool, which only a process with Airflow's settings knows."""
    return names.conf.getint("core", "default_pool_task_slot_count")


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    for record in corpus.folder.files:
        sizes = {"default_pool": record.facts.get(POOLS, 0), **settings.pools}
        for dag in record.dags:
            for task in dag.tasks:
                if task.pool not in sizes:
                    yield _unknown_pool(dag.dag_id, task)
                elif _needs_more_slots(task, sizes[task.pool]):
                    yield _pool_too_small(dag.dag_id, task, sizes[task.pool])


def _needs_more_slots(task: CorpusTask, size: int) -> bool:
    # A size of -1 means no limit, and one of 0 a pool that was closed on purpose.
    return isinstance(task.pool_slots, int) and 0 < size < task.pool_slots


def _unknown_pool(dag_id: str, task: CorpusTask) -> Finding:
    return Finding(
        task.location,
        f"{wording.subject(dag_id, task.task_id)} uses the unknown pool {task.pool!r}",
        f"It would never be scheduled. If production has the pool, add `{task.pool} = <slots>` to airflow_pools.",
        cause=UNKNOWN_POOL + task.pool,
        subject=(dag_id, task.task_id, task.pool),
        rests_on=Basis(about=task.pool, structure=True),
    )


def _pool_too_small(dag_id: str, task: CorpusTask, size: int) -> Finding:
    who = wording.subject(dag_id, task.task_id)
    return Finding(
        task.location,
        f"{who} needs {task.pool_slots} slots, but the pool {task.pool!r} has {size:g}",
        "It would never be scheduled. Lower pool_slots, or give the pool's true size in airflow_pools.",
        subject=(dag_id, task.task_id, task.pool, "slots"),
        rests_on=Basis(structure=True),
    )
