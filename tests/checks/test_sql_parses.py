import importlib.util
import json

import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

HAS_POSTGRES_GRAMMAR = bool(importlib.util.find_spec("pgparse"))
IMPORTS = """
    from airflow.providers.common.sql.operators.sql import SQLCheckOperator, SQLExecuteQueryOperator as Sql
    from airflow.providers.common.sql.sensors.sql import SqlSensor
    from shared.operators import *
"""
CONNECTIONS = {
    "shop": {"conn_type": "postgres", "host": "shop"},
    "cluster": {"conn_type": "postgres", "host": "a.eu.redshift.amazonaws.com"},
    "local": "sqlite:///shop.db",
    "lake": {"conn_type": "snowflake"},
    "crm": {"conn_type": "mysql"},
    "erp": {"conn_type": "mssql"},
    "left_alone": {"conn_type": "postgres"},
}
FILES = {
    "connections.json": json.dumps(CONNECTIONS),
    "pytest.ini": """
        [pytest]
        airflow_connections_files = connections.json
        airflow_sql_dialects =
            report_* = sqlite
            left_alone = none
    """,
    "dags/sql/plain.sql": b"select 1;\r\nselect a\r\nfrom t\r\nwhere where;\r\n",
    "dags/sql/loop.sql": """
        {# A comment
           of two lines. #}
        select
        {%- for column in ['a', 'b', 'c'] %}
          {{ column }},
        {%- endfor %}
          '{{ ds }}'
        from t
        {% include 'sql/filter.sql' %}
    """,
    "dags/sql/filter.sql": "where a = 1\nand and b = 2",
    "dags/shared/operators.py": """
        from airflow.providers.common.sql.hooks.sql import DbApiHook
        from airflow.providers.common.sql.operators.sql import BaseOperator, SQLExecuteQueryOperator

        class LocalHook(DbApiHook):
            conn_type = "sqlite"

        class WithHook(BaseOperator):
            template_fields = ("sql",)
            def __init__(self, sql, **kwargs):
                super().__init__(**kwargs)
                self.sql = sql
            def execute(self, context):
                self.log.info(f"Running {self.sql}")
                if not LocalHook().run(self.sql):
                    raise ValueError(f"No rows from {self.sql}")

        class Formats(SQLExecuteQueryOperator):
            def execute(self, context):
                self.sql = self.sql.format(table="orders")
                self.conn_id = "local"
                return super().execute(context)
    """,
}


def query(says, sql, conn_id="local", more="", **options):
    body = f"Sql(task_id='t', conn_id={conn_id!r}, sql={sql!r}, {more})"
    return Spelling(says, body, before=IMPORTS, **options)


def postgres(says, sql, more=""):
    return query(says, sql, "shop", more, applies=HAS_POSTGRES_GRAMMAR)


def task(says, body, **options):
    return Spelling(says, body, before=IMPORTS, **options)


FAILING = {
    "byte_order_mark": postgres("its byte order mark", "\ufeffselect 1"),
    "list_with_a_full_stop": postgres("Postgres: syntax error at '.'", "select 1 where a in ('a'.'b')"),
    "reserved_word": postgres("'current_role'", "create table t (current_role text)"),
    "open_quote": postgres("unterminated quoted string at a quoted text", "select 'hidden"),
    "fault_far_from_an_unknown_value": postgres(
        "at 'from'", "select * from {{ var.value.schema }}.t where a in (select b, c, from u)"
    ),
    "fault_after_bind_parameters": postgres(
        "at 'by'",
        "select 1 where a in %(ids)s and b = %(b)s and c = 1 by c",
        "parameters={'ids': (1,), 'b': 1}",
    ),
    "in_sqlite": query("SQLite: syntax error at 'from'", "select 1 from t; select a, from t"),
    "unfinished": query("at its end", "select (1"),
    "second_of_a_list": query("sql[1] of task", ["select 1", "selec 2"]),
    "dialect_by_a_pattern": query("SQLite", "selec 1", "report_eu"),
    "dialect_by_a_hook": task("SQLite", "WithHook(task_id='t', sql='selec 1')"),
    "rendered_param": query(
        "at 'order'", "select * from {{ params.table }}", more="params={'table': 'order'}"
    ),
    "both_branches": query("at 'selec'", "selec {% if var.json.a %}1{% else %}2{% endif %}"),
    "line_of_a_string": task(
        "(through dags/line_of_a_string.py:8)",
        "Sql(task_id='t', conn_id='local', sql='''\n    select a\n    from from orders\n''')",
    ),
    "sensor": task("SQLite", "SqlSensor(task_id='t', conn_id='local', sql='selec 1')"),
    "mapped": task("sql[1]", "Sql.partial(task_id='t', conn_id='local').expand(sql=['select 1', 'selec 1'])"),
    "returned": task(
        "SQLite", "@task.sql(conn_id='local')\ndef t(): return 'selec {{ ds }}'\nt()", applies=ON_3
    ),
    "no_connection": task("conn_id names no Connection", "SQLCheckOperator(task_id='t', sql='select 1')"),
    "no_connection_beside_an_unset_variable": task(
        "names no Connection",
        "import os\nSql(task_id='a', conn_id='local', sql='select 1', doc_md=os.getenv('UNSET'))\n"
        "Sql(task_id='t', sql='select 1')",
    ),
    "name_of_a_file": query(
        "is the name of a file", "{{ params.f }}", "lake", "params={'f': 'sql/plain.sql'}"
    ),
    "no_connection_when_mapped": task("conn_id", "Sql.partial(task_id='t').expand(sql=['select 1'])"),
}
WARNING = {
    "beside_an_unset_variable": task(
        "empty here",
        "import os\ntable = os.getenv('TABLE', 'orders')\n"
        "Sql(task_id='t', conn_id='local', sql=f'select a, from {table}')",
    ),
    "in_its_one_branch": query(
        "condition, which only a run knows", "select 1 {% if var.json.a %}where{% endif %}"
    ),
    "byte_order_mark_in_snowflake": query("its byte order mark", "\ufeff-- A comment.\nselect 1", "lake"),
    "without_its_f": task(
        "holds '{day}'", "day = 1\nSql(task_id='t', conn_id='local', sql=\"select '{day}'\")"
    ),
    "in_snowflake": query("sqlglot's snowflake parser", "select a from t where b = = 1", "lake"),
    "misspelt_first_word": query("mysql", "selct a, b from t", "crm"),
    "open_bracket": query("a bracket is not closed", "exec p (1", "erp"),
    "connection_from_an_unset_variable": task(
        "conn_id names no Connection",
        "import os\nSql(task_id='t', sql='select 1', conn_id=os.getenv('UNSET'))",
    ),
}
SILENT = {
    "table_chosen_by_a_variable": query(
        None,
        "select 1 from {% if var.value.zone == 'a' %}a{% elif var.value.zone == 'b' %}b{% endif %} where c",
    ),
    "tuple_from_a_placeholder": task(
        None,
        "ids = tuple(Variable.get('ids', deserialize_json=True))\n"
        "Sql(task_id='t', conn_id='local', sql=f'select 1 where a in {ids}')",
    ),
    "mapped_operator_with_a_constructor": task(
        None,
        "class Count(Sql):\n"
        "    def __init__(self, sql, **kwargs): super().__init__(sql=f'select 1 from {sql}', **kwargs)\n"
        "Count.partial(task_id='t', conn_id='local').expand(sql=['orders'])",
    ),
    "unknown_values_anywhere": postgres(
        None,
        "{{ var.value.ctes }} select {{ var.value.columns }} b as c from t_{{ var.value.t }} {{ var.value.join }} "
        "on a = b where a in {{ ti.xcom_pull() }} and d > now() - interval {{ var.value.n }} limit {{ var.value.n }}",
    ),
    "bind_parameters": postgres(None, "select %s, a::int, :name, 5 %% 2 where b in %s", "parameters=[1, 2]"),
    "operators_of_postgres": postgres(None, "select a ? 'b', c[d:e] from t; do $$ begin null; end $$"),
    "long_chain": postgres(None, "select " + "+".join("1" * 100_000)),
    "redshift_by_its_host": query(None, "create table t (a int) distkey(a)", "cluster"),
    "statement_that_sqlglot_lacks": query(None, "alter warehouse w resume if suspended; call p(1)", "lake"),
    "branches_that_exclude_each_other": query(
        None, "select 1 limit {% if var.value.a == 'a' %}1{% endif %} {% if var.value.a != 'a' %}2{% endif %}"
    ),
    "schema_from_an_unset_variable": task(
        None,
        "import os\nschema = os.getenv('SCHEMA', '')\n"
        "Sql(task_id='t', conn_id='local', sql=f'select 1 from {schema}.a join {schema}.b')",
    ),
    "braces_of_an_array": query(None, "select '{day}'"),
    "param_of_a_manual_run": query(
        None, "select * from {{ params.t }}", dag="schedule=None, params={'t': ''}"
    ),
    "operator_that_changes_it": fine("Formats(task_id='t', sql='select * from {table}')", before=IMPORTS),
    "switched_off": query(None, "selec 1", "left_alone"),
    "unknown_dialect": query(None, "selec 1", "elsewhere"),
    "too_deep": query(None, "select " + "(" * 20_000 + "1" + ")" * 20_000, "lake"),
    "that_would_write_a_file": query(None, "attach 'made.db' as m; vacuum into 'made.db'"),
}
IN_FILES = {"plain_file": query(None, "sql/plain.sql"), "included_file": query(None, "sql/loop.sql")}


@pytest.fixture(scope="module")
def shop(new_project):
    if not importlib.util.find_spec("airflow.providers.common.sql"):
        pytest.skip("needs the common SQL provider")
    return new_project()


@pytest.fixture(scope="module")
def verdicts(shop):
    return Verdicts(shop, "test_sql_parses", FAILING, WARNING, SILENT, IN_FILES, files=FILES)


@each(FAILING)
def test_what_the_databases_own_grammar_refuses_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_what_only_sqlglot_refuses_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


@pytest.mark.parametrize("place", ["dags/sql/plain.sql:4: ", "dags/sql/filter.sql:2: "])
def test_a_finding_stands_at_the_line_of_the_sql_file(verdicts, place):
    assert place in verdicts.failures


def test_the_summary_counts_what_was_not_parsed_and_says_what_would_change_that(verdicts):
    output = verdicts.run.output
    assert "1 task with SQL in an unknown dialect, which airflow_sql_dialects" in output
    assert "add `elsewhere = postgres`" in output
    assert "Dag 'too_deep': sql: it is nested too deep" in output


def test_no_query_is_run_and_no_quoted_text_is_shown(shop, verdicts):
    assert not list(shop.path.rglob("made.db"))
    assert "hidden" not in verdicts.run.output


def test_the_default_dialect_is_not_for_a_database_that_is_known_to_be_another(shop, project):
    hive = """
        class Hive(BaseOperator):
            template_fields = ("hql",)
            template_fields_renderers = {"hql": "hql"}
            hql = "msck repair table t"
        Hive(task_id='t')
    """
    cases = {
        "unknown": query("SQLite", "selec 1", "elsewhere"),
        "by_its_connection": query(None, "select a from t timeseries s as '1 hour' over (order by d)", "big"),
        "by_its_field": task(None, hive),
    }
    files = FILES | {
        "connections.json": json.dumps({"big": {"conn_type": "vertica"}}),
        "pytest.ini": "[pytest]\nairflow_connections_files = connections.json\nairflow_sql_dialects = * = sqlite",
    }
    verdicts = Verdicts(project, "test_sql_parses", cases, files=files)
    verdicts.assert_fails("unknown")
    verdicts.assert_silent("by_its_connection")
    verdicts.assert_silent("by_its_field")


def test_an_unknown_dialect_is_a_usage_error(project):
    run = project.ini(airflow_sql_dialects="shop = pg").smoke().expect(4)
    assert "airflow_sql_dialects of 'shop' must be one of athena" in run.output.replace(":", "")
