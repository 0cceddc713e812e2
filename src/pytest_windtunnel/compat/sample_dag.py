"""A Dag file in the common styles. Parsing it before the forks fills Airflow's lazy imports and caches once."""

from datetime import timedelta

import pendulum

from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.operators.python import PythonOperator
    from airflow.sdk import DAG, TaskGroup, task
else:
    from airflow.decorators import task  # type: ignore[no-redef]
    from airflow.models.dag import DAG
    from airflow.operators.bash import BashOperator
    from airflow.operators.empty import EmptyOperator
    from airflow.operators.python import PythonOperator
    from airflow.utils.task_group import TaskGroup


def work(value: object = None, **context: object) -> object:
    print(len(context), isinstance(value, str), sorted(context), any(context), open(f"{value}"))  # noqa: SIM115
    return value


for number, schedule in enumerate(("5 4 * * 1-5", "*/5 * * * *", "@daily", timedelta(hours=1), None)):
    with DAG(
        f"sample_{number}",
        schedule=schedule,
        start_date=pendulum.datetime(2024, 1, 1),
        catchup=False,
        params={"name": "value"},
        default_args={"owner": "sample", "retries": 1, "retry_delay": timedelta(minutes=1)},
        tags=["sample"],
    ):
        with TaskGroup("group") as group:
            BashOperator(task_id="bash", bash_command="echo {{ macros.ds_add(ds, 1) }} {{ params.name }}")
            PythonOperator(task_id="python", python_callable=work, op_kwargs={"value": ["text"]})
        EmptyOperator(task_id="empty") >> group >> task(work).expand(value=task(work)())
