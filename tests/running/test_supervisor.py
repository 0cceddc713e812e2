"""The less travelled roads between a task and Airflow's database."""

import inspect
import sys
import time
from datetime import datetime, timedelta, timezone

import pytest
from airflow.models import DagRun
from running.kit import (
    Asset,
    DateTimeSensorAsync,
    ExternalTaskSensor,
    TriggerDagRunOperator,
    Variable,
    since,
    task,
)
from sqlalchemy import select

from pytest_windtunnel.matchers import TaskOutcome, failed, skipped, succeeded

DAY = datetime(2016, 1, 2, tzinfo=timezone.utc)


@pytest.mark.requires_airflow3
def test_every_route_of_the_execution_api_has_a_signature_that_we_can_call():
    from pytest_windtunnel.running import execution_api as api

    served = [route for _, route in api._all_routes() if not route.path.startswith("/health")]
    assert len(served) > 25
    for route in served:
        assert set(api._plan(route.endpoint)) == set(inspect.signature(route.endpoint).parameters)
    assert len(api._common_routes()) == sum(route.path.split("/")[1] in api._COMMON for route in served)


def test_a_task_sees_the_previous_run(dag_maker):
    with dag_maker():

        @task
        def remember(ti=None, run_id=None, prev_start_date_success=None):
            return [run_id, str(prev_start_date_success)[:4]]

        remember()
    assert dag_maker.run().xcoms["remember"] == ["test", "None"]
    assert dag_maker.run(dag_run_kwargs={"run_id": "b", "logical_date": DAY}).xcoms["remember"] == [
        "b",
        "2016",
    ]


def test_a_sensor_sees_another_dags_tasks(dag_maker):
    with dag_maker("upstream"):
        task(task_id="work")(lambda: 1)()
    dag_maker.run()
    with dag_maker("downstream"):
        ExternalTaskSensor(task_id="met", external_dag_id="upstream", external_task_ids=["work"])
        ExternalTaskSensor(task_id="whole", external_dag_id="upstream")
        ExternalTaskSensor(task_id="unmet", external_dag_id="absent", timeout=100, soft_fail=True)
    assert dag_maker.run() == {"met": succeeded(), "whole": succeeded(), "unmet": skipped()}


def test_a_triggered_run_is_created_once(dag_maker, session):
    with dag_maker("child"):
        pass
    with dag_maker("parent"):
        common = {"trigger_dag_id": "child", "trigger_run_id": "once", "conf": {"a": 1}}
        first = TriggerDagRunOperator(task_id="first", **common)
        first >> TriggerDagRunOperator(task_id="again", skip_when_already_exists=True, **common)
    assert dag_maker.run() == {"first": succeeded(), "again": skipped()}
    assert session.execute(select(DagRun.run_id, DagRun.conf).filter_by(dag_id="child")).all() == [
        ("once", {"a": 1})
    ]


def test_triggering_an_unknown_dag_fails_the_task(dag_maker):
    with dag_maker():
        TriggerDagRunOperator(task_id="start", trigger_dag_id="absent", retries=1)
    result = dag_maker.run()
    assert result == {"start": failed()}
    assert not isinstance(result.errors["start"], UnboundLocalError)


def test_a_task_reads_its_inlets_events(dag_maker):
    orders = Asset("s3://bucket/orders")
    with dag_maker():

        @task(outlets=[orders])
        def make(outlet_events=None):
            outlet_events[orders].extra = {"rows": 3}

        (
            make()
            >> task(task_id="use", inlets=[orders])(
                lambda inlet_events=None: inlet_events[orders][-1].extra
            )()
        )
    assert dag_maker.run().xcoms == {"use": {"rows": 3}}


def test_variables_and_xcoms_take_odd_keys_and_empty_values(dag_maker):
    def write_and_read(ti=None):
        Variable.set("a key: é", {"a": 1}, serialize_json=True)
        for number, value in enumerate(("", 0, False, [], "null")):
            ti.xcom_push(f"é {number}", value)
        values = [ti.xcom_pull(task_ids=ti.task_id, key=f"é {number}") for number in range(5)]
        return [Variable.get("a key: é", deserialize_json=True), *values]

    with dag_maker():
        task(write_and_read)()
    assert dag_maker.run().xcoms["write_and_read"] == [{"a": 1}, "", 0, False, [], "null"]


def test_a_value_that_the_server_refuses_fails_the_task(dag_maker):
    with dag_maker():
        task(task_id="each")(lambda x: x).expand(x=task(task_id="many")(lambda: list(range(2000)))())
    assert dag_maker.run()["many"] == failed()


def test_an_execution_timeout_interrupts_a_task(dag_maker):
    with dag_maker():
        task(task_id="slow", execution_timeout=timedelta(milliseconds=50))(lambda: time.sleep(30))()
    assert type(dag_maker.run().errors["slow"]).__name__ == "AirflowTaskTimeout"


def test_a_task_can_start_in_the_triggerer(dag_maker):
    with dag_maker():
        DateTimeSensorAsync(task_id="wait", target_time="2016-01-01T00:00:00+00:00", start_from_trigger=True)
    assert dag_maker.run(run_triggerer=True).success


@since(3, 1)
def test_another_interpreter_can_look_up_a_variable(dag_maker, run_task, airflow_variables):
    airflow_variables({"region": "eu"})
    with dag_maker():

        @task.external_python(python=sys.executable)
        def elsewhere():
            from airflow.sdk import Variable

            return Variable.get("region")

        called = elsewhere()
    assert dag_maker.run() == {"elsewhere": succeeded("eu")}
    assert run_task(called, variables={"region": "us"}) == succeeded("us")


@since(3, 2)
def test_an_async_task_can_look_up_a_connection(dag_maker, airflow_connections):
    from airflow.sdk import BaseHook

    airflow_connections({"db": {"host": "h"}})

    async def host():
        return (await BaseHook.aget_connection("db")).host

    with dag_maker():
        task(host)()
    assert dag_maker.run() == {"host": succeeded("h")}


@since(3, 3)
def test_a_tasks_state_outlives_a_try(dag_maker, run_task):
    def count(task_state_store=None):
        task_state_store.set("tries", (task_state_store.get("tries") or 0) + 1)
        return 1 / (task_state_store.get("tries") - 1)

    with dag_maker():
        counter = task(retries=1)(count)()
    assert dag_maker.run() == {"count": succeeded(1)}
    assert isinstance(run_task(counter).error, ZeroDivisionError)


@since(3, 3)
def test_a_task_that_waits_for_a_person_stays_waiting(dag_maker):
    from airflow.providers.standard.operators.hitl import ApprovalOperator

    with dag_maker():
        ApprovalOperator(task_id="ask", subject="Ship it?")
    assert dag_maker.run(run_triggerer=True) == {"ask": TaskOutcome("awaiting_input")}
