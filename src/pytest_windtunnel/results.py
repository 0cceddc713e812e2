"""What `run_dag`, `backfill` and `dag_maker.run` return."""

from pytest_windtunnel.running.outcomes import BackfillResult, DagRunResult, TaskResult, task_key

__all__ = ["BackfillResult", "DagRunResult", "TaskResult", "task_key"]
