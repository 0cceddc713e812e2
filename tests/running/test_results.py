import pytest
from running.kit import BashOperator, task

from pytest_windtunnel import types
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
