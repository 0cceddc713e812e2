"""What `run_dag` and `dag_maker.run` return."""

from pytest_windtunnel.running.outcomes import DagRunResult, TaskResult, task_key

__all__ = ["DagRunResult", "TaskResult", "task_key"]
