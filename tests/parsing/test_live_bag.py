from collections import Counter

import pytest

from support import IMPORT_DAG, healthy

COUNT = "print(__file__[-4], file=open('parses', 'a'))\n"
TEST = f"""
    def test_bag(dag_bag):
        {IMPORT_DAG}
        assert type(dag_bag).__name__ == "DagBag"
        assert all(isinstance(dag, DAG) for dag in dag_bag.dags.values())
        print("DAGS", *sorted(dag_bag.dags), "ERRORS", *sorted(name[-4] for name in dag_bag.import_errors))
        assert sum(stat.dag_num for stat in dag_bag.dagbag_stats) == len(dag_bag.dags)
"""


@pytest.fixture(scope="module")
def both(new_project):
    files = {
        "a": "",
        "b": "Variable.get('stage', 'dev')",
        "c": "",
        "d": "EmptyOperator.leaked = True",
        "e": "EmptyOperator.leaked",
        "f": "import os; os._exit(0)",
        "g": "Variable.get('unseeded')",
        "h": "import leaves",
    }
    project = new_project().write(
        {f"dags/{name}.py": healthy(name, COUNT + code) for name, code in files.items()}
    )
    project.write(
        {"test_bag.py": TEST, "dags/script.py": "1 / 0", "dags/leaves.py": "import os; os._exit(0)"}
    )
    run = project.smoke("-s", "--airflow-dag-bag-fanout", "-oairflow_dag_bag_fanout_min_files=1")
    return run, Counter(project.read("parses").split())


def test_the_bag_is_real_and_survives_a_file_that_would_end_pytest(both):
    assert both[0].outcomes["test_bag"] == "passed"
    assert "DAGS a b c d e g ERRORS f h\n" in both[0].output


def test_the_corpus_takes_nothing_over_from_the_bag(both):
    assert {both[1][name] for name in "abcde"} == {2}


def test_the_catalog_still_judges_each_file_alone(both):
    assert "dags/e.py:3: AttributeError" in both[0].failures["test_dag_bag_integrity"]
    assert 'dags/b.py:3: Variable.get("stage")' in both[0].failures["test_no_top_level_variable_access"]


@pytest.mark.parametrize(
    ("meddling", "reliance"),
    [
        ("import os; os.environ['X'] = ''", "import os; os.environ['X']"),
        ("import helper; helper.X = 1", "import helper; helper.X"),
        (f"{IMPORT_DAG}; DAG.extra = lambda self: 1", "DAG.extra"),
    ],
)
def test_what_a_test_module_changed_does_not_reach_the_verdict(project, meddling, reliance):
    project.write({"dags/a.py": healthy("a", reliance), "dags/helper.py": "", "test_bag.py": TEST})
    project.write({"test_meddling.py": f"import airflow\n{meddling}"})
    run = project.smoke("-k", "bag")
    assert (run.outcomes["test_bag"], run.outcomes["test_dag_bag_integrity"]) == ("passed", "failed")


def test_no_spy_stays_in_what_a_dag_file_imported(project):
    helper = "from os import urandom; from socket import getaddrinfo; from time import time; from uuid import uuid1"
    test = """
        import os, socket, sys, time, uuid

        def test_bag(dag_bag):
            import helper
            kept = [helper.urandom, helper.getaddrinfo, helper.time, helper.uuid1]
            assert kept == [os.urandom, socket.getaddrinfo, time.time, uuid.uuid1]
            kept += [os._exit, type(os.environ).__getitem__]
            assert not [function for function in kept if hasattr(function, "__wrapped__")]
    """
    project.write({"dags/a.py": healthy("a", "import helper"), "dags/helper.py": helper, "test_bag.py": test})
    project.run("--dag-folder=dags").expect(0)
