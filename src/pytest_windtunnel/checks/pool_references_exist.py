"""Every task names a pool that exists, and fits in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_windtunnel.checks.shared.wording import subject
from pytest_windtunnel.compat import names
from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.lookups.placeholders import unless_guessed
from pytest_windtunnel.parsing.records import CorpusTask, DagCorpus, Finding
from pytest_windtunnel.settings import Settings

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.parsed_file import ParsedFile

_NAME = "test_pool_references_exist"


def describe_file(file: ParsedFile) -> int:
    """The size that Airflow's settings give the default pool."""
    return names.conf.getint("core", "default_pool_task_slot_count")


def check_folder(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    """Judged here, since the pools include those that tests have stored in this process's database."""
    for record in corpus.folder.files:
        sizes = {"default_pool": record.facts.get(_NAME, 0), **settings.pools}
        for dag in record.dags:
            for task in dag.tasks:
                if finding := _judge(dag.dag_id, task, sizes):
                    yield unless_guessed(finding, record.lookups)


def _judge(dag_id: str, task: CorpusTask, sizes: dict[str, int]) -> Finding | None:
    who, about = subject(dag_id, task.task_id), (dag_id, task.task_id, task.pool)
    if task.pool not in sizes and not holds_placeholder(task.pool):
        return Finding(
            task.location,
            f"{who} uses the unknown pool {task.pool!r}",
            f"It would never be scheduled. If production has the pool, add `{task.pool} = <slots>` to airflow_pools.",
            cause=f"pool {task.pool}",
            subject=about,
        )
    # A size of -1 means no limit, and one of 0 a pool that was closed on purpose.
    if isinstance(task.pool_slots, int) and 0 < (size := sizes.get(task.pool, 0)) < task.pool_slots:
        return Finding(
            task.location,
            f"{who} needs {task.pool_slots} slots, but the pool {task.pool!r} has {size:g}",
            "It would never be scheduled. Lower pool_slots, or give the pool's true size in airflow_pools.",
            subject=(*about, "slots"),
        )
    return None
