"""What the interpreter knows to run at import, as the checks that ask it show. No Airflow is imported."""

import textwrap

import pytest
from analysis.import_kit import lines, walked
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel.checks import no_top_level_io, no_top_level_variable_access

RUNS = {
    "module body": "CALL",
    "class body": "class A:\n    x = CALL",
    "decorator": "@wrap(CALL)\ndef f(): pass",
    "default argument": "@task\ndef f(x=CALL): pass",
    "default of a lambda": "f = lambda x=CALL: x",
    "comprehension": "[CALL for _ in range(2)]",
    "called dag": "@dag(schedule=None)\ndef f():\n    CALL\nf()",
    "called group": "@task_group\ndef f():\n    CALL\nf()",
    "mapped group": "@task_group\ndef f(x):\n    CALL\nf.partial().expand(x=[1])",
    "called helper": "def f():\n    return CALL\nf()",
    "undecided branch": "if unknown:\n    CALL",
    "helper's chosen branch": "def f(live):\n    if live:\n        CALL\nf(True)",
    "constructor": "class A:\n    def __init__(self):\n        CALL\nA()",
    "else of main": "if __name__ == '__main__':\n    pass\nelse:\n    CALL",
    "with and try": "with DAG('a'):\n    try:\n        CALL\n    except OSError:\n        pass",
}
NEVER_RUNS = {
    "called task": "@task\ndef f():\n    CALL\nf()",
    "task in a dag": "@dag\ndef f():\n    @task.branch()\n    def g():\n        CALL\n    g()\nf()",
    "uncalled dag": "@dag\ndef f():\n    CALL",
    "python callable": "def f():\n    CALL\nPythonOperator(task_id='a', python_callable=f)",
    "lambda": "f = lambda: CALL",
    "method": "class A:\n    def execute(self):\n        CALL\nA()",
    "main": "if __name__ == '__main__':\n    CALL",
    "main, reversed": "if ok and '__main__' == __name__:\n    CALL",
    "type checking": "import typing as t\nif t.TYPE_CHECKING:\n    CALL",
    "helper's branch": "def f(live):\n    if not live:\n        return\n    CALL\nf(False)",
    "helper's undecided branch": "def f(live):\n    if live:\n        CALL\nf(unknown)",
    "generator": "def f():\n    yield CALL\nf()",
    "false constant": "DEBUG = False\nDEBUG and CALL",
}
CALLS = [(no_top_level_io, "requests.get('u')"), (no_top_level_variable_access, "V.get('k')")]
VARIABLE = "from airflow.models import Variable as V\n"


@pytest.mark.parametrize(("check", "call"), CALLS)
@pytest.mark.parametrize("name", RUNS)
def test_what_runs_at_import_is_found_at_its_line(name, check, call):
    code = VARIABLE + RUNS[name]
    assert lines(check, code.replace("CALL", call)) == [code.partition("CALL")[0].count("\n") + 1]


@pytest.mark.parametrize(("check", "call"), CALLS)
@pytest.mark.parametrize("name", NEVER_RUNS)
def test_what_does_not_run_at_import_is_not(name, check, call):
    assert lines(check, VARIABLE + NEVER_RUNS[name].replace("CALL", call)) == []


@pytest.mark.parametrize(
    ("code", "is_suspect"),
    [
        ("S = {'a', 'b'}\n' '.join(S)", True),
        ("for name in set(names): pass", True),
        ("def f(x): return list(x)\nf({n for n in names})", True),
        ("class A:\n    def names(self): return list({'a', 'b'})\nload().names()", True),
        ("sorted(names, key=lambda name: hash(name))", True),
        ("list(a.keys() - b.keys())", True),
        ("S = {'a', 'b'}\nsorted(S), len(S), 'a' in S", False),
        ("def unused(): return list({'a', 'b'})", False),
        ("@task\ndef f(): return list({'a', 'b'})\nf()", False),
        ("class A:\n    template_fields = tuple({'a'} | set(base))", False),
    ],
)
def test_a_set_is_suspect_where_the_import_may_see_its_order(code, is_suspect):
    walker = walked(code)
    walker.follow_loose_ends()
    assert walker.may_follow_process == is_suspect


WRAPPERS = [
    text
    for text in (*RUNS.values(), *NEVER_RUNS.values())
    if text.endswith("    CALL") or "    CALL\n" in text
]


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.sampled_from(WRAPPERS), min_size=1, max_size=4))
def test_a_call_inside_anything_that_never_runs_is_never_found(wrappers):
    code = "requests.get('u')"
    for wrapper in wrappers:
        indent = wrapper.partition("CALL")[0].rpartition("\n")[2]
        code = wrapper.replace(f"{indent}CALL", textwrap.indent(code, indent))
    found = lines(no_top_level_io, code)
    assert len(found) <= 1
    assert not found or set(wrappers) <= set(RUNS.values())
