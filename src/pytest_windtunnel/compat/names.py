"""Each name of Airflow's that moved between versions or is private, once: `names.DAG`.

A name is imported when it is first read, so importing this module imports no Airflow. One that the installed
version lacks is None.
"""

from __future__ import annotations

import importlib
import pkgutil
import warnings
from typing import Any

from pytest_windtunnel.compat.version import AIRFLOW

# For each name, where it stands from which version on.
PLACES: dict[str, dict[str, str | None]] = {
    # Settings and plugins.
    "conf": {"2.10": "airflow.configuration:conf"},
    "settings": {"2.10": "airflow.settings"},
    "package": {"2.10": "airflow"},
    "configuration": {"2.10": "airflow.configuration"},
    "logging_config": {"2.10": "airflow.logging_config"},
    "crypto": {"2.10": "airflow.models.crypto"},
    "plugins_manager": {"2.10": "airflow.plugins_manager"},
    # What Dag files are made of.
    "DAG": {"2.10": "airflow.models.dag:DAG", "3.0": "airflow.sdk:DAG"},
    "TaskGroup": {"2.10": "airflow.utils.task_group:TaskGroup", "3.0": "airflow.sdk:TaskGroup"},
    "BaseOperator": {"2.10": "airflow.models.baseoperator:BaseOperator", "3.0": "airflow.sdk:BaseOperator"},
    "MappedOperator": {
        "2.10": "airflow.models.mappedoperator:MappedOperator",
        "3.0": "airflow.sdk.definitions.mappedoperator:MappedOperator",
    },
    "XComArg": {"2.10": "airflow.models.xcom_arg:XComArg", "3.0": "airflow.sdk:XComArg"},
    "EmptyOperator": {
        "2.10": "airflow.operators.empty:EmptyOperator",
        "3.0": "airflow.providers.standard.operators.empty:EmptyOperator",
    },
    "BaseSensorOperator": {
        "2.10": "airflow.sensors.base:BaseSensorOperator",
        "3.0": "airflow.sdk.bases.sensor:BaseSensorOperator",
    },
    "PokeReturnValue": {
        "2.10": "airflow.sensors.base:PokeReturnValue",
        "3.0": "airflow.sdk.bases.sensor:PokeReturnValue",
    },
    "Param": {"2.10": "airflow.models.param:Param", "3.0": "airflow.sdk.definitions.param:Param"},
    "ParamsDict": {
        "2.10": "airflow.models.param:ParamsDict",
        "3.0": "airflow.sdk.definitions.param:ParamsDict",
    },
    "parsing_context": {
        "2.10": "airflow.utils.dag_parsing_context:_airflow_parsing_context_manager",
        "3.0": "airflow.sdk.definitions._internal.dag_parsing_context:_airflow_parsing_context_manager",
    },
    "cron_presets": {"2.10": "airflow.utils.dates:cron_presets"},
    # Variables and Connections.
    "Variable": {"2.10": "airflow.models:Variable", "3.0": "airflow.sdk:Variable"},
    "EnvironmentBackend": {"2.10": "airflow.secrets.environment_variables:EnvironmentVariablesBackend"},
    "MetastoreBackend": {"2.10": "airflow.secrets.metastore:MetastoreBackend"},
    # The Dag processor.
    "DagBag": {"2.10": "airflow.models.dagbag:DagBag", "3.2": "airflow.dag_processing.dagbag:DagBag"},
    "FileLoadStat": {
        "2.10": "airflow.models.dagbag:FileLoadStat",
        "3.2": "airflow.dag_processing.dagbag:FileLoadStat",
    },
    "python_importer": {"3.2": "airflow.dag_processing.importers.python_importer"},
    "check_dag_file_stability": {
        "3.2": "airflow.utils.dag_version_inflation_checker:check_dag_file_stability"
    },
    "file_utils": {"2.10": "airflow.utils.file"},
    "find_imported_modules": {"2.10": "airflow.utils.file:_find_imported_modules"},
    "DagSerialization": {
        "2.10": "airflow.serialization.serialized_objects:SerializedDAG",
        "3.2": "airflow.serialization.serialized_objects:DagSerialization",
    },
    "version_hash": {"3.0": "airflow.models.serialized_dag:SerializedDagModel.hash"},
    # A running task, and its line to the supervisor.
    "Context": {"3.0": "airflow.sdk.definitions.context:Context"},
    "KNOWN_CONTEXT_KEYS": {"2.10": "airflow.utils.context:KNOWN_CONTEXT_KEYS", "3.0": None},
    "RuntimeTaskInstance": {"3.0": "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance"},
    "RuntimeDagRun": {"3.0": "airflow.sdk.api.datamodels._generated:DagRun"},
    # The module in which a task's context looks `integrate_macros_plugins` up.
    "macro_integrator": {
        "2.10": "airflow.models.taskinstance",
        "3.0": "airflow.plugins_manager",
        "3.2": "airflow.sdk.plugins_manager",
    },
    "macros": {"2.10": "airflow.macros", "3.0": "airflow.sdk.execution_time.macros"},
    "provide_session": {"2.10": "airflow.utils.session:provide_session"},
    "virtualenv_utils": {
        "2.10": "airflow.utils.python_virtualenv",
        "3.0": "airflow.providers.standard.utils.python_virtualenv",
    },
    "comms": {"3.0": "airflow.sdk.execution_time.comms"},
    "new_encoder": {"3.0": "airflow.sdk.execution_time.comms:_new_encoder"},
    "execution_context": {"3.0": "airflow.sdk.execution_time.context"},
    "task_runner": {"3.0": "airflow.sdk.execution_time.task_runner"},
    "block_orm_access": {"3.0": "airflow.sdk.execution_time.supervisor:block_orm_access"},
    "AirflowRuntimeError": {"3.0": "airflow.sdk.exceptions:AirflowRuntimeError"},
    "ErrorType": {"3.0": "airflow.sdk.exceptions:ErrorType"},
    "supervisor": {"3.0": "airflow.sdk.execution_time.supervisor"},
    "ServerDagRun": {"3.0": "airflow.api_fastapi.execution_api.datamodels.taskinstance:DagRun"},
    "get_current_context": {
        "2.10": "airflow.operators.python:get_current_context",
        "3.0": "airflow.sdk:get_current_context",
    },
    "LazyXComSequence": {
        "2.10": "airflow.models.xcom:LazyXComSelectSequence",
        "3.0": "airflow.sdk.execution_time.lazy_sequence:LazyXComSequence",
    },
    "msgpack_hook": {"3.0": "airflow.sdk.execution_time.comms:_msgpack_enc_hook"},
    "BlockedDBSession": {"3.0": "airflow.sdk.execution_time.supervisor:BlockedDBSession"},
    "to_dag_processor": {"3.0": "airflow.dag_processing.processor:ToManager"},
    "to_triggerer": {"3.0": "airflow.jobs.triggerer_job_runner:ToTriggerSupervisor"},
    "TriggerEvent": {"2.10": "airflow.triggers.base:TriggerEvent"},
    "AirflowSkipException": {
        "2.10": "airflow.exceptions:AirflowSkipException",
        "3.2": "airflow.sdk.exceptions:AirflowSkipException",
    },
    "SdkConnection": {"3.0": "airflow.sdk:Connection"},
    "AirflowTaskTimeout": {
        "2.10": "airflow.exceptions:AirflowTaskTimeout",
        "3.2": "airflow.sdk.exceptions:AirflowTaskTimeout",
    },
    "coerce_to_core_timetable": {"3.2": "airflow.serialization.encoders:coerce_to_core_timetable"},
    "decode_trigger_argument": {"3.3": "airflow.serialization.decoders:smart_decode_trigger_kwargs"},
    # The metadata database.
    "initdb": {"2.10": "airflow.utils.db:initdb"},
    "import_all_models": {"2.10": "airflow.models:import_all_models"},
    "user_models": {"2.10": "airflow.providers.fab.auth_manager.models", "3.0": None},
    "Base": {"2.10": "airflow.models.base:Base"},
    "AssetModel": {"2.10": "airflow.models.dataset:DatasetModel", "3.0": "airflow.models.asset:AssetModel"},
    "AssetAliasModel": {
        "2.10": "airflow.models.dataset:DatasetAliasModel",
        "3.0": "airflow.models.asset:AssetAliasModel",
    },
    "DagOwnerAttributes": {"2.10": "airflow.models.dag:DagOwnerAttributes"},
    "DagTag": {"2.10": "airflow.models.dag:DagTag"},
    "AssetActive": {"3.0": "airflow.models.asset:AssetActive"},
    "AssetDagRunQueue": {
        "2.10": "airflow.models.dataset:DatasetDagRunQueue",
        "3.0": "airflow.models.asset:AssetDagRunQueue",
    },
    "AssetEvent": {"2.10": "airflow.models.dataset:DatasetEvent", "3.0": "airflow.models.asset:AssetEvent"},
    "ConnectionModel": {"2.10": "airflow.models.connection:Connection"},
    "DagBundleModel": {"3.0": "airflow.models.dagbundle:DagBundleModel"},
    "DagCode": {"2.10": "airflow.models.dagcode:DagCode"},
    "DagModel": {"2.10": "airflow.models.dag:DagModel"},
    "DagRun": {"2.10": "airflow.models.dagrun:DagRun"},
    "Pool": {"2.10": "airflow.models.pool:Pool"},
    "SerializedDagModel": {"2.10": "airflow.models.serialized_dag:SerializedDagModel"},
    "TaskInstance": {"2.10": "airflow.models.taskinstance:TaskInstance"},
    "TaskMap": {"2.10": "airflow.models.taskmap:TaskMap"},
    "TaskReschedule": {"2.10": "airflow.models.taskreschedule:TaskReschedule"},
    "Trigger": {"2.10": "airflow.models.trigger:Trigger"},
    "XComModel": {"2.10": "airflow.models.xcom:BaseXCom", "3.0": "airflow.models.xcom:XComModel"},
    "VariableModel": {"2.10": "airflow.models.variable:Variable"},
    # The scheduler.
    "SerializedDAG": {
        "2.10": "airflow.serialization.serialized_objects:SerializedDAG",
        "3.2": "airflow.serialization.definitions.dag:SerializedDAG",
    },
    "LazyDeserializedDAG": {"3.0": "airflow.serialization.serialized_objects:LazyDeserializedDAG"},
    "ExecuteTask": {"3.0": "airflow.executors.workloads:ExecuteTask"},
    "DagRunInfo": {"2.10": "airflow.timetables.base:DagRunInfo"},
    "DataInterval": {"2.10": "airflow.timetables.base:DataInterval"},
    "infer_automated_data_interval": {"3.1": "airflow.models.dag:infer_automated_data_interval"},
    "infer_interval_method": {"2.10": "airflow.models.dag:DAG.infer_automated_data_interval", "3.1": None},
    "Timetable": {"2.10": "airflow.timetables.base:Timetable"},
    "time_out_inputs": {
        "3.3": "airflow.jobs.scheduler_job_runner:SchedulerJobRunner.check_awaiting_input_timeouts"
    },
    "DagRunType": {"2.10": "airflow.utils.types:DagRunType"},
    "DagRunTriggeredByType": {"3.0": "airflow.utils.types:DagRunTriggeredByType"},
    "DepContext": {"2.10": "airflow.ti_deps.dep_context:DepContext"},
    "DagRunState": {"2.10": "airflow.utils.state:DagRunState"},
    "State": {"2.10": "airflow.utils.state:State"},
    "TaskInstanceState": {"2.10": "airflow.utils.state:TaskInstanceState"},
    "timezone": {"2.10": "airflow.utils.timezone", "3.1": "airflow._shared.timezones.timezone"},
    # Logs and metrics. From 3.1 the task SDK has a copy of its own of each.
    "metrics_registry": {"3.3": "airflow._shared.observability.metrics.stats:_get_registry"},
    "sdk_metrics_registry": {"3.3": "airflow.sdk._shared.observability.metrics.stats:_get_registry"},
    "secrets_masker": {
        "2.10": "airflow.utils.log.secrets_masker:_secrets_masker",
        "3.0": "airflow.sdk.execution_time.secrets_masker:_secrets_masker",
        "3.1": "airflow._shared.secrets_masker:_secrets_masker",
    },
    "sdk_secrets_masker": {"3.1": "airflow.sdk._shared.secrets_masker:_secrets_masker"},
    "logger_levels": {"3.1": "airflow._shared.logging.structlog:PER_LOGGER_LEVELS"},
    "sdk_logger_levels": {"3.1": "airflow.sdk._shared.logging.structlog:PER_LOGGER_LEVELS"},
}


def place_of(name: str) -> str | None:
    reached = [place for since, place in PLACES[name].items() if tuple(map(int, since.split("."))) <= AIRFLOW]
    return reached[-1] if reached else None


def load(*wanted: str) -> None:
    """Import these now, and not when they are first read."""
    for name in wanted:
        __getattr__(name)


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(name)
    place = place_of(name)
    # First and whole: the sandbox reacts to this import by using these very names.
    importlib.import_module("airflow")
    # Airflow's warnings about its own imports are not the caller's, even under `-W error`.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # With the colon, `resolve_name` does not hide an import error behind a missing attribute.
        found = globals()[name] = place and pkgutil.resolve_name(place if ":" in place else f"{place}:")
    return found
