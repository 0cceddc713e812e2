import sys
from datetime import datetime, timedelta, timezone

import pytest
from airflow.timetables.base import DagRunInfo, DataInterval, Timetable
from airflow.timetables.interval import CronDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable
from running.kit import DAG, EmptyOperator
from sqlalchemy.exc import IntegrityError


def utc(*parts):
    return datetime(*parts, tzinfo=timezone.utc)


def is_now(moment):
    return abs(moment - datetime.now(timezone.utc)) < timedelta(minutes=5)


def interval_of(run):
    return run.data_interval_start, run.data_interval_end


DAILY_AT_SIX = CronDataIntervalTimetable("0 6 * * *", timezone="UTC")


class Weekly(Timetable):
    def infer_manual_data_interval(self, *, run_after):
        return DataInterval(run_after - timedelta(hours=1), run_after)

    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        start = last_automated_data_interval.end if last_automated_data_interval else restriction.earliest
        return DagRunInfo.interval(start, start + timedelta(days=7))


@pytest.fixture
def make(dag_maker):
    def make(*args, **kwargs):
        with dag_maker(*args, **kwargs):
            EmptyOperator(task_id="only")
        return dag_maker

    return make


@pytest.fixture
def default_date(monkeypatch):
    return lambda value: monkeypatch.setattr(sys.modules[__name__], "DEFAULT_DATE", value, raising=False)


def test_the_start_date_is_2016_when_nothing_names_one(make):
    maker = make()
    assert (
        maker.start_date == maker.dag.start_date == maker.dag.get_task("only").start_date == utc(2016, 1, 1)
    )


def test_the_start_date_climbs_from_the_module_to_default_args_to_the_keyword(make, default_date):
    default_date(utc(2020, 1, 1))
    defaults = {"start_date": utc(2021, 1, 1)}
    assert make().start_date == utc(2020, 1, 1)
    assert make(default_args=defaults).start_date == utc(2021, 1, 1)
    assert make(default_args=defaults, start_date=utc(2022, 1, 1)).start_date == utc(2022, 1, 1)


def test_a_default_date_that_is_no_datetime_is_ignored(make, default_date):
    default_date("2020-01-01")
    assert make().start_date == utc(2016, 1, 1)


def test_an_explicit_none_means_no_start_date_and_a_run_dated_now(make, default_date):
    default_date(utc(2020, 1, 1))
    maker = make(start_date=None, schedule=None)
    assert maker.start_date is None
    assert maker.dag.start_date is None
    assert is_now(maker.create_dagrun().logical_date)


def test_a_bare_run_is_manual_running_named_test_and_at_the_start_date(make):
    run = make(end_date=utc(2016, 1, 2)).create_dagrun()
    assert (run.run_id, run.run_type, run.state) == ("test", "manual", "running")
    assert run.logical_date == run.start_date == utc(2016, 1, 1)
    assert [ti.task.task_id for ti in run.task_instances] == ["only"]


def test_a_second_bare_run_collides_and_the_test_can_go_on(make):
    maker = make()
    maker.create_dagrun()
    with pytest.raises(IntegrityError, match="its own run_id"):
        maker.create_dagrun()
    assert maker.create_dagrun(run_id="next", logical_date=utc(2016, 1, 2)).run_id == "next"


def test_naming_the_run_type_even_as_manual_generates_the_id(make):
    assert make().create_dagrun(run_type="manual").run_id == "manual__2016-01-01T00:00:00+00:00"


def test_a_scheduled_run_is_the_timetables_first(make):
    run = make(schedule=DAILY_AT_SIX, catchup=True).create_dagrun(run_type="scheduled")
    assert run.run_id == "scheduled__2016-01-01T06:00:00+00:00"
    assert run.logical_date == utc(2016, 1, 1, 6)
    assert interval_of(run) == (utc(2016, 1, 1, 6), utc(2016, 1, 2, 6))


def test_a_scheduled_run_of_an_unscheduled_dag_falls_back_on_the_start_date_and_then_now(make):
    assert make(schedule=None).create_dagrun(run_type="scheduled").logical_date == utc(2016, 1, 1)
    assert is_now(make(schedule=None, start_date=None).create_dagrun(run_type="scheduled").logical_date)


def test_the_interval_is_inferred_by_the_run_type(make):
    date = utc(2016, 1, 5, 6)
    manual = make(schedule=DAILY_AT_SIX).create_dagrun(logical_date=date)
    scheduled = make(schedule=DAILY_AT_SIX).create_dagrun(logical_date=date, run_type="scheduled")
    assert interval_of(manual) == (utc(2016, 1, 4, 6), date)
    assert interval_of(scheduled) == (date, utc(2016, 1, 6, 6))


def test_a_custom_timetable_needs_no_plugin_and_gives_its_own_interval(make):
    run = make(schedule=Weekly()).create_dagrun(run_type="scheduled")
    assert interval_of(run) == (utc(2016, 1, 1), utc(2016, 1, 8))


@pytest.mark.parametrize(
    "timetable", [Weekly(), CronTriggerTimetable("0 6 * * *", timezone="UTC", interval=timedelta(hours=1))]
)
def test_a_timetable_that_automated_inference_rejects_gets_the_manual_interval(make, timetable):
    run = make(schedule=timetable).create_dagrun(run_type="scheduled", logical_date=utc(2016, 2, 1, 6))
    assert interval_of(run) == (utc(2016, 2, 1, 5), utc(2016, 2, 1, 6))


def test_a_plain_tuple_serves_as_the_interval(make):
    pair = (utc(2016, 1, 1), utc(2016, 3, 1))
    assert interval_of(make().create_dagrun(data_interval=pair)) == pair


@pytest.mark.requires_airflow3
def test_run_after_is_the_end_of_the_interval(make):
    run = make(schedule=DAILY_AT_SIX, catchup=True).create_dagrun(run_type="scheduled")
    assert run.run_after == utc(2016, 1, 2, 6)
    assert run.triggered_by.value == "test"


@pytest.mark.requires_airflow3
def test_an_explicit_none_makes_a_run_without_a_date(make):
    run = make().create_dagrun(logical_date=None)
    assert (run.logical_date, *interval_of(run)) == (None, None, None)
    assert is_now(run.run_after)


@pytest.mark.requires_airflow3
def test_execution_date_is_a_deprecated_name_for_logical_date(make):
    with pytest.warns(DeprecationWarning, match="logical_date"):
        assert make().create_dagrun(execution_date=utc(2017, 1, 1)).logical_date == utc(2017, 1, 1)


@pytest.mark.requires_airflow2
@pytest.mark.parametrize("arguments", [{"logical_date": None}, {"run_after": utc(2016, 1, 1)}])
def test_airflow_2_refuses_what_only_3_has(make, arguments):
    with pytest.raises(ValueError, match="needs Airflow 3"):
        make().create_dagrun(**arguments)


def test_the_default_dag_id_names_the_test_and_differs_by_call(make):
    first, second = make().dag.dag_id, make().dag.dag_id
    assert first != second
    assert first.startswith("test_the_default_dag_id_names_the_test_and_differs_by_call-")


@pytest.mark.parametrize("awkward", ["a b/ü::[x]" * 40], ids=lambda value: value)
def test_any_test_name_gives_a_valid_dag_id(make, awkward):
    assert make().run().success


@pytest.mark.parametrize("run_type", ["manual", "scheduled"])
def test_run_dag_derives_its_ids_and_dates_every_run_type_now(run_dag, run_type):
    with DAG("old", schedule=DAILY_AT_SIX, start_date=utc(2016, 1, 1), catchup=True) as dag:
        EmptyOperator(task_id="only")
    first, second = (run_dag(dag, dag_run_kwargs={"run_type": run_type}) for _ in range(2))
    assert first.run_id != second.run_id
    for result in (first, second):
        prefix, _, digest = result.run_id.rpartition("-")
        assert (prefix, len(digest)) == ("manual__pytest-windtunnel-old", 16)
        assert is_now(result.dag_run.logical_date)
        assert result.dag_run.run_type == run_type
