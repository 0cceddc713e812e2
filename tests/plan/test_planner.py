"""One change that does many things, and its plan."""

import re
from datetime import datetime, timedelta, timezone

import pytest
from plan.history import commit, edit, git, run_plan, section

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source

TIES = "from airflow.utils.task_group import TaskGroup; from airflow.datasets import Dataset as Asset; from airflow.sensors.external_task import ExternalTaskSensor; from airflow.operators.trigger_dagrun import TriggerDagRunOperator"  # noqa: E501
if AIRFLOW >= (3, 0):
    TIES = "from airflow.sdk import Asset, TaskGroup; from airflow.providers.standard.sensors.external_task import ExternalTaskSensor; from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator"  # noqa: E501
TODAY = datetime.now(timezone.utc).replace(hour=0, minute=0, second=0, microsecond=0)
BUCKET = "bucket-of-production"
SECRET = "hunter2-and-more"

HELPERS = """
from airflow.models import BaseOperator

LIMITS = {"orders": 10, "users": 20}

class Query(BaseOperator):
    template_fields = ("sql",)
    template_ext = (".sql",)
    template_fields_renderers = {"sql": "sql"}

    def __init__(self, sql, conn_id="warehouse", **kwargs):
        super().__init__(**kwargs)
        self.sql = sql
        self.conn_id = conn_id

    def execute(self, context):
        print(self.sql)

class Store:
    def read(self):
        return "old"

    def write(self):
        return "written"

def purge(table):
    return Query(task_id=f"purge_{table}", sql=f"DELETE FROM {table}")

def clean(rows):
    return [row for row in rows if row]

def count(rows):
    return len(rows)
"""
CODE = """
import helpers
from helpers import LIMITS, Store

def cleans():
    return helpers.clean([1])

def late():
    from lazy.inner import fetch
    return fetch()

def make(size):
    return lambda: size

with DAG("code", schedule=None):
    PythonOperator(task_id="cleans", python_callable=cleans)
    PythonOperator(task_id="counts", python_callable=lambda: helpers.count([]))
    PythonOperator(task_id="late", python_callable=late)
    PythonOperator(task_id="reads", python_callable=lambda: Store().read())
    PythonOperator(task_id="writes", python_callable=lambda: Store().write())
    PythonOperator(task_id="orders_limit", python_callable=lambda: LIMITS["orders"])
    PythonOperator(task_id="users_limit", python_callable=lambda: LIMITS["users"])
    PythonOperator(task_id="closure", python_callable=make(5))
    BashOperator(task_id="script", bash_command="bash /opt/scripts/load.sh --all")
"""


def dated(dag_id, days_ago, catchup, schedule="@daily", body="EmptyOperator(task_id='start')"):
    start = TODAY - timedelta(days=days_ago)
    arguments = f"schedule={schedule!r}, start_date=datetime({start:%Y}, {start.month}, {start.day}), catchup={catchup}"
    return source(f"{TIES}\nwith DAG({dag_id!r}, {arguments}):\n    {body}\n")


def purging(dag_id, tables):
    return source(
        f"from helpers import purge\nwith DAG({dag_id!r}, schedule=None):\n    [purge(t) for t in {tables}]\n"
    )


def counting(dag_id, before=""):
    """A Dag file that notes each of its parses."""
    return healthy(dag_id, f"import os; print(__file__, file=open(os.environ['PARSES'], 'a'))\n{before}")


WINDOW = "BashOperator(task_id='load', bash_command='load {{ logical_date.hour }}')"
BASE = {
    ".gitignore": "manifest.json\n",
    "dags/helpers.py": HELPERS,
    "dags/lazy/inner.py": "def fetch():\n    return 1\n",
    "dags/code.py": source(CODE),
    "scripts/load.sh": "copy a b\n",
    "dags/catchup.py": dated("catchup", 1095, False),
    "dags/earlier.py": dated("earlier", 10, True),
    "dags/window.py": dated("window", 10, False, "0 1 * * *", WINDOW),
    "dags/gone.py": healthy("gone"),
    "dags/old_name.py": healthy("old_name", arguments="schedule='@weekly', start_date=datetime(2024, 1, 1)"),
    "dags/purge_a.py": purging("purge_a", ["a", "b", "c"]),
    "dags/purge_b.py": purging("purge_b", ["d", "e"]),
    "dags/orders.py": source(f"""
        {TIES}
        from helpers import Query
        with DAG("orders", schedule=None):
            extract = BashOperator(task_id="extract", bash_command="extract --password {SECRET}", retries=1)
            load = Query(task_id="load", sql="load.sql", outlets=[Asset("s3://bucket/orders")], pool="warehouse")
            audit = BashOperator(task_id="audit", bash_command="audit")
            BashOperator(task_id="upload", bash_command="upload --to {BUCKET} --as " + Variable.get("writer"))
            monthly = BashOperator(task_id="monthly", bash_command="go {{% if ds == '1999-01-01' %}}--all{{% endif %}}")
            extract >> load >> audit
        """),
    "dags/load.sql": "SELECT *\nFROM orders\nWHERE region = '{{ var.value.region }}'\n",
    "dags/waiter.py": source(f"""
        {TIES}
        with DAG("waiter", schedule=None):
            ExternalTaskSensor(task_id="wait", external_dag_id="orders", external_task_id="audit")
            TriggerDagRunOperator(task_id="kick", trigger_dag_id="gone")
            TriggerDagRunOperator(task_id="next", trigger_dag_id="last")
        """),
    "dags/consumer.py": healthy(
        "consumer",
        TIES,
        "schedule=[Asset('s3://bucket/orders')], start_date=datetime(2024, 1, 1), catchup=False",
    ),
    "dags/either.py": source(f"""
        {TIES}
        with DAG("either", schedule=Asset("a") & Asset("b"), start_date=datetime(2024, 1, 1), catchup=False):
            ExternalTaskSensor(task_id="group", external_dag_id="grouped", external_task_group_id="stage")
        """),
    "dags/grouped.py": source(f"""
        {TIES}
        with DAG("grouped", schedule=None), TaskGroup("stage"):
            EmptyOperator(task_id="a")
        """),
    "dags/last.py": counting("last"),
    "dags/breaks.py": healthy("breaks"),
    "dags/mended.py": healthy("mended", "raise ValueError('not yet')"),
    "dags/config/tables.txt": "a\n",
    "dags/manifest.json": '["model"]',
    "dags/factory.py": source("""
        import json, pathlib
        here = pathlib.Path(__file__).parent
        names = json.loads((here / "manifest.json").read_text())
        for path in (here / "config").iterdir():
            names += path.read_text().split()
        with DAG("factory", schedule=None):
            [EmptyOperator(task_id=name) for name in names]
        """),
}


def state_of(project):
    """Every file of the checkout and of its repository."""
    files = [path for path in project.path.rglob("*") if path.is_file() and ".pytest_cache" not in path.parts]
    return {path: path.read_bytes() for path in files if path.name != "plan.md"}


@pytest.fixture(scope="module")
def run(new_project):
    project = commit(new_project(), BASE)
    edit(project, "dags/catchup.py", "catchup=False", "catchup=True")
    edit(project, "dags/window.py", "0 1 * * *", "0 5 * * *")
    git(project, "rm", "-q", "dags/gone.py")
    git(project, "commit", "-qam", "A part of the change is committed, and the rest is not")
    edit(project, "dags/old_name.py", "'old_name'", "'new_name'")
    edit(project, "dags/helpers.py", "DELETE FROM {table}", "TRUNCATE {table} CASCADE")
    edit(project, "dags/helpers.py", "if row]", "if row is not None]")
    edit(project, "dags/helpers.py", '"old"', '"new"')
    edit(project, "dags/helpers.py", '"orders": 10', '"orders": 11')
    edit(project, "dags/lazy/inner.py", "return 1", "import yaml\n    return yaml.load(2)")
    edit(project, "dags/either.py", "&", "|")
    edit(project, "dags/grouped.py", '"stage"', '"staging"')
    edit(project, "dags/code.py", "make(5)", "make(6)")
    edit(project, "scripts/load.sh", "copy", "move")
    edit(project, "dags/load.sql", "value.region", "value.regoin")
    edit(
        project,
        "dags/orders.py",
        f'{SECRET}", retries=1',
        '" + Variable.get("password"), retries=3, queue="big"',
    )
    edit(project, "dags/orders.py", 'task_id="audit"', 'task_id="verify"')
    edit(project, "dags/orders.py", 'pool="warehouse"', 'pool="warehouse", conn_id="warehouse2"')
    edit(
        project,
        "dags/orders.py",
        f'"upload --to {BUCKET}',
        "f\"upload --to {__import__('os').getenv('BUCKET')}",
    )
    edit(project, "dags/orders.py", 'get("writer")', 'get("admin")')
    edit(project, "dags/orders.py", '"monthly",', '"monthly", env=dict(__import__("os").environ),')
    edit(project, "dags/orders.py", "--all", "--full")
    project.write(
        {
            "dags/earlier.py": dated("earlier", 40, True),
            "dags/breaks.py": healthy("breaks", "import not_there"),
            "dags/mended.py": healthy("mended"),
            "dags/config/more.txt": "b\n",
            "dags/fresh.py": dated(
                "fresh",
                1,
                False,
                body="BashOperator(task_id='t', bash_command='echo ```\\n::error::@all <b>')",
            ),
            "dags/notes.txt": "Nobody reads this.\n",
        }
    )
    before = state_of(project)
    parses = project.temp / "parses"
    summary = project.temp / "summary.md"
    env = {"AIRFLOW_VAR_PASSWORD": SECRET, "PARSES": str(parses), "PYTHONDONTWRITEBYTECODE": "1"}
    env |= {
        "A1_PIN": "x7q2z",
        "BUCKET": BUCKET,
        "GITHUB_ACTIONS": "true",
        "GITHUB_STEP_SUMMARY": str(summary),
    }
    run = run_plan(project, "--airflow-smoke-report=plan.md", "-oairflow_pools=warehouse=1", env=env)
    run.is_untouched = state_of(project) == before
    run.markdown = project.read("plan.md")
    run.summary = summary.read_text()
    run.parses = parses.read_text().splitlines()
    run.consequences = section(run.plan, "Consequences")
    return run


def test_it_counts_dags_and_leaves_the_exit_status_and_the_checkout_alone(run):
    assert run.expect(0).plan.endswith("\nPlan: 2 added, 10 changed, 2 removed")
    assert run.is_untouched


def test_catchup_comes_first_with_its_runs(run):
    # Midnight may have passed since this file was collected.
    runs = 1095 + datetime.now(timezone.utc).toordinal() - TODAY.toordinal()
    # Airflow 3 also starts a run for today, where Airflow 2 waits for the day's end.
    if AIRFLOW >= (3, 0):
        runs += 1
    assert (
        run.plan.splitlines()[1]
        == f"  Dag 'catchup' has catchup turned on: up to {runs:,} runs start at once"
    )
    assert (
        "'earlier' gets an earlier start date and has catchup on: up to 30 runs start at once"
        in run.consequences
    )


def test_a_schedule_shows_its_next_runs_and_the_window_that_moved(run):
    assert "Dag 'window': the schedule changes from 0 1 * * * to 0 5 * * *" in run.consequences
    interval = r"for \S+ {0} to \S+ {0}"
    if AIRFLOW >= (3, 0):
        interval = "with an empty data interval"
    for side, hour in (("before:", "01:00"), ("after: ", "05:00")):
        assert len(re.findall(rf"{side} \S+ {hour} UTC, {interval.format(hour)}", run.consequences)) == 3
    assert "- load 1\n      + load 5" in section(run.plan, "Dag 'window'")


def test_a_condition_on_assets_is_a_schedule(run):
    assert "Dag 'either': the schedule changes from assets (a and b) to assets (a or b)" in run.consequences


def test_a_sensor_on_a_group_that_is_gone_is_named(run):
    assert "task 'group' of Dag 'either' still waits for 'stage'" in run.consequences


def test_lost_history_is_told_with_those_who_still_refer_to_it(run):
    assert (
        "Dag 'gone' is removed: its history is lost\n"
        "      task 'kick' of Dag 'waiter' still triggers it (dags/waiter.py:5)"
    ) in run.consequences
    assert (
        "Dag 'old_name' is removed, and seems renamed to 'new_name': its history is lost" in run.consequences
    )
    assert (
        "Dag 'orders': task 'audit' is removed, and seems renamed to 'verify': its history is lost\n"
        "      task 'wait' of Dag 'waiter' still waits for 'audit'"
    ) in run.consequences


def test_what_production_needs_is_named_with_the_nearest_in_use(run):
    needs = re.findall(r"must have the (.*) first \(\S+\)(.*)", run.consequences)
    assert needs == [
        ("Variable 'admin'", ""),
        ("Variable 'password'", ""),
        ("Variable 'regoin'", "; the nearest in use before is 'region'"),
        ("Connection 'warehouse2'", "; the nearest in use before is 'warehouse'"),
        ("queue 'big'", ""),
        ("package 'PyYAML'", ""),
        ("package 'not_there'", ""),
    ]


def test_downstream_dags_are_found_through_sensors_triggers_and_assets(run):
    assert "Downstream of Dag 'orders': Dags 'consumer', 'waiter', 'last'" in run.consequences


def test_a_dag_shows_its_arguments_and_its_rendered_queries(run):
    orders = section(run.plan, "Dag 'orders' changed (dags/orders.py:4)")
    assert "task 'extract': retries 1 to 3" in orders
    assert "task 'load': conn_id default to \"warehouse2\"" in orders
    assert "- WHERE region = '«var.value.region»'\n      + WHERE region = '«var.value.regoin»'" in orders
    assert "dependency" not in orders


def test_a_branch_of_a_template_that_this_run_does_not_take_is_shown_as_written(run):
    assert re.search(r"task 'monthly': bash_command .*--all.* to .*--full.* \(as written\)", run.plan)


def test_only_the_tasks_that_reach_changed_code_are_named(run):
    assert re.findall(r"task '(\w+)': (.*?) (?:changed|which)", section(run.plan, "Dag 'code'")) == [
        ("cleans", "function clean"),
        ("closure", "value size"),
        ("late", "function fetch"),
        ("orders_limit", "value LIMITS['orders']"),
        ("reads", "function Store.read"),
        ("script", "names the file scripts/load.sh,"),
    ]


def test_an_edit_that_many_tasks_share_is_shown_once(run):
    assert run.plan.count("TRUNCATE") == 1
    shared = section(run.plan, "Changed in several Dags")
    assert "5 tasks of 2 Dags: sql changed" in shared
    assert "tasks 'purge_d', 'purge_e' of Dag 'purge_b'" in shared


def test_a_file_that_does_not_import_is_said_to_and_its_dags_stay(run):
    assert (
        "dags/breaks.py does not import (ModuleNotFoundError: No module named 'not_there')"
        in run.consequences
    )
    assert "mended.py imports again: at the base it does not import (ValueError: not yet)" in run.consequences
    assert "'breaks' is removed" not in run.plan
    assert "'mended' added" not in run.plan


def test_an_ignored_file_serves_both_sides_and_a_listed_folder_is_followed(run):
    assert section(run.plan, "Dag 'factory'").splitlines()[1:] == ["  task 'b' added (EmptyOperator)"]
    assert "Changed files that no Dag is seen to use: 'dags/notes.txt'" in run.plan


def test_what_the_dags_show_is_not_also_listed_as_unshown(run):
    assert "no Dag shows" not in run.plan


def test_a_file_that_the_change_cannot_reach_is_parsed_once(run):
    assert len(run.parses) == 1


def test_a_value_that_moved_to_a_variable_or_to_the_environment_stays_out(run):
    assert "- upload --to <environment BUCKET> --as <Variable writer>\n" in run.plan
    assert "A1_PIN: <environment A1_PIN>" in run.plan
    assert BUCKET not in run.output + run.markdown
    assert SECRET not in run.output + run.markdown


def test_the_markdown_has_the_plan_and_its_chart_and_keeps_text_as_text(run):
    assert run.markdown in run.summary
    assert run.markdown.endswith("**Plan: 2 added, 10 changed, 2 removed**\n")
    assert '["cleans (changed)"]' in run.markdown
    assert "  ``````diff\n    bash_command:\n  + echo ```\n  + ::error::@all <b>\n  ``````\n" in run.markdown


def test_a_template_that_the_change_breaks_says_why(project):
    dag = """
        with DAG("load", schedule=None):
            for name in ("deleted", "mistyped", "including", "still_broken"):
                BashOperator(task_id=name, bash_command=f"{name}.sh")
    """
    scripts = {
        "dags/deleted.sh": "echo 1",
        "dags/mistyped.sh": "echo {{ ds }}",
        "dags/including.sh": "{% include 'deleted.sh' %}",
        "dags/still_broken.sh": "echo {{ ds } old",
    }
    commit(project, {"dags/load.py": source(dag), **scripts})
    (project.path / "dags/deleted.sh").unlink()
    project.write({"dags/mistyped.sh": "echo {{ ds }", "dags/still_broken.sh": "echo {{ ds } new"})

    plan = run_plan(project).plan

    assert [line.strip() for line in plan.splitlines() if "no longer" in line] == [
        "task 'deleted': bash_command can no longer be rendered: its template file was not found",
        "task 'including': bash_command can no longer be rendered: "
        "a file or a filter that it needs is missing or broken",
        "task 'mistyped': bash_command can no longer be rendered: it is not valid Jinja",
    ], plan
