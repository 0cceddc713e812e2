"""Names and calls in code that no task is seen to reach, and the traps that a Dag file's own loops and defaults set."""

import pytest
from analysis.task_kit import ITEM, silent, work
from checks.spellings import Spelling, Verdicts, each

FILES = {
    "dags/shared/__init__.py": "",
    "dags/shared/unused.py": "class Report:\n    @property\n    def title(self): return titel",
    "dags/shared/late.py": "from os.path import *\ndef tidy(): return join('a', foldr)",
    "dags/shared/sound.py": "from os.path import *\nLATER = 1\ndef tidy(): return join('a', LATER)",
    "dags/shared/windows.py": b"\xef\xbb\xbfdef tidy():\r\n    return '\xc3\xa9' + nme\r\n",
}
LOAD = "def load(table, day): ...\n"


def unused(says, before):
    return work(says, "pass", before)


def in_loop(says, function):
    body = f"for region in 'ab':\n    table = region + '_t'\n    size = 1\n    {function}\n"
    return Spelling(says, body + "    PythonOperator(task_id=region, python_callable=copy)")


WARNING = {
    "name_in_a_function": unused("spare() uses 'rowz'", "def spare(): return rowz"),
    "name_in_a_property": unused("Report.title() uses 'titel'", "import shared.unused"),
    "name_in_a_module_imported_late": work("uses 'foldr'", "import shared.late"),
    "name_in_a_file_from_windows": unused("tidy() uses 'nme'", "import shared.windows"),
    "name_in_a_lambda": unused("uses 'rowz'", "spare = lambda: rowz"),
    "name_of_a_comprehension": unused("uses 'row'", "def spare(a):\n    [row for row in a]\n    return row"),
    "name_that_only_a_script_sets": unused(
        "uses 'options'", "def spare(): return options\nif __name__ == '__main__':\n    options = 1"
    ),
    "name_on_a_dead_branch": work("uses 'rowz'", "if False or DEBUG: rowz", "DEBUG = False"),
    "name_behind_a_version": work("uses 'rowz'", "if sys.version_info < (3, 8): rowz"),
    "call_of_a_function": unused("cannot call load()", LOAD + "def spare(): load('t')"),
    "call_of_a_constructor": unused(
        "'host'", "class A:\n    def __init__(self, host): ...\ndef spare(): A()"
    ),
    "call_of_a_method": unused("too many", "class A:\n    def a(self): ...\n    def b(self): self.a(1)"),
    "call_of_a_late_import": unused(
        "'exists_ok'",
        "def spare():\n    try:\n        import os\n        os.makedirs('a', exists_ok=1)\n    except: pass",
    ),
    "variable_of_a_loop": in_loop("reads 'region' after its loop", "def copy(): print(region)"),
    "variable_made_in_a_loop": in_loop("reads 'table' after its loop", "copy = lambda: table"),
    "variable_of_a_loop_in_a_factory": Spelling(
        "so 2 tasks all get the last value",
        "def build():\n    for n in 'ab':\n        task(lambda: n, task_id=n)()\nbuild()",
    ),
    "variable_of_a_comprehension": Spelling(
        "reads 'n'", "[PythonOperator(task_id=n, python_callable=lambda: n) for n in 'ab']"
    ),
    "variable_of_a_loop_read_from_outside": Spelling(
        "reads 'n'",
        "for n in 'ab': PythonOperator(task_id=n, python_callable=copy)",
        before="def copy(): return n",
    ),
    "default_that_the_context_replaces": Spelling(
        "never gets its default for 'conn'",
        "PythonOperator(task_id='t', python_callable=lambda conn='shop': 1)",
    ),
}
SILENT = {
    "names_of_a_star_import": silent("import shared.sound"),
    "name_that_is_tried": unused(None, "def spare():\n    try: get_ipython()\n    except NameError: pass"),
    "name_of_another_python": unused(None, "def spare():\n    if sys.version_info < (3,): return unicode"),
    "name_in_an_annotation": unused(None, "def spare():\n    rows: Frame = 1"),
    "name_imported_for_another_stage": unused(None, "if not sys.argv: import json\ndef spare(): return json"),
    "name_for_a_type_checker": unused(
        None,
        "from typing import TYPE_CHECKING\ndef spare(a):\n    if TYPE_CHECKING: assert isinstance(a, Frame)",
    ),
    "name_from_globals": unused(None, "def fill(): globals()['rows'] = 1\ndef spare(): return rows"),
    "call_for_another_version": unused(
        None, LOAD + "OLD = sys.version_info < (3, 8)\ndef spare():\n    if OLD: load('t')"
    ),
    "call_that_is_tried": unused(None, LOAD + "def spare():\n    try: load('t')\n    except TypeError: pass"),
    "call_of_a_parameter": unused(None, LOAD + "def spare(load): load(), [load() for load in ()]"),
    "variable_bound_by_a_default": in_loop(None, "def copy(region=region): print(region, size)"),
    "variable_of_each_call": Spelling(
        None, "def build(n):\n    task(lambda: n, task_id=n)()\nfor n in 'ab': build(n)"
    ),
    "defaults_for_the_context": Spelling(
        None, "PythonOperator(task_id='t', python_callable=lambda ds='2025-01-01', params={}, ti=None: 1)"
    ),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, WARNING, SILENT, files=FILES)


@each(WARNING)
def test_a_fault_that_no_task_is_sure_to_meet_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
