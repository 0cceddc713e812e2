"""Scheduled runs, backfills and reruns. Finding a Dag by its id is among the promises."""

from datetime import date, datetime, timedelta, timezone

import pytest
from airflow.timetables.interval import CronDataIntervalTimetable, DeltaDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable
from running.kit import AIRFLOW, Asset, boom, new_dag, step, task

from pytest_windtunnel.errors import DagRunDriveError
from pytest_windtunnel.matchers import failed, not_run, succeeded, upstream_failed


def march(day, hour=0, minute=0):
    return datetime(2025, 3, day, hour, minute, tzinfo=timezone.utc)


def ledger(schedule=None, load_arguments=None, **arguments):
    with new_dag(
        "ledger", schedule=schedule or CronDataIntervalTimetable("0 6 * * *", "UTC"), **arguments
    ) as dag:
        extract = step("extract", lambda data_interval_start=None: str(data_interval_start.date()))
        load = task(task_id="load", **load_arguments or {})(lambda day: day)(extract)
        load >> step("report")
        step("aside")
    return dag


def test_a_scheduled_run_is_the_schedulers(run_dag):
    result = run_dag(ledger(), scheduled="2025-03-01")

    run = result.dag_run
    assert result["load"].xcom == "2025-03-01"
    assert (run.run_type, run.logical_date) == ("scheduled", march(1, 6))
    assert (run.data_interval_start, run.data_interval_end) == (march(1, 6), march(2, 6))
    assert run.run_id == f"scheduled__2025-03-0{2 if AIRFLOW >= (3, 2) else 1}T06:00:00+00:00"
    if AIRFLOW >= (3, 0):
        assert (run.run_after, run.triggered_by.value) == (march(2, 6), "timetable")
    else:
        assert run.external_trigger is False


@pytest.mark.parametrize(
    ("arguments", "given", "expected"),
    [
        ({"schedule": CronTriggerTimetable("0 6 * * 1", timezone="UTC")}, date(2025, 3, 1), march(3, 6)),
        ({}, march(1, 6), march(1, 6)),
        ({}, "2025-03-01T06:01", march(2, 6)),
        ({"start_date": march(9)}, "2025-03-01", march(9, 6)),
        ({"schedule": "@once", "start_date": march(9)}, "2025-03-01", march(9)),
        # Its dates depend on its start, which is a million steps ago.
        (
            {"schedule": DeltaDataIntervalTimetable(timedelta(minutes=2)), "catchup": True}
            | {"start_date": datetime(2020, 1, 1, 0, 1, tzinfo=timezone.utc)},
            "2025-03-01",
            march(1, 0, 1),
        ),
    ],
)
def test_it_is_the_first_from_that_date_on(run_dag, arguments, given, expected):
    assert run_dag(ledger(**arguments), scheduled=given, only=[]).dag_run.logical_date == expected


def test_what_cannot_be_a_scheduled_run_is_refused(run_dag, backfill):
    with pytest.raises(ValueError, match="has no scheduled run on or after 2025-03-01"):
        run_dag(ledger(end_date=datetime(2021, 1, 1, tzinfo=timezone.utc)), scheduled="2025-03-01")
    with pytest.raises(ValueError, match="has no scheduled run"):
        run_dag(ledger([Asset("s3://bucket/orders")]), scheduled="2025-03-01")
    with pytest.raises(ValueError, match="gives a scheduled run its logical_date"):
        run_dag(ledger(), scheduled="2025-03-01", logical_date=march(1))
    with pytest.raises(ValueError, match="has no scheduled run from 2025-03-03 to 2025-03-01"):
        backfill(ledger(), "2025-03-03", "2025-03-01")
    with pytest.raises(ValueError, match="over 1,000 runs"):
        backfill(ledger(), "2020-01-01", "2025-03-01")


def test_a_backfill_includes_both_ends(backfill):
    runs = backfill(ledger(), "2025-03-01", "2025-03-03")

    assert runs
    assert [run["load"].xcom for run in runs] == ["2025-03-01", "2025-03-02", "2025-03-03"]
    assert len(backfill(ledger(), "2025-03-05", "2025-03-06T05:59")) == 1


@pytest.mark.parametrize("catchup", [True, False])
def test_a_failure_holds_later_runs_back_until_it_is_rerun(backfill, catchup):
    def load(context):
        return 1 / (context["logical_date"].day - 2)

    dag = ledger(load_arguments={"depends_on_past": True}, catchup=catchup)
    runs = backfill(dag, "2025-03-01", "2025-03-03", stub={"load": load})

    assert not runs
    assert [bool(run) for run in runs] == [True, False, False]
    assert runs[2].state == "running"
    assert runs[2] == {"extract": succeeded(), "aside": succeeded(), "load": not_run(), "report": not_run()}
    assert not runs[2].rerun("load")
    assert runs[1].rerun("load", stub={})
    assert runs[2].rerun("load")


def test_a_manual_run_that_is_held_back_is_still_an_error(run_dag):
    dag = ledger(load_arguments={"depends_on_past": True}, catchup=False)
    run_dag(dag, logical_date=march(1), stub={"load": ValueError})

    with pytest.raises(DagRunDriveError, match="depends_on_past"):
        run_dag(dag, logical_date=march(2))


def test_a_rerun_repeats_the_task_and_all_downstream(run_dag):
    first = run_dag(ledger(), stub={"aside": ValueError("boom")})

    again = first.rerun("load")

    assert again.order == ["load", "report"]
    assert again.run_id == first.run_id
    assert again["load"].xcom == first["load"].xcom
    assert [first["load"].tries, again["load"].tries, again["extract"].tries] == [1, 2, 1]
    assert again["aside"] == failed(ValueError)
    assert sorted(again.rerun().order) == ["aside", "extract", "load", "report"]
    with pytest.raises(ValueError, match="rerun: 'lod' matches no task"):
        first.rerun("lod")


def test_a_rerun_has_its_retries_again_and_leaves_the_first_result_alone(run_dag):
    first = run_dag(ledger(load_arguments={"retries": 1}), stub={"load": TimeoutError})

    again = first.rerun("load", stub={"load": lambda context: 1 / (context["ti"].try_number - 3)})

    assert (again["load"].xcom, again["load"].tries, again["load"].error) == (1, 4, None)
    assert again
    assert (first["load"], first["report"], first.state) == (
        failed(TimeoutError),
        upstream_failed(),
        "failed",
    )


def test_a_rerun_takes_in_setups_and_one_mapped_instance(dag_maker):
    with dag_maker():
        create = step("create")
        doubled = task(task_id="double")(lambda x: x * 2).expand(x=[1, 2])
        total = task(task_id="total")(lambda values: sum(values))(doubled)
        create >> doubled
        total >> step("drop").as_teardown(setups=create)

    again = dag_maker.run().rerun("double[1]")

    assert again.order == ["create", "double[1]", "total", "drop"]
    assert again["total"].xcom == 6
    assert "double[0]" in again.rerun("create", "double[1]").order


def test_a_run_with_a_failed_task_is_false_though_airflow_calls_it_a_success(dag_maker):
    with dag_maker():
        step("copy", boom) >> step("tidy", trigger_rule="all_done")

    result = dag_maker.run()

    assert (result.state, result.success, bool(result)) == ("success", True, False)


def test_asset_events_are_those_that_this_run_sent(run_dag):
    orders = Asset("s3://bucket/orders")
    with new_dag() as dag:
        send = step(
            "send", lambda outlet_events=None: outlet_events[orders].extra.update(rows=3), outlets=[orders]
        )
        send >> step("broken", boom, outlets=[Asset("s3://bucket/never")])

    run_dag(dag, logical_date=march(1))
    result = run_dag(dag, logical_date=march(2))

    assert [(event.uri, event.extra, event.source_task_id) for event in result.asset_events] == [
        ("s3://bucket/orders", {"rows": 3}, "send")
    ]
    assert len(result.rerun("send").asset_events) == 1
    assert result.rerun("broken").asset_events == []


def test_a_dag_with_tags_and_assets_can_be_stored_again_and_again(run_dag):
    with new_dag(
        tags=["shop"], schedule=[Asset("s3://bucket/orders")], owner_links={"me": "https://example.com"}
    ) as dag:
        step("count", outlets=[Asset("s3://bucket/stock")], inlets=[Asset("s3://bucket/orders")])

    for day in (1, 2, 3):
        assert run_dag(dag, logical_date=march(day))


def test_a_search_path_of_the_servers_leads_to_the_projects_folder(project):
    dag = """
        from airflow import DAG
        from airflow.decorators import task

        with DAG("load", schedule=None, template_searchpath="/opt/absent/airflow/include/sql"):
            @task(templates_exts=[".sql"], templates_dict={"query": "rows.sql"}, email="a@example.com")
            def load(templates_dict=None):
                return templates_dict["query"]

            load()
    """
    test = """
        def test_found(run_dag):
            assert run_dag("load", only=[])
            assert run_dag("load")["load"].xcom == "select 'load'"

        def test_failed_and_mailed(run_dag):
            assert run_dag("load", stub={"load": ValueError("no rows")})
    """
    project.write(
        {"dags/load.py": dag, "include/sql/rows.sql": "select '{{ dag.dag_id }}'", "test_load.py": test}
    )

    run = project.run("--dag-folder=dags").expect(1)

    assert list(run.failures) == ["test_failed_and_mailed"]
    assert "The sandbox has no Connection" not in run.output
