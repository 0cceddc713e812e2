import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

ITEM = "test_task_references_exist"
BRANCH = (
    "from airflow.providers.standard.operators.branch import BaseBranchOperator"
    if ON_3
    else "from airflow.operators.branch import BaseBranchOperator"
)
WEEKDAY = (
    "from airflow.providers.standard.operators.weekday import *"
    if ON_3
    else "from airflow.operators.weekday import *"
)
FILES = {
    "dags/shared/pulls.py": """
        SOURCE = "extrct"

        def fetch(ti, name):
            return ti.xcom_pull(task_ids=name)

        def load(**context):
            return fetch(context["ti"], SOURCE)

        def push_all(ti, values):
            for key, value in values.items():
                ti.xcom_push(key=key, value=value)
    """,
    "dags/shared/late.py": """
        raise SystemExit("only a task may import this")
        PREFIX = "load"

        def route(size):
            return f"{PREFIX}_big" if size else "a"
    """,
}
EXTRACT = "@task\ndef extract(ti=None):\n    ti.xcom_push(key='rows', value=1)\n    return {'path': 'x'}\n"


def pulling(expression, order="extract() >> load()"):
    return f"{EXTRACT}@task\ndef load(ti=None, **context):\n    return {expression}\n{order}"


def branching(body, join="EmptyOperator(task_id='join', trigger_rule='none_failed')"):
    arms = "[EmptyOperator(task_id='a'), EmptyOperator(task_id='b')]"
    body = body.replace("\n", "\n    ")
    return f"@task.branch\ndef pick(params=None):\n    {body}\npick() >> {arms} >> {join}"


JOIN = "BashOperator(task_id='join', bash_command='true')"
FAILING = {
    "pull_by_key_alone_in_a_branch": Spelling(
        "without task_ids",
        branching("return 'a' if get_current_context()['ti'].xcom_pull(key='n') else 'b'"),
        applies=ON_3,
    ),
    "pull_through_a_helper": Spelling(
        "pulls from 'extrct', which is no task of this Dag, and so gets None (through dags/shared/pulls.py:4)",
        EXTRACT + "extract() >> PythonOperator(task_id='load', python_callable=load)",
        before="from shared.pulls import load",
    ),
    "pull_in_a_constant": Spelling(
        "The text is at dags/pull_in_a_constant.py:2",
        "BashOperator(task_id='load', bash_command='load ' + ROWS)",
        before='''ROWS = "{{ ti.xcom_pull('fecth') }}"''',
    ),
    "pull_from_a_list": Spelling(
        "pulls from 'clean'", pulling("ti.xcom_pull(task_ids=['extract', 'clean'])")
    ),
    "pull_from_the_current_context": Spelling(
        "Did you mean 'extract'?", pulling("get_current_context()['task_instance'].xcom_pull('extracts')")
    ),
    "pull_named_by_op_kwargs": Spelling(
        "pulls from 'get_users'",
        "PythonOperator(task_id='t', op_kwargs={'table': 'users'},\n"
        "    python_callable=lambda table, ti: ti.xcom_pull(f'get_{table}'))",
    ),
    "pull_in_a_mapped_template": Spelling(
        "pulls from 'gone'",
        "BashOperator.partial(task_id='t', env={'A': '{{ task_instance.xcom_pull(\"gone\") }}'})"
        ".expand(bash_command=['ls'])",
    ),
    "pull_in_an_operator": Spelling(
        "pulls from 'gone'",
        "Loader(task_id='t', source='gone')",
        before="""
        class Loader(BaseOperator):
            def __init__(self, source, **kwargs):
                super().__init__(**kwargs)
                self.source = source
            def execute(self, context):
                return context["ti"].xcom_pull(task_ids=self.source)
        """,
    ),
    "pull_in_a_callback": Spelling(
        "pulls from 'gone'",
        "EmptyOperator(task_id='t', on_success_callback=lambda c: c['ti'].xcom_pull('gone'))",
    ),
    "pull_of_a_misspelt_key": Spelling("Did you mean 'rows'?", pulling("ti.xcom_pull('extract', key='row')")),
    "pull_of_a_key_of_a_plain_dict": Spelling(
        "set multiple_outputs=True", EXTRACT + "task(lambda x: x, task_id='load')(extract()['path'])"
    ),
    "pull_from_a_task_that_returns_nothing": Spelling(
        "It pushes nothing",
        "@task\ndef extract(): print('rows')\n"
        "extract() >> BashOperator(task_id='t', bash_command='{{ ti.xcom_pull(\"extract\") }}')",
    ),
    "pull_from_a_later_task": Spelling(
        "which runs after it", pulling("ti.xcom_pull('extract')", "load() >> extract()")
    ),
    "pull_by_key_alone_in_a_template": Spelling(
        "pulls 'rows' without task_ids",
        EXTRACT + "extract() >> BashOperator(task_id='t', bash_command='{{ ti.xcom_pull(key=\"rows\") }}')",
        applies=ON_3,
    ),
    "pull_by_key_alone_in_taskflow": Spelling(
        "pulls 'rows' without task_ids", pulling("ti.xcom_pull(task_ids=None, key='rows')"), applies=ON_3
    ),
    "branch_without_its_group": Spelling(
        "Did you mean 'g.a'?", "with TaskGroup('g'):\n    " + branching("return 'a'").replace("\n", "\n    ")
    ),
    "branch_by_a_table": Spelling(
        "may branch to 'c'",
        branching("return ROUTES[params['mode']]"),
        dag="schedule=None",
        before="ROUTES = {1: 'a', 2: 'c'}",
    ),
    "branch_by_a_growing_list": Spelling(
        "may branch to 'c'", branching("chosen = ['a']\nif params: chosen.append('c')\nreturn chosen")
    ),
    "branch_by_a_helper_imported_in_the_task": Spelling(
        "may branch to 'load_big'", branching("from shared.late import route\nreturn route(len(params))")
    ),
    "branch_of_an_operator": Spelling(
        "may branch to 'c'",
        "Pick(task_id='pick') >> EmptyOperator(task_id='a')",
        before=f"{BRANCH}\nclass Pick(BaseBranchOperator):\n    def choose_branch(self, context): return 'c'",
    ),
    "branch_by_weekday": Spelling(
        "may branch to 'c'",
        "BranchDayOfWeekOperator(task_id='pick', follow_task_ids_if_true='a', follow_task_ids_if_false=['c'], "
        "week_day='Monday') >> EmptyOperator(task_id='a')",
        before=WEEKDAY,
    ),
    "join_of_long_arms": Spelling(
        "task 'join' of Dag 'join_of_long_arms' is skipped in every run",
        """
        pick = BranchPythonOperator(task_id='pick', python_callable=lambda ds: 'g' if ds else 'b')
        with TaskGroup('g') as group:
            EmptyOperator(task_id='one') >> EmptyOperator(task_id='two')
        join = EmptyOperator(task_id='join')
        pick >> group >> join >> EmptyOperator(task_id='after')
        pick >> EmptyOperator(task_id='b') >> EmptyOperator(task_id='b2') >> join
        """,
    ),
    "join_after_a_random_choice": Spelling(
        "skipped in every run", branching("return random.choice(['a', 'b'])", JOIN), before="import random"
    ),
    "join_after_a_computed_name": Spelling(
        "skipped in every run", branching("return f'{params.get(1)}'", JOIN)
    ),
    "join_after_a_setting": Spelling(
        "skipped in every run", branching("return 'a' if FAST else 'b'", JOIN), before="FAST = True"
    ),
}
WARNING = {
    "child_that_is_never_chosen": Spelling(
        "task 'b' of Dag 'child_that_is_never_chosen' is skipped in every run",
        branching("return 'a' if params else None"),
    ),
    "join_that_only_marks_the_end": Spelling(
        "skipped in every run", branching("return 'a' if params else 'b'", "EmptyOperator(task_id='end')")
    ),
    "branch_to_a_task_of_production": Spelling(
        "may branch to 'c'",
        branching("return 'c' if params else 'a'") + "\nif not sys.argv: EmptyOperator(task_id='c')",
    ),
    "pull_from_an_unrelated_task": Spelling(
        "may not have run yet", pulling("ti.xcom_pull('extract')", "extract(), load()")
    ),
    "pull_with_a_default": Spelling("pulls from 'gone'", pulling("ti.xcom_pull('gone', default=0)")),
    "pull_where_a_variable_shapes_the_dag": Spelling(
        "pulls from 'gone'",
        pulling("ti.xcom_pull('gone')") + "\nif Variable.get('full', False): EmptyOperator(task_id='gone')",
    ),
    "branch_to_a_task_elsewhere": Spelling(
        "not downstream of it", branching("return 'c'") + "\nEmptyOperator(task_id='c')"
    ),
}
SILENT = {
    "child_after_the_chosen_one": fine(
        "a, b = EmptyOperator(task_id='a'), EmptyOperator(task_id='b')\n"
        "task.branch(lambda: 'a', task_id='pick')() >> [a, b]\na >> b"
    ),
    "child_that_only_production_chooses": fine(
        branching("return 'a' if FAST else 'b'"), before="FAST = True"
    ),
    "pull_of_what_only_production_returns": fine(
        "@task\ndef extract():\n    if DRY_RUN: return\n    return 1\n"
        "extract() >> BashOperator(task_id='t', bash_command='{{ ti.xcom_pull(\"extract\") }}')",
        before="DRY_RUN = True",
    ),
    "branch_by_a_global_that_a_helper_sets": fine(
        branching("choose()\nreturn CHOICE"),
        before="CHOICE = 'unset'\ndef choose():\n    global CHOICE\n    CHOICE = 'a'",
    ),
    "pulls_that_work": fine(pulling("ti.xcom_pull('extract'), ti.xcom_pull('extract', key='rows')")),
    "pull_of_a_name_from_the_run": fine(pulling("ti.xcom_pull(context['dag_run'].conf['source'])")),
    "pull_of_names_that_are_filtered": fine(
        pulling("[ti.xcom_pull(n) for n in ('extract', 'gone') if n in context['dag'].task_ids]")
    ),
    "pull_of_a_key_that_a_helper_pushes": fine(
        "@task\ndef extract(ti=None): push_all(ti, dict(a=1))\n"
        "extract() >> BashOperator(task_id='t', bash_command='{{ ti.xcom_pull(\"extract\", key=\"a\") }}')",
        before="from shared.pulls import push_all",
    ),
    "pull_of_a_key_that_a_template_pushes": fine(
        "BashOperator(task_id='a', bash_command='{{ ti.xcom_push(key=\"k\", value=1) }}') >> "
        "BashOperator(task_id='b', bash_command='{{ ti.xcom_pull(\"a\", key=\"k\") }}')"
    ),
    "pull_of_multiple_outputs": fine(
        "@task\ndef extract() -> dict: return {'path': 1}\ntask(lambda x: x, task_id='load')(extract()['path'])"
    ),
    "pull_from_earlier_runs": fine(pulling("ti.xcom_pull(key='cursor', include_prior_dates=True)")),
    "pull_by_key_alone_on_airflow_2": fine(pulling("ti.xcom_pull(key='rows')"), applies=not ON_3),
    "pull_behind_a_flag_that_is_off": fine(
        "def work(ti, source=None):\n    if source: ti.xcom_pull('gone')\n"
        "PythonOperator(task_id='t', python_callable=work)"
    ),
    "branch_with_a_sentinel": fine(
        branching("name = 'a' if params else 'nothing'\nif name == 'nothing': return 'b'\nreturn name")
    ),
    "branch_shared_by_two_dags": fine(
        """
        def pick(run_id): return 'a' if run_id else 'b'
        for name in 'ab':
            with DAG(f'shared_{name}', schedule=None):
                BranchPythonOperator(task_id='pick', python_callable=pick) >> EmptyOperator(task_id=name)
        """,
        dag=None,
    ),
    "join_of_arms_that_may_both_run": fine(
        branching(
            "chosen = []\nif params: chosen.append('a')\nif FAST: chosen += ['b']\nreturn chosen", JOIN
        ),
        before="FAST = False",
    ),
    "join_after_an_unknown_choice": fine(branching("return params.get('paths')", JOIN)),
    "join_of_an_optional_step": fine(
        """
        pick = BranchPythonOperator(task_id='pick', python_callable=lambda ds: 'a' if ds else 'join')
        join = EmptyOperator(task_id='join')
        pick >> EmptyOperator(task_id='a') >> join << pick
        """
    ),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES)


@each(FAILING)
def test_a_reference_that_cannot_work_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_reference_that_may_be_meant_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_only_the_join_is_reported_and_not_the_tasks_after_it(verdicts):
    assert verdicts.failed("join_of_long_arms").count("is skipped in every run") == 1
