from datetime import datetime, timezone

import pytest
from running.kit import (
    DAG,
    BaseHook,
    BashOperator,
    PythonOperator,
    PythonSensor,
    Variable,
    exceptions,
    get_current_context,
    task,
    task_group,
    variable_or,
)

from pytest_windtunnel.matchers import TaskOutcome, failed, rendered, succeeded
from pytest_windtunnel.taskinstance import DagRunDriveError

DATE = datetime(2024, 3, 1, tzinfo=timezone.utc)


def calling(body, **arguments):
    return PythonOperator(task_id="work", python_callable=body, **arguments)


def new_dag(dag_id="orders"):
    return DAG(dag_id, schedule=None, start_date=DATE)


def test_an_operator_without_a_dag_runs_and_is_left_without_one(run_task):
    operator = calling(lambda ds, params, ti: [ds, params["region"], ti.run_id, ti.try_number])
    result = run_task(operator, logical_date=DATE, params={"region": "eu"}, try_number=2)
    assert result == succeeded(["2024-03-01", "eu", "in-process-test", 2])
    assert result.xcoms == {"return_value": result.xcom}
    assert not operator.has_dag()


def test_the_result_unpacks_and_the_fixture_remembers_it(run_task):
    state, _, error = run_task(calling(lambda: 1 / 0), run_id="mine")
    assert (state, run_task.state, run_task.dagrun.run_id) == ("failed", "failed", "mine")
    assert isinstance(error, ZeroDivisionError)
    assert run_task.error is error


def test_a_failure_with_tries_left_is_up_for_retry(run_task):
    operator = calling(lambda: 1 / 0, retries=1)
    assert run_task(operator) == TaskOutcome("up_for_retry", error_type=ZeroDivisionError)
    assert run_task(operator, try_number=2) == failed(ZeroDivisionError)


def test_callbacks_run_only_when_asked(run_task):
    called = []
    operator = calling(lambda: None, on_success_callback=called.append)
    run_task(operator)
    assert called == []
    run_task(operator, run_callbacks=True)
    assert len(called) == 1


def test_xcoms_are_seeded_per_upstream_task_and_key(run_task):
    with new_dag():
        eu, us = (task(task_id=name)(lambda: None)() for name in ("eu", "us"))
        total = task(task_id="total")(lambda a, b, ti=None: [a, b, ti.xcom_pull(task_ids="us", key="rows")])(
            eu, us
        )
    result = run_task(total, xcoms={"eu": 1, "us": 2, ("us", "rows"): 3, ("eu", "rows"): 4})
    assert result == succeeded([1, 2, 3])
    assert run_task(total, xcoms={"eu": 5}) == succeeded([5, None, None])


def test_a_seeded_dict_feeds_the_keys_of_multiple_outputs(run_task):
    with new_dag():
        parts = task(task_id="split", multiple_outputs=True)(lambda: {})()
        use = task(task_id="use")(lambda head: head)(parts["head"])
    assert run_task(use, xcoms={"split": {"head": "h"}}) == succeeded("h")


def test_a_seed_under_a_key_alone_answers_for_whoever_is_upstream(run_task):
    result = run_task(calling(lambda ti: ti.xcom_pull(task_ids="extract", key="rows") + 1), xcoms={"rows": 2})
    assert result.xcoms == {"rows": 2, "return_value": 3}


def test_xcoms_are_remembered_and_kept_apart_by_dag_task_index_and_key(run_task):
    def pull(ti):
        return [
            ti.xcom_pull(task_ids="echo", map_indexes=1),
            list(ti.xcom_pull(task_ids="echo")),
            ti.xcom_pull(task_ids="echo", key="other", map_indexes=1),
            ti.xcom_pull(task_ids="absent"),
        ]

    with new_dag("first"):
        echo = task(task_id="echo")(lambda x: x).expand(x=["a", "b"])
        reader = calling(pull)
    with new_dag("second"):
        stranger = calling(lambda ti: ti.xcom_pull(task_ids="echo", map_indexes=1))
    for index in (0, 1):
        run_task(echo, map_index=index)
    run_task.xcom.assert_pushed("return_value", "b")
    assert run_task(reader) == succeeded(["b", ["a", "b"], None, None])
    assert run_task.xcom.get(task_id="echo", map_index=0) == "a"
    assert run_task(stranger) == succeeded(None)
    with pytest.raises(AssertionError, match="No XCom"):
        run_task.xcom.assert_pushed("return_value")


def test_mapped_tasks_take_and_give_seeded_lists(run_task):
    with new_dag():
        doubled = task(task_id="double")(lambda x: x * 2).expand(x=task(task_id="numbers")(lambda: [])())
        total = task(task_id="total")(lambda values: sum(values))(doubled)
    assert run_task(doubled, map_index=1, xcoms={"numbers": [5, 6]}) == succeeded(12)
    assert run_task(total, xcoms={"double": [1, 2, 3]}) == succeeded(6)


def test_a_task_in_a_mapped_group_gets_its_own_index(run_task):
    with new_dag() as dag:

        @task_group
        def each(number):
            task(task_id="second")(lambda x: x)(task(task_id="first")(lambda x: x)(number))

        each.expand(number=[1, 2, 3])
    assert run_task(dag.get_task("each.second"), map_index=1, xcoms={"each.first": [7, 8, 9]}) == succeeded(8)


def test_secrets_are_those_given_even_against_the_environment(run_task, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_REGION", "from the shell")

    def look_up():
        connection = BaseHook.get_connection("db")
        return [
            Variable.get("region"),
            variable_or("absent", "no"),
            connection.schema,
            connection.extra_dejson,
        ]

    secrets = {"variables": {"region": "eu"}, "connections": {"db": {"schema": "s", "extra": '{"a": 1}'}}}
    assert run_task(calling(look_up), **secrets) == succeeded(["eu", "no", "s", {"a": 1}])
    assert run_task(calling(look_up)) == failed()


def test_the_seeding_fixtures_reach_a_task_too(run_task, airflow_variables):
    airflow_variables({"region": "eu"})
    assert run_task(calling(lambda: Variable.get("region"))) == succeeded("eu")


def test_a_sensor_that_is_never_met_times_out_at_once(run_task):
    assert run_task(PythonSensor(task_id="s", python_callable=lambda: False)) == failed(
        exceptions.AirflowSensorTimeout
    )


def test_rendering_gives_a_copy_and_runs_nothing(render_task):
    command = "exit 1 {{ ds }} {{ var.value.region }} {{ extra }} {{ ti.xcom_pull(task_ids='up') }}"
    operator = BashOperator(task_id="b", bash_command=command)
    arguments = {"variables": {"region": "eu"}, "xcoms": {("up", "return_value"): 4}, "logical_date": DATE}
    copy = render_task(operator, context_overrides={"extra": "x"}, **arguments)
    assert rendered(bash_command="exit 1 2024-03-01 eu x 4") == copy
    assert operator.bash_command == command


def test_a_task_has_started_by_the_time_that_it_is_rendered(render_task):
    stamp = BashOperator(task_id="stamp", bash_command="{{ ti.start_date.year >= 2025 }}")

    assert render_task(stamp).bash_command == "True"


def test_rendering_unmaps_a_mapped_task(render_task, task_context):
    with new_dag():
        mapped = BashOperator.partial(task_id="b").expand(bash_command=["a", "b {{ ds }}"])
    assert render_task(mapped, map_index=1, logical_date=DATE).bash_command == "b 2024-03-01"
    with pytest.raises(ValueError, match="pass map_index"):
        render_task(mapped)
    with pytest.raises(ValueError, match="render=False"), task_context(mapped, map_index=0, render=False):
        pass


def test_a_context_is_the_inside_of_a_task(task_context):
    with task_context(calling(lambda: get_current_context()["ds"]), logical_date=DATE) as handle:
        assert handle.task.execute(handle.context) == "2024-03-01"
        handle.ti.xcom_push("rows", 3)
        assert handle.xcoms == {"rows": 3}
    assert handle.xcoms == {"rows": 3}
    with pytest.raises(Exception, match="no context was found"):
        get_current_context()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"xcoms": {1: 2}}, "is seeded under"),
        ({"variables": {"a": {1}}}, "JSON can hold"),
        ({"variable": {}}, r"run_task\(\) has no argument"),
    ],
)
def test_a_wrong_seed_is_refused(run_task, arguments, message):
    with pytest.raises(TypeError, match=message):
        run_task(calling(print), **arguments)


def test_only_an_operator_can_be_run(run_task):
    with pytest.raises(TypeError, match="Pass an operator"):
        run_task(task(lambda: None))


@pytest.mark.requires_airflow3
def test_messages_to_the_supervisor_are_kept(run_task):
    assert [type(message).__name__ for message in run_task(calling(lambda: 1)).sent][-2:] == [
        "SetXCom",
        "SucceedTask",
    ]


@pytest.mark.requires_airflow3
def test_a_question_for_the_database_names_the_fixtures_that_have_one(run_task):
    with pytest.raises(DagRunDriveError, match="use dag_maker or run_dag"):
        run_task(calling(lambda ti: ti.get_dagrun_state("other", "run")))


@pytest.mark.requires_airflow3
def test_a_runtime_instance_talks_to_the_mock(create_runtime_ti, mock_supervisor_comms):
    ti = create_runtime_ti(calling(print))
    assert (ti.dag_id, ti.run_id, ti.get_template_context()["ts"]) == (
        "test_dag",
        "test_run",
        "2024-12-01T01:00:00+00:00",
    )
    ti.xcom_push("rows", 3)
    assert mock_supervisor_comms.send.call_args.args[0].value == 3
