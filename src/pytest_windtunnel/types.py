"""The fixtures' types, for annotations. Importing them imports no Airflow."""

from typing import Any, TypeAlias

from pytest_windtunnel.parsing.records import CorpusDag, CorpusDagFileStat, CorpusTask, DagCorpus
from pytest_windtunnel.running.capture import StructlogCapture
from pytest_windtunnel.running.companions import CreateDummyDag, CreateTaskInstance
from pytest_windtunnel.running.config import AirflowConfigure
from pytest_windtunnel.running.dag_runner import RunDag
from pytest_windtunnel.running.maker import DagMaker
from pytest_windtunnel.running.seeding import AirflowConnections, AirflowVariables
from pytest_windtunnel.running.standalone import (
    RenderTask,
    RunTask,
    TaskContext,
    TaskContextHandle,
    TaskRunResult,
)
from pytest_windtunnel.running.unset import UNSET, UnsetType

# Airflow's own objects, whose classes differ from version to version.
SerializedDag: TypeAlias = Any
DagModelRow: TypeAlias = Any
SchedulerTimetable: TypeAlias = Any

__all__ = [
    "UNSET",
    "AirflowConfigure",
    "AirflowConnections",
    "AirflowVariables",
    "CorpusDag",
    "CorpusDagFileStat",
    "CorpusTask",
    "CreateDummyDag",
    "CreateTaskInstance",
    "DagCorpus",
    "DagMaker",
    "DagModelRow",
    "RenderTask",
    "RunDag",
    "RunTask",
    "SchedulerTimetable",
    "SerializedDag",
    "StructlogCapture",
    "TaskContext",
    "TaskContextHandle",
    "TaskRunResult",
    "UnsetType",
]
