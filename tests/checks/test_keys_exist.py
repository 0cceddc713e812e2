import importlib.util
import json

import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine
from checks.test_callables_can_run import taskflow

from pytest_windtunnel.compat.version import AIRFLOW
from support import healthy

ITEM = "test_keys_exist"
HOOK = f"from airflow.{'sdk' if AIRFLOW >= (3, 1) else 'hooks.base'} import BaseHook"
SQL = "from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator"
UPLOAD = """
    class Upload(BaseOperator):
        def __init__(self, lake_conn_id="lake_default", **kwargs):
            super().__init__(**kwargs)
            self.lake_conn_id = lake_conn_id
"""
FILE_HOOK = f"from airflow.{'providers.standard.' * ON_3}hooks.filesystem import FSHook"
SECRET = "s3cr3t-of-the-shop"
FILES = {
    "team.env": "AIRFLOW_CONN__SALES___SHOP=fs://",
    "variables.json": json.dumps({"bucket": SECRET, "limits": {"orders": {"most": 5}}}),
    "connections.json": json.dumps({"lake": f"fs://user:{SECRET}@host", "notes": {"conn_type": "generic"}}),
}
OPTIONS = (
    "-oairflow_variables_files=variables.json",
    "-oairflow_connections_files=connections.json\nteam.env",
)


def bash(command):
    return f"BashOperator(task_id='t', bash_command={command!r})"


FAILING = {
    "sql_on_a_file_system": Spelling(
        "has no database hook",
        "SQLExecuteQueryOperator(task_id='t', conn_id='notes', sql='select 1')",
        before=SQL,
    ),
}
WARNING = {
    "at_import": Spelling("Did you mean 'bucket'?", bash("true"), before="Variable.get('bucket1')"),
    "in_task_code": Spelling("Variable 'bucket2'", taskflow("Variable.get('bucket2')")),
    "through_a_helper": Spelling(
        "Variable 'bucket3'", taskflow("read('3')"), before="def read(n): return Variable.get(f'bucket{n}')"
    ),
    "in_a_template": Spelling("Variable 'bucket4'", bash("{{ var.value.bucket4 }}")),
    "asked_for_in_a_template": Spelling("Variable 'bucket5'", bash("{{ var.value.get('bucket5') }}")),
    "member_of_json": Spelling("Did you mean 'most'?", bash("{{ var.json.limits.orders.mots }}")),
    "variable_as_a_fallback": Spelling(
        "'bucket6'", bash("{{ var.json.limits.get('orders', var.json.bucket6.a) }}")
    ),
    "connection_in_a_template": Spelling("Connection 'lake1'", bash("{{ conn.lake1.host }}")),
    "connection_in_task_code": Spelling("'lake2'", taskflow("BaseHook.get_connection('lake2')"), before=HOOK),
    "connection_of_an_operator": Spelling(
        "'lake3'", "Upload(task_id='t', lake_conn_id='lake3')", before=UPLOAD
    ),
    "connection_in_default_args": Spelling(
        "'lake4'", "Upload(task_id='t')", dag="default_args={'lake_conn_id': 'lake4'}", before=UPLOAD
    ),
    "connection_of_a_mapped_task": Spelling(
        "'lake5'", "Upload.partial(task_id='t').expand(lake_conn_id=['lake', 'lake5'])", before=UPLOAD
    ),
    "first_argument_of_a_hook": Spelling("'lake6'", taskflow("FSHook('lake6')"), before=FILE_HOOK),
    "hook_that_the_task_imports": Spelling("'lake7'", taskflow(f"{FILE_HOOK}\nFSHook('lake7')")),
    "optional_connection_in_a_template": Spelling("'aws_default'", bash("{{ conn.aws_default.login }}")),
    "key_read_twice": Spelling("Also at dags/key_read_twice_too.py", bash("{{ var.value.shelf }}")),
}
SILENT = {
    "hook_that_takes_another_thing_first": fine(
        taskflow("HttpHook('GET', 'lake')"),
        before="from airflow.providers.http.hooks.http import HttpHook",
        applies=importlib.util.find_spec("airflow.providers.http") is not None,
    ),
    "optional_connection": fine("Upload(task_id='t', lake_conn_id='aws_default')", before=UPLOAD),
    "connection_of_a_team": fine("Upload(task_id='t', lake_conn_id='shop')", before=UPLOAD),
    "type_that_airflow_normalises": fine(
        "SQLExecuteQueryOperator(task_id='t', conn_id='pg', sql='select 1')",
        before=SQL,
        applies=importlib.util.find_spec("airflow.providers.postgres") is not None,
    ),
    "key_read_twice_too": fine(bash("{{ var.value.shelf }}")),
    "known_keys": fine(bash("{{ var.value.bucket }} {{ var.json.limits.orders.most }} {{ conn.lake.host }}")),
    "with_a_default": fine(taskflow("Variable.get('a', None)") + "\n" + bash("{{ var.value.get('b', 1) }}")),
    "member_as_a_fallback": fine(bash("{{ var.json.limits.get('orders', [var.json.limits.old]) }}")),
    "behind_a_handler": fine(taskflow("try: Variable.get('c')\nexcept Exception: pass")),
    "set_by_a_task": fine(taskflow("Variable.set('mark', '1')")),
    "read_after_another_dag_set_it": fine(bash("{{ var.value.mark }}")),
    "from_the_environment": fine(bash("{{ var.value.region }}")),
    "templated_id": fine("Upload(task_id='t', lake_conn_id='{{ params.lake }}')", before=UPLOAD),
    "default_id_of_a_library": fine(
        "FileSensor(task_id='t', filepath='x')",
        before=(
            "from airflow.providers.standard.sensors.filesystem import FileSensor"
            if ON_3
            else "from airflow.sensors.filesystem import FileSensor"
        ),
    ),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    env = {"AIRFLOW_VAR_REGION": "north", "AIRFLOW_CONN_PG": '{"conn_type": "postgresql"}'}
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES, options=OPTIONS, env=env)


@each(FAILING)
def test_sql_on_a_connection_that_is_no_database_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_key_that_the_exports_lack_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_no_value_is_shown(verdicts):
    assert SECRET not in verdicts.run.output


def test_only_a_kind_with_an_export_file_is_looked_up(project):
    dag = healthy("a").replace(
        "EmptyOperator(task_id='start')", bash("{{ var.value.shelf }} {{ conn.pond }}")
    )
    output = project.write({**FILES, "dags/a.py": dag}).smoke("-k", "keys", OPTIONS[1]).expect(0).output
    assert "'pond'" in output
    assert "'shelf'" not in output
