"""The half of test_callables_can_run that is about Python: names, imports, attributes and calls."""

import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine
from checks.test_callables_can_run import ISOLATED, ITEM, taskflow

RUNTIME = "from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance"
TRIGGER = """
    from airflow.triggers.base import BaseTrigger

    class Landed(BaseTrigger):
        def serialize(self): return "shared.triggers.Landed", {}
        async def run(self): yield
"""
FILES = {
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


FAILING = {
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
    "attribute_in_a_helper": code("(through dags/shared/tools.py:4)", "tools.tidy()"),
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
    "attribute_of_the_run": code("dag_run.confg", "context['dag_run'].confg"),
    "number_in_an_environment": Spelling(
        "env['PORT']", "BashOperator(task_id='t', bash_command='true', env={'PORT': 5432})"
    ),
}
WARNING = {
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
SILENT = {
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


@pytest.fixture(scope="module")
def verdicts(new_project):
    project = new_project()
    env = {"PYTHONPATH": str(project.path / "site")}
    return Verdicts(project, ITEM, FAILING, WARNING, SILENT, files=FILES, env=env)


@each(FAILING)
def test_what_python_will_refuse_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_what_a_worker_may_get_by_with_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
