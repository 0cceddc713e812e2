"""The functions behind the running fixtures, for runs and instances that a test made itself."""

from pytest_windtunnel.errors import DagRunDriveError, TaskResolutionError, TriggerExecutionError
from pytest_windtunnel.running.driver import execute_dag_run
from pytest_windtunnel.running.instances import ordered_task_instances, run_task_instance
from pytest_windtunnel.running.triggerer import DEFAULT_TRIGGER_TIMEOUT, run_trigger

__all__ = [
    "DEFAULT_TRIGGER_TIMEOUT",
    "DagRunDriveError",
    "TaskResolutionError",
    "TriggerExecutionError",
    "execute_dag_run",
    "ordered_task_instances",
    "run_task_instance",
    "run_trigger",
]
