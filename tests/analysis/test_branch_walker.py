"""Which code counts as reached: tests of versions, a Variable's default, handlers, and variables that are not set."""

import pytest
from analysis.task_kit import ITEM, silent, work
from checks.spellings import ON_3, Spelling, Verdicts, each

FILES = {
    "dags/shared/__init__.py": "",
    "dags/shared/compat.py": """
        import airflow
        from packaging.version import Version

        OLD = Version(airflow.__version__) < Version("2.0")

        def is_old():
            return Version(airflow.__version__).major < 2
    """,
    "dags/shared/late_compat.py": "try:\n    import gauges\n    READY = True\nexcept ImportError:\n    READY = False",
    "dags/shared/stage.py": "import os\nSTAGE = os.environ.get('STAGE', 'dev')\nTOKEN = os.getenv('NO_TOKEN')",
}
UNKNOWN = "context['ti'].try_number > 1"
ANSWER = "answer = context['ti'].xcom_pull()\n"
REGIONS = "REGIONS = Variable.get('regions', None)"

FAILING = {
    **{
        f"guard_named_{name}": work(
            "'lods'", f"{name} = {UNKNOWN}\nif not {name}: return\njson.lods('1')", "import json"
        )
        for name in ("has_rows", "version", "available")
    },
    "version_sent_to_a_service": work(
        "'lods'",
        "rows = context['ti'].xcom_pull(key=sys.version)\nif not rows: return\njson.lods('1')",
        "import json",
    ),
    "hasattr_of_data": work(
        "'lods'", "if hasattr(context['ti'].xcom_pull(), 'a'): json.lods('1')", "import json"
    ),
    "name_that_was_swallowed_before": work("'rowz'", "try: print(rowz)\nexcept Exception: pass\nprint(rowz)"),
    "handler_that_exits": work("'rowz'", "try: print(rowz)\nexcept Exception: sys.exit(1)"),
    "handler_that_raises_in_a_helper": work(
        "'rowz'", "try: print(rowz)\nexcept Exception: stop()", "def stop(): raise ValueError"
    ),
    "handler_that_raises_again": work("'rowz'", "try: print(rowz)\nexcept NameError: raise"),
    "local_before_its_assignment": work("'total', which this task has not set", "print(total)\ntotal = 1"),
    "local_that_hides_a_global": work("'count', which this task has not set", "count += 1", "count = 0"),
    "local_that_only_a_loop_adds_to": work("'total'", "for n in context['ti'].xcom_pull(): total += n"),
    "local_that_was_deleted": work("'rows', which this task has not set", "rows = 1\ndel rows\nprint(rows)"),
    "error_after_its_handler": work("'error'", "try: open('x')\nexcept OSError as error: pass\nprint(error)"),
    "local_behind_an_argument": work(
        "'aisle'", "if options: aisle = 1\nprint(aisle)", parameters="options", arguments="None"
    ),
}
WARNING = {
    "name_under_any_handler": work("'rowz'", "try: print(rowz)\nexcept Exception: pass"),
    "call_under_any_handler": work(
        "'exists_ok'", "try: os.makedirs('x', exists_ok=True)\nexcept: pass", "import os"
    ),
    "name_in_a_later_operand": work("'rowz'", f"{UNKNOWN} or rowz"),
    "name_in_an_arm_of_an_expression": work("'rowz'", f"1 if {UNKNOWN} else rowz"),
    "attribute_behind_a_variables_default": work(
        "'lods'", "if not REGIONS: raise ValueError\njson.lods(REGIONS)", f"import json\n{REGIONS}"
    ),
    "attribute_behind_an_argument_from_a_variable": work(
        "'lods'",
        "if regions: json.lods(regions)",
        "import json",
        parameters="regions",
        arguments="Variable.get('regions', None)",
    ),
    "removed_key_in_production_only": work(
        "'execution_date'",
        "if stage.STAGE == 'prod': context['execution_date']",
        "from shared import stage",
        applies=ON_3,
    ),
    "local_set_for_some_data": work("only some of the paths", f"if {UNKNOWN}: rows = 1\nprint(rows)"),
    "local_that_an_arm_only_logs_about": work(
        "only some of the paths",
        f"{ANSWER}if answer.ok: rows = answer.json()\nelse: tell(answer)\nos.mkdir('a')\nprint(rows)",
        "import logging, os\ndef tell(answer): logging.error(answer)",
    ),
    "local_that_a_handler_leaves_unset": work(
        "only some of the paths", "try: rows = open('x')\nexcept OSError: print('no')\nprint(rows)"
    ),
}
SILENT = {
    "flag_of_a_helper": silent("if OLD: json.lods(1, 2)", "import json\nfrom shared.compat import OLD"),
    "function_of_a_helper": silent(
        "if is_old(): json.lods()", "import json\nfrom shared.compat import is_old"
    ),
    "flag_of_a_late_helper": silent(
        "from shared.late_compat import READY\nif not READY: return\nimport gauges"
    ),
    "version_of_a_distribution": silent(
        "from importlib.metadata import version\nmajor, _ = version('x').split('.')\n"
        "if int(major) < 2: json.lods()",
        "import json",
    ),
    "flag_set_in_the_task": silent(
        "old = False\nif sys.version_info < (3, 8): old = True\nif old: json.lods()", "import json"
    ),
    "module_that_is_looked_for": silent(
        "from importlib.util import find_spec\nif find_spec('gauges'): import gauges"
    ),
    "none_from_a_variable": silent("REGIONS.split(',')", REGIONS),
    "none_from_the_environment": silent("'a' + TOKEN", "from shared.stage import TOKEN"),
    "none_from_the_environment_in_a_class": silent(
        "Settings.TOKEN.strip(), Settings().key.strip(), SETTINGS.key.strip()",
        "import os\nclass Settings:\n    TOKEN = os.getenv('NO_TOKEN')\n"
        "    def __init__(self): self.key = os.getenv('NO_TOKEN')\nSETTINGS = Settings()",
    ),
    "none_from_the_environment_in_a_closure": Spelling(
        None,
        "def build(token):\n    return lambda: token.strip()\n"
        "PythonOperator(task_id='t', python_callable=build(os.getenv('NO_TOKEN')))",
        before="import os",
    ),
    "none_from_the_environment_in_op_kwargs": Spelling(
        None,
        "PythonOperator(task_id='t', python_callable=lambda a: a.strip(), op_kwargs={'a': os.getenv('NO')})",
        before="import os",
    ),
    "none_that_production_replaces": silent(
        "client.send()",
        "from shared.stage import STAGE\nclient = None\nif STAGE == 'prod': client = object()",
    ),
    "local_read_behind_the_same_test": silent(f"if {UNKNOWN}: rows = 1\nif {UNKNOWN}: print(rows)"),
    "local_read_after_an_exit": silent(f"if {UNKNOWN}: rows = 1\nelse: sys.exit(1)\nprint(rows)"),
    "local_read_after_a_helper_that_raises": silent(
        "try: rows = open('x')\nexcept OSError: stop()\nprint(rows)", "def stop(): raise ValueError"
    ),
    "local_after_a_call_that_may_raise": silent(
        f"{ANSWER}if answer.ok: rows = 1\nelse:\n    answer.verify()\n    print('no')\nprint(rows)"
    ),
    "local_after_a_later_call_that_may_raise": silent(
        f"{ANSWER}if answer.ok: rows = 1\nanswer.verify()\nprint(rows)"
    ),
    "local_after_a_helper_that_may_raise": silent(
        f"{ANSWER}try: rows = answer.json()\nexcept OSError: verify(answer)\nprint(rows)",
        "def verify(answer):\n    if not answer.ok: raise ValueError",
    ),
    "local_after_an_assertion": silent(f"if {UNKNOWN}: rows = 1\nelse: assert False\nprint(rows)"),
    "local_deleted_in_each_turn": silent(
        f"{ANSWER}for n in answer:\n    row = n\n    print(row)\n    del row"
    ),
    "none_from_a_case_for_this_stage": silent(
        "match STAGE:\n    case 'dev': client = None\n    case _: client = context['ti']\nclient.try_number",
        "from shared.stage import STAGE",
    ),
    "local_of_an_earlier_turn": silent(
        "for n in context['ti'].xcom_pull():\n    if n: print(last)\n    last = n"
    ),
    "local_of_a_loop_that_breaks": silent(
        "for n in context['ti'].xcom_pull():\n    if n:\n        found = n\n        break\nprint(found)"
    ),
    "local_of_a_fallback_import": silent("try: import json\nexcept ImportError: why = 1\nprint(json, why)"),
    "default_named_like_its_parameter": silent("rows = 1\ndef inner(rows=rows): return rows\ninner()"),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, FAILING, WARNING, SILENT, files=FILES)


@each(FAILING)
def test_a_fault_that_a_run_gets_to_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_fault_that_a_run_may_miss_or_swallow_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_code_for_other_versions_and_other_values_passes(verdicts, name):
    verdicts.assert_silent(name)
