"""An attempt sees what a worker's new process would, and leaves the test's process as it was."""

import os
import signal
import sys
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

import freezegun
import pytest
from airflow import settings
from airflow.models import DagRun
from airflow.timetables.interval import CronDataIntervalTimetable
from airflow.triggers.base import TriggerEvent
from running.kit import (
    AIRFLOW,
    BaseOperator,
    BaseSensorOperator,
    BashOperator,
    Deferring,
    PythonSensor,
    Scripted,
    TimeDeltaSensor,
    TriggerDagRunOperator,
    new_dag,
    since,
    step,
    task,
)

from pytest_windtunnel.errors import CallbackErrorWarning
from pytest_windtunnel.matchers import failed, skipped, succeeded
from pytest_windtunnel.taskinstance import DagRunDriveError, TriggerExecutionError

DAY = datetime(2025, 3, 10, tzinfo=timezone.utc)


@dataclass(slots=True)
class Progress:
    pokes: int = 0
    seen: set = field(default_factory=set)


class Remembering(BaseSensorOperator):
    def __init__(self, client, jobs, **kwargs):
        super().__init__(**kwargs)
        self.client, self.jobs, self.progress = client, jobs, Progress()

    def poke(self, context):
        self.client.seen.add((self.progress.pokes, len(self.progress.seen), len(self.jobs["open"])))
        self.client.pokes += 1
        self.progress.pokes += 1
        self.progress.seen.add(self.client.pokes)
        self.jobs["open"].append(1)
        return self.client.pokes % 3 == 0


def test_an_operator_forgets_all_between_attempts_but_the_tests_fake_does_not(run_dag, run_task):
    client = Progress()
    with new_dag() as dag:
        sensor = Remembering(task_id="wait", client=client, jobs={"open": []}, mode="reschedule")
        Remembering.partial(task_id="mapped", client=client, mode="reschedule").expand(jobs=[{"open": []}])
    assert run_dag(dag)
    pokes = client.pokes
    run_task(sensor)
    run_task(sensor)
    assert (client.pokes, client.seen) == (pokes + 2, {(0, 0, 0)})


def test_params_the_directory_and_the_import_path_are_put_back(run_dag, tmp_path):
    def change(params=None):
        params["tables"].append("audit")
        os.chdir(tmp_path)
        sys.path.append("nowhere")

    with new_dag(params={"tables": ["orders"], "limit": 1}) as dag:
        step("change", change) >> step("read", lambda params=None: [dict(params), os.getcwd(), sys.path[-1]])
    here = [os.getcwd(), sys.path[-1]]
    assert run_dag(dag, conf={"limit": 2}).xcoms["read"] == [{"tables": ["orders"], "limit": 2}, *here]
    assert run_dag(dag).xcoms["read"] == [{"tables": ["orders"], "limit": 1}, *here]


@pytest.mark.parametrize(
    "use",
    [
        lambda: DagRun.find(dag_id="orders"),
        lambda: settings.Session().close(),
        lambda: settings.engine.connect().close(),
    ],
    ids=["model", "session", "engine"],
)
def test_only_airflow_2_has_the_orm_in_a_task_or_a_trigger(run_dag, run_task, use, monkeypatch):
    async def run(self):
        yield TriggerEvent(use())

    monkeypatch.setattr(Scripted, "run", run)
    with new_dag() as dag:
        query = step("query", lambda: use())
        Deferring(task_id="wait")
    result = run_dag(dag, run_triggerer=True)
    if AIRFLOW < (3, 0):
        assert result
    else:
        assert [result["query"], run_task(query)] == [failed(RuntimeError, match="ORM is not allowed")] * 2
        assert "ORM is not allowed" in str(result.errors["wait"].__cause__)


@since(3, 0)
def test_a_dags_callback_can_do_only_what_the_dag_processor_can(run_dag):
    callbacks = [
        lambda context: context["ti"].xcom_push("a", 1),
        lambda context: DagRun.find(dag_id="orders"),
    ]
    with new_dag(on_success_callback=callbacks) as dag:
        step("work")
    with pytest.warns(CallbackErrorWarning):
        pushed, queried = map(str, run_dag(dag).callback_errors)
    assert "never returns" in pushed
    assert "ORM is not allowed" in queried


@since(3, 0)
def test_xcoms_pass_the_encoders_and_postgres(run_dag, run_task):
    refused = {"huge": 2**70, "nan": float("nan"), "nul": {"a": ["\0"]}}
    kept = {"float": 2.0, "wide": 2**63 + 1, "keys": {"long": 1, "b": 2, "a": 3}}
    with new_dag() as dag:
        tasks = {name: step(name, lambda value=value: value) for name, value in (refused | kept).items()}
    for result in (run_dag(dag), {name: run_task(called) for name, called in tasks.items()}):
        assert [result[name] for name in refused] == [failed()] * 3
        assert [repr(result[name].xcom) for name in kept] == [
            "2.0",
            str(2**63 + 1),
            "{'a': 3, 'b': 2, 'long': 1}",
        ]


def test_nan_reaches_no_later_task(run_dag):
    with new_dag() as dag:
        task(task_id="pull")(lambda value: None)(step("push", lambda: [float("nan")]))
    assert run_dag(dag)["push" if AIRFLOW >= (3, 0) else "pull"] == failed(ValueError)


@since(3, 0)
def test_a_vast_float_comes_back_as_an_integer_that_cannot_be_pulled(run_dag):
    with new_dag() as dag:
        task(task_id="pull")(lambda value: None)(step("push", lambda: 1e22))
    assert run_dag(dag) == {"push": succeeded(10**22), "pull": failed()}


@since(3, 0)
def test_an_event_passes_the_encoder(run_dag, monkeypatch):
    async def run(self):
        yield TriggerEvent({"pair": (1, 2), "object": object()}[self.script])

    class Typed(Deferring):
        def resume(self, context, event, done):
            return type(event).__name__

    monkeypatch.setattr(Scripted, "run", run)
    with new_dag() as dag:
        Typed(task_id="pair", script="pair")
        Typed(task_id="object", script="object")
    assert run_dag(dag, run_triggerer=True) == {"pair": succeeded("list"), "object": failed()}


def test_a_run_dated_in_the_future_starts_no_task(run_dag):
    with new_dag() as dag:
        step("work")
    with pytest.raises(DagRunDriveError, match="starts no task"):
        run_dag(dag, logical_date=datetime.now(timezone.utc) + timedelta(days=1))


def test_the_dagrun_timeout_skips_a_sensor_that_is_still_poking(run_dag):
    with new_dag(dagrun_timeout=timedelta(minutes=5)) as dag:
        PythonSensor(task_id="wait", python_callable=lambda: False, timeout=3600) >> step("next")
    result = run_dag(dag)
    assert (result.state, result) == ("failed", {"wait": skipped(), "next": skipped()})


def test_a_scheduled_task_on_its_own_gets_the_interval_that_starts_at_its_date(render_task):
    with new_dag(schedule=CronDataIntervalTimetable("@daily", "UTC")):
        dump = BashOperator(task_id="dump", bash_command="{{ data_interval_start | ds }}")
    assert render_task(dump, logical_date=DAY, run_type="scheduled").bash_command == "2025-03-10"


@since(3, 2)
def test_a_stored_dag_is_switched_on_unless_it_says_otherwise(dag_maker):
    for name, is_paused in (("on", None), ("off", True)):
        with dag_maker(name, is_paused_upon_creation=is_paused):
            step("work")
    with dag_maker("parent"):
        for name in ("on", "off"):
            TriggerDagRunOperator(task_id=name, trigger_dag_id=name, fail_when_dag_is_paused=True)
    assert dag_maker.run() == {"on": succeeded(), "off": failed(match="paused")}


def test_a_sensor_made_as_in_airflows_own_tests_gives_up_soon(create_task_of_operator):
    assert create_task_of_operator(PythonSensor, dag_id="a", task_id="a", python_callable=bool).timeout == 7


@pytest.mark.parametrize(("hours", "nearer"), [(1, "the task's"), (100, "the test's")])
def test_the_nearer_time_limit_acts_and_the_tests_survives(run_task, hours, nearer):
    class Reading(BaseOperator):
        def execute(self, context):
            return "the test's" if signal.getsignal(signal.SIGALRM) is print else "the task's"

    previous = signal.signal(signal.SIGALRM, print), signal.setitimer(signal.ITIMER_REAL, 36000)[0]
    try:
        assert run_task(Reading(task_id="read", execution_timeout=timedelta(hours=hours))).xcom == nearer
        assert 7200 < signal.getitimer(signal.ITIMER_REAL)[0] <= 36000
        assert signal.getsignal(signal.SIGALRM) is print
    finally:
        signal.signal(signal.SIGALRM, previous[0])
        signal.setitimer(signal.ITIMER_REAL, previous[1])


def test_waits_end_under_a_frozen_clock(run_dag):
    with new_dag() as dag:
        task.sensor(task_id="quick", poke_interval=0.05, timeout=0.1)(lambda: False)()
        TimeDeltaSensor(task_id="past", delta=timedelta(days=-1), deferrable=True) if AIRFLOW >= (
            3,
            0,
        ) else step("past")
        step("date", lambda ds=None: ds)
    with new_dag("hangs") as hangs:
        Deferring(task_id="wait", script="hang")
    with freezegun.freeze_time(DAY):
        assert run_dag(dag, run_triggerer=True) == {
            "quick": failed(),
            "past": succeeded(),
            "date": succeeded("2025-03-10"),
        }
        with pytest.raises(TriggerExecutionError):
            run_dag(hangs, run_triggerer=True, trigger_timeout=0.05)
