import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

ITEM = "test_callables_can_run"
BY_ASSET = "schedule=[Asset('orders')]"
ISOLATED = "@task.external_python(python=sys.executable, expect_airflow=False)\n"
FILES = {
    "dags/shared/work.py": """
        import functools

        def trim(table, keep_days): ...

        def day_of(context):
            return context["next_ds"]

        def timed(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def with_client(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, client=object(), **kwargs)
            return wrapper

        def careless(function):
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        class Pager:
            def send(self, context, channel): ...

        def run(operator, context):
            operator.execute(context)
    """,
    "dags/shared/history.py": """
        def runs():
            from airflow.utils.session import create_session
            with create_session() as session:
                return session.execute("select 1")
    """,
}
WORK = "from shared.work import *"


def python(function, more=""):
    return f"PythonOperator(task_id='t', python_callable={function}, {more})"


def taskflow(body, parameters="**context"):
    return f"@task\ndef work({parameters}):\n    " + body.replace("\n", "\n    ") + "\nwork()"


# What Airflow does not give a task, or does not let it do.
FAILING = {
    "callback_behind_a_decorator": Spelling(
        "cannot call trim(): missing a required argument: 'keep_days'",
        "EmptyOperator(task_id='t', on_failure_callback=timed(trim))",
        before=WORK,
    ),
    "removed_key_in_a_format": Spelling(
        "reads 'next_ds'", taskflow("'{ds} {next_ds}'.format(**context)"), applies=ON_3
    ),
    "engine_from_settings": Spelling(
        "uses settings.engine",
        taskflow("from airflow.settings import engine\nengine.connect()"),
        applies=ON_3,
    ),
    "argument_left_by_a_partial": Spelling(
        "missing a required argument: 'keep_days'", python("partial(trim, 'a')"), before=WORK
    ),
    "argument_of_one_mapped_instance": Spelling(
        "It takes no 'days'",
        "PythonOperator.partial(task_id='t', python_callable=trim)"
        ".expand(op_kwargs=[{'table': 1, 'keep_days': 2}, {'table': 1, 'days': 2}])",
        before=WORK,
    ),
    "argument_of_mapped_taskflow": Spelling("'keep_days'", "task(trim).expand(table=['a'])", before=WORK),
    "argument_behind_a_decorator": Spelling(
        "'table'", python("timed(trim)", "op_kwargs={'keep_days': 1}"), before=WORK
    ),
    "too_many_arguments": Spelling(
        "too many positional arguments", python("trim", "op_args=[1, 2, 3]"), before=WORK
    ),
    "argument_named_like_the_context": Spelling(
        "'ds' is given by position", python("lambda ds: ds", "op_args=['x']")
    ),
    "argument_called_context": Spelling(
        "missing a required argument: 'context'", python("lambda context: 1")
    ),
    "decorator_without_wraps": Spelling(
        "has no **kwargs", python("careless(trim)", "op_args=[1, 2]"), before=WORK
    ),
    "callback_of_the_dag": Spelling(
        "as on_success_callback of Dag",
        "EmptyOperator(task_id='t')",
        dag="schedule=None, on_success_callback=lambda: None",
    ),
    "callback_method_in_a_mapped_task": Spelling(
        "send() as on_retry_callback",
        "BashOperator.partial(task_id='t', on_retry_callback=[Pager().send]).expand(bash_command=['ls'])",
        before=WORK,
    ),
    "callback_that_wants_keywords": Spelling(
        "too many positional arguments",
        "def alert(**context): ...\n"
        "with TaskGroup('g', default_args={'on_failure_callback': alert}): EmptyOperator(task_id='t')",
    ),
    "callback_that_is_async": Spelling(
        "does not await it",
        "async def alert(context): ...\nEmptyOperator(task_id='t', on_failure_callback=alert)",
    ),
    "key_that_nothing_gives": Spelling(
        "reads 'table', which is not in the context", taskflow("context['table']")
    ),
    "param_that_is_not_declared": Spelling("the param 'zone'", taskflow("params['zone']", "params")),
    "removed_key_as_a_parameter": Spelling(
        "Use `logical_date`", python("lambda execution_date: 1"), applies=ON_3
    ),
    "removed_key_in_a_helper": Spelling(
        "dags/shared/work.py:6: work() in task",
        taskflow("day_of(get_current_context())", ""),
        before=WORK,
        applies=ON_3,
    ),
    "removed_key_with_a_default": Spelling(
        "reads 'execution_date'", taskflow("execution_date.hour", "execution_date=None"), applies=ON_3
    ),
    "removed_key_in_a_callback": Spelling(
        "reads 'prev_ds'",
        "EmptyOperator(task_id='t', on_failure_callback=lambda c: c['prev_ds'])",
        applies=ON_3,
    ),
    "removed_attribute_of_the_run": Spelling(
        "reads dag_run.get_task_instances", taskflow("context['dag_run'].get_task_instances()"), applies=ON_3
    ),
    "date_parameter_in_an_asset_dag": Spelling(
        "no logical date", taskflow("pass", "ds"), dag=BY_ASSET, applies=ON_3
    ),
    "date_key_in_an_asset_dag": Spelling(
        "no logical date", taskflow("context['logical_date']"), dag=BY_ASSET, applies=ON_3
    ),
    "isolated_task_with_an_outer_import": Spelling(
        "uses 'timedelta' from outside",
        ISOLATED + "def work(): return [timedelta(n) for n in (1, 2)]\nwork()",
    ),
    "isolated_operator_with_a_closure": Spelling(
        "uses 'table' from outside",
        "def make(table):\n    def work(): return table\n    return work\n"
        "ExternalPythonOperator(task_id='t', python=sys.executable, python_callable=make('a'))",
    ),
    "isolated_mapped_task_with_an_outer_default": Spelling(
        "uses 'RATE' from outside",
        "RATE = 2\n" + ISOLATED + "def work(n, rate=RATE): ...\nwork.expand(n=[1])",
    ),
    "operators_chained_in_a_task": Spelling(
        "builds EmptyOperator, and never executes it",
        taskflow("a = EmptyOperator(task_id='a')\nfor n in 'bc':\n    a >> EmptyOperator(task_id=n)"),
    ),
    "operator_returned_by_a_helper": Spelling(
        "builds BashOperator",
        "def step(): return BashOperator(task_id='s', bash_command='ls')\n" + python("lambda: step()"),
    ),
    "operator_in_a_callback": Spelling(
        "builds SlackAPIPostOperator",
        "def alert(context):\n    from airflow.providers.slack.operators.slack import SlackAPIPostOperator\n"
        "    SlackAPIPostOperator(task_id='s')\nEmptyOperator(task_id='t', on_failure_callback=alert)",
    ),
    "task_called_in_a_task": Spelling(
        "calls the task inner()", "@task\ndef inner(): ...\n" + taskflow("inner()")
    ),
    "session_in_a_late_helper": Spelling(
        "uses create_session", taskflow("from shared import history\nhistory.runs()"), applies=ON_3
    ),
    "session_from_settings": Spelling(
        "uses Session",
        taskflow("settings.Session().query(1)"),
        before="from airflow import settings",
        applies=ON_3,
    ),
    "session_provided_to_the_task": Spelling(
        "uses count",
        python("count"),
        before="from airflow.utils.session import provide_session\n@provide_session\ndef count(session=None): ...",
        applies=ON_3,
    ),
    "model_imported_in_the_task": Spelling(
        "uses DagModel.get_dagmodel",
        taskflow("from airflow.models import DagModel\nDagModel.get_dagmodel('x')"),
        applies=ON_3,
    ),
}
WARNING = {
    "removed_key_that_becomes_none": Spelling(
        "gets None for 'execution_date'",
        taskflow("print(f\"at {context.get('execution_date')}\")"),
        applies=ON_3,
    ),
    "unknown_key_behind_a_condition": Spelling(
        "reads 'table'", taskflow("if context['run_id']: context['table']")
    ),
}
SILENT = {
    "argument_added_before_the_task": fine(
        python("trim", "pre_execute=add"),
        before=WORK + "\ndef add(context): context['task'].op_kwargs.update(table=1, keep_days=2)",
    ),
    "wrapper_that_chooses_how_to_call": fine(
        "def either(*args):\n    return trim(*args) if sys.argv else trim(1, 2)\n" + python("either"),
        before=WORK,
    ),
    "key_that_the_task_left_for_its_callback": fine(
        python("lambda: 1", "op_kwargs={'table': 1}, on_failure_callback=alert"),
        before="def alert(c): c['table']",
    ),
    "operators_executed_by_slices": fine(
        taskflow("steps = [EmptyOperator(task_id='a')]\nfor step in steps[:1]: step.execute(context)")
    ),
    "argument_from_a_decorator": fine(python("with_client(work)"), before=WORK + "\ndef work(client): ..."),
    "arguments_from_another_task": fine(
        python("trim", "op_kwargs=task(lambda: 1, task_id='a')()"), before=WORK
    ),
    "arguments_expanded_from_another_task": fine(
        "task(trim).expand_kwargs(task(lambda: 1, task_id='a')())", before=WORK
    ),
    "argument_from_default_args": fine(
        "task(trim)('a')", dag="schedule=None, default_args={'keep_days': 1}", before=WORK
    ),
    "argument_from_a_subclass": fine(
        "Own(task_id='t', python_callable=trim)",
        before=WORK
        + "\nclass Own(PythonOperator):\n    def execute(self, context): self.python_callable(1, 2)",
    ),
    "templates_dict": fine(python("lambda templates_dict: 1")),
    "key_added_before_the_task": fine(
        python("lambda table: 1", "pre_execute=add"), before="def add(context): context['table'] = 1"
    ),
    "removed_key_asked_for_first": fine(
        taskflow("if 'execution_date' in context: context['execution_date']")
    ),
    "removed_key_tried_first": fine(taskflow("try: context['execution_date']\nexcept KeyError: pass")),
    "removed_key_for_an_older_version": fine(
        taskflow("if airflow.__version__.split('.')[0] == '2': context['execution_date']"),
        before="import airflow",
    ),
    "removed_key_with_a_fallback": fine(
        taskflow("(execution_date or datetime.now()).hour", "execution_date=None")
    ),
    "date_for_manual_runs_only": fine(
        taskflow("if context['dag_run'].run_type == 'manual': context['ds']"), dag=BY_ASSET
    ),
    "exception_in_a_callback": fine(
        "EmptyOperator(task_id='t', on_failure_callback=lambda c: c['exception'])"
    ),
    "isolated_task_with_annotations": fine(
        ISOLATED + "def work(day: datetime = None) -> timedelta:\n    def inner(x: datetime): return work\n"
        "    class Row:\n        a = 1\n        b = a\n    return sys.argv, virtualenv_string_args\nwork()"
    ),
    "operator_executed_in_a_loop": fine(
        taskflow("steps = [EmptyOperator(task_id=n) for n in 'ab']\nfor step in steps: step.execute(context)")
    ),
    "operator_executed_by_a_helper": fine(taskflow("run(EmptyOperator(task_id='a'), context)"), before=WORK),
    "operator_executed_in_a_thread": fine(
        taskflow(
            "import threading\nstep = EmptyOperator(task_id='a')\n"
            "threading.Thread(target=lambda: step.execute(context)).start()"
        )
    ),
    "operator_kept_in_a_dict": fine(
        taskflow(
            "steps = {'a': EmptyOperator(task_id='a')}\nfor step in steps.values(): step.execute(context)"
        )
    ),
    "function_of_a_task": fine("@task\ndef inner(): ...\n" + taskflow("inner.function()")),
    "variables_through_the_models": fine(
        taskflow("from airflow.models import Connection, Variable\nVariable.set('a', Variable.get('b'))")
    ),
    "orm_on_airflow_2": fine(taskflow("from shared import history\nhistory.runs()"), applies=not ON_3),
}

# What Python itself will refuse: names, imports, attributes and calls.
RUNTIME = "from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance"


TRIGGER = """
    from airflow.triggers.base import BaseTrigger

    class Landed(BaseTrigger):
        def serialize(self): return "shared.triggers.Landed", {}
        async def run(self): yield
"""


PYTHON_FILES = {
    "dags/shared/__init__.py": "",
    "dags/shared/triggers.py": TRIGGER,
    "dags/shared/tools.py": """
        import os

        def load(table, *, day): ...
        def tidy(): return os.path.exist("x")
        def batch(**kwargs): return kwargs["source"], kwargs.get("size", 10)
        def careful(**kwargs): return kwargs["source"] if "source" in kwargs else None
        def filled(**kwargs):
            kwargs.setdefault("source", "a")
            return kwargs["source"]

        class Client:
            def __init__(self, host): ...
            def fetch(self, path): ...
    """,
    "dags/shared/late.py": "def clean(table): ...\nraise SystemExit('task code is never run')",
    "site/parcel/__init__.py": "from parcel.Parcel import Parcel",
    "site/parcel/Parcel.py": "class Parcel:\n    def __init__(self, weight): ...",
}


TOOLS = "from shared import tools; import json, os"


def code(says, body, **options):
    return Spelling(says, taskflow(body), before=TOOLS, **options)


PYTHON_FAILING = {
    "undefined_name": code("Did you mean 'rows'?", "rows = 1\nprint(rowz)"),
    "module_never_imported": code("uses 'shutil', which is not defined", "shutil.rmtree('x')"),
    "name_behind_another_handler": code("'rowz'", "try: print(rowz)\nexcept OSError: pass"),
    "name_in_a_branch": code("'rowz'", "if context['ds'] > '2025': print(rowz)"),
    "name_in_a_callback": Spelling(
        "'alrt'", "EmptyOperator(task_id='t', on_failure_callback=lambda c: alrt(c))"
    ),
    "name_imported_for_types_only": Spelling(
        "'Decimal'",
        taskflow("Decimal(1)"),
        before="from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from decimal import Decimal",
    ),
    "import_of_an_own_name": code("Did you mean 'clean'?", "from shared.late import claen"),
    "import_of_an_own_module": code("shared has no 'lat'", "import shared.lat"),
    "import_of_a_library_name": code("has no 'Templat'", "from jinja2 import Templat"),
    "import_of_a_library_module": code("has no 'sandboxx'", "from jinja2.sandboxx import unsafe"),
    "attribute_of_a_module": code("Did you mean 'loads'?", "json.lods('1')"),
    "attribute_in_a_helper": code("dags/shared/tools.py:4: work() in task", "tools.tidy()"),
    "attribute_of_a_module_imported_late": code("'clear'", "from shared import late\nlate.clear('t')"),
    "attribute_of_a_class": code("'utcnoww'", "datetime.utcnoww()"),
    "attribute_of_airflows_class": code("Did you mean 'set'?", "Variable.sett('a', 1)", applies=ON_3),
    "keyword_of_a_helper": code("Did you mean 'day'?", "tools.load('t', dy=1)"),
    "argument_of_a_helper": code("missing a required", "tools.load('t')"),
    "argument_of_a_constructor": code("'host'", "tools.Client()"),
    "argument_of_a_method": code("too many positional", "tools.Client('h').fetch('a', 'b')"),
    "argument_of_a_late_helper": code("too many positional", "from shared.late import clean\nclean(1, 2)"),
    "keyword_of_the_standard_library": code("'exists_ok'", "os.makedirs('x', exists_ok=True)"),
    "keyword_of_a_timedelta": code("'day'", "timedelta(day=1)"),
    "keyword_of_a_late_library": code("'wieght'", "import parcel\nparcel.Parcel(wieght=1)"),
    "keyword_of_the_task_instance": code("'task_id'", "context['ti'].xcom_pull(task_id='work')"),
    "keyword_that_a_helper_reads": code("passes it 'sorce'", "tools.batch(sorce='a')"),
    "keyword_that_a_helper_needs": code("does not pass it", "tools.batch(size=1)"),
    "name_behind_many_tasks": Spelling(
        "in task 'z' of Dag",
        "for n in range(70): PythonOperator(task_id=f't{n}', python_callable=load, op_args=[n])\n"
        "PythonOperator(task_id='z', python_callable=load, op_args=[None])",
        before="def step(): ...\ndef load(n):\n" + "    step()\n" * 300 + "    return n + 1",
    ),
    "attribute_of_the_run": code("dag_run.confg", "context['dag_run'].confg"),
    "number_in_an_environment": Spelling(
        "env['PORT']", "BashOperator(task_id='t', bash_command='true', env={'PORT': 5432})"
    ),
}


PYTHON_WARNING = {
    "package_that_is_not_installed": code("not installed", "import rain_gauge_client"),
    "provider_that_is_not_installed": code("not installed", "from airflow.providers.rain.hooks import Gauge"),
    "keyword_that_a_helper_ignores": code("passes it 'sizes'", "tools.batch(source='a', sizes=1)"),
    "trigger_in_the_dag_folder": Spelling(
        "which the triggerer cannot import",
        "class Wait(BaseOperator):\n"
        "    def execute(self, context): self.defer(trigger=Landed(), method_name='execute')\n"
        "Wait(task_id='t')",
        before="from shared.triggers import Landed",
        applies=ON_3,
    ),
}


PYTHON_SILENT = {
    "guarded_import": code(None, "try: import rain_gauge_client\nexcept ImportError: pass"),
    "guarded_name": code(None, "try: unicode\nexcept NameError: pass"),
    "guarded_attribute": code(None, "if hasattr(os, 'startfile'): os.startfile('x')"),
    "suppressed_attribute": code(
        None, "import contextlib\nwith contextlib.suppress(AttributeError): os.startfile('x')"
    ),
    "import_for_another_version": code(None, "if sys.version_info < (3, 8): import rain_gauge_client"),
    "import_after_a_change_of_path": code(None, "sys.path.append('/opt/extra')\nimport rain_gauge_client"),
    "isolated_import": fine(ISOLATED + "def work():\n    import rain_gauge_client\nwork()"),
    "name_bound_in_one_branch": code(None, "if context['ds']: rows = 1\nprint(rows)"),
    "name_bound_by_another_task": fine(
        "def start():\n    global rows\n    rows = 1\n" + taskflow("print(rows)"),
    ),
    "names_of_every_kind": code(
        None,
        "with open('x') as a: print(a)\n"
        "try: [b for b in a if (c := b)]\nexcept OSError as d: print(c, d)\n"
        "match a:\n    case {'e': e, **f}: print(e, f, __file__)\n"
        "class G:\n    h = 1\n    i = h\nprint(G)",
    ),
    "class_named_like_its_module": code(None, "import parcel\nparcel.Parcel(weight=1)"),
    "submodule_as_an_attribute": code(None, "import xml.dom.minidom\nxml.dom.minidom.parseString('<a/>')"),
    "arguments_that_are_spread": code(None, "tools.load(*context['ti'].xcom_pull(), **json.loads('{}'))"),
    "keywords_that_a_helper_asks_for": code(None, "tools.careful()\ntools.filled()\ntools.batch(source=1)"),
    "method_for_the_other_airflow": code(
        None,
        f"{RUNTIME}\nif isinstance(context['ti'], RuntimeTaskInstance): return\ncontext['ti'].get_dagrun()",
        applies=ON_3,
    ),
    "text_in_an_environment": fine("BashOperator(task_id='t', bash_command='true', env={'PORT': '5432'})"),
}

CHAIN = "".join(f"def step_{n}(): step_{n + 1}()\n" for n in range(13)) + "def step_13(): ..."
LIMITS = {
    "deep_calls": Spelling("its calls go more than 12 deep", python("step_0"), before=CHAIN),
    "many_calls": Spelling(
        "it makes more than 400 calls", taskflow("step()\n" * 401), before="def step(): ..."
    ),
    "many_arguments": Spelling(
        "it has more than 32 sets of arguments",
        "task(lambda n: n, task_id='t').expand_kwargs([{'n': n} for n in range(33)])",
    ),
    "function_from_text": Spelling("the source of <lambda>() cannot be read", python("eval('lambda: 1')")),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    project = new_project()
    tables = (FAILING, WARNING, SILENT, PYTHON_FAILING, PYTHON_WARNING, PYTHON_SILENT, LIMITS)
    env = {"PYTHONPATH": str(project.path / "site")}
    return Verdicts(project, ITEM, *tables, files=FILES | PYTHON_FILES, env=env)


@each(FAILING)
def test_a_function_that_cannot_do_its_work_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_function_that_may_get_by_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


@each(PYTHON_FAILING)
def test_what_python_will_refuse_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(PYTHON_WARNING)
def test_what_a_worker_may_get_by_with_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(PYTHON_SILENT)
def test_what_python_accepts_passes(verdicts, name):
    verdicts.assert_silent(name)


@each(LIMITS)
def test_a_task_that_a_limit_cut_short_is_named_with_the_reason(verdicts, name):
    heading = f"Checked in part: {len(LIMITS)} tasks with code that was not followed\n"
    _, _, lines = verdicts.run.output.partition(heading)
    assert f"of Dag {name!r}: {LIMITS[name].says}" in lines
    verdicts.assert_silent(name)


@pytest.mark.skipif(not ON_3, reason="Airflow 2 lets a task use a session")
def test_a_session_is_one_fault_and_its_methods_are_no_more(verdicts):
    assert "does not have" not in verdicts.failed("session_from_settings")
