from datetime import datetime, timedelta, timezone

import pytest
from running.kit import (
    AIRFLOW,
    Asset,
    AssetAlias,
    BashOperator,
    Deferring,
    ExternalTaskSensor,
    TriggerDagRunOperator,
    boom,
    new_dag,
    since,
    step,
)

from pytest_windtunnel.matchers import deferred, failed, succeeded, upstream_failed
from pytest_windtunnel.taskinstance import DagRunDriveError

DAY = datetime(2025, 3, 2, tzinfo=timezone.utc)
ORDERS, REFUNDS = Asset("s3://bucket/orders"), Asset("s3://bucket/refunds")


def child(dag_id="child", **arguments):
    with new_dag(dag_id, **arguments) as dag:
        step("work", lambda dag_run=None: dag_run.conf or str(dag_run.logical_date)[:10])
    return dag


def extras(**context):
    events = context["triggering_asset_events" if AIRFLOW >= (3, 0) else "triggering_dataset_events"]
    return [event.extra for listed in events.values() for event in listed]


def consumer(dag_id="consumer", schedule=(ORDERS,)):
    with new_dag(dag_id, schedule=list(schedule)) as dag:
        step("read", extras)
    return dag


def producer(dag_id="producer", asset=ORDERS, **arguments):
    with new_dag(dag_id, **arguments) as dag:
        step("write", lambda outlet_events=None: outlet_events[asset].extra.update(rows=3), outlets=[asset])
    return dag


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_parent_waits_for_its_child_and_ends_as_that_does(run_dag, deferrable):
    with new_dag("parent") as parent:
        how = {"wait_for_completion": True, "deferrable": deferrable, "conf": {"day": "{{ ds }}"}}
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", **how) >> step("after")
    result = run_dag(parent, follow=[child()], logical_date=DAY)
    assert result == {"start": succeeded(), "after": succeeded()}
    assert result.runs["child"] == {"work": succeeded({"day": "2025-03-02"})}
    result = run_dag(parent, follow=True, stub={"work": OSError})
    assert result == {"start": failed(), "after": upstream_failed()}
    assert result.runs["child"] == {"work": failed(OSError)}


def test_each_run_of_a_mapped_and_templated_trigger_is_followed_and_counts(run_dag):
    with new_dag("parent", params={"target": "child"}) as parent:
        start = TriggerDagRunOperator.partial(task_id="start", trigger_dag_id="{{ params.target }}")
        start.expand(conf=[{"n": 1}, {"n": 0}])
    stub = {"work": lambda context: 1 / context["dag_run"].conf["n"]}
    result = run_dag(parent, follow=[child()], stub=stub)
    assert {key: run.state for key, run in result.runs.items()} == {"child": "success", "child[1]": "failed"}
    assert (result.success, bool(result)) == (True, False)
    assert "ZeroDivisionError" in repr(result)


def test_a_parent_stays_deferred_while_its_child_does(run_dag):
    with new_dag("child") as waiting:
        Deferring(task_id="wait")
    with new_dag("parent") as parent:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", wait_for_completion=True)
    assert run_dag(parent, follow=[waiting]) == {"start": deferred()}
    assert run_dag(parent, follow=True, run_triggerer=True).runs["child"]


@pytest.mark.parametrize("how", [{}, {"mode": "reschedule"}, {"deferrable": True}], ids=str)
def test_the_run_that_a_sensor_waits_for_is_made_on_its_date(run_dag, how):
    with new_dag("middle", schedule="@daily") as middle:
        ExternalTaskSensor(task_id="wait", external_dag_id="child", execution_delta=timedelta(days=1), **how)
    with new_dag("last") as last:
        ExternalTaskSensor(
            task_id="wait", external_dag_id="middle", external_task_id="wait", timeout=200, **how
        )
    result = run_dag(last, follow=[middle, child()], logical_date=DAY)
    assert result
    assert (list(result.runs), result.runs["child"].xcoms) == (["middle", "child"], {"work": "2025-03-01"})


def test_a_sensor_times_out_on_a_run_that_failed_and_a_stubbed_one_starts_none(run_dag):
    with new_dag("last") as last:
        ExternalTaskSensor(task_id="wait", external_dag_id="child", timeout=200, deferrable=True)
    assert run_dag(last, follow=[child()], stub={"work": boom}) == {"wait": failed(match="timed out")}
    assert run_dag(last, follow=True, stub={"wait": None}).runs == {}


def test_assets_start_the_dags_whose_condition_they_meet(run_dag):
    others = [consumer(), consumer("both", [ORDERS, REFUNDS]), consumer("neither", [Asset("s3://other")])]
    others.append(producer("refunds", REFUNDS, schedule=[ORDERS]))
    result = run_dag(producer(), follow=others)
    assert {key: run.xcoms.get("read") for key, run in result.runs.items()} == {
        "consumer": [{"rows": 3}],
        "refunds": None,
        "both": [{"rows": 3}] * 2,
    }
    assert run_dag(producer(), follow=True, stub={"write": OSError}).runs == {}


def test_an_asset_that_is_sent_through_an_alias_starts_its_dag(run_dag):
    alias = AssetAlias("latest")
    with new_dag("producer") as dag:
        step(
            "write", lambda outlet_events=None: outlet_events[alias].add(ORDERS, {"rows": 2}), outlets=[alias]
        )
    assert run_dag(dag, follow=[consumer()]).runs["consumer"].xcoms["read"][0] == {"rows": 2}


def test_a_run_starts_from_given_events_or_from_those_not_yet_consumed(run_dag):
    orders = ORDERS.uri if (3, 0) <= AIRFLOW < (3, 2) else ORDERS  # There an asset cannot be hashed.
    assert run_dag(consumer(), asset_events={orders: {"rows": 1}}).xcoms == {"read": [{"rows": 1}]}
    assert run_dag(consumer(), asset_events={ORDERS.uri: [{"a": 1}, None]}).xcoms == {"read": [{"a": 1}, {}]}
    run_dag(producer())
    assert [run_dag(consumer()).xcoms["read"] for _ in range(2)] == [[{"rows": 3}], []]
    with pytest.raises(ValueError, match=r"does not wait for .*refunds.*it waits for s3://bucket/orders"):
        run_dag(consumer(), asset_events={REFUNDS.uri: {}})


def test_a_run_that_assets_start_has_a_date_on_airflow_3_only_if_given_one(dag_maker, run_dag, run_task):
    with dag_maker(schedule=[ORDERS]) as dag:
        load = BashOperator(task_id="load", bash_command="echo {{ ds }}")
    undated = failed(match="'ds' is undefined") if AIRFLOW >= (3, 0) else succeeded()
    assert [dag_maker.run()["load"], run_dag(dag)["load"]] == [undated] * 2
    assert run_dag(dag, logical_date=DAY) == {"load": succeeded("2025-03-02")}
    assert (run_task(load), run_task(load, logical_date=DAY)) == (undated, succeeded("2025-03-02"))


def test_dags_that_start_one_another_for_ever_are_reported(run_dag, monkeypatch):
    monkeypatch.setattr("pytest_windtunnel.running.driver._MOST_RUNS", 2)
    with new_dag("again") as dag:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="again")
    with pytest.raises(DagRunDriveError, match="in a circle"):
        run_dag(dag, follow=True)


@since(3, 4)
@pytest.mark.parametrize(("is_batched", "expected"), [(False, [1, 1]), (True, [2])])
def test_each_asset_event_gets_a_run_unless_the_dag_batches_them(run_dag, dag_maker, is_batched, expected):
    from airflow.sdk import AssetTriggeredTimetable

    with dag_maker("reader", schedule=AssetTriggeredTimetable(assets=ORDERS, batch_asset_events=is_batched)):
        step("count", lambda dag_run=None: len(dag_run.consumed_asset_events))
    with new_dag() as dag:
        step("first", outlets=[ORDERS])
        step("second", outlets=[ORDERS])
    assert [run["count"].xcom for run in run_dag(dag, follow=True).runs.values()] == expected


@since(3, 4)
def test_a_dag_that_assets_only_hold_back_gets_its_runs_from_the_clock(run_dag, dag_maker, next_runs):
    from airflow.sdk import AssetAndTimeSchedule, CronTriggerTimetable

    schedule = AssetAndTimeSchedule(
        timetable=CronTriggerTimetable("0 6 * * *", timezone="UTC"), assets=ORDERS
    )
    with dag_maker("reader", schedule=schedule) as reader:
        step("read")
    with new_dag() as dag:
        step("write", outlets=[ORDERS])
    assert run_dag(dag, follow=True).runs == {}
    assert next_runs(reader, after=DAY)[0].run_after == DAY + timedelta(hours=6)
