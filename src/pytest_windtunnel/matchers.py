"""Expected outcomes, to compare with the results of `run_dag`, `run_task` and `dag_maker.run`."""

from pytest_windtunnel.running.matchers import (
    ANY,
    RenderedFields,
    TaskOutcome,
    deferred,
    failed,
    not_run,
    rendered,
    skipped,
    succeeded,
    upstream_failed,
)

__all__ = [
    "ANY",
    "RenderedFields",
    "TaskOutcome",
    "deferred",
    "failed",
    "not_run",
    "rendered",
    "skipped",
    "succeeded",
    "upstream_failed",
]
