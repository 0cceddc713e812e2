from datetime import timedelta
from unittest import mock

import pytest
from running.kit import (
    Asset,
    BashOperator,
    DateTimeSensorAsync,
    Deferring,
    EmptyOperator,
    PythonSensor,
    boom,
    exceptions,
    new_dag,
    since,
    step,
    task,
)

from pytest_windtunnel.matchers import failed, skipped, succeeded, upstream_failed


def test_keys_are_ids_globs_and_classes_and_values_are_returned_raised_or_called(run_dag):
    with new_dag(params={"limit": 1}) as dag:
        for name in ("export_a", "export_b", "other"):
            BashOperator(task_id=name, bash_command="exit {{ params.limit }}")
        step("load", retries=1) >> step("after")
        step("by_class")
        step("real", lambda: "real")
        EmptyOperator(task_id="empty")
    stub = {
        "export_*": [1, 2],
        BashOperator: None,
        "export_b": lambda context: context["task"].bash_command,
        "load": TimeoutError("too slow"),
        "by_class": KeyError,
        "empty": mock.Mock(return_value="called"),
    }
    result = run_dag(dag, conf={"limit": 5}, stub=stub)
    assert result == {
        "export_a": succeeded([1, 2]),
        "export_b": succeeded("exit 5"),
        "other": succeeded(None),
        "load": failed(TimeoutError, match="too slow"),
        "after": upstream_failed(),
        "by_class": failed(KeyError),
        "real": succeeded("real"),
        "empty": succeeded("called"),
    }
    assert result["load"].tries == 2
    assert run_dag(dag)["other"] == failed()


def test_a_stubbed_task_still_renders(dag_maker):
    with dag_maker():
        BashOperator(task_id="good", bash_command="echo {{ dag_run.conf.table }}")
        BashOperator(task_id="bad", bash_command="echo {{ typo }}")
    result = dag_maker.run(conf={"table": "orders"}, stub={"*": None})
    assert result == {"good": succeeded(), "bad": failed(match="typo")}
    assert result["good"].rendered["bash_command"] == "echo orders"


def test_a_stubs_value_is_mapped_over_split_and_sent_with_the_outlets(run_dag):
    orders = Asset("s3://bucket/orders")
    with new_dag() as dag:
        names = step("names", boom, outlets=[orders])
        task(task_id="fetch")(lambda name: boom()).expand(name=names)
        task(task_id="size")(lambda rows: rows)(step("parts", boom, multiple_outputs=True)["rows"])
        names >> step("events", lambda inlet_events=None: len(inlet_events[orders]), inlets=[orders])
    stub = {
        "names": ["a", "b", "c"],
        "fetch": lambda context: context["task"].op_kwargs["name"],
        "fetch[1]": "second",
        "parts": {"rows": 3},
    }
    xcoms = run_dag(dag, stub=stub).xcoms
    assert (xcoms["fetch"], xcoms["size"], xcoms["events"]) == (["a", "second", "c"], 3, 1)


def test_a_stubbed_task_needs_no_label_that_its_own_work_would_have_set(run_dag):
    with new_dag() as dag:
        task(task_id="fetch", map_index_template="{{ set_by_the_task }}")(lambda name: boom()).expand(
            name=["a"]
        )
        task(task_id="real", map_index_template="{{ set_by_nobody }}")(lambda name: name).expand(name=["a"])
    result = run_dag(dag, stub={"fetch": 1})
    assert result == {"fetch[0]": succeeded(), "real[0]": failed(match="set_by_nobody")}


def test_a_stubs_value_is_branched_on(run_dag):
    with new_dag() as dag:
        task.branch(task_id="choose")(boom)() >> [step("left"), step("right")]
        task.short_circuit(task_id="stop")(boom)() >> step("stopped")
        task.short_circuit(task_id="go")(boom)() >> step("reached")
    assert run_dag(dag, stub={"choose": "right", "stop": False, "go": True}) == {
        "choose": succeeded("right"),
        "left": skipped(),
        "right": succeeded(),
        "stop": succeeded(),
        "stopped": skipped(),
        "go": succeeded(True),
        "reached": succeeded(),
    }


def test_a_branch_on_a_query_takes_a_truth_value(run_dag):
    sql = pytest.importorskip("airflow.providers.common.sql.operators.sql")
    with new_dag() as dag:
        paths = {"follow_task_ids_if_true": ["yes"], "follow_task_ids_if_false": ["no"]}
        sql.BranchSQLOperator(task_id="ask", conn_id="db", sql="SELECT 1", **paths) >> [
            step("yes"),
            step("no"),
        ]
    assert run_dag(dag, stub={"ask": False}) == {
        "ask": succeeded(["no"]),
        "yes": skipped(),
        "no": succeeded(),
    }


def test_sensors_and_deferrable_operators_need_no_wait(run_dag):
    with new_dag() as dag:
        PythonSensor(task_id="met", python_callable=boom, mode="reschedule")
        PythonSensor(task_id="never", python_callable=boom, timeout=300)
        PythonSensor(task_id="soft", python_callable=boom, soft_fail=True)
        Deferring(task_id="defers", script="hang")
        DateTimeSensorAsync(
            task_id="starts", target_time="2100-01-01T00:00:00+00:00", start_from_trigger=True
        )
    stub = {
        "met": "file",
        "never": False,
        "soft": exceptions.AirflowSensorTimeout(),
        "defers": 7,
        "starts": None,
    }
    assert run_dag(dag, stub=stub) == {
        "met": succeeded("file"),
        "never": failed(exceptions.AirflowSensorTimeout),
        "soft": skipped(),
        "defers": succeeded(7),
        "starts": succeeded(None),
    }


@since(3, 1)
def test_a_person_answers_as_stubbed_or_the_defaults_hold_after_the_timeout(run_dag):
    from airflow.providers.standard.operators.hitl import (
        ApprovalOperator,
        HITLBranchOperator,
        HITLEntryOperator,
    )

    with new_dag() as dag:
        for name in ("yes", "no"):
            ApprovalOperator(task_id=name, subject="Ship it?") >> step(f"after_{name}")
        HITLBranchOperator(task_id="pick", subject="Which?", options=["a", "b"]) >> [step("a"), step("b")]
        HITLEntryOperator(task_id="entry", subject="How many?", params={"count": 1})
        patience = {"subject": "Ship it?", "response_timeout": timedelta(hours=1)}
        ApprovalOperator(task_id="late", defaults="Reject", **patience) >> step("after_late")
        ApprovalOperator(task_id="unanswered", **patience)
    stub = {"yes": None, "no": "Reject", "pick": "b", "entry": {"params_input": {"count": 3}}}
    result = run_dag(dag, stub=stub, run_triggerer=True)
    assert {key: state for key, state in result.states.items() if state != "success"} == {
        "after_no": "skipped",
        "a": "skipped",
        "after_late": "skipped",
        "unanswered": "failed",
    }
    assert (result["yes"].xcom["chosen_options"], result["entry"].xcom["params_input"]) == (
        ["Approve"],
        {"count": 3},
    )


@pytest.mark.parametrize(
    ("stub", "message"),
    [
        ({"extrct": 1}, "'extrct' matches no task. The nearest ids: extract"),
        ({"wait_*": 1}, "matches no task"),
        ({"extract[0]": 1}, "matches no task"),
        ({BashOperator: 1}, "'BashOperator' matches no task"),
        ({1: 1}, "task id, a glob or an operator class"),
        (["extract"], "takes a dict"),
    ],
)
def test_a_key_that_matches_nothing_is_an_error_before_any_task_runs(run_dag, stub, message):
    with new_dag() as dag:
        step("extract", lambda: pytest.fail("It ran."))
    with pytest.raises((TypeError, ValueError), match=message):
        run_dag(dag, stub=stub)
