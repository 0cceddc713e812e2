import importlib.util

import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

from support import AIRFLOW

ITEM = "test_templates_render"
BY_ASSET = "schedule=[Asset('orders')]"
WITH_PARAMS = "schedule='@daily', params={'table': 'orders'}"
NOTIFIER = (
    "from airflow.sdk import BaseNotifier"
    if ON_3
    else "from airflow.notifications.basenotifier import BaseNotifier"
)
FILES = {
    "plugins/shop.py": """
        from airflow.plugins_manager import AirflowPlugin

        def till(day): raise SystemExit

        class Shop(AirflowPlugin):
            name = "shop"
            macros = [till]
    """,
    "dags/sql/broken.sh": "echo one\necho {{ ds }\n",
    "dags/sql/latin.sh": "echo Zürich".encode("cp1252"),
    "dags/sql/outer.sh": "{% set day = ds %}{% include 'sql/inner.sh' %}",
    "dags/sql/inner.sh": "echo {{ day }}\necho {{ params.tabel }}",
    "dags/sql/macros.j2": "{% macro quoted(x) %}'{{ x }}'{% endmacro %}",
    "dags/sql/dated.j2": "{% macro today() %}\n{{ ds }}{% endmacro %}",
    "dags/sql/wrong_call.sh": "echo\n{{ ds.uper() }}",
    "include/jobs/rotate.sh": "echo {{ dss }}",
    "dags/sql/base.sh": "{% block body %}{{ never_rendered }}{% endblock %}",
    "dags/shared/operators.py": f"""
        {NOTIFIER}
        from airflow.models import BaseOperator

        class Query:
            template_fields = ("sql",)
            def __init__(self, sql):
                self.sql = sql

        class Upload(BaseOperator):
            template_fields = ("source",)
            def __init__(self, source="", target="", **kwargs):
                super().__init__(**kwargs)
                self.source, self.target = source, target

        class Typed(BaseOperator):
            template_fields = ("keys",)
            def __init__(self, keys: list[str] | None = None, **kwargs):
                super().__init__(**kwargs)
                self.keys = keys

        class Renamed(BaseOperator):
            template_fields = ("remote_key",)
            def __init__(self, remote_key, **kwargs):
                super().__init__(**kwargs)
                self.key = remote_key

        class OwnContext(Upload):
            def render_template_fields(self, context, jinja_env=None):
                super().render_template_fields({{**context, "region": "eu"}}, jinja_env)

        class Counts(Upload):
            def render_template_fields(self, context, jinja_env=None):
                "A size is a number."
                super().render_template_fields(context, jinja_env=jinja_env)
                self.source = int(self.source)

        class Logs(Upload):
            def render_template_fields(self, context, jinja_env=None):
                self.log.info("Rendering %s", self.source)
                super().render_template_fields(context, jinja_env)

        class AddsName(Counts):
            def render_template_fields(self, context, jinja_env=None):
                context["region"] = "eu"
                super().render_template_fields(context, jinja_env)

        class OwnFilter(Upload):
            def get_template_env(self, dag=None):
                environment = super().get_template_env(dag)
                environment.filters["quoted"] = repr
                return environment

        class RendersLater(Upload):
            def execute(self, context):
                return self.render_template(self.target, context)

        class Page(BaseNotifier):
            template_fields = ("text",)
            def __init__(self, text):
                super().__init__()
                self.text = text
            def notify(self, context): ...
    """.replace(
        "from airflow.models import", "from airflow.sdk import" if ON_3 else "from airflow.models import"
    ),
}
OURS = "from shared.operators import *"
STORE = f"{OURS}; from airflow.{'sdk' if ON_3 else 'io.path'} import ObjectStoragePath"
HAS_SLACK = bool(importlib.util.find_spec("airflow.providers.slack"))
TO_SLACK = (
    "from airflow.providers.slack.transfers.sql_to_slack_webhook import SqlToSlackWebhookOperator as ToSlack"
)
PAST_A_LIMIT = [
    "{{ 'x' * 10**9 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ [[1] * 10**5] * 10**5 }}",
    "{{ 'x'.ljust(10**9) }}",
    "{{ 'x' | center(10**9) }}",
    "{{ '%999999999d' % 1 }}",
    "{{ '{:>{}}'.format(1, 10**9) }}",
    "{{ ('x' * 10**5).replace('x', 'y' * 10**5) }}",
    "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
    "{% set n = namespace(a='x') %}{% for i in range(40) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
    "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "{{ " + "(" * 500 + "1" + ")" * 500 + " }}",
]


def bash(command, more=""):
    return f"BashOperator(task_id='t', bash_command={command!r}, {more})"


FAILING = {
    "argument_of_a_mapped_group": Spelling(
        "Airflow's own MappedArgument",
        "@task_group\ndef g(shop): BashOperator(task_id='t', bash_command=f'ls {shop}')\ng.expand(shop=['a'])",
    ),
    "outputs_in_an_f_string": Spelling(
        "Airflow's own XComArg",
        "e = EmptyOperator(task_id='e')\nBashOperator(task_id='t', bash_command=f'{[e.output]}')",
    ),
    "dags_param_in_an_f_string": Spelling(
        "Airflow's own DagParam",
        "e = EmptyOperator(task_id='e')\nBashOperator(task_id='t', bash_command=f'{e.dag.param(\"a\", 1)}')",
    ),
    "file_by_an_absolute_path": Spelling("takes no absolute one", bash("/jobs/load.sh")),
    "file_in_another_encoding": Spelling("'sql/latin.sh', which is not saved as UTF-8", bash("sql/latin.sh")),
    "path_as_a_query": Spelling(
        "sql of task 't' of Dag 'path_as_a_query' is of type PosixPath",
        "SQLExecuteQueryOperator(task_id='t', conn_id='shop', sql=Path('orders.sql'))",
        before="from pathlib import Path\n"
        "from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator",
        applies=bool(importlib.util.find_spec("airflow.providers.common.sql")),
    ),
    "stray_comma": Spelling("is of type tuple, but BashOperator takes a text", bash(("ls",))),
    "stray_comma_by_an_annotation": Spelling(
        "trigger_run_id of task 't'",
        "TriggerDagRunOperator(task_id='t', trigger_dag_id='a', trigger_run_id=('b',))",
    ),
    "number_in_env": Spelling("env['PORT'] of task 't'", bash("ls", "env={'PORT': 80}")),
    "number_by_native_rendering": Spelling(
        "becomes one",
        bash("ls", "env={'DAY': '{{ ds_nodash }}'}"),
        dag="schedule='@daily', render_template_as_native_obj=True",
    ),
    "operator_that_logs_first": Spelling("'sise'", "Logs(task_id='t', source='{{ sise }}')", before=OURS),
    "loop_outside_a_loop": Spelling("reads 'loop'", bash("{% for a in [1] %}{% endfor %}{{ loop.index }}")),
    "key_of_python_tasks": Spelling("reads 'templates_dict'", bash("{{ templates_dict.a }}")),
    "state_of_no_asset": Spelling("reads 'asset_state_store'", bash("{{ asset_state_store.get('a') }}")),
    "attribute_that_the_sandbox_refuses": Spelling("'__class__'", bash("{{ task.__class__.__name__ }}")),
    "events_by_a_uri": Spelling(
        "inlet_events takes no text", bash("{{ inlet_events['a'] }}", "inlets=[Asset('a')]"), applies=ON_3
    ),
    "exception_in_a_dags_notifier": Spelling(
        "reads 'exception'",
        bash("ls"),
        dag="schedule=None, on_failure_callback=Page('{{ exception }}')",
        before=OURS,
    ),
    "exception_after_a_success": Spelling(
        "on_success_callback.text",
        "page = Page('{{ exception }}')\n" + bash("ls", "on_failure_callback=page, on_success_callback=page"),
        before=OURS,
    ),
    "reason_in_a_tasks_notifier": Spelling(
        "reads 'reason'", bash("ls", "on_failure_callback=Page('{{ reason }}')"), before=OURS
    ),
    "date_in_the_notifier_of_an_sla": Spelling(
        "reads 'ds'",
        bash("ls"),
        dag="schedule=None, sla_miss_callback=Page('{{ task_list }} {{ ds }}')",
        before=OURS,
        applies=not ON_3,
    ),
    "query_for_slack": Spelling(
        "sql of task 't'",
        "ToSlack(task_id='t', sql='{{ dss }}', sql_conn_id='a', slack_webhook_conn_id='b', slack_message='c')",
        before=TO_SLACK,
        applies=HAS_SLACK,
    ),
    "try_number_in_a_notifier": Spelling(
        "reads 'try_number'", bash("ls", "on_retry_callback=Page('{{ try_number }}')"), before=OURS
    ),
    "path_in_a_store": Spelling(
        "'dss'",
        "Upload(task_id='t', source=ObjectStoragePath('file:///{{ dss }}'))",
        before=STORE,
        # These cannot make such a path with the newest universal-pathlib.
        applies=AIRFLOW not in ((2, 10), (3, 0)),
    ),
    "macro_imported_without_context": Spelling(
        "(through dags/sql/dated.j2:2)", bash("{% import 'sql/dated.j2' as d %}{{ d.today() }}")
    ),
    "call_in_an_included_file": Spelling(
        "(through dags/sql/wrong_call.sh:2)", bash("{% include 'sql/wrong_call.sh' %}")
    ),
    "file_in_the_servers_folder": Spelling(
        "taken for /srv/deploy/include/jobs",
        bash("rotate.sh"),
        dag="schedule=None, template_searchpath='/srv/deploy/include/jobs'",
    ),
    "operator_that_only_converts_the_result": Spelling(
        "'sise'", "Counts(task_id='t', source='{{ sise }}')", before=OURS
    ),
    "keyword_of_a_variable": Spelling("'default_var'", bash("{{ var.json.get('a', default_var=1) }}")),
    "method_of_the_runs_id": Spelling("'splt'", bash("{{ dag_run.run_id.splt('_') }}")),
    "in_a_dag_of_mapped_tasks": Spelling(
        "'strftim'",
        "BashOperator.partial(task_id='t').expand(bash_command=['{{ logical_date.strftim() }}'])",
    ),
    "method_of_a_text": Spelling("'str object' has no attribute 'strftime'", bash("{{ ds.strftime('%Y') }}")),
    "method_of_a_date": Spelling("'strftme'", bash("{{ data_interval_end.strftme('%Y') }}")),
    "attribute_after_a_call": Spelling("'yeer'", bash("{{ macros.datetime(2025, 1, 1).yeer }}")),
    "keyword_of_a_macro": Spelling("'dayz'", bash("{{ macros.ds_add(ds, dayz=1) }}")),
    "value_that_a_macro_refuses": Spelling("ValueError", bash("{{ macros.ds_add(ds_nodash, 1) }}")),
    "text_less_a_timedelta": Spelling("TypeError", bash("{{ ds - macros.timedelta(days=1) }}")),
    "filter_on_the_wrong_type": Spelling("cannot be rendered", bash("{{ ds | ds_nodash }}")),
    "keyword_of_a_pull": Spelling("'task_id'", bash("{{ ti.xcom_pull(task_id='t') }}")),
    "attribute_of_the_task": Spelling("'ownr'", bash("{{ task.ownr }}")),
    "attribute_of_a_connection": Spelling("'hots'", bash("{{ conn.lake.hots }}")),
    "fault_after_an_unknown_value": Spelling("'uper'", bash("{{ ti.xcom_pull().a[0] }} {{ ds.uper() }}")),
    "syntax_in_a_mapped_value": Spelling(
        "is not valid Jinja", "BashOperator.partial(task_id='t').expand(bash_command=['ls', 'echo {{ ds'])"
    ),
    "syntax_in_a_constant": Spelling(
        "The text is at dags/syntax_in_a_constant.py:2",
        "BashOperator(task_id='t', bash_command='date\\n' + SHOW)",
        before="SHOW = 'echo {{ ti.log_url }'",
    ),
    "attribute_in_a_constant": Spelling(
        "The text is at dags/attribute_in_a_constant.py:2",
        "BashOperator(task_id='t', bash_command=f'echo {DAY}')",
        before="DAY = '{{ ds.lowr() }}'",
    ),
    "syntax_in_a_file": Spelling("(through dags/sql/broken.sh:2)", bash("sql/broken.sh")),
    "go_template_in_a_taskflow_argument": Spelling(
        "op_args of task 't'", "task(lambda x: x, task_id='t')(['{{.State.Status}}'])"
    ),
    "syntax_in_a_returned_command": Spelling(
        "the returned command of task 'count'", "@task.bash\ndef count(): return 'echo ${#a[@]}'\ncount()"
    ),
    "filter_in_a_nested_field": Spelling(
        "source.sql of task 't' of Dag 'filter_in_a_nested_field' uses the unknown filter 'sqlsafe'",
        "Upload(task_id='t', source=Query('{{ ds | sqlsafe }}'))",
        before=OURS,
    ),
    "filter_behind_a_condition": Spelling(
        "Did you mean 'ds_nodash'?", bash("{% if ds %}{{ ds | dsnodash }}{% endif %}")
    ),
    "unknown_test": Spelling("the unknown test 'blank'", bash("{{ ds is blank }}")),
    "filter_in_a_notifier": Spelling(
        "on_failure_callback.text",
        "EmptyOperator(task_id='t', on_failure_callback=Page('{{ exception | shorten }}'))",
        before=OURS,
    ),
    "file_in_a_mapped_task": Spelling(
        "template file 'jobs/run.sh'",
        "BashOperator.partial(task_id='t').expand(bash_command=['jobs/run.sh'])",
    ),
    "file_in_env": Spelling("env['HOOK']", bash("true", "env={'HOOK': '/opt/hook.sh'}")),
    "file_included": Spelling("template file 'sql/gone.sh'", bash("{% include 'sql/gone.sh' %}")),
    "file_in_templates_dict": Spelling(
        "template file 'q.sql'",
        "PythonOperator(task_id='t', python_callable=dict, templates_dict={'q': 'q.sql'}, templates_exts=['.sql'])",
    ),
    "misspelt_name": Spelling("Did you mean 'run_id'?", bash("{{ runid }}")),
    "variable_without_value": Spelling("Write var.value.bucket", bash("{{ var.bucket }}")),
    "misspelt_macro": Spelling("Did you mean 'ds_add'?", bash("{{ macros.ds_ad(ds, 1) }}")),
    "removed_name_in_a_call": Spelling(
        "Use `logical_date`", bash("{{ execution_date.strftime('%F') }}"), applies=ON_3
    ),
    "removed_name_in_a_group": Spelling(
        "reads 'yesterday_ds'",
        "with TaskGroup('g'): task(lambda x: x, task_id='t').expand(x=[{'day': '{{ yesterday_ds }}'}])",
        applies=ON_3,
    ),
    "removed_attribute": Spelling(
        "reads dag_run.execution_date", bash("{{ dag_run.execution_date }}"), applies=ON_3
    ),
    "param_in_an_included_file": Spelling(
        "(through dags/sql/inner.sh:2)", bash("sql/outer.sh"), dag=WITH_PARAMS
    ),
    "param_by_subscript": Spelling("the param 'zone'", bash("{{ params['zone'] }}"), dag=BY_ASSET),
    "param_of_another_task": Spelling(
        "the param 'zone'", "EmptyOperator(task_id='e', params={'zone': 1})\n" + bash("{{ params.zone }}")
    ),
    "interval_in_an_asset_dag": Spelling(
        "runs have no logical date", bash("{{ data_interval_start | ds }}"), dag=BY_ASSET, applies=ON_3
    ),
    "date_under_an_asset_condition": Spelling(
        "reads 'logical_date'",
        "task(lambda x: x, task_id='t')(x='{{ logical_date }}')",
        dag="schedule=Asset('a') | Asset('b')",
        applies=ON_3,
    ),
    "field_of_a_mapped_task": Spelling(
        "Renamed has no such attribute", "Renamed.partial(task_id='t').expand(remote_key=['a'])", before=OURS
    ),
    "field_of_a_nested_object": Spelling(
        "source.sql of task",
        "query = Query('x'); del query.sql\nUpload(task_id='t', source=query)",
        before=OURS,
    ),
}
WARNING = {
    "method_that_is_not_called": Spelling("Call it: date()", bash("echo {{ logical_date.date }}")),
    "text_for_a_list": Spelling("Typed takes a list", "Typed(task_id='t', keys='{{ ds }}')", before=OURS),
    "interval_that_is_empty": Spelling(
        "the same moment", bash("{{ data_interval_start }} {{ data_interval_end }}"), applies=ON_3
    ),
    "fault_behind_an_unknown_value": Spelling(
        "'uper'", bash("{% if ti.xcom_pull() %}{{ ds.uper() }}{% endif %}")
    ),
    "template_in_a_constant": Spelling(
        "the body of load()", "@task\ndef load(): open(PATH)\nload()", before="PATH = '{{ ds }}.csv'"
    ),
    "template_in_a_partial": Spelling(
        "holds '{{ ds }}'",
        "def load(day): print(day)\nPythonOperator(task_id='t', python_callable=partial(load, day='{{ ds }}'))",
    ),
    "template_in_a_callback": Spelling(
        "holds '{{ ti.task_id }}'",
        "EmptyOperator(task_id='t', on_failure_callback=lambda c: print('{{ ti.task_id }}'))",
    ),
    "conf_of_a_scheduled_run": Spelling("dag_run.conf['day']", bash("{{ dag_run.conf['day'] }}")),
    "format_ate_the_braces": Spelling(
        "holds '{ params.table }'",
        "BashOperator(task_id='t', bash_command='echo {} {{ params.table }}'.format('x'))",
        dag=WITH_PARAMS,
    ),
    "f_string_ate_tight_braces": Spelling(
        "holds '{ds}'", "task(lambda x: x, task_id='t')(f'{sys.platform}/{{ds}}')"
    ),
    "template_in_a_plain_field": Spelling(
        "target of task 't'", "Upload(task_id='t', target='out/{{ ds }}')", before=OURS
    ),
    "template_in_a_function": Spelling(
        "the body of load()", "@task\ndef load():\n    open('/data/{{ ds }}.csv')\nload()"
    ),
    "template_in_a_dags_param": Spelling(
        "params['day']",
        "@task\ndef load(params): print(params['day'])\nload()",
        dag="schedule=None, params={'day': Param('{{ ds }}')}",
    ),
    "template_in_a_macro": Spelling(
        "user_defined_macros['day']",
        bash("{{ day }}"),
        dag="schedule=None, user_defined_macros={'day': '{{ ds }}'}",
    ),
    "param_that_a_conf_may_give": Spelling(
        "the param 'zone'", bash("{{ params.zone }}"), dag="schedule=None"
    ),
    "file_in_a_folder_of_production": Spelling(
        "template file 'run.sh'",
        bash("run.sh"),
        dag="schedule=None, template_searchpath='/opt/production-only'",
    ),
    "macro_of_an_absent_plugin": Spelling("macros.warehouse", bash("{{ macros.warehouse.latest() }}")),
}
SILENT = {
    "slice_of_an_unknown_text": fine(bash("{{ macros.ds_add(var.value.day[:10], 1) }}")),
    "mapped_over_a_dict": fine(
        "PythonOperator.partial(task_id='t', python_callable=print).expand(op_args={'a': 1})"
    ),
    "text_that_the_operator_decodes": fine(
        "TriggerDagRunOperator(task_id='t', trigger_dag_id='a', conf='{{ params | tojson }}')", applies=ON_3
    ),
    "results_for_slack": fine(
        "ToSlack(task_id='t', sql='select 1', sql_conn_id='a', slack_webhook_conn_id='b', "
        "slack_message='{{ results_df | tabulate }}')",
        before=TO_SLACK,
        applies=HAS_SLACK,
    ),
    "list_by_native_rendering": fine(
        "Typed(task_id='t', keys='{{ [ds] }}'); Typed(task_id='u', keys='{{ ti.xcom_pull() }}')",
        dag="schedule='@daily', render_template_as_native_obj=True",
        before=OURS,
    ),
    "values_of_any_type": fine(
        "t = Typed(task_id='t', keys=('a',)); Typed(task_id='u', keys=t.output)\n"
        "BashOperator(task_id='v', bash_command=t.output, env={'A': t.output, 'B': None})",
        before=OURS,
    ),
    **{f"past_a_limit_{number}": fine(bash(text)) for number, text in enumerate(PAST_A_LIMIT)},
    "imported_macros": fine(
        bash(
            "{% import 'sql/macros.j2' as m %}{% from 'sql/dated.j2' import today with context %}"
            "{{ m.quoted(today()) }}"
        )
    ),
    "reason_in_a_dags_notifier": fine(
        bash("ls"), dag="schedule=None, on_failure_callback=Page('{{ reason }} {{ ds[:4] }}')", before=OURS
    ),
    "events_by_an_inlet": fine(bash("{{ inlet_events[inlets[0]] | length }}", "inlets=[Asset('a')]")),
    "inlet_by_its_name": fine(bash("{{ ds[:4] }}", "inlets=[Asset.ref(name='a')]"), applies=ON_3),
    "macro_of_a_plugin": fine(bash("{{ macros.shop.till(ds).total }}")),
    "anything_of_an_unknown_value": fine(
        bash(
            "{{ (ti.xcom_pull()['a'].b(1) + 2) | int }} {{ macros.ds_add(var.value.day, var.json.n) }} "
            "{{ dag_run.conf.get('a', ds).split('-')[7] }} {{ conn.lake.extra_dejson.a.b }} "
            "{% for a, b in var.json.pairs.items() %}{{ a.c }}{% endfor %} {{ var.value.a.split(',')[3] }}"
        )
    ),
    "macro_and_filter_of_the_users": fine(
        bash("{{ stop(ds).a }} {{ (ds | stop).b }}"),
        dag="schedule='@daily', user_defined_macros={'stop': sys.exit}, user_defined_filters={'stop': stop}",
        before="def stop(x): raise SystemExit",
    ),
    "work_on_dates": fine(
        bash(
            "{{ data_interval_end.in_timezone('Europe/Paris').subtract(days=1).start_of('month') | ds }} "
            "{{ macros.ds_format(ds, '%Y-%m-%d', '%d') }} {{ (dag_run.logical_date - macros.timedelta(1)).year }} "
            "{{ macros.dateutil.relativedelta.relativedelta(months=1) }} "
            "{{ task.owner.upper() }} {{ ts[:4] | int + 1 }}"
        )
    ),
    "literal_in_a_list": fine("task(lambda x: x, task_id='t')([literal('{{.State}}')])"),
    "notifier_built_in_a_callback": fine(
        "EmptyOperator(task_id='t', on_failure_callback=lambda c: Page('{{ ds }}')(c))", before=OURS
    ),
    "filter_that_is_asked_for": fine(bash("{% if 'fancy' is filter %}{{ ds | fancy }}{% endif %}")),
    "own_delimiters": fine(
        bash("{{ .Go }} [[ ds ]]"),
        dag="schedule=None, jinja_environment_kwargs={'variable_start_string': '[[', 'variable_end_string': ']]'}",
    ),
    "lenient_undefined": fine(
        bash("{{ extra }}"),
        dag="schedule='@daily', template_undefined=jinja2.Undefined",
        before="import jinja2",
    ),
    "loops_and_macros": fine(
        bash(
            "{% from 'sql/macros.j2' import quoted as q %}{% for k, v in params.items() %}"
            "{{ loop.index }}{{ q(k) }}{{ v }}{% endfor %}{{ range(2) | list }} "
        )
    ),
    "overridden_block": fine(bash("{% extends 'sql/base.sh' %}{% block body %}ls{% endblock %}")),
    "optional_include": fine(bash("{% include 'sql/gone.sh' ignore missing %}")),
    "guarded_params": fine(bash("{% if 'a' in params %}{{ params.a }}{% endif %}{{ params.b | d(1) }}")),
    "guarded_by_the_kind_of_run": fine(bash("{{ ds if dag_run.logical_date else run_id }}"), dag=BY_ASSET),
    "date_in_a_manual_dag": fine(bash("{{ ds }}"), dag="schedule=None"),
    "mapped_params": fine(
        "BashOperator.partial(task_id='t', bash_command='{{ params.n }}').expand(params=[{'n': 1}])"
    ),
    "label_from_the_task": fine(bash("ls", "map_index_template='{{ my_label }}'")),
    "operator_with_its_own_context": fine("OwnContext(task_id='t', source='{{ region }}')", before=OURS),
    "operator_that_adds_a_name": fine("AddsName(task_id='t', source='{{ region }}')", before=OURS),
    "operator_that_adds_a_filter": fine("OwnFilter(task_id='t', source='{{ ds | quoted }}')", before=OURS),
    "operator_that_renders_later": fine("RendersLater(task_id='t', target='{{ ds }}')", before=OURS),
    "mapped_operator_with_its_fields": fine("Upload.partial(task_id='t').expand(target=['a'])", before=OURS),
    "notifier_reading_the_exception": fine(
        "EmptyOperator(task_id='t', on_failure_callback=Page('{{ ti.task_id }} {{ exception }}'))",
        before=OURS,
    ),
    "argument_in_a_returned_command": fine(
        "@task.bash\ndef show(name): return 'echo {{ name }}'\nshow(name='x')"
    ),
    "braces_of_other_tools": fine(
        "@task\ndef run():\n    print('{{ ref(\"orders\") }}', '{{ ds }}'.replace('{{ ds }}', 'x'))\nrun()"
    ),
    "braces_as_written": fine(bash("echo '{ ds }' ${ds} {params}")),
    "old_names_on_airflow_2": fine(
        bash("{{ execution_date }} {{ prev_ds }} {{ dag_run.execution_date }}"), applies=not ON_3
    ),
    "dates_of_a_dataset_run_on_airflow_2": fine(bash("{{ ds }}"), dag=BY_ASSET, applies=not ON_3),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES)


@each(FAILING)
def test_a_template_that_cannot_be_rendered_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_template_that_is_likely_wrong_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_what_was_given_up_or_left_alone_is_counted_and_named(verdicts):
    named = verdicts.run.output.partition("with templates that were not rendered")[2]
    for number in range(len(PAST_A_LIMIT)):
        assert f"Dag 'past_a_limit_{number}': bash_command: it" in named
    assert "source: OwnContext renders its templates in its own way" in named
    assert "misspelt_name" not in named.partition("Findings:")[0]


def test_the_keys_that_count_as_present_are_those_of_a_real_run(project):
    test = """
        from pytest_windtunnel.compat import context

        def test_keys(dag_maker):
            from support_imports import PythonOperator
            seen = set()
            with dag_maker(schedule="@daily"):
                PythonOperator(task_id="t", python_callable=lambda **kwargs: seen.update(kwargs))
            dag_maker.run_ti("t")
            assert seen <= context.keys()
            assert context.keys() - seen <= {"asset_state_store"}
    """
    module = "airflow.providers.standard.operators.python" if ON_3 else "airflow.operators.python"
    project.write({"test_keys.py": test.replace("support_imports", module)}).run().expect(0)
