import importlib.util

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


def mapped(arguments):
    return f"BashOperator.partial(task_id='t', {arguments}).expand(bash_command=['true'])"


def long_asset(letters):
    name = "name=letters(1400), " * ON_3
    return {
        "body": empty(f"outlets=[Asset({name}uri='s3://a/' + letters({1400 if ON_3 else 2800}))]"),
        "before": f"import random, string\nletters = lambda n: ''.join(random.Random(n).choices({letters}, k=n))",
    }


def permitted(access):
    return {"body": EMPTY, "dag": f"schedule=None, access_control={{'Viewer': {access}}}", "applies": HAS_FAB}


HAS_FAB = importlib.util.find_spec("airflow.providers.fab") is not None
FAILING = {
    "list_of_owners": Spelling("owner of task 't'", empty("owner=['finance', 'data']")),
    "weight_that_is_text": Spelling("priority_weight of task 't'", mapped("priority_weight='high'")),
    "queue_that_is_a_dict": Spelling("queue of task 't'", mapped("queue={'name': 'fast'}")),
    "timeout_that_is_text": Spelling(
        "The cause is in `execution_timeout`", mapped("execution_timeout='1h'"), applies=AIRFLOW >= (3, 3)
    ),
    "sla_that_is_text": Spelling("The cause is in `sla`", empty("sla='1h'"), applies=not ON_3),
    "infinite_bound": Spelling(
        "the param 'limit'",
        EMPTY,
        dag="schedule=None, params={'limit': Param(1.0, type='number', maximum=float('inf'))}",
        applies=AIRFLOW >= (3, 3),
    ),
    "asset_too_long_to_index": Spelling("indexes at most 2,704 bytes", **long_asset("string.ascii_letters")),
    "unknown_action": Spelling("'can_run', which is no action", **permitted("{'can_run'}")),
    "unknown_resource": Spelling("'Runs', which is no resource", **permitted("{'Runs': {'can_read'}}")),
    "nan_in_an_argument": Spelling("op_kwargs.rate of task 't'", python("float('nan')")),
    "infinity_in_a_list": Spelling("op_kwargs.rate", python("[1, float('inf')]")),
    "number_too_large_to_send": Spelling("op_kwargs.rate of task 't'", python("2**70"), applies=ON_3),
    "owners_too_long": Spelling("the column takes 2,000", empty("owner='x' * 2001")),
    "link_too_long": Spelling(
        "owner_links of", EMPTY, dag="schedule=None, owner_links={'a': 'https://a.example/' * 40}"
    ),
    "queue_too_long": Spelling("queue of task 't'", empty("queue='q' * 300")),
    "retries_out_of_range": Spelling("retries of task 't'", empty("retries=2**40")),
    "nul_in_a_description": Spelling("NUL", EMPTY, dag="schedule=None, description='a\\0b'"),
    "asset_that_is_not_ascii": Spelling(
        "must be ascii", empty("outlets=[Asset('s3://lake/größe')]"), applies=AIRFLOW >= (3, 2)
    ),
    "queue_that_is_no_text": Spelling(
        "queue of task 't'",
        "BashOperator(task_id='t', bash_command='true').queue = ['fast']",
        applies=ON_3,
    ),
}
WARNING = {"tags_in_two_cases": Spelling("MySQL", EMPTY, dag="schedule=None, tags=['ETL', 'etl']")}
SILENT = {
    "long_asset_that_postgres_compresses": fine(**long_asset("'ab'")),
    "known_permissions": fine(**permitted("{'DAGs': {'can_read'}, 'DAG Runs': {'can_create'}}")),
    "param_without_a_default": fine(EMPTY, dag="schedule=None, params={'day': Param(type='string')}"),
    "finite_bound": fine(EMPTY, dag="schedule=None, params={'limit': Param(1.0, type='number', maximum=9)}"),
    "mapped_task_without_inlets": fine(mapped("inlets=None, email=3")),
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
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT)


@each(FAILING)
def test_a_value_that_production_refuses_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_what_only_another_database_refuses_warns(verdicts, name):
    verdicts.assert_warns(name)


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
