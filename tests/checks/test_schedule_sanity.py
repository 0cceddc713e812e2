import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

ITEM = "test_schedule_sanity"
EMPTY = "EmptyOperator(task_id='t')"
TIMETABLE = "from airflow.timetables.trigger import CronTriggerTimetable"
FAILING = {
    "upstream_that_has_ended": Spelling(
        "left out of the next run by its end_date",
        "EmptyOperator(task_id='old', end_date=datetime(2025, 2, 1)) >> " + EMPTY,
        dag="schedule='@daily', catchup=False",
    ),
    "thirtieth_of_february": Spelling(
        "cannot compute its first run", EMPTY, dag="schedule='0 0 30 2 *', catchup=True"
    ),
    "impossible_day_in_a_timetable": Spelling(
        "0 0 31 6,9 *",
        EMPTY,
        dag="schedule=CronTriggerTimetable('0 0 31 6,9 *', timezone='UTC')",
        before=TIMETABLE,
    ),
    "end_of_the_dag": Spelling(
        "has an end_date before", EMPTY, dag="schedule='@daily', end_date=datetime(2024, 1, 1)"
    ),
    "end_of_one_task": Spelling(
        "task 'g.old'",
        f"{EMPTY}\nwith TaskGroup('g'): EmptyOperator(task_id='old', end_date=datetime(2024, 1, 1))",
    ),
    "start_of_a_mapped_task": Spelling(
        "has an end_date before",
        "BashOperator.partial(task_id='t', start_date=datetime(2026, 1, 1)).expand(bash_command=['ls'])",
        dag="schedule='@daily', end_date=datetime(2025, 6, 1)",
    ),
    "no_run_between_the_dates": Spelling(
        "has no run between", EMPTY, dag="schedule='0 0 1 6 *', end_date=datetime(2025, 3, 1)"
    ),
    "interval_in_default_args": Spelling(
        "'schedule_interval' in default_args",
        EMPTY,
        dag="default_args={'schedule_interval': timedelta(hours=1)}",
    ),
    "schedule_in_a_decorated_dag": Spelling(
        "'schedule' in default_args",
        f"@dag(start_date=datetime(2025, 1, 1), default_args=dict(schedule='@weekly'))\n"
        f"def weekly(): {EMPTY}\nweekly()",
        dag=None,
    ),
}
WARNING = {
    "every_minute_of_one_hour": Spelling("write '0 3 * * 1'", EMPTY, dag="schedule='* 3 * * 1'"),
    "every_minute_in_a_timetable": Spelling(
        "60 runs", EMPTY, dag="schedule=CronTriggerTimetable('* */4 * * *', timezone='UTC')", before=TIMETABLE
    ),
    "daily_either_way": Spelling(
        "Airflow 2's default", EMPTY, dag="default_args={'schedule_interval': '@daily'}", applies=not ON_3
    ),
    "no_task": Spelling("has no task", "pass"),
    "two_schedules": Spelling(
        "where it is ignored", EMPTY, dag="schedule='@daily', default_args={'schedule': '@hourly'}"
    ),
    "limit_in_default_args": Spelling(
        "'max_active_runs'", EMPTY, dag="schedule=None, default_args={'max_active_runs': 1}"
    ),
}
SILENT = {
    "every_minute": fine(EMPTY, dag="schedule='* * * * *'"),
    "every_minute_of_the_working_day": fine(EMPTY, dag="schedule='* 9-17 * * 1-5'"),
    "every_minute_spelt_out": fine(EMPTY, dag="schedule='0-59 3 * * *'"),
    "downstream_that_has_ended": fine(
        EMPTY + " >> EmptyOperator(task_id='old', end_date=datetime(2025, 2, 1))",
        dag="schedule='@daily', catchup=False",
    ),
    "schedule_passed_on": fine(EMPTY, dag="schedule='@daily', default_args={'schedule': '@daily'}"),
    "schedule_for_a_taskflow_function": fine(
        "task(lambda schedule: 1, task_id='t')()", dag="schedule=None, default_args={'schedule': 'mornings'}"
    ),
    "ended_long_ago": fine(EMPTY, dag="schedule='@daily', catchup=False, end_date=datetime(2025, 2, 1)"),
    "one_day_only": fine(EMPTY, dag="schedule='@daily', end_date=datetime(2025, 1, 1)"),
    "friday_the_thirty_first": fine(EMPTY, dag="schedule='0 0 31 4,5 5'"),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT)


@each(FAILING)
def test_a_dag_or_task_that_is_never_scheduled_as_written_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_another_ignored_setting_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
