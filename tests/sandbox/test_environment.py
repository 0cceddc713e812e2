import subprocess

import pytest

from support import source

AS_NOBODY = ["unshare", "--user", "--map-user=54321"]
TEST = """
    import os, pwd, pytest

    def test_run(run_dag):
        pytest.raises(KeyError, pwd.getpwuid, os.getuid())
        with DAG("orders", schedule=None, start_date=datetime(2020, 1, 1)) as dag:
            task(lambda: 1, task_id="one")()
        assert run_dag(dag).xcoms == {"one": 1}
"""


def test_a_dag_runs_under_a_uid_that_has_no_name(project):
    if subprocess.run(" ".join([*AS_NOBODY, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("needs Linux's user namespaces")
    project.write({"test_own.py": source(TEST)})
    user_names = ("USER", "LOGNAME", "LNAME", "USERNAME")
    env = {name: value for name, value in project.environment().items() if name not in user_names}
    done = subprocess.run(
        [*AS_NOBODY, *project.command()], cwd=project.path, env=env, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout


def test_a_malformed_airflow_cfg_is_named_with_its_line_but_not_quoted(project):
    project.write({"airflow.cfg": "[core]\nhunter2hunter2\n", "dags/a.py": ""})
    output = project.smoke().expect(4).output
    assert "airflow.cfg:2" in output
    assert "hunter2" not in output
