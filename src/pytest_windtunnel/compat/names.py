"""Each name of Airflow's that moved between versions or is private, once.

- `names.DAG` is the object. It is imported when it is first read, so importing this module imports no Airflow.
- `names.spelling("run_callbacks")` is a name as text, for code that patches it or recognises a class by it.
- `names.read(task, "init_kwargs")` and `names.write(...)` reach a private attribute of an object.

Each raises `MissingNameError` if the name is not where the tables say. A name that the tables do not promise for the
installed version is None. `tests/compat/test_names.py` looks every name up on each Airflow that we support.
"""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from types import ModuleType
from typing import Any

from pytest_windtunnel.compat.version import AIRFLOW, IS_UNTESTED, UNTESTED_NOTE, VERSION
from pytest_windtunnel.errors import MissingNameError

# For each name, where it stands from which version on: `module`, or `module:path.of.attributes`.
PLACES: dict[str, dict[str, str | None]] = {
    # Settings and plugins.
    "conf": {"2.10": "airflow.configuration:conf"},
    "settings": {"2.10": "airflow.settings"},
    "package": {"2.10": "airflow"},
    "configuration": {"2.10": "airflow.configuration"},
    "logging_config": {"2.10": "airflow.logging_config"},
    "crypto": {"2.10": "airflow.models.crypto"},
    "fernet": {"2.10": "airflow.models.crypto:_fernet", "3.2": None},
    "get_fernet": {"3.2": "airflow.models.crypto:get_fernet"},
    "sdk_get_fernet": {"3.2": "airflow.sdk.crypto:get_fernet"},
    "sdk_configuration": {"3.2": "airflow.sdk.configuration"},
    "plugins_manager": {"2.10": "airflow.plugins_manager"},
    "loaded_plugins": {"3.2": "airflow.plugins_manager:_get_plugins"},
    "listener_specs": {"2.10": "airflow.listeners.spec"},
    "shared_listener_specs": {"3.2": "airflow._shared.listeners.spec"},
    "policies": {"2.10": "airflow.policies"},
    "sdk_loaded_plugins": {"3.2": "airflow.sdk.plugins_manager:_get_plugins"},
    "get_listener_manager": {"2.10": "airflow.listeners.listener:get_listener_manager"},
    "sdk_get_listener_manager": {"3.2": "airflow.sdk.listener:get_listener_manager"},
    "make_policy_plugin": {"2.10": "airflow.policies:make_plugin_from_local_settings"},
    "ProvidersManager": {"2.10": "airflow.providers_manager:ProvidersManager"},
    "xcom_backends": {"2.10": "airflow.models.xcom", "3.0": "airflow.sdk.execution_time.xcom"},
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
    "TaskDecorator": {
        "2.10": "airflow.decorators.base:_TaskDecorator",
        "3.0": "airflow.sdk.bases.decorator:_TaskDecorator",
    },
    "AliasCondition": {"2.10": "airflow.datasets:_DatasetAliasCondition", "3.0": None},
    "get_expand_input": {
        "2.10": "airflow.models.mappedoperator:MappedOperator._get_specified_expand_input",
        "3.0": "airflow.sdk.definitions.mappedoperator:MappedOperator._get_specified_expand_input",
    },
    "render_fields": {
        "2.10": "airflow.models.baseoperator:BaseOperator._do_render_template_fields",
        "3.0": "airflow.sdk:BaseOperator._do_render_template_fields",
    },
    "render_nested_fields": {
        "2.10": "airflow.models.baseoperator:BaseOperator._render_nested_template_fields",
        "3.0": "airflow.sdk:BaseOperator._render_nested_template_fields",
    },
    "render_one_template": {
        "2.10": "airflow.models.baseoperator:BaseOperator._render",
        "3.0": "airflow.sdk:BaseOperator._render",
    },
    "dates_to_wait_for": {
        "2.10": "airflow.sensors.external_task:ExternalTaskSensor._get_dttm_filter",
        "3.0": "airflow.providers.standard.sensors.external_task:ExternalTaskSensor._get_dttm_filter",
    },
    "run_in_other_python": {
        "3.0": "airflow.providers.standard.operators.python:"
        "_BasePythonVirtualenvOperator._execute_python_callable_in_subprocess"
    },
    "BaseNotifier": {
        "2.10": "airflow.notifications.basenotifier:BaseNotifier",
        "3.0": "airflow.sdk.bases.notifier:BaseNotifier",
    },
    "update_notifiers_context": {
        "2.10": "airflow.notifications.basenotifier:BaseNotifier._update_context",
        "3.0": "airflow.sdk.bases.notifier:BaseNotifier._update_context",
    },
    "PlainXComArg": {
        "2.10": "airflow.models.xcom_arg:PlainXComArg",
        "3.0": "airflow.sdk.definitions.xcom_arg:PlainXComArg",
    },
    "PythonOperator": {
        "2.10": "airflow.operators.python:PythonOperator",
        "3.0": "airflow.providers.standard.operators.python:PythonOperator",
    },
    "PythonTask": {
        "2.10": "airflow.decorators.python:_PythonDecoratedOperator",
        "3.0": "airflow.providers.standard.decorators.python:_PythonDecoratedOperator",
    },
    "BashTask": {
        "2.10": "airflow.decorators.bash:_BashDecoratedOperator",
        "3.0": "airflow.providers.standard.decorators.bash:_BashDecoratedOperator",
    },
    "AssetTask": {"3.0": "airflow.sdk.definitions.asset.decorators:_AssetMainOperator"},
    "OtherPythonOperator": {
        "2.10": "airflow.operators.python:_BasePythonVirtualenvOperator",
        "3.0": "airflow.providers.standard.operators.python:_BasePythonVirtualenvOperator",
    },
    "virtualenv_context_keys": {
        "2.10": "airflow.operators.python:PythonVirtualenvOperator._iter_serializable_context_keys",
        "3.0": "airflow.providers.standard.operators.python:"
        "PythonVirtualenvOperator._iter_serializable_context_keys",
    },
    "DockerTask": {"2.10": "airflow.providers.docker.decorators.docker:_DockerDecoratedOperator"},
    "KubernetesTask": {
        "2.10": "airflow.providers.cncf.kubernetes.decorators.kubernetes:_KubernetesDecoratedOperator"
    },
    "KubernetesCommandTask": {
        "2.10": "airflow.providers.cncf.kubernetes.decorators.kubernetes_cmd:_KubernetesCmdDecoratedOperator"
    },
    "SqlTask": {"2.11": "airflow.providers.common.sql.decorators.sql:_SQLDecoratedOperator"},
    "set_pods_name": {
        "2.10": "airflow.providers.cncf.kubernetes.operators.pod:KubernetesPodOperator._set_name"
    },
    "pods_own_namespace": {
        "2.10": "airflow.providers.cncf.kubernetes.operators.pod:KubernetesPodOperator._incluster_namespace"
    },
    "sql_operators_hook": {"2.10": "airflow.providers.common.sql.operators.sql:BaseSQLOperator._hook"},
    "sql_sensors_hook": {"2.10": "airflow.providers.common.sql.sensors.sql:SqlSensor._get_hook"},
    "enclosing_loop": {"3.4": "airflow.sdk.definitions._internal.loop:get_enclosing_loop"},
    # Variables and Connections.
    "normalize_conn_type": {"2.10": "airflow.models.connection:Connection._normalize_conn_type"},
    "get_variable": {"3.0": "airflow.sdk.execution_time.context:_get_variable"},
    "get_connection": {"3.0": "airflow.sdk.execution_time.context:_get_connection"},
    "get_variable_keys": {"3.3": "airflow.sdk.execution_time.context:_get_variable_keys"},
    "Variable": {"2.10": "airflow.models:Variable", "3.0": "airflow.sdk:Variable"},
    "VariableAccessor": {
        "2.10": "airflow.utils.context:VariableAccessor",
        "3.0": "airflow.sdk.execution_time.context:VariableAccessor",
    },
    "ConnectionAccessor": {
        "2.10": "airflow.utils.context:ConnectionAccessor",
        "3.0": "airflow.sdk.execution_time.context:ConnectionAccessor",
    },
    "EnvironmentBackend": {"2.10": "airflow.secrets.environment_variables:EnvironmentVariablesBackend"},
    "MetastoreBackend": {"2.10": "airflow.secrets.metastore:MetastoreBackend"},
    # The Dag processor.
    "DagBag": {"2.10": "airflow.models.dagbag:DagBag", "3.2": "airflow.dag_processing.dagbag:DagBag"},
    "FileLoadStat": {
        "2.10": "airflow.models.dagbag:FileLoadStat",
        "3.2": "airflow.dag_processing.dagbag:FileLoadStat",
    },
    "python_importer": {
        "3.2": "airflow.dag_processing.importers.python_importer",
        "3.4": "airflow.sdk.importers.python_importer",
    },
    "SourceLoader": {"3.4": "airflow.sdk.importers.python_importer:_DefinitionSourceLoader"},
    "importer_registry": {"3.4": "airflow.sdk.importers:get_importer_registry"},
    "DagImportError": {"3.4": "airflow.sdk.importers:DagImportError"},
    "is_coordinator_importer": {"3.4": "airflow.dag_processing.importer_routing:is_coordinator_importer"},
    "DagBundlesManager": {"3.0": "airflow.dag_processing.bundles.manager:DagBundlesManager"},
    "LocalDagBundle": {"3.0": "airflow.dag_processing.bundles.local:LocalDagBundle"},
    "add_to_bag": {"3.4": "airflow.dag_processing.dagbag:DagBag._add_to_bag"},
    "process_definition": {"3.4": "airflow.dag_processing.dagbag:DagBag._process_definition"},
    "team_of_bundle": {"3.4": "airflow.dag_processing.dagbag:_get_bundle_team_name"},
    "reject_other_teams_classes": {
        "3.4": "airflow.dag_processing.collection:_reject_other_teams_plugin_classes"
    },
    "check_backend_supports_loops": {
        "3.4": "airflow.sdk.execution_time.task_runner:check_xcom_backend_supports_loops"
    },
    "check_dag_file_stability": {
        "3.2": "airflow.utils.dag_version_inflation_checker:check_dag_file_stability"
    },
    "list_py_file_paths": {"2.10": "airflow.utils.file:list_py_file_paths", "3.4": None},
    "might_contain_dag": {"2.10": "airflow.utils.file:might_contain_dag", "3.4": None},
    "find_enclosing_file": {"3.4": "airflow.utils.file:find_enclosing_file"},
    "open_maybe_zipped": {"2.10": "airflow.utils.file:open_maybe_zipped"},
    "correct_maybe_zipped": {"2.10": "airflow.utils.file:correct_maybe_zipped"},
    "find_imported_modules": {"2.10": "airflow.utils.file:_find_imported_modules"},
    "DagSerialization": {
        "2.10": "airflow.serialization.serialized_objects:SerializedDAG",
        "3.2": "airflow.serialization.serialized_objects:DagSerialization",
    },
    "loads_operator_links": {
        "2.10": "airflow.serialization.serialized_objects:SerializedDAG._load_operator_extra_links",
        "3.2": "airflow.serialization.serialized_objects:DagSerialization._load_operator_extra_links",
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
    "sdk_models": {"3.0": "airflow.sdk.api.datamodels._generated"},
    "send_failure_email": {
        "2.10": "airflow.models.taskinstance:TaskInstance.email_alert",
        "3.0": "airflow.sdk.execution_time.task_runner:_send_task_error_email",
        "3.2": "airflow.sdk.execution_time.task_runner:_send_error_email_notification",
    },
    "call_operator": {
        "2.10": "airflow.models.taskinstance:ExecutionCallableRunner",
        "3.0": "airflow.sdk.execution_time.task_runner:_execute_task",
    },
    "run_callbacks": {
        "2.10": "airflow.models.taskinstance:_run_finished_callback",
        "3.0": "airflow.sdk.execution_time.task_runner:_run_task_state_change_callbacks",
    },
    "allow_deserialization": {
        "3.3": "airflow.sdk.execution_time.task_runner:_register_deserialization_allowed_classes"
    },
    "InProcessSupervisor": {"3.0": "airflow.sdk.execution_time.supervisor:InProcessTestSupervisor"},
    "ActivitySubprocess": {"3.0": "airflow.sdk.execution_time.supervisor:ActivitySubprocess"},
    "set_supervisor_comms": {"3.0": "airflow.sdk.execution_time.supervisor:set_supervisor_comms"},
    "handle_request": {
        "3.0": "airflow.sdk.execution_time.supervisor:InProcessTestSupervisor._handle_request"
    },
    "open_subprocess_socket": {
        "3.1": "airflow.sdk.execution_time.supervisor:InProcessTestSupervisor._setup_subprocess_socket"
    },
    "XComCoordinate": {"3.4": "airflow.sdk.bases.xcom:XComCoordinate"},
    "store_xcom": {"3.4": "airflow.sdk.bases.xcom:BaseXCom._store"},
    "load_xcom": {"3.4": "airflow.sdk.bases.xcom:BaseXCom._load"},
    "sensors": {"2.10": "airflow.sensors.base", "3.0": "airflow.sdk.bases.sensor"},
    # The module that sleeps until a triggered run has ended.
    "run_waiter": {
        "2.10": "airflow.operators.trigger_dagrun",
        "3.0": "airflow.sdk.execution_time.task_runner",
    },
    "task_instance_module": {"2.10": "airflow.models.taskinstance", "3.0": None},
    "set_current_context": {
        "2.10": "airflow.models.taskinstance:set_current_context",
        "3.0": "airflow.sdk.execution_time.task_runner:set_current_context",
    },
    "run_raw_task": {"2.10": "airflow.models.taskinstance:TaskInstance._run_raw_task", "3.0": None},
    "run_execute_callback": {
        "2.10": "airflow.models.taskinstance:TaskInstance._run_execute_callback",
        "3.0": None,
    },
    "store_rendered_fields": {"2.10": "airflow.models.taskinstance:_update_rtif", "3.0": None},
    "task_sessions": {"2.10": "airflow.utils.task_instance_session", "3.0": None},
    "current_task_session": {
        "2.10": "airflow.utils.task_instance_session:__current_task_instance_session",
        "3.0": None,
    },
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
    # Executors.
    "BaseExecutor": {"2.10": "airflow.executors.base_executor:BaseExecutor"},
    "executor_loader": {"2.10": "airflow.executors.executor_loader"},
    "UnknownExecutorException": {"2.10": "airflow.exceptions:UnknownExecutorException"},
    "wait_for_worker": {
        "3.0": "airflow.sdk.execution_time.supervisor:ActivitySubprocess._service_subprocess"
    },
    "socket_patience": {"3.0": "airflow.sdk.execution_time.supervisor:SOCKET_CLEANUP_TIMEOUT"},
    "platforms_with_exec": {"3.3": "airflow.sdk.execution_time.supervisor:_FORK_EXEC_PLATFORMS"},
    # The REST API and the execution API.
    "create_api_app": {"2.10": "airflow.www.app:create_app", "3.0": "airflow.api_fastapi.app:create_app"},
    "api_routes": {"3.0": "airflow.api_fastapi.execution_api.routes"},
    "ApiClient": {"3.0": "airflow.sdk.api.client:Client"},
    "ServerResponseError": {"3.0": "airflow.sdk.api.client:ServerResponseError"},
    "httpx": {"3.0": "airflow.sdk.api.client:httpx", "3.4": "airflow.sdk.api.client:httpx2"},
    "SessionDep": {"3.0": "airflow.api_fastapi.common.db.common:SessionDep"},
    "AsyncSessionDep": {"3.0": "airflow.api_fastapi.common.db.common:AsyncSessionDep"},
    "dag_bag_from_app": {"3.0": "airflow.api_fastapi.common.dagbag:dag_bag_from_app"},
    "DBDagBag": {"3.1": "airflow.models.dagbag:DBDagBag"},
    # The metadata database.
    "create_session": {"2.10": "airflow.utils.session:create_session"},
    "models_schema": {"2.10": "airflow.models.base:SQL_ALCHEMY_SCHEMA"},
    "DynamicRegion": {"3.4": "airflow.models.dynamic_region:DynamicRegion"},
    "NO_REGION": {"3.4": "airflow.models.dynamic_region:SENTINEL_REGION_ID"},
    "CoordinateResolver": {"3.4": "airflow.models.task_coordinates:TaskCoordinateResolver"},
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
    "dag_permissions": {
        "2.10": "airflow.security.permissions:RESOURCE_DETAILS_MAP",
        "3.0": "airflow.providers.fab.www.security.permissions:RESOURCE_DETAILS_MAP",
    },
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
    "TaskMap": {"2.10": "airflow.models.taskmap:TaskMap", "3.4": None},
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
    "time_restriction": {
        "2.10": "airflow.serialization.serialized_objects:SerializedDAG._time_restriction",
        "3.2": "airflow.serialization.definitions.dag:SerializedDAG._time_restriction",
    },
    "interval_timetables": {"2.10": "airflow.timetables.interval"},
    "trigger_timetables": {"2.10": "airflow.timetables.trigger"},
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
    "PrevDagrunDep": {"2.10": "airflow.ti_deps.deps.prev_dagrun_dep:PrevDagrunDep"},
    "DagRunState": {"2.10": "airflow.utils.state:DagRunState"},
    "State": {"2.10": "airflow.utils.state:State"},
    "TaskInstanceState": {"2.10": "airflow.utils.state:TaskInstanceState"},
    "timezone": {"2.10": "airflow.utils.timezone", "3.1": "airflow._shared.timezones.timezone"},
    "sdk_timezone": {"3.1": "airflow.sdk._shared.timezones.timezone"},
    "public_timezone": {"3.1": "airflow.sdk.timezone"},
    # Logs and metrics. From 3.1 the task SDK has a copy of its own of each.
    "logging_template": {"2.10": "airflow.config_templates.airflow_local_settings"},
    "FileTaskHandler": {"2.10": "airflow.utils.log.file_task_handler:FileTaskHandler"},
    "remote_logging": {"3.2": "airflow.logging_config:_ActiveLoggingConfig"},
    "sdk_remote_logging": {"3.2": "airflow.sdk.log:_ActiveLoggingConfig"},
    "metrics": {
        "2.10": "airflow.stats",
        "3.2": "airflow._shared.observability.metrics.stats",
    },
    "Sentry": {"2.10": "airflow.sentry:Sentry", "3.2": "airflow.sdk.execution_time.sentry:Sentry"},
    "IdleSentry": {
        "2.10": "airflow.sentry:DummySentry",
        "3.2": "airflow.sdk.execution_time.sentry.noop:NoopSentry",
    },
    "sdk_metrics": {"3.2": "airflow.sdk._shared.observability.metrics.stats"},
    "metrics_factory": {"3.3": "airflow._shared.observability.metrics.stats:_factory"},
    "metrics_backend": {"3.3": "airflow._shared.observability.metrics.stats:_backend"},
    "metrics_registry": {"3.3": "airflow._shared.observability.metrics.stats:_get_registry"},
    "sdk_metrics_registry": {"3.3": "airflow.sdk._shared.observability.metrics.stats:_get_registry"},
    "secrets_masker": {
        "2.10": "airflow.utils.log.secrets_masker:_secrets_masker",
        "3.0": "airflow.sdk.execution_time.secrets_masker:_secrets_masker",
        "3.1": "airflow._shared.secrets_masker:_secrets_masker",
    },
    "sdk_secrets_masker": {"3.1": "airflow.sdk._shared.secrets_masker:_secrets_masker"},
    "shared_logging": {"3.1": "airflow._shared.logging"},
    "sdk_shared_logging": {"3.1": "airflow.sdk._shared.logging"},
    "logger_levels": {"3.1": "airflow._shared.logging.structlog:PER_LOGGER_LEVELS"},
    "sdk_logger_levels": {"3.1": "airflow.sdk._shared.logging.structlog:PER_LOGGER_LEVELS"},
}

# The private attributes of objects, which their classes do not show: `module:Class.attribute`.
ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "init_kwargs": {
        "2.10": "airflow.models.baseoperator:BaseOperator._BaseOperator__init_kwargs",
        "3.0": "airflow.sdk.bases.operator:BaseOperator._BaseOperator__init_kwargs",
    },
    "operators_dag": {
        "2.10": "airflow.models.baseoperator:BaseOperator._dag",
        "3.0": "airflow.sdk.bases.operator:BaseOperator._dag",
    },
    "pre_execute_hook": {
        "2.10": "airflow.models.baseoperator:BaseOperator._pre_execute_hook",
        "3.0": "airflow.sdk.bases.operator:BaseOperator._pre_execute_hook",
    },
    "post_execute_hook": {
        "2.10": "airflow.models.baseoperator:BaseOperator._post_execute_hook",
        "3.0": "airflow.sdk.bases.operator:BaseOperator._post_execute_hook",
    },
    "expand_input_attr": {
        "2.10": "airflow.models.mappedoperator:MappedOperator._expand_input_attr",
        "3.0": "airflow.sdk.definitions.mappedoperator:MappedOperator._expand_input_attr",
    },
    "groups_expand_input": {
        "2.10": "airflow.utils.task_group:MappedTaskGroup._expand_input",
        "3.0": "airflow.sdk.definitions.taskgroup:MappedTaskGroup._expand_input",
    },
    "timetable_expression": {"2.10": "airflow.timetables.trigger:CronTriggerTimetable._expression"},
    "timetable_timezone": {"2.10": "airflow.timetables.trigger:CronTriggerTimetable._timezone"},
    "timetable_interval": {"2.10": "airflow.timetables.trigger:CronTriggerTimetable._interval"},
    "timetable_delta": {"2.10": "airflow.timetables.interval:DeltaDataIntervalTimetable._delta"},
    "timetable_timetables": {"3.0": "airflow.timetables.trigger:MultipleCronTriggerTimetable._timetables"},
    "key_of_mapped_argument": {
        "2.10": "airflow.models.expandinput:MappedArgument._key",
        "3.0": "airflow.sdk.definitions._internal.expandinput:MappedArgument._key",
    },
    "context_values": {"2.10": "airflow.utils.context:Context._context", "3.0": None},
    "context_from_server": {
        "3.0": "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance._ti_context_from_server"
    },
    "own_logger": {"2.10": "airflow.utils.log.logging_mixin:LoggingMixin._log"},
    "run_state_column": {"2.10": "airflow.models.dagrun:DagRun._state"},
    "default_options": {
        "2.10": "airflow.configuration:AirflowConfigParser._default_values",
    },
    "option_descriptions": {
        "2.10": "airflow.configuration:AirflowConfigParser.configuration_description",
        "3.2": "airflow.configuration:AirflowConfigParser._configuration_description",
    },
}

# TriggerDagRunOperator keeps its `deferrable` argument under this name in Airflow 2 and in early standard providers.
FORMER_DEFERRABLE = "_defer"
# From 3.1 this environment variable tells Airflow whether a process is a server or one of its clients.
PROCESS_CONTEXT = "_AIRFLOW_PROCESS_CONTEXT"


def place_of(name: str) -> str | None:
    """Where the tables put the name on the installed Airflow."""
    history = PLACES.get(name) or ATTRIBUTES[name]
    current = None
    for since, place in history.items():
        major, minor = since.split(".")
        if (int(major), int(minor)) <= AIRFLOW:
            current = place
    return current


def load(*wanted: str) -> None:
    """Import these now, and not when they are first read."""
    for name in wanted:
        __getattr__(name)


def if_loaded(name: str) -> Any:
    """The object if its module has been imported already, and else None."""
    place = place_of(name)
    if place is None:
        return None
    # A module that is gone is never imported, and only looking for it tells the two apart.
    if _module_name(place) in sys.modules or _may_have_moved(place):
        return __getattr__(name)
    return None


def missing(name: str) -> MissingNameError:
    """The error for a name that is not where the tables say."""
    return _missing(str(place_of(name)))


def spelling(name: str) -> str:
    """The last part of the name's place. It is empty if the installed version has no such name."""
    if name in PLACES:
        if_loaded(name)
    return _last_part(name)


def read(owner: object, name: str) -> Any:
    """The value of a private attribute or method of one of Airflow's objects."""
    try:
        return getattr(owner, _last_part(name))
    except AttributeError:
        raise missing(name) from None


def write(owner: object, name: str, value: object) -> None:
    """Set a private attribute. Setting one that is gone would do nothing, so it is read first."""
    read(owner, name)
    setattr(owner, _last_part(name), value)


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(name)
    if name not in globals():
        globals()[name] = _find(place_of(name))
    return globals()[name]


def _find(place: str | None) -> Any:
    # First and whole: the sandbox reacts to this import by using these very names.
    importlib.import_module("airflow")
    if place is None:
        return None
    # Airflow's warnings about its own imports are not the caller's, even under `-W error`.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found: Any = _import(place)
        _, _, path = place.partition(":")
        for attribute in filter(None, path.split(".")):
            if not hasattr(found, attribute):
                raise _missing(place)
            found = getattr(found, attribute)
    return found


def _import(place: str) -> ModuleType:
    module = _module_name(place)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise _missing(place) from None
        raise


def _module_name(place: str) -> str:
    module, _, _ = place.partition(":")
    return module


@functools.cache
def _last_part(name: str) -> str:
    place = place_of(name) or ""
    _, _, last = place.replace(":", ".").rpartition(".")
    return last


def _may_have_moved(place: str) -> bool:
    """Whether no test has seen this place on the installed Airflow, which must have it if nothing moved."""
    is_optional = place.startswith("airflow.providers.") and not place.startswith(
        "airflow.providers.standard."
    )
    return IS_UNTESTED and not is_optional


def _missing(place: str) -> MissingNameError:
    message = (
        f"pytest-windtunnel needs {place.replace(':', '.')}, which Airflow {VERSION} does not have here."
    )
    if IS_UNTESTED:
        return MissingNameError(f"{message} {UNTESTED_NOTE} Upgrade pytest-windtunnel.")
    return MissingNameError(f"{message} Upgrade pytest-windtunnel, or report this to it.")
