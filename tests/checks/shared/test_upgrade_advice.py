"""What worked on Airflow 2 fails on Airflow 3 with its new spelling."""

import re

import pytest

from support import airflow3, healthy

pytestmark = airflow3

# By file: what it does at import, and the fix.
OLD = {
    "schedule": (
        "DAG('old', schedule_interval='@daily')",
        "Write `schedule` in place of `schedule_interval`.",
    ),
    "view": ("DAG('old', default_view='graph')", "Drop `default_view`"),
    "context": (
        "PythonOperator(task_id='t', python_callable=print, provide_context=True, task_concurrency=1)",
        "no use for. Write `max_active_tis_per_dag` in place of `task_concurrency`.",
    ),
    "moved": (
        "from airflow.utils.weekday import (\n    WeekDay,\n)",
        "Write `from airflow.providers.standard.utils.weekday import WeekDay`.",
    ),
    "underscore": (
        "from airflow.operators.bash_operator import BashOperator",
        "Write `from airflow.providers.standard.operators.bash import BashOperator`.",
    ),
    "renamed": (
        "from airflow.operators.dummy import DummyOperator",
        "use `from airflow.providers.standard.operators.empty import EmptyOperator`.",
    ),
    "subdag": ("import helper", "In place of SubDagOperator, use `from airflow.sdk import TaskGroup`."),
    "gone": ("from airflow.utils.dates import days_ago", "give a fixed date"),
}
IN_A_TASK = """
    def work():
        from airflow.operators.python_operator import BranchPythonOperator
        from airflow.models import DagRun
        DagRun.find(dag_id="late")
    with DAG("late", schedule=None) as late:
        PythonOperator(task_id="t", python_callable=work)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write({f"dags/{name}.py": healthy(name, code) for name, (code, _) in OLD.items()})
    project.write({"dags/helper.py": "from airflow.operators.subdag import SubDagOperator"})
    project.write(
        {"dags/again.py": healthy("again", OLD["schedule"][0]), "dags/late.py": healthy("x", IN_A_TASK)}
    )
    project.write({"plugins/old.py": "from airflow.hooks.base_hook import BaseHook, Unheard"})
    return project.smoke("-v", "-k", "integrity or callables").expect(1)


@pytest.mark.parametrize("name", OLD)
def test_an_import_error_gives_the_new_spelling(run, name):
    after = run.failures["test_dag_bag_integrity"].partition(f"dags/{name}.py:")[2]
    assert OLD[name][1] in re.split(r"\n(?=dags/(?!schedule))", after)[0]


def test_one_old_spelling_is_one_cause(run):
    assert "The same cause: 2 times in 2 files" in run.failures["test_dag_bag_integrity"]


def test_so_do_a_plugin_and_an_import_in_a_task(run):
    assert re.search(r"is missing. Write `from airflow\.[\w.]+ import BaseHook`.$", run.output, re.MULTILINE)
    wanted = "Write `from airflow.providers.standard.operators.python import BranchPythonOperator`."
    assert wanted in run.failures["test_callables_can_run"]
    assert "Use `ti.get_dr_count(...)`" in run.failures["test_callables_can_run"]
