"""What tasks send, as it reaches pytest."""

import json

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from support import source

SECRETS = {
    "AIRFLOW_VAR_BUCKET": "hidden-bucket",
    "AIRFLOW_VAR_SCRIPT": "hidden-start {{ ds }} hidden-end",
    "AIRFLOW_CONN_LAKE": "http://user:hidden-password@lake",
    "TOKEN": "hid'n",
}
CONFTEST = """
    import os
    from datetime import datetime, timezone
    from pytest_windtunnel.checks.catalog import RENDERED_FIELDS
    from pytest_windtunnel.parsing.corpus import provider_of

    def pytest_collection_finish(session):
        provider = provider_of(session.config)
        if not os.environ.get("ORDINARY"):
            provider.want([RENDERED_FIELDS], serialize=False)
            provider.render_for(datetime(2026, 3, 4, 12, tzinfo=timezone.utc))
"""
TEST = """
    from pathlib import Path
    from pytest_windtunnel.parsing import codec

    def test_record(dag_corpus):
        tasks = [task for record in dag_corpus.folder.files for task in record.rendered]
        Path("rendered.json").write_text(codec.dumps(tasks))
"""
DAGS = """
    import os
    from airflow.timetables.interval import CronDataIntervalTimetable
    from airflow.timetables.trigger import CronTriggerTimetable

    class Query(BaseOperator):
        template_fields = ("sql", "job")
        template_ext = (".sql",)
        template_fields_renderers = {"sql": "sql", "job.query": "sql"}
        def __init__(self, sql=None, job=None, **kwargs):
            super().__init__(**kwargs)
            self.sql, self.job = sql, job

    class OwnWay(Query):
        def render_template_fields(self, context, jinja_env=None):
            raise SystemExit

    def bash(name, command, **more):
        return BashOperator(task_id=name, bash_command=command, **more)

    START = datetime(2025, 1, 1)
    with DAG("window", schedule=CronDataIntervalTimetable("0 6 * * *", "UTC"), start_date=START):
        bash("day", "echo {{ ds }} {{ data_interval_end | ds }}")
        bash("id", "echo {{ run_id }}")

    with DAG("trigger", schedule=CronTriggerTimetable("0 6 * * *", timezone="UTC"), start_date=START):
        bash("day", "echo {{ ds }} {{ data_interval_end | ds }}")

    macros = {"stop": lambda day: os._exit(1), "zone": "north"}
    with DAG("all", schedule="@daily", start_date=START, params={"table": "orders"}, user_defined_macros=macros):
        first = bash("unknown", "{{ var.value.key }} {{ ti.xcom_pull('a')['b'] | int + 1 }} {{ stop(zone) }}")
        bash("condition", "{% if var.json.full %}all{% else %}some{% endif %}")
        bash("unsteady", "{{ macros.uuid.uuid4() }} {{ macros.random() }} {{ macros.datetime.now() }}")
        bash("place", f"cat {os.path.dirname(__file__)}/list {object()}")
        bash("secret", f"{Variable.get('bucket')} {os.environ['TOKEN']}", env=dict(os.environ))
        bash("secret_template", Variable.get("script"))
        bash("broken", "{{ ds.strftime('%Y') }}")
        bash("huge", "{{ 'x' * 10**9 }}")
        Query(task_id="file", sql=["sql/outer.sql", "select 2"])
        Query(task_id="nested", job={"query": "select '{{ params.table }}'", "labels": {"b", "a"}})
        OwnWay(task_id="own_way", sql="select {{ region }}")
        BashOperator.partial(task_id="mapped").expand(bash_command=["ls {{ params.table }}", "pwd"])
        task(lambda *args: None, task_id="function")(first.output, "{{ task.task_id }}", 3, first.dag.param("table"))

        @task.bash
        def returned():
            return "ls {{ params.table }}"

        returned()
"""


@pytest.fixture(scope="module")
def shop(new_project):
    files = {
        "conftest.py": CONFTEST,
        "test_record.py": TEST,
        "dags/shop.py": source(DAGS),
        "dags/sql/outer.sql": "{% from 'sql/macros.j2' import day %}"
        "select {{ day('d') }}\n{% include 'sql/from.sql' %}",
        "dags/sql/macros.j2": "{% macro day(column) %}date({{ column }}){% endmacro %}",
        "dags/sql/from.sql": "from {{ params.table }}",
    }
    return new_project().write(files)


def written(project, **variables):
    project.run("--dag-folder=dags", "test_record.py", env={**SECRETS, **variables}).expect(0)
    return project.read("rendered.json")


@pytest.fixture(scope="module")
def record(shop):
    return written(shop, PYTHONHASHSEED="1")


def fields(record, task_id, dag_id="all"):
    for task in json.loads(record):
        if (task["dag_id"], task["task_id"]) == (dag_id, task_id):
            return {field["name"]: field for field in task["fields"]}
    raise KeyError(task_id)


def test_each_dag_is_rendered_for_its_own_first_run_after_the_moment(record):
    assert fields(record, "day", "window")["bash_command"]["text"] == "echo 2026-03-04 2026-03-05"
    assert fields(record, "day", "trigger")["bash_command"]["text"] == "echo 2026-03-05 2026-03-05"


def test_the_run_has_the_id_that_the_scheduler_would_give_it(record):
    day = "2026-03-05" if AIRFLOW >= (3, 2) else "2026-03-04"
    assert fields(record, "id", "window")["bash_command"]["text"] == f"echo scheduled__{day}T06:00:00+00:00"


@pytest.mark.parametrize(
    ("task_id", "name", "kind", "text"),
    [
        (
            "unknown",
            "bash_command",
            "command",
            "«var.value.key» «ti.xcom_pull('a')['b'] | int + 1» «stop('north')»",
        ),
        ("unsteady", "bash_command", "command", "«uuid4()» «random()» 2026-03-05 00:00:00"),
        ("place", "bash_command", "command", "cat <Dag folder>/list <object object>"),
        ("secret", "bash_command", "command", "<Variable bucket> <environment TOKEN>"),
        ("file", "sql[0]", "sql", "select date(d)\nfrom orders"),
        ("file", "sql[1]", "sql", "select 2"),
        ("nested", "job.query", "sql", "select 'orders'"),
        ("nested", "job", "other", "labels:\n- a\n- b"),
        ("mapped", "bash_command[0]", "command", "ls orders"),
        ("function", "op_args", "other", "- «unknown.output»\n- function\n- 3\n- «params.table»"),
        ("returned", "bash_command", "command", "ls orders"),
    ],
)
def test_a_field_has_its_kind_and_its_rendered_text(record, task_id, name, kind, text):
    field = fields(record, task_id)[name]
    assert (field["kind"], field["text"], field["not_rendered"]) == (kind, text, "")


def test_a_condition_on_an_unknown_value_gives_both_texts(record):
    field = fields(record, "condition")["bash_command"]
    assert (field["text"], field["other_text"]) == ("all", "some")


@pytest.mark.parametrize(
    ("task_id", "name", "reason"),
    [
        ("broken", "bash_command", "its template has an error"),
        ("huge", "bash_command", "it has more than 1,000,000 characters"),
        ("own_way", "sql", "OwnWay renders its templates in its own way"),
    ],
)
def test_what_was_not_rendered_stands_as_written_with_the_reason(record, task_id, name, reason):
    field = fields(record, task_id)[name]
    assert field["not_rendered"] == reason
    assert "{{" in field["text"]


def test_no_secret_and_no_value_of_the_environment_is_in_it(record):
    assert "hidden" not in record
    assert "hid'" not in record
    assert "TOKEN: <environment TOKEN>" in fields(record, "secret")["env"]["text"]


def test_another_run_gives_the_same_record(shop, record):
    assert written(shop, PYTHONHASHSEED="2") == record.replace("PYTHONHASHSEED: '1'", "PYTHONHASHSEED: '2'")


def test_a_job_that_does_not_ask_carries_nothing(shop):
    assert written(shop, ORDINARY="1") == "[]"
