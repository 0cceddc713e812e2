"""Each way in which a task can come to changed code, beside a task that does not. `OLD` is what changes."""

import re

import pytest
from plan.history import commit, run_plan

from support import source

LIBRARY = """
import dataclasses, enum, functools
from airflow.models import BaseOperator

def changed():
    return "OLD"

def steady():
    return 1

def logged(level):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            print(level)
            return function(*args, **kwargs)
        return wrapper
    return decorate

@functools.lru_cache
def cached():
    return changed()

def circle(n):
    return n and circle(n - 1)

class Base(BaseOperator):
    def execute(self, context):
        return "OLD"

class Inherits(Base):
    pass

class Extends(Base):
    def execute(self, context):
        return super().execute(context)

class Replaces(Base):
    def execute(self, context):
        return 1

@dataclasses.dataclass
class Client:
    host: str

    def fetch(self):
        return changed()

    def close(self):
        return None

class Mode(enum.Enum):
    FULL = "OLD"

CLIENT = Client("host")
MOVED_CLIENT = Client("OLD")
HANDLERS = {"a": changed, "b": steady}
"""
DAG_FILE = """
import functools, json, os
import library
from library import *

HERE = os.path.dirname(__file__)
QUERY = os.path.join(HERE, "query.sql")
LIMITS = json.load(open(f"{HERE}/limits.json"))

def shadows():
    changed = 1
    return changed

@logged("OLD")
def decorated():
    return 1

def by_default(function=changed):
    return function()

with DAG("ways", schedule=None, user_defined_macros={"macro": changed}):
    def add(task_id, function, **arguments):
        PythonOperator(task_id=task_id, python_callable=function, **arguments)

    add("yes_star", lambda: changed())
    add("yes_partial", functools.partial(by_default))
    add("yes_cached", cached)
    add("yes_decorator", decorated)
    add("yes_argument", by_default, op_kwargs={"function": changed})
    add("yes_callback", steady, on_failure_callback=lambda context: changed())
    add("yes_method", lambda: CLIENT.fetch())
    add("yes_instance", lambda: MOVED_CLIENT.close())
    add("yes_bound", CLIENT.fetch)
    add("yes_enum", lambda: Mode.FULL.value)
    add("yes_table", lambda name: HANDLERS[name]())
    add("yes_getattr", lambda name: getattr(library, name)())
    add("no_other_method", lambda: CLIENT.close())
    add("no_other_key", lambda: HANDLERS["b"]())
    add("yes_file", lambda: open(QUERY))
    add("yes_value_from_file", lambda: LIMITS["a"])
    add("no_other_value_from_file", lambda: LIMITS["b"])
    add("no_comment_in_file", lambda: open("tables.yaml"))
    add("no_own_file", steady, op_args=[__file__])
    add("no_shadow", shadows)
    add("no_circle", lambda: circle(3))
    Inherits(task_id="yes_inherits")
    Extends(task_id="yes_extends")
    Replaces(task_id="no_replaces")
    BashOperator(task_id="yes_macro", bash_command="echo {{ macro() }}")
    BashOperator(task_id="no_macro", bash_command="echo {{ ds }}")

    @task
    def yes_mapped(number):
        return changed()

    @task
    def no_downstream(numbers):
        return numbers

    no_downstream(yes_mapped.expand(number=[1, 2]))
"""
SETTING = (
    "import os\nos.environ['REGION'] = 'OLD'\nwith DAG('set', schedule=None):\n    EmptyOperator(task_id='a')"
)


@pytest.fixture(scope="module")
def plan(new_project):
    files = {"dags/library.py": LIBRARY, "dags/ways.py": source(DAG_FILE), "dags/set.py": source(SETTING)}
    files["dags/query.sql"] = "SELECT 'OLD'"
    files["dags/limits.json"] = '{"a": "OLD", "b": 1}'
    files["dags/tables.yaml"] = "a: 1  # OLD"
    project = commit(new_project(), files)
    project.write({name: text.replace("OLD", "NEW") for name, text in files.items()})
    return run_plan(project, "-v").plan


def test_the_tasks_that_reach_a_change_are_named_and_no_other(plan):
    assert set(re.findall(r"'((?:yes|no)_\w+)'", plan)) == set(re.findall(r"yes_\w+", DAG_FILE))


def test_what_a_file_sets_for_all_its_tasks_is_a_change_of_the_dag(plan):
    assert "Dag: setting os.environ['REGION'] changed (dags/set.py:3)" in plan
