import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy, source

ITEM = "test_dag_serialization_roundtrip"
EMPTY = "EmptyOperator(task_id='t')"


def empty(arguments):
    return f"EmptyOperator(task_id='t', {arguments})"


def python(value):
    return f"PythonOperator(task_id='t', python_callable=print, op_kwargs={{'rate': {value}}})"


FAILING = {
    "nan_in_an_argument": Spelling("op_kwargs.rate of task 't'", python("float('nan')")),
    "infinity_in_a_list": Spelling("op_kwargs.rate", python("[1, float('inf')]")),
    "number_too_large_to_send": Spelling("op_kwargs.rate of task 't'", python("2**70"), applies=ON_3),
    "owners_too_long": Spelling("the column takes 2,000", empty("owner='x' * 2001")),
    "link_too_long": Spelling(
        "link", EMPTY, dag="schedule=None, owner_links={'a': 'https://a.example/' * 40}"
    ),
    "queue_too_long": Spelling("queue of task 't'", empty("queue='q' * 300")),
    "pool_too_long": Spelling("pool of task 't'", empty("pool='p' * 300")),
    "retries_out_of_range": Spelling("max_tries", empty("retries=2**40")),
    "nul_in_a_description": Spelling("NUL", EMPTY, dag="schedule=None, description='a\\0b'"),
    "asset_that_is_not_ascii": Spelling(
        "must be ascii", empty("outlets=[Asset('s3://lake/größe')]"), applies=AIRFLOW >= (3, 0)
    ),
    "queue_that_is_no_text": Spelling(
        "queue of task 't'",
        "BashOperator(task_id='t', bash_command='true').queue = ['fast']",
        applies=ON_3,
    ),
}
SILENT = {
    "nan_as_text": fine(python("'NaN'")),
    "longest_values": fine(empty("owner='x' * 2000, queue='q' * 256, retries=2**31 - 1")),
    "text_of_any_script": fine(
        empty("owner='Zoë', task_display_name='日次'"), dag="schedule=None, tags=['größe']"
    ),
    "mapped_task": fine("BashOperator.partial(task_id='t').expand(bash_command=['true'])"),
    "assets": fine(empty("outlets=[Asset('s3://a/b'), AssetAlias('c')]"), dag="schedule=[Asset('s3://a/d')]"),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, FAILING, SILENT)


@each(FAILING)
def test_a_value_that_production_refuses_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(SILENT)
def test_what_production_stores_passes(verdicts, name):
    verdicts.assert_silent(name)


@pytest.mark.skipif(AIRFLOW < (3, 2), reason="teams came with Airflow 3.2")
@pytest.mark.parametrize(("sales_path", "status"), [("/opt/airflow/dags", 0), ("/opt/other", 1)])
def test_a_task_may_name_an_executor_of_its_bundles_team(project, sales_path, status):
    def bundle(team, path):
        return (
            f'{{"name": "{team}", "classpath": "a.B", "kwargs": {{"path": "{path}"}}, "team_name": "{team}"}}'
        )

    audit = bundle("audit", "/opt/airflow/dags" if status else "/opt/audit")
    config = f"""
        [core]
        multi_team = True
        executor = LocalExecutor;sales=fast:LocalExecutor;audit=slow:LocalExecutor
        [dag_processor]
        dag_bundle_config_list = [{audit}, {bundle("sales", sales_path)}]
    """
    dag = source("with DAG('a'):\n    EmptyOperator(task_id='t', executor='fast')")
    run = project.write({"airflow.cfg": config, "dags/a.py": dag}).smoke("-k", "integrity").expect(status)
    assert ("not available for team 'audit'" in run.output) == bool(status)


def test_the_parse_has_the_teams_lineage_setting_and_a_test_does_not(project):
    check = "import os\nassert os.environ['AIRFLOW__OPENLINEAGE__DISABLED'] == {!r}"
    test = "def test_sandbox(dag_maker):\n    " + check.format("True").replace("\n", "\n    ")
    project.write({"dags/a.py": healthy("a", check.format("False")), "test_a.py": test})
    project.smoke("-k", "integrity or sandbox").expect(0)
