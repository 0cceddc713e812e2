import pytest

from pytest_windtunnel.checks.shared.stable_form import stable_form, without_accidents


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<function f at 0x7f12ab34cd56>", "<function f>"),
        ("/tmp/windtunnel-ab12cd34/logs", "<airflow_home>/logs"),
        ("x in {'b', 'a'}", "x in {'a', 'b'}"),
        ("cp file.{b,a}", "cp file.{b,a}"),
    ],
)
def test_only_what_differs_between_processes_is_taken_out_of_a_text(text, expected):
    assert without_accidents(text) == expected


def test_tasks_and_sets_are_sorted_and_other_lists_keep_their_order():
    tasks = [{"__var": {"task_id": "b", "op_args": ["z", "y"]}}, {"task_id": "a"}]
    form = stable_form({"fileloc": "/a.py", "tags": ["z", "y"], "tasks": tasks}, str)
    assert form == {"tags": ["y", "z"], "tasks": tasks[::-1]}
