"""Airflow's names from wherever the installed version keeps them, and a few triggers and helpers."""

import asyncio
from datetime import datetime, timezone

import pytest
from airflow import exceptions
from airflow.triggers.base import BaseTrigger, TaskSuccessEvent, TriggerEvent

from pytest_windtunnel.compat.version import AIRFLOW

if AIRFLOW >= (3, 0):
    from airflow.providers.smtp.operators.smtp import EmailOperator
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.operators.latest_only import LatestOnlyOperator
    from airflow.providers.standard.operators.python import PythonOperator
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
    from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
    from airflow.providers.standard.sensors.python import PythonSensor
    from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
    from airflow.sdk import (
        DAG,
        Asset,
        AssetAlias,
        BaseNotifier,
        BaseOperator,
        BaseSensorOperator,
        Connection,
        Variable,
        get_current_context,
        task,
        task_group,
    )
else:
    from airflow import DAG
    from airflow.datasets import Dataset as Asset
    from airflow.datasets import DatasetAlias as AssetAlias
    from airflow.decorators import task, task_group
    from airflow.models import BaseOperator, Connection, Variable
    from airflow.notifications.basenotifier import BaseNotifier
    from airflow.operators.bash import BashOperator
    from airflow.operators.email import EmailOperator
    from airflow.operators.empty import EmptyOperator
    from airflow.operators.latest_only import LatestOnlyOperator
    from airflow.operators.python import PythonOperator, get_current_context
    from airflow.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.sensors.base import BaseSensorOperator
    from airflow.sensors.date_time import DateTimeSensorAsync
    from airflow.sensors.external_task import ExternalTaskSensor
    from airflow.sensors.python import PythonSensor
    from airflow.sensors.time_delta import TimeDeltaSensor

if AIRFLOW >= (3, 1):
    from airflow.sdk import BaseHook
else:
    from airflow.hooks.base import BaseHook

if AIRFLOW >= (3, 2):
    from airflow.sdk import exceptions

__all__ = [
    "AIRFLOW",
    "DAG",
    "Asset",
    "AssetAlias",
    "BaseHook",
    "BaseNotifier",
    "BaseOperator",
    "BaseSensorOperator",
    "BashOperator",
    "Connection",
    "DateTimeSensorAsync",
    "EmailOperator",
    "EmptyOperator",
    "ExternalTaskSensor",
    "LatestOnlyOperator",
    "PythonOperator",
    "PythonSensor",
    "TimeDeltaSensor",
    "TriggerDagRunOperator",
    "Variable",
    "exceptions",
    "get_current_context",
    "task",
    "task_group",
]  # fmt: skip


START = datetime(2020, 1, 1, tzinfo=timezone.utc)


def new_dag(dag_id="under_test", **arguments):
    return DAG(dag_id, **{"schedule": None, "start_date": START, **arguments})


def step(name, body=lambda: None, **arguments):
    return task(task_id=name, **arguments)(body)()


def boom():
    raise ValueError("boom")


def since(*version):
    return pytest.mark.skipif(version > AIRFLOW, reason=f"needs Airflow {version[0]}.{version[1]}")


# Its own template names an attribute that its task instances lack.
MAILS_FAILURES = AIRFLOW != (3, 0)


def variable_or(key, default):
    return Variable.get(key, default)


class Scripted(BaseTrigger):
    cleaned = 0

    def __init__(self, script):
        super().__init__()
        self.script = script

    def serialize(self):
        return f"{__name__}.Scripted", {"script": self.script}

    async def run(self):
        if self.script == "raise":
            raise TimeoutError("the service did not answer")
        if self.script == "hang":
            await asyncio.sleep(3600)
        if self.script == "finish":
            yield TaskSuccessEvent()
        if self.script != "nothing":
            yield TriggerEvent(self.script)

    async def cleanup(self):
        Scripted.cleaned += 1


class Deferring(BaseOperator):
    def __init__(self, script="event", times=1, timeout=None, **kwargs):
        super().__init__(**kwargs)
        self.script, self.times, self.timeout = script, times, timeout

    def execute(self, context, event=None, done=0):
        if done == self.times:
            return [event, done]
        self.defer(
            trigger=Scripted(self.script),
            method_name="resume",
            kwargs={"done": done + 1},
            timeout=self.timeout,
        )

    def resume(self, context, event, done):
        return Deferring.execute.__wrapped__(self, context, event, done)
