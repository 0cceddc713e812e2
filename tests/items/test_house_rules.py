"""`pytest_airflow_wrap_parse` and `pytest_airflow_rules`."""

import json

import pytest

from support import healthy, source

CONFTEST = """
    import json
    import os
    from unittest import mock

    from pytest_windtunnel import Finding

    def pytest_airflow_wrap_parse(path):
        if path.name == "unlucky.py":
            mock.patch("os.no_such_name").start()
        if path.name == "plain.py":
            return
        with mock.patch.dict(os.environ, WRAPPED=path.stem):
            yield

    def fields(corpus, names=("operator", "retries", "email", "execution_timeout", "queue", "upstream", "downstream")):
        tasks = {task.task_id: task for task in corpus.dags["wrapped"].tasks}
        with open("fields.json", "w") as file:
            rows = {name: [task.location.line, *(getattr(task, n) for n in names)] for name, task in tasks.items()}
            json.dump(rows, file, default=str)

    def test_returns_one(corpus, settings):
        return Finding("dags/plain.py", f"root is {settings.root.name}")

    def yields_text(corpus):
        yield "oops"

    def raises(corpus):
        yield corpus.dags["absent"]

    def disabled(corpus):
        raise AssertionError

    def pytest_airflow_rules():
        yield from (fields, test_returns_one, yields_text, raises, disabled)
"""
WRAPPED = """
    import os
    with DAG(os.environ["WRAPPED"], schedule=None, default_args={"retries": 3, "email": "a@example.com"}):
        first = BashOperator(task_id="first", bash_command="true", execution_timeout=timedelta(hours=1))
        first >> BashOperator.partial(task_id="mapped", queue="big").expand(bash_command=["true"])
"""


@pytest.fixture(scope="module")
def hooked(new_project):
    project = new_project().ini(airflow_smoke_disable="test_disabled")
    project.write(
        {
            "conftest.py": CONFTEST,
            "dags/wrapped.py": source(WRAPPED),
            "dags/plain.py": healthy("plain", "import os; assert 'WRAPPED' not in os.environ"),
            "dags/unlucky.py": healthy("unlucky"),
            "deep/er/conftest.py": "def pytest_airflow_wrap_parse(): pass",
            "deep/er/test_it.py": "def test_it(): pass",
        }
    )
    return project, project.smoke().expect(1)


def test_the_hook_wraps_the_files_it_chooses_and_its_own_fault_is_put_down_to_it(hooked):
    text = hooked[1].failures["test_dag_bag_integrity"]
    assert text.startswith("dags/unlucky.py: WrapParseError: pytest_airflow_wrap_parse raised AttributeError")
    assert "(through conftest.py:9)" in text
    assert "plain.py" not in text
    assert "wrapped.py" not in text


def test_a_hook_that_comes_too_late_is_warned_of(hooked):
    assert "deep/er/conftest.py was loaded too late to wrap any parse" in hooked[1].output


def test_records_carry_what_rules_need(hooked):
    rows = json.loads(hooked[0].read("fields.json"))
    assert all(row.pop(1).endswith(".operators.bash.BashOperator") for row in rows.values())
    assert rows == {
        "first": [4, 3, ["a@example.com"], "1:00:00", "default", [], ["mapped"]],
        "mapped": [5, 3, ["a@example.com"], None, "big", ["first"], []],
    }


def test_each_rule_is_an_item_that_can_be_disabled(hooked):
    run = hooked[1]
    assert run.outcomes["test_fields"] == "passed"
    assert run.failures["test_returns_one"] == "dags/plain.py: root is project"
    assert "test_disabled" not in run.outcomes


def test_a_faulty_rule_fails_its_own_item_and_says_why(hooked):
    failures = hooked[1].failures
    assert "must yield pytest_windtunnel.Finding objects, not 'oops'" in failures["test_yields_text"]
    assert failures["test_raises"].startswith("conftest.py:")
    assert "KeyError: 'absent'" in failures["test_raises"]


@pytest.mark.parametrize(
    ("rules", "error"),
    [
        ("[lambda corpus: ()]", "must return named functions"),
        ("[two]", "two must take one argument"),
        ("[schedule_sanity]", "two checks are named test_schedule_sanity"),
        ("[undefined]", "raised NameError"),
    ],
)
def test_rules_that_cannot_run_are_a_usage_error(project, rules, error):
    conftest = f"def two(a, b): ...\ndef schedule_sanity(c): ...\ndef pytest_airflow_rules(): return {rules}"
    assert error in project.write({"conftest.py": conftest}).smoke().expect(4).output


def test_the_hook_wraps_the_live_bag_and_per_file_items(project):
    conftest = """
        import os
        from unittest import mock

        def pytest_airflow_wrap_parse():
            return mock.patch.dict(os.environ, WRAPPED="wrapped")
    """
    test = "import os\ndef test_bag(dag_bag): assert list(dag_bag.dags) == ['wrapped'] and 'WRAPPED' not in os.environ"
    project.write({"conftest.py": conftest, "dags/a.py": source(WRAPPED), "test_bag.py": test})
    run = project.run("--dag-folder=dags", "--collect-dag-folder=dags").expect(0)
    assert list(run.outcomes.values()) == ["passed", "passed"]
