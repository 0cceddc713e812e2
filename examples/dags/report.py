"""Publish a report once the day's orders are in."""

from datetime import datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import DAG
from common import DEFAULT_ARGS

with DAG(
    "report", schedule="@daily", start_date=datetime(2025, 1, 1), catchup=False, default_args=DEFAULT_ARGS
):
    wait = ExternalTaskSensor(task_id="wait", external_dag_id="orders", external_task_id="extract")
    publish = BashOperator(
        task_id="publish",
        bash_command="echo {{ params.region }} {{ ds }}",
        params={"region": "eu"},
        pool="warehouse",
    )
    wait >> publish
