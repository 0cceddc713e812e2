"""The fixtures' types, for annotations. Importing them imports no Airflow."""

from typing import Any, TypeAlias

from pytest_windtunnel.config import AirflowConfigure
from pytest_windtunnel.parsing.records import CorpusDag, CorpusDagFileStat, CorpusTask, DagCorpus
from pytest_windtunnel.running.api_client import ApiClient, ApiReply
from pytest_windtunnel.running.companions import CreateDummyDag, CreateTaskInstance
from pytest_windtunnel.running.components import AirflowComponents
from pytest_windtunnel.running.dag_maker import DagMaker
from pytest_windtunnel.running.logs import StructlogCapture
from pytest_windtunnel.running.outcomes import TaskRunResult
from pytest_windtunnel.running.run_dag import Backfill, RunDag
from pytest_windtunnel.running.run_task import RenderTask, RunTask, TaskContext, TaskContextHandle
from pytest_windtunnel.running.runs import UNSET, UnsetType
from pytest_windtunnel.running.schedules import NextRuns, ScheduledRun
from pytest_windtunnel.running.seeding import AirflowConnections, AirflowVariables

# Airflow's own objects, whose classes differ from version to version.
SerializedDag: TypeAlias = Any
DagModelRow: TypeAlias = Any
SchedulerTimetable: TypeAlias = Any

__all__ = [
    "UNSET",
    "AirflowComponents",
    "AirflowConfigure",
    "AirflowConnections",
    "AirflowVariables",
    "ApiClient",
    "ApiReply",
    "Backfill",
    "CorpusDag",
    "CorpusDagFileStat",
    "CorpusTask",
    "CreateDummyDag",
    "CreateTaskInstance",
    "DagCorpus",
    "DagMaker",
    "DagModelRow",
    "NextRuns",
    "RenderTask",
    "RunDag",
    "RunTask",
    "ScheduledRun",
    "SchedulerTimetable",
    "SerializedDag",
    "StructlogCapture",
    "TaskContext",
    "TaskContextHandle",
    "TaskRunResult",
    "UnsetType",
]
