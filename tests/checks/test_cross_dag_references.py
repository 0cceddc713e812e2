import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

ITEM = "test_cross_dag_references"
EMPTY = "EmptyOperator(task_id='t')"
AT_TWO = "schedule='0 2 * * *'"
TIMETABLES = "from airflow.timetables.trigger import CronTriggerTimetable; import pendulum"


def sensor(more="", target="stock"):
    return f"ExternalTaskSensor(task_id='wait', external_dag_id={target!r}, {more})"


def trigger(conf):
    return f"TriggerDagRunOperator(task_id='go', trigger_dag_id='with_params', conf={conf})"


def waits_then_works(target, more=""):
    return f"{sensor(more, target)} >> EmptyOperator(task_id='work')"


TARGETS = {
    "circle_2": fine(waits_then_works("circle_3", "external_task_id='g.work'")),
    "circle_3": fine(
        "with TaskGroup('g'): " + waits_then_works("circle_1", "execution_delta=timedelta(days=-1)")
    ),
    "turn_2": fine(waits_then_works("turn_1")),
    "half_2": fine(waits_then_works("half_1", "external_task_id='first'")),
    "maybe_2": fine(waits_then_works("maybe_1")),
    "with_params": fine(EMPTY, dag="schedule=None, params={'size': Param(1, type='integer')}"),
    "stock": fine(
        "with TaskGroup('warehouse'): EmptyOperator(task_id='commit', outlets=[Asset('s3://lake/stock')])",
        dag=AT_TWO,
    ),
    "on_mondays": fine(EMPTY, dag="schedule='0 2 * * 1'"),
    "by_hand": fine(EMPTY, dag="schedule=None"),
    "by_asset": fine(EMPTY, dag="schedule=[Asset('s3://lake/stock')]"),
    "every_six_hours": fine(EMPTY, dag="schedule=timedelta(hours=6), catchup=True"),
}
WARNING = {
    "maybe_1": Spelling(
        "none of these sensors", "task.short_circuit(lambda: 1, task_id='c')() >> " + sensor(target="maybe_2")
    ),
}
FAILING = {
    "own_run": Spelling("waits for a run of its own Dag", sensor(target="own_run")),
    "own_run_by_template": Spelling("its own Dag", sensor(target="{{ dag.dag_id }}")),
    "own_later_task": Spelling("its own Dag", waits_then_works("own_later_task", "external_task_id='work'")),
    "own_group": Spelling(
        "its own Dag", "with TaskGroup('g'): " + sensor("external_task_group_id='g'", "own_group")
    ),
    "circle_1": Spelling(
        "Dag 'circle_2', which waits for Dag 'circle_3', which waits for Dag 'circle_1'",
        waits_then_works("circle_2", "execution_delta=timedelta(days=1)"),
    ),
    "conf_that_the_params_refuse": Spelling("'size'", trigger({"size": "big"})),
    "the_second_name_of_an_asset": Spelling(
        "shares its URI",
        "EmptyOperator(task_id='t', outlets=[Asset(name='goods', uri='s3://lake/stock')])",
        applies=ON_3,
    ),
    "function_with_the_wrong_offset": Spelling(
        "never has", sensor("execution_date_fn=lambda when: when - timedelta(hours=2)")
    ),
    "one_of_several_tasks": Spelling(
        "waits for task 'audit', which Dag 'stock' does not have",
        sensor("external_task_ids=['warehouse.commit', 'audit']"),
        dag=AT_TWO,
    ),
    "misspelt_group": Spelling(
        "Did you mean 'warehouse'?", sensor("external_task_group_id='warehous'"), dag=AT_TWO
    ),
    "group_given_as_a_task": Spelling(
        "waits for task 'warehouse'", sensor("external_task_id='warehouse'"), dag=AT_TWO
    ),
    "marker": Spelling(
        "marks task 'wait'",
        "ExternalTaskMarker(task_id='m', external_dag_id='stock', external_task_id='wait')",
    ),
    "mapped_sensor": Spelling(
        "waits for task 'commit'",
        "ExternalTaskSensor.partial(task_id='w', external_dag_id='stock').expand(external_task_id=['commit'])",
        dag=AT_TWO,
    ),
    "pull_from_another_dag": Spelling(
        "pulls from task 'commit'",
        "BashOperator(task_id='t', bash_command='{{ ti.xcom_pull(\"commit\", \"stock\") }}')",
    ),
    "preset_against_cron": Spelling("such as timedelta(minutes=1320)", sensor()),
    "delta_with_the_wrong_sign": Spelling(
        "on a logical date that it never has",
        sensor("execution_delta=timedelta(hours=-1)"),
        dag="schedule='0 3 * * *'",
    ),
    "other_weekday": Spelling("never has", sensor(target="on_mondays"), dag="schedule='0 2 * * 2'"),
    "other_time_zone": Spelling(
        "never has",
        sensor(),
        dag=f"{AT_TWO}, start_date=pendulum.datetime(2025, 1, 1, tz='Asia/Tokyo')",
        before=TIMETABLES,
    ),
    "cron_against_an_interval": Spelling("never has", sensor(target="every_six_hours"), dag=AT_TWO),
    "runs_without_a_date": Spelling(
        "whose runs have no logical date", sensor(target="by_asset"), applies=ON_3
    ),
}
SILENT = {
    "own_previous_run": fine(sensor("execution_delta=timedelta(days=1)", "own_previous_run")),
    "own_run_while_it_runs": fine(sensor("allowed_states=['running']", "own_run_while_it_runs")),
    "own_parallel_task": fine(f"{EMPTY}\n" + sensor("external_task_id='t'", "own_parallel_task")),
    "own_task_of_the_run": fine(sensor("external_task_id='{{ params.t }}'", "own_task_of_the_run")),
    "own_task_that_needs_one": fine(
        f"""[{EMPTY}, {sensor("external_task_id='u'", "own_task_that_needs_one")}]"""
        " >> EmptyOperator(task_id='u', trigger_rule='one_success')"
    ),
    "turn_1": fine(waits_then_works("turn_2", "execution_delta=timedelta(days=1)")),
    "half_1": fine("EmptyOperator(task_id='first') >> " + waits_then_works("half_2")),
    "conf_that_the_params_take": fine(trigger({"size": 2, "other": "x"})),
    "conf_that_is_a_template": fine(trigger({"size": "{{ params.size }}"})),
    "function_with_the_right_offset": fine(
        sensor("execution_date_fn=lambda when, **_: when.subtract(hours=22)")
    ),
    "function_that_chooses": fine(
        sensor("execution_date_fn=lambda when: when if when.day else when.add(hours=2)")
    ),
    "hourly_meets_daily_once": fine(sensor(), dag="schedule='@hourly'"),
    "monthly_meets_a_monday": fine(sensor(target="on_mondays"), dag="schedule='0 2 1 * *'"),
    "meets_in_summer_time": fine(
        sensor(),
        dag="schedule=CronTriggerTimetable('0 4 * * *', timezone='Europe/Berlin')",
        before=TIMETABLES,
    ),
    "interval_moves_the_date": fine(
        sensor(),
        dag="schedule=CronTriggerTimetable('0 5 * * *', timezone='UTC', interval=timedelta(hours=3))",
        before=TIMETABLES,
    ),
    "target_started_by_hand": fine(sensor(target="by_hand")),
    "sensor_started_by_hand": fine(sensor(), dag="schedule=None"),
    "subclass_with_its_own_dates": fine(
        "Latest(task_id='w', external_dag_id='stock')",
        before="class Latest(ExternalTaskSensor):\n    def poke(self, context): ...",
    ),
    "templated_target": fine("TriggerDagRunOperator(task_id='t', trigger_dag_id='{{ run_id }}')"),
    "asset_by_reference": fine(EMPTY, dag="schedule=[Asset.ref(uri='s3://lake/stock')]", applies=ON_3),
}
OUTSIDE = {
    "misspelt_dag": Spelling(
        "Did you mean 'stock'?", "TriggerDagRunOperator.partial(task_id='t').expand(trigger_dag_id=['stok'])"
    ),
    "misspelt_asset": Spelling(
        "Did you mean 's3://lake/stock'?",
        EMPTY,
        dag="schedule=Asset('s3://lake/stock') & Asset('s3://lake/stocks')",
    ),
    "listed_dag": fine(sensor(target="finance_close")),
    "listed_asset": fine(EMPTY, dag="schedule=[Asset('s3://finance/ledger')]"),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, TARGETS, FAILING, WARNING, SILENT, OUTSIDE)


@pytest.fixture(scope="module")
def with_lists(new_project):
    options = ("-o", "airflow_external_dags=finance_*", "-o", "airflow_external_assets=s3://finance/*")
    return Verdicts(new_project(), ITEM, {"stock": TARGETS["stock"]}, OUTSIDE, options=options)


@each(FAILING)
def test_waiting_for_what_a_known_dag_never_gives_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_circle_that_a_branch_may_break_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT | TARGETS)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_unknown_dags_share_one_warning_and_unknown_assets_another(verdicts):
    verdicts.assert_warns("misspelt_dag")
    verdicts.assert_warns("misspelt_asset")
    assert "Also 'finance_close' at dags/listed_dag.py:3" in verdicts.warned("misspelt_dag")
    assert "Also 's3://finance/ledger'" in verdicts.warned("misspelt_asset")
    assert verdicts.warnings.count("SmokeWarning") == 2 + len(WARNING)


@pytest.mark.parametrize("kind", ["dag", "asset"])
def test_once_the_outside_ones_are_listed_any_other_fails(with_lists, kind):
    with_lists.assert_fails(f"misspelt_{kind}")
    with_lists.assert_silent(f"listed_{kind}")
