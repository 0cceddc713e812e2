import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from running.kit import (
    AIRFLOW,
    START,
    BaseOperator,
    Deferring,
    EmptyOperator,
    PythonSensor,
    Scripted,
    TimeDeltaSensor,
    TriggerDagRunOperator,
    Variable,
    boom,
    exceptions,
    new_dag,
    step,
    task,
    task_group,
)

from pytest_windtunnel.matchers import deferred, failed, not_run, skipped, succeeded, upstream_failed
from pytest_windtunnel.taskinstance import DagRunDriveError, TriggerExecutionError, run_trigger


def test_branches_and_trigger_rules_end_as_the_scheduler_has_them(run_dag):
    with new_dag() as dag:
        left, right = step("left", boom), step("right")
        task.branch(task_id="choose")(lambda: "left")() >> [left, right]
        left >> [step("after"), step("alarm", trigger_rule="one_failed")]
        [left, right] >> EmptyOperator(task_id="join", trigger_rule="all_done")
    result = run_dag(dag)
    assert result == {
        "choose": succeeded(),
        "left": failed(ValueError),
        "right": skipped(),
        "after": upstream_failed(),
        "alarm": succeeded(),
        "join": succeeded(),
    }
    assert result.order[:2] == ["choose", "left"]
    assert set(result.order[2:]) == {"alarm", "join"}
    assert result.state == "failed"


def test_mapped_tasks_and_groups_expand(run_dag):
    with new_dag() as dag:

        @task_group
        def each(number):
            return task(task_id="add")(lambda x: x + 1)(task(task_id="double")(lambda x: x * 2)(number))

        task(task_id="total")(lambda values: sum(values))(each.expand(number=step("numbers", lambda: [1, 2])))
        task(task_id="none")(lambda x: x).expand(x=step("empty", lambda: []))
    result = run_dag(dag)
    assert result.xcoms == {
        "numbers": [1, 2],
        "empty": [],
        "each.double": [2, 4],
        "each.add": [3, 5],
        "total": 8,
    }
    assert result["none"] == skipped()


def test_a_teardown_runs_after_a_failure_and_does_not_hide_it(run_dag):
    with new_dag() as dag:
        create = step("create")
        create >> step("work", boom) >> step("drop").as_teardown(setups=create)
    result = run_dag(dag)
    assert result == {"create": succeeded(), "work": failed(), "drop": succeeded()}
    assert not result.success


def test_fail_fast_stops_the_siblings(run_dag):
    ran = []
    with new_dag(**{"fail_fast" if AIRFLOW >= (3, 0) else "fail_stop": True}) as dag:
        step("a", boom)
        step("b", lambda: ran.append("b"))
    assert (run_dag(dag).state, ran) == ("failed", [])


def test_retries_come_without_the_wait_and_every_callback_fires(run_dag):
    events = []

    def note(name):
        return lambda context: events.append(name)

    def flaky(ti=None):
        events.append(ti.try_number)
        return "at last" if ti.try_number == 3 else boom()

    with new_dag(on_success_callback=lambda context: events.append(context["reason"])) as dag:
        callbacks = {f"on_{name}_callback": note(name) for name in ("retry", "failure")}
        step(
            "flaky",
            flaky,
            retries=5,
            retry_delay=timedelta(hours=1),
            on_success_callback=note("ok"),
            **callbacks,
        )
    result = run_dag(dag)
    assert events == [1, "retry", 2, "retry", 3, "ok", "success"]
    assert result == {"flaky": succeeded("at last")}
    assert result.errors == {}


def test_the_last_try_fails_the_task_and_the_dags_callback_can_look_things_up(run_dag, airflow_variables):
    airflow_variables({"channel": "alerts"})
    told = []

    def alert(context):
        told.append((context["dag_run"].run_id, context["reason"], Variable.get("channel")))

    with new_dag(on_failure_callback=[alert]) as dag:
        step("doomed", boom, retries=2, retry_exponential_backoff=True)
    result = run_dag(dag, run_id="mine")
    assert result == {"doomed": failed(ValueError)}
    assert (result["doomed"].ti.try_number, told) == (3, [("mine", "task_failure", "alerts")])


@pytest.mark.parametrize("mode", ["reschedule", "poke"])
class TestSensors:
    def test_one_pokes_until_it_is_met(self, run_dag, mode):
        answers = [False, False, True]
        with new_dag() as dag:
            PythonSensor(task_id="wait", python_callable=lambda: answers.pop(0), mode=mode, poke_interval=600)
        result = run_dag(dag)
        assert (result.success, answers, result["wait"].ti.try_number) == (True, [], 1)

    @pytest.mark.parametrize("soft_fail", [False, True])
    def test_one_times_out_after_the_pokes_that_fit(self, run_dag, mode, soft_fail):
        pokes = []
        with new_dag() as dag:
            timing = {"poke_interval": 600, "timeout": 1500, "soft_fail": soft_fail}
            PythonSensor(task_id="wait", python_callable=lambda: pokes.append(1), mode=mode, **timing)
        assert run_dag(dag) == {"wait": skipped() if soft_fail else failed(exceptions.AirflowSensorTimeout)}
        assert len(pokes) == 4

    def test_one_that_waits_for_a_time_sees_it_come(self, run_dag, mode):
        with new_dag() as dag:
            TimeDeltaSensor(task_id="wait", delta=timedelta(hours=2), mode=mode, poke_interval=1800)
        assert run_dag(dag).success

    def test_one_with_the_default_week_of_patience_ends(self, run_dag, mode):
        with new_dag() as dag:
            PythonSensor(task_id="wait", python_callable=lambda: False, mode=mode)
        assert run_dag(dag) == {"wait": failed(exceptions.AirflowSensorTimeout)}


def test_a_poking_sensor_meets_its_execution_timeout(run_dag):
    with new_dag() as dag:
        PythonSensor(task_id="wait", python_callable=lambda: False, execution_timeout=timedelta(minutes=5))
    assert run_dag(dag) == {"wait": failed(exceptions.AirflowTaskTimeout)}


def test_a_sensor_without_a_timeout_is_reported(run_dag):
    with new_dag() as dag:
        PythonSensor(task_id="wait", python_callable=lambda: False, timeout=10**12)
    with pytest.raises(DagRunDriveError, match="'wait' would wait for ever"):
        run_dag(dag)


def test_skipped_waits_count_towards_the_dagrun_timeout(run_dag):
    reasons = []
    limit = timedelta(minutes=30)
    with new_dag(dagrun_timeout=limit, on_failure_callback=lambda c: reasons.append(c["reason"])) as dag:
        step("slow", boom, retries=1, retry_delay=timedelta(hours=1)) >> step("next")
    result = run_dag(dag)
    assert result == {"slow": skipped(), "next": skipped()}
    assert (result.state, reasons) == ("failed", ["timed_out"])


def deferring(**arguments):
    with new_dag() as dag:
        Deferring(task_id="wait", **arguments) >> step("next")
    return dag


def test_a_deferred_task_stays_so_unless_the_triggerer_is_asked_for(run_dag):
    result = run_dag(deferring())
    assert result == {"wait": deferred(), "next": not_run()}
    assert result.state == "running"


def test_the_triggerer_resumes_a_task_as_often_as_it_defers(run_dag):
    assert run_dag(deferring(times=3), run_triggerer=True) == {
        "wait": succeeded(["event", 3]),
        "next": succeeded(),
    }


def test_a_trigger_that_raises_fails_its_task(run_dag):
    result = run_dag(deferring(script="raise"), run_triggerer=True)
    assert result == {"wait": failed(), "next": upstream_failed()}
    assert isinstance(result.errors["wait"].__cause__, TimeoutError)


def test_a_deferrals_own_timeout_fails_its_task(run_dag):
    result = run_dag(deferring(script="hang", timeout=timedelta(milliseconds=50)), run_triggerer=True)
    assert result == {"wait": failed(), "next": upstream_failed()}


def test_a_trigger_can_end_its_task(run_dag):
    called = []
    result = run_dag(deferring(script="finish", on_success_callback=called.append), run_triggerer=True)
    assert (result.success, len(called)) == (True, 1)


@pytest.mark.parametrize(
    ("script", "reason"), [("hang", "no event within 0.05 s"), ("nothing", "without an event")]
)
def test_a_trigger_without_an_event_is_reported_and_cleaned_up(run_dag, script, reason):
    cleaned = Scripted.cleaned
    with pytest.raises(TriggerExecutionError, match=reason):
        run_dag(deferring(script=script), run_triggerer=True, trigger_timeout=0.05)
    assert Scripted.cleaned == cleaned + 1


def test_run_trigger_returns_the_first_event():
    assert run_trigger(Scripted("ping")).payload == "ping"


def test_a_run_that_waits_for_its_past_says_so(dag_maker):
    with dag_maker(catchup=False):
        step("load", depends_on_past=True)
    dag_maker.create_dagrun()
    with pytest.raises(DagRunDriveError, match=r"(?s)can make no progress.*load: depends_on_past"):
        dag_maker.run(dag_run_kwargs={"run_id": "second", "logical_date": START})


def test_a_missing_pool_is_named_with_the_fix(run_dag):
    with new_dag() as dag:
        step("load", pool="warehouse")
    with pytest.raises(DagRunDriveError, match=r"'warehouse', which does not exist.*airflow_pools"):
        run_dag(dag)


def test_a_run_outside_the_dags_dates_does_not_pass_on_nothing(run_dag):
    with new_dag(end_date=START + timedelta(days=1)) as dag:
        step("load")
    with pytest.raises(DagRunDriveError, match="Pass a logical_date"):
        run_dag(dag)
    assert run_dag(dag, logical_date=START).order == ["load"]


def test_waiting_for_a_triggered_run_is_reported(dag_maker):
    with dag_maker("child"):
        step("work")
    with dag_maker("parent"):
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", wait_for_completion=True, retries=3)
    with pytest.raises(DagRunDriveError, match="Dag run that it triggered"):
        dag_maker.run()


def test_conf_reaches_params(run_dag):
    with new_dag(params={"region": "eu"}) as dag:
        step("read", lambda params=None: params["region"])
    assert run_dag(dag, dag_run_kwargs={"conf": {"region": "us"}}).xcoms == {"read": "us"}


def test_return_values_come_back_as_a_downstream_task_gets_them(run_dag):
    values = {"text": "[1]", "date": START, "nested": {"a": [1.5, None]}, "zero": 0}
    with new_dag() as dag:
        for name, value in values.items():
            step(name, lambda value=value: value)
    assert run_dag(dag).xcoms == values


def test_a_task_leaves_the_process_as_it_found_it(run_dag):
    with new_dag() as dag:
        step("set", lambda: os.environ.update(LEFT_BEHIND="1")) >> step(
            "get", lambda: "LEFT_BEHIND" in os.environ
        )
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    assert run_dag(dag).xcoms == {"get": False}
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before


def test_a_second_run_renders_nested_templates_afresh(run_dag):
    class Query:
        template_fields = ("sql",)
        sql = ""

    class Select(BaseOperator):
        template_fields = ("query",)

        def execute(self, context):
            return self.query.sql

    with new_dag() as dag:
        Select(task_id="select").query = query = Query()
        query.sql = "{{ run_id }}"
    assert [run_dag(dag, run_id=name).xcoms["select"] for name in "ab"] == ["a", "b"]


def test_a_tasks_threads_can_all_look_things_up(run_dag, airflow_variables):
    names = [f"key{number}" for number in range(16)]
    airflow_variables({name: name.upper() for name in names})

    def fetch():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(Variable.get, names))

    with new_dag() as dag:
        step("fetch", fetch)
    assert run_dag(dag).xcoms["fetch"] == [name.upper() for name in names]


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, pytest.fail.Exception, pytest.skip.Exception])
def test_what_is_addressed_to_pytest_is_not_retried_or_swallowed(run_dag, interruption):
    def interrupted():
        raise interruption("stop")

    with new_dag() as dag:
        step("work", interrupted, retries=3)
    with pytest.raises(interruption):
        run_dag(dag)


def test_a_task_that_exits_fails(run_dag):
    def leave():
        raise SystemExit(3)

    with new_dag() as dag:
        step("leave", leave)
    assert run_dag(dag) == {"leave": failed()}


def test_only_a_dag_can_be_run(run_dag):
    with pytest.raises(TypeError, match="takes a Dag or its id"):
        run_dag(new_dag)
