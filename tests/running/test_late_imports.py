"""What a task sees of the team's modules that it imports for itself, and of those in `plugins` and `include`."""

import pytest

from support import AIRFLOW, source

DAGS = """
    import importlib, sys
    import ledger
    from include import counters
    from shop import db

    def pair(name, body):
        with DAG(name, schedule=None) as dag:
            task(task_id="first")(body)() >> task(task_id="second")(body)()
        return dag

    def count():
        import late_plugin
        lists = [ledger.ROWS, counters.ROWS, late_plugin.ROWS]
        for rows in lists:
            rows.append(1)
        return [len(rows) for rows in lists]

    def tables():
        import shop.tables
        shop.tables.SEEN.append(1)
        db.REGISTRY["from the task"] = db.REGISTRY.get("from the task", 0) + 1
        return [sorted(db.Base.metadata.tables), len(shop.tables.SEEN), dict(db.REGISTRY)]

    def in_another_python():
        from shop import rules
        return rules.LIMIT

    with DAG("apart", schedule=None):
        task.external_python(python=sys.executable, task_id="limit", expect_airflow=False)(in_another_python)()

    counting = pair("counting", count)
    with_tables = pair("with_tables", tables)
    from_environment = pair("from_environment", lambda: importlib.import_module("shop.from_environment").VALUE)
    from_variable = pair("from_variable", lambda: importlib.import_module("shop.from_variable").VALUE)
    from_library = pair("from_library", lambda: importlib.import_module("shop.from_library").rgb_to_yiq(0, 0, 0)[0])
"""
TABLES = """
    from sqlalchemy import Column, Integer
    from shop.db import REGISTRY, Base

    SEEN = []
    REGISTRY["orders"] = 1

    class Order(Base):
        __tablename__ = "orders"
        id = Column(Integer, primary_key=True)
"""
TESTS = """
    from unittest import mock
    import pytest

    def test_plugins_and_include(run_dag):
        assert run_dag("counting").xcoms == {"first": [1, 1, 1], "second": [1, 1, 1]}

    @pytest.mark.parametrize("again", [False, True])
    def test_run_once(run_dag, again):
        seen = [["orders"], 1, {"from the task": 1, "orders": 1}]
        assert run_dag("with_tables").xcoms == {"first": seen, "second": seen}

    @pytest.mark.parametrize("value", ["a", "b"])
    def test_environment(run_dag, monkeypatch, value):
        monkeypatch.setenv("REGION", value)
        assert run_dag("from_environment")["second"].xcom == value

    @pytest.mark.parametrize("value", ["a", "b"])
    def test_variable(run_dag, airflow_variables, value):
        airflow_variables({"region": value})
        assert run_dag("from_variable")["second"].xcom == value

    @pytest.mark.allow_programs
    @pytest.mark.requires_airflow3
    def test_another_python(run_dag):
        assert run_dag("apart")["limit"].xcom == 5

    def test_mock(run_dag):
        with mock.patch("colorsys.rgb_to_yiq", return_value=[7]):
            assert run_dag("from_library")["second"].xcom == 7
        assert run_dag("from_library")["second"].xcom == 0
"""


@pytest.fixture(scope="module")
def run(new_project):
    files = {
        "dags/pairs.py": source(DAGS),
        "dags/shop/__init__.py": "",
        "dags/shop/db.py": "from sqlalchemy.orm import declarative_base\nBase = declarative_base()\nREGISTRY = {}",
        "dags/shop/rules.py": "LIMIT = 5",
        "dags/shop/tables.py": TABLES,
        "dags/shop/from_environment.py": "import os\nVALUE = os.getenv('REGION')",
        "dags/shop/from_variable.py": source("VALUE = Variable.get('region')"),
        "dags/shop/from_library.py": "from colorsys import rgb_to_yiq",
        "dags/.airflowignore": "shop",
        "plugins/ledger.py": "ROWS = []",
        "plugins/late_plugin.py": "ROWS = []",
        "include/counters.py": "ROWS = []",
        "test_pairs.py": TESTS,
    }
    return new_project().write(files).ini(airflow_dags_folder="dags", pythonpath=".").run()


def test_modules_of_plugins_and_include_are_put_back(run):
    assert run.outcomes["test_plugins_and_include"] == "passed", run


def test_a_late_module_runs_once_and_only_its_import_lasts(run):
    assert run.outcomes["test_run_once[False]"] == run.outcomes["test_run_once[True]"] == "passed", run


@pytest.mark.parametrize("name", ["test_environment[b]", "test_variable[b]", "test_mock"])
def test_it_runs_again_if_its_import_would_give_something_else(run, name):
    assert run.outcomes[name] == "passed", run


@pytest.mark.skipif(AIRFLOW < (3, 3), reason="older standard providers do not pass the bundle's folder on")
def test_another_python_can_import_from_the_dag_folder(run):
    assert run.outcomes["test_another_python"] == "passed", run.failures
