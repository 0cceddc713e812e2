from datetime import datetime, timezone

import pytest
from airflow.models import DagModel, DagRun, TaskInstance
from airflow.timetables.interval import CronDataIntervalTimetable
from running.kit import AIRFLOW, Asset, BashOperator, Deferring, EmptyOperator, PythonOperator, task
from sqlalchemy import select, text

from pytest_windtunnel.taskinstance import (
    TaskResolutionError,
    execute_dag_run,
    ordered_task_instances,
    run_task_instance,
)


def is_serialized(dag):
    return dag.__class__.__name__ == "SerializedDAG"


def test_the_block_yields_the_authored_dag_and_stores_it(dag_maker, session):
    with dag_maker("orders") as dag:
        EmptyOperator(task_id="start")
    assert dag is dag_maker.dag is dag_maker.dagbag.dags["orders"]
    assert dag.fileloc == __file__
    assert dag_maker.session is session
    assert dag_maker.dag_model is session.get(DagModel, "orders")
    assert is_serialized(dag_maker.serialized_dag)
    assert dag_maker.get_serialized_data()["dag"]["fileloc"] == __file__


def test_a_block_that_raises_stores_nothing(dag_maker, session):
    with pytest.raises(ZeroDivisionError), dag_maker("broken"):
        EmptyOperator(task_id=str(1 / 0))
    assert session.get(DagModel, "broken") is None


def test_asking_too_early_says_what_to_do(dag_maker):
    assert (dag_maker.start_date, dag_maker.serialized_dag) == (None, None)
    with pytest.raises(RuntimeError, match="with dag_maker"):
        _ = dag_maker.dag
    with dag_maker(), pytest.raises(RuntimeError, match="block ends"):
        dag_maker.create_dagrun()


def test_entering_again_adds_to_the_same_dag(dag_maker):
    dag = dag_maker("twice").dag
    with dag_maker:
        EmptyOperator(task_id="first")
    with dag_maker:
        EmptyOperator(task_id="second")
    assert dag_maker.dag is dag
    assert set(dag_maker.run().states) == {"first", "second"}


def test_an_id_can_be_made_again_with_other_tasks(dag_maker):
    for day, name in enumerate(("old", "new"), start=1):
        with dag_maker("same"):
            EmptyOperator(task_id=name)
        date = datetime(2020, 1, day, tzinfo=timezone.utc)
        assert dag_maker.run(dag_run_kwargs={"run_id": name, "logical_date": date}).order == [name]


def test_a_fileloc_need_not_exist(dag_maker):
    with dag_maker(fileloc="/nowhere/orders.py"):
        pass
    assert dag_maker.dag_model.fileloc == "/nowhere/orders.py"


@pytest.mark.requires_airflow3
def test_the_bundle_is_named_and_created(dag_maker, testing_dag_bundle, session):
    with dag_maker():
        pass
    assert (dag_maker.dag_model.bundle_name, dag_maker.dag_model.relative_fileloc) == (
        "dag_maker",
        "test_dag_maker.py",
    )
    with dag_maker(bundle_name="mine", bundle_version="v2", relative_fileloc="a/b.py"):
        pass
    assert (dag_maker.create_dagrun().bundle_version, dag_maker.dag_model.relative_fileloc) == (
        "v2",
        "a/b.py",
    )
    assert set(session.scalars(text("SELECT name FROM dag_bundle"))) == {"testing", "dag_maker", "mine"}


def test_the_proxy_becomes_the_serialized_dag_and_still_takes_tasks(dag_maker):
    with dag_maker(serialized=True) as dag:
        dag.task(task_id="inside")(lambda: 1)()
        PythonOperator(task_id="by_argument", python_callable=lambda: 2, dag=dag)
    assert is_serialized(dag)
    assert dag == dag_maker.serialized_dag
    assert not is_serialized(dag_maker.dag)

    dag.add_task(EmptyOperator(task_id="added"))
    assert "added" in dag.task_ids
    dag.task(task_id="decorated")(lambda: 3)()
    assert dag_maker.run().xcoms == {"inside": 1, "by_argument": 2, "decorated": 3}


@pytest.mark.need_serialized_dag
class TestTheMarker:
    def test_it_asks_for_the_proxy(self, dag_maker):
        with dag_maker() as dag:
            pass
        assert is_serialized(dag)

    def test_the_argument_wins(self, dag_maker):
        with dag_maker(serialized=False) as dag:
            assert dag is dag_maker.dag

    @pytest.mark.need_serialized_dag(False)
    def test_the_closest_one_wins(self, dag_maker):
        with dag_maker() as dag:
            assert dag is dag_maker.dag


def test_syncing_stores_edits_made_after_the_block(dag_maker):
    with dag_maker("one") as one:
        pass
    with dag_maker("two") as two:
        pass
    EmptyOperator(task_id="late", dag=one)
    EmptyOperator(task_id="later", dag=two)
    assert dag_maker.sync_dagbag_to_db().task_ids == ["later"]
    assert type(dag_maker.serialized_model).get_dag("one").task_ids == ["late"]


@pytest.mark.requires_airflow3
@pytest.mark.parametrize(("activate", "active"), [(True, ["orders"]), (False, [])])
def test_assets_are_activated_unless_declined(dag_maker, session, activate, active):
    with dag_maker(activate_assets=activate):
        EmptyOperator(task_id="make", outlets=[Asset("orders")])
    assert session.scalars(text("SELECT name FROM asset_active")).all() == active


def test_an_outlet_gives_an_event(dag_maker, session):
    with dag_maker():
        EmptyOperator(task_id="make", outlets=[Asset("s3://bucket/orders")])
    assert dag_maker.run().success
    table = "asset_event" if AIRFLOW >= (3, 0) else "dataset_event"
    assert session.scalars(text(f"SELECT source_task_id FROM {table}")).all() == ["make"]


def test_the_run_after_another_is_the_timetables_next(dag_maker):
    with dag_maker(schedule=CronDataIntervalTimetable("0 0 * * *", timezone="UTC"), catchup=True):
        EmptyOperator(task_id="only")
    second = dag_maker.create_dagrun_after(dag_maker.create_dagrun(run_type="scheduled"))
    assert second is dag_maker.dag_run
    assert (second.logical_date.day, second.data_interval_end.day, second.run_type) == (2, 3, "scheduled")


def test_there_is_no_run_after_the_last(dag_maker):
    with dag_maker(schedule="@once"):
        pass
    with pytest.raises(ValueError, match="no run after"):
        dag_maker.create_dagrun_after(dag_maker.create_dagrun(run_type="scheduled"))


@pytest.fixture
def pipeline(dag_maker):
    with dag_maker():

        @task
        def numbers():
            return [1, 2]

        @task
        def invert(number, ti=None):
            return [ti.try_number, 1 / (number - 1)]

        invert.expand(number=numbers())
    return dag_maker


def test_run_ti_leaves_a_task_with_unmet_dependencies_unrun(pipeline):
    assert pipeline.run_ti("invert").state is None


def test_run_ti_expands_a_mapped_task_and_raises_the_tasks_own_error(pipeline):
    run = pipeline.create_dagrun()
    assert pipeline.run_ti("numbers", run).state == "success"
    ti = pipeline.run_ti("invert", run, map_index=1)
    assert ti.xcom_pull("invert", map_indexes=1) == [1, 1.0]
    with pytest.raises(ZeroDivisionError):
        pipeline.run_ti("invert", run, map_index=0)
    found = ordered_task_instances(run, pipeline.dag)
    assert [(ti.map_index, ti.state) for ti in found] == [(-1, "success"), (0, "failed"), (1, "success")]


def test_run_ti_can_mark_success_or_run_again(dag_maker):
    calls = []
    with dag_maker():
        task(task_id="count")(lambda: calls.append(1))()
    run = dag_maker.create_dagrun()
    assert (dag_maker.run_ti("count", run, mark_success=True).state, calls) == ("success", [])
    dag_maker.run_ti("count", run)
    assert calls == []
    dag_maker.run_ti("count", run, ignore_ti_state=True)
    assert calls == [1]


@pytest.mark.parametrize(
    ("times", "run_triggerer", "state"), [(1, False, "deferred"), (1, True, "success"), (2, True, "deferred")]
)
def test_run_ti_resumes_a_deferred_task_once_when_asked(dag_maker, times, run_triggerer, state):
    with dag_maker():
        Deferring(task_id="wait", times=times)
    assert dag_maker.run_ti("wait", run_triggerer=run_triggerer).state == state


def test_wrong_arguments_are_refused_by_name(pipeline):
    run = pipeline.create_dagrun()
    with pytest.raises(ValueError, match=r"\['invert', 'numbers'\]"):
        pipeline.create_ti("typo", run)
    with pytest.raises(ValueError, match=r"No instance 'invert\[5\]'"):
        pipeline.create_ti("invert", run, map_index=5)
    with pytest.raises(ValueError, match="not both"):
        pipeline.run(run, dag_run_kwargs={})
    with pipeline("other"):
        pass
    with pytest.raises(ValueError, match="not 'other'"):
        pipeline.run(run)


def test_run_finishes_a_run_begun_by_hand_and_updates_the_tests_objects(dag_maker):
    with dag_maker():
        task(task_id="first")(lambda: 1)() >> task(task_id="second")(lambda: 2)()
    run = dag_maker.create_dagrun()
    held = list(run.task_instances)
    assert run_task_instance(run.get_task_instance("first")).state == "success"
    result = execute_dag_run(run, dag_maker.dag)
    assert (result.order, result.xcoms) == (["second"], {"first": 1, "second": 2})
    assert (run.state, [ti.state for ti in held]) == ("success", ["success", "success"])


def test_an_instance_of_an_unknown_dag_asks_for_its_operator(dag_maker, monkeypatch):
    with dag_maker(serialized=True):
        EmptyOperator(task_id="only")
    (ti,) = dag_maker.create_dagrun().task_instances
    monkeypatch.setattr("pytest_windtunnel.running.dags.authored", {})
    with pytest.raises(TaskResolutionError, match="pass its operator"):
        run_task_instance(ti)


def test_cleanup_deletes_the_makers_rows_and_no_others(pipeline, session, airflow_variables):
    airflow_variables({"kept": "yes"})
    pipeline.run()
    pipeline.cleanup()
    assert [session.scalars(select(model)).all() for model in (DagModel, DagRun, TaskInstance)] == [
        [],
        [],
        [],
    ]
    assert session.scalar(text("SELECT count(*) FROM variable")) == 1


def test_create_task_instance_gives_a_stored_instance(create_task_instance, session):
    ti = create_task_instance(state="queued", dagrun_state="queued", run_id="mine", tags=["a"], pool="p")
    assert isinstance(ti, TaskInstance)
    assert (ti.dag_id, ti.task_id, ti.run_id, ti.pool, ti.dag_run.state) == (
        "dag",
        "op1",
        "mine",
        "p",
        "queued",
    )
    ti.state = "failed"
    session.merge(ti)
    session.commit()
    assert session.scalar(select(TaskInstance.state)) == "failed"


def test_an_operators_instance_renders_and_runs(create_task_instance_of_operator):
    ti = create_task_instance_of_operator(BashOperator, dag_id="d", task_id="t", bash_command="echo {{ ds }}")
    assert ti.render_templates().bash_command == "echo 2016-01-01"
    assert ti.run().task.bash_command == "echo 2016-01-01"
    assert ti.state == "success"
    assert ti.get_template_context()["ti"].xcom_pull(task_ids="t") == "2016-01-01"


def test_create_dummy_dag_gives_a_dag_its_task_and_a_scheduled_run(create_dummy_dag, session):
    dag, operator = create_dummy_dag()
    assert (dag.dag_id, dag.tasks, operator.task_id) == ("dag", [operator], "op1")
    create_dummy_dag("no_run", with_dagrun_type=None)
    assert session.execute(select(DagRun.dag_id, DagRun.run_type)).all() == [("dag", "scheduled")]


def test_create_task_of_operator_makes_no_run(create_task_of_operator, session):
    assert create_task_of_operator(EmptyOperator, dag_id="d", task_id="t").dag_id == "d"
    assert session.scalars(select(DagRun)).all() == []
