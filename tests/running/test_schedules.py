from datetime import datetime, timedelta, timezone

import pendulum
import pytest
from airflow.timetables.events import EventsTimetable
from airflow.timetables.interval import CronDataIntervalTimetable, DeltaDataIntervalTimetable
from airflow.timetables.trigger import CronTriggerTimetable
from running.kit import START, Asset, new_dag


def march(day, hour=0):
    return datetime(2025, 3, day, hour, tzinfo=timezone.utc)


@pytest.mark.parametrize("catchup", [False, True])
def test_a_run_has_its_time_date_and_interval(next_runs, catchup):
    dag = new_dag(schedule=CronDataIntervalTimetable("0 6 * * 1-5", "UTC"), catchup=catchup)
    assert next_runs(dag, after=march(6, 6), count=2) == [
        (march(7, 6), march(6, 6), (march(6, 6), march(7, 6))),
        (march(10, 6), march(7, 6), (march(7, 6), march(10, 6))),
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            {"schedule": CronTriggerTimetable("0 9 * * *", timezone="America/New_York")},
            [(8, 14), (9, 13), (10, 13)],
        ),
        (
            {
                "schedule": DeltaDataIntervalTimetable(timedelta(days=1)),
                "start_date": START + timedelta(hours=5),
                "catchup": True,
            },
            [(8, 5), (9, 5), (10, 5)],
        ),
        (
            {"schedule": DeltaDataIntervalTimetable(timedelta(hours=6)), "catchup": False},
            [(8, 6), (8, 12), (8, 18)],
        ),
        ({"schedule": CronTriggerTimetable("@daily", timezone="UTC"), "end_date": march(9)}, [(9, 0)]),
        (
            {"schedule": CronTriggerTimetable("@daily", timezone="UTC"), "start_date": march(20)},
            [(20,), (21,), (22,)],
        ),
        ({"schedule": EventsTimetable([pendulum.instance(march(day)) for day in (1, 15)])}, [(15,)]),
        ({"schedule": "@once", "start_date": march(9)}, [(9,)]),
        ({"schedule": "@continuous", "max_active_runs": 1, "start_date": march(1), "end_date": march(2)}, []),
        ({"schedule": None}, []),
        ({"schedule": [Asset("s3://bucket/orders")]}, []),
    ],
)
def test_each_kind_of_schedule(next_runs, arguments, expected):
    scheduled = next_runs(new_dag(**arguments), after=march(8), count=3)
    assert [run.run_after for run in scheduled] == [march(*moment) for moment in expected]


def test_the_default_is_the_next_run_from_now(next_runs):
    before = datetime.now(timezone.utc)
    (run,) = next_runs(new_dag(schedule="@hourly"))
    assert before < run.run_after <= datetime.now(timezone.utc) + timedelta(hours=1)
    with pytest.raises(ValueError, match="count"):
        next_runs(new_dag(), count=0)
