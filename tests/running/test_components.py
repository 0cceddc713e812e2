from datetime import timedelta

import pytest
from airflow.exceptions import AirflowClusterPolicyViolation
from airflow.executors.local_executor import LocalExecutor
from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin
from airflow.secrets import BaseSecretsBackend
from airflow.task.priority_strategy import PriorityWeightStrategy
from airflow.timetables.simple import NullTimetable
from running.kit import BashOperator, boom, new_dag, step, variable_or

from pytest_windtunnel.compat import processor, registries

# Each test that has this runs twice, and the second time sees whether the first has left anything behind.
twice = pytest.mark.parametrize("turn", [1, 2])


class Recorder:
    def __init__(self):
        self.events = []

    @hookimpl
    def on_dag_run_running(self, dag_run):
        self.events.append("run started")

    @hookimpl
    def on_task_instance_success(self, task_instance):
        self.events.append(f"{task_instance.task_id} succeeded")

    @hookimpl
    def on_task_instance_failed(self, task_instance):
        self.events.append(f"{task_instance.task_id} failed")

    @hookimpl
    def on_dag_run_failed(self, dag_run):
        self.events.append("run failed")


class Never(NullTimetable):
    pass


class Seven(PriorityWeightStrategy):
    def get_weight(self, ti):
        return 7


class Vault(BaseSecretsBackend):
    def get_variable(self, key, **_):
        return {"region": "from the vault", "zone": "from the vault"}.get(key)


def shout(text):
    return text.upper()


def pipeline():
    with new_dag() as dag:
        step("extract") >> step("load", boom)
    return dag


@twice
def test_a_listener_hears_of_the_run_and_its_tasks(airflow_components, run_dag, turn):
    assert not any(manager.has_listeners for manager in registries.listener_managers())
    recorder = airflow_components.listener(Recorder)

    run_dag(pipeline())

    assert recorder.events == ["run started", "extract succeeded", "load failed", "run failed"]


def test_a_listener_that_could_never_be_called_is_refused(airflow_components):
    class Misspelt:
        @hookimpl
        def on_task_success(self): ...

    with pytest.raises(ValueError, match="no hook on_task_success"):
        airflow_components.listener(Misspelt)
    with pytest.raises(ValueError, match="listens to nothing"):
        airflow_components.listener(object())


def test_a_listener_of_runs_is_guarded(airflow_components, run_dag):
    import socket

    class Caller:
        @hookimpl
        def on_dag_run_failed(self):
            socket.create_connection(("127.0.0.2", 9))

    airflow_components.listener(Caller)
    with pytest.raises(pytest.fail.Exception, match="A listener of Dag 'under_test' tried to reach"):
        run_dag(pipeline())


@twice
def test_a_plugin_gives_its_macros_and_listeners(airflow_components, run_dag, turn):
    recorder = Recorder()
    with new_dag() as dag:
        BashOperator(task_id="say", bash_command="{{ macros.shop.shout('hi') }}")
    assert "shop" in str(run_dag(dag, only=[])["say"].error)

    airflow_components.plugin(
        type("Shop", (AirflowPlugin,), {"name": "shop", "macros": [shout], "listeners": [recorder]})
    )

    assert run_dag(dag, only=[])["say"].rendered["bash_command"] == "HI"
    assert recorder.events == ["run started", "say succeeded"]


@twice
def test_a_timetable_can_be_serialized_once_it_is_registered(airflow_components, turn):
    dag = new_dag(schedule=Never())
    with pytest.raises(Exception, match="not registered"):
        processor.serialize(dag)

    airflow_components.timetable(Never)

    assert type(processor.deserialize(processor.serialize(dag)).timetable) is Never


def test_a_weight_strategy_sets_the_priority(airflow_components, dag_maker):
    airflow_components.priority_weight_strategy(Seven)
    with dag_maker():
        step("load", weight_rule=Seven())

    assert dag_maker.run()["load"].ti.priority_weight == 7


SHARED = pipeline()


@twice
def test_a_policy_applies_once_and_for_one_test(airflow_components, run_dag, turn):
    def more_retries(task):
        task.retries += 1
        task.retry_delay = timedelta(0)

    def to_the_fast_queue(task_instance):
        task_instance.queue = "fast"

    airflow_components.policy(task_policy=more_retries, task_instance_mutation_hook=to_the_fast_queue)
    run_dag(SHARED)

    load = run_dag(SHARED)["load"]

    assert (load.tries, load.ti.queue) == (2, "fast")


def test_a_policy_refuses_a_dag_of_dag_maker(airflow_components, dag_maker):
    def needs_tags(dag):
        if not dag.tags:
            raise AirflowClusterPolicyViolation("no tags")

    airflow_components.policy(dag_policy=needs_tags)

    with pytest.raises(AirflowClusterPolicyViolation, match="no tags"), dag_maker():
        step("load")
    with pytest.raises(TypeError, match=r"one or more of .*dag_policy.*not dag_polcy"):
        airflow_components.policy(dag_polcy=needs_tags)


@pytest.mark.parametrize(("first", "region"), [(True, "from the vault"), (False, "eu")])
def test_a_secrets_backend_is_asked_first_or_last(airflow_components, run_dag, monkeypatch, first, region):
    monkeypatch.setenv("AIRFLOW_VAR_REGION", "eu")
    with new_dag() as dag:
        step("read", lambda: [variable_or("region", None), variable_or("zone", None)])
    assert run_dag(dag)["read"].xcom == ["eu", None]

    airflow_components.secrets_backend(Vault, first=first)

    assert run_dag(dag)["read"].xcom == [region, "from the vault"]
    assert variable_or("region", None) == region


@twice
def test_an_executor_is_known_by_its_alias(airflow_components, run_dag, turn):
    started = []

    class Counting(LocalExecutor):
        def start(self):
            started.append(1)
            super().start()

    with new_dag() as dag:
        step("load")
    with pytest.raises(ValueError, match="'counting' cannot be loaded"):
        run_dag(dag, executor="counting")

    assert airflow_components.executor(Counting, alias="counting") == "counting"

    assert run_dag(dag, executor="counting")
    assert started == [1]
