import json

from support import healthy


def test_coverage_counts_the_lines_that_ran_in_children_even_with_the_cache_on(project):
    project.write(
        {"dags/a.py": healthy("a", "import helper\ndef never():\n    return 1"), "dags/helper.py": "x = 1"}
    )
    for _ in range(2):
        project.smoke("--cov=dags", "--cov-report=json", "--airflow-cache", plugins=["pytest_cov"]).expect(0)
        files = json.loads(project.read("coverage.json"))["files"]
        assert {name: file["missing_lines"] for name, file in files.items()} == {
            "dags/a.py": [4],
            "dags/helper.py": [],
        }


def test_the_plugin_lives_beside_randomly_timeout_and_mock(project):
    test = (
        "def test_own(dag_corpus, mocker):\n    mocker.patch('os.getcwd')\n    assert 'a' in dag_corpus.dags"
    )
    project.write({"dags/a.py": healthy("a"), "test_own.py": test})
    run = project.smoke("--collect-dag-folder=dags", "--timeout=200", plugins=["randomly", "timeout"]).expect(
        0
    )
    assert "--randomly-seed" in run.output
    assert {"test_own", "test_dag_bag_integrity", "dags.a::dag-import"} <= run.outcomes.keys()


def test_with_the_other_airflow_plugin_installed_it_says_which_to_remove(project):
    project.write({"lib/pytest_airflow_in_a_box/__init__.py": "", "test_own.py": "def test_own(): pass"})
    output = project.run(env={"PYTHONPATH": "lib"}).expect(4).output
    assert "pip uninstall pytest-airflow-in-a-box" in output
    assert "Traceback" not in output
    project.run("-pno:pytest_airflow_in_a_box", env={"PYTHONPATH": "lib"}).expect(0)
