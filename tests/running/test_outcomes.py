from types import SimpleNamespace

import pytest
from running.kit import BashOperator, new_dag, step, task

from pytest_windtunnel import types
from pytest_windtunnel.errors import CallbackErrorWarning
from pytest_windtunnel.matchers import TaskOutcome, failed, rendered, skipped, succeeded
from pytest_windtunnel.results import task_key


def explode():
    raise KeyError("no such order")


@pytest.fixture
def result(dag_maker):
    with dag_maker("orders"):
        halves = task(task_id="half")(lambda x: x / 2 or None).expand(x=[2, 0])
        halves >> task(task_id="load")(explode)()
    return dag_maker.run()


EXPECTED = {"half[0]": succeeded(1), ("half", 1): succeeded(None), "load": failed(LookupError)}


def test_a_result_has_each_instance_by_key(result):
    assert (result.dag_id, result.run_id, result.state, result.success) == ("orders", "test", "failed", False)
    assert result.order == list(result.executed) == [task_key("half", 0), "half[1]", "load"]
    assert result.states == {"half[0]": "success", "half[1]": "success", "load": "failed"}
    assert result.xcoms == {"half": [1, None]}
    assert list(result.errors) == ["load"]
    assert result["half", 0].ti is result.tis[0]
    with pytest.raises(KeyError, match="is mapped"):
        result["half"]
    with pytest.raises(KeyError, match=r"the run has half\[0\]"):
        result["typo"]


def test_a_result_equals_only_a_full_and_fitting_dict(result):
    assert result == EXPECTED
    assert result != {"load": failed()}
    for change in ({"extra": skipped()}, {"load": failed(ValueError)}, {"half[0]": succeeded(None)}):
        assert result != EXPECTED | change


def test_a_failed_comparison_gives_a_table_and_the_tasks_own_traceback(result, monkeypatch):
    monkeypatch.setenv("CI", "true")  # Where pytest cuts nothing short.
    with pytest.raises(AssertionError) as raised:
        assert result == {"half[0]": succeeded(1), "load": succeeded(), "x": skipped()}
    lines = str(raised.value).splitlines()
    assert [line.split() for line in lines[1:5]] == [
        ["task", "expected", "actual"],
        ["!", "half[1]", "(not", "listed)", "success"],
        ["!", "load", "success", "failed,", "KeyError('no", "such", "order')"],
        ["!", "x", "skipped", "(no", "such", "task)"],
    ]
    assert [line.rpartition(", ")[2] for line in lines if "File " in line] == ["in explode"]


def test_matchers_refuse_arguments_that_would_match_anything_or_nothing():
    with pytest.raises(ValueError, match="at least one"):
        rendered()
    with pytest.raises(TypeError, match="exception class"):
        failed(ValueError("an instance"))
    assert TaskOutcome("success") != "success"


def test_rendered_compares_attributes():
    operator = BashOperator(task_id="b", bash_command="true")
    assert rendered(bash_command="true") == operator
    assert rendered(bash_command="false") != operator
    assert rendered(absent=None) != operator


def test_the_fixtures_are_of_the_public_types(dag_maker, run_dag, run_task, cap_structlog):
    kinds = (types.DagMaker, types.RunDag, types.RunTask, types.StructlogCapture)
    assert tuple(map(type, (dag_maker, run_dag, run_task, cap_structlog))) == kinds


def test_a_result_is_false_unless_it_ended_well(result, run_task):
    assert [bool(one) for one in (result, result["half", 0], result["load"])] == [False, True, False]
    assert not run_task(task(explode)())
    assert run_task(task(task_id="fine")(lambda: 0)())


def test_failed_can_match_the_errors_text(result):
    assert result["load"] == failed(KeyError, match="no such")
    assert result["load"] != failed(KeyError, match="^order")
    assert repr(failed(match="x")) == "failed, match='x'"


def test_a_task_result_has_its_fields_xcoms_tries_and_choice(run_dag, run_task):
    def flaky(values, ti=None):
        ti.xcom_push("rows", ti.try_number)
        return 1 / (ti.try_number - 1)

    with new_dag(params={"table": "orders"}) as dag:
        choose = task.branch(task_id="choose")(lambda: "dump")()
        choose >> [BashOperator(task_id="dump", bash_command="echo {{ params.table }}"), step("other")]
        task(retries=1)(flaky)(task(task_id="same")(lambda x: x).expand(x=[1, 2]))
    result = run_dag(dag)
    assert result["dump"].rendered["bash_command"] == "echo orders"
    assert list(result["flaky"].rendered["op_args"]) == [[1, 2]]
    assert result["flaky"].xcoms == {"rows": 2, "return_value": 1}
    assert [result[key].tries for key in ("dump", "flaky", "other")] == [1, 2, 0]
    assert result["choose"] == succeeded("dump")
    assert run_task(choose) == succeeded("dump")


def test_what_callbacks_raise_is_kept_and_warned_of(run_dag, run_task):
    def broken(name):
        return lambda context: context[name]

    callbacks = {"on_execute_callback": broken("first"), "on_success_callback": [broken("second"), print]}
    with new_dag(on_success_callback=broken("third")) as dag:
        work = step("work", **callbacks)
    with pytest.warns(CallbackErrorWarning) as caught:
        result = run_dag(dag)
    assert result
    assert [error.args for error in result.callback_errors] == [("first",), ("second",), ("third",)]
    assert [str(warning.message) for warning in caught if warning.category is CallbackErrorWarning] == [
        "A callback of task 'work' raised KeyError: 'first'",
        "A callback of task 'work' raised KeyError: 'second'",
        "A callback of Dag 'under_test' raised KeyError: 'third'",
    ]
    with pytest.warns(CallbackErrorWarning):
        assert len(run_task(work, run_callbacks=True).callback_errors) == 2


def test_succeeded_compares_data_frames_and_arrays():
    pandas = pytest.importorskip("pandas")
    frame, other = (pandas.DataFrame({"amount": [3, last]}) for last in (None, 4))
    for shape in (lambda value: value, lambda value: {"rows": [value]}, lambda value: value.fillna(0).values):
        outcome = SimpleNamespace(state="success", xcom=shape(frame.copy()), error=None)
        assert outcome == succeeded(shape(frame))
        assert outcome != succeeded(shape(other))
        assert outcome != succeeded(3)
